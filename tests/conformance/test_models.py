"""A model that is not edited: its tree, and calling it."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from support.checks import assert_close, normal, numpy_normal
from support.kits import BATCH, DEPTH, LIFTS, STACKING, Layer, X, assert_same
from support.tracing_checks import assert_sound, matmul_flops, paths
from support.uncompiled import uncompiled

import yax_nb as yax


def test_paths_and_fields(kit, net):
    mox = net.mox
    assert_sound(mox)
    block = ["", "/norm", "/dense", "/drop"]
    assert paths(mox) == ["", *(f"block_{index}{part}" for index in (0, 1) for part in block), "head"]
    assert yax.query("//relu/@path", mox) == ("block_0", "block_1")
    assert yax.query(f"//{kit.DENSE}[@{kit.FEATURES}=3]/@name", mox) == ("head",)
    assert yax.query(f"//Dropout/@{kit.RATE}", mox) == (0.25, 0.25)
    assert yax.query("//Block/@act", mox) == ("relu", "relu")
    (top,) = yax.query("//Net", mox)
    assert top.module_ty is kit.Net and top.entrypoint == "__call__"
    assert (top.attrs["in_shape"], top.attrs["out_shape"]) == ((4,), (3,))
    assert "lifted(" in yax.source(top).text


def test_counts(net):
    block, head = 8 + 20, 15
    assert (net.mox.attrs["num_params"], net.mox.attrs["param_bytes"]) == (2 * block + head, 4 * (2 * block + head))
    assert yax.query("//Block/@num_params", net.mox) == (block, block)
    assert yax.query('//*[@name="head"]/@flops', net.mox) == (2 * 4 * 3 + 3,)


def test_statistics_are_no_params(normed):
    assert yax.query("//BatchNorm/@num_params", normed.mox) == (8,)
    assert normed.mox.attrs["num_params"] == 20 + 8 + 10


@pytest.mark.parametrize("lift", LIFTS)
def test_a_block_under_a_transform(kit, lift):
    model = kit.net(Layer(lift))
    layers, calls = DEPTH if lift in STACKING else 1, 2 if lift == "twice" else 1
    found = yax.query(f"//Block/{kit.DENSE}", model.mox)
    assert [(node.attrs["path"], node.attrs["num_params"]) for node in found] == [
        ("block_0/dense", 20 * layers)
    ] * calls
    assert found[0].attrs.get("transforms", "") == lift.replace("twice", "")
    assert model.mox.attrs["num_params"] == 28 * layers + 15
    assert matmul_flops(model.mox) == 2 * (16 * layers * calls + 12)
    assert_close(*(uncompiled(partial(each.run, train=True), X) for each in (model.using(model.mox), model)))


@pytest.mark.parametrize("train", [False, True], ids=["as_traced", "training"])
@pytest.mark.parametrize("kind", ["net", "normed", "tied", "mixer"])
def test_values_gradients_and_state(kit, kind, train):
    model = kit.net() if kind == "net" else kit.model(kind)
    assert model.mox.attrs["num_params"] == sum(p.size for p in model.params.values())
    assert_same(model.using(model.mox), model, train=train)


def test_training_changes_what_the_comparisons_look_at(net, normed):
    assert not jnp.allclose(net(train=True), net())
    before, after = normed.run()[1], normed.run(train=True)[1]
    assert before and all((before[path] != after[path]).all() for path in before)


@pytest.mark.parametrize("kind", ["normed", "mixer"])
def test_other_shapes(kit, kind):
    model = kit.model(kind)
    assert_close(model.using(model.mox).run(numpy_normal(2, 4), True), model.run(normal(2, 4, seed=0), True))


def test_under_jit_and_vmap(net):
    assert_close(jax.jit(jax.vmap(net.using(net.mox).__call__))(BATCH), jnp.stack([net(x) for x in BATCH]))


def test_tracing_leaves_the_model_as_it_was_and_leaks_nothing(kit):
    model = kit.build("net", Layer("scan remat"), classes=3)
    structure, before = jax.tree.structure(model.weights), model.run(train=True)
    with jax.checking_leaks():
        edited = yax.sub(f"//{kit.DENSE}", yax.lora(2), yax.sub("//relu", kit.prelu(), model.mox))
    assert yax.query("count(//module_call[@added])", edited) == 3
    yax.migrate(edited, model.weights)
    assert jax.tree.structure(model.weights) == structure
    assert_close(model.run(train=True), before)
