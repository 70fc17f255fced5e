"""PEFT's format against NumPy. `make interop-peft` checks it against PEFT itself."""

import json
import math
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import yax_nb as yax

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
NAMES = ("net.h.0.q", "net.h.0.v", "net.h.1.q", "net.h.1.v", "q")  # square, so that a missed transposition runs


class Group(nn.Module):
    parts: tuple

    @nn.compact
    def __call__(self, x):
        for name, below in self.parts:
            x = Group(below, name=name)(x) if below else jnp.tanh(nn.Dense(4, use_bias=False, name=name)(x))
        return x


BLOCK = (("q", ()), ("v", ()))
MODEL = Group((("net", (("h", (("0", BLOCK), ("1", BLOCK))),)), ("q", ())))


def noisy(tree):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda leaf: jnp.asarray(rng.normal(size=leaf.shape) / 2, leaf.dtype), tree)


def traced(model, x=X):
    weights = noisy(jax.eval_shape(model.init, jax.random.key(0), x))
    return yax.make_mox(model.apply)(weights, x), weights


@pytest.fixture(scope="module")
def base():
    return traced(MODEL)


def key(name, which):
    return f"base_model.model.{name}.lora_{which}.weight"


def by_hand(weights, tensors, scales):
    x = X
    for name in NAMES:
        layer = weights["params"]
        for part in name.split("."):
            layer = layer[part]
        y = x @ np.asarray(layer["kernel"])
        x = np.tanh(
            y + scales[name] * x @ tensors[key(name, "A")].T @ tensors[key(name, "B")].T if name in scales else y
        )
    return x


def tensors_for(ranks, dtype=np.float32):
    rng = np.random.default_rng(2)
    shapes = {key(name, w): shape for name, r in ranks.items() for w, shape in (("A", (r, 4)), ("B", (4, r)))}
    return {name: (rng.normal(size=shape) / 2).astype(dtype) for name, shape in shapes.items()}


def write(folder, tensors, **fields):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["v"], **fields}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def read(folder):
    return json.loads((folder / "adapter_config.json").read_text()), load_file(folder / "adapter_model.safetensors")


def saved(folder, edited, weights):
    trained = jax.tree.map_with_path(
        lambda path, leaf: noisy(leaf) if "lora" in str(path) else leaf, yax.migrate(edited, weights)
    )
    yax.save(folder / "peft", edited, trained, format="peft")
    return trained, *read(folder / "peft")


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


V = {"net.h.0.v": 2, "net.h.1.v": 2}


