"""Reads, walks, marks and compares jaxprs. Nothing here knows of modules or frameworks.

Start with `compat.py`, through which all others read an equation's bodies, and then `walker.py`.

- `compat.py` reads and rebuilds the equations that hold bodies, on every supported JAX.
- `walker.py` evaluates a jaxpr with chosen equations replaced or watched.
- `markers.py` has the identity primitive by which a trace notes its calls in the jaxpr.
- `graph.py` gives the dataflow across bodies. `axes.py` follows an axis through it, and `bounds.py` bounds its values.
- `likeness.py` compares two equations, and `wiring.py` two whole jaxprs.
- `forwarding.py` finds the results that are only arguments handed on.
- `accumulating.py` and `announce.py` each hold one identity function with a special rule.
"""
