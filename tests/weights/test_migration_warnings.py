"""Weights that `migrate` can convert, but not to what the user is likely to expect."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.checks import KEY, normal

import yax_nb as yax

X, MODEL = normal(2, 4), nn.Sequential([nn.Dense(4)])
VARIABLES = MODEL.init(KEY, X)
MOX = yax.make_mox(MODEL.apply)(VARIABLES, X)


@pytest.mark.parametrize("recipe", [yax.dora(2), yax.factorize(2)], ids=repr)
def test_a_kernel_of_zeros_would_never_train(recipe):
    with pytest.warns(yax.YaxWarning, match="layers_0/kernel is all zeros") as caught:
        yax.migrate(yax.sub("//Dense", recipe, MOX), jax.tree.map(jnp.zeros_like, VARIABLES))
    assert caught[0].filename == __file__


def test_a_kernel_is_restored_in_the_traced_dtype():
    with pytest.warns(yax.YaxWarning, match="are bfloat16, but `quantize` restores them as float32"):
        yax.migrate(yax.sub("//Dense", yax.quantize(8), MOX), jax.tree.map(jnp.bfloat16, VARIABLES))
