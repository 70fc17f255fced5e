"""Draws the dataflow of a tree with Graphviz.

Start at `convert.py`, which is `to_graphviz`. Then `plan.py` chooses the boxes, `flow.py` finds the arrows between
them, `drawing.py` writes both as DOT, and `rendering.py` lays that out. Only the last two import Graphviz.
"""
