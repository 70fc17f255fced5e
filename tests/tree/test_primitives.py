"""A primitive that changes nothing is harmless to every pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

import yax_nb as yax

IDENTITIES = pytest.mark.parametrize("same", [jnp.array, lambda x: checkpoint_name(x, "kept")], ids=["copy", "name"])
Q, K, V = jax.random.normal(jax.random.key(0), (3, 2, 8, 2, 4))


@IDENTITIES
def test_a_function_with_one_still_treats_each_element_alone(same):
    mox = yax.make_mox(jax.vmap(lambda row: jnp.tanh(row) + 1))(Q)
    edited = yax.sub("//tanh", yax.call(lambda row: same(jnp.sin(row))), mox)
    np.testing.assert_allclose(edited(Q), jnp.sin(Q) + 1, atol=1e-5)


@IDENTITIES
def test_an_attention_with_one_is_still_plain(same):
    def attend(q, k, v):
        scores = same(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)

    grouped = yax.group("attention", yax.make_mox(attend)(Q, K, V))
    edited = yax.sub("//attention", yax.call(lambda q, k, v: jax.nn.dot_product_attention(q, k, v)), grouped)
    np.testing.assert_allclose(edited(Q, K, V), attend(Q, K, V), atol=1e-5)
