"""The tree, and calling it."""

import collections
import dataclasses
import functools
import gc
import json
import weakref

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checks import assert_tight, numpy_normal
from support.tracing_checks import assert_same_program, modules, nodes, of_type, paths, run, tagged, traced
from support.zoo import MLP, random_variables

import yax_nb as yax

X = numpy_normal(2, 4)
KEY = jax.random.key(3)


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + nn.relu(nn.Dense(4, use_bias=True)(x)) * 2


VARIABLES = random_variables(Residual(), X)


@pytest.fixture(scope="module")
def mox():
    return yax.make_mox(Residual().apply)(VARIABLES, X)


class Lambda(nn.Module):
    """Runs `body(self, ...)` as its compact method."""

    body: object

    @nn.compact
    def __call__(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


# The nodes


def test_node_classes(mox):
    (top,) = mox.children
    dense, relu, mul, add = top.children
    assert [type(node) for node in (mox, top, dense)] == [yax.Mox] * 3
    assert [type(node) for node in (relu, mul, add)] == [yax.Equation] * 3
    assert all(isinstance(node, yax.Expr) for node in nodes(mox))
    assert [node.is_ephemeral for node in (mox, top)] == [True, False]
    assert (dense.module_ty, dense.entrypoint, dense.params["features"]) == (nn.Dense, "__call__", 4)
    assert (mul.prim, mul.children, relu.tag) == (jax.lax.mul_p, (), "function_call")
    assert dense.in_tree == jax.tree.structure(((0,), {})) and dense.out_tree == jax.tree.structure(0)


def test_symbols_join_the_nodes(mox):
    dense, relu, mul, add = mox.children[0].children
    bias, kernel, x = mox.inputs
    assert dense.inputs == (bias, kernel, x)
    assert jax.tree.unflatten(dense.var_tree, "bk") == {"params": {"bias": "b", "kernel": "k"}}
    assert relu.inputs == dense.outputs and add.inputs == (x, *mul.outputs) and mox.outputs == add.outputs
    assert isinstance(kernel, yax.Var) and (kernel.value.shape, kernel.value.dtype) == ((4, 4), jnp.float32)
    assert isinstance(mul.inputs[1], yax.Literal) and mul.inputs[1].const == 2


def test_nodes_are_immutable_and_hash_by_identity(mox):
    with pytest.raises(AttributeError, match="immutable"):
        mox.children = ()
    for mapping in (mox.attrs, mox.children[0].params):
        with pytest.raises(TypeError):
            mapping["name"] = "other"
    again = yax.make_mox(Residual().apply)(VARIABLES, X)
    assert len({mox, again, mox}) == 2
    assert [node.xpath for node in nodes(again)] == [node.xpath for node in nodes(mox)]
    assert again.children[0].children[0].to_dict() == mox.children[0].children[0].to_dict()


def test_attributes(mox):
    dense, relu, mul, _ = mox.children[0].children
    line = f"{__file__}:{Residual.__call__.__wrapped__.__code__.co_firstlineno + 2}"
    shared = {"in_shape": (2, 4), "in_dtype": "float32", "out_shape": (2, 4), "out_dtype": "float32"}
    shared |= {"level": 2, "repeat": 1, "phase": "forward", "source": line}
    assert dense.attrs.items() >= (shared | {"primitive": "module_call", "type": "Dense"}).items()
    assert dense.attrs.items() >= {"name": "Dense_0", "path": "Dense_0", "entrypoint": "__call__"}.items()
    assert dense.attrs.items() >= {"features": 4, "use_bias": True, "param_dtype": "float32"}.items()
    assert dense.attrs.keys().isdisjoint({"helper", "added", "transforms", "parent"})
    shared |= {"path": "", "num_params": 0, "param_bytes": 0, "flops": 8}
    assert relu.attrs == shared | {"primitive": "function_call", "name": "relu"}
    assert mul.attrs.items() >= (shared | {"primitive": "mul"}).items()
    assert (mox.attrs["ephemeral"], dense.attrs["ephemeral"], mox.attrs["level"]) == (True, False, 0)


def test_fields_become_plain_values():
    class Odd(nn.Module):
        level: int = 7
        sizes: object = (1, [2, 3])
        act: object = nn.gelu
        bound: object = functools.partial(nn.gelu, approximate=False)
        exact: object = jax.lax.Precision.HIGHEST
        inner: object = nn.Dense(3)
        scalar: object = np.float32(0.5)

        def __call__(self, x):
            return x

    attrs = yax.make_mox(Odd())(X).children[0].attrs
    assert (attrs["level"], attrs["field_level"]) == (1, 7)
    shown = [attrs[name] for name in ("sizes", "act", "bound", "exact", "inner", "scalar")]
    assert shown == [(1, (2, 3)), "gelu", "partial(gelu, approximate=False)", "HIGHEST", "Dense", 0.5]


def test_fields_that_resist_being_shown():
    class Broken:
        def __repr__(self):
            raise RuntimeError

    class Holder(nn.Module):
        value: object

        def __call__(self, x):
            return x

    for value, shown in [
        (Broken(), "<Broken instance>"),
        (np.floating, "floating"),
        (jnp.bfloat16, "bfloat16"),
    ]:
        (node,) = modules(yax.make_mox(Holder(value).apply)({}, X))
        assert node.attrs["value"] == shown


def test_repr(mox):
    assert repr(mox).splitlines() == [
        "Mox apply  float32[2,4] -> float32[2,4]  20 params",
        "  Residual  float32[2,4] -> float32[2,4]  20 params",
        "    Dense_0: Dense  float32[2,4] -> float32[2,4]  20 params",
        "      dot_general  float32[2,4], float32[4,4] -> float32[2,4]",
        "      reshape  float32[4] -> float32[1,4]",
        "      add  float32[2,4], float32[1,4] -> float32[2,4]",
        "    relu  float32[2,4] -> float32[2,4]",
        "    mul  float32[2,4], float32[] -> float32[2,4]",
        "    add  float32[2,4], float32[2,4] -> float32[2,4]",
    ]


def test_repr_of_a_big_tree_is_cut_short():
    lines = repr(yax.make_mox(lambda x: [jnp.sin(x) for _ in range(100)])(X)).splitlines()
    assert (len(lines), lines[-1]) == (61, "… and 41 more")


def test_to_dict_and_to_json(mox):
    record = mox.to_dict()
    assert json.loads(mox.to_json()) == json.loads(mox.to_json(indent=2)) == record
    assert record["format_version"] == 1 and "children" not in mox.to_dict(recursively=False)
    dense = record["children"][0]["children"][0]
    assert (dense["attrs"]["features"], dense["attrs"]["out_shape"]) == (4, [2, 4])
    assert dense["inputs"][1] == {"shape": [4, 4], "dtype": "float32"}


def test_map_mox(mox):
    dense, relu, *_ = mox.children[0].children
    seen = []

    def visit(node):
        seen.append(node.name or node.tag)
        return {dense: None, relu: dense}.get(node, node)

    yax.map_mox(visit, mox.children[0])
    assert seen == ["module_call", "Dense_0", "relu", "dot_general", "reshape", "add", "mul", "add"]


def test_only_the_root_can_be_called(mox):
    with pytest.raises(yax.YaxError, match="inside a trace"):
        mox.children[0](X)


# Named functions

_HEADS = X.reshape(1, 2, 1, 4)
CALLS = {
    "one_hot": lambda fn, x: fn(x, 3),
    "dot_product_attention": lambda fn, x: fn(x, x, x, is_causal=True),
    "scaled_matmul": lambda fn, x: fn(x, x, x, x),
    "scaled_dot_general": lambda fn, x: fn(x, x, (((2,), (2,)), ((0,), (0,)))),
}
INPUTS = {
    "one_hot": np.arange(3),
    "dot_product_attention": _HEADS,
    "scaled_matmul": np.ones((1, 32, 32), np.float32),
    "scaled_dot_general": np.ones((1, 32, 32), np.float32),
}
NOT_ON_ARRAYS = ("initializers", "get_scaled_dot_general_config")


@pytest.mark.filterwarnings("ignore:.*scaled_.*:DeprecationWarning")
@pytest.mark.parametrize("name", [n for n in dir(jax.nn) if n[0] != "_" and n not in NOT_ON_ARRAYS])
def test_each_jax_nn_function_is_one_node(name):
    fn, call = getattr(jax.nn, name), CALLS.get(name, lambda fn, x: fn(x))
    mox = yax.make_mox(lambda x: [call(fn, x) for _ in range(2)])(INPUTS.get(name, X))
    if name == "tanh":  # the same object as jnp.tanh, and a single primitive
        assert [node.tag for node in mox.children] == ["tanh"] * 2
        return
    assert [(node.tag, node.name) for node in mox.children] == [("function_call", fn.__name__)] * 2
    for node, output in zip(mox.children, mox.outputs):
        assert set(node.inputs) == set(mox.inputs) and node.outputs == (output,)
        assert fn.__name__ not in [(inner.name or "").lstrip("_") for inner in nodes(node)[1:]]


@pytest.mark.parametrize(
    "fn", [nn.gelu, functools.partial(nn.gelu, approximate=False), nn.softmax, nn.relu, jax.nn.logsumexp]
)
def test_calls_in_a_row_stay_apart(fn):
    def chain(x):
        x = fn(fn(x[None]) + x)[None] if fn is jax.nn.logsumexp else fn(fn(x))
        for _ in range(2):
            x = fn(x) if x.ndim else fn(x[None])
        return x

    assert [node.tag for node in traced(chain, X).children].count("function_call") == 4


def test_a_users_functions_keep_their_names():
    @jax.jit
    def gelu(x):
        return nn.gelu(x) + 1

    (outer,) = traced(gelu, X).children
    assert [node.name for node in (outer, *outer.children)] == ["gelu", "gelu", None]


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


@jax.custom_vjp
def reverse_gradient(x):
    return x


reverse_gradient.defvjp(lambda x: (x, None), lambda _, g: (-3 * g,))


@pytest.mark.parametrize(("fn", "slope"), [(nn.relu, 0), (straight_through, 1), (reverse_gradient, -3)])
def test_custom_derivatives_are_kept(fn, slope):
    zero = np.float32(0)
    mox = yax.make_mox(Lambda(lambda _, x: fn(x)).apply)({}, zero)
    assert [node.name for node in mox.children[0].children] == [fn.__name__]
    assert run(jax.grad(mox, 1), {}, zero) == slope


# Modules


class Ordered(nn.Module):
    def setup(self):
        self.b = nn.Dense(4)
        self.a = nn.Dense(4)

    def encode(self, x):
        return self.a(x)

    def __call__(self, x):
        return self.b(self.encode(x))


def test_children_are_in_execution_order_and_setup_is_no_call():
    mox = traced(Ordered().apply, random_variables(Ordered(), X), X)
    calls = [(node.attrs["path"], node.entrypoint, "helper" in node.attrs) for node in modules(mox)]
    assert calls == [
        ("", "__call__", False),
        ("", "encode", True),
        ("a", "__call__", False),
        ("b", "__call__", False),
    ]


def test_a_module_or_its_method_in_place_of_a_function():
    variables = random_variables(Ordered(), X)
    mox = yax.make_mox(Ordered())(jax.ShapeDtypeStruct((2, 4), jnp.float32))
    assert_same_program(mox, Ordered().apply, variables, X)
    encoder = yax.make_mox(Ordered().encode)(X)
    assert paths(encoder) == ["", "a"] and encoder.children[0].entrypoint == "encode"
    assert_tight(encoder(variables, X), Ordered().apply(variables, X, method="encode"))


def test_a_subclass_that_calls_super_is_one_call():
    class Doubled(nn.Dense):
        @nn.compact
        def __call__(self, x):
            return 2 * super().__call__(x)

    (node,) = modules(yax.make_mox(Doubled(3))(X))
    assert (node.attrs["type"], node.attrs["num_params"], node.children[-1].tag) == ("Doubled", 15, "mul")


def test_a_method_that_is_a_lambda():
    class Negate(nn.Module):
        __call__ = lambda self, x: -x  # noqa: E731

    (node,) = modules(traced(Negate().apply, {}, X))
    assert (node.attrs["type"], node.entrypoint, node.children[0].tag) == ("Negate", "__call__", "neg")


def test_modules_with_no_input_no_output_or_no_work():
    def body(_, x):
        table = Lambda(lambda self: self.param("table", nn.initializers.ones, (4,)), name="source")()
        Lambda(lambda self, x: None, name="sink")(x)
        return nn.Dropout(0.5, deterministic=True, name="idle")(x) + table

    model = Lambda(body)
    _, source, sink, idle = modules(traced(model.apply, random_variables(model, X), X))
    assert "in_shape" not in source.attrs and source.attrs["out_shape"] == (4,)
    assert source.attrs["num_params"] == 4
    assert sink.attrs["in_shape"] == (2, 4) and sink.outputs == ()
    assert idle.children == () and idle.outputs != idle.inputs and idle.attrs["flops"] == 0


@pytest.mark.parametrize(
    "value", [None, {}, "text", (2, 3), True, 0.5, jnp.sin], ids=lambda value: type(value).__name__
)
def test_static_arguments_reach_the_module_unchanged(value):
    seen = []
    inner = Lambda(lambda _, x, option: seen.append(option) or x)
    yax.make_mox(Lambda(lambda _, x, option: inner.copy()(x, option=option)).apply)({}, X, value)
    assert seen == [value] and type(seen[0]) is type(value)
    assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(seen))


