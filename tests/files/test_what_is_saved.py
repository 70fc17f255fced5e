"""Statistics, rules and groups come back from a folder, and foreign files are left alone."""

import json

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.checks import KEY, assert_close, assert_tight, randomised
from support.saved_models import ADAPTERS, MODEL, MOX, TRAINED, TUNED, VARIABLES, X, by_hand

import yax_nb as yax


def moved(tree):
    return jax.tree.map(lambda w: w + 1 if eqx.is_inexact_array(w) else w, tree)


def linen_normed():
    model = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=True)])
    return model.apply, model.init(KEY, X)


def nnx_normed():
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, use_running_average=True, rngs=rngs))
    return lambda model, x: model(x), model


@pytest.mark.parametrize("make", [linen_normed, nnx_normed])
def test_statistics_are_always_saved(make, tmp_path):
    function, original = make()
    mox = yax.make_mox(function)(original, X)
    tuned = yax.sub(yax.XPath("//Dense | //Linear", missing_ok=True), yax.lora(2), mox)
    start = yax.migrate(tuned, original)
    weights = yax.join(moved(yax.split("/*", tuned, start, leaf=["a", "b", "mean", "var"])[0]), start)
    adapters, rest = yax.split("//*[@added]", tuned, weights)
    with pytest.raises(yax.EditError, match=r"running statistics[\s\S]*mean[\s\S]*`rest=rest`"):
        yax.save(tmp_path, tuned, adapters)
    yax.save(tmp_path, tuned, adapters, rest=rest)
    assert len(load_file(tmp_path / "weights.safetensors")) == 4
    edited, loaded = yax.load(tmp_path, mox, original)
    assert_tight(edited(loaded, X), tuned(weights, X))


def test_statistics_in_an_argument_of_their_own_are_saved(tmp_path):
    def run(model, x, state):
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)

    layers = [eqx.nn.Linear(4, 4, key=KEY), eqx.nn.BatchNorm(4, "batch", mode="batch")]
    original, start = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)
    mox = yax.make_mox(run)(original, X, start)
    tuned = yax.sub("//Linear", yax.lora(2), mox)
    model, state = moved(yax.migrate(tuned, original)), moved(start)
    with pytest.raises(yax.EditError, match="running statistics"):
        yax.save(tmp_path, tuned, model)
    yax.save(tmp_path, tuned, model, rest=state)
    for given in (None, (original, start)):
        both = yax.load(tmp_path, mox, given)[1], (model, state)
        assert_tight(*(jax.tree.leaves(eqx.filter(each, eqx.is_array)) for each in both))
    with pytest.raises(yax.EditError, match="several arguments in a tuple"):
        yax.load(tmp_path, mox, original)


def test_a_weights_file_beside_a_save_that_is_not_its_own_stays(tmp_path):
    file = yax.save(tmp_path, TUNED) / "weights.safetensors"
    save_file({"mine": np.ones(2, "f4")}, file)
    with pytest.raises(yax.YaxError, match="not part of its save"):
        yax.save(tmp_path, TUNED, ADAPTERS)
    assert "mine" in load_file(file)


def test_numpy_weights_that_are_trained_in_place_are_a_later_state(tmp_path):
    weights = jax.tree.map(np.array, VARIABLES)
    mox = yax.make_mox(MODEL.apply)(weights, X)
    for _ in range(2):
        for array in jax.tree.leaves(weights):
            array += 1
        yax.save(tmp_path, mox, weights)
    assert_tight(yax.load(tmp_path, mox)[1], jax.tree.map(jnp.asarray, weights))


