"""Models whose parts are fields, so that each edit has a twin written by hand."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import yax_nb as yax
from support.checks import KEY, assert_close, normal, randomised
from support.uncompiled import uncompiled

X = normal(2, 4)
DROPOUT = {"dropout": jax.random.key(3)}


def assert_same_model(got, expected, variables, *args, **kwargs):
    """In values and in the gradients of the params and the first input."""

    def results(fn):
        def loss(params, x):
            out = fn({**variables, "params": params}, x, *args[1:], **kwargs)
            return jnp.sum(jnp.sin(jax.tree.leaves(out)[0])), out

        return uncompiled(jax.grad(loss, (0, 1), has_aux=True), variables["params"], args[0])

    assert_close(results(got), results(expected), 1e-4)


class PReLU(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.where(x > 0, x, x * self.param("slope", nn.initializers.normal(1.0), (x.shape[-1],)))


class Block(nn.Module):
    act: Callable = nn.relu
    norm: Callable = nn.LayerNorm
    dense: Callable = nn.Dense
    rate: float = 0.25

    @nn.compact
    def __call__(self, x, train=False):
        y = self.dense(x.shape[-1], name="dense")(self.norm(name="norm")(x))
        return x + nn.Dropout(self.rate, name="drop")(self.act(y), deterministic=not train)


class Net(nn.Module):
    block: Callable = Block
    classes: int = 3

    @nn.compact
    def __call__(self, x, train=False):
        for index in range(2):
            x = self.block(name=f"block_{index}")(x, train)
        return nn.Dense(self.classes, name="head")(x)


class Cell(nn.Module):
    block: Callable = Block

    @nn.compact
    def __call__(self, x, _=None):
        return self.block(name="block")(x), None


class Lifted(nn.Module):
    """`Cell` under a transform, named by `how`."""

    how: str
    block: Callable = Block
    axis: int = 0

    @nn.compact
    def __call__(self, x):
        stacked: Any = {"variable_axes": {"params": self.axis}, "split_rngs": {"params": True}}
        cell = nn.remat(Cell) if "remat" in self.how else Cell
        if "scan" in self.how:
            cell = nn.scan(cell, length=4, **stacked)
        if "vmap" in self.how:
            cell = nn.vmap(cell, in_axes=None, axis_size=x.shape[-1], **stacked)
        if "jit" in self.how:
            cell = nn.jit(cell)
            x = cell(self.block, name="other")(x, None)[0]
        layer = cell(self.block, name="layers")
        if self.how == "cond":
            if self.is_initializing():
                return layer(x)[0]
            return nn.cond(x.sum() < 1e9, lambda m, x: m(x)[0], lambda m, x: x, layer, x)
        return layer(x, None)[0]


LIFTS = ["jit", "cond", "vmap scan"]  # beyond those that every framework is tested under


class Around(nn.Module):
    """Applies `fn` to a Dense and an input."""

    fn: Callable
    features: int = 4

    @nn.compact
    def __call__(self, x):
        return self.fn(nn.Dense(self.features, name="dense"), x)


def net(**fields):
    return Net(partial(Block, **fields))


def traced(model, x=X, **kwargs):
    variables = randomised(jax.eval_shape(model.init, KEY, x))
    return yax.make_mox(model.apply)(variables, x, **kwargs), variables