def test_saved_adapters_compute_the_same_by_pefts_rules(base, tmp_path):
    edited = yax.sub("//Dense[@name='v']", yax.lora(2, alpha=5), base[0])
    edited = yax.sub("//Dense[@path='q']", yax.lora(3, alpha=0.5), edited)
    trained, config, tensors = saved(tmp_path, edited, base[1])

    def setting(field, patterns, name):
        found = (value for pattern, value in config[patterns].items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
        return next(found, config[field])

    targets = [name for name in NAMES if re.fullmatch(config["target_modules"], name)]
    scales = {
        name: setting("lora_alpha", "alpha_pattern", name) / setting("r", "rank_pattern", name) for name in targets
    }
    assert scales == {"net.h.0.v": 2.5, "net.h.1.v": 2.5, "q": 0.5 / 3}
    assert tensors.keys() == {key(name, which) for name in targets for which in "AB"}
    close(edited(trained, X), by_hand(trained, tensors, scales))

    adapters, rest = yax.split("//LoRA", edited, trained)
    yax.save(tmp_path / "alone", edited, adapters, format="peft")
    jax.tree.map(np.testing.assert_array_equal, read(tmp_path / "alone"), (config, tensors))
    again, weights = yax.load(tmp_path / "alone", base[0], rest)
    jax.tree.map(np.testing.assert_array_equal, weights, trained)
    close(again(weights, X), edited(trained, X))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"net.h.0.v": (2, 3), "net.h.1.v": (2, 3)}),
        ({"target_modules": r"(?!q$).*\.[01]\.(?:q|k)"}, {"net.h.0.q": (2, 3), "net.h.1.q": (2, 3)}),
        ({"target_modules": "q", "use_rslora": True}, {"q": (2, 6 / math.sqrt(2))}),
        ({"target_modules": ["q"], "exclude_modules": ["0.q"]}, {"net.h.1.q": (2, 3), "q": (2, 3)}),
        ({"exclude_modules": r".*1\.v", "fan_in_fan_out": True}, {"net.h.0.v": (2, 3)}),
        ({"layers_to_transform": 0}, {"net.h.0.v": (2, 3)}),
        ({"layers_to_transform": [1], "layers_pattern": "h"}, {"net.h.1.v": (2, 3)}),
        (
            {"rank_pattern": {"1.v": 3}, "alpha_pattern": {"^v": 9, "v": 3}},
            {"net.h.0.v": (2, 1.5), "net.h.1.v": (3, 1)},
        ),
        (
            {"init_lora_weights": "gaussian", "use_dora": False, "loftq_config": {}, "bias": "none", "future": None}
            | {"unsloth_fixed": True, "modules_to_save": ["classifier", "score"]},
            {"net.h.0.v": (2, 3), "net.h.1.v": (2, 3)},
        ),
    ],
)
def test_pefts_adapters_load(base, tmp_path, fields, expected):
    tensors = tensors_for({name: rank for name, (rank, _) in expected.items()})
    edited, weights = yax.load(write(tmp_path, tensors, **fields), *base)
    close(edited(weights, X), by_hand(base[1], tensors, {name: scale for name, (_, scale) in expected.items()}))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("use_dora", True), ("lora_bias", True), ("use_qalora", True), ("ensure_weight_tying", True)],
        *[("bias", "all"), ("modules_to_save", ["q"]), ("target_parameters", ["w"]), ("layer_replication", [[0, 1]])],
        *[("trainable_token_indices", [0]), ("alora_invocation_tokens", [1]), ("kasa_config", {"beta": 1})],
        *[("init_lora_weights", start) for start in ("pissa", "pissa_niter_4", "olora", "loftq", "corda", "lora_ga")],
        *[(field, value) for field in ("use_future", "future_config") for value in (True, 0, "", [0])],
        *[("peft_type", "IA3"), ("r", 0), ("r", True), ("r", None), ("lora_alpha", "8"), ("lora_alpha", 10**400)],
        *[("rank_pattern", {"v": 1.5}), ("alpha_pattern", {"(": 1}), ("use_rslora", "no")],
        *[("target_modules", value) for value in ("all-linear", None, 3, "(", r"(v)\1", "(" * 99 + ")" * 99)],
        *[("target_modules", value) for value in (["0.v"], ["v", "q"], "v", "(.*|.*|.*)*(.*)*x")],
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_field_that_is_not_followed_is_refused_by_name(base, tmp_path, field, value):
    with pytest.raises(yax.YaxError, match=f"`{field}`"):
        yax.load(write(tmp_path, tensors_for(V), **{field: value}), *base)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("((v{999}){999}){999}", "too many repeats"),
        ("(" * 20 + "v" + ")+" * 20, "too many repeats"),
        ("(?x)(v) {999}", "not supported"),
        ("(?R)", "not supported"),
        ("(.?|.?|.?|.?|.?|.?|.?|.?|.?){1,40}(?=x)", "too long to match"),
    ],
)
def test_a_costly_pattern_is_refused(base, tmp_path, pattern, message):
    with pytest.raises(yax.YaxError, match=message):
        yax.load(write(tmp_path, tensors_for(V), target_modules=pattern), *base)


