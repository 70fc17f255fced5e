"""The weights that an edit adds, converts or drops. Start at `storage.py`.

- `storage.py`: where a model's weights are among the arguments, and which nodes read them.
- `discovery.py`: finds the weights of new and resized modules by running `init`.
- `claims.py`: refuses other readers of a weight that an edit has changed.
- `contractions.py`: finds the products that take a weight as it is.
"""
