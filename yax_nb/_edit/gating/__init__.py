"""Edits that apply only in part: in some iterations, under a condition, or to some elements of an output.

- `gates.py`: `Gated`, which puts an action behind a `cond`, and `iterations=`. Start here.
- `parts.py`: edits of some elements of an output.
- `switchboard.py`: one Mox in which each match of a sweep has its own switch.
"""