def test_dropout_is_said_to_be_left_out(base, tmp_path):
    with pytest.warns(yax.YaxWarning, match="`lora_dropout` 0.1"):
        edited, weights = yax.load(write(tmp_path, tensors_for(V), lora_dropout=0.1), *base)
    close(edited(weights, X), by_hand(base[1], tensors_for(V), dict.fromkeys(V, 3)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model.model.norm.weight": np.ones(4)}, "has base_model.model.norm.weight"),
        ({"base_model.model.q.weight": np.ones((4, 3))}, r"q.weight is float64\[4, 3\]"),
        ({"base_model.model.wte.lora_embedding_A": np.ones((2, 4))}, "wte, and this trace calls no layer"),
        ({"base_model.model.q.other": np.ones(4)}, "has base_model.model.q.other"),
        ({key("net.h.0.v", "B"): None}, "lacks .*0.v.lora_B"),
        ({key("net.h.0.v", "A"): np.ones((4, 2))}, r"float64\[4, 2\].*shape \[2, 4\]"),
        ({key("net.h.0.v", "A"): np.ones((2, 4), np.int8)}, "int8"),
        ({key("net.h.0.v", "A"): np.full((2, 4), 1e99)}, "too large"),
        (tensors_for({"h.0.v": 2}), "Both h.0.v and net.h.0.v"),
        (tensors_for({"v": 2}), "v may be net.h.0.v, net.h.1.v"),
        (tensors_for({"net.h.2.v": 2}), "net.h.2.v.* The nearest is net.h.1.v"),
        (tensors_for({'"] | //*[@path="': 2}), "no layer"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(base, tmp_path, changes, message):
    tensors = {name: tensor for name, tensor in (tensors_for(V) | changes).items() if tensor is not None}
    with pytest.raises(yax.YaxError, match=message):
        yax.load(write(tmp_path, tensors), *base)


PIECES = st.sampled_from([".", r"\.", "net", "h", "q", "v", r"\d", "[01]", "[^v]", r"\w", "^", "$", r"\b"])
PATTERNS = st.recursive(
    PIECES | st.sampled_from([".*", ".+?"]),
    lambda inner: st.one_of(
        st.lists(inner, min_size=2, max_size=3).map("".join),
        st.builds("({}|{})".format, inner, inner),
        st.builds("(?:{}){}".format, inner, st.sampled_from(["*", "+", "?", "{2}", "{,2}", "{1,}", "*?"])),
        st.builds("(?{}{})".format, st.sampled_from("=!"), inner),
    ),
    max_leaves=5,
)


@settings(max_examples=100)
@given(pattern=st.builds("{}{}{}".format, st.sampled_from(["", ".*"]), PATTERNS, st.sampled_from(["", ".*"])))
def test_a_pattern_means_what_it_does_to_re(base, tmp_path_factory, pattern):
    matched = [name for name in NAMES if re.fullmatch(pattern, name)]
    # With rank 1 the first check after the pattern's fails, which saves tracing the edit.
    tensors = tensors_for(dict.fromkeys(matched or ["q"], 1))
    expected = "floats of shape" if matched else "leave out"
    if len(re.findall(r"\)[+{]", pattern)) > 3:
        expected += "|too many repeats"
    with pytest.raises(yax.YaxError, match=expected):
        yax.load(write(tmp_path_factory.mktemp("peft"), tensors, target_modules=pattern), *base)


def test_dtypes_of_adapters_stay_float32_on_a_bfloat16_model(base, tmp_path):
    narrow = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), base[1])
    tensors = tensors_for(V)
    edited, weights = yax.load(write(tmp_path, tensors), yax.make_mox(MODEL.apply)(narrow, X), narrow)
    yax.save(tmp_path / "again", edited, weights, format="peft")
    for name, tensor in read(tmp_path / "again")[1].items():
        np.testing.assert_array_equal(tensor, tensors[name], strict=True)


class Holder(nn.Module):
    make: object
    run: object = lambda layer, x: layer(x)

    @nn.compact
    def __call__(self, x):
        return self.run(self.make(), x)


def test_a_boxed_kernel_with_quotes_in_its_name(tmp_path):
    name, init = """a'b" or "c+""", nn.with_partitioning(nn.initializers.ones, ("in", "out"))
    mox, weights = traced(Holder(lambda: nn.Dense(4, kernel_init=init, name=name)))
    edited = yax.sub("//Dense", yax.lora(2), mox)
    trained, config, tensors = saved(tmp_path, edited, weights)
    assert re.fullmatch(config["target_modules"], name)
    rest = yax.split("//LoRA", edited, trained)[1]
    again, weights = yax.load(tmp_path / "peft", mox, rest)
    close(again(weights, X), mox(rest, X) + X @ tensors[key(name, "A")].T @ tensors[key(name, "B")].T)


def test_more_names_than_a_query_holds_load_and_go_on_to_our_own_format(tmp_path):
    names = [f"{index}{'x' * 3000}" for index in range(4)]
    mox, weights = traced(Group(tuple((name, ()) for name in names)))
    edited, tuned = yax.load(write(tmp_path, tensors_for(dict.fromkeys(names, 2)), target_modules=names), mox, weights)
    again, same = yax.load(yax.save(tmp_path / "own", edited, tuned), mox)
    assert yax.query("count(//LoRA)", again) == 4
    close(again(same, X), edited(tuned, X))


def test_an_adapter_on_an_outer_module_goes_by_the_layers_name(tmp_path):
    mox, weights = traced(Group((("block", (("up", ()),)),)))
    edited = yax.sub("//Group[@path='block']", yax.lora(2), mox)
    trained, _, tensors = saved(tmp_path, edited, weights)
    kernel = (
        trained["params"]["block"]["up"]["kernel"] + (tensors[key("block.up", "B")] @ tensors[key("block.up", "A")]).T
    )
    close(edited(trained, X), np.tanh(X @ kernel))


def test_a_convolution_has_pytorchs_axes(tmp_path):
    x = np.random.default_rng(3).normal(size=(1, 2, 3, 3)).astype(np.float32)
    mox, weights = traced(Holder(lambda: nn.Conv(5, (2, 3), padding="VALID", name="conv")), x)
    edited = yax.sub("//Conv", yax.lora(2), mox)
    trained, _, tensors = saved(tmp_path, edited, weights)
    rest = yax.split("//LoRA", edited, trained)[1]
    expected = mox(rest, x) + np.einsum("nhwi,rihw,orxy->nxyo", x, tensors[key("conv", "A")], tensors[key("conv", "B")])
    close(edited(trained, x), expected)
    again, weights = yax.load(tmp_path / "peft", mox, rest)
    close(again(weights, x), expected)


def nnx_model():
    from flax import nnx

    return nnx.Sequential(*(nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in range(2))), lambda layer: layer.kernel[
        ...
    ]


def equinox_model():
    return eqx.nn.Sequential(
        [eqx.nn.Linear(4, 4, key=jax.random.key(i)) for i in range(2)]
    ), lambda layer: layer.weight.T


@pytest.mark.parametrize("make", [nnx_model, equinox_model])
def test_models_that_hold_their_weights(make, tmp_path):
    (model, kernel_of), tensors = make(), tensors_for({"layers.0": 2})
    mox = yax.make_mox(lambda model, x: model(x))(model, X[0])
    edited, tuned = yax.load(write(tmp_path, tensors, target_modules=["0"]), mox, model)
    update = 3 * tensors[key("layers.0", "B")] @ tensors[key("layers.0", "A")] @ X[0]
    close(edited(tuned, X[0]), model(X[0]) + update @ kernel_of(model.layers[1]))
    yax.save(tmp_path / "again", edited, tuned, format="peft")
    jax.tree.map(np.testing.assert_array_equal, read(tmp_path / "again")[1], tensors)


def test_a_traced_gradient_takes_and_gives_the_same_adapters(base, tmp_path):
    tensors, model = tensors_for(V), nn.remat(Group)(MODEL.parts)
    step = yax.make_mox(jax.value_and_grad(lambda weights: model.apply(weights, X).sum()))(base[1])
    edited, weights = yax.load(write(tmp_path, tensors), step, base[1])
    close(edited(weights)[0], by_hand(base[1], tensors, dict.fromkeys(V, 3)).sum())
    yax.save(tmp_path / "again", edited, weights, format="peft")
    jax.tree.map(np.testing.assert_array_equal, read(tmp_path / "again")[1], tensors)


@pytest.mark.parametrize(
    ("model", "query", "message"),
    [
        (nn.Dense(4), "//Dense", "the whole model"),
        (
            Holder(lambda: nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})(4)),
            "//Dense",
            "`vmap`",
        ),
        (Holder(lambda: nn.Einsum((3, 4, 4), "ei,eio->eo")), "//Einsum", r"kernel has the shape \(3, 4, 4\)"),
        (Holder(lambda: nn.Embed(5, 4), lambda layer, x: layer.attend(layer(x.argmax(-1)))), "//Embed", "tied table"),
        (Holder(lambda: nn.Conv(4, 2, feature_group_count=2)), "//Conv", "grouped"),
        (Holder(lambda: nn.ConvTranspose(4, (2,), (2,))), "//ConvTranspose", "transposed"),
        (Holder(lambda: nn.ConvTranspose(4, (2,))), "//ConvTranspose", "transposed"),
        (Holder(lambda: nn.Embed(5, 4), lambda layer, x: layer.attend(x)), "//Embed", "another method"),
        (Holder(lambda: nn.Dense(4), lambda layer, x: layer(layer(x))), "(//Dense)[1]", "all calls"),
    ],
)
def test_an_adapter_that_peft_cannot_express_is_refused(model, query, message, tmp_path):
    mox, weights = traced(model)
    with pytest.raises(yax.YaxError, match=message):
        saved(tmp_path, yax.sub(query, yax.lora(2), mox), weights)
    assert not (tmp_path / "peft").exists()


