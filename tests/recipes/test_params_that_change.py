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
        if self.writes and self.is_mutable_collection("params"):
            self.put_variable("params", "w", w / jnp.linalg.norm(w.astype(jnp.float32)))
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


@pytest.mark.parametrize(("model", "recipe"), [(Own(), COPYING[0]), (Lifted(), COPYING[1]), (Own(), COPYING[3])])
def test_mutable_params_come_back_as_they_are_stored(model, recipe):
    edited, weights = edit(model, recipe, mutable=True)
    weights = jax.tree.map(lambda x: x + jnp.asarray(0.1, x.dtype), weights)
    same = jax.tree.map(
        lambda a, b: a.dtype == b.dtype and (a == b).all(), edited(weights, X, mutable=True)[1], weights
    )
    assert jax.tree.all(same)


@pytest.mark.parametrize("recipe", [COPYING[0], COPYING[1], COPYING[3], yax.prune(0.5)], ids=repr)
def test_a_write_over_a_changed_copy_is_refused(recipe):
    with pytest.raises(yax.EditError, match=r"writes to (a|the) param"):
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
    merged = yax.merge(between, yax.merge(edited, weights, since=between, evaluating=True))
    assert_close(model.apply(merged, X), edited(weights, X))


class WeightDrop(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        first, second = (self.param(name, nn.initializers.normal(0.3), (8, 8)) for name in ("first", "second"))
        return jnp.tanh(x @ first) @ nn.Dropout(0.25, deterministic=not train)(second)


@pytest.mark.parametrize("recipe", [yax.lora(2), yax.dora(2), yax.fake_quantize(3)], ids=repr)
def test_a_kernel_keeps_its_edit_under_dropout_that_was_not_traced(recipe):
    edited, weights = edit(WeightDrop(), recipe)
    weights, rngs = randomised(weights), {"dropout": KEY}
    assert_close(
        edited(weights, X, True, rngs=rngs), WeightDrop().apply(yax.merge(edited, weights), X, True, rngs=rngs)
    )


@pytest.mark.parametrize("order", [1, -1])
def test_a_cast_from_outside_reaches_a_restored_kernel(order):
    model = nn.Sequential([Own()])
    edited = yax.make_mox(model)(X)
    for query, recipe in [("//Own", yax.quantize(8)), ("//Sequential", yax.cast(jnp.bfloat16))][::order]:
        edited = yax.sub(query, recipe, edited)
    assert yax.query("//dot_general/@out_dtype", edited) == ("bfloat16",)


def test_a_quantised_kernel_goes_into_a_shard_map():
    class Sharded(nn.Module):
        @nn.compact
        def __call__(self, x):
            mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
            product = jax.shard_map(jnp.dot, mesh=mesh, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
            return product(x, self.param("w", nn.initializers.normal(1), (8, 8)))

    edited, weights = edit(Sharded(), yax.quantize(8))
    assert_close(edited(weights, X), X @ yax.merge(edited, weights)["params"]["w"])
