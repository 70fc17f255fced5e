"""Nodes as rows of a DataFrame, and such rows as a selection of nodes.

Start at `table.py`, which builds the DataFrame. `rows.py` decides which columns it displays, and `stamps.py` leads from
rows back to nodes.
"""
