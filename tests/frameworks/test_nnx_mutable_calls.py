"""Arguments and results that are objects: a Mox must follow their changes as a direct call does."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support.checks import assert_close, normal
from support.nnx_models import linear

import yax_nb as yax

X = normal(2, 4)


@dataclasses.dataclass
class Config:
    scale: float = 1.0


class Plain:
    scale = 1.0


@pytest.mark.parametrize("grad", [nnx.grad, jax.grad])
def test_a_gradient_that_is_made_of_nnx_objects(grad):
    model, fn = linear(0), grad(lambda model, x: jnp.sin(model(x)).sum())
    mox = yax.make_mox(fn)(model, X)
    assert_close(mox(model, X), fn(model, X))
    assert len(mox.outputs) == 2


def test_find_nan_sees_into_an_nnx_gradient():
    model, x = linear(0), jnp.zeros((2, 4))
    mox = yax.make_mox(nnx.value_and_grad(lambda model, x: jnp.sqrt((model(x) ** 2).sum())))(model, x)
    assert yax.find_nan(mox)(model, x).node.tag == "sqrt"


def test_a_model_that_is_returned_is_the_callers():
    def step(model):
        model.bias[...] += 1
        return {"model": model, "copy": nnx.clone(model)}

    out = yax.make_mox(step)(model := linear(0))(model)
    assert out["model"] is model and type(out["copy"]) is nnx.Linear
    assert_close([model.bias[...], out["copy"].bias[...]], [jnp.ones(4)] * 2)


def test_arrays_in_a_result_that_is_no_pytree_are_refused():
    with pytest.raises(yax.TraceError, match="inside a Config, which is no pytree"):
        yax.make_mox(lambda x: Config(2 * x))(X)


class Counting(nnx.Module):
    def __init__(self):
        self.variable = nnx.Variable({"n": jnp.zeros(())})
        self.table, self.history, self.log = nnx.data({"n": jnp.zeros(())}), nnx.data([jnp.zeros(())]), []

    def __call__(self, x):
        self.variable["n"] += 1
        self.table["n"] += 1
        self.history[0] += 1
        self.log.append(len(self.log))
        return x * self.table["n"]


@pytest.mark.parametrize("recipe", [None, yax.remat()], ids=["unedited", "remat"])
def test_state_that_is_changed_in_place(recipe):
    ours, theirs = Counting(), Counting()
    mox = yax.make_mox(ours)(X)
    mox = yax.sub("/*/*", recipe, mox) if recipe else mox
    assert ours.log == []
    for _ in range(2):
        assert_close(mox(ours, X), theirs(X))
    assert_close(nnx.state(ours), nnx.state(theirs))
    assert ours.log == theirs.log == [0, 1]


@pytest.mark.parametrize("make", [Config, Plain, lambda: types.SimpleNamespace(scale=1.0)])
def test_a_config_that_is_changed_in_place(make):
    class Scaled(nnx.Module):
        def __init__(self, config):
            self.config = config

        def __call__(self, x):
            return nnx.relu(x) * self.config.scale

    config = make()
    model, by_argument = Scaled(config), yax.make_mox(lambda config, x: x * config.scale)(config, X)
    mox = yax.make_mox(model)(X)
    new = yax.migrate(yax.sub("//relu", yax.call(jnp.sin), mox), model)
    for scale in 1.0, 3.0:
        config.scale = scale
        assert_close([by_argument(config, X), mox(model, X), new(X)], [X * scale, model(X), jnp.sin(X) * scale])


def test_a_setting_that_changes_only_its_type():
    class Times(nnx.Module):
        def __call__(self, x):
            return x * self.factor

    model, x = Times(), jnp.arange(3)
    model.factor = 2
    mox = yax.make_mox(model)(x)
    model.factor = 2.0
    assert_close(mox(model, x), model(x))


@pytest.mark.parametrize("holder", [nnx.Dict, nnx.data])
def test_layers_in_a_dict_keep_their_order(holder):
    class Chain(nnx.Module):
        def __init__(self):
            self.layers = holder({"up": linear(0), "down": linear(1)})

        def __call__(self, x):
            for layer in self.layers.values():
                x = layer(x)
            return x

    model = Chain()
    mox = yax.make_mox(model)(X)
    assert yax.query("//Linear/@name", mox) == ("up", "down")
    edited = yax.sub("//Linear", yax.lora(2), yax.sub("/*/*", yax.remat(), mox))
    assert_close([mox(model, X), yax.migrate(edited, model)(X)], [model(X)] * 2)


def test_a_shared_list_that_the_call_changes_is_refused():
    class Logging(nnx.Module):
        def __init__(self, log):
            self.log = log

        def __call__(self, x):
            self.log.append(1)
            return x * len(self.log)

    log = []
    with pytest.raises(yax.TraceError, match="layers/0/log, with a list that several attributes share"):
        yax.make_mox(nnx.Sequential(Logging(log), Logging(log)))(X)
    assert log == []


@pytest.mark.parametrize("start", [0, jnp.zeros(())], ids=["static", "data"])
def test_so_is_one_inside_other_containers(start):
    class Shared(nnx.Module):
        def __init__(self):
            log, hold = [start], nnx.data if isinstance(start, jax.Array) else nnx.static
            self.writer, self.reader = hold({"log": log}), hold((log,))

        def __call__(self, x):
            self.writer["log"][0] += 1
            return x * self.reader[0][0]

    with pytest.raises(yax.TraceError, match="writer, with a list that several attributes share"):
        yax.make_mox(Shared())(X)(Shared(), X)


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_variables_that_change_behind_our_back_are_refused_with_a_fix_that_works(kind):
    with nnx.var_defaults(**{kind: True}):
        model = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    with pytest.raises(yax.TraceError, match=r"nnx\.with_vars\(model, ref=False, hijax=False\)"):
        yax.make_mox(model)(X)
    plain, twin = nnx.with_vars(model, ref=False, hijax=False), nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    assert_close([yax.make_mox(plain)(X)(plain, X), plain.mean[...]], [twin(X), twin.mean[...]])


def test_what_a_class_keyword_has_set_stays():
    class Base(nnx.Module):
        def __init_subclass__(cls, scale=1, **kwargs):
            super().__init_subclass__(**kwargs)
            cls.scale = scale

    class Triple(Base, scale=3):
        def __call__(self, x):
            return x * self.scale

    assert_close(yax.make_mox(Triple())(X)(Triple(), X), 3 * X)


def test_a_module_is_of_its_own_class_while_it_is_traced_or_edited():
    class Picky(nnx.Sequential):
        def __call__(self, x):
            return sum(layer(x) for layer in self.layers) * sum(type(layer) is nnx.Linear for layer in self.layers)

    before, mox = dict(vars(nnx.Linear)), yax.make_mox(model := Picky(linear(0)))(X)
    assert_close(mox(model, X), linear(0)(X))
    assert_close(yax.migrate(yax.sub("//Linear", yax.wrap(lambda f, x: -f(x)), mox), model)(X), -linear(0)(X))
    assert dict(vars(nnx.Linear)) == before


def test_cast_around_a_cache_that_is_an_argument():
    class Writer(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(4, 4, rngs=nnx.Rngs(0))

        def __call__(self, x, cache):
            cache[...] = jax.lax.dynamic_update_slice(cache[...], self.linear(x), (0, 0))
            return cache[...].sum(0)

    x, cache, expected = jnp.ones((2, 4)), nnx.Cache(jnp.zeros((3, 4))), nnx.Cache(jnp.zeros((3, 4)))
    low = yax.sub("//Writer", yax.cast(jnp.bfloat16), yax.make_mox(Writer())(x, cache))
    assert yax.query("//dot_general/@out_dtype", low) == ("bfloat16",)
    assert_close((low(Writer(), x, cache), cache[...]), (Writer()(x, expected), expected[...]), 0.05)


@pytest.mark.parametrize("hold", [lambda net: net.scaled, lambda net: lambda x: x * net.gain], ids=["method", "lambda"])
def test_an_attribute_that_holds_its_own_module_is_refused(hold):
    class Net(nnx.Module):
        def __init__(self):
            self.gain, self.scale = nnx.Param(jnp.ones(4)), hold(self)

        def scaled(self, x):
            return x * self.gain

        def __call__(self, x):
            return self.scale(x)

    with pytest.raises(yax.TraceError, match="`scale` is a function that holds"):
        yax.make_mox(Net())(jnp.ones(4))


def test_a_config_with_slots_that_is_changed_in_place():
    @dataclasses.dataclass(slots=True)
    class Config:
        gain: float

    class Net(nnx.Module):
        def __init__(self):
            self.config = Config(1.0)

        def __call__(self, x):
            return nnx.relu(x) * self.config.gain

    x = jnp.ones(4)
    new = yax.migrate(yax.sub("//relu", yax.call(jnp.sin), yax.make_mox(net := Net())(x)), net)
    assert_close(new(x), jnp.sin(x))
    new.config.gain = 2.0
    assert_close(new(x), 2 * jnp.sin(x))


def test_a_training_module_put_into_an_evaluating_model_is_noticed():
    net, dropout = nnx.Sequential(nnx.Dropout(0.1, rngs=nnx.Rngs(1))), nnx.Dropout(0.5, rngs=nnx.Rngs(2))
    net.eval()
    mox = yax.make_mox(net)(x := jnp.ones(8))
    with pytest.warns(yax.YaxWarning, match=r"Call `.eval\(\)`"):
        yax.sub("//Dropout", dropout, mox)
    dropout.eval()
    assert_close(yax.migrate(yax.sub("//Dropout", dropout, mox), net, since=mox)(x), x)
