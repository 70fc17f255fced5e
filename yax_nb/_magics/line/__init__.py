"""The line magic `%yax` and its subcommands. Start at `commands.py`."""
