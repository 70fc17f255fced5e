"""`capture`, `stats` and `compare`: values from inside a running model. All three are built on `taps.py`.

Start with `capture.py`, the simplest of them, and then read `taps.py`. `while_taps.py` deals with loops of unknown
length, and `references.py` finds the values that `compare` compares with.
"""
