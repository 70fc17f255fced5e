"""`roll` on what only NNX has: variables that calls change in place, and objects that blocks share."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from support.checks import assert_close, normal
from support.uncompiled import uncompiled

import yax_nb as yax

X = normal(2, 1, 4)


class Normed(nnx.Module):
    def __init__(self, rngs):
        named = nnx.with_partitioning(nnx.initializers.normal(1), (None, "model"), eager_sharding=False)
        self.linear, self.norm = nnx.Linear(4, 4, kernel_init=named, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.calls = nnx.data(jnp.zeros(()))
        self.gains = nnx.List([nnx.Param(rngs.normal((4,))) for _ in range(2)])

    def __call__(self, x):
        self.calls = self.calls + 1
        return self.norm(self.linear(x)) * self.gains[0][...] + self.gains[1][...]


class Noisy(nnx.Module):
    """All draw from one stream, and use one more layer that they share."""

    def __init__(self, rngs, shared):
        self.linear, self.rngs, self.shared = nnx.Linear(4, 4, rngs=rngs), rngs, shared

    def __call__(self, x):
        return self.shared(self.linear(x)) + self.rngs.normal(x.shape)


class Decoding(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(1, 4, decode=True, rngs=rngs)
        self.attention.init_cache((2, 3, 4))

    def __call__(self, x):
        return x + self.attention(x)


def noisy():
    rngs = nnx.Rngs(0)
    shared = nnx.Linear(4, 4, rngs=rngs)
    return nnx.Sequential(*(Noisy(rngs, shared) for _ in range(3)))


def stack_of(cls):
    return nnx.Sequential(*(cls(nnx.Rngs(seed)) for seed in range(3)))


def rolled(model):
    return yax.sub("/*/*/module_call", yax.roll(), yax.make_mox(model)(X))


def twice(model):
    """The results of two calls, and the model after them."""
    graphdef, state = nnx.split(model)

    def run(state):
        model = nnx.merge(graphdef, state, copy=True)
        return [model(X), model(2 * X)], nnx.state(model)

    outputs, state = uncompiled(run, state)
    return outputs, nnx.merge(graphdef, state)


@pytest.mark.parametrize(
    "build", [lambda: stack_of(Normed), noisy, lambda: stack_of(Decoding)], ids=["statistics", "shared", "cache"]
)
def test_state_goes_on_as_it_did(build):
    model = build()
    edited = rolled(model)
    assert yax.query("//scan/@length", edited) == (3,)
    (outputs, after), (expected, expected_after) = twice(yax.migrate(edited, model)), twice(model)
    assert_close(outputs, expected, 1e-3)
    states = (nnx.state(each, nnx.Not(nnx.RngKey)) for each in (yax.merge(edited, after), expected_after))
    assert_close(*states, 1e-3)


def test_axis_names_follow_and_the_original_stays():
    model = stack_of(Normed)
    before = nnx.state(nnx.clone(model))
    edited = rolled(model)
    stacked = yax.migrate(edited, model)
    assert nnx.get_partition_spec(nnx.state(stacked))["layers"][0]["linear"]["kernel"].get_value() == jax.P(
        None, None, "model"
    )
    assert_close(nnx.state(model), before)
    assert_close(nnx.state(yax.merge(edited, stacked)), before)


def test_the_rolled_model_trains_with_an_optimiser():
    def trained(model):
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(lambda m: m(X).mean())(model)))(
            model, optimizer
        )
        return model

    model = noisy()
    edited = rolled(model)
    stacked = trained(yax.migrate(edited, model))
    assert_close(nnx.state(yax.merge(edited, stacked), nnx.Param), nnx.state(trained(model), nnx.Param))


def test_a_block_of_the_rolled_model_cannot_run_alone():
    model = noisy()
    with pytest.raises(yax.EditError, match="called here without the rest"):
        yax.migrate(rolled(model), model).layers[0](X)


def test_a_trace_of_the_rolled_model_can_be_edited():
    model = noisy()
    stacked = yax.migrate(rolled(model), model)
    double = yax.wrap(lambda f, x: 2 * f(x))
    edited, expected = (yax.sub("//Linear[@name='linear']", double, yax.make_mox(each)(X)) for each in (stacked, model))
    assert_close(edited(stacked, X), expected(model, X))
