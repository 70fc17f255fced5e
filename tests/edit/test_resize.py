"""`resize=True`: a kept weight keeps its meaning, or the edit is refused. The oracle is Flax on the old weights."""

import random
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import yax_nb as yax

WIDE = '//*[starts-with(@name, "wide")]'
X = np.random.default_rng(0).normal(size=(2, 4, 4)).astype("f4")
IDS = np.array([[1, 4, 0], [2, 2, 3]])


class Net(nn.Module):
    """Runs `body(self, x)`, and then a head."""

    body: Callable

    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, name="head")(self.body(self, x))


def trained(model, *args):
    """Random weights with no zeros or ones, which would hide a fault."""
    rng = np.random.default_rng(1)

    def draw(path, leaf):
        low = 0.5 if "'var'" in str(path) else -1
        return rng.uniform(low, 1, leaf.shape).astype(leaf.dtype)

    return jax.tree.map_with_path(draw, jax.eval_shape(model.init, jax.random.key(0), *args))


def applying(model):
    return lambda variables, x: model.apply(variables, x, mutable="batch_stats")[0]


def resized(body, repl, x=X, resize=True):
    """The edited Mox, the old function, and the old weights."""
    model = Net(body)
    variables = trained(model, x)
    return yax.sub(WIDE, repl, yax.make_mox(applying(model))(variables, x), resize=resize), applying(model), variables


def assert_computes_what_it_did(edited, apply, variables, x=X):
    weights = yax.migrate(edited, variables)
    assert jax.tree.map(jnp.shape, weights) != jax.tree.map(jnp.shape, variables)
    np.testing.assert_allclose(jax.jit(edited)(weights, x), jax.jit(apply)(variables, x), rtol=1e-4, atol=1e-4)


def wide(x, name="wide", features=4):
    return nn.Dense(features, name=name)(x)


def flat(x):
    return x.reshape(len(x), -1)


def joined(*parts):
    return jnp.concatenate(parts, -1)


def own_kernel(net, x, shape=None):
    return net.param("kernel", nn.initializers.normal(1.0), shape or (x.shape[-1], 3))


def scaled(net, x):
    x = wide(x)
    return x @ (0.5 * own_kernel(net, x, (3, x.shape[-1]))).astype(x.dtype).T


def unit_rows(normalise):
    def body(net, x):
        x = wide(x)
        return x @ normalise(own_kernel(net, x))

    return body


def residual(net, x):
    x = joined(wide(x), x)
    return x + nn.Dense(x.shape[-1])(nn.tanh(nn.Dense(3)(x)))


def depthwise(net, x):
    x = joined(wide(x), x)
    return nn.Conv(2 * x.shape[-1], (3,), feature_group_count=x.shape[-1])(x)


def fused_heads(net, x):
    q, k, v = (part.reshape(2, 4, -1, 2) for part in jnp.split(wide(x, features=6), 3, -1))
    return nn.dot_product_attention(q, k, v).reshape(2, 4, -1)


def tied(net, ids):
    table = nn.Embed(5, 4, name="wide")
    x = table(ids)
    return table.attend(x + nn.Dense(x.shape[-1])(x))


def residual_if_it_fits(net, x):
    y = wide(x)
    return nn.Dense(4)(y) + y if y.shape == x.shape else nn.Dense(4)(y)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.Dense(x.shape[-1])(nn.tanh(x)), None


def lifted(transform):
    return lambda net, x: transform(Block)()(joined(wide(x), x), None)[0]


def branches(net, x):
    x = joined(wide(x), x)
    return jax.lax.cond(x[0, 0, -1] > 0, jnp.sin, jnp.cos, x)


def heads(**fields):
    return lambda net, x: nn.MultiHeadDotProductAttention(2, qkv_features=4, name="wide")(x), fields


