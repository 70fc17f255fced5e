"""XPath over a tree, and the DataFrames that answer it."""
