"""Modules that normalise their params, write to them, or hand them back from a lifted transform."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.checks import KEY, assert_close, normal, randomised

import yax_nb as yax

X = normal(4, 8)
COPYING = [yax.cast(jnp.bfloat16), yax.dora(2), yax.fake_quantize(3), yax.quantize(8)]


class Own(nn.Module):
    writes: bool = False

    @nn.compact
    def __call__(self, x):
        w = self.param("w", nn.initializers.normal(1), (8, 8))
        if self.writes:
            self.put_variable("params", "w", w / 2)
        return x @ w


class Lifted(nn.Module):
    def setup(self):
        self.w = self.param("w", nn.initializers.normal(1), (8, 8))

    @nn.remat
    def product(self, x):
        return x @ self.w

    def __call__(self, x):
        return self.product(x)


class Normed(nn.Module):
    is_spectral: bool

    @nn.compact
    def __call__(self, x):
        dense = nn.Dense(6)
        return nn.SpectralNorm(dense)(x, update_stats=False) if self.is_spectral else nn.WeightNorm(dense)(x)


def edit(model, recipe, **kwargs):
    variables = model.init(KEY, X)
    edited = yax.sub("/*/*", recipe, yax.make_mox(model.apply)(variables, X, **kwargs))
    return edited, yax.migrate(edited, variables)


@pytest.mark.parametrize(("model", "recipe"), [(Own(), COPYING[0]), (Lifted(), COPYING[1])], ids=["cast", "dora"])
def test_mutable_params_come_back_as_they_are_stored(model, recipe):
    edited, weights = edit(model, recipe, mutable=True)
    weights = randomised(weights)
    same = jax.tree.map(
        lambda a, b: a.dtype == b.dtype and (a == b).all(), edited(weights, X, mutable=True)[1], weights
    )
    assert jax.tree.all(same)


@pytest.mark.parametrize(("recipe", "message"), [(COPYING[0], "back as bfloat16"), (COPYING[1], "writes to a param")])
def test_a_write_over_a_changed_copy_is_refused(recipe, message):
    with pytest.raises(yax.EditError, match=message):
        edit(Own(writes=True), recipe, mutable=True)


def test_an_adapter_goes_in_before_the_spectral_norm():
    model = Normed(is_spectral=True)
    edited, weights = edit(model, yax.lora(2))
    weights = randomised(weights)

    def by_hand(params):
        dense = {**params["Dense_0"], "kernel": params["Dense_0"]["kernel"] + params["lora"]["a"] @ params["lora"]["b"]}
        return model.apply({**weights, "params": {"Dense_0": dense}}, X)

    assert_close(edited(weights, X), by_hand(weights["params"]))
    assert_close(model.apply(yax.merge(edited, weights), X), by_hand(weights["params"]))
    ours = jax.grad(lambda params: jnp.sin(edited({**weights, "params": params}, X)).sum())(weights["params"])
    assert_close(ours, jax.grad(lambda params: jnp.sin(by_hand(params)).sum())(weights["params"]))


def test_dora_inside_a_weight_norm_is_refused_and_lora_works():
    model = Normed(is_spectral=False)
    with pytest.raises(yax.EditError, match="Use `lora` there"):
        edit(model, yax.dora(2))
    edited, weights = edit(model, yax.lora(2))
    assert_close(edited(weights, X), model.apply(model.init(KEY, X), X))


def test_a_norm_folded_into_a_factor_merges_as_the_refusal_says():
    model = nn.Sequential([nn.Dense(8), nn.BatchNorm(use_running_average=True)])
    between, _ = edit(model, yax.factorize(3))
    edited = yax.sub("//BatchNorm", yax.fold_batchnorm(), between)
    weights = randomised(yax.migrate(edited, model.init(KEY, X)))
    with pytest.raises(yax.EditError, match="two steps"):
        yax.merge(edited, weights)
    assert_close(model.apply(yax.merge(between, yax.merge(edited, weights, since=between)), X), edited(weights, X))
