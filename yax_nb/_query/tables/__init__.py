"""Nodes as rows of a DataFrame, and such rows as a selection of nodes."""
