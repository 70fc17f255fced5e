"""Immutable nodes, their attributes and their costs. Knows nothing of Flax, pandas or IPython."""
