"""The call that `flash_attention` makes for cuDNN, with XLA's attention in the kernel's place."""

import functools

import jax
import jax.numpy as jnp
import pytest
from support import attentions
from support.attentions import VARIANTS, arrays, assert_alike, causal, masked, plain, scoring

import yax_nb as yax

REAL = jax.nn.dot_product_attention


def flashed(fn, *args):
    return yax.sub("/*", yax.flash_attention(implementation="cudnn"), yax.make_mox(fn)(*args))


@pytest.fixture
def kernel(monkeypatch):
    """Notes what it is asked: whether it is causal, the window, and the shape of the mask."""
    calls = set()

    def attend(*args, implementation, mask=None, **options):
        assert implementation == "cudnn"
        calls.add((options["is_causal"], options["local_window_size"], None if mask is None else mask.shape))
        return REAL(*args, mask=mask, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", attend)
    return calls


def grouped(q, k, v, order="kg"):
    q = q.reshape(*q.shape[:2], 2, 2, -1)
    weights = jax.nn.softmax(jnp.einsum(f"bt{order}d,bskd->bkgts", q, k))
    return jnp.einsum(f"bkgts,bskd->bt{order}d", weights, v).reshape(*q.shape[:2], -1)


def is_real(k):
    """Padding that depends on an argument. The first key is padding, so the first query may see none."""
    return (k[:, None, None, :, 0, 0] > 0) & (k[0, :, 0, 0] != k[0, 0, 0, 0])


def padded(scores, q, k):
    return jnp.where(causal(q, k) & is_real(k), scores / 2, -1e30)


def two_fills(scores, q, k):
    return jnp.where(is_real(k), jnp.where(causal(q, k), scores, -1e9), -1e30)


def padded_groups(q, k, v):
    return REAL(q, k, v, mask=is_real(k), is_causal=True, local_window_size=(2, 0))


MASK = (2, 1, 7, 7)
CALLS = {
    "causal": (masked, 1, (True, None, None)),
    "keys first": (attentions.keys_first, 1, (False, None, None)),
    "grouped": (grouped, 2, (False, None, None)),
    "window": (functools.partial(REAL, is_causal=True, local_window_size=(2, 0)), 2, (True, (2, 0), None)),
    "a window both ways": (functools.partial(REAL, local_window_size=(2, 1)), 1, (False, None, MASK)),
    "padding": (scoring(padded), 1, (True, None, MASK)),
    "added padding": (
        scoring(lambda s, q, k: s + jnp.where(k[:, None, None, :, 0, 0] > -1, 0, -1e30)),
        1,
        (False, None, MASK),
    ),
    "padded groups": (padded_groups, 2, (True, (2, 0), MASK)),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_is_the_standard_call(kernel, name):
    fn, shared, expected = CALLS[name]
    args = arrays(keys=7, shared=shared)
    assert_alike(flashed(fn, *args), fn, *args)
    assert kernel == {expected}


def test_a_million_tokens_need_nothing_quadratic(kernel):
    flashed(masked, *[jax.ShapeDtypeStruct((1, 2**20, 4, 3), jnp.float32)] * 3)
    assert kernel == {(True, None, None)}


@pytest.mark.parametrize(
    ("fn", "shared", "cause"),
    [
        (attentions.grouped_and_capped, 2, "no `tanh`"),
        (scoring(lambda scores, q, k: 2 * jnp.log(jax.nn.softmax(scores))), 1, "several softmaxes"),
        (scoring(lambda scores, q, k: jnp.float32(scores.astype(jnp.float8_e5m2))), 1, "rounds to float8"),
        (attentions.with_dropout, 1, "between the products"),
        (VARIANTS["relative bias"][0], 1, "no bias but a mask"),
        (functools.partial(grouped, order="gk"), 2, "heads are not laid out"),
        (scoring(lambda s, q, k: jnp.where(k[..., 0].mT[:, :, None] > 0, s, -1e30)), 1, "may differ between heads"),
        (scoring(lambda s, q, k: jnp.where(causal(q, k), s, -3.0)), 1, "no `select_n`"),
        (scoring(two_fills), 1, "different scores"),
    ],
)
def test_it_is_refused_where_it_is_not_exact(kernel, fn, shared, cause):
    with pytest.raises(yax.EditError, match=f"cuDNN cannot.*{cause}"):
        flashed(fn, *arrays(keys=5, shared=shared))


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="cuDNN may be there")
def test_it_is_refused_where_it_is_absent():
    with pytest.raises(yax.EditError, match=r"cuDNN cannot.*Leave out `implementation`"):
        flashed(plain, *arrays(dtype=jnp.bfloat16))
