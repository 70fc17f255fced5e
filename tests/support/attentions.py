"""Attention, written in many ways. Each is a function of `(batch, length, head, size)` arrays that returns one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from support.checks import KEY, assert_close, normal
from support.on_host import on_host

HEADS, SIZE = 4, 3


def arrays(batch=2, length=7, keys=None, shared=1, dtype=jnp.float32):
    shapes = [(batch, length, HEADS, SIZE), *[(batch, keys or length, HEADS // shared, SIZE)] * 2]
    return tuple(normal(*shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes))


def causal(q, k):
    return jnp.arange(q.shape[1])[:, None] >= jnp.arange(k.shape[1])


def scoring(score, softmax=jax.nn.softmax):
    def attend(q, k, v):
        weights = softmax(score(jnp.einsum("bqhd,bkhd->bhqk", q, k), q, k))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    return attend


def heads_first(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return (jax.nn.softmax(q @ k.swapaxes(-1, -2) / SIZE**0.5) @ v).swapaxes(1, 2)


def heads_in_batch(q, k, v):
    batch = len(q)
    q, k, v = (x.swapaxes(1, 2).reshape(batch * HEADS, -1, SIZE) for x in (q, k, v))
    out = jnp.einsum("bqk,bkd->bqd", jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", q, k) * SIZE**-0.5), v)
    return out.reshape(batch, HEADS, -1, SIZE).swapaxes(1, 2)


def keys_first(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bkhd,bqhd->kqbh", k, q / SIZE**0.5), axis=0)
    return jnp.einsum("bkhd,kqbh->bqhd", v, weights)


def grouped_and_capped(q, k, v):
    batch, length, shared = *q.shape[:2], k.shape[2]
    scores = jnp.einsum("btkgd,bskd->btkgs", q.reshape(batch, length, shared, -1, SIZE), k)
    scores = jnp.where(causal(q, k)[:, None], 2 * jnp.tanh(scores.reshape(batch, length, HEADS, -1) / 2), -1e30)
    weights = jax.nn.softmax(scores).reshape(batch, length, shared, -1, k.shape[1])
    return jnp.einsum("btkgs,bskd->btkgd", weights, v).reshape(q.shape)


def by_hand(scores):
    grown = jnp.exp(scores - scores.max(-1, keepdims=True))
    return grown / grown.sum(-1, keepdims=True)


def with_sink(scores):
    return jax.nn.softmax(jnp.concatenate([scores, jnp.ones((*scores.shape[:-1], 1))], -1))[..., :-1]


def relative(scores, q, k):
    """As T5: a learned table, looked up by distance."""
    distance = jnp.clip(jnp.arange(k.shape[1]) - jnp.arange(q.shape[1])[:, None], -1, 1) + 1
    return scores + jnp.take(q[0, 0].T, distance, axis=0).transpose(2, 0, 1)


def window(scores, q, k):
    """A part of a larger mask, at an offset that is known and at one that is not."""
    mask = jnp.tril(jnp.ones((q.shape[1] + 5, k.shape[1]), bool), -2)[1:]
    start = (q[0, 0, 0, 0] > 0).astype(int) + 1
    return jnp.where(jax.lax.dynamic_slice_in_dim(mask, start, q.shape[1]), scores, -1e9)


def earlier(scores):
    """The first query has no key."""
    return jax.nn.softmax(scores, where=jnp.tril(jnp.ones(scores.shape[-2:], bool), -1))


def linens(q, k, v):
    return nn.dot_product_attention(q, k, v, mask=jnp.tril(causal(q, k), -1)[None, None])


def with_dropout(q, k, v):
    return nn.dot_product_attention(q, k, v, dropout_rng=KEY, dropout_rate=0.3)


def jaxs(q, k, v):
    lengths = jnp.arange(len(q)) + 1
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=True, key_value_seq_lengths=lengths + 2, query_seq_lengths=lengths + 3
    )


plain = scoring(lambda scores, q, k: scores / SIZE**0.5)
masked = scoring(lambda scores, q, k: jnp.where(causal(q, k), scores, -jnp.inf))
STANDARD = {"plain": plain, "heads first": heads_first, "heads in batch": heads_in_batch, "keys first": keys_first}


# Each with how many heads share a key.
def dividing_last(q, k, v):
    """As MaxText has it: grouped heads, a soft cap, a window within segments, and the sum behind the values."""
    (batch, length), (keys, shared) = q.shape[:2], k.shape[1:3]
    scores = jnp.einsum("btkgd,bskd->bkgts", q.reshape(batch, length, shared, -1, SIZE), k)
    rows, columns = jnp.arange(length)[:, None], jnp.arange(keys)
    segments = (q[:, :, 0, :1] > 0) == (k[:, None, :, 0, 0] > 0)
    visible = segments & (columns <= rows) & (columns > rows - 4)
    scores = jnp.where(visible[:, None, None], 2 * jnp.tanh(scores / 2), -1e30).reshape(batch, HEADS, length, keys)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    out = jnp.einsum("bkgts,bskd->btkgd", weights.reshape(batch, shared, -1, length, keys), v).reshape(q.shape)
    return out / weights.sum(-1, keepdims=True).transpose(0, 2, 1, 3)


VARIANTS = {
    "dividing last": (dividing_last, 2),
    **{name: (fn, 1) for name, fn in STANDARD.items()},
    "grouped and capped": (grouped_and_capped, 2),
    "softmax by hand": (scoring(lambda scores, q, k: scores, by_hand), 1),
    "sink": (scoring(lambda scores, q, k: scores, with_sink), 1),
    "where": (scoring(lambda scores, q, k: scores, earlier), 1),
    "relative bias": (scoring(relative), 1),
    "window": (scoring(window), 1),
    "linen": (linens, 1),
    "jax": (jaxs, 2),
}


def merged(fn):
    """As a model goes on."""
    return lambda q, k, v: fn(q, k, v).reshape(*q.shape[:2], -1)


def with_gradients(fn, *args):
    def loss(*args):
        out = fn(*args)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(out)), out

    return on_host(jax.grad(loss, range(len(args)), has_aux=True), *args)


def assert_alike(got, expected, *args, tolerance=1e-4):
    """In values and gradients."""
    results = with_gradients(got, *args)
    assert_close(results, with_gradients(expected, *args), tolerance)
    assert all(np.isfinite(np.asarray(leaf, float)).all() for leaf in jax.tree.leaves(results))


def largest(fn, *args):
    """The most elements of any array in the program of its gradient."""

    def sizes(jaxpr):
        for eqn in jaxpr.eqns:
            yield from (np.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars)
            for inner in jax.tree.leaves(list(eqn.params.values())):
                yield from sizes(getattr(inner, "jaxpr", inner)) if hasattr(inner, "eqns") else ()

    return max(sizes(jax.make_jaxpr(jax.grad(lambda *args: fn(*args).sum()))(*args).jaxpr))
