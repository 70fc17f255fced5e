"""While JAX traces: `stack` follows the calls, `recorder` runs their edits, and `marking` marks their values."""