def test_arguments_keep_their_identity():
    def body(_, x):
        notes = []
        Lambda(lambda _, q, kv, notes: notes.append(q is kv))(x, x, notes)
        return notes

    assert yax.make_mox(Lambda(body).apply)({}, X)({}, X) == [True]


@flax.struct.dataclass
class Output:
    logits: jax.Array
    label: str = flax.struct.field(pytree_node=False)


Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    "pack",
    [
        lambda x: {"z": x, "a": {"y": None, "b": [x, -x]}},
        lambda x: Output(-x, "text"),
        lambda x: Pair(x, ("static", 3)),
        lambda x: collections.OrderedDict(z=x, a=-x),
        lambda x: None,
    ],
)
def test_results_keep_their_structure(pack):
    model = Lambda(lambda _, x: Lambda(lambda _, x: pack(x))(x))
    x = jnp.asarray(X)
    assert repr(yax.eval_mox(yax.make_mox(model.apply)({}, x), {}, x)) == repr(pack(x))


def test_a_dataclass_that_is_no_pytree_passes_between_modules():
    @dataclasses.dataclass
    class Box:
        value: object

    model = Lambda(lambda _, x: Lambda(lambda _, x: Box(-x), name="inner")(x).value)
    assert paths(traced(model.apply, {}, X)) == ["", "inner"]


