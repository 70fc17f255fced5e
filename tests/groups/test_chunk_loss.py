"""`chunk_loss` against the loss as it was written."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.attentions import largest
from support.checks import KEY, assert_close, normal, randomised

import yax_nb as yax

WORDS, WIDTH = 23, 4
by_label = optax.softmax_cross_entropy_with_integer_labels


def arrays(batch=2, length=7, words=WORDS, dtype=jnp.float32):
    labels = np.random.default_rng(0).integers(0, words, (batch, length), np.int32)
    return normal(WIDTH, words, seed=0).astype(dtype), normal(batch, length, WIDTH).astype(dtype), labels


def shifted_and_masked(logits, labels):
    losses, mask = by_label(logits[:, :-1], labels[:, 1:]), labels[:, 1:] > 3
    return (losses * mask).sum() / mask.sum()


def flattened(logits, labels):
    return by_label(logits[:, :-1].reshape(-1, logits.shape[-1]), labels[:, 1:].reshape(-1)).mean()


def indexed(logits, labels):
    logs = jax.nn.log_softmax(logits.reshape(labels.size, -1))
    return -logs[jnp.arange(labels.size), labels.ravel()].mean()


def with_z_loss_and_accuracy(logits, labels):
    z = jax.nn.logsumexp(logits, -1)
    return shifted_and_masked(logits, labels) + 0.1 * (z**2).mean() + (logits.argmax(-1) == labels).mean()


def with_late_labels(logits, labels):
    total = jax.jit(functools.partial(jax.nn.logsumexp, axis=-1))(logits)
    return (total - jnp.take_along_axis(logits, jnp.roll(labels, -1, 1)[..., None], -1)[..., 0]).mean()


def one_hot(logits, labels):
    return jax.nn.one_hot(labels, logits.shape[-1])


LOSSES = {
    "labels": lambda logits, labels: by_label(logits, labels).mean(),
    "smoothed": lambda *args: optax.softmax_cross_entropy(args[0], optax.smooth_labels(one_hot(*args), 0.1)).mean(),
    "one sum": lambda logits, labels: -(jax.nn.log_softmax(logits) * one_hot(logits, labels)).sum(),
    "shifted and masked": shifted_and_masked,
    "flattened": flattened,
    "indexed": indexed,
    "capped": lambda logits, labels: by_label(3 * jnp.tanh(logits / 3), labels),
    "z-loss and accuracy": with_z_loss_and_accuracy,
    "late labels": with_late_labels,
    "padded words": lambda logits, labels: by_label(logits[..., :-2], labels % 5).sum(),
    "entropy": lambda logits, _: (jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1),
}
HEADS = {
    "matmul": lambda w, x: x @ w,
    "flat": lambda w, x: (x.reshape(-1, WIDTH) @ w).reshape(*x.shape[:2], -1),
    "vmap": lambda w, x: jax.vmap(jax.vmap(lambda x: w.T @ x))(x),
    "remat": jax.checkpoint(lambda w, x: jnp.tanh(x) @ w + 1),
    "two": lambda w, x: x @ w - jax.nn.log_softmax(jnp.sin(x) @ w),
}


def loss_of(loss="labels", head="matmul"):
    return lambda w, x, labels: LOSSES[loss](HEADS[head](w, x), labels)


def chunked(fn, *args, block=8):
    return yax.sub("/*", yax.chunk_loss(block), yax.make_mox(fn)(*args))


def with_gradient(fn, argnums=(0, 1)):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), argnums))


@pytest.mark.parametrize(
    ("loss", "head"), [*((loss, "matmul") for loss in LOSSES), *(("flattened", head) for head in list(HEADS)[1:])]
)
def test_it_computes_the_same_without_whole_logits(loss, head):
    fn, args = loss_of(loss, head), arrays()
    edited = chunked(fn, *args)
    assert_close(with_gradient(edited)(*args), with_gradient(fn)(*args), 1e-4)
    long = arrays(2, 256, 512)
    assert largest(edited, *long) < 2 * 255 * 512 / 4 < largest(fn, *long)


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x, labels: by_label(jax.vmap(lambda x: w.T @ x)(x[0]), labels[0]).mean(),  # as in Equinox
        lambda w, x, labels: jax.vmap(lambda x, label: jax.nn.log_softmax(x @ w)[label])(x[0], labels[0]),
        lambda w, x, labels: by_label(y := x[0] @ w, labels[0]) + y.max(-1).max(),
    ],
)
def test_one_sequence(fn):
    edited, long = chunked(fn, *arrays(), block=2), arrays(1, 256, 512)
    assert_close(with_gradient(edited)(*arrays()), with_gradient(fn)(*arrays()), 1e-4)
    assert largest(edited, *long) < 256 * 512 / 4


def test_a_block_counts_the_rows_of_the_whole_batch():
    edited = chunked(loss_of(), *arrays(4, 64), block=32)
    assert yax.query("//chunk_loss/scan/@length", edited) == (8,)
    assert yax.query("//chunk_loss//dot_general/@out_shape", edited) == ((4, 8, WORDS),)


def test_in_bfloat16_the_heads_gradient_does_not_stall():
    def fn(w, x, labels):
        return by_label(jnp.float32(x @ w), labels).sum()

    w, x, labels = arrays(1, 1024, dtype=jnp.bfloat16)
    x, labels = jnp.abs(x), labels % 2
    got, exact = (
        jax.jit(jax.grad(chunked(fn, w, x, labels, block=1)))(w, x, labels),
        jax.grad(fn)(jnp.float32(w), x, labels),
    )
    assert got.dtype == jnp.bfloat16 and np.linalg.norm(np.float32(got) - exact) < 0.02 * np.linalg.norm(exact)


def test_logits_that_are_returned_stay_whole():
    def fn(w, x, labels):
        return by_label(logits := x @ w, labels).mean(), logits

    with pytest.warns(yax.YaxWarning, match="logits whole, since they are also returned"):
        assert_close(chunked(fn, *arrays())(*arrays()), fn(*arrays()))


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda w, x, labels: (x @ w[:, :2]).sum() + (x @ w).max(), "largest logits whole.*Reduce each row first"),
        (lambda w, x, labels: by_label(x @ w * jax.random.bernoulli(KEY, 0.9, (2, 7, WORDS)), labels), "as large as"),
    ],
)
def test_it_says_what_stays_as_large_as_the_logits(fn, cause):
    with pytest.warns(yax.YaxWarning, match=cause):
        chunked(fn, *arrays())


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda w, x, _: x @ w, "Trace a function that returns the loss"),
        (jax.grad(loss_of()), "trace the loss alone"),
        (lambda w, x, labels: by_label(jnp.cumsum(x @ w, 1), labels), "`cumsum` is not known to treat each row alone"),
        (lambda w, x, labels: by_label((y := x @ w) - y.mean(), labels), "`reduce_sum` is not known"),
        (lambda w, x, labels: by_label(jax.nn.relu(x @ w), labels), "goes to `relu`"),
    ],
)
def test_what_is_no_loss_by_rows_is_refused(fn, cause):
    with pytest.raises(yax.EditError, match=cause):
        chunked(fn, *arrays())


class Model(nn.Module):
    is_tied: bool = False
    dtype: jnp.dtype = jnp.float32

    @nn.compact
    def __call__(self, ids):
        table = nn.Embed(WORDS, WIDTH, param_dtype=self.dtype, name="table")
        x = jnp.tanh(nn.Dense(WIDTH, param_dtype=self.dtype, name="hidden")(table(ids)))
        return table.attend(x) if self.is_tied else nn.Dense(WORDS, param_dtype=self.dtype, name="head")(x)


def traced(model):
    ids = arrays()[2]
    variables = randomised(model.init(KEY, ids))
    mox = yax.make_mox(lambda variables, ids: shifted_and_masked(jnp.float32(model.apply(variables, ids)), ids))
    return mox(variables, ids), variables, ids


@pytest.mark.parametrize(
    ("is_tied", "is_first", "dtype"),
    [(True, True, "float32"), (True, False, "bfloat16"), (False, True, "bfloat16"), (False, False, "float32")],
)
@pytest.mark.filterwarnings("ignore:.*also used outside the selection")
def test_a_quantised_head_with_an_adapter(is_tied, is_first, dtype):
    mox, variables, ids = traced(Model(is_tied, dtype))
    head = "//Embed[@entrypoint='attend']" if is_tied else "//Dense[@name='head']"

    def tuned(mox):
        return yax.sub(head, yax.lora(2), yax.sub(head, yax.quantize(8), mox))

    plain = tuned(mox)
    both = tuned(yax.sub("/*", yax.chunk_loss(4), mox)) if is_first else yax.sub("/*", yax.chunk_loss(4), plain)
    results = []
    for each in (both, plain):
        adapters, rest = yax.split("//*[@added]", each, yax.migrate(each, variables))
        results.append(with_gradient(lambda x, f=each, rest=rest: f(yax.join(x, rest), ids), 0)(randomised(adapters)))
    assert_close(*results, 1e-5 if dtype == "float32" else 0.02)
    assert both.attrs["num_params"] == plain.attrs["num_params"] and yax.query("count(//chunk_loss//LoRA)", both)


def test_an_adapter_on_a_tied_table_merges():
    mox, variables, ids = traced(Model(is_tied=True))
    edited = yax.sub("//Embed", yax.lora(2), yax.sub("/*", yax.chunk_loss(4), mox))
    weights = randomised(yax.migrate(edited, variables))
    assert_close(mox(yax.merge(edited, weights), ids), edited(weights, ids))


def test_the_model_keeps_its_node_and_the_head_moves_into_the_blocks():
    mox, variables, ids = traced(Model())
    edited = yax.sub("//Dense[@name='head']", yax.chunk_loss(4), mox)
    assert yax.query("//Model/@num_params", edited) == (mox.attrs["num_params"],)
    assert yax.query("//chunk_loss//Dense/@name", edited) == ("head",)
    assert list(yax.capture("//Model", edited)(variables, ids)[1].values()) == [None]  # the logits are never whole
    with pytest.raises(yax.EditError, match="finds no product"):
        yax.sub("//Dense[@name='hidden']", yax.chunk_loss(4), mox)
    frozen = yax.sub("//Dense[@name='head']", yax.freeze(), edited)
    grads, expected = (jax.grad(each)(variables, ids)["params"] for each in (frozen, mox))
    assert_close(grads, expected | {"head": jax.tree.map(jnp.zeros_like, expected["head"])})


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("loss", ["shifted and masked", "flattened"])
def test_a_sharded_batch_stays_split(kind, loss):
    fn, (w, *batch) = loss_of(loss), arrays(8)
    expected = with_gradient(fn)(w, *batch)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(kind,))):
        args = jax.device_put(w, jax.P()), *jax.device_put(batch, jax.P("data"))
        edited = chunked(fn, *args, block=32)
        assert_close(with_gradient(edited)(*args), expected)
        assert set(yax.collectives(edited, grads=True).kind) == {"all-reduce"}


@pytest.mark.parametrize("block", [0, 2.0, None])
def test_a_block_is_a_count(block):
    with pytest.raises(yax.EditError, match="`block`"):
        yax.chunk_loss(block)
