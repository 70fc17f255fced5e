"""Seeded arrays, and comparisons of trees of arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

KEY = jax.random.key(0)
needs_cpu_remat = pytest.mark.skipif(
    jax.__version_info__ < (0, 11), reason="This CPU compiler schedules across barriers."
)


def numpy_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def normal(*shape, seed=1):
    return jnp.asarray(numpy_normal(*shape, seed=seed))


def randomised(tree, seed=2):
    """Zero biases and adapters hide faults."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(0.3 * rng.normal(size=x.shape), x.dtype), tree)


def shapes(tree):
    return jax.tree.map(jnp.shape, tree)


def pairs(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    return zip(jax.tree.leaves(got), jax.tree.leaves(expected))


def assert_close(got, expected, tolerance=1e-5):
    for a, b in pairs(got, expected):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), tolerance, tolerance)


def assert_near(got, expected, tolerance=1e-5):
    """For numbers from a table or from NumPy, whose dtype says nothing."""
    for a, b in pairs(got, expected):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def assert_tight(got, expected):
    """For two runs of what should be one program."""
    for a, b in pairs(got, expected):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6, strict=True)


def trained(fn, weights):
    """The paths of the weights that get a gradient."""
    grads = jax.grad(lambda weights: jnp.sin(fn(weights)).sum())(weights)
    paths = (
        jax.tree_util.keystr(k, simple=True, separator="/") for k, g in jax.tree.leaves_with_path(grads) if g.any()
    )
    return {path.removeprefix("params/").removesuffix("/value") for path in paths}
