"""Recipes on weights keep the precision that a layer asks for, and take weights of any dtype and in any memory."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.checks import KEY, assert_close, normal, randomised
from support.kits import Layer, by_path

import yax_nb as yax

X, LOW = normal(2, 4), jnp.bfloat16
MODEL = nn.Sequential([nn.Dense(4), nn.Dense(4)])
VARIABLES = randomised(jax.eval_shape(MODEL.init, KEY, X))


def precisions(mox):
    return {
        node.params["precision"]
        for node in yax.query(yax.XPath("//dot_general | //conv_general_dilated", missing_ok=True), mox)
    }


def as_dtype(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


@pytest.mark.parametrize("precision", ["default", "high", "highest", lax.DotAlgorithmPreset.BF16_BF16_F32], ids=str)
@pytest.mark.parametrize("recipe", [yax.factorize(2), yax.lora(2)], ids=repr)
def test_new_products_have_the_precision_of_the_layer(recipe, precision):
    layers = [nn.Dense(4, precision=precision)]
    layers += [nn.Conv(4, (2,), precision=precision)] if isinstance(precision, str) else []
    mox = yax.make_mox(nn.Sequential(layers).apply)(jax.eval_shape(nn.Sequential(layers).init, KEY, X), X)
    assert precisions(yax.sub(yax.XPath("//Dense | //Conv", missing_ok=True), recipe, mox)) == precisions(mox)


@pytest.mark.parametrize("recipe", [yax.lora(2), yax.dora(2)], ids=repr)
def test_the_adapter_of_an_embedding_is_as_exact_as_the_lookup(recipe):
    embed, ids = nn.Embed(5, 4), np.arange(3)
    mox = yax.make_mox(embed.apply)(jax.eval_shape(embed.init, KEY, ids), ids)
    assert precisions(yax.sub("//Embed", recipe, mox)) == {(lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize("recipe", [yax.lora(2), yax.dora(2)], ids=repr)
def test_adapters_on_bfloat16_kernels_are_float32(kit, recipe):
    model = kit.net(Layer())
    model = model.with_params(as_dtype(model.params, LOW))
    tuned = model.migrated(yax.sub(f"//Block/{kit.DENSE}", recipe, model.mox))
    assert {path for path, p in tuned.params.items() if p.dtype == jnp.float32} == tuned.params.keys() - model.params
    assert {p.dtype.name for p in kit.params(yax.merge(tuned.function, tuned.weights)).values()} == {"bfloat16"}


@pytest.mark.parametrize("dtype", [LOW, jnp.float32])
def test_adapters_of_either_dtype_leave_that_of_the_result(dtype):
    dense, x = nn.Dense(4, use_bias=False), X.astype(LOW)
    kernel, a, b = (normal(*shape).astype(LOW) for shape in [(4, 4), (4, 2), (2, 4)])
    tuned = yax.sub("//Dense", yax.lora(2), yax.make_mox(dense.apply)({"params": {"kernel": kernel}}, x))
    weights = {"params": {"kernel": kernel, "lora": as_dtype({"a": a, "b": b}, dtype)}}
    assert_close(tuned(weights, x), x @ kernel + x @ a @ b, 0)
    merged = (np.float32(kernel) + np.float32(a) @ np.float32(b)).astype(LOW)
    assert_close(yax.merge(tuned, weights)["params"]["kernel"], merged, 0)


def test_kernels_are_not_rounded_to_the_dtype_that_was_traced():
    mox = yax.make_mox(MODEL.apply)(as_dtype(VARIABLES, LOW), X)
    thin = yax.sub("//Dense", yax.factorize(4), mox)
    with pytest.raises(yax.EditError, match=r"is float32, but was traced as bfloat16.*replay"):
        yax.migrate(thin, VARIABLES)
    thin = yax.replay(thin, yax.make_mox(MODEL.apply)(VARIABLES, X))
    assert_close(yax.merge(thin, yax.migrate(thin, VARIABLES)), VARIABLES)

    sparse = yax.sub("//Dense", yax.prune(0.25), mox)
    weights = yax.migrate(sparse, VARIABLES, since=mox)
    assert_close(yax.merge(sparse, weights), weights, 0)
    assert_close(sparse(weights, X), MODEL.apply(weights, X))


def on_mesh(tree):
    mesh = jax.make_mesh((1,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P()))


def test_qlora_runs_on_a_mesh_that_is_not_set():
    variables = on_mesh(VARIABLES)
    edited = yax.sub(
        "//Dense", yax.lora(2), yax.sub("//Dense", yax.quantize(8), yax.make_mox(MODEL.apply)(variables, X))
    )
    weights = yax.migrate(edited, variables)
    assert_close(edited(weights, X), MODEL.apply(yax.merge(edited, weights), X))


RECIPES = [yax.quantize(8), yax.factorize(2), yax.prune(0.5), yax.lora(2), yax.dora(2), yax.roll()]


@pytest.mark.parametrize("place", [lambda tree: tree, on_mesh], ids=["one device", "mesh"])
@pytest.mark.parametrize("recipe", RECIPES, ids=repr)
def test_weights_in_pinned_host_memory_migrate_and_merge_there(recipe, place):
    variables = place(VARIABLES)
    mox = yax.make_mox(MODEL.apply)(variables, X)
    edited = yax.sub("//Dense", recipe, mox)
    pinned = jax.tree.map(lambda x: jax.device_put(x, x.sharding.with_memory_kind("pinned_host")), variables)
    weights, expected = (yax.migrate(edited, each, since=mox) for each in (pinned, variables))
    merged = yax.merge(edited, weights)
    assert_close((weights, merged), (expected, yax.merge(edited, expected)))
    old = [x for path, x in by_path((weights, merged)).items() if "lora" not in path]
    assert {x.sharding.memory_kind for x in old} == {"pinned_host"}


@pytest.mark.parametrize("place", [lambda tree: tree, on_mesh], ids=["one device", "mesh"])
def test_weights_in_pinned_host_memory_are_folded_and_resized(place):
    model = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=True), nn.Dense(2)])
    variables = place(jax.tree.map(jnp.abs, randomised(jax.eval_shape(model.init, KEY, X))))
    mox = yax.make_mox(model.apply)(variables, X)
    pinned = jax.tree.map(lambda x: jax.device_put(x, x.sharding.with_memory_kind("pinned_host")), variables)
    for query, recipe in {"//BatchNorm": yax.fold_batchnorm(), "(//Dense)[1]": yax.configure(features=6)}.items():
        edited = yax.sub(query, recipe, mox, resize=True)
        assert_close(edited(jax.device_get(yax.migrate(edited, pinned)), X), model.apply(variables, X))


@pytest.mark.parametrize("recipe", [yax.quantize(8), yax.prune(0.5)], ids=repr)
def test_rolled_weights_on_a_mesh_take_a_recipe_with_a_plain_input(recipe):
    variables = on_mesh(VARIABLES)
    mox = yax.make_mox(MODEL.apply)(variables, X)
    edited = yax.sub("//Dense", recipe, yax.sub("//Dense", yax.roll(), mox))
    weights = yax.migrate(edited, variables, since=mox)
    assert_close(edited(weights, X), MODEL.apply(yax.merge(edited, weights), X))
