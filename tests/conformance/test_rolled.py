"""`roll`, against the unrolled model on the slices of the stacked weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checks import assert_close, assert_tight
from support.kits import DEPTH, RANK, Layer, X, differentiated, holding, unstacked

import yax_nb as yax


def deep(kit, **fields):
    return kit.net(*[Layer(**fields)] * DEPTH)


def rolled(mox):
    return yax.sub("//Block", yax.roll(), mox)


def restacked(arrays):
    first = [path for path in arrays if path.startswith("block_0")]
    stacks = {path: jnp.stack([arrays[path.replace("block_0", f"block_{i}")] for i in range(DEPTH)]) for path in first}
    return stacks | {path: x for path, x in arrays.items() if not path.startswith("block")}


def assert_rolls(edited, twin, train=False, convert=dict):
    assert yax.query("//scan/@length", edited.function) == (DEPTH,)
    expected = differentiated(twin, edited.params, X, train, lambda params: convert(unstacked(params)))
    expected["state"] = restacked(expected["state"])
    for model in edited.ways(twin)[-1 if train else 0 :]:
        assert_close(differentiated(model, edited.params, X, train), expected, 1e-4)


@pytest.fixture
def plain(kit):
    return deep(kit)


def test_values_gradients_and_the_tree(kit, plain):
    edited = plain.migrated(rolled(plain.mox))
    assert_tight(edited.params, restacked(plain.params))
    assert_rolls(edited, plain)
    tree, costs = edited.function, ("num_params", "param_bytes", "flops")
    assert [(node.name, node.attrs["repeat"]) for node in yax.query("//Block", tree)] == [("block_0", DEPTH)]
    assert [tree.attrs[name] for name in costs] == [plain.mox.attrs[name] for name in costs]
    assert yax.query("count(//*[@added])", tree) == 0


@pytest.mark.parametrize("lift", ["", "remat", "jit", "twice"])
def test_each_layer_draws_the_random_numbers_that_it_did(kit, lift):
    model = deep(kit, lift=lift, norm=None)
    assert_rolls(model.migrated(rolled(model.mox)), model, train=True)


@pytest.mark.parametrize("is_first", [True, False], ids=["roll first", "roll last"])
def test_with_other_edits(kit, plain, is_first):
    def others(mox):
        mox = yax.sub("//relu", yax.call(jnp.tanh), mox)
        mox = yax.sub("//LayerNorm", kit.norm("RMSNorm"), mox)
        mox = yax.sub(f"//Block/{kit.DENSE}", yax.lora(RANK, alpha=4), mox)
        return yax.sub("//Block", yax.remat(), mox)

    edited = others(rolled(plain.mox)) if is_first else rolled(others(plain.mox))
    model = plain.migrated(edited).shaken()
    assert yax.query("//scan//tanh/@transforms", edited) == ("scan remat",)
    assert_rolls(model, deep(kit, act=jnp.tanh, norm="RMSNorm", lora=2.0), train=True)


def test_adapters_on_frozen_blocks_train_alone(kit, plain):
    edited = yax.sub(f"//Block/{kit.DENSE}", yax.lora(RANK), rolled(yax.sub("//Block", yax.freeze(), plain.mox)))
    model = plain.migrated(edited).shaken()
    adapters, _ = yax.split("//*[@added]", edited, model.weights)
    assert {path: x.shape[0] for path, x in kit.params(adapters).items()} == {
        f"block_0/dense/lora/{name}": DEPTH for name in "ab"
    }
    frozen = [f"block_{i}/{name}" for i in range(DEPTH) for name in ("norm", "dense/bias", f"dense/{kit.KERNEL}")]
    assert_rolls(model, deep(kit, lora=1.0), convert=holding(*frozen))


def test_iterations_and_capture_go_by_layer(kit, plain):
    edited = yax.sub("//relu", yax.call(jnp.tanh), rolled(plain.mox), iterations=[1])
    model, twin = plain.migrated(edited), kit.net(Layer(), Layer(act=jnp.tanh), Layer())
    assert_rolls(model, twin)
    model = plain.migrated(rolled(plain.mox))
    for grads in (False, jnp.sum):
        _, stacked = yax.capture("//Block", model.function, grads=grads)(*model.args)
        _, apart = yax.capture("//Block", plain.mox, grads=grads)(*plain.args)
        assert_close(*stacked.values(), jnp.stack(list(apart.values())))


def test_merge_unstacks(kit, plain):
    edited = yax.sub(f"//Block/{kit.DENSE}", yax.lora(RANK), rolled(plain.mox))
    model = plain.migrated(edited).shaken()
    merged = plain.using(weights=yax.merge(edited, model.weights))
    assert jax.tree.structure(merged.weights) == jax.tree.structure(plain.weights)
    assert_close(merged(train=True), model(train=True))


def test_save_and_load(kit, plain, tmp_path):
    edited = yax.sub(f"//Block/{kit.DENSE}", yax.lora(RANK), rolled(plain.mox))
    model = plain.migrated(edited).shaken()
    assert_tight(plain.using(*yax.load(yax.save(tmp_path / "all", edited, model.weights), plain.mox))(), model())
    adapters, _ = yax.split("//*[@added]", edited, model.weights)
    loaded = plain.using(*yax.load(yax.save(tmp_path / "part", edited, adapters), plain.mox, plain.weights))
    trained = {path: x for path, x in model.params.items() if "lora" in path}
    assert_tight(loaded.params, restacked(plain.params) | trained)


def test_a_part_of_the_blocks(kit):
    model = kit.net(Layer(norm=None), Layer(), Layer())
    with pytest.raises(yax.EditError, match=r"Its norm/\w+ is float32\[4\], and that of the first block is missing"):
        rolled(model.mox)
    edited = model.migrated(yax.sub("//Block[position() > 1]", yax.roll(), model.mox))
    assert edited.params["block_1/dense/bias"].shape == (2, 4)
    assert_close(edited(), model())


def with_gradient(factor):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
    return lambda x: same(x)


@pytest.mark.parametrize(
    ("acts", "difference"),
    [
        ((jnp.sin, jnp.cos), "block_0 has `sin` .* block_1 has `cos`"),
        ((lambda x: 2 * x, lambda x: 3 * x), "constant 2.0 in `mul` .at .*test_rolled.py:.* block_1 has 3.0"),
        ((lambda x: x * np.arange(4.0), lambda x: x * np.ones(4)), "other values"),
        ((lambda x: x**2, lambda x: x**3), "y=2 .* y=3"),
        ((lambda x: x - jnp.sin(x), lambda x: jnp.sin(x) - x), "operand"),
        ((with_gradient(2.0), with_gradient(3.0)), "2.0 in `mul`, in the derivative rule"),
    ],
    ids=["function", "scalar", "table", "parameter", "wiring", "rule"],
)
def test_blocks_that_differ_are_refused_with_the_difference(kit, acts, difference):
    with pytest.raises(yax.EditError, match=difference):
        rolled(kit.net(*(Layer(act=act, norm=None) for act in acts)).mox)


def test_a_difference_in_another_mode_is_refused_there(kit):
    model = kit.net(Layer(), Layer(rate=0.5))
    edited = model.migrated(rolled(model.mox))
    assert_close(edited(), model())
    with pytest.raises(yax.EditError, match=f"drop/{kit.RATE} is 0.25 and 0.5"):
        edited(train=True)


def test_an_earlier_edit_of_one_block_is_a_difference(plain):
    with pytest.raises(yax.EditError, match="block_0 and block_2 do not compute the same"):
        rolled(yax.sub("(//relu)[3]", yax.call(jnp.tanh), plain.mox))


def test_what_is_no_run_is_refused(kit, plain):
    for query, message in [
        ("//Block[1]", "block_0 stands alone"),
        ("//relu", "works on modules"),
        ("/*/*", "no module calls"),
        (f"//Block | //Block/{kit.DENSE}", "selected too"),
        ("//Block[position() != 2]", "stands between"),
    ]:
        with pytest.raises(yax.EditError, match=message):
            yax.sub(query, yax.roll(), plain.mox)


@pytest.mark.parametrize("lift", ["scan"])
def test_blocks_that_are_stacks_themselves(kit, lift):
    model = kit.net(Layer(lift, norm=None), Layer(lift, norm=None))
    edited = model.migrated(rolled(model.mox))
    assert edited.params["block_0/dense/bias"].shape == (2, DEPTH, 4)
    assert_close(edited(train=True), model(train=True))
