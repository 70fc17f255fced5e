"""The recipes on weights, alone and stacked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import matrices
from support.checks import assert_close, normal, randomised
from support.kits import DEPTH, Layer, assert_same, differentiated
from support.uncompiled import uncompiled

import yax_nb as yax


def edit(kit, model, *recipes, query=None):
    edited = model.mox
    for recipe in recipes:
        edited = yax.sub(query or f"//Block/{kit.DENSE}", recipe, edited)
    return model.migrated(edited)


def changed(kit, model, fn, *args, path="block_0/dense"):
    name = f"{path}/{kit.KERNEL}"
    return model.with_params(
        model.params | {name: kit.matrix(matrices.each(fn, kit.matrix(model.params[name]), *args))}
    )


def merged(model, edited, **options):
    return model.using(weights=yax.merge(edited.function, edited.weights, **options))


def with_trained_adapters(model):
    adapters = {path: p for path, p in model.params.items() if "/lora/" in path}
    return model.with_params(model.params | randomised(adapters))


def output(model):
    return uncompiled(lambda params: model.with_params(params)(), model.params)


@pytest.mark.parametrize(("lift", "bits", "group"), [("twice", 8, None), ("scan remat", 4, 2), ("vmap", 4, None)])
def test_quantize_stores_integers_and_computes_with_the_rounded_kernel(kit, lift, bits, group):
    model, stack = kit.net(Layer(lift)), (DEPTH,) * (lift != "twice")
    small, twin = edit(kit, model, yax.quantize(bits, group)), changed(kit, model, matrices.rounded, bits, group)
    q, scale = (small.params[f"block_0/dense/{kit.KERNEL}/{name}"] for name in ("q", "scale"))
    assert (q.shape, q.dtype, scale.shape) == ((*stack, bits // 2, 4), jnp.int8, (*stack, *[2] * bool(group), 4))
    assert small.function.attrs["param_bytes"] == sum(p.nbytes for p in small.params.values())
    assert small.function.attrs["num_params"] == sum(p.size for p in small.params.values())
    assert not yax.query("//module_call[@added]", small.function)

    def run(model):
        return uncompiled(jax.value_and_grad(lambda x: jnp.sin(model(x, train=True)).sum()), model.x)

    for each in small.ways(model):
        assert_close(run(each), run(twin), 1e-4)
    plain = merged(model, small)
    assert jax.tree.structure(plain.weights) == jax.tree.structure(model.weights)
    assert_close(plain.params, twin.params)


def test_each_refuses_the_weights_of_the_other(kit, net):
    small = edit(kit, net, yax.quantize())
    with pytest.raises(yax.EditError, match="migrate"):
        small.function(*net.args)
    with pytest.raises(yax.EditError, match=r"migrated for this very edit|carries the edits"):
        edit(kit, net, yax.quantize(4)).function(*small.args)
    with pytest.raises(yax.EditError, match="not the weights"):
        yax.migrate(edit(kit, net, yax.factorize(2)).function, small.weights)


@pytest.mark.parametrize("lift", ["jit", "scan"])
def test_factorize_is_two_thin_products(kit, lift):
    model, name = kit.net(Layer(lift)), f"block_0/dense/{kit.KERNEL}"
    thin = edit(kit, model, yax.factorize(1))
    assert_close(merged(model, thin).params, changed(kit, model, matrices.truncated, 1).params, 1e-4)

    def convert(params):
        params = dict(params)
        return params | {name: kit.matrix(params.pop(f"{name}/u") @ params.pop(f"{name}/v"))}

    assert_same(
        thin.shaken(), model, train=True, convert=lambda p: {k: v for k, v in convert(p).items() if k in model.params}
    )
    assert model.mox.attrs["flops"] - thin.function.attrs["flops"] == (32 - 16) * (DEPTH if lift == "scan" else 1)


@pytest.mark.parametrize(("lift", "amount"), [("scan", 0.75), ("", "2:4")])
def test_prune_keeps_the_layout_and_its_zeros(kit, lift, amount):
    model, name = kit.net(Layer(lift)), f"block_0/dense/{kit.KERNEL}"
    sparse, twin = edit(kit, model, yax.prune(amount)), changed(kit, model, matrices.pruned, amount)
    assert_close(sparse.params, twin.params)
    assert_same(sparse, twin, convert=lambda params: params | {name: params[name] * (twin.params[name] != 0)})
    assert_close(output(model.using(sparse.function)), twin())


@pytest.mark.parametrize("order", [1, -1])
def test_qlora_trains_adapters_on_the_rounded_kernel_and_lasts(kit, order, tmp_path):
    model = kit.net(Layer("scan"))
    tuned = with_trained_adapters(edit(kit, model, *[yax.quantize(4, group=2), yax.lora(2, alpha=6)][::order]))
    adapters = kit.params(picked := yax.split("//*[@added]", tuned.function, tuned.weights)[0])
    assert list(adapters) == ["block_0/dense/lora/a", "block_0/dense/lora/b"]
    base, twin = changed(kit, model, matrices.rounded, 4, 2), kit.net(Layer("scan", lora=3.0))
    expected = differentiated(twin, adapters, model.x, convert=lambda own: base.params | own)
    assert_close(differentiated(tuned, adapters, model.x, convert=lambda own: tuned.params | own), expected, 1e-4)
    assert_close(output(merged(model, tuned)), expected["output"], 1e-4)
    if order == 1:
        loaded = model.using(*yax.load(yax.save(tmp_path / "own", tuned.function, picked), model.mox, model.weights))
        whole = model.using(*yax.load(yax.save(tmp_path / "all", tuned.function, tuned.weights), model.mox))
        assert_close((loaded.params, whole.params), (tuned.params, tuned.params))


@pytest.mark.parametrize(
    ("recipes", "by_hand"),
    [
        ((yax.dora(2), yax.fake_quantize(3), yax.prune(0.5)), lambda k: matrices.rounded(matrices.pruned(k, 0.5), 3)),
        ((yax.factorize(2), yax.lora(2), yax.quantize(8)), lambda k: matrices.truncated(k, 2)),
        ((yax.quantize(4), yax.fake_quantize(3), yax.dora(2)), lambda k: matrices.rounded(matrices.rounded(k, 4), 3)),
    ],
    ids=lambda value: "+".join(each.label for each in value) if isinstance(value, tuple) else "",
)
def test_recipes_stack_and_merge(kit, recipes, by_hand):
    model, name = kit.net(Layer()), f"block_0/dense/{kit.KERNEL}"
    stacked = with_trained_adapters(edit(kit, model, *recipes))
    kernel = by_hand(kit.matrix(model.params[name]))
    a, b, magnitude = (stacked.params.get(f"block_0/dense/lora/{each}") for each in ("a", "b", "magnitude"))
    kernel = (
        kernel if a is None else kernel + a @ b if magnitude is None else matrices.decomposed(kernel, a @ b, magnitude)
    )
    plain = merged(model, stacked)
    assert_close(kit.matrix(plain.params[name]), jnp.asarray(kernel), 1e-2 if recipes[0].label == "factorize" else 1e-5)
    assert_close(output(stacked), plain(), 1e-4)


def test_before_and_after_run_new_modules_beside_the_old_weights(kit):
    model = kit.net(Layer("scan"))
    edited = edit(kit, model, yax.after(kit.prelu()), yax.before(kit.prelu(), name="gate")).shaken()
    slopes = [f"block_0/dense/{name}/slope" for name in ("after", "gate")]
    assert edited.params.keys() - model.params.keys() == set(slopes)
    assert list(kit.params(yax.split("//*[@added]", edited.function, edited.weights)[0])) == slopes
    edited = edited.with_params(edited.params | dict(zip(slopes, jnp.ones((2, DEPTH, 4)) * np.array([[[2]], [[3]]]))))
    twin = kit.net(Layer("scan", use=lambda dense, x: jax.nn.leaky_relu(dense(jax.nn.leaky_relu(x, 3)), 2)))
    for each in edited.ways(model):
        assert_close(output(each), output(twin.with_params({path: edited.params[path] for path in twin.params})), 1e-4)
    behind = edit(kit, kit.net(Layer()), yax.after(kit.dense(4)), query="//relu").shaken()
    assert "block_0/after/bias" in behind.params and behind(normal(4)).shape == (3,)


def test_each_call_of_a_shared_layer_shows_its_adapter_and_takes_another_recipe(kit):
    net, layers = kit.net(Layer("twice")), f"//Block/{kit.DENSE}"
    tuned = yax.sub(layers, yax.dora(2), net.mox)
    assert yax.query("count(//DoRA)", tuned) == yax.query(f"count({layers})", net.mox) > 1
    rounded = yax.sub(layers, yax.fake_quantize(4), tuned)
    assert yax.query("count(//fake_quantize)", rounded) == yax.query("count(//DoRA)", rounded) > 1
