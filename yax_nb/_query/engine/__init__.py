"""Evaluates a parsed query on a tree.

Start at `document.py`, which numbers the nodes. `planning.py` simplifies the query, and `evaluation.py` evaluates it:
paths with `axes.py`, and values with `formulas.py`, which calls lxml. `texts.py` says how a Python value reads as text.
"""
