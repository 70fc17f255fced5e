"""configure, cast, fake_quantize, remat, freeze, skip, patch and `iterations`."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from support.checks import assert_close
from support.kits import BATCH, Layer, X, assert_same, differentiated, holding, unstacked

import yax_nb as yax


def test_configure(kit, net):
    edited = yax.sub("//Dropout", yax.configure(**{kit.RATE: 0.6}), net.mox)
    edited = yax.sub("//Block", yax.configure(act=jnp.sin), edited)
    assert yax.query(f"//Dropout/@{kit.RATE}", edited) == (0.6, 0.6)
    assert_same(net.migrated(edited), kit.net(rate=0.6, act=jnp.sin), train=True)


def test_cast(kit, net):
    edited = yax.sub("//Block", yax.cast(jnp.bfloat16), net.mox)
    assert set(yax.query("//Block//dot_general/@out_dtype", edited)) == {"bfloat16"}
    assert set(yax.query("//Block/@out_dtype", edited)) == {"float32"}
    assert_same(net.migrated(edited), kit.net(dtype=jnp.bfloat16))
    assert yax.sub("//Net", yax.cast("bfloat16", back=False), net.mox)(*net.args).dtype == jnp.bfloat16


@pytest.mark.parametrize("lift", ["", "scan"])
def test_fake_quantize_rounds_each_output_channel_and_passes_the_gradient(kit, lift):
    def rounded(stored):
        kernel = kit.matrix(stored)
        scale = jnp.abs(kernel).max(axis=-2, keepdims=True) / 3
        return stored + jax.lax.stop_gradient(kit.matrix(jnp.round(kernel / scale) * scale) - stored)

    def convert(params):
        return params | {path: rounded(params[path]) for path in (f"block_0/dense/{kit.KERNEL}", f"head/{kit.KERNEL}")}

    model = kit.net(Layer(lift))
    assert_same(model.migrated(yax.sub("//Net", yax.fake_quantize(bits=3), model.mox)), model, convert=convert)


def test_remat_keeps_values_masks_and_statistics(kit, net, normed):
    for model, query in (net, "//Block"), (normed, "//Normed"):
        edited = yax.sub(query, yax.remat(), model.mox)
        assert yax.query(f"{query}//{kit.DENSE}[contains(@transforms, 'remat')]/@name", edited)[0] == "dense"
        assert_same(model.migrated(edited), model, train=True)


@pytest.mark.parametrize("lift", ["", "scan", "vmap"])
def test_freeze_stops_gradients_but_not_the_signal_or_the_masks(kit, lift):
    model = kit.net(Layer(), Layer(lift))
    edited = yax.sub('//Block[@name="block_1"]', yax.freeze(), model.mox)
    assert_same(model.migrated(edited), model, train=True, convert=holding("block_1"))


@pytest.mark.parametrize(("query", "held"), [("//BatchNorm", "norm"), ("//Normed", "")])
def test_freeze_holds_statistics(normed, query, held):
    frozen = normed.migrated(yax.sub(query, yax.freeze(), normed.mox))
    expected = differentiated(normed, normed.params, BATCH, True, holding(held)) | {"state": normed.run()[1]}
    for model in frozen.ways(normed):
        assert_close(differentiated(model, normed.params, BATCH, True), expected, 1e-4)


def test_freeze_warns_of_a_tied_weight(kit):
    with pytest.warns(yax.YaxWarning, match=f"dense/{kit.KERNEL} is also used outside what is frozen"):
        yax.sub(f"//{kit.DENSE}", yax.freeze(), kit.model("tied").mox)


def test_skip_drops_the_weights_and_keeps_the_other_masks(kit, net):
    edited = yax.sub("//Block[1]/LayerNorm", yax.skip(), net.mox)
    assert_same(net.migrated(edited), kit.net(Layer(norm=None), Layer()), train=True)
    assert_close(edited(*net.args), net.migrated(edited)())


def test_skip_a_whole_block(kit, net):
    edited = yax.sub("//Block[1]", yax.skip(), net.mox)
    shorter, twin = net.migrated(edited), kit.net(Layer(act=jnp.zeros_like), Layer())
    assert set(shorter.params) == {path for path in net.params if not path.startswith("block_0")}
    assert edited.attrs["num_params"] == 28 + 15
    for model in shorter.ways(net):
        assert_close(model(train=True), twin(train=True))


@pytest.mark.parametrize("value", [0, X], ids=["scalar", "array"])
def test_patch_broadcasts_and_keeps_the_weights(kit, net, value):
    edited = yax.sub(f"//Block/{kit.DENSE}", yax.patch(value), net.mox)
    assert_same(net.migrated(edited), kit.net(use=lambda dense, x: 0 * dense(x) + value))


def test_patch_keeps_the_updates_of_state(kit, normed):
    edited = yax.sub("//relu", yax.patch(1), normed.mox)
    assert_same(normed.migrated(edited), kit.model("normed", act=jnp.ones_like), BATCH[:2], train=True)


def outputs_and_gradients(model, params, convert=dict):
    """Without the state: a stack and its unrolled twin keep their random streams differently."""
    return differentiated(model, params, X, convert=convert) | {"state": None}


ONE_LAYER = {
    "call": ("//relu", yax.call(jnp.sin), Layer(act=jnp.sin)),
    "wrap": ("//relu", yax.wrap(lambda f, x: f(x) - x), Layer(act=lambda x: jax.nn.relu(x) - x)),
    "configure": ("//Block", yax.configure(act=jnp.sin), Layer(act=jnp.sin)),
    "skip": ("//Block", yax.skip(), None),
}


@pytest.mark.parametrize(
    ("edit", "lift"), [*((edit, "scan") for edit in ONE_LAYER), ("call", "scan remat"), ("skip", "scan remat")]
)
def test_iterations(kit, edit, lift):
    (query, repl, layer), model = ONE_LAYER[edit], kit.net(Layer(lift))
    edited = model.migrated(yax.sub(query, repl, model.mox, iterations=[0, -1]))
    twin, kept = (kit.net(layer, Layer(), layer), [0, 1, 2]) if layer else (kit.net(Layer()), [1])
    expected = outputs_and_gradients(twin, model.params, partial(unstacked, layers=kept))
    for each in edited.ways(model):
        assert_close(outputs_and_gradients(each, model.params), expected, 1e-4)


def test_freezing_one_layer_of_a_stack(kit):
    def convert(params):
        held = holding("block_0")(params)
        return {path: p.at[1].set(held[path][1]) if "block_0" in path else p for path, p in params.items()}

    model = kit.net(Layer("scan"))
    edited = yax.sub("//Block", yax.freeze(), model.mox, iterations=1)
    assert_same(model.migrated(edited), model, train=True, convert=convert)


def test_iterations_that_cannot_be(kit, net):
    stack = kit.net(Layer("scan"))
    for model, repl, iterations, message in [
        (net, yax.skip(), 0, "not under one"),
        (stack, yax.skip(), 3, "0 to 2"),
        (stack, yax.skip(), [], "0 to 2"),
        (stack, kit.norm("RMSNorm"), 0, "cannot be on for some"),
    ]:
        with pytest.raises(yax.EditError, match=message):
            yax.sub("//LayerNorm", repl, model.mox, iterations=iterations)
