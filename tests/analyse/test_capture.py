"""`capture` and `stats`, against Flax's `capture_intermediates` and `perturb`, and loops written by hand."""

from collections import OrderedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from jax import lax
from support.checks import assert_near, normal
from support.inside_models import MLP, Layer, Stack, weights

import yax_nb as yax

X = normal(2, 3)


def traced(model, x=X):
    variables = weights(model, x)
    return yax.make_mox(model.apply)(variables, x), variables


def only(values):
    (value,) = values.values()
    return value


def square(out):
    return (out**2).sum()


def test_values_equal_capture_intermediates_also_at_another_batch_size():
    mox, variables = traced(MLP())
    run = yax.capture("//Dense | //relu", mox)
    for x in (X, normal(5, 3)):
        expected, state = MLP().apply(variables, x, capture_intermediates=True)
        up, down = (state["intermediates"][name]["__call__"][0] for name in ("up", "down"))
        out, values = run(variables, x)
        assert type(values) is OrderedDict
        assert list(values) == [node.xpath for node in yax.query("//Dense | //relu", mox)]
        assert_near((out, *values.values()), (expected, up, np.maximum(up, 0), down))


def test_gradients_equal_perturb():
    class Perturbed(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = self.perturb("a", nn.Dense(4, name="up")(x))
            x = self.perturb("b", nn.gelu(x))
            return self.perturb("c", nn.Dense(2, name="down")(x))

    mox, variables = traced(MLP(activation=nn.gelu))
    zeros = {"a": jnp.zeros((2, 4)), "b": jnp.zeros((2, 4)), "c": jnp.zeros((2, 2))}
    expected = jax.grad(lambda p: square(Perturbed().apply({**variables, "perturbations": p}, X)))(zeros)
    _, values = yax.capture("/ | //Dense | //gelu", mox, grads=square)(variables, X)
    assert_near(list(values.values()), [expected[name] for name in "cabc"])


def unrolled(variables, x, nudges):
    dense, seen = variables["params"]["layers"]["dense"], []
    for kernel, bias, nudge in zip(dense["kernel"], dense["bias"], nudges):
        seen.append(x @ kernel + bias + nudge)
        x = x + jnp.tanh(seen[-1])
    return square(x), jnp.stack(seen)


@pytest.mark.parametrize("layer", [nn.remat(Layer), nn.jit(Layer)], ids=["remat", "jit"])
def test_scanned_layers_are_stacked(layer):
    mox, variables = traced(Stack(layer))
    gradients, values = jax.grad(unrolled, 2, has_aux=True)(variables, X, jnp.zeros((3, 2, 3)))
    assert_near(only(yax.capture("//Dense", mox)(variables, X)[1]), values)
    assert_near(only(yax.capture("//Dense", mox, grads=square)(variables, X)[1]), gradients)


def test_nested_scans_with_vmap_reverse_and_cond():
    def step(h, t, nudge):
        def taken():
            y = jax.vmap(jnp.sin)(h * t) + nudge
            return h + y, y

        return lax.cond(t > 0, taken, lambda: (h * 0.5, jnp.zeros_like(h)))

    def f(h, ts, nudges):
        def outer(h, row):
            return lax.scan(lambda h, xs: jax.checkpoint(step)(h, *xs), h, row, reverse=True)

        h, seen = lax.scan(outer, h, (ts, nudges))
        return square(h), seen

    args = X, jnp.array([[1.0, -1, 2], [-3, 0.5, 1]]), jnp.zeros((2, 3, 2, 3))
    mox = yax.make_mox(f)(*args)
    gradients, values = jax.grad(f, 2, has_aux=True)(*args)
    assert_near(only(yax.capture("//sin", mox)(*args)[1]), values)
    assert_near(only(yax.capture("//sin", mox, grads=lambda out: out[0])(*args)[1]), gradients)
    table = yax.stats("//sin", mox)(*args)
    assert list(table.iteration) == [0, 2, 4, 5]
    assert_near(table["mean"].to_numpy(), np.asarray(values).reshape(6, -1).mean(1)[[0, 2, 4, 5]])


def test_composes_with_jit_vmap_and_grad():
    mox, variables = traced(MLP())
    up = variables["params"]["up"]
    run = yax.capture("//relu", mox)

    def by_hand(x):
        return nn.relu(x @ up["kernel"] + up["bias"])

    xs = normal(4, 2, 3)
    assert_near(only(jax.jit(jax.vmap(run, (None, 0)))(variables, xs)[1]), by_hand(xs))
    assert_near(jax.grad(lambda x: square(only(run(variables, x)[1])))(X), jax.grad(lambda x: square(by_hand(x)))(X))


def test_reduce_may_give_any_tree_of_any_dtypes_also_for_gradients():
    def reduce(g):
        return {"top": g.argmax(), "big": (g > 0).sum() - 2**30 - 1, "any": (g > 0).any(), "row": g[0]}

    mox, variables = traced(Stack())
    gradients, values = jax.grad(unrolled, 2, has_aux=True)(variables, X, jnp.zeros((3, 2, 3)))
    for grads, whole in ((False, values), (square, gradients)):
        got = only(yax.capture("//Dense", mox, reduce=reduce, grads=grads)(variables, X)[1])
        expected = jax.vmap(reduce)(whole)
        assert_near(got, expected)
        assert got["big"].tolist() == expected["big"].tolist()
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)


