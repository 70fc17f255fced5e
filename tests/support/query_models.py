"""Small traces that the tests of queries, traversal and exports share."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import yax_nb as yax

X = jax.ShapeDtypeStruct((2, 10), jnp.float32)


class ResBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + nn.Dense(10)(x)


class Head(nn.Dense):
    pass


class Block(nn.Module):
    width: int
    rate: float = 3e-4

    @nn.compact
    def __call__(self, x):
        hidden = nn.relu(nn.Dense(self.width, name="up")(x))
        return x + self.project(hidden)

    def project(self, hidden):
        return nn.Dense(10, use_bias=False, name="down")(hidden)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Block(16, name="first")(x)
        x = Block(32, 0.1, name="second")(x)
        return Head(3, name="head")(nn.LayerNorm(name="norm")(x))


class Holder(nn.Module):
    value: Any = None

    def __call__(self, x):
        return -x


def trace(model, *args):
    args = args or (X,)
    return yax.make_mox(model.apply)(jax.eval_shape(model.init, jax.random.key(0), *args), *args)


@functools.cache
def resblock():
    return trace(ResBlock())


@functools.cache
def net():
    return trace(Net())


def holding(*values, names=None):
    """A trace with a `Holder` for each value."""

    class Shelf(nn.Module):
        @nn.compact
        def __call__(self, x):
            for value, name in zip(values, names or map(str, range(len(values)))):
                x = Holder(value, name=name)(x)
            return x

    return trace(Shelf())


def paths(nodes):
    return [node.attrs["path"] for node in nodes]
