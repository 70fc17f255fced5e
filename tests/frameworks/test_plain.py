"""Models with no modules, traced with `weights=`. The oracle is the function on weights that are changed by hand."""

import copy
import json
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import weight_forms
from support.checks import assert_close, assert_near, normal, randomised

import yax_nb as yax

X, IDS = normal(3, 4), np.array([1, 4, 2])


def weight(*shape, seed):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) / 2, jnp.float32)


@jax.named_scope("linear")
def linear(params, x):
    return x @ params["w"] + params["b"]


def mlp(params, x):
    with jax.named_scope("hidden"):
        x = jax.nn.relu(linear(params["up"], x))
    return linear(params["down"], x)


def layer(fan_in, fan_out, seed, *stack):
    return {"w": weight(*stack, fan_in, fan_out, seed=seed), "b": weight(*stack, fan_out, seed=seed + 1)}


PARAMS = {"up": layer(4, 8, 0), "down": layer(8, 4, 2)}
MOX = yax.make_mox(mlp, weights=0)(PARAMS, X)


class Pair(NamedTuple):
    w: jax.Array
    b: jax.Array


def in_turn(layers, x):
    for w, b in layers:
        x = jnp.tanh(x @ w + b)
    return x


def scanned(params, x):
    return jax.lax.scan(lambda x, own: (jnp.tanh(linear(own, x)), None), x, params["layers"])[0]


def indexed(params, x):
    layers = [jax.tree.map(lambda array, at=at: array[at], params["layers"]) for at in range(2)]
    return linear(layers[1], jnp.tanh(linear(layers[0], x)))


def tied(params, x):
    return jnp.tanh(params["table"][IDS] + x) @ params["table"].T


PAIRS = [(weight(4, 4, seed=seed), weight(4, seed=seed + 1)) for seed in (0, 2)]
# A function, its weights, and the path of each kernel with that of its adapter.
MODELS = {
    "dicts": (mlp, PARAMS, {("up", "w"): ("up", "lora"), ("down", "w"): ("down", "lora")}),
    "tuples": (in_turn, PAIRS, {(0, 0): (0, 2, "lora"), (1, 0): (1, 2, "lora")}),
    "named tuples": (in_turn, [Pair(*x) for x in PAIRS], {(0, "w"): (2, "lora_0_w"), (1, "w"): (2, "lora_1_w")}),
    "a flat list": (
        lambda flat, x: (in_turn(zip(flat[::2], flat[1::2]), x), [])[0],
        [*PAIRS[0], *PAIRS[1]],
        {(0,): (4, "lora_0"), (2,): (4, "lora_2")},
    ),
    "scan": (scanned, {"layers": layer(4, 4, 0, 2)}, {("layers", "w"): ("layers", "lora")}),
    "a loop over a stack": (indexed, {"layers": layer(4, 4, 0, 2)}, {("layers", "w"): ("layers", "lora")}),
    "a tied table": (jax.jit(tied), {"table": weight(6, 4, seed=0)}, {("table",): ("lora",)}),
}


def at(tree, path):
    for key in path:
        tree = getattr(tree, key) if isinstance(key, str) and isinstance(tree, tuple) else tree[key]
    return tree


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, "int4+lora") for name in MODELS] + [("scan", form) for form in weight_forms.FORMS if form != "int4+lora"],
)
def test_recipes_on_weights(name, form, tmp_path):
    (fn, params, kernels), steps = MODELS[name], weight_forms.FORMS[form]
    edited = mox = yax.make_mox(fn, weights=0)(params, X)
    for step in steps:
        edited = yax.sub("/*/*" if form == "factorize+int8" else "//dot_general[@weight]", step.recipe, edited)
    has_adapters = bool(weight_forms.at_stage(steps, "adapter"))
    picked, rest = yax.split("//*[@added]" if has_adapters else "/*", edited, yax.migrate(edited, params))
    assert not has_adapters or all(
        "lora" in jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(picked)
    )
    picked = randomised(picked) if has_adapters else picked

    def by_hand(picked):
        stored = yax.join(picked, rest)

        def plain(keys, old):
            path = tuple(getattr(key, "key", getattr(key, "idx", getattr(key, "name", None))) for key in keys)
            if path not in kernels:
                return at(stored, path)
            axes = weight_forms.Axes(old.shape[-2:], (0,), (1,))
            adapter = at(stored, kernels[path]) if has_adapters else None
            return weight_forms.decoded(steps, axes.stacked(2) if old.ndim > 2 else axes, at(stored, path), adapter)

        return jax.tree.map_with_path(plain, params)

    ours = jax.value_and_grad(lambda picked: jnp.sin(edited(yax.join(picked, rest), X)).sum())
    assert_near(ours(picked), jax.value_and_grad(lambda picked: jnp.sin(fn(by_hand(picked), X)).sum())(picked))
    assert_close(yax.merge(edited, yax.join(picked, rest)), by_hand(picked))
    if "reparametrize" not in repr(edited.edits):
        yax.save(tmp_path, edited, picked, rest=rest)
        loaded, weights = yax.load(tmp_path, mox, params)
        assert_close(loaded(weights, X), fn(by_hand(picked), X))


