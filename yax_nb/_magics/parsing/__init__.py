"""Reads what the user typed. Start at `lines.py`.

- `lines.py` reads the options of a magic's line, and `rules.py` splits the body of a `%%yax` cell into rules.
- `namespace.py` evaluates the Python and fills in the queries of both, with the notebook's variables.
- `replacements.py` makes what `sub` takes from the right side of a rule.
"""
