"""After JAX has traced: from the marked jaxpr to nodes."""
