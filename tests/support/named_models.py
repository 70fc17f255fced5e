"""A decoder whose layers have the names that PyTorch's and PEFT's users know, unrolled and scanned."""

import functools

import flax.linen as nn
import jax

import yax_nb as yax
from support.checks import numpy_normal

X = numpy_normal(2, 5, 64)


class Attn(nn.Module):
    @nn.compact
    def __call__(self, x):
        q, k, v = (nn.Dense(64, name=f"{n}_proj", use_bias=False)(x).reshape(*x.shape[:2], 4, 16) for n in "qkv")
        return nn.Dense(64, name="o_proj")(nn.dot_product_attention(q, k, v).reshape(x.shape))


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(64, name="down_proj")(nn.relu(nn.Dense(128, name="up_proj")(x)))


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + Attn(name="self_attn")(x)
        return x + Mlp(name="mlp")(x)


class Decoder(nn.Module):
    is_scanned: bool = False

    @nn.compact
    def __call__(self, x):
        if self.is_scanned:
            step = nn.scan(
                lambda layer, x: (layer(x), None), variable_axes={"params": 0}, split_rngs={"params": True}, length=3
            )
            x, _ = step(Layer(name="layers"), x)
        for index in range(0 if self.is_scanned else 3):
            x = Layer(name=f"layers_{index}")(x)
        return nn.Dense(8, name="lm_head")(x)


@functools.cache
def decoder(is_scanned=False):
    """Its Mox and its variables."""
    model = Decoder(is_scanned)
    shapes = jax.eval_shape(model.init, jax.random.key(0), X)
    leaves, treedef = jax.tree.flatten(shapes)
    variables = treedef.unflatten(numpy_normal(*leaf.shape, seed=at) / 10 for at, leaf in enumerate(leaves))
    return yax.make_mox(model.apply)(variables, X), variables
