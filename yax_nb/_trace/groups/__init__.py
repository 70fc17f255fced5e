"""Runs chosen equations of a call as a call of their own, for `group` and for the scopes of a model with no modules."""
