"""Checks yax_nb on other people's models, each operation against an oracle. See docs/reference/models.md."""
