"""`as_module`, against the same module written with the edits by hand."""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState
from support.checks import KEY, assert_close, normal, randomised, shapes

import yax_nb as yax

X = normal(3, 4)


class Adapted(nn.Dense):
    @nn.compact
    def __call__(self, x):
        lora = self.scope.push("lora", reuse=True)
        a, b = (lora.param(name, nn.initializers.zeros, shape) for name, shape in (("a", (4, 2)), ("b", (2, 4))))
        return super().__call__(x) + x @ a @ b


class Block(nn.Module):
    is_edited: bool = False

    @nn.compact
    def __call__(self, x, train=False):
        x = (Adapted if self.is_edited else nn.Dense)(4, name="dense")(x)
        x = nn.BatchNorm(not train, momentum=0.5)((jnp.sin if self.is_edited else nn.relu)(x))
        self.sow("intermediates", "mean", x.mean())
        return nn.Dropout(0.5, deterministic=train != "drop")(x)


EDITED = yax.sub("//Dense", yax.lora(2), yax.sub("//relu", yax.call(jnp.sin), yax.make_mox(Block())(X)))
MODULE, TWIN = yax.as_module(EDITED), Block(True)


def shaken(variables):
    return {**variables, "params": randomised(variables["params"])}


def test_init_is_what_migrate_gives():
    out, variables = MODULE.init_with_output(KEY, X, True)
    assert_close(variables, yax.migrate(EDITED, Block().init(KEY, X, True), KEY))
    assert_close(out, TWIN.apply(variables, X, True, mutable="batch_stats")[0])


def test_apply_updates_state_and_draws_as_the_model_does():
    variables, options = shaken(TWIN.init(KEY, X)), {"rngs": {"dropout": KEY}, "mutable": True}
    assert_close(*(module.apply(variables, X, "drop", **options) for module in (MODULE, TWIN)))
    assert_close(MODULE.apply(variables, X), TWIN.apply(variables, X))


def test_a_train_state():
    variables = shaken(MODULE.init(KEY, X))

    @jax.jit
    def step(state):
        grads = jax.grad(lambda params: jnp.sin(state.apply_fn({**variables, "params": params}, X)).sum())
        return state.apply_gradients(grads=grads(state.params)).params

    states = (TrainState.create(apply_fn=m.apply, params=variables["params"], tx=optax.sgd(1)) for m in (MODULE, TWIN))
    assert_close(*map(step, states))


class Outer(nn.Module):
    inner: nn.Module
    lift: str

    @nn.compact
    def __call__(self, x):
        if self.lift == "scan":
            axes = {"variable_axes": {"params": 0, "batch_stats": 0}, "length": 2}
            axes["split_rngs"] = {"params": True, "dropout": True}
            return nn.scan(lambda inner, x: (inner(x, True), None), **axes)(self.inner, x)[0]
        call = nn.remat(lambda inner, x: inner(x, True)) if self.lift == "remat" else lambda inner, x: inner(x, True)
        return call(self.inner, call(self.inner, x))


@pytest.mark.parametrize("lift", ["", "remat", "scan"])
def test_as_a_submodule(lift):
    ours, twin = Outer(MODULE, lift), Outer(TWIN, lift)
    variables = ours.init(KEY, X)
    a = variables["params"]["inner"]["dense"]["lora"]["a"]
    assert shapes(variables) == shapes(jax.eval_shape(twin.init, KEY, X)) and len(set(a.ravel().tolist())) == a.size

    def results(module):
        def loss(variables):
            out, state = module.apply(variables, X, mutable="batch_stats")
            return jnp.sin(out).sum(), state

        return jax.jit(jax.value_and_grad(loss, has_aux=True))(shaken(variables))

    assert_close(results(ours), results(twin), 1e-4)


class Noisy(nn.Module):
    """It draws in a field, in a layer that it makes, and itself."""

    drop: nn.Module = nn.Dropout(0.5, deterministic=False)

    @nn.compact
    def __call__(self, x, _):
        x = self.drop(nn.Dense(4)(x))
        return x + jax.random.normal(self.make_rng("dropout"), x.shape)


@pytest.mark.parametrize("lift", ["", "remat", "scan"])
def test_in_a_parent_it_draws_what_the_original_draws(lift):
    """Without a lift and under `remat` the parent calls it twice."""
    keys = {"params": KEY, "dropout": jax.random.key(1)}
    mox = yax.make_mox(Noisy().apply)(jax.eval_shape(Noisy().init, keys, X, None), X, None, rngs=keys)

    def results(inner):
        variables = Outer(inner, lift).init(keys, X)
        return variables, Outer(inner, lift).apply(variables, X, rngs=keys)

    module = yax.as_module(yax.sub("//Dense", yax.remat(), mox))
    assert_close(jax.jit(lambda: results(module))(), jax.jit(lambda: results(Noisy()))())


@pytest.mark.parametrize("method", ["half", lambda m, x: m.half(x)], ids=["name", "function"])
def test_it_calls_the_method_that_was_traced(method):
    class Halving(Block):
        def half(self, x):
            return self(x) / 2

    variables = shaken(Halving().init(KEY, X))
    for each in (method, Halving().half):
        edited = yax.sub("//Dense", yax.remat(), yax.make_mox(Halving().apply)(variables, X, method=each))
        assert_close(yax.as_module(edited).apply(variables, X), Halving().apply(variables, X) / 2)


def test_it_is_pickled():
    edited = yax.sub("//Dense", yax.lora(2), yax.make_mox(Block())(X))
    variables = shaken(TWIN.init(KEY, X))
    assert_close(pickle.loads(pickle.dumps(yax.as_module(edited))).apply(variables, X), edited(variables, X))


def test_each_call_draws_another_mask():
    variables = shaken(MODULE.init(KEY, X))
    first, second = MODULE.apply(variables, method=lambda m: (m(X, "drop"), m(X, "drop")), rngs=KEY, mutable=True)[0]
    assert ((first == 0) != (second == 0)).any()


def test_it_is_traced_and_edited_again():
    variables = shaken(MODULE.init(KEY, X))
    mox = yax.make_mox(MODULE.apply)(variables, X)
    assert mox.attrs["num_params"] == EDITED.attrs["num_params"]
    again, twin = (yax.sub("//BatchNorm", nn.LayerNorm(), m) for m in (mox, yax.make_mox(TWIN.apply)(variables, X)))
    assert_close(again(yax.migrate(again, variables), X), twin(yax.migrate(twin, variables), X))


def test_a_trace_of_another_function_is_refused_with_a_fix():
    wrapped = yax.make_mox(lambda variables, x: Block().apply(variables, x))(Block().init(KEY, X), X)
    edited = yax.sub("//Dense", yax.lora(2), wrapped)
    with pytest.raises(yax.EditError, match=r"as_module\(replay"):
        yax.as_module(edited)
    assert shapes(yax.as_module(yax.replay(edited, yax.make_mox(Block())(X))).init(KEY, X)) == shapes(TWIN.init(KEY, X))


def test_capturing_its_layers_warns_and_the_advice_works():
    variables = shaken(MODULE.init(KEY, X))
    with pytest.warns(UserWarning, match="none of its layers"):
        MODULE.apply(variables, X, capture_intermediates=True)
    ours, theirs = (apply(variables, X, capture_intermediates=True)[1] for apply in (EDITED, TWIN.apply))
    assert_close(*(each["intermediates"]["dense"]["__call__"][-1] for each in (ours, theirs)))
