"""The line magic `%yax` and its subcommands.

`running.py` parses a line into a `Request` (`request.py`) and hands that to its command in `commands.py`. The other
files hold what some commands need beyond one call: `accuracy.py` for `compare`, `files.py` for `save` and `load`,
`fitting.py` for `memory`, `collectives` and `fit`, and `grouped.py` for `group`.
"""
