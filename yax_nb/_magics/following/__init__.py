"""What a magic works on, and how that keeps up with the notebook as its variables change.

After `%yax trace model.apply(variables, x)`, each command first checks whether anything behind that text has changed.
New values are taken over, and new shapes, settings or code lead to a new trace. Start at `subject.py`.

- `subject.py` holds a Mox with its arguments, and `core.py` has the helpers for both.
- `typed_call.py` evaluates the text again where it must, and `trace.py` decides whether to trace again.
- `snapshot.py` detects changes in objects, and `reads.py` finds the names that code reads.
- `pinned.py` is for a Mox that the user names, which does not follow.
- `trained.py` runs a Mox on weights from other variables.
"""
