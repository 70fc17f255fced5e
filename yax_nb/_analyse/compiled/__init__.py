"""What XLA's compiled program can tell without running: its peak memory and its transfers between devices.

Start with `program.py`, which compiles a Mox from shapes alone. `listing.py` parses the compiled text, and `peak.py`
and `collectives.py` each answer one question from that. `cards.py` describes GPUs that are not there.
"""
