"""`chunk_loss`, and how it finds a loss."""
