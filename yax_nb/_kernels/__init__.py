"""What the recipes on weights share: finding kernels, seeing them as matrices, and storing them in another form."""
