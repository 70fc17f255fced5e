"""Trained weights are kept by `migrate`, `save` and `load`, and `split` picks only those that can train."""

import jax
import jax.numpy as jnp
import optax
import pytest
from support.checks import assert_close, assert_tight

import yax_nb as yax

DENSE, HEAD, ADDED = "//*[@name='dense']", "//*[@name='head']", "//*[@added]"
EDITS = {
    "lora": lambda kit: [(DENSE, yax.lora(2))],
    "qlora": lambda kit: [(DENSE, yax.quantize(8)), (DENSE, yax.lora(2))],
    "a like head": lambda kit: [(HEAD, kit.dense(3))],
    "scaled": lambda kit: [(DENSE, yax.reparametrize(lambda kernel, _: kernel * 4, lambda stored: stored / 4))],
    "rolled": lambda kit: [(DENSE, yax.lora(2)), ("//Block", yax.roll())],
}


def edited_by(edits, mox):
    for query, recipe in edits:
        mox = yax.sub(query, recipe, mox)
    return mox


def trained(model):
    return model.with_params({path: p + 1 if p.dtype == jnp.float32 else p for path, p in model.params.items()})


@pytest.mark.parametrize("edits", EDITS.values(), ids=EDITS)
def test_migrate_redoes_nothing(edits, kit, net):
    edited = edited_by(edits(kit), net.mox)
    once = net.migrated(edited)
    for options in ({}, {"since": net.mox}, {"key": 5}):
        assert_tight(once.migrated(edited, **options).params, once.params)

    later, further = trained(once), yax.sub("//*[@name='norm']", yax.remat(), edited)
    assert_tight(later.migrated(further, since=edited).params, later.params)
    if kit.carries_edits or jax.tree.map(jnp.shape, once.params) != jax.tree.map(jnp.shape, net.params):
        assert_tight(later.migrated(further).params, later.params)
    else:
        with pytest.raises(yax.EditError, match=r"keeps the shape of .*`since=`"):
            later.migrated(further)


def test_a_mox_without_the_adapters_does_not_ignore_them(kit, net):
    tuned = trained(net.migrated(yax.sub(DENSE, yax.lora(2), net.mox)))
    other = yax.sub(DENSE, yax.quantize(8), net.mox)
    with pytest.raises(yax.EditError, match="from an edit that this Mox lacks"):
        tuned.migrated(other)
    if kit.carries_edits:
        assert_close(tuned.using(net.mox)(), tuned())
        return
    for lacking in (net.mox, yax.sub(DENSE, yax.remat(), net.mox)):
        with pytest.raises(yax.EditError, match="dense/lora/a, from an edit that this Mox lacks"):
            tuned.using(lacking)()
    with pytest.warns(yax.YaxWarning, match="without its adapters"):
        plain = kit.trace(tuned.using(net.function))
    with pytest.warns(yax.YaxWarning, match="alone"), pytest.raises(yax.EditError, match="has an adapter already"):
        yax.sub(DENSE, yax.lora(2), plain)
    for weights in (
        yax.migrate(other, net.weights),
        yax.migrate(yax.sub(HEAD, yax.after(kit.dense(3)), net.mox), net.weights),
    ):
        with pytest.raises(yax.EditError, match="from an edit that this Mox lacks"):
            net.using(net.mox, weights)()


@pytest.mark.parametrize("format", ["yax", "peft"])
def test_only_a_later_state_replaces_a_save(format, kit, net, tmp_path):
    def save(model, **options):
        yax.save(tmp_path, model.function, yax.split(ADDED, model.function, model.weights)[0], format=format, **options)

    def adapters(model):
        return {path: p for path, p in model.params.items() if "lora" in path}

    start = net.migrated(yax.sub(DENSE, yax.lora(2), net.mox))
    later = trained(trained(start))
    for model in (start, start, trained(start), later):
        save(model)
    loaded = net.using(*yax.load(tmp_path, net.mox, net.weights))
    save(loaded)
    assert_tight(adapters(loaded), adapters(later))

    save(latest := trained(later))
    losing = {
        "not been trained": [start, start.with_params(jax.tree.map(jnp.copy, start.params)), loaded],
        "other edits": [trained(net.migrated(yax.sub(DENSE, yax.lora(3), net.mox)))],
        "other edits|would lose": [trained(net.migrated(yax.sub(f"({DENSE})[1]", yax.lora(2), net.mox)))],
    }
    for cause, models in losing.items():
        for model in models:
            with pytest.raises(yax.YaxError, match=f"({cause}).*`overwrite=True`"):
                save(model)
    with pytest.raises(yax.YaxError, match="lack"):
        yax.save(tmp_path, start.function, format=format)
    assert_tight(adapters(net.using(*yax.load(tmp_path, net.mox, net.weights))), adapters(latest))
    save(start, overwrite=True)
    assert_tight(adapters(net.using(*yax.load(tmp_path, net.mox, net.weights))), adapters(start))


