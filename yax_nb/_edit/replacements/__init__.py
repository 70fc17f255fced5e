"""What may take the place of a node (a module, a node of another trace, a rule), and the arguments that it gets."""
