"""`migrate`, `merge` and `split`: pure functions of a Mox's edits and the weights that they are given."""
