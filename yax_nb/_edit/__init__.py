"""`sub`: an edit as a record, and how it is matched, planned and applied. Start at `substitute.py`."""
