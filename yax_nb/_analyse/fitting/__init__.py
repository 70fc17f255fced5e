"""`fit`, and the edits that save memory and change nothing else.

Start with `fit.py`, which has the search. `cures.py` tells it which edit would help which module.
"""
