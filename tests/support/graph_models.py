"""Small models with the shapes of real ones, for the tests of graphs and exports."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

import yax_nb as yax


class MLP(nn.Module):
    widths: tuple = (16, 4)

    @nn.compact
    def __call__(self, x):
        for width in self.widths[:-1]:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1])(x)


class Block(nn.Module):
    layer_idx: int = 0
    hidden: int = 32

    @nn.compact
    def __call__(self, x):
        x = x + nn.MultiHeadAttention(2, name="attn")(nn.LayerNorm(name="norm1")(x))
        h = nn.gelu(nn.Dense(self.hidden, name="up")(nn.LayerNorm(name="norm2")(x)))
        return x + nn.Dense(x.shape[-1], name="down")(h)


class Decoder(nn.Module):
    layers: int = 4

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(50, 8, name="embed")(ids)
        for index in range(self.layers):
            x = Block(index, name=f"block_{index}")(x)
        return nn.Dense(50, name="head")(x)


class Compact(nn.Module):
    """A module whose body is the given function."""

    body: object

    @nn.compact
    def __call__(self, *args):
        return self.body(*args)


def trace(module, *args):
    args = args or (jnp.ones((2, 8)),)
    return yax.make_mox(module.apply)(jax.eval_shape(module.init, jax.random.key(0), *args), *args)


@functools.cache
def decoder(layers):
    return trace(Decoder(layers), jnp.zeros((2, 5), int))
