"""`fit`, and the edits that save memory and change nothing else."""
