"""`group`: gives each occurrence of a pattern a node of its own.

Start with `group.py`, which has the recipe and picks the kind of pattern. `patterns.py` has their base, scopes and
calls. `attention.py` has `"attention"`. `examples.py` has a function with example arguments, for which `resemblance.py`
finds the candidates and `normal_forms.py` decides. `_trace/groups/` then runs each occurrence as a call.
"""
