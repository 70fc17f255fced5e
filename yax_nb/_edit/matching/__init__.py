"""What an edit matched, and how another trace finds the same nodes again."""
