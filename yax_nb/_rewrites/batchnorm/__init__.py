"""`fold_batchnorm`: moves a norm's scale and shift into the layer before it."""
