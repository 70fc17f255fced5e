"""`flash_attention` against the function as it was written."""

import functools
import itertools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import attentions
from support.attentions import VARIANTS, arrays, assert_alike, causal, largest, masked, plain, scoring, with_gradients
from support.checks import KEY, assert_close, normal, randomised
from support.on_host import on_host

import yax_nb as yax

LONG = 512


def flashed(fn, *args, query="/*", block=3, **options):
    return yax.sub(query, yax.flash_attention(block, **options), yax.make_mox(fn)(*args))


@pytest.mark.parametrize("name", VARIANTS)
def test_it_computes_the_same_in_linear_memory(name):
    fn, shared = VARIANTS[name]
    args = arrays(keys=5, shared=shared)
    edited = flashed(fn, *args)
    assert yax.query("//flash_attention/scan/@length", edited) == (2,)
    assert_alike(edited, fn, *args)
    long = arrays(1, LONG, shared=shared)
    assert largest(edited, *long) < LONG**2 / 8 < LONG**2 <= largest(fn, *long)


@pytest.mark.parametrize(("length", "keys"), [(1, 5), (2, 1), (6, 5)])
def test_other_lengths(length, keys):
    fn, shared = VARIANTS["grouped and capped"]
    args = arrays(2, length, keys, shared)
    assert_close(on_host(flashed(fn, *arrays(shared=shared)), *args), on_host(fn, *args))


def test_in_bfloat16_the_sum_over_many_blocks_does_not_stall():
    def results(fn, *args):
        out, pull = jax.vjp(fn, *args)
        return out, *pull(jnp.ones_like(out))

    args = arrays(1, 1024, 4, dtype=jnp.bfloat16)
    ours = jax.jit(functools.partial(results, flashed(plain, *args, block=1)))(*args)
    exact = on_host(functools.partial(results, plain), *map(np.float32, args))
    for got, expected in zip(ours, exact, strict=True):
        assert got.dtype == jnp.bfloat16
        assert np.linalg.norm(np.float32(got) - expected) < 0.02 * np.linalg.norm(expected)


def by_mask(q, k, v, mask):
    return scoring(lambda scores, q, k: jnp.where(mask, scores, -1e9))(q, k, v)


def carrying(q, k, v, mask):
    """As the blocks of T5, each step returns the mask that it was given."""
    step = jax.checkpoint(lambda carry, _: ((by_mask(carry[0], k, v, carry[1]), carry[1]), None))
    return jax.lax.scan(step, (q, mask), length=2)[0][0]


ENCLOSED = {
    "scan": lambda q, k, v, mask: jax.lax.scan(lambda q, _: (by_mask(q, k, v, mask), None), q, length=2)[0],
    "remat": lambda q, k, v, mask: jax.checkpoint(by_mask)(jax.checkpoint(by_mask)(q, k, v, mask), k, v, mask),
    "carry": carrying,
    "jit": lambda *args: jax.jit(by_mask)(*args),
    "cond": lambda q, *rest: jax.lax.cond(q.sum() > 0, by_mask, lambda q, *rest: by_mask(-q, *rest), q, *rest),
    "vmap": lambda q, k, v, mask: jax.vmap(by_mask, (0, None, None, None))(jnp.stack([q, -q]), k, v, mask)[1],
}


@pytest.mark.parametrize("name", ENCLOSED)
def test_a_mask_from_outside_a_transform_moves_into_the_blocks(name):
    def fn(q, k, v):
        return ENCLOSED[name](q, k, v, (jax.checkpoint(causal) if name == "remat" else causal)(q, k))

    edited = flashed(fn, *arrays(keys=5))
    assert_alike(edited, fn, *arrays(keys=5))
    assert largest(edited, *arrays(1, LONG)) < LONG**2 / 8