def test_an_unused_value_has_a_zero_gradient_that_spreads_no_nan():
    def f(x):
        y = jnp.sin(x)
        jnp.sqrt(y * 0)
        return y.sum()

    table = yax.stats("//sin | //sqrt", yax.make_mox(f)(X), grads=True)(X)
    assert table[["mean", "zeros", "nans"]].values.tolist() == [[1, 0, 0], [0, 6, 0]]


def test_an_identity_module_has_the_gradient_of_its_own_use():
    class Residual(nn.Module):
        @nn.compact
        def __call__(self, x):
            return (5 * x + 2 * nn.Dropout(0.5, deterministic=True)(x)).sum()

    mox = yax.make_mox(Residual().apply)({}, X)
    assert_near(only(yax.capture("//Dropout", mox, grads=True)({}, X)[1]), np.full((2, 3), 2.0))


@struct.dataclass
class State:
    h: jax.Array
    extra: jax.Array


def returning(inner, outer):
    class Inner(nn.Module):
        def __call__(self, x):
            return inner(x)

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return outer(Inner()(x)).sum()

    return yax.make_mox(Outer().apply)({}, X)


def test_results_keep_their_structure_and_gradients_pass_through_a_dataclass():
    mox = returning(
        lambda x: {"state": State(jnp.sin(x), x.argmax()), "note": "text", "y": x * 2},
        lambda out: 3 * out["state"].h + 7 * out["y"],
    )
    expected = {"state": State(jnp.sin(X), X.argmax()), "note": None, "y": X * 2}
    assert_near(only(yax.capture("//Inner", mox)({}, X)[1]), expected)
    _, gradients = yax.capture("//Outer | //Inner | //sin", mox, grads=True)({}, X)
    ones = np.ones((2, 3))
    assert_near(
        list(gradients.values()),
        [1.0, {"state": State(3 * ones, None), "note": None, "y": 7 * ones}, 3 * ones],
    )


def test_an_array_returned_twice_has_its_whole_gradient_in_both_places():
    mox = returning(lambda x: (jnp.sin(x),) * 2, lambda out: 3 * out[0] + 4 * out[1])
    assert_near(only(yax.capture("//Inner", mox, grads=True)({}, X)[1]), (np.full((2, 3), 7.0),) * 2)


def test_gradients_that_cannot_be_told_apart_come_with_a_warning():
    mox = returning(lambda x: State(jnp.sin(x), x), lambda out: out.h + 2 * out.extra)
    with pytest.warns(yax.YaxWarning, match="every later use"):
        assert_near(only(yax.capture("//Inner", mox, grads=True)({}, X)[1]).extra, np.full((2, 3), 2.0))
    mox = returning(lambda x: (jnp.sin(x), np.ones(3, np.float32)), lambda out: out[0] * (out[1] + 1))
    with pytest.warns(yax.YaxWarning, match="is a constant"):
        assert_near(only(yax.capture("//Inner", mox, grads=True)({}, X)[1]), (np.full((2, 3), 2.0), None))


