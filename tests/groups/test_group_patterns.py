"""`group` with a function, with and without examples, and with scopes."""

import functools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.attentions import assert_alike
from support.checks import KEY, assert_close, normal
from support.on_host import on_host

import yax_nb as yax

X, W = normal(3, 4, 4), normal(4, seed=2)
EXAMPLES = jax.ShapeDtypeStruct((2, 9), jnp.float32), jax.ShapeDtypeStruct((9,), jnp.float32)


def rms(x, scale):
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * scale


def other(x, scale):
    return jnp.sin(x) + 2 * scale


def grouped(pattern, fn, *examples, **options):
    return yax.group(pattern, yax.make_mox(fn)(X, W), *examples, **options)


def interleaved(x, w):
    square = x * x
    later = jnp.cos(w)
    return jax.lax.rsqrt(square.mean(-1)[..., None] + 1e-6) * (later * x)


# Each with the same model, written with `norm` for the pattern.
SPELLINGS = {
    "as it is": (rms, lambda norm, x, w: norm(x, w)),
    "divided": (lambda x, w: w * (x / jnp.sqrt(1e-6 + jnp.square(x).sum(2)[..., None] * 0.25)), None),
    "a power": (lambda x, w: (jnp.mean(x * x, -1).reshape(3, 4, 1) + 1e-6) ** -0.5 * x * w[None, None], None),
    "jitted in parts": (lambda x, w: jax.jit(jnp.multiply)(w, jax.jit(lambda x: rms(x, 1))(x)), None),
    "interleaved": (interleaved, lambda norm, x, w: norm(x, jnp.cos(w))),
    "of products": (lambda x, w: rms(2 * x * w, w * jnp.cos(w)), lambda norm, x, w: norm(2 * x * w, w * jnp.cos(w))),
    "twice": (lambda x, w: rms(x + rms(x, w), w), lambda norm, x, w: norm(x + norm(x, w), w)),
    "scanned": (
        lambda x, w: jax.lax.scan(jax.checkpoint(lambda c, x: (c + rms(x, w), None)), x[0], x)[0],
        lambda norm, x, w: x[0] + norm(x, w).sum(0),
    ),
    "mapped": (jax.vmap(rms, (0, None)), None),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_examples_find_what_computes_the_same(name):
    fn, by_hand = SPELLINGS[name]
    edited = yax.sub("//rms", yax.call(other), grouped(rms, fn, *EXAMPLES))
    assert_close(on_host(edited, X, W), on_host(functools.partial(by_hand, other) if by_hand else other, X, W))


def test_an_occurrence_is_found_at_other_shapes_and_dtypes():
    mox = grouped(rms, interleaved, *EXAMPLES)
    assert_alike(mox, interleaved, X, W)
    x, w = normal(1, 5).astype(jnp.float16), normal(5).astype(jnp.float16)
    mox = yax.sub("//rms", yax.call(other), grouped(rms, rms, *EXAMPLES))
    assert_close(on_host(mox, x, w), other(x, w), 1e-2)


@jax.custom_jvp
def clipped(x):
    return x


clipped.defjvp(lambda xs, ts: (xs[0], jnp.zeros_like(ts[0])))


def varied(x, w, eps=1e-6, axis=-1, keepdims=True, step=lambda x: x, y=None):
    return x * jax.lax.rsqrt(step(jnp.mean((x if y is None else y) ** 2, axis, keepdims=keepdims)) + eps) * w


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (functools.partial(varied, eps=1e-5), "the pattern has 1e-06 where the model has 1e-05"),
        (functools.partial(varied, eps=1.001e-6), "where the model has 1.001e-06"),
        (functools.partial(varied, axis=1), r"axes=\(2,\).* where the model has .*axes=\(1,\)"),
        (lambda x, w: varied(x[0], w, keepdims=False), "nearest miss"),
        (functools.partial(varied, step=jnp.negative), "other signs"),
        (functools.partial(varied, step=lambda x: x.astype(jnp.float16).astype(x.dtype)), "float16"),
        (functools.partial(varied, step=jax.lax.stop_gradient), "`reduce_sum` where the model has `stop_gradient`"),
        (functools.partial(varied, step=clipped), "`reduce_sum` where the model has `custom_jvp_call`"),
        (lambda x, w: varied(x, w, y=x.swapaxes(1, 2)), "other signs, factors or axes"),
        (lambda x, w: (x * (r := jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6)) * w, r), "`rsqrt` is returned"),
        (lambda x, w: jnp.tanh(x), "Nothing in the trace ends in"),
    ],
)
def test_what_computes_something_else_is_a_miss(fn, cause):
    with pytest.raises(yax.EditError, match=f"finds no `rms`.*{cause}"):
        grouped(rms, fn, *EXAMPLES)


def test_an_edit_is_not_lost_where_other_shapes_miss():
    def fixed(x, w):
        return x * jax.lax.rsqrt((x**2).sum(-1, keepdims=True) / 4 + 1e-6) * w

    mox, wide = grouped(rms, fixed, *EXAMPLES), (normal(2, 5), normal(5))
    assert_close(on_host(mox, *wide), fixed(*wide))
    with pytest.raises(yax.EditError, match=r"would be lost|matches nothing"):
        yax.sub("//rms", yax.call(other), mox)(*wide)


