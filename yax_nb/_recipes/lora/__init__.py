"""`lora` and `dora`: low-rank adapters beside the kernels that they change.

- `lora.py`: the two public functions, and what DoRA does differently. Start here
- `choosing.py`: which kernels get an adapter, and under which name
- `adapted.py`: the form, which makes, applies and merges one kernel's adapter
- `factors.py`: the shapes of `a` and `b`, and `(x A) B` for each kind of product
"""