def test_a_full_fine_tune_is_not_replaced_by_its_start_or_by_another_model(kit, net, tmp_path):
    edited = yax.sub("//relu", yax.call(jax.nn.gelu), net.mox)
    later = trained(net.migrated(edited))
    yax.save(tmp_path, edited, later.weights)
    for cause, args in {
        "not been trained": (edited, yax.migrate(edited, net.weights)),
        "would lose": (edited, yax.split(HEAD, edited, later.weights)[0]),
        "another model": (kit.net(classes=2).mox, kit.net(classes=2).weights),
    }.items():
        with pytest.raises(yax.YaxError, match=cause):
            yax.save(tmp_path, *args)
    assert_tight(kit.params(yax.load(tmp_path, net.mox)[1]), later.params)


def test_split_leaves_out_what_cannot_train_unless_it_is_named(kit, normed):
    def picked(query, mox):
        return set(kit.params(yax.split(query, mox, yax.migrate(mox, normed.weights))[0]))

    frozen = yax.sub(DENSE, yax.lora(2), yax.sub(DENSE, yax.freeze(), normed.mox))
    assert picked(DENSE, frozen) == {"dense/lora/a", "dense/lora/b"}
    assert sum(jax.tree.leaves(yax.mask(DENSE, frozen, yax.migrate(frozen, normed.weights), leaf="bias"))) == 1
    assert picked(HEAD, yax.sub(HEAD, yax.quantize(8), normed.mox)) == {"head/bias", f"head/{kit.KERNEL}/scale"}
    assert len(jax.tree.leaves(yax.split("//*[@name='norm']", normed.mox, normed.weights)[0])) == 2
    assert sum(jax.tree.leaves(yax.mask("//*[@name='norm']", normed.mox, normed.weights))) == 2


def test_adapters_on_frozen_layers_merge(kit, net):
    edited = yax.sub(DENSE, yax.lora(2), yax.sub("//Block", yax.freeze(), net.mox))
    tuned = net.migrated(edited).shaken()
    merged = net.using(weights=yax.merge(edited, tuned.weights))
    assert_close(merged(), tuned(), 1e-4)
    assert jax.tree.structure(merged.weights) == jax.tree.structure(net.weights)


@pytest.mark.parametrize("lift", ["", "scan remat"])
def test_a_traced_step_keeps_frozen_weights_under_adamw(lift, kit):
    net, optimizer = kit.net(lift=lift), optax.adamw(0.1, weight_decay=0.5)
    if kit.name == "nnx":
        from flax import nnx

        def step(model, state):
            state.update(model, nnx.grad(lambda model: jnp.sin(model(net.x)).sum())(model))
            return model

        weights = nnx.clone(net.weights)
        state = nnx.Optimizer(weights, optimizer, wrt=nnx.Param)
    else:
        import equinox as eqx

        def step(weights, state):
            grads = eqx.filter_grad(lambda weights: jnp.sin(net.using(weights=weights)()).sum())(weights)
            updates, state = optimizer.update(grads, state, eqx.filter(weights, eqx.is_array))
            return eqx.apply_updates(weights, updates)

        weights, state = net.weights, optimizer.init(eqx.filter(net.weights, eqx.is_array))
    after = kit.params(yax.sub(DENSE, yax.freeze(), yax.make_mox(step)(weights, state))(weights, state))
    assert {path for path, p in net.params.items() if (after[path] == p).all()} == {p for p in after if "dense" in p}
