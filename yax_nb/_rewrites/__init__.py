"""The edits that keep the function, and change how it is computed or shown.

- `grouping/` has `group`, which gives each occurrence of a pattern a node.
- `attention/` finds attention, and has `flash_attention`.
- `loss/` has `chunk_loss`.
- `blocks/` runs a part of a jaxpr a block of rows at a time, for the last two.
- `roll/` has `roll`, which makes one `scan` of like blocks.
- `batchnorm/` has `fold_batchnorm`.
- `ops.py` ties an op of a `Graph` to the calls and the source line that made it.

In each folder, start with the file that has the public function. `loss/chunk_loss.py` is a short one. The first three
recipes search a region anew in every trace, as a `Rewrite` (`_trace/running/rewriting.py`).
"""
