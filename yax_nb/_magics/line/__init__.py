"""The line magic `%yax` and its subcommands.

Start at `commands.py`, which has the table of them all. The other files hold what some of them need beyond one call:
`accuracy.py` for `compare`, `files.py` for `save` and `load`, `fitting.py` for `memory`, `collectives` and `fit`, and
`grouped.py` for `group`.
"""
