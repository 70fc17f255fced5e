"""The cell magic `%%yax`: it applies rules, measures the result and reports on it. Start at `cell.py`."""
