"""`sub` and later calls compare the wiring of two traces, and refuse a difference that the edit does not explain."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.checks import KEY, assert_close, normal

import yax_nb as yax
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.wiring import Wiring, differences

X = normal(2, 4)
RECIPES = {
    "remat": yax.remat(),
    "wrap": yax.wrap(lambda original, x: 2 * original(x + 1)),
    "call": yax.call(jnp.sin),
    "skip": yax.skip(),
    "freeze": yax.freeze(),
    "cast": yax.cast(jnp.bfloat16),
    "module": nn.LayerNorm(),
    "lora": yax.lora(2),
}
# Each runs two layers, with the same primitives and shapes whatever `flag` is.
REWIRINGS = {
    "residual": lambda f, g, x, flag: (lambda h: g(nn.relu(h)) + (x if flag else h))(f(x)),
    "results": lambda f, g, x, flag: jnp.subtract(*(f(x), g(x))[:: 1 if flag else -1]),
    "argument": lambda f, g, x, flag: (lambda h: h + g(x if flag else h))(jnp.tanh(f(x))),
    "returned": lambda f, g, x, flag: (f(x), g(x))[flag],
}


def two_layers(body, flags):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            flags["traces"] = flags.get("traces", 0) + 1
            return body(nn.Dense(4), nn.Dense(4), x, flags["flag"])

    return yax.make_mox(Net().apply)(jax.eval_shape(Net().init, KEY, X), X)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("rewiring", REWIRINGS)
def test_a_function_that_was_rewired_is_not_edited(rewiring, recipe):
    flags = {"flag": True}
    mox = two_layers(REWIRINGS[rewiring], flags)
    yax.sub("//Dense", RECIPES[recipe], mox)
    flags["flag"] = False
    with pytest.raises(yax.TraceError, match="no longer computes"):
        yax.sub("//Dense", RECIPES[recipe], mox)


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "module"])
def test_an_unchanged_function_is_traced_only_once(recipe):
    flags = {"flag": True}
    mox = two_layers(REWIRINGS["residual"], flags)
    flags["traces"] = 0
    yax.sub("//Dense", RECIPES[recipe], mox)
    assert flags["traces"] == 1


def test_a_change_inside_a_call_that_still_runs_is_noticed():
    flags = {"flag": True}
    mox = two_layers(REWIRINGS["residual"], flags)
    flags["flag"] = False
    with pytest.raises(yax.TraceError, match=r"one operand of `add`, and now has another \(at .*test_wiring.py"):
        yax.sub("/*/*", RECIPES["wrap"], mox)


def with_rule(fn):
    ruled = jax.custom_jvp(fn)
    ruled.defjvp(lambda primals, tangents: (fn(*primals), tangents[0]))
    return ruled


CHANGES = {
    "jit": lambda x, flag: jax.jit(lambda a, b: a - b if flag else b - a)(x, jnp.sin(x)),
    "carry": lambda x, flag: lax.scan(lambda c, _: (c[:: 1 if flag else -1], None), (x, -x), length=3)[0],
    "reverse": lambda x, flag: lax.scan(lambda c, row: (c * row + 1, None), x[0], x, reverse=flag)[0],
    "predicate": lambda x, flag: lax.cond((x.sum() > 0, x.max() > 0)[flag], jnp.sin, jnp.cos, x),
    "test": lambda x, flag: lax.while_loop(lambda c: c[flag] < 9, lambda c: (c[0] + 1, c[1] + 2), (x.sum(), x.max())),
    "rule": lambda x, flag: with_rule(lambda a, b: a - b if flag else b - a)(x, jnp.sin(x)),
    "dtype": lambda x, flag: x.astype(jnp.float16 if flag else jnp.bfloat16).astype(x.dtype),
    "precision": lambda x, flag: jnp.dot(x, x.T, precision="highest" if flag else "default"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_call_notices_a_change(change):
    flags = {"flag": True}
    mox = yax.make_mox(lambda x: CHANGES[change](x, flags["flag"]))(X)
    mox(X[:1])
    flags["flag"] = False
    with pytest.raises(yax.TraceError, match="no longer computes"):
        mox(X[:, :3])


def test_what_each_trace_makes_anew_is_no_change():
    def fn(x):
        y = jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        return jax.checkpoint(jnp.sin, policy=lambda *_, **__: True)(y).at[0].add(1) + jax.random.normal(KEY, x.shape)

    mox = yax.make_mox(fn)(X)
    assert_close(mox(X[:1]), fn(X[:1]))
    with jax.disable_jit():
        assert_close(mox(X[:, :3]), fn(X[:, :3]))


def test_a_parent_that_looks_at_the_replaced_module_is_refused_in_nnx():
    from flax import nnx

    class Picky(nnx.Module):
        def __init__(self):
            self.layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return nnx.relu(self.layer(x)) if isinstance(self.layer, nnx.Linear) else self.layer(x)

    with pytest.raises(yax.EditError, match=r"something else outside the edited calls. It had `max`"):
        yax.sub("//Linear", nnx.LayerNorm(4, rngs=nnx.Rngs(0)), yax.make_mox(Picky())(X))


def test_the_state_that_a_transform_hands_back_follows_the_weights_in_nnx():
    from flax import nnx

    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    mox = yax.make_mox(nnx.remat(lambda model, x: model(x)))(model, X)
    assert yax.query("//LayerNorm", yax.sub("//Linear", nnx.LayerNorm(4, rngs=nnx.Rngs(0)), mox))


def test_a_penalty_follows_the_weights():
    model = nn.Sequential([nn.Dense(4), nn.Dense(4)])

    def loss(variables):
        return model.apply(variables, X).sum() + sum(jnp.abs(w).sum() for w in jax.tree.leaves(variables))

    variables = model.init(KEY, X)
    edited = yax.sub("(//Dense)[1]", nn.LayerNorm(), yax.make_mox(loss)(variables))
    assert len(yax.query("//abs", edited)) == len(jax.tree.leaves(yax.migrate(edited, variables)))


def test_a_random_stream_follows_the_calls_that_draw_from_it():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            dropout = nn.Dropout(0.5, deterministic=False)
            return dropout(jnp.sin(dropout(x)))

    mox = yax.make_mox(lambda x: Twice().apply({}, x, rngs={"dropout": KEY}))(X)
    assert len(yax.query("//Dropout", yax.sub("(//Dropout)[1]", yax.skip(), mox))) == 1


def test_a_folded_kernel_is_not_read_in_a_call_without_its_layer():
    class Net(nn.Module):
        def setup(self):
            self.layers = [nn.Dense(4), nn.BatchNorm(True), nn.Dense(4), nn.BatchNorm(True)]

        def __call__(self, x, shortcut=False):
            x = self.layers[1](self.layers[0](x))
            if shortcut:
                return x @ self.variables["params"]["layers_2"]["kernel"]
            return self.layers[3](self.layers[2](x))

    variables = Net().init(KEY, X)
    folded = yax.sub("//BatchNorm", yax.fold_batchnorm(), yax.make_mox(Net().apply)(variables, X))
    with pytest.raises(yax.EditError, match="In this call layers_2/kernel is also used at //dot_general"):
        folded(yax.migrate(folded, variables), X, True)


def test_jaxprs_are_compared_by_the_names_of_their_inputs():
    def wiring(fn, names):
        body = compat.body_of(jax.make_jaxpr(fn)(X, X))
        return Wiring(body, dict(zip(body.jaxpr.invars, names)))

    assert not any(differences(wiring(lambda a, b: a - b, "ab"), wiring(lambda b, a: a - b, "ba")))
    assert any(differences(wiring(lambda a, b: a - b, "ab"), wiring(lambda a, b: a - b, "ba")))


@pytest.mark.parametrize(("query", "recipe"), [("//Masked", yax.skip()), ("//Masked/sin", yax.call(lambda x: x))])
def test_what_setup_computes_may_be_dropped_or_repeated(query, recipe):
    class Masked(nn.Module):
        def setup(self):
            self.ones, self.scale = jnp.ones(4) * 1, self.param("scale", nn.initializers.ones, (4,))

        def __call__(self, x):
            return jnp.sin(x) * self.ones * self.scale

    model, x = nn.Sequential([jnp.cos, Masked(), jnp.exp]), jnp.arange(4.0)
    variables = model.init(jax.random.key(0), x)
    edited = yax.sub(query, recipe, yax.make_mox(model.apply)(variables, x))
    assert_close(edited(yax.migrate(edited, variables), x), jnp.exp(jnp.cos(x)))
