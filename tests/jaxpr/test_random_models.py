"""Random nestings of modules and transforms, against a tree and counts worked out from their recipe."""

from typing import NamedTuple

import flax.linen as nn
import jax
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checks import assert_tight, numpy_normal
from support.tracing_checks import assert_sound, count_params, matmul_flops, modules, nodes, of_type, paths, run
from support.zoo import random_variables

import yax_nb as yax

X = numpy_normal(2, 3)
ACTIVATIONS = ("relu", "gelu", "softmax", "silu")
STACKED = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
SHARED = {"variable_broadcast": "params", "split_rngs": {"params": False}}

# A recipe is a tuple of steps. A step is "dense", an activation, or a way to call a nested recipe.
leaves = st.sampled_from(("dense",) * 4 + ACTIVATIONS)
ways = st.sampled_from(("plain", "residual", "twice", "scan", "shared scan", "remat", "jit", "vmap"))
steps = st.recursive(
    leaves, lambda inner: st.tuples(ways, st.lists(inner, min_size=1, max_size=3).map(tuple)), max_leaves=5
)
recipes = st.tuples(st.tuples(ways, st.tuples(st.just("dense"), steps)), steps)


class Net(nn.Module):
    recipe: tuple

    @nn.compact
    def __call__(self, x):
        for index, step in enumerate(self.recipe):
            if step == "dense":
                x = nn.Dense(3, name=f"m{index}")(x)
            elif step in ACTIVATIONS:
                x = getattr(nn, step)(x)
            else:
                x = call(*step, f"m{index}", x)
        return x


def call(way, recipe, name, x):
    if way == "vmap":
        return nn.vmap(Net, in_axes=None, axis_size=2, **STACKED)(recipe, name=name)(x).mean(0)
    net = {"remat": nn.remat, "jit": nn.jit}.get(way, lambda cls: cls)(Net)(recipe, name=name)
    if way.endswith("scan"):
        options = STACKED if way == "scan" else SHARED
        return nn.scan(lambda net, x: (net(x), None), length=3, **options)(net, x)[0]
    return net(net(x)) if way == "twice" else x + net(x) if way == "residual" else net(x)


class Expected(NamedTuple):
    kind: str
    path: str
    transforms: str | None
    repeat: int


def expected(recipe, path=(), transforms=(), repeat=1):
    def node(kind, path):
        return Expected(kind, "/".join(path), " ".join(transforms) or None, repeat)

    yield node("Net", path)
    for index, step in enumerate(recipe):
        below = (*path, f"m{index}")
        if isinstance(step, str):
            yield node("Dense", below) if step == "dense" else node(step, path)
            continue
        way = step[0].split()[-1]
        inside = (*transforms, way) if way in ("scan", "remat", "jit", "vmap") else transforms
        for _ in range(2 if way == "twice" else 1):
            yield from expected(step[1], below, inside, repeat * (3 if way == "scan" else 1))


def found(mox):
    for node in nodes(mox):
        attrs = node.attrs
        if "type" in attrs or node.name in ACTIVATIONS:
            yield Expected(attrs.get("type", node.name), attrs["path"], attrs.get("transforms"), attrs["repeat"])


def loss_of(apply):
    return lambda variables, x: (apply(variables, x) ** 2).mean()


@settings(max_examples=20)
@given(recipes)
def test_the_tree_follows_the_recipe(recipe):
    model = Net(recipe)
    variables = random_variables(model, X)
    mox = yax.make_mox(model.apply)(variables, X)
    assert_sound(mox)
    wanted = list(expected(recipe))
    assert list(found(mox)) == wanted
    denses = [node for node in wanted if node.kind == "Dense"]
    runs = sum(node.repeat * 2 ** (node.transforms or "").count("vmap") for node in denses)
    assert matmul_flops(mox) == runs * 2 * 2 * 3 * 3
    for node in modules(mox):
        held = variables["params"]
        for key in filter(None, node.attrs["path"].split("/")):
            held = held.get(key, {})
        assert node.attrs["num_params"] == count_params({"params": held})

    gradient = yax.make_mox(jax.value_and_grad(loss_of(model.apply)))(variables, X)
    assert paths(gradient) == paths(mox)
    assert {node.attrs["path"] for node in of_type(gradient, "Dense", "backward")} == {n.path for n in denses}
    assert gradient.attrs["num_params"] == mox.attrs["num_params"] == count_params(variables)


@settings(max_examples=4)
@given(recipes)
def test_values_and_gradients_equal_those_of_apply(recipe):
    model = Net(recipe)
    variables = random_variables(model, X)
    mox = yax.make_mox(model.apply)(variables, X)
    results = [run(jax.value_and_grad(loss_of(fn), (0, 1)), variables, X) for fn in (mox, model.apply)]
    assert_tight(*results)