STACKED = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
BOXED = nn.with_partitioning(nn.initializers.normal(), (None, "model"))
SIX = {"features": 6}
KEPT = {
    "flatten": (lambda net, x: flat(nn.max_pool(nn.relu(nn.Conv(4, (3,), name="wide")(x)), (2,), (2,))), SIX),
    "concatenation": (lambda net, x: joined(wide(x), x, wide(x, "wide_2")), SIX),
    "scaled kernel": (scaled, SIX),
    "batch norm": (lambda net, x: nn.BatchNorm(True)(nn.BatchNorm(False)(flat(wide(x)))), SIX),
    "residual": (residual, SIX),
    "two writers": (lambda net, x: wide(x) + wide(x, "wide_2"), SIX),
    "gate": (lambda net, x: nn.glu(wide(x)), SIX),
    "heads": heads(num_heads=3, qkv_features=6),
    "fused heads": (fused_heads, {"features": 12}),
    "general": (lambda net, x: flat(nn.DenseGeneral((2, 2), name="wide")(x)), {"features": (3, 4)}),
    "transposed": (lambda net, x: nn.ConvTranspose(3, (2,), (2,))(joined(wide(x), x)), SIX),
    "grouped": (lambda net, x: nn.Conv(4, (3,), feature_group_count=2)(wide(x)), SIX),
    "depthwise": (depthwise, SIX),
    "scan": (lifted(lambda cls: nn.scan(nn.remat(cls), length=2, **STACKED)), SIX),
    "vmap": (lifted(lambda cls: nn.vmap(nn.jit(cls), **STACKED)), SIX),
    "cond": (branches, SIX),
    "segment sum": (lambda net, x: jax.ops.segment_sum(flat(wide(x)), IDS[:, 0], 3), SIX),
    "write at an index": (lambda net, x: wide(x).at[..., 1].set(2.0), SIX),
    "boxed": (lambda net, x: nn.Dense(3, kernel_init=BOXED)(flat(wide(x))), SIX),
    "tied embedding": (tied, SIX),
}
REFUSED = {
    "norm": (lambda net, x: nn.LayerNorm()(wide(x)), SIX, "mixes the new entries into the old"),
    "softmax": (lambda net, x: nn.softmax(wide(x)), SIX, "mixes the new entries into the old"),
    "head size": (*heads(qkv_features=6), "a constant that depends on the size"),
    "scores": (lambda net, x: wide(x) @ wide(x, "wide_2").mT, SIX, "sums over the new entries"),
    "two orders": (lambda net, x: joined(wide(x), x) + joined(x, wide(x, "wide_2")), SIX, "in other places"),
    "condition": (lambda net, x: jax.lax.cond(wide(x).sum() > 0, jnp.sin, jnp.cos, x), SIX, "mixes the new entries"),
    "unknown": (lambda net, x: jnp.sort(wide(x)), SIX, "cannot be followed"),
    "moved index": (lambda net, x: joined(wide(x), x).at[..., 5].set(2.0), SIX, "in other places"),
    "last index": (lambda net, x: wide(x).at[..., -1].set(2.0), SIX, "a constant that depends on the size"),
    "routing": (lambda net, x: nn.Embed(6, 2)(wide(x).argmax(-1)), SIX, "mixes the new entries"),
    "row norm": (unit_rows(lambda w: w / (jnp.linalg.norm(w, axis=1, keepdims=True) + 1e-8)), SIX, "no finite value"),
    "row rsqrt": (unit_rows(lambda w: w * jax.lax.rsqrt((w * w).sum(1, keepdims=True))), SIX, "no finite value"),
    "other code": (residual_if_it_fits, SIX, "other code than before"),
    "window": (lambda net, x: nn.Conv(4, (3,), name="wide")(x), {"kernel_size": (5,)}, "other settings"),
}


@pytest.mark.parametrize("case", KEPT)
def test_a_wider_layer_computes_what_it_did(case):
    (body, fields), x = KEPT[case], IDS if "embedding" in case else X
    assert_computes_what_it_did(*resized(body, yax.configure(**fields), x), x)


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_keep_its_meaning_is_refused_unless_forced(case):
    body, fields, cause = REFUSED[case]
    with pytest.raises(yax.EditError, match=f'after the resize, .*//.*{cause}.*resize="force"'):
        resized(body, yax.configure(**fields))
    assert resized(body, yax.configure(**fields), resize="force")[0].outputs[0].value.shape[-1] == 3


@pytest.mark.parametrize(
    ("repl", "width", "resize"),
    [(yax.configure(features=3), 3, True), (nn.Dense(6), 6, True), (yax.configure(features=6), 6, "force")],
    ids=["narrower", "replaced", "forced"],
)
def test_rows_stay_with_their_inputs_where_the_function_changes_anyway(repl, width, resize):
    edited, _, variables = resized(lambda net, x: flat(nn.LayerNorm()(wide(x))), repl, resize=resize)
    old = variables["params"]["head"]["kernel"].reshape(4, 4, 3)
    new = yax.migrate(edited, variables)["params"]["head"]["kernel"].reshape(4, width, 3)
    np.testing.assert_array_equal(new, np.pad(old, ((0, 0), (0, 2), (0, 0)))[:, :width])


