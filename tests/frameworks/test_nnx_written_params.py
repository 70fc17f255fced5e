"""NNX modules that write to their params, or get them back from a transform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.checks import assert_close, normal

import yax_nb as yax

X = normal(4, 8)
COPYING = [yax.cast(jnp.bfloat16), yax.dora(2), yax.fake_quantize(3), yax.quantize(8)]


class Own(nnx.Module):
    def __init__(self, method):
        self.w, self.method = nnx.Param(normal(8, 8)), method

    def __call__(self, x):
        return self.method(self, x)


def product(module, x):
    return x @ module.w[...]


def clipped(module, x):
    module.w[...] = jnp.clip(module.w[...], -1, 1)
    return product(module, x)


def rebound(module, x):
    module.w = nnx.Param(module.w[...] / 2)
    return product(module, x)


def edit(model, recipe):
    return yax.migrate(yax.sub("/*/*", recipe, yax.make_mox(model)(X)), model)


@pytest.mark.parametrize("recipe", COPYING, ids=repr)
@pytest.mark.parametrize("lift", [nnx.remat, nnx.jit])
def test_a_transform_in_the_call_leaves_the_stored_weights(lift, recipe):
    model = edit(Own(lift(product)), recipe)
    nnx.update(model, jax.tree.map(lambda x: x + jnp.asarray(0.1, x.dtype), nnx.state(model)))
    before = jax.tree.map(np.array, nnx.state(model))
    model(X)
    assert jax.tree.all(jax.tree.map(np.array_equal, nnx.state(model), before))


@pytest.mark.parametrize("recipe", [*COPYING, yax.lora(2)], ids=repr)
@pytest.mark.parametrize("method", [clipped, nnx.remat(clipped), rebound], ids=["plain", "remat", "rebound"])
def test_a_write_over_a_changed_copy_is_refused(method, recipe):
    with pytest.raises(yax.EditError, match="writes to a param"):
        edit(Own(method), recipe)


def test_lora_is_not_written_into_a_kernel_under_spectral_norm():
    rngs = nnx.Rngs(0)
    with pytest.raises(yax.EditError, match="writes to a param"):
        edit(nnx.Sequential(nnx.SpectralNorm(nnx.Linear(8, 8, rngs=rngs), rngs=rngs)), yax.lora(2))


def test_cast_keeps_the_writes_to_params_that_it_leaves_alone():
    def make():
        model = Own(lambda module, x: product(module, x) + module.inner(x).astype(x.dtype))
        model.inner = nnx.WeightNorm(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return model

    ours, theirs = edit(make(), yax.cast(jnp.bfloat16)), make()
    ours(X), theirs(X)
    assert_close(*(model.inner.layer_instance.kernel[...] for model in (ours, theirs)))


def test_a_write_to_a_clone_is_no_write():
    def fast(module, x):
        return clipped(nnx.clone(module), x)

    assert_close(edit(Own(fast), yax.prune(0.0))(X), Own(fast)(X))
