"""Evaluates a parsed query on a tree. Start at `evaluation.py`."""
