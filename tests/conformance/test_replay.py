"""Edits in another trace, and in another process."""

import copy
import pickle

import cloudpickle
import jax.numpy as jnp
import pytest
from support.checks import assert_close
from support.kits import Layer, assert_same

import yax_nb as yax


def edited(kit, model):
    smooth = yax.sub("//relu", yax.call(jnp.sin), model.mox)
    return yax.sub(f"//Block/{kit.DENSE}", yax.lora(2, alpha=6), smooth)


@pytest.mark.parametrize("lift", ["", "scan"])
def test_the_same_weights_serve_a_function_that_calls_the_model_twice(kit, lift):
    model = kit.net(Layer(lift))
    tuned, twin = model.migrated(edited(kit, model)).shaken(), kit.net(Layer(lift, act=jnp.sin, lora=3.0))

    def twice(weights, x):
        return model.function(weights, x) + model.function(weights, 2 * x)

    replayed = yax.replay(tuned.function.edits, yax.make_mox(twice)(*model.args))
    twin = twin.with_params(tuned.params)
    assert replayed.edits == tuned.function.edits
    assert_close(replayed(*tuned.args), twin() + twin(2 * model.x))
    assert_close(model.migrated(replayed).with_params(tuned.params).using(tuned.function)(), twin())


def test_a_training_step_gets_the_gradients_of_the_edited_model(kit):
    model = kit.net(Layer())
    tuned = model.migrated(edited(kit, model)).shaken()
    twin = kit.net(Layer(act=jnp.sin, lora=3.0)).with_params(tuned.params)

    def step_of(function):
        return lambda weights, x: kit.descend(lambda weights: jnp.sin(function(weights, x)).sum(), weights)

    step = yax.replay(tuned.function, yax.make_mox(step_of(model.function))(*model.args))
    assert_close(kit.params(step(*tuned.args)), kit.params(step_of(twin.function)(*twin.args)))


def test_a_mox_and_its_weights_are_copied_and_pickled_apart(kit):
    model = kit.net(Layer())
    tuned, twin = model.migrated(edited(kit, model)).shaken(), kit.net(Layer(act=jnp.sin, lora=3.0))
    for clone in copy.deepcopy, lambda value: pickle.loads(cloudpickle.dumps(value)):
        assert_same(model.using(clone(tuned.function), clone(tuned.weights)), twin)
