"""A replacement of a named function gets the call that the user wrote."""

import cProfile
import inspect
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checks import assert_close, normal

import yax_nb as yax

X = normal(3, 4)
MASK = X > -1
Q, K, V, BIAS = normal(1, 4, 2, 4), normal(1, 4, 2, 4, seed=2), normal(1, 4, 2, 4, seed=3), normal(1, 2, 4, 4)

# For each parameter of a `jax.nn` function, a value that is not its default.
UNUSUAL = {
    **{"alpha": 0.4, "approximate": False, "negative_slope": 0.3, "b": 2.5, "epsilon": 0.1, "algorithm": "stable"},
    **{"axis": 0, "where": MASK, "keepdims": True, "return_sign": True, "mean": X / 2, "variance": X**2 + 1},
    **{"num_classes": 5, "dtype": jnp.float16, "bias": BIAS, "mask": BIAS > -1, "scale": 0.7, "is_causal": True},
    **{"query_seq_lengths": jnp.array([3]), "key_value_seq_lengths": jnp.array([3]), "local_window_size": (2, 1)},
    **{"implementation": "xla", "return_residual": True, "preferred_element_type": jnp.float16},
    "dimension_numbers": (((1,), (1,)), ((), ())),
}
LEADING = {
    "dot_product_attention": (Q, K, V),
    "glu": (normal(4, 3),),
    "log1mexp": (X**2 + 0.1,),
    "one_hot": (jnp.arange(3),),
    "scaled_dot_general": (X, X + 1),
}
NOT_ON_A_CPU = ("get_scaled_dot_general_config", "scaled_matmul")  # no computation; a kernel for GPUs
FUNCTIONS = [name for name in dir(jax.nn) if name[0] != "_" and callable(getattr(jax.nn, name))]


def assert_same(edited, by_hand, *args):
    def results(fn):
        def loss(floats):
            out = fn(*(floats.get(index, arg) for index, arg in enumerate(args)))
            return sum(jnp.sin(leaf.astype(float)).sum() for leaf in jax.tree.leaves(out)), out

        return jax.jit(jax.grad(loss, has_aux=True))({i: a for i, a in enumerate(args) if a.dtype == jnp.float32})

    assert_close(results(edited), results(by_hand))


def edit(query, repl, fn, *args, **options):
    return yax.sub(query, repl, yax.make_mox(fn)(*args), **options)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in NOT_ON_A_CPU])
def test_each_function_replaced_by_itself_changes_nothing(name):
    function, leading = getattr(jax.nn, name), LEADING.get(name, (X,))
    parameters = [key for key in inspect.signature(function).parameters if key not in ("out_sharding", "configs")]
    settings = {key: UNUSUAL[key] for key in parameters[len(leading) :]}
    if name == "scaled_dot_general":
        del settings["implementation"]
    arrays = {key: value for key, value in settings.items() if isinstance(value, jax.Array)}

    def model(*args):
        return function(*args[: len(leading)], **settings | dict(zip(arrays, args[len(leading) :])))

    args = (*leading, *arrays.values())
    mox = yax.make_mox(model)(*args)
    for repl in yax.call(function), yax.wrap(lambda f, *args, **kwargs: f(*args, **kwargs)):
        edited = yax.sub(f"/*/{name}", repl, mox)
        assert yax.query("/*/*[@added]", edited)
        assert_same(edited, model, *args)


@pytest.mark.parametrize(
    ("model", "repl", "by_hand"),
    [
        (partial(jax.nn.softmax, axis=0), jax.nn.log_softmax, partial(jax.nn.log_softmax, axis=0)),
        (partial(jax.nn.softmax, axis=0), partial(jax.nn.log_softmax, axis=1), jax.nn.log_softmax),
        (partial(jax.nn.softmax, axis=0), lambda x, **_: 2 * x, lambda x: 2 * x),
        (partial(jax.nn.softmax, axis=1), jnp.sin, jnp.sin),
        (jax.nn.softmax, lambda x, axis: x - x.mean(axis, keepdims=True), lambda x: x - x.mean(1, keepdims=True)),
        (jax.nn.softmax, jnp.cumsum, partial(jnp.cumsum, axis=-1)),
        (lambda x: jax.nn.softmax(x, where=x > 0), lambda x, keep: x * keep, jax.nn.relu),
        (partial(jax.nn.softmax, where=np.asarray(MASK)), lambda x, where: x * where, lambda x: x * MASK),
        (lambda x: jax.nn.leaky_relu(x, 0.5), jax.nn.gelu, jax.nn.gelu),
        (lambda x: jax.nn.leaky_relu(x, x.mean()), jax.nn.gelu, jax.nn.gelu),
        (lambda x: jax.nn.leaky_relu(x, 0.5), lambda x, slope: x * slope, lambda x: x * 0.5),
        (lambda x: jax.nn.leaky_relu(x, 0.5), lambda *a: jax.nn.elu(*a), partial(jax.nn.elu, alpha=0.5)),
        (jax.nn.elu, lambda x, alpha=2.0: x * alpha, lambda x: 2 * x),
    ],
)
def test_what_another_function_is_handed(model, repl, by_hand):
    assert_same(edit("/*/function_call", yax.call(repl), model, X), by_hand, X)


@pytest.mark.parametrize(
    ("model", "message"),
    [(partial(jax.nn.softmax, axis=0), "axis=0"), (lambda x: jax.nn.log_softmax(x, where=x > 0), r"where=bool\[3,4\]")],
)
def test_what_changes_the_meaning_is_not_dropped(model, message):
    with pytest.raises(yax.EditError, match=f"{message}.*would not be told"):
        edit("/*/function_call", yax.call(jnp.sin), model, X)


