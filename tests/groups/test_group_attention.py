"""`group("attention")`: one layout, whatever the model's."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.attentions import HEADS, SIZE, STANDARD, VARIANTS, arrays, assert_alike, masked, merged, plain, scoring
from support.checks import KEY, assert_close, normal
from support.on_host import on_host

import yax_nb as yax


def grouped(fn, *args):
    return yax.group("attention", yax.make_mox(fn)(*args))


def without_head(f, *args, **kwargs):
    return f(*args, **kwargs) * (np.arange(HEADS) != 1)[:, None]


@pytest.mark.parametrize("name", VARIANTS)
def test_the_node_has_one_layout(name):
    fn, shared = VARIANTS[name]
    seen = []

    def spy(f, q, k, v, **others):
        seen.append([x.shape for x in (q, k, v)])
        return without_head(f, q, k, 2 * v, **others)

    args = arrays(keys=5, shared=shared)
    mox = grouped(merged(fn), *args)
    assert yax.query("//attention/@out_shape", mox) == ((2, 7, HEADS, SIZE),)
    assert len(yax.query("//attention//softmax", mox, missing_ok=True)) == (
        name not in ("softmax by hand", "dividing last")
    )
    edited = yax.sub("//attention", yax.wrap(spy), mox)
    by_hand = merged(lambda q, k, v: without_head(fn, q, k, 2 * v))
    assert_close(on_host(edited, *args), on_host(by_hand, *args))
    for sizes in [(1, 4, 4), (3, 1, 5), (1, 1, 1)]:
        args = arrays(*sizes, shared=shared)
        assert jax.eval_shape(edited, *args).shape == jax.eval_shape(by_hand, *args).shape
        assert seen[-1] == [x.shape for x in args]


@pytest.mark.parametrize("name", STANDARD)
def test_scaled_attention_can_be_replaced_by_jaxs(name):
    args = arrays(keys=5)
    edited = yax.sub("//attention", yax.call(jax.nn.dot_product_attention), grouped(merged(STANDARD[name]), *args))
    assert_close(on_host(edited, *args), on_host(merged(plain), *args))


@pytest.mark.parametrize("fn", [masked, scoring(lambda scores, q, k: jnp.tanh(scores)), VARIANTS["jax"][0]])
def test_a_replacement_that_would_lose_the_mask_or_cap_is_refused(fn):
    with pytest.raises(yax.EditError, match=r"score_inputs.*would not be told"):
        yax.sub("//attention", yax.call(lambda q, k, v: q), grouped(fn, *arrays(keys=5)))


def in_groups(queries, result):
    """Six query heads as (k)ey heads and their (g)roups, in these orders."""

    def attend(q, k, v):
        split = q.reshape(2, 3, *({"k": 2, "g": 3}[axis] for axis in queries), 4)
        weights = jax.nn.softmax(jnp.einsum(f"bt{queries}d,bskd->bkgts", split, k) / 2)
        return jnp.einsum(f"bkgts,bskd->bt{result}d", weights, v).reshape(2, 3, -1)

    return attend, normal(2, 3, 6, 4), normal(2, 5, 2, 4, seed=2), normal(2, 5, 2, 4, seed=3)


def test_neighbours_that_share_a_key_head_can_be_replaced():
    attend, *args = in_groups("kg", "kg")
    edited = yax.sub("//attention", yax.call(jax.nn.dot_product_attention), grouped(attend, *args))
    assert_close(on_host(edited, *args), on_host(attend, *args))


@pytest.mark.parametrize("orders", [("gk", "gk"), ("gk", "kg"), ("kg", "gk")], ids=str)
def test_interleaved_heads_are_refused_with_a_fix(orders):
    attend, *args = in_groups(*orders)
    mox = grouped(attend, *args)
    for recipe in (yax.call(jax.nn.dot_product_attention), yax.wrap(without_head)):
        with pytest.raises(yax.EditError, match="interleaves its heads"):
            yax.sub("//attention", recipe, mox)
    edited = yax.sub("//attention", yax.patch(0, at=np.s_[..., 1, :]), mox)
    assert_close(on_host(edited, *args), on_host(attend, *args) * (np.arange(24) // 4 != 1))


def test_one_array_as_query_key_and_value_is_three_arguments():
    x = arrays()[0]
    edited = yax.sub("//attention", yax.wrap(lambda f, q, k, v: f(q, -k, 2 * v)), grouped(lambda x: plain(x, x, x), x))
    assert_alike(edited, lambda x: plain(x, -x, 2 * x), x)


def with_weights(q, k, v, softmax=jax.nn.softmax):
    weights = softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
    entropy = (weights * jnp.log(weights)).sum()
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v), entropy


@pytest.mark.parametrize(
    ("query", "recipe", "by_hand"),
    [
        ("//attention", yax.remat(), with_weights),
        ("//attention", yax.skip(), lambda q, k, v: (q, with_weights(q, k, v)[1])),
        ("//attention//softmax", yax.call(jax.nn.sigmoid), lambda *args: with_weights(*args, jax.nn.sigmoid)),
    ],
)
def test_weights_that_are_used_outside_still_get_there(query, recipe, by_hand):
    args = arrays(keys=5)
    assert_alike(yax.sub(query, recipe, grouped(with_weights, *args)), by_hand, *args)


def test_some_iterations_of_a_scan_are_edited():
    def fn(q, k, v):
        return jax.lax.scan(lambda q, _: with_weights(q, k, v), q, length=2)

    args = arrays(keys=5)
    out, entropies = on_host(yax.sub("//attention", yax.skip(), grouped(fn, *args), iterations=0), *args)
    assert_close((out, entropies[1]), on_host(with_weights, *args), 1e-4)


def test_a_later_edit_of_the_softmax_is_told_its_axis():
    fn, args = STANDARD["keys first"], arrays(keys=5)
    edited = yax.sub("//attention//softmax", yax.call(lambda x, axis: jax.nn.softmax(2 * x, axis)), grouped(fn, *args))
    assert_close(on_host(edited, *args), on_host(lambda q, k, v: fn(2 * q, k, v), *args))


def test_the_weights_are_captured():
    q, k, v = arrays(keys=5)
    _, values = yax.capture("//attention//softmax", grouped(plain, q, k, v))(q, k, v)
    grown = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / SIZE**0.5)
    np.testing.assert_allclose(*values.values(), grown / grown.sum(-1, keepdims=True), 1e-5)


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x):
        weights = nn.Dropout(0.5, deterministic=False)(jax.nn.softmax(x @ x.swapaxes(1, 2)))
        self.sow("intermediates", "weights", weights)
        return weights @ nn.Dense(3)(x)


def test_a_module_between_the_products_is_inside_and_one_beside_them_is_not():
    x = normal(2, 5, 3)
    variables = on_host(lambda: {"params": Dropping().init(KEY, x)["params"]})

    def apply(variables, x):
        return Dropping().apply(variables, x, rngs={"dropout": KEY}, mutable="intermediates")

    mox = grouped(apply, variables, x)
    assert yax.query("//attention/module_call/@type", mox) == ("Dropout",)
    assert yax.query("//attention/@out_shape", mox) == ((2, 5, 1, 3),)
    edited = yax.sub("//attention", yax.remat(), mox)
    assert_close(on_host(edited, variables, x), on_host(apply, variables, x))
    with pytest.raises(yax.EditError, match="would be lost"):
        yax.sub("//Dropout", yax.call(lambda x: jnp.cumsum(x, 1)), edited)


def test_other_types_are_refused():
    with pytest.raises(yax.EditError, match="Edit the module that holds it"):
        yax.sub("//attention", yax.cast(jnp.bfloat16), grouped(plain, *arrays()))
    with pytest.raises(yax.EditError, match="traced for the old type"):
        yax.sub("//attention", yax.call(lambda q, k, v: q[:1]), grouped(plain, *arrays()), resize=True)


def test_it_goes_with_flash_attention():
    args, flash, halved = arrays(keys=5), yax.flash_attention(3), yax.wrap(lambda f, q, k, v: f(q, k, v) / 2)
    mox = yax.make_mox(masked)(*args)
    first = yax.sub("//attention", flash, yax.group("attention", mox))
    edited = yax.sub("//attention", halved, first)
    assert yax.query("//attention/flash_attention", edited) and not yax.query("//softmax", edited, missing_ok=True)
    assert_close(on_host(edited, *args), on_host(masked, *args) / 2)
    with pytest.raises(yax.EditError, match="within `flash_attention`"):
        yax.sub("/*", flash, first)