class Tied(nn.Module):
    def setup(self):
        self.embed, self.head = nn.Embed(4, 4), nn.Dense(4, use_bias=False)

    def __call__(self, x):
        x = self.embed(x.argmax(-1))
        return self.head.apply({"params": {"kernel": self.embed.embedding.T}}, x)


def test_a_tied_head_is_refused(tmp_path):
    with pytest.raises(yax.YaxError, match=r"tied head.*merge_and_unload"):
        yax.load(write(tmp_path, tensors_for({"head": 2}), target_modules=["head"]), *traced(Tied()))


def test_a_name_in_two_models_is_refused(base, tmp_path):
    both = yax.make_mox(lambda pair: MODEL.apply(pair["a"], X) - MODEL.apply(pair["b"], X))
    pair = {"a": base[1], "b": base[1]}
    with pytest.raises(yax.YaxError, match="two models"):
        yax.load(write(tmp_path, tensors_for(V)), both(pair), pair)


@pytest.mark.parametrize("recipe", [yax.fake_quantize(4), yax.factorize(2), yax.prune(0.5)], ids=repr)
def test_another_recipe_on_weights_is_refused_by_name(base, tmp_path, recipe):
    edited = yax.sub("//Dense[@name='v']", recipe, yax.sub("//Dense[@path='q']", yax.lora(2), base[0]))
    with pytest.raises(yax.YaxError, match=f"has a `{recipe.label}` edit"):
        saved(tmp_path, edited, base[1])