def test_the_order_of_a_dicts_keys_reaches_the_function():
    def fn(parts):
        return jnp.concatenate(list(parts.values()))

    a, b = np.zeros(1, np.float32), np.ones(1, np.float32)
    mox = yax.make_mox(fn)({"b": b, "a": a})
    assert mox({"b": b, "a": a}).tolist() == [1, 0]
    assert mox({"a": a, "b": b}).tolist() == [0, 1]


# Randomness and state


def noisy(_, x, train):
    dropout = nn.Dropout(0.5, deterministic=not train)
    return dropout(x), dropout(x)


def test_traced_for_inference_and_called_for_training():
    model, x = Lambda(noisy), np.ones(64, np.float32)
    mox = yax.make_mox(model.apply)({}, x, train=False)
    first, second = masks = run(lambda key: mox({}, x, train=True, rngs={"dropout": key}), KEY)
    assert_tight(masks, run(lambda key: model.apply({}, x, train=True, rngs={"dropout": key}), KEY))
    assert (first != second).any()
    assert yax.make_mox(model.apply)({}, x, train=True, rngs={"dropout": KEY}).rngs == ("dropout",)


@pytest.mark.parametrize("options", [{"mutable": ["batch_stats"]}, {"mutable": True, "capture_intermediates": True}])
def test_updated_collections(options):
    def body(self, x):
        self.sow("intermediates", "input", x)
        return nn.BatchNorm(use_running_average=False)(x)

    model = Lambda(body)
    variables = random_variables(model, X)
    mox = yax.make_mox(model.apply)(variables, X, **options)
    assert_same_program(functools.partial(mox, **options), functools.partial(model.apply, **options), variables, X)


