"""Models for the tests of the viewer, and for its screenshots."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp

import yax_nb as yax

NASTY = "<img src=x onerror=alert(1)>\"'&amp;\\ \x1b\u202e 層"


class Attention(nn.Module):
    heads: int
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x):
        width = x.shape[-1]
        q, k, v = (
            nn.DenseGeneral((self.heads, width // self.heads), use_bias=False, dtype=self.dtype, name=name)(x)
            for name in ("query", "key", "value")
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        weights = nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v)
        return nn.DenseGeneral(width, axis=(-2, -1), use_bias=False, dtype=self.dtype, name="out")(mixed)


class Mlp(nn.Module):
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x):
        hidden = nn.Dense(4 * x.shape[-1], dtype=self.dtype, name="up")(x)
        return nn.Dense(x.shape[-1], dtype=self.dtype, name="down")(nn.gelu(hidden))


class Block(nn.Module):
    heads: int = 2
    dtype: jnp.dtype = jnp.float32

    @nn.compact
    def __call__(self, x):
        x = x + Attention(self.heads, self.dtype, name="attn")(nn.RMSNorm(dtype=self.dtype, name="norm_1")(x))
        return x + Mlp(self.dtype, name="mlp")(nn.RMSNorm(dtype=self.dtype, name="norm_2")(x))


class Decoder(nn.Module):
    layers: int = 32
    width: int = 16
    vocab: int = 100
    heads: int = 2
    dtype: jnp.dtype = jnp.float32

    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(self.vocab, self.width, dtype=self.dtype, name="embed")
        x = embed(ids)
        for layer in range(self.layers):
            x = Block(self.heads, self.dtype, name=f"block_{layer}")(x)
        return embed.attend(nn.RMSNorm(dtype=self.dtype, name="norm")(x))


class Cell(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        init = nn.with_partitioning(nn.initializers.lecun_normal(), ("data", "model"))
        return self.squash(nn.Dense(8, kernel_init=init)(x)), None

    def squash(self, x):
        return nn.relu(x)


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        stack = nn.scan(
            nn.remat(Cell),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=4,
            metadata_params={nn.PARTITION_NAME: None},
        )
        return nn.Dense(2, name="head")(stack(name="layers")(x, None)[0])


class Labelled(nn.Module):
    label: str

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name=self.label)(x)  # </div><script>alert(2)</script>


def trace(model, x):
    return yax.make_mox(model.apply)(jax.eval_shape(model.init, jax.random.key(0), x), x)


def decoder(layers=32, batch=(2, 8), **fields):
    return trace(Decoder(layers, **fields), jax.ShapeDtypeStruct(batch, jnp.int32))


def scanned():
    return trace(Scanned(), jnp.ones((2, 8)))


def nasty():
    return trace(Labelled(NASTY), jnp.ones((1, 2)))


def chain(length):
    """A flat list of primitives with no repeats to fold."""

    def fn(x):
        for step in range(length):
            x = jax.lax.integer_pow(x, step + 2)
        return x

    return yax.make_mox(fn)(jnp.ones(2))


def wide(size):
    """About `size` nodes that are quick to trace: unlike calls of one jitted function."""

    @jax.jit
    def inner(x):
        for step in range(249):
            x = jax.lax.integer_pow(x, step + 2)
        return x

    def outer(x):
        for step in range(size // 250):
            x = jax.lax.integer_pow(inner(x), step + 2)
        return x

    return yax.make_mox(outer)(jnp.ones(2))


def ask(widget, name, **args):
    """As the page asks the kernel."""
    replies = []
    widget.send = replies.append
    widget._handle_custom_msg({"id": "1", "name": name, "args": args}, [])
    (reply,) = json.loads(json.dumps(replies, allow_nan=False))
    return reply.get("result", reply)