def test_a_library_norm_and_a_product_in_another_spelling_are_found():
    model = nn.Sequential([nn.RMSNorm(), nn.Dense(2), nn.relu])
    mox = yax.group(rms, yax.make_mox(model)(X), *EXAMPLES)
    assert yax.query("//rms/../@type", mox) == ("RMSNorm",)

    def layer(x, w, b):
        return jnp.maximum(b + jnp.einsum("io,...i->...o", w, x), 0)

    mox = yax.group(layer, mox, normal(2, 3), normal(3, 5), normal(5))
    assert yax.query("//layer/*/@name", mox) == ("layers_1", "relu")


def test_a_pattern_may_have_several_results_and_static_arguments():
    def turn(x, y, angle):
        return x * jnp.cos(angle) - y * jnp.sin(angle), x * jnp.sin(angle) + y * jnp.cos(angle)

    def fn(x, w, turn=turn):
        first, second = turn(jnp.tanh(x), w, 0.5)
        return first * jnp.exp(second) + turn(x, w, 0.7)[0]

    mox = grouped(turn, fn, W, W, 0.5)
    edited = yax.sub("//turn", yax.wrap(lambda f, x, y, angle: f(x, 2 * y, angle)), mox)
    assert_close(edited(X, W), fn(X, W, lambda x, y, angle: turn(x, y * (1 + (angle == 0.5)), angle)))


class Pooled(nn.Module):
    pool: object = nn.max_pool

    @nn.compact
    def __call__(self, x):
        return self.pool(nn.relu(x), (2,), strides=(2,))


def test_a_replacement_gets_a_functions_call():
    mox = yax.group(nn.max_pool, yax.make_mox(Pooled().apply)({}, X))
    assert_close(yax.sub("//max_pool", yax.call(nn.avg_pool), mox)({}, X), Pooled(nn.avg_pool).apply({}, X))
    wider = yax.sub("//max_pool", yax.wrap(lambda f, x: f(x, window_shape=(3,), padding="SAME")), mox)
    assert_close(wider({}, X), nn.max_pool(nn.relu(X), (3,), (2,), "SAME"))
    with pytest.raises(yax.EditError, match=r"window_shape=.*would not be told"):
        yax.sub("//max_pool", yax.call(lambda x: x[:, ::2]), mox)
    assert "def max_pool" in str(yax.source(yax.query("//max_pool", mox)[0]))


def centred(x, axis=0):
    return jax.nn.softmax(x - x.mean(axis), axis)


def outer(x, w):
    return centred(x * w)


def test_calls_nest_in_any_order_and_keep_earlier_and_later_edits():
    def fn(x, w):
        return outer(x, w) + centred(x)

    mox, logs = yax.make_mox(fn)(X, W), yax.call(jax.nn.log_softmax)
    first = yax.sub("//outer//softmax", logs, yax.group(centred, yax.group(outer, mox)))
    second = yax.group(outer, yax.group(centred, yax.sub("(//softmax)[1]", logs, mox)))
    for edited in (first, second):
        assert [len(yax.query(query, edited)) for query in ("//centred", "//outer/centred/log_softmax")] == [2, 1]
        assert_close(edited(X, W), jax.nn.log_softmax(X * W - (X * W).mean(0), 0) + centred(X))
    assert_close(yax.sub("(//centred)[2]", yax.skip(), first)(X, W) - X, first(X, W) - centred(X))


def test_a_call_under_its_callers_vmap_is_handed_one_example():
    mox = grouped(centred, lambda x, w: jax.vmap(centred, 1)(x))
    edited = yax.sub("//centred", yax.call(lambda x: jnp.cumsum(x, 0)), mox)
    assert_close((mox(X, W), edited(X, W)), (jax.vmap(centred, 1)(X), jnp.cumsum(X, 0).swapaxes(0, 1)))


def test_a_call_that_cannot_be_told_from_its_argument_is_not_edited():
    def both(x):
        return x, jnp.sin(x)

    mox = grouped(both, lambda x, w: sum(both(x)) * x)
    assert_close(mox(X, W), sum(both(X)) * X)
    with pytest.raises(yax.EditError, match="returns an argument"):
        yax.sub("//both", yax.call(lambda x: (-x, x)), mox)


def scoped(x, w, act=jnp.tanh):
    for _ in range(2):
        with jax.named_scope("block"):
            with jax.named_scope("act"):
                y = act(x)
            x = x + jnp.einsum("bij,j->bij", y, w)
    with jax.named_scope("loop"):
        return jax.lax.scan(lambda c, x: (c + jax.named_scope("act")(act)(x), None), x[0], x)[0]


def test_scopes_make_a_tree():
    mox = grouped("scopes", scoped)
    assert yax.query("/*/*/@name", mox) == ("block", "block", "loop")
    assert yax.query("//act/@scope", mox) == ("block/act", "block/act", "loop/act")
    assert_alike(yax.sub("//act", yax.call(jnp.sin), mox), functools.partial(scoped, act=jnp.sin), X, W)
    _, values = yax.capture("(//act)[1]", mox)(X, W)
    assert_close(*values.values(), jnp.tanh(X))


