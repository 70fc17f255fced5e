"""`cast` lowers a value at its product, and keeps the types of loops. The oracle is the model with `dtype=` by hand."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checks import KEY, assert_close, normal, randomised

import yax_nb as yax

LOW, HALF = jnp.bfloat16, jnp.float16
X, T = normal(2, 3, 4), jnp.array([981.0, 333.0])
KEEP = jnp.array([[1.0, 1.0, 0.0], [0.0, 0.0, 0.0]])[..., None]
MODULES = "/*//module_call"


class Net(nn.Module):
    body: Callable
    dtype: Any = None

    @nn.compact
    def __call__(self, *args):
        return self.body(self, *args)


def dense(net, x):
    return nn.Dense(4, dtype=net.dtype)(x)


def own(net, x):
    """A product with the module's own kernel, which is not lowered by its code."""
    return x @ net.param("w", nn.initializers.normal(1.0), (4, 4))


def own_by_hand(net, x):
    return x.astype(net.dtype) @ net.param("w", nn.initializers.normal(1.0), (4, 4)).astype(net.dtype)


def fourier(net, x):
    return jnp.sin(50 * x @ net.param("B", nn.initializers.normal(1.0), (4, 4)))


def scanned(block):
    def body(net, x, *rest):
        def step(part, x, *rest):
            return part(x, *rest), None

        lift = nn.scan(step, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=nn.broadcast, length=2)
        return lift(Net(block, net.dtype), x, *rest)[0]

    return body


def rotated(net, x, t):
    return x + dense(net, x) * jnp.cos(t)[:, None, None]


def biased(net, x, mask):
    """Only the second block is given the bias, which the first has made. So their arguments are in other places."""

    def block(net, x, mask, bias=None):
        bias = dense(net, x) if bias is None else bias
        return bias, x + bias * mask

    bias, x = Net(lambda net, given: block(net, **given), net.dtype)({"x": x, "mask": mask})
    return Net(lambda net, given: block(net, **given), net.dtype)({"bias": bias, "x": x, "mask": mask})[0] / 3


def cast_of(body, dtype, args, query="/*/*"):
    variables = randomised(jax.eval_shape(Net(body).init, KEY, *args))
    return yax.sub(query, yax.cast(dtype), yax.make_mox(Net(body).apply)(variables, *args)), variables


CASES = {
    "masked maximum": (lambda net, x, m: dense(net, (dense(net, x) + (1 - m) * -1e9)[:1].max(1)), HALF, X, KEEP),
    "masked mean": (lambda net, x, m: dense(net, (dense(net, x) * m).sum(1) / (m.sum(1) + 1e-9)), HALF, X, KEEP),
    "noise level": (lambda net, x, t: dense(net, x / jnp.sqrt(t**2 + 0.25)[:, None, None]), HALF, X * 300, T),
    "root mean square": (lambda net, x: dense(net, x / jnp.sqrt((x * x).mean())), HALF, X * 400),
    "table": (lambda net, t: dense(net, jnp.interp(t, jnp.arange(1000.0), jnp.arange(1000.0) % 2)), LOW, T),
    "standardised": (lambda net, x: dense(net, (x - 2000) / 3), LOW, X * 3 + 2000),
    "layer norm": (lambda net, x: nn.LayerNorm(dtype=net.dtype, use_fast_variance=False)(x), LOW, X + 300),
    "logarithm": (lambda net, x: dense(net, jnp.log1p(x)), HALF, abs(X) * 1e5),
    "fourier features": (lambda net, x: dense(net, Net(fourier)(x)), LOW, X),
    "a bias that is handed on": (biased, LOW, X, KEEP),
    "promoted carry": (scanned(rotated), LOW, X, T),
}


@pytest.mark.parametrize("case", CASES)
def test_it_equals_the_model_by_hand(case):
    body, dtype, *args = CASES[case]
    edited, variables = cast_of(body, dtype, args, MODULES)
    expected = jax.jit(lambda *args: Net(body, dtype).apply(*args).astype("f4"))(variables, *args)
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(jax.jit(edited)(variables, *args), expected)


def test_an_own_kernel_is_lowered_at_its_product():
    x = X + 2000
    edited, variables = cast_of(lambda net, x: own(net, x - 2000), LOW, [x])
    by_hand = Net(lambda net, x: own_by_hand(net, x - 2000).astype("f4"), LOW)
    assert yax.query("//dot_general/@out_dtype", edited) == ("bfloat16",)
    ours, theirs = (jax.jit(jax.value_and_grad(lambda v, f=f: f(v, x).sum())) for f in (edited, by_hand.apply))
    assert_close(ours(variables), theirs(variables), 0)


