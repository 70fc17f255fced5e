"""Follows and edits the calls of a model while JAX traces it.

Start at `Recorder.module` in `recorder.py`, which every call of a module goes through.
- `stack.py` names each call and opens a frame for it.
- `actions.py` has the kinds of action that the recorder can run at a call.
- `marking.py` marks a call's arguments, results and variables in the jaxpr.

Equations exist only once their code has run, so an edit of those needs a nested trace:
- `isolation.py` makes a call a pure function, and `regions.py` traces and evaluates that.
- `splicing.py` replaces single equations of a region, and `rewriting.py` hands an action all of them.
- `watching.py` and `named_calls.py` recover the Python arguments of a function such as `jax.nn.softmax`.
- `standins.py` traces a call on other arrays in the places of its weights.
"""
