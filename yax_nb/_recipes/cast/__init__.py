"""`cast`: computes a node in another dtype.

`flow.py` reads the traced tree once, and decides which arguments and variables may be lowered. `cast.py` has the
recipe, and the actions that apply those choices in each trace. Start with `_Cast.action` there.
"""
