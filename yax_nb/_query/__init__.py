"""XPath over a tree, and the DataFrames that answer it. Start at `query.py`."""
