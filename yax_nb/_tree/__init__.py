"""The tree that a trace becomes: immutable nodes, and all that can be worked out from them without running anything.

Start with `node.py`, which lists what a node holds, and `nodes.py`, which has the public classes. Nothing here traces.
`_trace/folding/` builds the nodes.

- `symbols.py`: the values between nodes, and weights.
- `attributes.py`, `costs.py`, `naming.py`: what queries see, params and FLOPs, and each node's `xpath`.
- `primitives.py`: the classes of JAX's primitives that all passes share.
- `dataflow.py`: what feeds a value. `reading.py`: which equation reads which weight, in a model with no modules.
- `text.py`, `records.py`: a tree as text, and as plain data.
- `source.py`: the code behind a node, which `definitions.py` finds and `snippets.py` shows.
- `traverse.py`: hand-written passes. `results.py`: lets a cell's result stand for its Mox.
"""