def returns_weights(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights


MASK = causal(*arrays(keys=5)[:2])


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (attentions.with_dropout, "dropout"),
        (returns_weights, "weights are returned"),
        (functools.partial(by_mask, mask=MASK), "an argument, a constant"),
        (scoring(lambda scores, q, k: scores + jnp.cumsum(causal(q, k), 0)), "a few rows at a time"),
        (lambda q, k, v: (by_mask(q, k, v, mask := causal(q, k)), 1.0 * mask), "mask or bias is returned"),
    ],
)
def test_it_says_what_stays_quadratic(fn, cause):
    with pytest.warns(yax.YaxWarning, match=f"stays quadratic.*{cause}"):
        edited = flashed(fn, *arrays(keys=5))
    assert_alike(edited, fn, *arrays(keys=5))


@jax.custom_vjp
def straight(x):
    return jnp.round(x)


straight.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda q, k, v: q + k, "no softmax"),
        (lambda q, k, v: jax.nn.softmax(q) * v, "its scores come from an argument"),
        (scoring(lambda s, q, k: s, functools.partial(jax.nn.softmax, axis=-2)), "weights go to `dot_general`"),
        (scoring(lambda s, q, k: s - s.mean(-2, keepdims=True)), "mixes the queries"),
        (scoring(lambda s, q, k: jnp.cumsum(s, -2)), "`cumsum` between its products"),
        (scoring(lambda s, q, k: straight(s)), "come from `straight`"),
        (jax.grad(lambda q, k, v: plain(q, k, v).sum()), "differentiated already"),
    ],
)
def test_what_is_no_attention_is_refused(fn, cause):
    with pytest.raises(yax.EditError, match=f"finds no attention.*{cause}"):
        flashed(fn, *arrays())


def test_two_dense_layers_are_no_attention():
    model, x = nn.Sequential([nn.Dense(5), nn.softmax, nn.Dense(2)]), normal(6, 3)
    mox = yax.make_mox(model)(x)
    with pytest.raises(yax.EditError, match="both of its products take a weight"):
        yax.sub("/*", yax.flash_attention(), mox)
    assert yax.sub("/*", yax.flash_attention(), mox, missing_ok=True) is mox


def test_it_says_which_attention_it_leaves():
    def fn(q, k, v):
        return plain(scoring(lambda s, q, k: jnp.cumsum(s, -2))(q, k, v), k, v)

    with pytest.warns(yax.YaxWarning, match=r"leaves an attention as it is.*cumsum"):
        assert len(yax.query("//flash_attention", flashed(fn, *arrays()))) == 1


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, bias):
        return x + nn.MultiHeadAttention(2, attention_fn=functools.partial(nn.dot_product_attention, bias=bias))(
            x
        ), None


class Biased(nn.Module):
    """As T5, its layers share one bias."""

    scan: bool = False

    @nn.compact
    def __call__(self, x):
        at = jnp.arange(x.shape[1])
        bias = nn.Embed(3, 2, name="distances")(jnp.clip(at[:, None] - at, 0, 2)).transpose(2, 0, 1)[None]
        if self.scan:
            lifts = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "in_axes": nn.broadcast}
            return nn.scan(nn.remat(Layer), **lifts, length=2)(name="layers")(x, bias)[0]
        return Layer(name="second")(Layer(name="first")(x, bias)[0], bias)[0]


X = normal(2, 7, 4)


@functools.cache
def biased(scan=False):
    model = Biased(scan)
    variables = on_host(model.init, KEY, X)
    return model, variables, yax.make_mox(model.apply)(variables, X)


@pytest.mark.parametrize("scan", [False, True])
def test_a_shared_bias_moves_into_each_layer_with_its_module(scan):
    model, variables, mox = biased(scan)
    edited = yax.sub("//MultiHeadAttention", yax.flash_attention(3), mox)
    assert_alike(edited, model.apply, variables, X)
    assert largest(edited, variables, normal(1, LONG, 4)) < LONG**2 / 8
    assert list(yax.split("//flash_attention//Embed", edited, variables)[0]["params"]) == ["distances"]
    assert edited.attrs["num_params"] == mox.attrs["num_params"]


