"""The analyses: they look inside a model, and leave it as it is.

Most take a Mox and return a function of the model's arguments. Start with `calls.py`, which has the first steps of each
such function, and then `values/capture.py`.

- These run the model: `values/` (`capture`, `stats`, `compare`), `nans/`, `sweep/` and `profile.py`.
- These need no arguments: `diff.py`, `memory.py`, `weight_table.py`, `compiled/` (XLA's plan) and `fitting/`.
- These are shared: `gradients.py` differentiates a recording, and `stepping.py` runs one an equation at a time.
"""
