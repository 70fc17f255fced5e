"""The weights that an edit adds, converts or drops: where they are stored, and who else reads them."""
