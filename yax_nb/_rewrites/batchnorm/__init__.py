"""`fold_batchnorm`: moves a norm's scale and shift into the layer before it.

Start with `fold_batchnorm.py`, which has the recipe and what it does at each call. `affine.py` reads the gain and the
shift from the traced equations, so it works for a norm of any class. `folding.py` changes the weights, and changes them
back for `merge`.
"""
