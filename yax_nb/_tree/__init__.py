"""Immutable nodes, their attributes and their costs."""
