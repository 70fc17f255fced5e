"""What can be put in a node's place, a file each. `remat.py` is the shortest."""