def test_the_original_takes_other_arguments():
    def attend(x, k=None, **settings):
        return jax.nn.dot_product_attention(x, x if k is None else k, x, **{"is_causal": True, **settings})

    for repl, by_hand in [
        (lambda f, q, k, v: f(q, 2 * k, v), lambda x: attend(x, 2 * x)),
        (lambda f, *a: f(*a, is_causal=False, scale=2.0), partial(attend, is_causal=False, scale=2.0)),
        (lambda f, *a, is_causal: f(*(x[:, :2] for x in a)).repeat(2, 1), lambda x: attend(x[:, :2]).repeat(2, 1)),
    ]:
        assert_same(edit("//dot_product_attention", yax.wrap(repl), attend, Q), by_hand, Q)


def test_a_later_edit_gets_the_call_that_an_earlier_one_left():
    edited = edit("//leaky_relu", yax.call(partial(jax.nn.softmax, axis=0)), lambda x: jax.nn.leaky_relu(x, 0.5), X)
    assert_same(yax.sub("//softmax", yax.call(jax.nn.log_softmax), edited), partial(jax.nn.log_softmax, axis=0), X)
    edited = edit("//softmax", yax.wrap(lambda f, x: f(x) + 1), partial(jax.nn.softmax, axis=0), X)
    assert_same(yax.sub("//softmax", yax.call(jax.nn.log_softmax), edited), lambda x: jax.nn.log_softmax(x, 0) + 1, X)


def test_each_call_has_its_own_arguments_in_loops_and_other_traces():
    def model(act, x):
        x = act(act(x, 0), 1)
        return jax.lax.scan(lambda c, _: (act(c, axis=0), None), x, length=2)[0]

    mox = yax.make_mox(partial(model, jax.nn.softmax))(X)
    assert_same(yax.sub("//softmax", yax.call(jax.nn.log_softmax), mox), partial(model, jax.nn.log_softmax), X.T)
    last = yax.sub("//scan/softmax", yax.call(jax.nn.log_softmax), mox, iterations=1)
    assert_same(last, lambda x: jnp.log(mox(x)), X)


def test_a_jitted_function_of_the_users():
    @partial(jax.jit, static_argnames="axis")
    def norm(x, axis=-1, *, gains):
        return {"y": x / jnp.linalg.norm(x, axis=axis, keepdims=True) * gains["a"] + gains["b"]}

    def model(x):
        return norm(x, 0, gains={"a": x[0], "b": x[1]})

    for repl in yax.call(norm), yax.wrap(lambda f, *args, **kwargs: f(*args, **kwargs)), yax.wrap(lambda f, x: f(x)):
        assert_same(edit("/*/norm", repl, model, X), model, X)
    by_operands = edit("/*/norm", yax.call(lambda x, a, b: x * a - b), model, X)
    assert_same(by_operands, lambda x: {"y": x * x[0] - x[1]}, X)


def test_a_profiler_goes_on():
    def after_the_edit():
        pass

    with cProfile.Profile() as profiler:
        edit("//softmax", yax.call(jax.nn.log_softmax), partial(jax.nn.softmax, axis=0), X)
        after_the_edit()
    assert after_the_edit.__code__ in [entry.code for entry in profiler.getstats()]
    assert sys.getprofile() is None
    assert not hasattr(sys, "monitoring") or "yax_nb" not in map(sys.monitoring.get_tool, range(6))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axes", [(0,), (2,), (1, 1), (2, 0)])
def test_under_a_bare_vmap_the_replacement_sees_one_example(name, axes):
    def model(act, x):
        fn = lambda x: act(x, axis=0)  # noqa: E731
        for axis in reversed(axes):
            fn = jax.vmap(fn, axis)
        return fn(x)

    def centred(x, axis):
        return x - x.max(axis) + x.mean()

    x, function = normal(3, 3, 3), getattr(jax.nn, name)
    mox = yax.make_mox(partial(model, function))(x)
    edited = yax.sub(f"//{name}", yax.call(centred), mox)
    assert_same(edited, partial(model, centred), x)
    assert yax.query("//centred/@transforms", edited) == yax.query(f"//{name}/@transforms", mox)
    wrapped = yax.sub(f"//{name}", yax.wrap(lambda f, x: f(x) * x.sum()), mox)
    assert_same(wrapped, partial(model, lambda x, axis: function(x, axis) * x.sum()), x)


SIZED = {
    "fill": lambda x: jnp.full_like(x, 1 / x.size),
    "clip": lambda x: jnp.clip(x, 1 / x.size),
    "where": lambda x: jnp.where(x > 0, x, 1 / x.size),
    "power": lambda x: x ** (x.ndim + 1),
}


@pytest.mark.parametrize("fn", SIZED.values(), ids=SIZED)
def test_a_function_of_the_size_sees_one_example_under_vmap(fn):
    x = jax.random.normal(jax.random.key(0), (3, 4))
    mox = yax.make_mox(jax.vmap(lambda row: jax.nn.softmax(row)))(x)
    assert_close(yax.sub("//softmax", yax.call(fn), mox)(x), jax.vmap(fn)(x))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_the_axis_goes_to_any_keywords(axis):
    def normalise(x, **options):
        return x / jnp.abs(x).sum(keepdims=True, **options)

    x = jax.random.normal(jax.random.key(0), (3, 4))
    mox = yax.make_mox(lambda x: jax.nn.softmax(x, axis=axis))(x)
    assert_close(yax.sub("//softmax", yax.call(normalise), mox)(x), normalise(x, axis=axis))
