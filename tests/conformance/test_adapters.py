"""The LoRA cycle: adapt, migrate, train, mask, split, join and merge."""

import jax
import jax.numpy as jnp
import optax
import pytest
from support.checks import assert_close, normal, shapes
from support.kits import BATCH, DEPTH, STACKING, Layer, assert_same, holding

import yax_nb as yax


def adapted(kit, model, **options):
    return yax.sub(f"//Block/{kit.DENSE}", yax.lora(2, alpha=6), model.mox, **options)


def merged(model, tuned, **options):
    return model.using(weights=yax.merge(tuned.function, tuned.weights, **options))


@pytest.mark.parametrize("lift", ["twice", "jit", "scan remat", "vmap"])
def test_lora_is_the_adapter_written_by_hand_and_merges(kit, lift):
    model, stack = kit.net(Layer(lift)), (DEPTH,) * (lift in STACKING)
    fresh = model.migrated(adapted(kit, model))
    a, b = (fresh.params[f"block_0/dense/lora/{name}"] for name in "ab")
    assert (a.shape, b.shape) == ((*stack, 4, 2), (*stack, 2, 4))
    assert len(set(a.ravel().tolist())) == a.size and not b.any()
    assert fresh.function.attrs["num_params"] == model.mox.attrs["num_params"] + a.size + b.size
    tuned = fresh.shaken()
    assert_same(tuned, kit.net(Layer(lift, lora=3.0)), train=True)

    expected, kernel = tuned.params, f"block_0/dense/{kit.KERNEL}"
    expected[kernel] += kit.matrix(3 * expected.pop("block_0/dense/lora/a") @ expected.pop("block_0/dense/lora/b"))
    plain = merged(model, tuned)
    assert_close(plain.params, expected)
    assert jax.tree.structure(plain.weights) == jax.tree.structure(model.weights)


def test_attention_and_convolution(kit):
    model, x = kit.model("mixer"), normal(2, 4)
    edited = yax.sub(f"//{kit.CONV} | //{kit.PROJECTION}", yax.lora(2), model.mox)
    assert yax.query("//LoRA/@num_params", edited) == (3 * 4 * 2 + 2 * 4, *[16] * 4)
    assert_close(model.migrated(edited)(), model())
    tuned = model.migrated(edited).shaken()
    plain = merged(model, tuned)
    assert shapes(plain.params) == shapes(model.params)
    for each in tuned.ways(model):
        assert_close(each(x), plain(x), 1e-4)


def test_lora_in_some_iterations_merges_those_alone(kit):
    model, kernel = kit.net(Layer("scan")), f"block_0/dense/{kit.KERNEL}"
    tuned = model.migrated(adapted(kit, model, iterations=[1])).shaken()
    plain = merged(model, tuned)
    assert (plain.params[kernel] != tuned.params[kernel]).any(axis=(1, 2)).tolist() == [False, True, False]
    assert_close(tuned(), plain(), 1e-4)


def test_mask_split_and_join(kit, net):
    tuned = net.migrated(edited := adapted(kit, net))
    picked, rest = yax.split("//*[@added]", edited, tuned.weights)
    assert list(kit.params(picked)) == [f"block_{index}/dense/lora/{name}" for index in (0, 1) for name in "ab"]
    assert all(a is b for a, b in zip(kit.rest(rest).values(), net.params.values(), strict=True))
    joined = tuned.using(weights=yax.join(picked, rest))
    assert all(joined.params[path] is p for path, p in tuned.params.items())
    assert_close(joined(), net())
    mask = yax.mask("//LoRA", edited, tuned.weights)
    flags = jax.tree.leaves_with_path(mask)
    assert all(flag is ("lora" in jax.tree_util.keystr(keys)) for keys, flag in flags)
    assert sum(flag for _, flag in flags) == 4 and jax.tree.structure(mask) == jax.tree.structure(tuned.weights)


