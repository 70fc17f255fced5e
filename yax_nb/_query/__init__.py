"""Selects nodes of a tree, by XPath or by names such as `q_proj`.

Start at `query.py`, which is the public `query`. `xpath.py` parses a text once and runs it on a tree. `selection.py`
turns anything that a user may select with (queries, nodes, rows of a table) into nodes, and is what most other packages
call.

A query passes through `language/` (text to syntax tree), `engine/` (syntax tree to result) and `advice/` (warnings
about what it probably meant). `tables/` makes DataFrames of the result.
"""