def test_a_custom_derivative_stays_in_force():
    @jax.custom_vjp
    def clipped(x):
        return jnp.tanh(x)

    clipped.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (g * 9,))
    mox = yax.make_mox(lambda x: clipped(jnp.sin(x)).sum())(X)
    assert_near(only(yax.capture("//sin", mox, grads=True)(X)[1]), np.full((2, 3), 9.0))
    assert_near(jax.grad(lambda x: yax.capture("//tanh", mox)(x)[0])(X), 9 * jnp.cos(X))
    assert_near(
        jax.grad(lambda x: only(yax.capture("//tanh", mox)(x)[1]).sum())(X),
        jax.grad(lambda x: jnp.tanh(jnp.sin(x)).sum())(X),
    )
    with pytest.raises(yax.YaxError, match="Select `//clipped` itself"):
        yax.capture("//tanh", mox, grads=True)(X)


def test_a_traced_gradient_has_values_in_both_phases():
    variables = weights(Stack(), X)
    step = jax.grad(lambda v, x: square(Stack().apply(v, x)))
    mox = yax.make_mox(step)(variables, X)
    out, values = yax.capture('//Dense[@phase="forward"]', mox)(variables, X)
    assert_near((out, only(values)), (step(variables, X), unrolled(variables, X, [0] * 3)[1]))
    assert list(yax.stats("//Dense", mox)(variables, X).phase) == ["forward"] * 3 + ["backward"] * 3


def test_a_node_is_found_again_when_the_call_adds_others_before_it():
    def f(x, extra):
        if extra:
            x = jnp.sin(x)
        return jnp.sin(x + 1)

    assert_near(only(yax.capture("//sin", yax.make_mox(f)(X, False))(X, True)[1]), f(X, True))
    with pytest.raises(yax.YaxError, match="runs other code"):
        yax.capture("//sin", yax.make_mox(f)(X, True))(X, False)


def test_mistakes_are_refused_with_the_fix():
    mox, variables = traced(MLP())
    looped = yax.make_mox(lambda x: lax.while_loop(lambda y: y.sum() < 9, jnp.exp, x))(X)
    huge = yax.make_mox(lambda x: jnp.sin(jnp.broadcast_to(x, (2**20, 2**20, 2, 3))).sum())(X)
    for message, mistake in {
        "matches nothing.*Dense": lambda: yax.capture("//dense", mox),
        "function of one array": lambda: yax.capture("//Dense", mox, reduce="mean"),
        "`grads` is False, True": lambda: yax.stats("//Dense", mox, grads="yes"),
        r"returns float32\[2,2\]": lambda: yax.capture("//Dense", mox, grads=True)(variables, X),
        "must return one real scalar": lambda: yax.stats("//Dense", mox, grads=abs)(variables, X),
        "inside a `while` loop": lambda: yax.capture("//exp", looped, grads=jnp.sum)(X),
        "24,576.0 GiB.*`reduce`": lambda: yax.capture("//sin", huge)(X),
        "needs real arrays": lambda: yax.stats("//Dense", mox)(jax.eval_shape(lambda: variables), X),
    }.items():
        with pytest.raises(yax.YaxError, match=message):
            mistake()


def described(x):
    x = np.asarray(x, np.float64)
    with np.errstate(all="ignore"):
        moments = [x.mean(), x.std(), x.min(), x.max()]
    return [*moments, (x == 0).sum(), np.isnan(x).sum(), np.isinf(x).sum(), x.size]


COLUMNS = ["mean", "std", "min", "max", "zeros", "nans", "infs", "size"]