def test_only_the_selection_is_edited():
    model, variables, mox = biased()
    with pytest.warns(yax.YaxWarning, match="bias is returned or used elsewhere"):
        edited = yax.sub("//Layer[@name='second']", yax.flash_attention(3), mox)
    assert yax.query("//flash_attention/@path", edited) == ("second/MultiHeadAttention_0",)
    assert_alike(edited, model.apply, variables, X)


def test_one_call_of_a_function_is_selected():
    def fn(q, k, v):
        return jax.nn.dot_product_attention(jax.nn.dot_product_attention(q, k, v), k, v)

    args = arrays(keys=5)
    edited = flashed(fn, *args, query="(//dot_product_attention)[2]")
    assert yax.query("//flash_attention", edited) == yax.query("(//dot_product_attention)[2]/flash_attention", edited)
    assert len(yax.query("//flash_attention", edited)) == len(yax.query("//softmax", edited)) == 1
    assert_close(on_host(edited, *args), on_host(fn, *args))


def test_quantize_and_lora_on_top_are_saved_replayed_and_merged(tmp_path):
    model, variables, mox = biased()
    small = yax.sub("/*", yax.flash_attention(3), mox)
    small = yax.sub("//*[@name='value']", yax.quantize(8), small)
    table = yax.sub("//Embed", yax.quantize(8), small)
    assert largest(lambda x: table(yax.migrate(table, variables), x), normal(1, LONG, 4)) < LONG**2 / 8
    small = yax.sub("//*[@name='value']", yax.lora(2), small)
    adapters = randomised(yax.split("//*[@added]", small, on_host(lambda w: yax.migrate(small, w), variables))[0])
    yax.save(tmp_path / "tuned", small, adapters)
    loaded, weights = yax.load(tmp_path / "tuned", mox, variables)
    again = yax.replay(loaded, yax.make_mox(lambda *args: -model.apply(*args))(variables, X))
    assert len(yax.query("//flash_attention", again)) == 2
    merged = on_host(lambda w: yax.merge(loaded, w), weights)
    assert not np.allclose(on_host(model.apply, merged, X), on_host(model.apply, variables, X), atol=0.05)
    assert_close(-on_host(again, weights, X), on_host(model.apply, merged, X), 1e-4)


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
def test_it_goes_with_roll_remat_and_cast(order):
    model, variables, edited = biased()
    others = [("//Layer", yax.roll()), ("//Layer", yax.remat())]
    for query, recipe in itertools.chain(*[[("/*", yax.flash_attention(3))], others][::order]):
        edited = yax.sub(query, recipe, edited)
    stacked = on_host(lambda w: yax.migrate(edited, w), variables)
    (grads, x_grad), out = with_gradients(edited, stacked, X)
    unstacked = on_host(lambda w: yax.merge(edited, w), grads)
    assert_close(((unstacked, x_grad), out), with_gradients(model.apply, variables, X), 1e-4)
    low = yax.sub("//Biased", yax.cast(jnp.bfloat16), edited)
    assert set(yax.query("//scan//flash_attention//dot_general/@out_dtype", low)) == {"bfloat16"}
    assert largest(low, stacked, normal(1, LONG, 4)) < LONG**2 / 8


def test_it_is_replayed_on_a_gradient_and_pickled():
    model, variables, mox = biased()
    edited = pickle.loads(pickle.dumps(yax.sub("/*", yax.flash_attention(3), mox)))
    assert repr(edited.edits) == "(yax.sub('/*', yax.flash_attention(block=3), mox),)"
    gradient = jax.grad(lambda variables, x: jnp.sin(model.apply(variables, x)).sum())
    step = yax.replay(edited, yax.make_mox(gradient)(variables, X))
    assert_close(on_host(step, variables, X), on_host(gradient, variables, X), 1e-4)
    assert yax.query("//flash_attention", step) and not yax.query("//softmax", step, missing_ok=True)


