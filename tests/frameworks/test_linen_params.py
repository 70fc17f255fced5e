"""Flax's check of a param's shape is spared only where it is sure to pass."""

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.checks import KEY, assert_close, normal, randomised

import yax_nb as yax

X = normal(2, 4)


calls = []


def noting(key, shape, dtype):
    calls.append(shape)
    return jnp.zeros(shape, dtype)


@pytest.mark.parametrize("layer", [nn.Dense, nn.DenseGeneral])
def test_like_params_are_checked_once_and_keep_their_own_values(layer):
    model = nn.Sequential([layer(n, kernel_init=nn.with_partitioning(noting, (None, None))) for n in (4, 4, 4, 2)])
    variables = randomised(model.init(KEY, X))
    calls.clear()
    mox = yax.make_mox(model.apply)(variables, X)
    assert calls == [(4, 4), (4, 2)]
    assert_close(mox(variables, X), model.apply(variables, X))


def doubling(key, shape):
    return jnp.zeros((2 * shape[0],))


@pytest.mark.parametrize(
    ("second", "stored", "error"),
    [
        (("b", nn.initializers.zeros, (4,)), 1, flax.errors.ScopeParamShapeError),
        (("b", doubling, (4,)), 4, flax.errors.ScopeParamShapeError),
        (("a", nn.initializers.zeros, (4,)), 4, flax.errors.NameInUseError),
        (("c", nn.initializers.zeros, (4,)), 4, flax.errors.ScopeParamNotFoundError),
    ],
    ids=["another shape", "another initialiser", "a name in use", "missing"],
)
def test_what_flax_refuses_is_refused_after_a_param_that_passed(second, stored, error):
    class Two(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x * self.param("a", nn.initializers.zeros, (4,)) + self.param(*second)

    variables = {"params": {"a": jnp.ones(4), "b": jnp.ones(stored)}}
    for apply in Two().apply, yax.make_mox(Two().apply):
        with pytest.raises(error):
            apply(variables, X)


def test_a_param_of_the_modules_own_stays():
    class Assigning(nn.Module):
        def setup(self):
            self.param = self.param("scale", nn.initializers.ones, (4,))

        def __call__(self, x):
            return x * self.param

    class Overriding(nn.Dense):
        def param(self, *args, **kwargs):
            return 2 * super().param(*args, **kwargs)

    model = nn.Sequential([Assigning(), Assigning(), Overriding(4), Overriding(4)])
    variables = randomised(jax.eval_shape(model.init, KEY, X))
    assert_close(yax.make_mox(model.apply)(variables, X)(variables, X), model.apply(variables, X))


def test_a_bound_module_is_left_as_it_was():
    bound = nn.Dense(4).bind(nn.Dense(4).init(KEY, X))
    yax.make_mox(lambda x: bound(x))(X)
    assert "param" not in vars(bound)


def test_an_initialiser_that_draws_a_key_moves_the_stream_as_in_apply():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x):
            for name in "ab":
                x += self.param(name, lambda _, shape: jax.random.normal(self.make_rng("noise"), shape), (4,))
            return x + jax.random.normal(self.make_rng("noise"), x.shape)

    variables, rngs = Noisy().init(KEY, X), {"noise": KEY}
    mox = yax.make_mox(Noisy().apply)(variables, X, rngs=rngs)
    assert_close(mox(variables, X, rngs=rngs), Noisy().apply(variables, X, rngs=rngs))


def test_what_an_initialiser_closes_over_counts():
    def times(count):
        return lambda _, shape: jnp.ones(count * shape[0])

    class Two(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x * self.param("a", times(1), (1,)) * self.param("b", times(4), (1,))

    with pytest.raises(flax.errors.ScopeParamShapeError):
        yax.make_mox(Two().apply)({"params": {"a": jnp.ones(1), "b": jnp.ones(1)}}, X)
