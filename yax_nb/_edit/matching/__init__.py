"""What an edit matched, and how another trace finds the same nodes again. Start at `anchors.py`.

- `anchors.py`: names for the matches in other traces of the same function. `sub` files its actions under these.
- `matches.py`: the matches as plain data, for traces of other functions. `replay` and `load` go by these.
- `choices.py`: what a rule chose at each match.
- `notices.py`: warnings about a query that may not select what its user meant.
"""
