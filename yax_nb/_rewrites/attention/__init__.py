"""Attention in a model: where it may be, its layout, and `flash_attention`."""
