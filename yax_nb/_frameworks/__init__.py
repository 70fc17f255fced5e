"""All that is particular to Flax Linen, Flax NNX and Equinox, behind the protocols of `interface.py`.

The rest of the package asks `registry` which framework a value belongs to, and never names one.

Start with `interface.py`, and then read `equinox/`, the shortest adapter.

- `interface.py`: what an adapter provides, and what it may ask of the running trace
- `registry.py`: finds the adapter for a value, and imports it on first use
- `linen/`, `nnx/`, `equinox/`: the adapters
- `objects.py`: what NNX and Equinox share, since their models hold their own weights
- `plain.py`: models that have no modules
- `pytrees.py`, `statics.py`: take the arrays out of a call, and make a cache key of the rest
- `paths.py`: reads and rewrites weights by key path
- `placement.py`, `stacks.py`: how weights are sharded, and stacked for a scan
"""
