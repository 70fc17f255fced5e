"""Turns the marked jaxpr into nodes, after JAX has traced.

Start at `TreeBuilder` in `fold.py`, which makes the nodes. The other files serve it:
- `grouping.py` nests the flat equations of one body by the calls that made them.
- `census.py` answers what needs the whole jaxpr, such as which calls are real.
- `bodies.py` answers what needs one body, such as which values a run of equations reads.
- `variables.py` ties each module's variables to the traced call's arguments.
- `spans.py` leads back from a finished node to its equations and its frame.
"""
