"""What a magic works on, and how that keeps up with the notebook as its variables change. Start at `subject.py`."""
