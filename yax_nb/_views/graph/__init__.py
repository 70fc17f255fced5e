"""The dataflow as a picture: which boxes to draw, their arrows, and Graphviz."""
