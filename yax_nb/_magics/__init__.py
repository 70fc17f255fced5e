"""The IPython magics. Each parses its line, finds the Mox that is meant, and calls the library.

Start at `magics.py`, which hands over to `line/` for `%yax` and to `cell/` for `%%yax`.

- `extension.py` registers the magics, and `completion.py` completes them.
- `parsing/` reads what the user typed.
- `following/` keeps a trace up to date as the notebook changes.
- `session.py` remembers which Mox is current.
- `script.py` writes what was done as plain Python, and `progress.py` draws progress bars.
"""
