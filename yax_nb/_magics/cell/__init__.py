"""The cell magic `%%yax`: it applies rules, measures the result and reports on it. Start at `cell.py`.

- `comparison.py` compiles, times and compares the two models.
- `report.py` puts the figures into words, and `grid.py` lays those out.
- `result.py` has what the user gets back.
"""
