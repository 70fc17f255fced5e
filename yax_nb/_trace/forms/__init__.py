"""Runs a model on weights that a recipe keeps in another form: quantised, pruned, or with an adapter beside them.

Every such recipe means `edited(stored, x) == original(decode(stored), x)`. At the model's boundary (`boundary.py`) the
model is traced on plain kernels, so its own code never sees a form. That jaxpr is then evaluated with the stored
arrays as lazy values (`lazy.py`, `interpreter.py`). The interpreter only postpones `decode`. Whatever it does not know
gets the decoded array, so a use that nobody foresaw costs memory and never correctness.

Start at `form.py`, which has what a recipe implements. `matrices.py` lets it treat a kernel of any layout as matrices.
"""
