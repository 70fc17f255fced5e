"""The IPython magics: parse a line, call one function. Start at `magics.py`, which hands over to `line/` or `cell/`."""
