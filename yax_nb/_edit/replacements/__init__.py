"""What may take the place of a node, and the arguments that it gets. Start at `as_recipe` in `rules.py`.

- `rules.py`: turns any `repl` into a recipe, and has `rule`.
- `modules.py`: a module as the replacement.
- `donors.py`: a node of another trace as the replacement.
- `handing.py`: which arguments a user's function gets, for `call`, `wrap` and their kin.
"""