@pytest.mark.parametrize(
    "x",
    [
        np.maximum(normal(300, 700), 0),
        normal(300, 700) + 1000,
        normal(300, 700) * 3e37,
        normal(300, 700) * 1e-30,
        np.float32([0, 1, np.nan, -np.inf]),
        np.float32([0, 1, np.inf, 2]),
        np.full(5000, 6e4, np.float16),
        np.int32([[0, 3], [-7, 0]]),
        np.float32(2),
        normal(70_000) + 5,
    ],
    ids=["relu", "offset", "huge", "tiny", "nan", "inf", "half", "int", "scalar", "long"],
)
def test_stats_equal_numpy(x):
    table = yax.stats("//neg", yax.make_mox(jnp.negative)(x))(x)
    np.testing.assert_allclose(table[COLUMNS].to_numpy(float)[0], described(-x), rtol=1e-4)


def test_stats_have_a_row_for_each_iteration_and_select_their_nodes():
    mox, variables = traced(Stack())
    gradients, values = jax.grad(unrolled, 2, has_aux=True)(variables, X, jnp.zeros((3, 2, 3)))
    for grads, whole in ((False, values), (square, gradients)):
        table = yax.stats("//Dense", mox, grads=grads)(variables, X)
        assert list(table.iteration) == [0, 1, 2]
        assert_near(table[COLUMNS].to_numpy(float), np.array(list(map(described, whole))))
    assert list(yax.table(table, mox).path) == ["layers/dense"]


def test_stats_pool_the_float_arrays_of_a_node():
    mox = returning(lambda x: (x * 2, x[0] + 5, x.argmax()), lambda out: out[0])
    table = yax.stats("//Inner", mox)({}, X)
    assert table.iteration.isna().all()
    assert_near(table[COLUMNS].to_numpy(float)[0], np.array(described(np.append(X * 2, X[0] + 5))))


@pytest.mark.parametrize("lift", ["plain", "jit", "scan"])
def test_a_function_in_a_traced_gradient_gives_its_value_and_no_residual(lift):
    names = ["gelu", "silu", "log_softmax", "softmax", "softplus", "standardize", "mish", "elu", "glu"]

    def body(x, _=None):
        return x + sum(jnp.sin(getattr(jax.nn, name)(x)).sum() for name in names), None

    run = {"plain": body, "jit": jax.jit(body), "scan": lambda x: lax.scan(body, x, length=1)}[lift]
    mox = yax.make_mox(jax.grad(lambda x: run(x)[0].sum()))(x := normal(2, 4))
    nodes = [
        yax.query(f'//{name}[@phase="forward"][not(ancestor::mish | ancestor::log_softmax)]', mox) for name in names
    ]
    _, values = yax.capture(nodes, mox)(x)
    for name, (node,) in zip(names, nodes):
        expected = getattr(jax.nn, name)(x)
        assert_near(values[node.xpath], expected[None] if lift == "scan" else expected)


@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_stats_of_extreme_doubles(size):
    with jax.enable_x64(True):
        x = jnp.array([size, 3 * size])
        row = yax.stats("/", yax.make_mox(jnp.positive)(x))(x).iloc[0]
    np.testing.assert_allclose([row["mean"], row["std"]], [2 * size, size], rtol=1e-12)


@pytest.mark.parametrize("grads", [False, True])
def test_stats_of_hundreds_of_nodes(grads):
    sine = jax.jit(jax.checkpoint(lambda x: jax.lax.sin(x)))

    def chain(x, nudges):
        outputs = []
        for nudge in nudges:
            outputs.append(x := sine(x) + nudge)
        return jax.lax.scan(lambda x, _: (jnp.cos(x), None), x, length=2)[0].sum(), outputs

    nudges = [jnp.zeros_like(X)] * 210
    table = yax.stats("//sin | //cos", yax.make_mox(lambda x: chain(x, nudges)[0])(X), grads=grads)(X)
    gradients, outputs = jax.grad(chain, 1, has_aux=True)(X, nudges)
    expected = np.array(gradients if grads else outputs).reshape(210, -1)
    assert table.iteration.tolist()[210:] == [0, 1]
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(table[name][:210], getattr(expected, name)(1), rtol=1e-4, atol=1e-7)
