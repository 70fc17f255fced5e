"""`group`, with a file for each kind of pattern."""