@pytest.mark.parametrize("recipe", [yax.lora(2), yax.quantize(8), yax.factorize(2)], ids=repr)
def test_so_is_one_that_is_adapted_or_stored(recipe):
    model = Net(lambda net, x: Net(lambda net, x: own(net, x - 3))(x))
    variables = model.init(KEY, X)
    exact = yax.sub("//Net/Net", recipe, yax.make_mox(model.apply)(variables, X))
    edited, weights = yax.sub("/*/*", yax.cast(LOW), exact), yax.migrate(exact, variables)
    assert set(yax.query("//dot_general/@out_dtype", edited)) == {"bfloat16"}
    assert_close(edited(weights, X), exact(weights, X), 0.1)


def written(net, x):
    cache = net.variable("cache", "last", jnp.zeros, (4, 3, 4))
    cache.value = jax.lax.dynamic_update_slice(cache.value, x * 2, (0, 0, 0))
    return dense(net, cache.value)


@pytest.mark.parametrize(
    "body",
    [
        scanned(lambda net, x, t: jnp.tanh(dense(net, x))),
        lambda net, x, t: scanned(rotated)(net, dense(net, x), t),
        lambda net, x, t: nn.RNN(nn.SimpleCell(4, dtype=net.dtype))(x),
        lambda net, x, t: written(net, x),
    ],
    ids=["a lowered result", "a lowered start", "a cell", "a cache"],
)
def test_types_that_do_not_agree_by_hand(body):
    variables = randomised(jax.eval_shape(Net(body).init, KEY, X, T))
    mox = yax.make_mox(lambda *args: Net(body).apply(*args, mutable="cache"))(variables, X, T)
    edited = yax.sub("/*/*", yax.cast(LOW), mox)
    assert set(yax.query("//dot_general/@out_dtype", edited)) == {"bfloat16"}
    assert_close(jax.jit(edited)(variables, X, T), jax.jit(mox)(variables, X, T), 0.05)


class Recurrent(eqx.Module):
    cell: eqx.Module
    step: Callable = eqx.field(static=True)

    def __call__(self, xs):
        return jax.lax.scan(lambda h, x: (self.step(self.cell, h, x), None), jnp.zeros(4), xs)[0]


def nnx_tanh():
    from flax import nnx

    class Tanh(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(8, 4, rngs=nnx.Rngs(0))

        def __call__(self, xs):
            return jax.lax.scan(lambda h, x: (jnp.tanh(self.linear(jnp.append(h, x))), None), jnp.zeros(4), xs)[0]

    return Tanh()


def equinox_gru():
    return Recurrent(eqx.nn.GRUCell(4, 4, key=KEY), lambda cell, h, x: cell(x, h))


@pytest.mark.parametrize("make", [equinox_gru, nnx_tanh])
def test_a_loop_that_starts_from_zeros(make):
    model = make()
    edited = yax.sub("/*/*", yax.cast(LOW), yax.make_mox(model)(X[0]))
    assert set(yax.query("//dot_general/@out_dtype", edited)) == {"bfloat16"}
    assert_close(edited(model, X[0]), model(X[0]), 0.02)


def test_a_loop_that_cannot_keep_its_types_is_refused_with_a_fix():
    def body(net, x):
        def step(net, x):
            return jnp.tanh(dense(net, x)).astype(net.dtype or x.dtype), None

        return nn.scan(step, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)(net, x)[0]

    with pytest.raises(yax.EditError, match="Cast the layers inside it"):
        cast_of(body, LOW, [X])
    edited, variables = cast_of(body, LOW, [X], "//Dense")
    assert_close(edited(variables, X), Net(body).apply(variables, X), 0.05)


def test_a_module_is_selected_with_its_compact_helper():
    class Storing(nn.Module):
        dtype: Any = None

        def setup(self):
            self.dense = nn.Dense(4, dtype=self.dtype)

        @nn.compact
        def store(self, x):
            self.variable("cache", "last", jnp.zeros, x.shape, x.dtype).value = x
            return x

        def __call__(self, x):
            return self.store(self.dense(x))

    variables = Storing().init(KEY, X)
    edited = yax.sub(MODULES, yax.cast(LOW), yax.make_mox(Storing().apply)(variables, X, mutable="cache"))
    expected = jax.tree.map(np.float32, Storing(LOW).apply(variables, X, mutable="cache"))
    assert_close(edited(variables, X, mutable="cache"), expected, 0)
