"""`sweep`: tries one edit at a time, and ranks them by a metric. Start at `sweep.py`."""
