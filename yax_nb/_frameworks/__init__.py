"""All that is particular to Flax Linen, Flax NNX and Equinox, behind the protocols of `interface.py`.

The rest of the package asks `registry` which framework a value belongs to, and never names one.
"""
