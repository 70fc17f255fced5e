"""Turns a function into a tree, and evaluates that tree again.

A `Program` is a function with its edits, and a `Recording` is one trace of it. Start at `make_mox` in `tracing.py`, and
follow it down:
- `arguments.py` splits a call into its arrays and a `Signature`.
- `traces.py` keeps a recording for each signature, and is what runs when a Mox is called.
- `recording.py` has the program traced (`program.py`), builds the tree, and checks it (`checks.py`).
- `frames.py` defines the words that all the rest use: frame, anchor, action, plan and hit.

The folders do the work:
- `running/` follows and edits the calls while JAX traces.
- `forms/` decodes quantised or adapted weights meanwhile.
- `groups/` turns chosen equations into calls.
- `folding/` makes nodes from the jaxpr afterwards.

The other files each serve one feature:
- `attached.py` lets a migrated model carry its edits.
- `callsites.py` reads source positions from tracebacks.
- `frozen.py` keeps a training step from moving frozen weights.
- `plain.py` traces a function with `weights=` as one module.
- `provenance.py` tells trained weights from new ones.
- `tables.py` groups values by a key.
"""
