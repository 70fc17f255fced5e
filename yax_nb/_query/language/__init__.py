"""Turns the text of a query into a syntax tree. Nothing here looks at a Mox.

Start at `syntax.py`, which defines the tree, and then read `parser.py`. `tokens.py` splits the text and formats errors.
`names.py` handles the short form `q_proj, v_proj`. `rewriting.py` edits a query's text, to suggest a fix.
"""