def test_edits_of_what_it_has_moved_come_first():
    _, variables, mox = biased()
    sharper = yax.wrap(lambda f, x, **options: f(2 * x, **options))
    first = yax.sub("//softmax", sharper, mox)
    edited = yax.sub("/*", yax.flash_attention(3), first)
    assert_close(on_host(edited, variables, X), on_host(first, variables, X))
    with pytest.raises(yax.EditError, match="Make this edit first"):
        yax.sub("//exp", yax.call(jnp.exp2), edited)
    doubled = yax.wrap(lambda f, x: 2 * f(x))
    later, expected = (yax.sub("//Embed", doubled, each) for each in (edited, first))
    assert_close(on_host(later, variables, X), on_host(expected, variables, X))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_shardings_are_kept_but_for_that_of_the_queries(kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2)
    q, k, v = arrays(length=6, keys=5)
    expected = on_host(masked, q, k, v)
    with jax.set_mesh(mesh):
        args = jax.device_put((q, k, v), jax.P("a", None, "b"))
        out = jax.jit(flashed(masked, *args))(*args)
        assert out.sharding.is_equivalent_to(args[0].sharding, 4)
        args = jax.device_put((q, k, v), (jax.P("a", "b"), jax.P("a"), jax.P("a")))
        with pytest.warns(yax.YaxWarning, match="does not keep them split"):
            edited = flashed(masked, *args)
        assert_close([out, jax.jit(edited)(*args)], [expected] * 2)


def test_a_softmax_with_the_users_own_rule_is_not_taken_for_jaxs():
    @jax.custom_gradient
    def softmax(scores):
        return jax.nn.softmax(scores), lambda gradient: gradient

    with pytest.raises(yax.EditError, match="finds no attention"):
        flashed(scoring(lambda scores, q, k: scores, softmax), *arrays())


def hiding(visible, fill=-1e30, then=lambda scores: scores):
    """An attention whose mask is `visible(query, key, q)`, of the positions."""

    def mask(scores, q, k):
        return then(jnp.where(visible(jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1]), q), scores, fill))

    return scoring(mask)


# Each with the share of the blocks that it needs.
FIXED_MASKS = {
    "causal": (masked, 5 / 8),
    "jax": (functools.partial(jax.nn.dot_product_attention, is_causal=True), 5 / 8),
    "linen": (lambda q, k, v: nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(q[..., 0, 0])), 5 / 8),
    "window": (hiding(lambda i, j, _: abs(i - j) < 3, -jnp.inf), 7 / 16),
    "added": (scoring(lambda scores, q, k: scores + jnp.where(causal(q, k), 0, -1e9)), 5 / 8),
    "a query with no key": (hiding(lambda i, j, _: j < i), 1),
    "padding": (hiding(lambda i, j, q: (j <= i) & (q[0, :, 0, 0] > 0)), 1),
    "a soft mask": (hiding(lambda i, j, _: j <= i, -3.0), 1),
    "capped after the mask": (hiding(lambda i, j, _: j <= i, then=jnp.tanh), 1),
    "summed along the keys": (
        hiding(lambda i, j, _: j <= i, then=lambda x: x + jnp.tanh(jnp.tanh(x).mean(-1, keepdims=True) * jnp.tanh(x))),
        1,
    ),
}


@pytest.mark.parametrize("name", FIXED_MASKS)
def test_it_leaves_out_the_blocks_that_a_fixed_mask_hides(name):
    (fn, share), args = FIXED_MASKS[name], arrays(1, 16)
    mox = yax.make_mox(fn)(*args)
    edited = yax.sub("/*", yax.flash_attention(2), mox)
    assert_alike(edited, fn, *args)
    ours, whole = (yax.query("sum(//dot_general/@flops)", each) for each in (edited, mox))
    assert ours == share * whole
    if name in ("window", "jax"):
        assert_close(on_host(edited, *arrays(1, 19, 23)), on_host(fn, *arrays(1, 19, 23)))


@pytest.mark.parametrize("options", [{"block": 0}, {"block": 2.0}, {"implementation": "triton"}])
def test_bad_arguments(options):
    with pytest.raises(yax.EditError, match=f"`{min(options)}` is"):
        yax.flash_attention(**options)


def test_it_takes_no_iterations():
    with pytest.raises(yax.EditError, match="Leave out `iterations`"):
        yax.sub("//Layer", yax.flash_attention(), biased(True)[2], iterations=0)
