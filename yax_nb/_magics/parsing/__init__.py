"""Reading what the user typed: a line, the rules of a cell, and the Python expressions in both."""
