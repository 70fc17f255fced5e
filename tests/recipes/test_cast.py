"""`cast` on the modules and caches that people have."""

import gc
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checks import KEY, assert_close, normal, randomised
from support.edit_models import Around

import yax_nb as yax

X, LOW = normal(2, 4), jnp.bfloat16


class Einsum(nn.Module):
    """Its `dtype` is that in which the weights are made."""

    dtype: Any = None
    is_exact: bool = False

    @nn.compact
    def __call__(self, x):
        x = x.astype(jnp.float32) if self.is_exact else x
        return jnp.einsum("bi,io->bo", x, self.param("w", nn.initializers.normal(1.0), (4, 4), self.dtype))


class Decoder(nn.Module):
    dtype: Any = None

    @nn.compact
    def __call__(self, x):
        return nn.MultiHeadDotProductAttention(2, decode=True, dtype=self.dtype)(x)


def low(tree):
    return jax.tree.map(lambda x: x.astype(LOW) if x.dtype == jnp.float32 else x, tree)


def high(tree):
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == LOW else x, tree)


def test_a_module_whose_dtype_only_initialises():
    model = nn.Sequential([Einsum(), Einsum()])
    variables = model.init(KEY, X)
    edited = yax.sub("//Sequential", yax.cast(LOW), yax.make_mox(model.apply)(variables, X))
    assert_close(edited(variables, X), high(model.apply(*low((variables, X)))), 0)


@pytest.mark.parametrize(
    "product", [lambda x, w: x @ (w[0] * 0.5), lambda x, w: jax.lax.ragged_dot(x, w, jnp.ones(2, int))]
)
def test_such_a_module_with_a_scaled_kernel_or_experts(product):
    class Experts(nn.Module):
        dtype: Any = None

        @nn.compact
        def __call__(self, x):
            return product(x, self.param("w", nn.initializers.normal(1.0), (2, 4, 4), self.dtype))

    variables = Experts().init(KEY, X)
    edited = yax.sub("//Experts", yax.cast(LOW), yax.make_mox(Experts().apply)(variables, X))
    assert_close(edited(variables, X), high(Experts().apply(*low((variables, X)))), 0)


def test_a_module_that_sets_its_own_precision_is_named():
    model = Around(lambda _, x: Einsum(is_exact=True)(x))
    with pytest.warns(yax.YaxWarning, match="dot_general.* still computes in float32"):
        yax.sub("//Around", yax.cast(LOW), yax.make_mox(model)(X))


def test_a_decoding_step_keeps_its_cache_as_it_is_stored():
    tokens = normal(2, 3, 4)
    variables = Decoder().init(KEY, tokens)
    edited = yax.sub("//Decoder", yax.cast(LOW), yax.make_mox(Decoder().apply)(variables, tokens[:, :1], mutable=True))
    by_hand = {**variables, "cache": low(variables["cache"])}
    for step in range(3):
        out, variables = edited(variables, tokens[:, step, None], mutable=True)
        expected, by_hand = Decoder(LOW).apply(by_hand, tokens[:, step, None].astype(LOW), mutable=True)
        assert_close((out, variables), high((expected, by_hand)), 0)


def test_a_loop_that_makes_its_own_cache():
    def generate(model, params, x):
        def step(carry, _):
            y, state = model.apply({"params": params, **carry[1]}, carry[0].astype(model.dtype), mutable=["cache"])
            return (y.astype(x.dtype), state), None

        cache = model.init(KEY, jnp.zeros((2, 3, 4)))["cache"]
        return jax.lax.scan(step, (x, {"cache": cache}), length=3)[0][0]

    params, x = Decoder().init(KEY, X[:, None])["params"], X[:, None]
    edited = yax.sub("//Decoder", yax.cast(LOW), yax.make_mox(partial(generate, Decoder(jnp.float32)))(params, x))
    assert set(yax.query("//scan//dot_general/@out_dtype", edited)) == {"bfloat16"}
    assert_close(edited(params, x), generate(Decoder(LOW), params, x), 0)


def test_what_a_module_puts_into_a_dict_reaches_its_caller():
    class Writer(nn.Module):
        @nn.compact
        def __call__(self, x, cache):
            cache["keys"] = cache["keys"].at[0].set(nn.Dense(4)(x)[0])
            return x

    def body(_, x):
        cache = {"keys": jnp.zeros((3, 4)), "exact": x / 3}
        Writer()(x, cache)
        return cache

    variables = randomised(Around(body).init(KEY, X))
    mox = yax.make_mox(Around(body).apply)(variables, X)
    got = yax.sub("//Writer", yax.cast(LOW), mox)(variables, X)
    assert_close(got, mox(variables, X), 0.05)
    np.testing.assert_array_equal(got["exact"], X / 3)


def test_without_casting_back_an_inner_cast_protects_a_sum():
    class Norm(nn.Module):
        def __call__(self, x):
            return x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True))

    model = Around(lambda dense, x: Norm()(dense(x)))
    variables, x = jax.tree.map(lambda w: w + 3e4, model.init(KEY, X)), jnp.ones((1, 4))
    mox = yax.make_mox(model.apply)(variables, x)
    half = yax.sub("//Around", yax.cast(jnp.float16), mox)
    assert np.isnan(half(variables, x)).all()
    assert_close(yax.sub("//Dense | //Norm", yax.cast(jnp.float32, back=False), half)(variables, x), mox(variables, x))
    assert yax.sub("//Around", yax.cast(LOW, back=False), mox)(variables, x).dtype == LOW


def test_a_submodule_that_is_handed_out_keeps_its_shared_layer_after_a_collection():
    class User(nn.Module):
        dense: nn.Module
        dtype: object

        def __call__(self, x):
            return self.dense(x)

    class Owner(nn.Module):
        dtype: object = jnp.float32

        def setup(self):
            self.shared = nn.Dense(4, dtype=self.dtype)
            self.user = User(self.shared, self.dtype)

        def part(self):
            return self.user

    def run(owner, x):
        user = owner.part()
        gc.collect()
        return user(x)

    x = jnp.ones((2, 4))
    variables = Owner().init(jax.random.key(0), x, method=run)
    mox = yax.make_mox(lambda variables, x: Owner().apply(variables, x, method=run))(variables, x)
    edited = yax.sub("//Owner | //User", yax.cast(jnp.bfloat16), mox)
    assert (edited(variables, x) == Owner(jnp.bfloat16).apply(variables, x, method=run)).all()


def test_a_counter_in_a_cache_goes_on_past_256():
    class Mean(nn.Module):
        @nn.compact
        def __call__(self, x):
            steps = self.variable("cache", "steps", jnp.float32, 255)
            steps.value += 1
            return nn.Dense(4)(x) / steps.value

    variables = Mean().init(KEY, X)
    low = yax.sub("//Mean", yax.cast(LOW), yax.make_mox(Mean().apply)(variables, X, mutable="cache"))
    assert low(variables, X, mutable="cache")[1]["cache"]["steps"] == 257
