"""`capture`, `stats` and `compare`: values from inside a running model. All three are built on `taps.py`."""
