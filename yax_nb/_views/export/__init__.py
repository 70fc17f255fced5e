"""Writing a tree to a file."""
