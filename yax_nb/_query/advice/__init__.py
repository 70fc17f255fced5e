"""Helps to write a query: points out likely mistakes, suggests what was meant, and completes words.

Much that is wrong is valid XPath, and would silently match nothing. Start at `hints.py`, which decides what the user is
told. It gets the mistakes ("slips") and their possible fixes from `slips.py`. `completions.py` serves the Tab key.
"""