def test_a_padding_mask_is_computed_from_the_ids():
    model = Lambda(lambda _, ids: Lambda(lambda _, mask: mask)(ids == 0))
    mox = yax.make_mox(model.apply)({}, np.array([1, 1, 1]))
    assert mox({}, np.array([5, 0, 2])).tolist() == [False, True, False]


# What is traced


def test_a_jit_that_has_already_run_shows_its_modules():
    apply = jax.jit(Residual().apply)
    expected = apply(VARIABLES, X)
    for _ in range(2):
        mox = yax.make_mox(apply)(VARIABLES, X)
        assert paths(mox) == ["", "Dense_0"]
    assert_tight(mox(VARIABLES, X), expected)


def test_init():
    mox = traced(MLP().init, KEY, X)
    assert paths(mox) == ["", "Dense_0", "Dense_1"]
    assert [node.attrs["num_params"] for node in (mox, *modules(mox))] == [67, 67, 40, 27]


def test_weights_that_the_function_closes_over_are_counted():
    mox = traced(lambda x: Residual().apply(VARIABLES, x), X)
    assert mox.attrs["num_params"] == of_type(mox, "Dense")[0].attrs["num_params"] == 20


def test_a_mox_inside_a_traced_function_shows_its_modules(mox):
    outer = traced(lambda variables, x: mox(variables, mox(variables, x)), VARIABLES, X)
    assert paths(outer) == ["", "Dense_0"] * 2 and outer.attrs["num_params"] == 20


