"""Runs chosen equations of a call as a call of their own, so that they get a node and can be edited as one.

It serves `group`, and the named scopes of a model with no modules. Start at `units.py`, which cuts a body into the
pieces that a group can take. `regrouping.py` then evaluates the body with each group as one call.
"""
