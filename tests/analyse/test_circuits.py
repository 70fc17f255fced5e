"""Patching heads and tokens of a tiny GPT-2, against that model in NumPy."""

import pickle

import jax
import jax.numpy as jnp
import lxml.html
import numpy as np
import pandas as pd
import pytest
from support.checks import assert_near, randomised

import yax_nb as yax

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Transformers' own, on JAX
LAYERS, HEADS, SIZE = 2, 3, 2
CLEAN, CORRUPT = np.array([[1, 2, 3, 4], [5, 6, 7, 8]]), np.array([[1, 9, 3, 4], [5, 2, 7, 8]])
Z = "//FlaxGPT2Attention/transpose"  # (batch, token, head, size)


@pytest.fixture(scope="module")
def model():
    from transformers import FlaxGPT2LMHeadModel, GPT2Config

    sizes = {"n_layer": LAYERS, "n_head": HEADS, "n_embd": HEADS * SIZE, "vocab_size": 11, "n_positions": 8}
    return FlaxGPT2LMHeadModel(GPT2Config(**sizes, pad_token_id=0, eos_token_id=11), _do_init=False)


@pytest.fixture(scope="module")
def params(model):
    def scaled(name, x):  # so that each head matters
        return x + 1 if name == "scale" else x if name == "bias" else 2 * x

    return jax.tree.map_with_path(
        lambda keys, x: scaled(keys[-1].key, np.asarray(x)), randomised(model.params_shape_tree)
    )


@pytest.fixture(scope="module")
def mox(model, params):
    return yax.make_mox(lambda params, ids: model(ids, params=params).logits[:, -1])(params, CLEAN)


@pytest.fixture(scope="module")
def clean(mox, params):
    return yax.capture(Z, mox)(params, CLEAN)[1]


def by_hand(params, ids, change=lambda layer, z: z):
    """The last logits and each layer's heads, in float64."""
    weights, heads = jax.tree.map(np.float64, params["transformer"]), []

    def norm(x, p):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * p["scale"] + p["bias"]

    def dense(x, p):
        return x @ p["kernel"].T + p["bias"]

    x = weights["wte"]["embedding"][ids] + weights["wpe"]["embedding"][: ids.shape[1]]
    for layer, p in enumerate(weights["h"].values()):
        q, k, v = np.moveaxis(dense(norm(x, p["ln_1"]), p["attn"]["c_attn"]).reshape(*ids.shape, 3, HEADS, SIZE), 2, 0)
        scores = np.tril(np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / SIZE**0.5))
        heads.append(np.einsum("bhqk,bkhd->bqhd", scores / scores.sum(-1, keepdims=True), v))
        x = x + dense(change(layer, heads[-1]).reshape(x.shape), p["attn"]["c_proj"])
        h = dense(norm(x, p["ln_2"]), p["mlp"]["c_fc"])
        x = x + dense(h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))), p["mlp"]["c_proj"])
    return norm(x, weights["ln_f"])[:, -1] @ weights["wte"]["embedding"].T, heads


def patched_by_hand(params, layers, at, share=1.0):
    source = by_hand(params, CLEAN)[1]

    def change(layer, z):
        z = z.copy()
        z[at] += share * (layer in layers) * (source[layer][at] - z[at])
        return z

    return by_hand(params, CORRUPT, change)[0]


def difference(logits):
    return logits[:, 3] - logits[:, 7]


def layers_of(table):
    return [int(path.split("/")[2]) for path in table.path]


@pytest.fixture(scope="module")
def heads(mox, params, clean):
    return yax.sweep(Z, yax.patch(clean), mox, lambda out: difference(out).mean(), over=2)(params, CORRUPT)


def test_each_head_is_patched_alone(params, heads):
    rows = list(zip(layers_of(heads), heads.position))
    assert sorted(rows) == list(np.ndindex(LAYERS, HEADS))
    expected = [difference(patched_by_hand(params, [layer], np.s_[:, :, head])).mean() for layer, head in rows]
    assert_near(list(heads.metric), expected, 1e-4)
    assert_near(heads.attrs["baseline"], difference(by_hand(params, CORRUPT)[0]).mean(), 1e-4)
    assert list(heads.change.abs()) == sorted(heads.change.abs(), reverse=True) and heads.change.abs().min() > 1e-3