def test_the_views_show_groups():
    plain = yax.make_mox(scoped)(X, W)
    mox = yax.group("scopes", plain)
    assert [line.split()[0] for line in repr(mox).splitlines()].count("act") == 3
    assert ">act<" in mox._repr_html_()
    changes = yax.diff(plain, mox)
    groups, others = changes[changes.primitive == "function_call"], changes[changes.primitive != "function_call"]
    assert set(groups.status) == {"added"} and tuple(groups.name) == yax.query("//function_call/@name", mox)
    assert others.empty and not changes.flops_change.any()
    changes = yax.diff(mox, yax.sub("(//block)[1]", yax.call(lambda x, w: x), mox))
    assert list(changes[changes.status == "removed"].name) == ["block"]


def test_a_function_is_not_shown_whole_batches_of_a_scope():
    mox = grouped("scopes", jax.vmap(lambda x, w: jax.named_scope("part")(centred)(x), (0, None)))
    assert_close(yax.sub("//part", yax.skip(), mox)(X, W), X)
    with pytest.raises(yax.EditError, match="whole batches"):
        yax.sub("//part", yax.call(centred), mox)


class Scoped(nn.Module):
    @nn.compact
    def __call__(self, x):
        with jax.named_scope("stem"):
            return nn.BatchNorm(use_running_average=False)(nn.Dense(4)(x))


def test_a_scope_holds_its_modules_and_their_state():
    variables, apply = on_host(Scoped().init, KEY, X), functools.partial(Scoped().apply, mutable=True)
    mox = yax.group("scopes", yax.make_mox(apply)(variables, X))
    assert yax.query("//function_call/@name", mox) == ("stem",)
    assert list(yax.split("//stem", mox, variables)[1]) == ["batch_stats"] and not yax.query("//*[@added]", mox)
    assert_close(on_host(yax.sub("//stem", yax.remat(), mox), variables, X), on_host(apply, variables, X))


def test_effects_keep_their_order():
    def fn(x, w):
        ref = jax.new_ref(w)
        square = x**2
        ref[...] += 1
        scale = ref[...]
        ref[...] *= 2
        return x * jax.lax.rsqrt(square.mean(-1, keepdims=True) + 1e-6) * scale + ref[...]

    assert_close(jax.jit(grouped(rms, fn, *EXAMPLES))(X, W), rms(X, W + 1) + 2 * (W + 1))


@pytest.mark.parametrize(
    ("pattern", "examples", "fn", "text"),
    [
        ("scopes", (), scoped, "yax.group('scopes', mox)"),
        (centred, (), outer, "yax.group(centred, mox)"),
        (
            rms,
            EXAMPLES,
            rms,
            "yax.group(rms, mox, jax.ShapeDtypeStruct((2, 9), 'float32'), jax.ShapeDtypeStruct((9,), 'float32'))",
        ),
    ],
)
def test_groups_are_edits(pattern, examples, fn, text, tmp_path):
    mox = yax.make_mox(fn)(X, W)
    once = yax.group(pattern, mox, *examples)
    assert repr(*once.edits) == text and eval(text).edits == once.edits and yax.group(pattern, once, *examples) is once
    edited = yax.sub(yax.XPath("//act | //centred | //rms", missing_ok=True), yax.skip(), once)
    yax.save(tmp_path / "saved", edited)
    loaded, _ = yax.load(tmp_path / "saved", mox, functions=globals())
    for again in (loaded, pickle.loads(pickle.dumps(edited)), yax.replay(edited, yax.make_mox(fn)(X[:2], W))):
        assert again.edits == edited.edits
        assert_close(on_host(again, X, W), on_host(edited, X, W))


def test_replay_may_miss_a_group():
    mox, without = grouped("scopes", scoped), yax.make_mox(rms)(X, W)
    assert yax.replay(mox, without, missing_ok=True) is without
    with pytest.raises(yax.EditError, match="no scope"):
        yax.replay(mox, without)


@pytest.mark.parametrize(
    ("pattern", "examples", "name", "cause"),
    [
        ("attn", (), None, '"attention", "scopes" or a function'),
        (nn.Dense(2), (), None, "not Dense"),
        ("scopes", (X,), None, "Only a function"),
        ("scopes", (), "all", "each scope has its own"),
        (rms, EXAMPLES, "a b", "identifier"),
        (lambda x: 2 * x, (X,), None, "A lambda has no name"),
        (rms, (1, 2), None, "is an array"),
        (lambda x, y: 2 * x, (X, X), "f", "does not use its array number 2"),
        (lambda x: x, (X,), "f", "arrays that it computes"),
        (jax.nn.gelu, (), None, "nodes already"),
        (functools.partial(rms), (), None, "a Python function"),
        (centred, (), None, "not called in this trace"),
    ],
)
def test_bad_arguments(pattern, examples, name, cause):
    with pytest.raises(yax.EditError, match=cause):
        grouped(pattern, rms, *examples, name=name)