def test_a_result_that_keeps_its_shape_must_keep_its_values():
    def widened(last):
        model = nn.Sequential([nn.Dense(4), last])
        mox = yax.make_mox(model.apply)(trained(model, X), X)
        return yax.sub("//Dense", yax.configure(features=6), mox, resize=True)

    assert widened(nn.log_softmax).outputs[0].value.shape == (2, 4, 6)
    for last in (lambda x: x @ x.mT, lambda x: nn.softplus(x).sum()):
        with pytest.raises(yax.EditError, match="no longer compute what it did"):
            widened(last)


def test_rows_that_are_normalised_do_not_start_at_zero_when_forced():
    body = unit_rows(lambda w: w / abs(w).max(1, keepdims=True))
    edited, _, variables = resized(body, yax.configure(features=6), resize="force")
    assert np.isfinite(jax.jit(edited)(yax.migrate(edited, variables), X)).all()


class Decoder(nn.Module):
    """As in GPT-2, its mask must fit its cache, and its head is tied to its table by an `apply` of its own."""

    @nn.compact
    def __call__(self, ids, mask):
        table = nn.Embed(5, 4, name="table")
        past = self.variable("cache", "past", jnp.zeros, (*ids.shape, 4))
        x = table(ids)
        if not self.is_initializing():
            past.value = jnp.roll(past.value, 1, 1) + x
        x = nn.Dense(4)(flat(wide(jax.lax.select(mask, past.value, -past.value))))
        kernel = table.variables["params"]["embedding"].T
        return nn.Dense(5, use_bias=False, name="head").apply({"params": {"kernel": kernel}}, x)


MASK = np.random.default_rng(2).random((*IDS.shape, 4)) > 0.5


def generate(params, ids):
    """Initialises the model for its cache, bans a token, and feeds the likeliest one back in."""
    state = Decoder().init(jax.random.key(0), IDS, MASK)
    for _ in range(2):
        logits, state = Decoder().apply({"params": params, "cache": state["cache"]}, ids, MASK, mutable="cache")
        ids = logits.at[:, 1].set(-jnp.inf).argmax(-1, keepdims=True)
    return logits


@pytest.fixture(scope="module")
def generating():
    params = trained(Decoder(), IDS, MASK)["params"]
    return yax.make_mox(generate)(params, IDS[:, :1]), params


def test_a_widening_is_replayed_on_a_function_that_initialises_a_cache(generating):
    mox, params = generating
    variables = {"params": params, "cache": {"past": np.zeros(MASK.shape, "f4")}}
    step = yax.make_mox(lambda *args: Decoder().apply(*args, MASK, mutable="cache"))(variables, IDS[:, :1])
    wider = yax.sub(WIDE, yax.configure(features=6), step, resize=True)
    assert_computes_what_it_did(yax.replay(wider, mox), generate, params, IDS[:, :1])


def test_a_decoder_takes_a_bigger_vocabulary(generating):
    mox, params = generating
    bigger = {"table": yax.configure(num_embeddings=7), "head": yax.configure(features=7)}
    rule = yax.rule(lambda path, _: bigger[path[-1]])
    edited = yax.sub('//*[@name="table" or @name="head"]', rule, mox, resize=True)
    weights = yax.migrate(edited, params)
    table = weights["table"]["embedding"]
    np.testing.assert_array_equal(table[:5], params["table"]["embedding"])
    weights["table"]["embedding"] = table.at[5:].set(table[0])  # so that no new token is likelier than the old ones
    logits = jax.jit(edited)(weights, IDS[:, :1])
    np.testing.assert_allclose(logits[:, :5], jax.jit(generate)(params, IDS[:, :1]), rtol=1e-4, atol=1e-4)


def test_another_trace_may_not_place_the_entries_elsewhere(tmp_path):
    model = nn.Sequential([nn.Dense(4)])
    variables = trained(model, X)
    plain = yax.make_mox(model.apply)(variables, X)
    gated = yax.make_mox(lambda *args: nn.glu(model.apply(*args)))(variables, X)
    wider = yax.sub("//Dense", yax.configure(features=6), gated, resize=True)
    for again in (lambda: yax.replay(wider, plain), lambda: yax.load(yax.save(tmp_path / "wider", wider), plain)):
        with pytest.raises(yax.EditError, match="in other places than the trace"):
            again()


