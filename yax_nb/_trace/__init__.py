"""From a function to a tree, and from a tree back to values.

A `Program` is a function with its edits, and a `Recording` is one trace of it. `running/` is at work while JAX
traces, and `folding/` makes the nodes from the jaxpr afterwards.
"""
