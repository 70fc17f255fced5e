"""Edits that apply only in part: in some iterations, under a condition, or to some elements of an output."""
