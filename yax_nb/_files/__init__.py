"""`save` and `load`: edits and weights in a folder."""