def test_a_rule_is_saved_as_what_it_chose(tmp_path):
    def activations(x):
        return jax.nn.relu(jax.nn.relu(x - 1) - 1) + jax.nn.relu(x)

    mox = yax.make_mox(activations)(X)
    choices = dict(zip(yax.query("//relu", mox), [yax.call(jnp.sin), None, yax.call(jnp.cos)]))
    yax.save(tmp_path / "calls", yax.sub("//relu", yax.rule(lambda path, node: choices[node] or node), mox))
    assert_close(yax.load(tmp_path / "calls", mox)[0](X), jax.nn.relu(jnp.sin(X - 1) - 1) + jnp.cos(X))

    tuned = yax.sub("//Dense", yax.rule(lambda path, node: yax.lora(node.attrs["features"] // 2)), MOX)
    weights = randomised(yax.migrate(tuned, VARIABLES))
    edited, loaded = yax.load(yax.save(tmp_path / "ranks", tuned, weights), MOX)
    assert repr(edited.edits) == repr(tuned.edits)
    again, loaded = yax.load(yax.save(tmp_path / "ranks", edited, moved(loaded)), MOX)
    assert_tight(again(loaded, X), tuned(moved(weights), X))


def test_a_rule_that_makes_closures_is_saved_by_its_name(tmp_path):
    def scaled(path, node):
        return yax.wrap(lambda f, x: f(x) * node.attrs["features"])

    yax.save(tmp_path, yax.sub("//Dense", yax.rule(scaled), MOX))
    assert json.loads((tmp_path / "edits.json").read_text())["functions"] == ["scaled"]


def test_a_closure_whose_variable_has_moved_on_is_refused(tmp_path):
    scale = 2.0
    edited = yax.sub("//Dense", yax.wrap(lambda f, x: scale * f(x)), MOX)
    scale = 3.0
    with pytest.raises(yax.YaxError, match="no longer computes what it did"):
        yax.save(tmp_path, edited)


def test_a_trace_with_groups_takes_a_save_with_or_without_them(tmp_path):
    def shifted(weights, x):
        return doubled_sine(MODEL.apply(weights, x))

    def doubled_sine(x):
        return jnp.sin(x) * 2

    mox = yax.make_mox(shifted)(VARIABLES, X)
    grouped = yax.group(doubled_sine, mox)
    for name, start in {"with": grouped, "without": mox}.items():
        folder = yax.save(tmp_path / name, yax.sub("//Dense", yax.lora(2, alpha=6), start), ADAPTERS)
        edited, weights = yax.load(folder, grouped, VARIABLES)
        assert yax.query("count(//doubled_sine)", edited) == 1
        assert_close(edited(weights, X), 2 * jnp.sin(by_hand(TRAINED)))


@pytest.mark.parametrize("format", ["yax", "peft"])
def test_a_head_that_was_loaded_with_adapters_is_not_left_behind(format, tmp_path):
    tuned = yax.sub("(//Dense)[1]", yax.lora(2), MOX)
    picked = moved(yax.split("//LoRA | (//Dense)[2]", tuned, yax.migrate(tuned, VARIABLES))[0])
    edited, weights = yax.load(yax.save(tmp_path / "first", tuned, picked, format=format), MOX, VARIABLES)
    adapters, rest = yax.split("//*[@added]", edited, weights)
    with pytest.raises(yax.EditError, match="layers_2/kernel"):
        yax.save(tmp_path / "second", edited, adapters, format=format)
    folder = yax.save(tmp_path / "second", edited, adapters, rest=rest, format=format)
    assert_tight(yax.load(folder, MOX, VARIABLES)[1], yax.join(picked, VARIABLES))


@pytest.mark.parametrize("format", ["yax", "peft"])
def test_a_trained_head_is_saved_from_the_rest_whatever_other_edits_start_from_it(format, tmp_path):
    tuned = yax.sub("(//Dense)[1]", yax.lora(2), MOX)
    picked, rest = yax.split("//LoRA | (//Dense)[2]", tuned, yax.migrate(tuned, VARIABLES))
    yax.save(tmp_path, tuned, yax.join(moved(picked), rest), format=format)
    trained = yax.join(moved(moved(picked)), rest)
    yax.migrate(yax.sub("//Dense", yax.quantize(8), MOX), yax.merge(tuned, trained))
    adapters, rest = yax.split("//LoRA", tuned, trained)
    for folder in (
        yax.save(tmp_path, tuned, trained, format=format),
        yax.save(tmp_path / "part", tuned, adapters, rest=rest, format=format),
    ):
        assert_tight(yax.load(folder, MOX, VARIABLES)[1], trained)
