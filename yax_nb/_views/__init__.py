"""Shows a tree: as static HTML, as a graph, in files, and in a live widget. All read the same attributes.

Start at `outline.py`, which decides what gets a row, and `rows.py`, which says what a row reads. `html.py` and
`widget/` both draw those rows. `graph/` draws the dataflow instead. `runs.py` finds the repeated blocks that every view
folds, `forms.py` names stored kernels, and `export.py` writes files. `static/` has the styles and the widget's bundle.
"""
