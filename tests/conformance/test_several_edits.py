"""Edits on edits, and traces of more than one call of a model."""

import jax
import jax.numpy as jnp
import pytest
from support.checks import assert_close
from support.kits import Layer, X, assert_same

import yax_nb as yax

HEAD = '//*[@name="head"]'


def test_edits_stack_and_see_what_earlier_ones_put_in(kit, net):
    edited = yax.sub("//relu", yax.call(lambda x: jnp.sin(jax.nn.gelu(x))), net.mox)
    edited = yax.sub("//gelu[@added]", yax.wrap(lambda f, x: f(x) + jax.nn.silu(x)), edited)
    edited = yax.sub("//silu", yax.call(jnp.cos), edited)
    edited = yax.sub("//gelu", yax.call(jnp.tanh), edited)
    assert_same(net.migrated(edited), kit.net(act=lambda x: jnp.sin(jnp.tanh(x) + jnp.cos(x))))


def test_nested_matches_are_edited_inside_out(net):
    edited = yax.sub(f"//Net | {HEAD}", yax.wrap(lambda f, x, **kwargs: jnp.sin(f(x, **kwargs))), net.mox)
    for model in net.migrated(edited).ways(net):
        assert_close(model(), jnp.sin(jnp.sin(net())))


def test_a_module_that_is_replaced_twice(kit, net):
    first = yax.sub("//LayerNorm", kit.norm("RMSNorm"), net.mox)
    back = yax.sub("//RMSNorm", kit.norm("LayerNorm"), first)
    new = net.migrated(back, since=net.mox)
    assert not new.params["block_0/norm/bias"].any()
    assert_close(new.params, net.migrated(first).migrated(back, since=first).params)
    assert_same(new.shaken(), net)


def test_migrate_keeps_the_same_arrays(kit, net):
    edited = yax.sub(HEAD, kit.dense(7), yax.sub(f"//Block/{kit.DENSE}", yax.lora(2), net.mox), resize=True)
    params = net.migrated(edited).params
    assert {path for path, p in net.params.items() if params[path] is not p} == {"head/bias", f"head/{kit.KERNEL}"}


def test_migrate_since_keeps_what_was_trained(kit, net):
    first = yax.sub(HEAD, kit.dense(3), yax.sub(f"//Block/{kit.DENSE}", yax.lora(2), net.mox))
    trained = net.migrated(first, since=net.mox).shaken()
    new = trained.migrated(yax.sub("//relu", kit.prelu(), first), since=first)
    assert all(new.params[path] is p for path, p in trained.params.items())
    assert_same(new, kit.net(act="PReLU", lora=1.0))


def test_an_edited_mox_inside_a_traced_function_can_be_edited_again(kit, net):
    inner = yax.sub("//relu", yax.call(jnp.sin), net.mox)
    outer = yax.make_mox(lambda weights, x: 2 * inner(weights, x))(*net.args)
    new = net.migrated(yax.sub("//LayerNorm", kit.norm("RMSNorm"), outer))
    assert_close(new(), 2 * kit.net(act=jnp.sin, norm="RMSNorm").with_params(new.params)())


@pytest.mark.parametrize("position", [1, 2])
def test_two_models_of_one_class_are_edited_apart(kit, net, position):
    def distance(first, second, x):
        return net.function(first, x) - net.function(second, x)

    models = [net, net.shaken()]
    mox = yax.make_mox(distance)(*(model.args[0] for model in models), X)
    assert mox.attrs["num_params"] == 2 * net.mox.attrs["num_params"]
    edited = yax.sub(f"(//Net)[{position}]//LayerNorm", kit.norm("RMSNorm"), mox)
    edited = yax.sub(f"(//Net)[{position}]//relu", yax.call(jnp.sin), edited)
    twins = models.copy()
    models[position - 1] = new = models[position - 1].migrated(edited)
    twins[position - 1] = kit.net(act=jnp.sin, norm="RMSNorm").with_params(new.params)
    assert_close(edited(*(model.args[0] for model in models), X), twins[0]() - twins[1]())


def stepper(model):
    return lambda weights, x: model.kit.descend(lambda weights: jnp.sum(model.function(weights, x) ** 2), weights)


@pytest.mark.parametrize("lift", ["", "scan remat"])
def test_an_edit_in_a_traced_training_step_comes_before_the_gradient(kit, lift):
    model, twin = kit.net(Layer(lift)), kit.net(Layer(lift, jnp.sin, "RMSNorm"))
    mox = yax.make_mox(stepper(model))(*model.args)
    assert set(yax.query(f'//{kit.DENSE}[@phase="backward"]/@path', mox)) == {"block_0/dense", "head"}
    edited = yax.sub("//LayerNorm", kit.norm("RMSNorm"), yax.sub('//relu[@phase="forward"]', yax.call(jnp.sin), mox))
    new = model.migrated(edited)
    expected = stepper(twin)(*twin.with_params(new.params).args)
    assert_close(kit.params(edited(*new.args)), kit.params(expected), 1e-4)
    with pytest.raises(yax.EditError, match="backward pass"):
        yax.sub('//dot_general[@phase="backward"]', yax.patch(0), mox)
