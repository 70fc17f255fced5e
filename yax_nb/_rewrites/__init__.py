"""Edits that keep the function and change how it is computed or shown: a folder for each recipe."""
