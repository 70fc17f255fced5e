"""Looking inside a running model, built from edits and evaluation."""
