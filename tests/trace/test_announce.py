"""`announce_transform`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import yax_nb as yax

X = np.arange(3.0, dtype=np.float32)


def reports(transform, **options):
    log = []
    transform(lambda x: yax.announce_transform(x, announce=log.append, **options))(X)
    return log


def jit_vmap(fn):
    return jax.jit(jax.vmap(fn))


def test_what_each_transform_reports():
    assert reports(lambda fn: fn) == ["impl"]
    assert reports(jax.jit) == ["abstract", "mlir"]
    assert reports(jax.vmap) == ["vmap:impl"]
    assert reports(jit_vmap) == ["vmap:abstract", "vmap:mlir"]
    assert reports(jit_vmap, intermediates=True) == ["vmap", "vmap:abstract", "vmap:mlir"]
    assert reports(jit_vmap, name="here") == ["(here) vmap:abstract", "(here) vmap:mlir"]
    assert reports(lambda fn: lambda x: jax.jvp(fn, (x,), (x,))) == ["jvp_p:impl", "jvp_t:impl"]
    # How often JAX stages the tangent is its own affair.
    backward = reports(lambda fn: jax.grad(lambda x: fn(x).sum()))
    assert list(dict.fromkeys(backward)) == ["jvp_p:impl", "jvp_t:abstract", "jvp_t:transpose:impl"]


def test_it_prints_by_default_and_once_for_a_pytree(capsys):
    tree = {"a": [jnp.ones(2), jnp.arange(2)], "b": "text", "c": None, "d": 3, "key": jax.random.key(0)}
    result = yax.announce_transform(tree, "tree")
    assert capsys.readouterr().out == "(tree) impl\n"
    assert jax.tree.all(jax.tree.map(lambda a, b: a is b, result, tree))


def test_two_alike_both_report():
    assert reports(lambda fn: jax.jit(lambda x: fn(fn(x)))) == ["abstract", "abstract", "mlir", "mlir"]


@pytest.mark.parametrize(
    "transform",
    [
        jax.grad,
        jax.hessian,
        lambda fn: jax.jit(jax.grad(jax.checkpoint(fn))),
        lambda fn: lambda x: jax.vmap(jax.grad(fn), in_axes=1)(jnp.outer(x, x + 1)),
        lambda fn: jax.grad(yax.make_mox(fn)(X)),
    ],
)
def test_values_and_derivatives_are_unchanged(transform):
    def loss(through):
        def fn(x):
            used, _, count, constant = through((jnp.sin(x), x * 2, jnp.arange(3), jnp.ones(3)))
            return jnp.sum(used**2 * count + constant)

        return fn

    announced = loss(lambda tree: yax.announce_transform(tree, announce=lambda _: None))
    np.testing.assert_allclose(transform(announced)(X), transform(loss(lambda tree: tree))(X), rtol=1e-6)


def test_inside_a_mox_it_is_a_free_node_that_still_reports():
    log = []

    class Model(nn.Module):
        def __call__(self, x):
            return yax.announce_transform(x, "layer", announce=log.append)

    mox = yax.make_mox(Model().apply)({}, X)
    assert yax.query("//Model/yax_announce/@flops", mox) == (0,)
    log.clear()
    np.testing.assert_array_equal(jax.jit(jax.vmap(lambda x: mox({}, x)))(X[None]), X[None])
    assert log[-1] == "(layer) vmap:mlir"


def test_announce_must_be_callable():
    with pytest.raises(yax.YaxError, match="function of a string"):
        yax.announce_transform(X, announce="print")
