"""One transformer, in Linen and NNX, plain and with adapters written by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

HEADS, RANK = 4, 8


def attend(q, k, v):
    q, k, v = (x.reshape(*x.shape[:-1], HEADS, -1) for x in (q, k, v))
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*q.shape[:2], -1)


class AdaptedDense(nn.Module):
    features: int

    def __call__(self, x):
        params = self.variables["params"]
        return x @ params["kernel"] + x @ params["lora"]["a"] @ params["lora"]["b"] + params["bias"]


class Block(nn.Module):
    dense: type

    @nn.compact
    def __call__(self, x):
        width, normed = x.shape[-1], nn.LayerNorm()(x)
        x += self.dense(width, name="out")(attend(*(self.dense(width, name=name)(normed) for name in "qkv")))
        return x + self.dense(width, name="down")(nn.gelu(self.dense(4 * width, name="up")(nn.LayerNorm()(x))))


class Transformer(nn.Module):
    layers: int
    dense: type = nn.Dense

    @nn.compact
    def __call__(self, x):
        for _ in range(self.layers):
            x = Block(self.dense)(x)
        return x


def linen(layers, shape=(2, 8, 16), real=False):
    """The model, its variables and an input."""
    x = jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))
    block = Transformer(1).init(jax.random.key(0), x)["params"]["Block_0"]
    copy = jnp.copy if real else lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype)
    return (
        Transformer(layers),
        {"params": {f"Block_{i}": jax.tree.map(copy, block) for i in range(layers)}},
        x,
    )


class AdaptedLinear(nnx.Linear):
    def __init__(self, inputs, outputs, rngs):
        super().__init__(inputs, outputs, rngs=rngs)
        self.a, self.b = (
            nnx.LoRAParam(jnp.ones((inputs, RANK)) / inputs),
            nnx.LoRAParam(jnp.zeros((RANK, outputs))),
        )

    def __call__(self, x):
        return x @ self.kernel[...] + x @ self.a[...] @ self.b[...] + self.bias[...]


class NnxBlock(nnx.Module):
    def __init__(self, width, linear, rngs):
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(2)])
        self.q, self.k, self.v, self.out = (linear(width, width, rngs=rngs) for _ in range(4))
        self.up, self.down = linear(width, 4 * width, rngs=rngs), linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        normed = self.norms[0](x)
        x += self.out(attend(self.q(normed), self.k(normed), self.v(normed)))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


def nnx_transformer(layers, width=16, linear=nnx.Linear):
    block = NnxBlock(width, linear, nnx.Rngs(0))
    return nnx.Sequential(*(nnx.clone(block) for _ in range(layers)))
