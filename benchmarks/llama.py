"""A decoder of Llama 3.2 1B's shape with a head of its own, in bfloat16, and two large layers of Llama 3 8B's."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

HALF = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
Linear = functools.partial(nn.Dense, use_bias=False, **HALF)


def rotated(x):
    angles = jnp.arange(x.shape[1])[:, None, None] * 500_000.0 ** -jnp.linspace(0, 1, x.shape[-1] // 2, endpoint=False)
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class Attention(nn.Module):
    kernel: str | None  # "cudnn" for the rival that is written by hand

    @nn.compact
    def __call__(self, x, is_real):
        heads = x.shape[-1] // 64
        q, k, v = (Linear(64 * n)(x).reshape(*x.shape[:2], n, 64) for n in (heads, heads // 4, heads // 4))
        if self.kernel:
            known = {"key_value_seq_lengths": is_real.sum(-1, dtype=jnp.int32), "implementation": self.kernel}
        else:
            known = {"mask": is_real[:, None, None]}
        attended = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True, **known)
        return Linear(x.shape[-1])(attended.reshape(x.shape))


class Block(nn.Module):
    kernel: str | None

    @nn.compact
    def __call__(self, x, is_real):
        x += Attention(self.kernel)(nn.RMSNorm(**HALF)(x), is_real)
        normed, hidden = nn.RMSNorm(**HALF)(x), 4 * x.shape[-1]
        return x + Linear(x.shape[-1])(nn.silu(Linear(hidden)(normed)) * Linear(hidden)(normed))


class Llama(nn.Module):
    layers: int = 16
    width: int = 2048
    words: int = 128_256
    kernel: str | None = None

    @nn.compact
    def __call__(self, ids, is_real):
        x = nn.Embed(self.words, self.width, **HALF)(ids)
        for _ in range(self.layers):
            x = Block(self.kernel)(x, is_real)
        return Linear(self.words, name="head")(nn.RMSNorm(**HALF)(x))


def loss_of(model):
    def loss(variables, ids, is_real):
        logits = model.apply(variables, ids, is_real)[:, :-1].astype(jnp.float32)
        return (optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]) * is_real[:, 1:]).mean()

    return loss


def shapes_of(model, length):
    """The arguments of the loss, with no values."""
    batch = jax.ShapeDtypeStruct((1, length), jnp.int32), jax.ShapeDtypeStruct((1, length), bool)
    return jax.eval_shape(model.init, jax.random.key(0), *batch), *batch


def large_layers(pairs=1):
    return nn.Sequential([each for _ in range(pairs) for each in (Linear(14_336), jnp.tanh, Linear(4096))])
