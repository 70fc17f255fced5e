"""`find_nan`: follows each NaN and inf from where it began to the result. Start at `find_nan.py`."""