def test_scopes_own_the_weights_that_are_read_in_them():
    counts = yax.query("//hidden/@num_params | //linear/@num_params", MOX)
    assert (MOX.attrs["num_params"], counts) == (76, (40, 40, 36))
    assert yax.query("//dot_general/@weight", MOX) == ("up/w", "down/w")
    assert yax.weight_table("//hidden", MOX, PARAMS).path.tolist() == ["up/w", "up/b"]
    assert yax.split("//hidden", MOX, PARAMS, leaf="b")[0].keys() == {"up"}
    assert yax.mask("(//dot_general)[2]", MOX, PARAMS) == {
        "up": {"w": False, "b": False},
        "down": {"w": True, "b": False},
    }
    rows = yax.memory(MOX).set_index("name")
    assert sorted(rows.param_bytes["linear"]) == [144, 160] and rows.param_bytes.sum() == 304
    assert rows.saved_bytes["linear"].sum() >= 3 * 8 * 4
    assert "linear" in set(yax.profile(MOX)(PARAMS, X).name)
    assert_close(pickle.loads(pickle.dumps(MOX))(PARAMS, X), mlp(PARAMS, X))


def test_without_weights_the_params_are_not_known():
    mox = yax.make_mox(mlp)(PARAMS, X)
    assert not yax.query("//*[@num_params or @param_bytes or @weight]", mox)
    with pytest.raises(yax.EditError, match="weights=0"):
        yax.sub("//dot_general", yax.lora(2), mox)


@pytest.mark.parametrize("weights", [1, "params"])
def test_the_weights_are_named_by_position_or_keyword(weights):
    def fn(x, params):
        return mlp(params, x)

    tuned = yax.sub("//hidden", yax.lora(2), yax.make_mox(fn, weights=weights)(X, PARAMS))
    assert_close(tuned(X[:1], yax.migrate(tuned, PARAMS)), mlp(PARAMS, X[:1]))
    assert yax.make_mox(fn, weights="params")(X, params=PARAMS).attrs["num_params"] == 76


def test_a_scope_is_edited_as_a_function_of_its_data():
    doubled = yax.sub("//hidden/linear", yax.wrap(lambda f, x: f(2 * x)), MOX)
    edited = yax.sub("//relu", yax.call(jnp.tanh), yax.sub("//hidden", yax.remat(), doubled))
    assert_close(edited(PARAMS, X), linear(PARAMS["down"], jnp.tanh(linear(PARAMS["up"], 2 * X))))


def test_freeze_holds_the_weights_of_a_scope_but_not_a_later_adapter():
    edited = yax.sub("//linear", yax.lora(2), yax.sub("//hidden", yax.freeze(), MOX))
    weights = randomised(yax.migrate(edited, PARAMS))
    grads = jax.grad(lambda weights: edited(weights, X).sum())(weights)
    moves = {name: {key: bool(jax.tree.leaves(x)[0].any()) for key, x in own.items()} for name, own in grads.items()}
    assert moves == {"up": {"w": False, "b": False, "lora": True}, "down": {"w": True, "b": True, "lora": True}}
    assert yax.split("/*", edited, weights)[0]["up"].keys() == {"lora"}


