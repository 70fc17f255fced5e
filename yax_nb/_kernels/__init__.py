"""What the recipes on weights share: finding kernels, seeing them as matrices, and storing them in another form.

A kernel is a weight that reaches a matrix product, a convolution or a lookup. Start at `storing.py`.

- `storing.py`: the base of `quantize` and its kin, which gives each selected kernel a `Stored` form.
- `stored.py`: that form, as `migrate`, `merge` and the interpreter in `_trace/forms` use it.
- `encoding.py`: lifts a recipe's `encode` and `decode` from one matrix to a kernel of any layout.
- `products.py`: products that are computed straight from the stored arrays.
- `finding.py`: the kernels of a selection, and their layouts, which it reads from what `uses.py` finds.
- `scopes.py`: forms that hold in some calls only.
"""
