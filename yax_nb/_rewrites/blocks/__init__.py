"""Runs a part of a jaxpr a block of rows at a time. `flash_attention` and `chunk_loss` are built on this.

Both deal with a large array of rows and columns that is made, reduced along the columns, and never needed whole: scores
by query and key, or logits by token and word. `plan.py` works out what a block needs, `running.py` runs the blocks
and drops what only the old way needed, and `recipe.py` makes an edit of it.
"""
