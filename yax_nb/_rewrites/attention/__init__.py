"""Finds attention in a model, and runs it in memory that is linear in its length.

Start with `flash.py`, which has `flash_attention`. `finding.py` finds each attention, and `layout.py` tells its batch,
length and heads apart; `group` uses both too. `masks.py` proves which scores need not be computed, and `cudnn.py` calls
cuDNN's kernel in place of the blocks.
"""
