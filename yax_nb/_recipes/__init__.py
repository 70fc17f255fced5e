"""What can be put in a node's place, a file each. Start with `remat.py`, the shortest, and then `factorize.py`.

A recipe is a frozen record of its arguments, which the public function at the end of its file checks. For each match it
gives an action, which runs at that call in every trace, or a form for each kernel.

- Actions: `call.py`, `wrap.py`, `skip.py`, `patch.py`, `configure.py`, `freeze.py`, `remat.py`, `cast/`, and
  `inserting.py` for `before` and `after`
- Forms that store a kernel in another way: `quantize.py`, `nf4.py`, `prune.py`, `factorize.py`, `reparametrize.py`
- Forms that leave it as it is stored: `fake_quantize.py`, `lora/`
- `catalogue.py` lists all recipes by name, also those of `_rewrites`
"""
