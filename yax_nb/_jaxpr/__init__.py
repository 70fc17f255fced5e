"""Reading, walking and marking jaxprs, and all that differs between JAX versions. Knows no module."""
