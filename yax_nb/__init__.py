"""Trace, query, see and rewrite unmodified Flax models."""
