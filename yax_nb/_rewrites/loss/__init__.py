"""Computes a loss without ever making its logits whole.

Start with `chunk_loss.py`, which has the recipe. `finding.py` finds each loss and describes it as jobs for `blocks/`.
"""