def test_by_head_and_token_with_a_dict_of_arrays_and_one_compilation(mox, params, clean, caplog):
    def metric(out):
        return {"each": difference(np.asarray(out)), "best": np.asarray(out).max()}

    run = yax.sweep(Z, yax.patch(clean), mox, metric, over=(2, 1))
    with jax.log_compiles():
        table, again = run(params, CORRUPT), run(params, CLEAN)
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 1
    assert len(table) == LAYERS * HEADS * 4 and again.best_change.abs().max() < 1e-5
    baseline = by_hand(params, CORRUPT)[0]
    for layer, row in zip(layers_of(table), table.itertuples()):
        out = patched_by_hand(params, [layer], np.s_[:, row.position[1], row.position[0]])
        expected = difference(out), difference(out - baseline), out.max()
        assert_near((row.each, row.each_change, row.best), expected, 1e-4)
    assert len(pd.concat([table, table.head()])) == len(table) + 5
    assert yax.show(mox, table)._opening["page"]["view"]["column"] == "each_change"
    assert "each_change, mean of 2" in table._repr_html_()


def test_an_estimate_is_the_derivative_along_the_patch(mox, params, clean):
    table = yax.sweep(Z, yax.patch(clean), mox, difference, over=-2, estimate=True)(params, CORRUPT)
    assert len(table) == LAYERS * HEADS
    for layer, row in zip(layers_of(table), table.itertuples()):
        up, down = (patched_by_hand(params, [layer], np.s_[:, :, row.position], share) for share in (1e-5, -1e-5))
        slope = difference(up - down) / 2e-5
        assert_near((row.change, row.metric), (slope, difference(up) + slope), 2e-4)


def test_patching_one_head_at_the_last_token(mox, params, clean):
    edited = yax.sub(Z, yax.patch(clean, at=np.s_[:, -1, 1]), mox)
    assert_near(jax.jit(edited)(params, CORRUPT), patched_by_hand(params, [0, 1], np.s_[:, -1, 1]), 1e-4)


def test_the_table_shows_as_a_heat_map(mox, heads):
    def grid(table):
        return [[cell.get("title") or cell.text for cell in row] for row in lxml.html.fromstring(table).iter("tr")]

    changes = dict(zip(zip(layers_of(heads), heads.position), heads.change))
    expected = [
        [f"transformer/h/{layer}/attn", *(f"{head}: {changes[layer, head]:+.4g}" for head in range(HEADS))]
        for layer in range(LAYERS)
    ]
    assert grid(heads._repr_html_()) == [["position", "0", "1", "2"], *expected]
    assert pickle.loads(pickle.dumps(heads)).equals(heads)
    assert type(heads.head()) is pd.DataFrame and "yax-heat-map" not in heads.head()._repr_html_()
    assert [node.xpath for node in yax.show(mox, heads).selected] == [heads.xpath[0]]


def test_capture_and_stats_inside_generate(model, params):
    def generate(params):
        return model.generate(CLEAN, params=params, max_length=8).sequences

    decoding, query = yax.make_mox(generate)(params), '//while//Dense[@name="lm_head"]'
    tokens, values = yax.capture(query, decoding, max_steps=6)(params)
    (logits,) = values.values()
    assert values.steps == 3 and logits.shape == (3, 2, 1, 11)  # the prompt's own step comes before the loop
    expected = np.stack([by_hand(params, np.asarray(tokens)[:, :length])[0] for length in (5, 6, 7)])
    assert_near(logits[:, :, 0], expected, 1e-4)
    assert jnp.array_equal(tokens[:, 5:].T, expected.argmax(-1))
    table = yax.stats(query, decoding)(params)
    assert list(table.step) == [0, 1, 2]
    assert_near(table["max"].to_numpy(), expected.max((1, 2)), 1e-4)
