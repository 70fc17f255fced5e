"""The same few models in each framework, behind one interface, so that a test states a behaviour once.

A `Layer` says how a block is written. So the twin of an edited model is the model built from other `Layer`s, and
yax_nb has no part in it. Nothing here changes a model in place: tests share them.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import yax_nb as yax
from support.checks import assert_close, normal, randomised
from support.uncompiled import uncompiled

FRAMEWORKS = ["linen", "nnx", "equinox"]
WIDTH, CLASSES, DEPTH, RANK = 4, 3, 3, 2
STACKING = ("scan", "scan remat", "vmap")
LIFTS = ("", "twice", "remat", "jit", *STACKING)
DROPOUT_KEY = jax.random.key(3)

X = normal(WIDTH)
BATCH = normal(5, WIDTH)


@functools.cache
def kit_of(framework):
    """Imported on demand: `flax.nnx` does not import under every JAX that the other tests run on."""
    return importlib.import_module(f"{__name__}.{framework}").KIT


def framework_of(seed):
    return FRAMEWORKS[seed % len(FRAMEWORKS)]


def once(dense, x):
    return dense(x)


@dataclasses.dataclass(frozen=True)
class Layer:
    """A block `x + drop(act(use(dense, norm(x))))`, and how the model calls it."""

    lift: str = ""  # one of LIFTS. A stack has DEPTH layers, and the results of a mapped one are averaged
    act: Callable | str = jax.nn.relu  # or "PReLU", a module with a weight
    norm: str | None = "LayerNorm"  # or "RMSNorm"
    rate: float = 0.25
    use: Callable = once
    lora: float | None = None  # the factor on the adapter, if there is one
    dtype: Any = None  # in which the block computes


def by_path(tree):
    """The arrays of a tree, by paths such as `block_0/dense/bias`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {path_of(keys): leaf for keys, leaf in leaves if isinstance(leaf, jax.Array)}


def path_of(keys):
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def refilled(tree, arrays):
    return jax.tree.map_with_path(lambda keys, leaf: arrays.get(path_of(keys), leaf), tree)


class Kit:
    """A framework. Each has these models:

    net     `block_0`, `block_1`, ... and a `head`, for one example
    normed  `dense`, the BatchNorm `norm`, an activation and a `head`, for a batch
    tied    `dense`, a sine, and the product with that same kernel transposed
    mixer   the convolution `conv` and the attention `attn`, for a sequence of any length
    """

    name: str
    DENSE: str  # the type of a dense layer
    KERNEL: str  # the name of its matrix
    FEATURES: str  # the field with its number of outputs
    RATE: str  # the field with the rate of a dropout
    PROJECTION: str  # the type of the products in attention
    CONV: str
    carries_edits = True  # whether what `migrate` returns can be called

    def __repr__(self):
        return self.name

    @functools.cache  # noqa: B019  There are three kits, which live as long as the process.
    def model(self, kind, *args, **options):
        model = self.build(kind, *args, **options)
        return model.with_params(randomised(model.params))

    def net(self, *layers, classes=CLASSES, **fields):
        """Of these layers, or else of two that have these fields."""
        return self.model("net", *(layers or [Layer(**fields)] * 2), classes=classes)

    def rest(self, rest):
        """The params in the second result of `split`."""
        return self.params(rest)

    def matrix(self, kernel):
        """A stored kernel as (..., in, out), and back."""
        return kernel


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    kit: Kit
    function: Callable  # of the weights, the input, and what else the framework passes; it may be a Mox
    weights: Any
    x: jax.Array
    state: Any = None  # where the framework keeps it apart from the weights

    @functools.cached_property
    def mox(self):
        return self.kit.trace(self)

    @property
    def params(self):
        return self.kit.params(self.weights)

    @property
    def args(self):
        """The arguments of `mox`, with weights that may be changed in place."""
        return self.kit.arguments(self, self.x)

    def with_params(self, params):
        assert {path: p.shape for path, p in params.items()} == {path: p.shape for path, p in self.params.items()}
        return self.using(weights=self.kit.with_params(self.weights, params))

    def using(self, function=None, weights=None):
        return dataclasses.replace(
            self, function=function or self.function, weights=self.weights if weights is None else weights
        )

    def migrated(self, edited, **options):
        """`edited`, with the weights that `migrate` gives."""
        return self.using(edited, yax.migrate(edited, self.weights, **options))

    def ways(self, original):
        """The Mox with its migrated weights and, if those are a model, that model called as `original` is."""
        return [self, self.using(original.function)] if self.kit.carries_edits else [self]

    def shaken(self, seed=5):
        return self.with_params(randomised(self.params, seed))

    def run(self, x=None, train=False):
        """The output, and the state afterwards."""
        return self.kit.run(self, self.x if x is None else x, train)

    def __call__(self, x=None, train=False):
        return self.run(x, train)[0]


def differentiated(model, params, x, train=False, convert=dict):
    """The output, the state, and the gradients of `params` and of `x`. `convert` gives the model's own params."""

    def loss(params, x):
        out, state = model.with_params(convert(params)).run(x, train)
        return jnp.sin(out).sum(), (out, state)

    (grads, x_grad), (out, state) = uncompiled(jax.grad(loss, (0, 1), has_aux=True), params, x)
    return {"output": out, "state": state, "gradients": grads, "gradient of x": x_grad}


def assert_same(edited, twin, x=None, train=False, convert=dict):
    """In values, gradients and state: the Mox, and the migrated model if that can be called.

    `convert` makes the twin's params from those of `edited`. It is a part of the twin, and so differentiated.
    """
    x = twin.x if x is None else x
    expected = differentiated(twin, edited.params, x, train, convert)
    for model in edited.ways(twin):
        assert_close(differentiated(model, edited.params, x, train), expected, 1e-4)


def holding(*prefixes):
    """A `convert` that lets no gradient reach the params under these paths."""
    return lambda params: {
        path: jax.lax.stop_gradient(p) if path.startswith(prefixes) else p for path, p in params.items()
    }


def unstacked(params, layers=range(DEPTH)):
    """A `convert` from a model with one stack to a model with a block for each of these of its layers."""
    blocks = {
        path.replace("block_0", f"block_{index}"): p[layer]
        for index, layer in enumerate(layers)
        for path, p in params.items()
        if path.startswith("block_0")
    }
    return blocks | {path: p for path, p in params.items() if path.startswith("head")}
