"""`roll`: runs like blocks as one `scan`, on stacked weights.

Start with `roll.py`, which sorts the matches into runs when the edit is made. `stacking.py` stacks their weights and
takes them apart. In each trace, `rolling.py` finds the equations of each block, `comparing.py` checks that they are
alike, and `loops.py` makes the `scan` of them.
"""