def test_an_unknown_axis_is_named():
    with pytest.raises(NameError, match="unbound axis name: i"):
        yax.make_mox(lambda x: jax.lax.psum(x, "i"))(X)


def test_what_cannot_be_called_is_refused():
    with pytest.raises(yax.TraceError, match="takes a function or a module, not dict"):
        yax.make_mox(VARIABLES)


def test_nothing_is_computed():
    calls = []
    huge = jax.ShapeDtypeStruct((2**20, 2**20), jnp.float32)
    mox = yax.make_mox(lambda x: jax.debug.callback(calls.append, 1) or x @ x)(huge)
    assert calls == [] and tagged(mox, "dot_general")[0].attrs["flops"] == 2**61
    with pytest.raises(yax.YaxError, match="needs real arrays"):
        mox(huge)


@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_no_argument_is_kept_alive(convert):
    arguments = jax.tree.map(convert, (VARIABLES, X))
    mox = yax.make_mox(Residual().apply)(*arguments)
    mox.to_dict()
    mox(*arguments).block_until_ready()
    references = jax.tree.map(weakref.ref, arguments)
    del arguments
    gc.collect()
    assert [reference() for reference in jax.tree.leaves(references)] == [None] * 3


# Calling


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        lambda f: jax.vmap(f, (None, 0)),
        lambda f: jax.grad(lambda *args: f(*args).sum()),
        lambda f: jax.hessian(lambda *args: f(*args).sum() ** 2, 1),
    ],
    ids=["jit", "vmap", "grad", "hessian"],
)
def test_a_mox_composes_with_transforms(mox, transform):
    assert_same_program(transform(mox), transform(Residual().apply), VARIABLES, X, verbatim=False)


def counting(fn):
    def counted(*args, **kwargs):
        counted.traces += 1
        return fn(*args, **kwargs)

    counted.traces = 0
    return counted


def test_another_call_is_traced_again_and_cached():
    fn = counting(lambda x, scale=1, *, flip=False: (-x if flip else x) * scale)
    mox = yax.make_mox(fn)(X)
    calls = [
        ((X[:1],), {}),
        ((X.astype(np.int32),), {}),
        ((X, 2), {}),
        ((X, 2.0), {}),
        ((X,), {"flip": True}),
    ]
    for args, kwargs in calls:
        assert_tight(mox(*args, **kwargs), fn(jnp.asarray(args[0]), *args[1:], **kwargs))
    before = fn.traces
    for args, kwargs in [((X,), {}), *calls]:
        mox(*args, **kwargs)
    assert fn.traces == before
    assert mox.attrs["in_shape"] == (2, 4)


def test_equal_static_values_of_other_types_are_other_calls():
    mox = yax.make_mox(lambda option: repr(option))(1)
    assert [mox(value) for value in (1, True, 1.0, 0.0, -0.0)] == ["1", "True", "1.0", "0.0", "-0.0"]


def test_the_cache_is_bounded():
    fn = counting(lambda n: n)
    mox = yax.make_mox(fn)(0)
    assert [mox(n) for n in range(100)] == list(range(100))
    before = fn.traces
    assert mox(99) == 99 and fn.traces == before
    assert mox(1) == 1 and fn.traces > before


SCALE, ACTIVATION, OFFSETS = 2.0, jnp.sin, np.zeros(4, np.float32)


def reads_globals(x):
    return ACTIVATION(x) * SCALE + OFFSETS


@pytest.mark.parametrize(("name", "value"), [("SCALE", 3.0), ("ACTIVATION", jnp.cos), ("OFFSETS", OFFSETS + 1)])
def test_a_rebound_global_is_noticed(name, value, monkeypatch):
    mox, expected = yax.make_mox(reads_globals)(X), reads_globals(X)
    monkeypatch.setitem(globals(), name, value)
    assert_tight(mox(X), expected)
    with pytest.raises(yax.TraceError, match="no longer computes"):
        mox(X[:1])


def test_a_dict_that_jax_cannot_sort_is_refused():
    with pytest.raises(yax.TraceError, match="keys of one type"):
        yax.make_mox(lambda d: d[1] + d["a"])({1: jnp.ones(2), "a": jnp.ones(2)})


def test_keywords_keep_their_order():
    def joined(**parts):
        return jnp.concatenate(list(parts.values()))

    x = jnp.arange(3.0)
    mox = yax.make_mox(joined)(text=x, image=-x)
    assert_tight(mox(text=x, image=-x), joined(text=x, image=-x))
    assert_tight(mox(image=-x, text=x), joined(image=-x, text=x))
