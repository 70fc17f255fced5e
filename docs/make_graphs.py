"""Draws the picture in reference/exports.md: `python docs/make_graphs.py`."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp

import yax_nb as yax

WIDTH, HEADS, HIDDEN, VOCABULARY = 4096, 32, 11008, 32000


def linear(features, name):
    return nn.Dense(features, use_bias=False, name=name)


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        q, k, v = (
            nn.DenseGeneral((HEADS, WIDTH // HEADS), use_bias=False, name=name)(x) for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return nn.DenseGeneral(WIDTH, axis=(-2, -1), use_bias=False, name="out")(mixed)


class GatedMLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        return linear(WIDTH, "down")(nn.silu(linear(HIDDEN, "gate")(x)) * linear(HIDDEN, "up")(x))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + Attention(name="attn")(nn.RMSNorm(name="attn_norm")(x))
        return x + GatedMLP(name="mlp")(nn.RMSNorm(name="mlp_norm")(x))


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(VOCABULARY, WIDTH, name="embed")(ids)
        for index in range(32):
            x = Block(name=f"block_{index}")(x)
        return linear(VOCABULARY, "head")(nn.RMSNorm(name="norm")(x))


if __name__ == "__main__":
    mox = yax.make_mox(Decoder())(jax.ShapeDtypeStruct((1, 2048), jnp.int32))
    images = Path(__file__).parent / "images"
    images.mkdir(exist_ok=True)
    print(yax.export(mox, images / "graph-decoder.svg", '//*[@name="query" or @name="value"]'))
