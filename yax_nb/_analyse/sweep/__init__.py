"""`sweep`: tries one edit at a time, and ranks them by a metric. Start at `sweep.py`.

`resuming.py` lets each edit's run start at its own layer. `metrics.py` checks what the metric returns, and `ranking.py`
makes the table and its heat map.
"""