def test_cast_lowers_the_products_of_a_scope():
    low = yax.sub("//hidden", yax.cast(jnp.bfloat16), MOX)
    up = (X.astype("bfloat16") @ PARAMS["up"]["w"].astype("bfloat16")).astype("float32") + PARAMS["up"]["b"]
    assert yax.query("//dot_general/@out_dtype", low) == ("bfloat16", "float32")
    assert_close(low(PARAMS, X), linear(PARAMS["down"], jax.nn.relu(up)))


def test_adapters_of_a_scan_go_to_peft_and_back(tmp_path):
    params = {"layers": {"mlp": layer(4, 4, 0, 2)}}
    mox = yax.make_mox(lambda params, x: scanned({"layers": params["layers"]["mlp"]}, x), weights=0)(params, X)
    tuned = yax.sub("//linear", yax.lora(2), mox)
    adapters, rest = yax.split("//*[@added]", tuned, yax.migrate(tuned, params))
    yax.save(tmp_path, tuned, adapters := randomised(adapters), format="peft")
    a = load_file(tmp_path / "adapter_model.safetensors")["base_model.model.layers.1.mlp.lora_A.weight"]
    assert_close(a.T, adapters["layers"]["mlp"]["lora"]["a"][1])
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 2
    assert_close(yax.load(tmp_path, mox, params)[1], yax.join(adapters, rest))


def test_a_function_may_change_the_containers_of_its_weights():
    def popping(params, x):
        return linear(params.pop("up"), x)

    assert_close(yax.make_mox(popping, weights=0)(PARAMS, X)(copy.copy(PARAMS), X), linear(PARAMS["up"], X))


def test_what_would_be_wrong_is_refused():
    tuned = yax.sub("//linear", yax.lora(2), MOX)
    with pytest.raises(yax.EditError, match="from an edit that this Mox lacks"):
        MOX(yax.migrate(tuned, PARAMS), X)
    with pytest.raises(yax.EditError, match="has an adapter already"):
        yax.sub("//hidden", yax.lora(2), tuned)
    step = yax.make_mox(jax.grad(lambda params, x: mlp(params, x).sum()), weights=0)(PARAMS, X)
    for recipe in (yax.lora(2), yax.freeze(), yax.nf4()):
        with pytest.raises(yax.EditError, match="Edit a trace of the loss"):
            yax.sub("//dot_general[@weight]", recipe, step)
    with pytest.raises(yax.EditError, match="needs a list, or a dict"):
        yax.sub("/*/*", yax.lora(2), yax.make_mox(lambda p, x: x @ p.w, weights=0)(Pair(*PAIRS[0]), X))
    for weights in (2, "nothing", -1, True, PARAMS):
        with pytest.raises(yax.TraceError, match="`weights"):
            yax.make_mox(mlp, weights=weights)(PARAMS, X)
    with pytest.raises(yax.TraceError, match="calls modules"):
        yax.make_mox(lambda params, x: MOX(params, x), weights=0)(PARAMS, X)


@pytest.mark.parametrize(
    ("keys", "names"),
    [(("w1", "b1", "w2", "b2"), {"^w": "fc"}), (("fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"), None)],
)
def test_a_layer_goes_to_peft_with_the_bias_that_is_added_to_it(keys, names, tmp_path):
    params = dict(zip(keys, [*PAIRS[0], *PAIRS[1]]))
    mox = yax.make_mox(lambda p, x: in_turn([(p[keys[at]], p[keys[at + 1]]) for at in (0, 2)], x), weights=0)(params, X)
    tuned = yax.sub("(//dot_general)[1]", yax.lora(2), mox)
    weights = yax.migrate(tuned, params) | {keys[2]: params[keys[2]] + 1}
    yax.save(tmp_path, tuned, weights, format="peft", names=names)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    assert_near(
        [tensors[f"base_model.model.fc2.{name}"].T for name in ("weight", "bias")], [*map(weights.get, keys[2:])]
    )
    assert_close(yax.load(tmp_path, mox, params, names=names)[1], weights)


def test_a_bare_array_and_some_layers_of_a_stack_are_refused():
    with pytest.raises(yax.TraceError, match="no container of arrays"):
        yax.make_mox(jnp.matmul, weights=1)(X, PAIRS[0][0])
    mox = yax.make_mox(scanned, weights=0)(MODELS["scan"][1], X)
    with pytest.raises(yax.EditError, match="holds for all layers of a stack"):
        yax.sub("//linear", yax.lora(2), mox, iterations=1)
