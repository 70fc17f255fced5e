"""`flash_attention` with cuDNN's own kernel, against the function as it was written, in float32."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import attentions
from support.checks import normal

import yax_nb as yax

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")

CUDNN = yax.flash_attention(implementation="cudnn")
causal = attentions.scoring(lambda scores, q, k: jnp.where(attentions.causal(q, k), scores / 8, -jnp.inf))


def scaled(scale):
    return attentions.scoring(lambda scores, q, k: scores * scale)


def linens(q, k, v):
    return nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(q[..., 0, 0]))


def padded(q, k, v):
    """Its mask depends on an argument, and leaves some queries with no key."""
    return jax.nn.dot_product_attention(q, k, v, mask=k[:, None, None, :, 0, 0] > 0, is_causal=True)


def arrays(length, keys, shared=1, dtype=jnp.bfloat16, size=64):
    shapes = [(2, length, 4, size), *[(2, keys, 4 // shared, size)] * 2]
    return [normal(*shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes)]


@functools.partial(jax.jit, static_argnums=0)
def results(fn, *args):
    out, pull = jax.vjp(fn, *args)
    return out, *pull(normal(*out.shape, seed=9).astype(out.dtype))


CASES = {
    "no mask": (scaled(1 / 8), arrays, 128, 128),
    "causal": (causal, arrays, 128, 128),
    "more keys": (causal, arrays, 64, 192),
    "more queries": (causal, arrays, 192, 64),
    "odd lengths": (causal, arrays, 77, 77),
    "float16": (causal, functools.partial(arrays, dtype=jnp.float16), 128, 128),
    "negative scale": (scaled(-1 / 8), arrays, 128, 128),
    "linen": (linens, arrays, 128, 128),
    "shared keys": (functools.partial(jax.nn.dot_product_attention, is_causal=True), arrays, 128, 128, 2),
    "padding": (padded, arrays, 128, 128, 2),
    "window": (
        functools.partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=(31, 0)),
        arrays,
        128,
        128,
    ),
    "vmap": (lambda *args: jax.vmap(causal)(*(jnp.stack([x, -x]) for x in args)), arrays, 128, 128),
    "remat": (jax.checkpoint(causal), arrays, 128, 128),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case):
    fn, make, *sizes = CASES[case]
    args = make(*sizes)
    edited = yax.sub("/*", CUDNN, yax.make_mox(fn)(*args))
    assert "cudnn$fmha" in jax.jit(edited).lower(*args).as_text()
    for got, exact in zip(results(edited, *args), results(fn, *map(jnp.float32, args)), strict=True):
        assert got.dtype == args[0].dtype
        assert np.linalg.norm(np.float32(got) - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize("unfit", [{"dtype": jnp.float32}, {"size": 12}])
def test_what_the_kernel_cannot_take_is_refused(unfit):
    with pytest.raises(yax.EditError, match=r"cuDNN cannot.*Leave out `implementation`"):
        yax.sub("/*", CUDNN, yax.make_mox(causal)(*arrays(128, 128, **unfit)))
