"""Help with writing a query: likely mistakes, what may have been meant, and completions."""
