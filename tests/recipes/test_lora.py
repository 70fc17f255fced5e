"""The LoRA cycle: adapt, migrate, mask, split, join and merge."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict, freeze
from support.checks import KEY, assert_close, normal, randomised, shapes
from support.edit_models import LIFTS, Around, Block, Lifted, Net, X, assert_same_model, traced

import yax_nb as yax


class LoraDense(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x):
        params = self.variables["params"]
        return x @ params["kernel"] + 3.0 * (x @ params["lora"]["a"]) @ params["lora"]["b"] + params["bias"]


class Transposed(nn.Module):
    """Stores its kernel as (out, in), and is not linear after it."""

    @nn.compact
    def __call__(self, x):
        return jnp.tanh((2 * x) @ self.param("kernel", nn.initializers.normal(), (4, 4)).T)


class KernelFirst(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.einsum("oei,bei->ebo", self.param("w", nn.initializers.normal(), (5, 3, 4)), x)


def added(mox):
    return sum(yax.query("//module_call[@added]/@num_params", mox))


@pytest.mark.parametrize("how", LIFTS)
def test_lora_is_the_adapter_written_by_hand_and_merges(how):
    mox, variables = traced(Lifted(how))
    edited = yax.sub("//Dense", yax.lora(2, alpha=6), mox)
    weights = randomised(yax.migrate(edited, variables))
    assert_same_model(edited, Lifted(how, partial(Block, dense=LoraDense)).apply, weights, X)
    assert_close(mox(yax.merge(edited, weights), X), edited(weights, X), 1e-4)


@pytest.mark.parametrize(
    ("model", "shape", "a", "b"),
    [
        (nn.Dense(3), (2, 4), (4, 2), (2, 3)),
        (nn.DenseGeneral((3, 5)), (2, 4), (4, 2), (2, 3, 5)),
        (nn.DenseGeneral(5, axis=(-2, -1)), (2, 3, 4), (3, 4, 2), (2, 5)),
        (nn.Einsum((3, 4, 5), "bei,eio->beo"), (2, 3, 4), (3, 4, 2), (3, 2, 5)),
        (KernelFirst(), (2, 3, 4), (3, 4, 2), (3, 2, 5)),
        (nn.Conv(5, (3, 2), strides=2), (2, 6, 6, 4), (3, 2, 4, 2), (2, 5)),
        (nn.Conv(6, (3,), feature_group_count=2), (2, 6, 4), (3, 2, 2), (2, 6)),
        (nn.ConvTranspose(5, (3,), strides=(2,)), (2, 6, 4), (3, 4, 2), (2, 5)),
        (Transposed(), (2, 4), (4, 2), (2, 4)),
        (nn.vmap(nn.Conv, {"params": 0}, {"params": True})(5, (3,)), (7, 2, 6, 4), (7, 3, 4, 2), (7, 2, 5)),
        (nn.vmap(nn.Dense, {"params": 1}, {"params": True})(4), (4, 4), (4, 4, 2), (2, 4, 4)),
    ],
)
def test_any_kernel_layout(model, shape, a, b):
    x = normal(*shape)
    mox, variables = traced(model, x)
    edited = yax.sub("/*/module_call", yax.lora(2, alpha=5), mox)
    weights = yax.migrate(edited, variables)
    assert shapes(weights["params"]["lora"]) == {"a": a, "b": b}
    assert_close(edited(weights, x), model.apply(variables, x))
    weights = randomised(weights)
    merged = yax.merge(edited, weights)
    assert shapes(merged) == shapes(variables)
    assert_close(edited(weights, x), model.apply(merged, x), 1e-4)


def test_a_square_transposed_kernel_is_merged_the_right_way_round():
    mox, variables = traced(Transposed())
    edited = yax.sub("//Transposed", yax.lora(2, alpha=6), mox)
    params = randomised(yax.migrate(edited, variables))["params"]
    expected = params["kernel"] + 3 * (params["lora"]["a"] @ params["lora"]["b"]).T
    assert_close(yax.merge(edited, params)["kernel"], expected)


def test_adapters_are_stacked_along_the_axis_of_their_kernel():
    x, axis = normal(2, 8), 1
    mox, variables = traced(Lifted("scan", axis=axis), x)
    edited = yax.sub("//Dense", yax.lora(2), mox)
    weights = yax.migrate(edited, variables)
    a = jnp.moveaxis(weights["params"]["layers"]["block"]["dense"]["lora"]["a"], axis, 0)
    assert added(edited) == 128 and a.shape == (4, 8, 2) and not np.allclose(a[0], a[1])
    weights = randomised(weights)
    assert_close(edited(weights, normal(5, 8)), mox(yax.merge(edited, weights), normal(5, 8)), 1e-4)


def test_the_output_keeps_its_dtype():
    mox, variables = traced(nn.Dense(3, dtype=jnp.float16))
    edited = yax.sub("//Dense", yax.lora(2), mox)
    assert edited(yax.migrate(edited, variables), X).dtype == jnp.float16


def test_boxes_stay():
    mox, variables = traced(nn.Dense(3, kernel_init=nn.with_partitioning(nn.initializers.normal(), ("in", "out"))))
    edited = yax.sub("//Dense", yax.lora(2), mox)
    weights = randomised(yax.migrate(edited, variables))
    assert [box.names for box in weights["params"]["lora"].values()] == [("in", None), (None, "out")]
    merged = yax.merge(edited, weights)
    assert merged["params"]["kernel"].names == ("in", "out") == mox.weights[-1].sharding
    assert_close(edited(weights, X), mox(merged, X))
    assert jax.tree.leaves(yax.mask("//LoRA", edited, weights)) == [False, False, True, True]


def test_a_module_called_twice_has_one_adapter():
    mox, variables = traced(Around(lambda dense, x: dense(jnp.sin(dense(x)))))
    edited = yax.sub("//Dense", yax.lora(2), mox)
    weights = randomised(yax.migrate(edited, variables))
    assert edited.attrs["num_params"] == 36
    assert_close(edited(weights, X), mox(yax.merge(edited, weights), X))
    with pytest.raises(yax.EditError, match="also used without this adapter"):
        yax.merge(yax.sub("(//Dense)[1]", yax.lora(2), mox), weights)


def test_merge_refuses_a_tied_kernel_and_other_edits():
    class Tied(nn.Module):
        @nn.compact
        def __call__(self, ids):
            embed = nn.Embed(10, 4)
            return embed.attend(embed(ids))

    mox, variables = traced(Tied(), jnp.arange(3))
    edited = yax.sub('//Embed[@entrypoint="attend"]', yax.lora(2), mox)
    with pytest.raises(yax.EditError, match="also used without this adapter"):
        yax.merge(edited, yax.migrate(edited, variables))
    mox, variables = traced(Net())
    edited = yax.sub("//relu", yax.call(jnp.sin), yax.sub("//Dense", yax.lora(2), mox))
    with pytest.raises(yax.EditError, match="also has a `sin` edit"):
        yax.merge(edited, yax.migrate(edited, variables))


def test_adapters_train_on_a_frozen_quantized_model():
    mox, variables = traced(Around(lambda dense, x: dense(x)))
    quantized = yax.sub("//Dense", yax.freeze(), yax.sub("//Dense", yax.fake_quantize(4), mox))
    edited = yax.sub("//Dense", yax.lora(2), quantized)
    weights = randomised(yax.migrate(edited, variables))
    a, b = weights["params"]["dense"]["lora"].values()
    assert_close(edited(weights, X), quantized(yax.split("//LoRA", edited, weights)[1], X) + X @ a @ b)
    grads = jax.grad(lambda w: edited(w, X).sum())(weights)
    assert jax.tree.map(lambda g: bool(g.any()), grads) == yax.mask("//*[@added]/self::LoRA", edited, weights)


@pytest.mark.parametrize("form", [lambda v: v["params"], freeze], ids=["params", "frozen"])
def test_mask_split_and_join_take_other_forms_of_weights(form):
    mox, variables = traced(Net())
    edited = yax.sub("//Block/Dense", yax.lora(2), mox)
    weights = yax.migrate(edited, form(variables))
    assert isinstance(weights, FrozenDict) == (form is freeze)
    picked, rest = yax.split("//*[@added]", edited, weights)
    assert [x.shape for x in jax.tree.leaves(picked)] == [(4, 2), (2, 4)] * 2
    assert all(a is b for a, b in zip(jax.tree.leaves(rest), jax.tree.leaves(variables), strict=True))
    assert_close(yax.join(picked, rest), weights)
    flags = jax.tree.leaves_with_path(yax.mask("//*[@added]", edited, weights))
    assert all(flag is ("lora" in jax.tree_util.keystr(path)) for path, flag in flags)


def test_a_function_of_bare_params():
    params = traced(Net())[1]["params"]
    edited = yax.sub("//Dense", yax.lora(2), yax.make_mox(lambda x, p: Net().apply({"params": p}, x))(X, params))
    assert_close(edited(X, yax.migrate(edited, params)), Net().apply({"params": params}, X))


def test_weights_that_do_not_fit_are_named():
    mox, variables = traced(Net())
    edited = yax.sub("//Dense", yax.lora(2), mox)
    weights = yax.migrate(edited, variables)
    for fn, message in [
        (lambda: edited(variables, X), "no adapter at block_0/dense/lora.*migrate"),
        (lambda: yax.migrate(yax.sub("//Dense", yax.lora(3), mox), weights), "already"),
        (lambda: yax.migrate(edited, traced(Net(classes=9))[1]), r"head/bias has shape \(9,\)"),
        (lambda: yax.migrate(edited, {"other": X}), "is missing"),
        (lambda: yax.migrate(edited, weights, since=traced(Net())[0]), "since"),
        (lambda: yax.merge(edited, variables), "lack"),
        (lambda: yax.split("//LoRA", edited, variables), "none of the selected"),
        (lambda: yax.sub("//Dense", yax.lora(2), edited), "already"),
    ]:
        with pytest.raises(yax.EditError, match=message):
            fn()


def test_without_weights_everything_stays_abstract():
    mox = yax.make_mox(Net())(X)
    weights = yax.migrate(yax.sub("//Dense", yax.lora(2), mox), jax.eval_shape(Net().init, KEY, X))
    assert {type(leaf) for leaf in jax.tree.leaves(weights)} == {jax.ShapeDtypeStruct}


@pytest.mark.parametrize("adapter", [yax.lora(2), yax.dora(2)], ids=repr)
@pytest.mark.parametrize("rounded", ["//Dense", "//Block"])
def test_an_adapter_on_a_rounded_kernel_merges_with_the_rounding(rounded, adapter):
    variables = Net().init(KEY, X)
    base = yax.sub(rounded, yax.fake_quantize(4), yax.make_mox(Net().apply)(variables, X))
    tuned = yax.sub("//Block/Dense", adapter, base)
    weights = randomised(yax.migrate(tuned, variables))
    assert_close(Net().apply(yax.merge(tuned, weights), X), tuned(weights, X))
    with pytest.raises(yax.EditError, match="Merge without `since`"):
        yax.merge(tuned, weights, since=base)


def test_merge_refuses_weights_with_adapters_that_it_does_not_know():
    variables = Net().init(KEY, X)
    first = yax.sub("(//Dense)[1]", yax.lora(2), yax.make_mox(Net().apply)(variables, X))
    weights = yax.migrate(yax.sub("(//Dense)[2]", yax.lora(2), first), variables)
    with pytest.raises(yax.EditError, match=r"block_1/dense/lora/., from an edit that this Mox lacks"):
        yax.merge(first, weights)
