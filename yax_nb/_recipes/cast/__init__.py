"""`cast`: computes a node in another dtype."""
