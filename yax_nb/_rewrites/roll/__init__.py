"""`roll`: runs like blocks as one `scan`, on stacked weights."""