def test_a_wrap_that_changes_a_width_is_not_guessed_at():
    with pytest.raises(yax.EditError, match="other code than before"):
        resized(lambda net, x: wide(x), yax.wrap(lambda f, x: joined(x, f(x))))


def test_a_frozen_model_can_be_widened():
    model = Net(lambda net, x: flat(wide(x)))
    variables = trained(model, X)
    frozen = yax.sub("/*/*", yax.freeze(), yax.make_mox(model.apply)(variables, X))
    assert_computes_what_it_did(yax.sub(WIDE, yax.configure(features=6), frozen, resize=True), model.apply, variables)


def test_an_adapter_is_not_left_behind_by_its_kernel():
    model = Net(lambda net, x: flat(wide(x)))
    tuned = yax.sub('//*[@name="head"]', yax.lora(2), yax.make_mox(model.apply)(trained(model, X), X))
    with pytest.raises(yax.EditError, match="head/lora"):
        yax.sub(WIDE, yax.configure(features=6), tuned, resize=True)


def test_a_training_step_takes_a_wider_layer_and_a_wider_head():
    model, optimizer = Net(lambda net, x: nn.Dropout(0.5, deterministic=False)(flat(wide(x)))), optax.adam(0.1)

    def loss(variables, key):
        logits = model.apply(variables, X, rngs={"dropout": key})
        penalty = sum(jnp.sum(leaf * leaf) for leaf in jax.tree.leaves(variables))
        return optax.softmax_cross_entropy(logits, nn.one_hot(IDS[:, 0], logits.shape[-1])).mean() + penalty

    def step(variables, state, key):
        updates, state = optimizer.update(jax.grad(loss)(variables, key), state)
        return optax.apply_updates(variables, updates), state

    variables = trained(model, X)
    mox = yax.make_mox(step)(variables, jax.eval_shape(optimizer.init, variables), jax.random.key(0))
    new = yax.migrate(yax.sub("//Dense", yax.configure(features=6), mox, resize=True), variables)["params"]
    old = variables["params"]["head"]["kernel"].reshape(4, 4, 3)
    np.testing.assert_array_equal(
        new["head"]["kernel"].reshape(4, 6, 6)[..., :3], np.pad(old, ((0, 0), (0, 2), (0, 0)))
    )
    assert new["wide"]["kernel"].all()


STEPS = [
    lambda x, y: nn.gelu(x),
    lambda x, y: joined(x, y),
    lambda x, y: joined(y, x),
    lambda x, y: x.mT,
    lambda x, y: flat(x)[:, None],
    lambda x, y: x.reshape(2, 2, -1),
    lambda x, y: jnp.stack([x, -x], -1).reshape(*x.shape[:2], -1),
    lambda x, y: jnp.repeat(x, 2, -1),
    lambda x, y: jnp.pad(x, ((0, 0), (0, 0), (1, 1))),
    lambda x, y: nn.glu(x),
    lambda x, y: x[..., 1:],
    lambda x, y: x[..., ::2],
    lambda x, y: x[..., ::-1],
    lambda x, y: x + jnp.roll(x, 1, -1),
    lambda x, y: x * jnp.arange(x.shape[-1]),
    lambda x, y: x / x.shape[-1],
    lambda x, y: x.mean(1, keepdims=True),
    lambda x, y: nn.avg_pool(x, (2,), padding="SAME"),
    lambda x, y: x * nn.sigmoid(nn.Dense(x.shape[-1])(x.max(1, keepdims=True))),
    lambda x, y: nn.Conv(4, (2,))(x),
    lambda x, y: nn.BatchNorm(False)(x),
    lambda x, y: nn.RMSNorm()(x),
    lambda x, y: nn.GroupNorm(None, 2)(x),
]


def random_body(seed):
    steps = random.Random(seed).choices(STEPS, k=3)

    def body(net, x):
        x = wide(x)
        for step in steps:
            x = step(x, nn.Dense(2)(x))
        return flat(x)

    return body


def test_every_accepted_widening_of_a_random_model_computes_what_it_did():
    accepted = 0
    for seed in range(12):
        try:
            case = resized(random_body(seed), yax.configure(features=8))
        except yax.EditError:
            continue
        assert_computes_what_it_did(*case)
        accepted += 1
    assert accepted >= 4
