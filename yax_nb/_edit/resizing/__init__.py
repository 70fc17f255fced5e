"""Finds where the entries of a resized weight go, so that each old row still meets its old input.

The corner of the new array is the wrong place after a flatten, a concatenation or a gate. `sub` has no weights to try,
so the place is worked out from the two traces:

1. `pairing.py` pairs the primitives and values of the old trace with those of the edited one.
2. `primitives.py` says, for each pair of primitives, which axes run along each other or lie within each other.
3. `widths.py` solves that for the old index of each new entry.
4. `verdict.py` refuses the edit if anything that these steps could not vouch for reaches a kept weight.
"""