def test_adapters_train_alone_as_they_do_by_hand(kit):
    model, optimizer = kit.net(Layer()), optax.adam(0.05)
    tuned = model.migrated(edited := adapted(kit, model))
    picked, rest = yax.split("//*[@added]", edited, tuned.weights)
    twin = kit.net(Layer(lora=3.0))

    def trained(build, adapters):
        @jax.jit
        def step(adapters, state):
            grads = jax.grad(lambda adapters: jnp.mean(jax.vmap(build(adapters).__call__)(BATCH) ** 2))(adapters)
            updates, state = optimizer.update(grads, state)
            return optax.apply_updates(adapters, updates), state

        state = optimizer.init(adapters)
        for _ in range(5):
            adapters, state = step(adapters, state)
        return build(adapters)

    got = trained(lambda adapters: tuned.using(weights=yax.join(adapters, rest)), picked)
    expected = trained(lambda adapters: twin.with_params(model.params | adapters), kit.params(picked))
    assert_close(got.params, expected.params, 1e-4)
    assert got.params["block_0/dense/lora/b"].any()
    assert_close(merged(model, got)(), expected(), 1e-4)


def test_what_is_added_under_a_frozen_module_trains(kit, net):
    edited = yax.sub(f"//Block/{kit.DENSE}", yax.lora(2, alpha=6), yax.sub("//Net", yax.freeze(), net.mox))
    edited = yax.sub('//*[@name="head"]', kit.dense(3), edited)
    old = (path for path in net.params if not path.startswith("head"))
    assert_same(net.migrated(edited, since=net.mox).shaken(), kit.net(lora=3.0), convert=holding(*old))


def test_merge_since_keeps_a_new_head_and_an_activation(kit, net):
    base = yax.sub('//*[@name="head"]', kit.dense(7), yax.sub("//relu", yax.call(jnp.sin), net.mox), resize=True)
    tuned = net.migrated(yax.sub(f"//Block/{kit.DENSE}", yax.lora(2), base)).shaken()
    with pytest.raises(yax.EditError, match=r"also has a `sin` edit.*since="):
        merged(net, tuned)
    plain = merged(net, tuned, since=base).using(base)
    assert_same(plain, kit.net(act=jnp.sin, classes=7))
    assert_close(plain(), tuned(), 1e-4)


def test_an_adapter_is_switched_off_by_patch_and_not_by_skip(kit, net):
    tuned = net.migrated(edited := adapted(kit, net)).shaken()
    off = tuned.migrated(yax.sub("//LoRA", yax.patch(0), edited), since=edited)
    assert_close(off(), net.with_params({path: tuned.params[path] for path in net.params})())
    with pytest.raises(yax.EditError, match=r"patch\(0\)"):
        yax.sub("//LoRA", yax.skip(), edited)


def test_weights_that_lack_the_adapters_are_refused(kit, net):
    with pytest.raises(yax.EditError, match="migrate"):
        adapted(kit, net)(*net.args)


def test_what_is_added_leaves_out_the_old_weights_in_a_new_remat(kit, net):
    edited = yax.sub("//Block", yax.remat(), adapted(kit, net))
    tuned = net.migrated(edited)
    assert_close(kit.rest(yax.split("//*[@added]", edited, tuned.weights)[1]), net.params)
    assert all(path.startswith("head") for path in kit.rest(yax.split("//remat", edited, tuned.weights)[1]))
    assert not kit.rest(yax.split("//*[@added] | //remat | //*[@name='head']", edited, tuned.weights)[1])
    with pytest.raises(yax.EditError, match="holds old weights"):
        yax.split(yax.query("//*[@added]", edited), edited, tuned.weights)
    with pytest.warns(yax.YaxWarning, match="nothing is picked"):
        yax.split("//*[@added]", yax.sub("//Block", yax.remat(), net.mox), net.weights)


def test_two_freezes_are_not_taken_for_the_models_own_stop(kit, net):
    frozen = yax.sub("/*/*", yax.freeze(), yax.sub("/*/*", yax.freeze(), net.mox))
    tuned = yax.sub(f"//{kit.DENSE}", yax.lora(2), frozen)  # a warning would fail this
    assert yax.query("count(//LoRA)", tuned) == yax.query(f"count(//{kit.DENSE})", tuned)
