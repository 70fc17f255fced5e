"""`find_nan`: follows each NaN and inf from where it began to the result. Start at `find_nan.py`.

The first NaN that a program makes is often harmless, as in the unused side of a `where`. So each one is labelled with
its origin, the labels travel with the elements, and only those that arrive count.

- `find_nan.py` runs the search, forward and then in the gradient, and words the finding.
- `blame.py` is the interpreter that carries the labels.
- `spread.py` defines the labels, and passes them through one primitive.
- `routes.py` says for each primitive which elements feed which.
- `hiding.py` knows the primitives that swallow a NaN, such as `argmax`.
"""