def test_other_edits_are_refused_by_name(base, tmp_path):
    edited = yax.sub("//Dense[@path='q']", yax.lora(2), base[0])
    with pytest.raises(yax.YaxError, match=r"`sin` edit: .*yax\.call"):
        saved(tmp_path, yax.sub("//tanh", yax.call(jnp.sin), edited), base[1])
    with pytest.raises(yax.YaxError, match="`configure` edit"):
        saved(tmp_path, yax.sub("//LoRA", yax.configure(alpha=1), edited), base[1])
    with pytest.raises(yax.YaxError, match="has none"):
        saved(tmp_path, *base)
    with pytest.raises(yax.YaxError, match="all LoRA or all DoRA"):
        saved(tmp_path, yax.sub("//Dense[@name='v']", yax.dora(2), edited), base[1])


@pytest.mark.parametrize("is_whole", [True, False])
def test_trained_layers_go_along_in_pytorchs_layout(is_whole, base, tmp_path):
    edited = yax.sub("//Dense[@path='net/h/0/v']", yax.lora(2), yax.sub("//Dense[@name='q']", yax.remat(), base[0]))
    picked, rest = yax.split("//Dense[@path='net/h/0/v' or @path='net/h/1/v']", edited, yax.migrate(edited, base[1]))
    trained = yax.join(noisy(picked), jax.tree.map(jnp.copy, rest))
    config, tensors = read(yax.save(tmp_path, edited, trained if is_whole else noisy(picked), format="peft"))
    assert config["modules_to_save"] == ["net.h.1.v"] and len(tensors) == 4
    for name, layer in {"0.v.base_layer": "0", "1.v": "1"}.items():
        kernel = trained["params"]["net"]["h"][layer]["v"]["kernel"]
        np.testing.assert_array_equal(tensors[f"base_model.model.net.h.{name}.weight"], kernel.T)
    jax.tree.map(np.testing.assert_array_equal, yax.load(tmp_path, *base)[1], trained)


