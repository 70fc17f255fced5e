"""Modules keep their names, and appear once, under every transform."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support.checks import assert_tight, numpy_normal
from support.tracing_checks import (
    count_params,
    matmul_flops,
    modules,
    nodes,
    of_type,
    paths,
    run,
    stablehlo,
    tagged,
    traced,
)
from support.zoo import MLP, random_variables

import yax_nb as yax

X = numpy_normal(2, 4)
STACKED = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
SHARED = {"variable_broadcast": "params", "split_rngs": {"params": False}}
DENSE_FLOPS = 2 * 2 * 4 * 4


class Cell(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.tanh(nn.Dense(4, name="dense")(x))


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return jnp.tanh(nn.Dense(4, name="dense")(x)), None


class Top(nn.Module):
    """Runs `body(self, x)` as its compact method."""

    body: object

    @nn.compact
    def __call__(self, x):
        return self.body(self, x)


def trace_body(body, x=X, verbatim=True):
    model = Top(body)
    variables = random_variables(model, x)
    return traced(model.apply, variables, x, verbatim=verbatim), model, variables


def loss_of(apply):
    return lambda variables, x: jnp.sum(apply(variables, x) ** 2)


def scan(cls, **options):
    return nn.scan(cls, **{"length": 3, **(options or STACKED)})


def vmap(cls):
    return nn.vmap(cls, **STACKED, in_axes=None, axis_size=5)


def call(module, x):
    return module(x)


def custom_vjp(top, x):
    def backward(pull_back, g):
        params, x = pull_back(g)
        return params, jnp.sign(x)

    return nn.custom_vjp(call, lambda m, x: nn.vjp(call, m, x), backward)(Cell(name="c"), x)


def while_loop(top, x):
    cell = Cell(name="c")
    if top.is_initializing():
        return cell(x)
    return nn.while_loop(lambda m, s: s[0] < 3, lambda m, s: (s[0] + 1, m(s[1])), cell, (0, x))[1]


def negated(cls):
    return nn.map_variables(cls, "params", functools.partial(jax.tree.map, jnp.negative), init=True)


# name: the body, the transforms around the Dense, how many layers it holds, and how often one is run
LIFTED = {
    "scan": (lambda _, x: scan(Step)(name="c")(x)[0], "scan", 3, 3),
    "scan of shared weights": (lambda _, x: scan(Step, **SHARED)(name="c")(x)[0], "scan", 1, 3),
    "scan as a function": (
        lambda _, x: scan(lambda m, x: (m(x), None))(Cell(name="c"), x)[0],
        "scan",
        3,
        3,
    ),
    "remat": (lambda _, x: nn.remat(Cell)(name="c")(x), "remat", 1, 1),
    "remat_scan": (lambda _, x: nn.remat_scan(Cell, (2, 3))(name="c")(x), "scan remat scan", 6, 6),
    "vmap": (lambda _, x: vmap(Cell)(name="c")(x), "vmap", 5, 5),
    "jit": (lambda _, x: nn.jit(Cell)(name="c")(x), "jit", 1, 1),
    "jit as a function": (lambda _, x: nn.jit(call)(Cell(name="c"), x), "jit", 1, 1),
    "map_variables": (lambda _, x: negated(Cell)(name="c")(x), None, 1, 1),
    "custom_vjp": (custom_vjp, None, 1, 1),
    "scan remat": (lambda _, x: scan(nn.remat(Step))(name="c")(x)[0], "scan remat", 3, 3),
    "remat scan": (lambda _, x: nn.remat(scan(Step))(name="c")(x)[0], "remat scan", 3, 3),
    "scan scan": (lambda _, x: scan(scan(Step))(name="c")(x)[0], "scan scan", 9, 9),
    "vmap scan": (lambda _, x: vmap(scan(Step))(name="c")(x)[0], "vmap scan", 15, 15),
    "vmap vmap": (lambda _, x: vmap(vmap(Cell))(name="c")(x), "vmap vmap", 25, 25),
    "scan jit": (lambda _, x: scan(nn.jit(Step))(name="c")(x)[0], "scan jit", 3, 3),
    "jit remat vmap": (lambda _, x: nn.jit(nn.remat(vmap(Cell)))(name="c")(x), "jit remat vmap", 5, 5),
    "scan map_variables": (lambda _, x: scan(negated(Step))(name="c")(x)[0], "scan", 3, 3),
}


@pytest.mark.parametrize("name", LIFTED)
def test_lifted_transform(name):
    body, transforms, layers, runs = LIFTED[name]
    mox, model, variables = trace_body(body)
    assert paths(mox) == ["", "c", "c/dense"]
    _, cell, dense = modules(mox)
    assert cell.attrs["type"] in ("Cell", "Step") and cell.name == "c"
    assert dense.attrs.get("transforms") == transforms
    assert [node.attrs["num_params"] for node in (mox, cell, dense)] == [20 * layers] * 3
    assert matmul_flops(mox) == runs * DENSE_FLOPS
    assert stablehlo(jax.grad(loss_of(mox)), variables, X) == stablehlo(jax.grad(loss_of(model.apply)), variables, X)


@pytest.mark.parametrize("name", [name for name in LIFTED if name != "custom_vjp"])
def test_lifted_transform_in_a_traced_gradient(name):
    body, _, layers, _ = LIFTED[name]
    model = Top(body)
    gradient = jax.value_and_grad(loss_of(model.apply))
    mox = traced(gradient, random_variables(model, X), X, verbatim="jit" not in name)
    assert paths(mox) == ["", "c", "c/dense"]
    loops = 2 if name in ("remat scan", "remat_scan") else 1  # one recomputes, the other is transposed
    assert paths(mox, "backward") == ["", *["c", "c/dense"] * loops]
    assert mox.attrs["num_params"] == 20 * layers
    assert [node.attrs["num_params"] for node in modules(mox)] == [20 * layers] * 3
    assert modules(mox)[0].attrs["in_shape"] == (2, 4)
    assert {node.attrs["path"] for node in tagged(mox, "dot_general")} == {"c/dense"}


@pytest.mark.parametrize("name", ["scan", "scan of shared weights", "vmap", "remat", "jit", "scan scan"])
def test_lifted_transform_in_a_traced_init(name):
    body, _, layers, _ = LIFTED[name]
    mox = traced(Top(body).init, jax.random.key(0), X)
    assert paths(mox) == ["", "c", "c/dense"]
    assert mox.attrs["num_params"] == 20 * layers


def test_while_loop():
    mox, _, _ = trace_body(while_loop)
    assert paths(mox) == ["", "c", "c/dense"]
    attrs = modules(mox)[-1].attrs
    assert (attrs["transforms"], attrs["num_params"]) == ("while", 20)
    assert "repeat" not in attrs and "flops" not in attrs and "flops" not in mox.attrs


class Branches(nn.Module):
    count: int

    def setup(self):
        self.heads = [MLP((4,) * (depth + 1)) for depth in range(self.count)]

    def __call__(self, x):
        branches = [lambda module, x, i=i: module.heads[i](x) for i in range(self.count)]
        if self.is_initializing():
            return sum(branch(self, x) for branch in branches)
        if self.count == 2:
            return nn.cond(x.sum() > 0, *reversed(branches), self, x)
        return nn.switch(x.argmax() % 3, branches, self, x)


@pytest.mark.parametrize("count", [2, 3], ids=["cond", "switch"])
def test_branches(count):
    model = Branches(count)
    variables = random_variables(model, X)
    mox = traced(model.apply, variables, X)
    (cond,) = tagged(mox, "cond")
    assert [(n.name, n.attrs["branch"]) for n in cond.children] == [(f"heads_{i}", i) for i in range(count)]
    assert len(of_type(mox, "Branches")) == 1
    assert cond.attrs["flops"] == cond.children[-1].attrs["flops"]
    assert cond.attrs["num_params"] == count_params(variables)
    assert cond.attrs["in_shape"] == (2, 4)


@pytest.mark.parametrize("lift", [nn.jit, nn.remat])
def test_instances_of_one_lifted_class_stay_apart(lift):
    lifted = lift(Cell)
    mox, _, _ = trace_body(lambda _, x: lifted(name="b")(lifted(name="a")(x)), verbatim=lift is nn.remat)
    assert paths(mox) == ["", "a", "a/dense", "b", "b/dense"]
    assert mox.attrs["num_params"] == 40


class Decorated(nn.Module):
    def setup(self):
        self.dense = nn.Dense(4)

    @nn.remat
    def encode(self, x):
        return self.dense(x)

    @nn.jit
    def __call__(self, x):
        return self.encode(x)


def test_transforms_as_decorators():
    mox = traced(Decorated().apply, random_variables(Decorated(), X), X)
    calls = [(n.attrs["type"], n.entrypoint, "helper" in n.attrs) for n in modules(mox)]
    assert calls == [
        ("Decorated", "__call__", False),
        ("Decorated", "encode", True),
        ("Dense", "__call__", False),
    ]


@pytest.mark.parametrize(
    ("layer", "denses"),
    [
        (lambda: nn.RNN(nn.LSTMCell(4)), 8),
        (lambda: nn.RNN(nn.GRUCell(4), reverse=True), 6),
        (lambda: nn.Bidirectional(nn.RNN(nn.SimpleCell(4)), nn.RNN(nn.SimpleCell(4))), 4),
    ],
    ids=["lstm", "gru", "bidirectional"],
)
def test_recurrent_layers_have_no_ghosts(layer, denses):
    x = numpy_normal(2, 3, 5)
    mox, model, variables = trace_body(lambda _, x: layer()(x), x)
    gradient = yax.make_mox(jax.grad(loss_of(model.apply)))(variables, x)
    for found in (of_type(mox, "Dense"), of_type(gradient, "Dense"), of_type(gradient, "Dense", "backward")):
        assert len({node.attrs["path"] for node in found}) == len(found) == denses
        assert {node.attrs["repeat"] for node in found} == {3}
    assert paths(gradient) == paths(mox)
    assert mox.attrs["num_params"] == gradient.attrs["num_params"] == count_params(variables)


class Reader(nn.Module):
    """Part of its work is the same in every iteration, which JAX and Flax like to move out of the loop."""

    @nn.compact
    def __call__(self, x, memory):
        return nn.Dense(4, name="state")(x) * nn.Dense(4, name="memory")(jnp.sin(memory)), None


@pytest.mark.parametrize("options", [SHARED, STACKED], ids=["shared", "stacked"])
def test_loop_invariant_modules_appear_once(options):
    def body(_, x):
        return nn.scan(Reader, in_axes=nn.broadcast, length=3, **options)(name="c")(x, x)[0]

    mox, model, variables = trace_body(body, verbatim=False)
    assert paths(mox) == ["", "c", "c/state", "c/memory"]
    assert matmul_flops(mox) == 6 * DENSE_FLOPS
    gradient = traced(jax.grad(loss_of(model.apply)), variables, X, verbatim=False)
    assert sorted(paths(gradient)) == sorted(paths(gradient, "backward")) == sorted(paths(mox))
    assert gradient.attrs["num_params"] == count_params(variables)


def sharded(fn):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=P("data"), out_specs=P("data"))


# name: what is done to the function, the transforms around the Dense, and how often it runs
PLAIN = {
    "jit": (jax.jit, "jit", 1),
    "vmap": (jax.vmap, "vmap", 1),
    "checkpoint": (jax.checkpoint, "remat", 1),
    "scan": (lambda f: lambda x: lax.scan(lambda x, _: (f(x), None), x, length=3)[0], "scan", 3),
    "map": (lambda f: lambda x: lax.map(f, x), "scan", 1),
    "fori_loop": (lambda f: lambda x: lax.fori_loop(0, 3, lambda _, x: f(x), x), "scan", 3),
    "while_loop": (lambda f: lambda x: lax.while_loop(lambda x: x.max() > 0.5, f, x), "while", None),
    "cond": (lambda f: lambda x: lax.cond(x.sum() > 0, f, jnp.sin, x), "cond", 1),
    "switch": (lambda f: lambda x: lax.switch(x.argmax(), [jnp.sin, f, jnp.cos], x), "cond", 1),
    "shard_map": (sharded, "shard_map", 1),
    "jit shard_map checkpoint": (lambda f: jax.jit(sharded(jax.checkpoint(f))), "jit shard_map remat", 1),
}


@pytest.mark.parametrize("name", PLAIN)
def test_apply_under_a_plain_transform(name):
    transform, transforms, runs = PLAIN[name]
    variables = random_variables(Cell(), X)

    def fn(variables, x):
        return transform(lambda x: Cell().apply(variables, x))(x)

    mox = traced(fn, variables, X)
    assert paths(mox) == ["", "dense"]
    dense = modules(mox)[-1]
    assert dense.attrs["transforms"] == transforms
    assert dense.attrs["num_params"] == mox.attrs["num_params"] == 20
    assert tagged(dense, "dot_general")[0].attrs.get("flops") == (runs and runs * DENSE_FLOPS)
    assert [symbol.value.shape for symbol in mox.inputs] == [(4,), (4, 4), (2, 4)]
    assert mox.children[-1].attrs["in_shape"] == (() if name == "fori_loop" else (2, 4))  # its counter
    if runs:
        verbatim = name not in ("jit", "shard_map")  # these return a residual that is also their result twice
        gradient = traced(jax.value_and_grad(loss_of(fn)), variables, X, verbatim=verbatim)
        assert paths(gradient) == paths(gradient, "backward") == ["", "dense"]
        assert gradient.attrs["num_params"] == 20


@pytest.mark.parametrize("inline", [False, True])
def test_a_jitted_model_called_twice_is_shown_twice(inline):
    def fn(variables, x):
        apply = jax.jit(Cell().apply, inline=inline)
        return apply(variables, apply(variables, x))

    mox = traced(fn, random_variables(Cell(), X), X)
    assert paths(mox) == ["", "dense"] * 2
    assert mox.attrs["num_params"] == 20


def test_two_sets_of_weights_for_one_model():
    def fn(student, teacher, x):
        return Cell().apply(student, x) - Cell().apply(teacher, x)

    mox = traced(fn, random_variables(Cell(), X), random_variables(Cell(), X), X)
    assert [node.attrs["num_params"] for node in (mox, *of_type(mox, "Cell"))] == [40, 20, 20]


def test_a_nested_apply_with_a_tied_kernel():
    def body(_, ids):
        embed = nn.Embed(7, 4, name="embed")
        head = nn.Dense(7, use_bias=False, name="head")
        return head.apply({"params": {"kernel": embed.embedding.T}}, embed(ids))

    mox, _, _ = trace_body(body, jnp.zeros(2, int))
    assert paths(mox) == ["", "embed", "head"]
    assert [node.attrs["num_params"] for node in (mox, *modules(mox))] == [28] * 4


def test_a_module_shared_by_two_parents():
    def body(_, x):
        shared = nn.Dense(4, name="shared")
        return nn.Sequential([shared], name="b")(nn.Sequential([shared, nn.relu], name="a")(x))

    mox, _, _ = trace_body(body)
    assert paths(mox) == ["", "a", "shared", "b", "shared"]
    assert [node.attrs["num_params"] for node in (mox, *modules(mox))] == [20] * 6


def test_a_bound_module():
    variables = random_variables(Decorated(), X)
    mox = traced(lambda variables, x: Decorated().bind(variables).dense(x), variables, X)
    assert paths(mox) == ["dense"]
    assert mox.attrs["num_params"] == 20


def test_a_module_bound_before_the_trace():
    bound = MLP().bind(random_variables(MLP(), X))
    mox = traced(bound, X)
    assert paths(mox) == ["", "Dense_0", "Dense_1"]
    assert mox.attrs["num_params"] == 67
    assert_tight(mox(X), bound(X))


def test_partitioned_weights():
    init = nn.with_partitioning(nn.initializers.ones, ("in", "out"))
    mox, _, _ = trace_body(lambda _, x: nn.Dense(3, kernel_init=init, name="d")(x))
    assert [weight.path for weight in mox.weights] == [("d", "bias"), ("d", "kernel")]
    assert of_type(mox, "Dense")[0].attrs["num_params"] == 15


def test_a_whole_training_step():
    model, optimizer = MLP(), optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))
    variables = random_variables(model, X)

    def step(variables, state, x):
        loss, grads = jax.value_and_grad(loss_of(model.apply))(variables, x)
        updates, state = optimizer.update(grads, state, variables)
        return optax.apply_updates(variables, updates), state, loss

    args = (variables, run(optimizer.init, variables), X)
    mox = traced(step, *args)
    assert paths(mox) == ["", "Dense_0", "Dense_1"]
    assert paths(mox, "backward") == ["", "Dense_1", "Dense_0"]
    assert mox.attrs["num_params"] == 67  # Adam's moments are no params
    assert "flops" in mox.attrs
    # The kernel's gradient and the input's each cost a forward pass. Nobody asks for that of `x`.
    forward = [matmul_flops(node) for node in of_type(mox, "Dense")]
    assert [matmul_flops(node) for node in of_type(mox, "Dense", "backward")] == [2 * forward[1], forward[0]]
    assert_tight(run(mox, *args), run(step, *args))


@pytest.mark.parametrize("lift", [lambda cls: cls, nn.remat], ids=["plain", "remat"])
@pytest.mark.parametrize("function", [nn.gelu, nn.softmax, nn.silu], ids=lambda fn: fn.__name__)
def test_a_function_has_one_node_in_each_pass(function, lift):
    class Activated(nn.Module):
        @nn.compact
        def __call__(self, x):
            return function(nn.Dense(4)(x))

    model = Top(lambda _, x: lift(Activated)()(x))
    mox = traced(jax.value_and_grad(loss_of(model.apply)), random_variables(model, X), X)
    phases = [node.attrs["phase"] for node in nodes(mox) if node.name == function.__name__]
    recomputed = ["backward"] * (lift is nn.remat)
    assert phases == ["forward", *recomputed, "backward"]


@pytest.mark.parametrize(
    "transform",
    [lambda f: lambda x: jax.jvp(f, (x,), (x,)), jax.jacrev, jax.hessian, lambda f: jax.vmap(jax.grad(f))],
    ids=["jvp", "jacrev", "hessian", "per-example"],
)
def test_other_derivatives(transform):
    def fn(variables, x):
        return transform(lambda x: Cell().apply(variables, x).sum())(x)

    mox = traced(fn, random_variables(Cell(), X), X)
    assert paths(mox) == ["", "dense"]
    assert mox.attrs["num_params"] == 20
    assert {node.attrs["path"] for node in tagged(mox, "dot_general")} == {"dense"}
