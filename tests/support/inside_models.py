"""Small models for the tests of capture, stats, find_nan, profile and sweep."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from support.checks import normal


def weights(model, *args):
    """Seeded `params`, without the cost of compiling initialisers."""
    leaves, treedef = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), *args)["params"])
    return {"params": treedef.unflatten([normal(*x.shape, seed=i + 1) * 0.5 for i, x in enumerate(leaves)])}


class MLP(nn.Module):
    width: int = 4
    activation: object = nn.relu

    @nn.compact
    def __call__(self, x):
        hidden = self.activation(nn.Dense(self.width, name="up")(x))
        return nn.Dense(2, name="down")(hidden)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + jnp.tanh(nn.Dense(x.shape[-1], name="dense")(x)), None


def scanned(layer, length):
    return nn.scan(layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=length)


class Stack(nn.Module):
    layer: type = Layer
    length: int = 3

    @nn.compact
    def __call__(self, x):
        return scanned(self.layer, self.length)(name="layers")(x, None)[0]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        mask = nn.make_causal_mask(x[..., 0])
        x = x + nn.MultiHeadDotProductAttention(2, name="attn")(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x))))