def test_weights_that_would_be_lost_are_refused(base, tmp_path):
    mox, weights = traced(nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=True)]))
    edited = yax.sub("//Dense", yax.lora(2), mox)
    adapters, rest = yax.split("//LoRA", edited, yax.migrate(edited, weights))
    for name, lost in {"params": "params/layers_1/scale", "batch_stats": "batch_stats/layers_1/mean"}.items():
        moved = rest | {name: jax.tree.map(lambda w: w + 1, rest[name])}
        with pytest.raises(yax.YaxError, match=f"would lose .*{lost}"):
            yax.save(tmp_path / "peft", edited, yax.join(adapters, moved), format="peft")
    assert len(read(yax.save(tmp_path / "peft", edited, adapters, rest=rest, format="peft"))[1]) == 2
    edited = yax.sub("//Dense[@name='v']", yax.lora(2), base[0])
    with_head = yax.split("//LoRA | //Dense[@path='q']", edited, yax.migrate(edited, base[1]))[0]
    with pytest.raises(yax.YaxError, match="lose params/q/kernel"):  # PEFT would take each `q` for the head
        yax.save(tmp_path / "head", edited, noisy(with_head), format="peft")


def test_a_folder_of_pefts_is_replaced_only_on_request_and_keeps_its_fields(base, tmp_path):
    fields = {"base_model_name_or_path": "org/model", "task_type": "CAUSAL_LM", "unsloth_fixed": True}
    edited, weights = yax.load(write(tmp_path, tensors_for(V), use_rslora=True, **fields), *base)
    adapters, rest = yax.split("//LoRA", edited, weights)
    with pytest.raises(yax.YaxError, match=r"PEFT.* wrote.*`overwrite=True`"):
        yax.save(tmp_path, edited, noisy(adapters), format="peft")
    yax.save(tmp_path, edited, adapters, format="peft", overwrite=True)
    assert fields.items() <= read(yax.save(tmp_path, edited, noisy(adapters), format="peft"))[0].items()
    again, loaded = yax.load(tmp_path, *base)
    close(again(loaded, X), edited(yax.join(noisy(adapters), rest), X))


def test_a_pickled_adapter_is_neither_read_nor_replaced(base, tmp_path):
    edited, weights = yax.load(write(tmp_path, tensors_for(V)), *base)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(yax.YaxError, match=r"adapter_model\.bin is a pickle"):
        yax.load(tmp_path, *base)
    with pytest.raises(yax.YaxError, match="would be lost"):
        yax.save(tmp_path, edited, weights, format="peft")
