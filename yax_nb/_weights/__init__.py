"""`migrate`, `merge` and `split`: pure functions of a Mox's edits and the weights that they are given.

Start at `migration.py`.

- `migration.py`: `migrate`, from the model's weights to those of the edited Mox. `merging.py`: `merge`, the way back.
- `locating.py`: which part of the traced arguments some weights are. `stages.py`: which edits they have had.
- `partition.py`: `mask`, `split` and `join`. `choosing.py`: which arrays a selection stands for.
- `as_module.py`: an edited Mox as a module.
"""
