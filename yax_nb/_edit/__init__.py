"""`sub`: how an edit is matched, planned, applied and verified. Start at `substitute.py`, which calls the rest.

- `records.py`: `Recipe` and `Edit`, which say what the user asked for. `literals.py` prints their arguments.
- `draft.py`: the plan while recipes add to it. `plan.py`: what a finished plan means for weights and other calls.
- `verification.py`: the checks of the edited trace. `rewrites.py` has those for `group` and its kin.
- `replaying.py`: `replay` and pickling.
- `matching/`: how a matched node is found again in another trace.
- `replacements/`: modules, nodes of other traces, functions and rules as `repl`.
- `gating/`: edits that are on only in some iterations, runs or elements.
- `weights/`: the weights that come and go. `resizing/`: where the entries of a resized weight go.
"""
