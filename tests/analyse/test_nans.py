"""`find_nan`, on models where the guilty operation is known by construction."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.checks import assert_near, normal
from support.inside_models import MLP, Block, Stack, weights

import yax_nb as yax

X = jnp.array([-1.0, 0.0, 2.0])


def find(fn, *args, grads=False):
    return yax.find_nan(yax.make_mox(fn)(*args), grads=grads)(*args)


def verdict(found):
    return found and (found.node.name or found.node.tag, found.phase, found.iteration)


class Root(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.sqrt(x - self.param("floor", nn.initializers.zeros, ()))  # the guilty line


class Rooted(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + Root(name="root")(x), None


def floors(*values):
    return {"params": {"layers": {"root": {"floor": jnp.array(values, jnp.float32)}}}}


ONES = jnp.ones(3)


@pytest.mark.parametrize("layer", [Rooted, nn.remat(Rooted)], ids=["plain", "remat"])
def test_names_the_module_primitive_iteration_and_line(layer):
    mox = yax.make_mox(Stack(layer, 4).apply)(floors(0, 0, 0, 0), jnp.ones(5))
    assert yax.find_nan(mox)(floors(0, 0, 0, 0), ONES) is None
    found = yax.find_nan(mox)(floors(0, -2, 9, 0), ONES)
    assert verdict(found) == ("sqrt", "forward", 2)
    assert (found.node, found.module) == (*yax.query("//sqrt", mox), *yax.query("//Root", mox))
    assert_near(found.inputs, (ONES * (4 - 9),))
    assert "began in `sqrt` of layers/root (Root), in iteration 2." in repr(found)
    assert "inputs[0]: float32[3], all -5" in repr(found)
    assert "the guilty line" in repr(found) and "the guilty line" in found._repr_html_()


@pytest.mark.parametrize("layer", [Rooted, nn.remat(Rooted)], ids=["plain", "remat"])
@pytest.mark.parametrize("is_traced", [False, True], ids=["grads", "traced_grad"])
def test_a_nan_in_the_gradient_is_tied_to_the_forward_node(layer, is_traced):
    def loss(variables, x):
        return Stack(layer, 4).apply(variables, x).sum()

    args = floors(0, -2, 4, 0), ONES
    assert find(loss, *args) is None
    found = find(jax.value_and_grad(loss), *args) if is_traced else find(loss, *args, grads=True)
    assert verdict(found) == ("sqrt", "backward", 2)
    assert (found.node.attrs["phase"], found.module.name) == ("forward", "root")
    assert_near(found.inputs, (ONES * 0,))
    assert "the derivative of `sqrt`" in repr(found)


def masked_softmax(scores, mask):
    return jax.nn.softmax(jnp.where(mask, scores, -jnp.inf))


def in_while(x):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.log(c[1])), (0, x + 3))


BAD = np.float32([1, np.nan, 1])
FORWARD = {
    "masked": (lambda x: jnp.where(x > 0, jnp.log(x), 0), None),
    "masked, then real": (lambda x: jnp.sqrt(jnp.where(x > 0, jnp.log(x), 0) - 0.1), "sqrt"),
    "mixed, the first masked": (lambda x: jnp.where(x >= 0, jnp.sqrt(x) + jnp.arcsin(x), 0), "asin"),
    "mixed, the second masked": (lambda x: (jnp.sqrt(x) + jnp.arcsin(x))[:2], "sqrt"),
    "mixed through a matmul": (lambda x: ((jnp.sqrt(x) + jnp.arcsin(x))[:, None] @ ONES[None])[2], "asin"),
    "mixed through a sum": (lambda x: jnp.stack([jnp.sqrt(x), jnp.arcsin(x)]).sum(1)[jnp.array(1)], "asin"),
    "mixed through a scatter": (lambda x: jnp.sqrt(x).at[jnp.array([2])].add(jnp.arcsin(x)[2])[1:], "asin"),
    "mixed through a scan": (lambda x: lax.map(jnp.sin, jnp.sqrt(x) + jnp.arcsin(x))[1:], "asin"),
    "unused": (lambda x: (jnp.log(x), x)[1], None),
    "an inf that becomes a NaN": (lambda x: jnp.sin(jnp.exp(x * 99)), "exp"),
    "an inf that is absorbed": (lambda x: 1 / (1 + jnp.exp(x * 99)), None),
    "overflow in a cast": (lambda x: (x * 1e5).astype(jnp.float16), "convert_element_type"),
    "an attention mask": (lambda x: masked_softmax(x, x >= 0), None),
    "masked logits as the result": (lambda x: jnp.where(x > 0, x, -jnp.inf) + 1, None),
    "a NaN beside a mask": (lambda x: masked_softmax(jnp.arcsin(x), x >= 0), "asin"),
    "a row that is all mask": (lambda x: masked_softmax(x, x > 9), "sub"),
    "an index out of range": (lambda x: jnp.take(x, jnp.array([7])), "gather"),
    "the taken branch": (lambda x: lax.cond(x[0] < 0, jnp.arcsin, jnp.log, x), "asin"),
    "a while loop": (in_while, "log"),
    "a written NaN": (lambda x: x * jnp.nan, "mul"),
    "a jit": (jax.jit(lambda x: jax.nn.relu(jnp.log(x))), "log"),
}


@pytest.mark.parametrize("name", FORWARD)
def test_blames_only_what_reaches_the_result(name):
    fn, guilty = FORWARD[name]
    found = find(fn, X)
    assert (found and (found.node.tag, found.phase)) == (guilty and (guilty, "forward"))


MOVES = {
    "pad and flip": lambda y: jnp.pad(y, 1)[::-1].T,
    "split and join": lambda y: jnp.concatenate(jnp.split(y, 2)[::-1], axis=1),
    "update": lambda y: lax.dynamic_update_slice(y, y[2:3], (1, 0)),
    "cumsum": lambda y: jnp.cumsum(y, axis=1),
    "pool": lambda y: nn.avg_pool(y[None], (2,), (2,)),
    "conv": lambda y: lax.conv(y[:, None], np.ones((2, 1, 2), "f"), (1,), "SAME"),
    "einsum": lambda y: jnp.einsum("bi,bij->jb", y, np.ones((4, 3, 2), "f")),
    "branch": lambda y: lax.cond(y[1, 0] > 9, lambda: (y * 0, 1.0), lambda: (y, 2.0))[0],
}


@pytest.mark.parametrize("name", MOVES)
def test_each_element_is_blamed_on_the_cause_that_alone_breaks_it(name):
    def f(a, b, index):
        return MOVES[name](jnp.sqrt(a) + jnp.log(b)).ravel()[index]

    good = np.ones((4, 3), "f")
    a, b = good.copy(), good.copy()
    a[0, 1] = b[2, 1] = -1
    search = yax.find_nan(yax.make_mox(f)(a, b, np.int32(0)))
    for guilty, alone in (("sqrt", (a, good)), ("log", (good, b))):
        index = np.flatnonzero(np.isnan(f(*alone, slice(None))))[-1]
        assert search(a, b, np.int32(index)).node.tag == guilty


def test_gradients_that_break_where_the_value_does_not():
    @jax.custom_vjp
    def faulty(x):
        return x * 2

    faulty.defvjp(lambda x: (x * 2, None), lambda _, g: (g / 0,))
    for fn, guilty in [
        (lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum(), "sqrt"),
        (lambda x: jnp.linalg.norm(x * 0), "sqrt"),
        (lambda x: faulty(jnp.sin(x)).sum(), "faulty"),
    ]:
        assert verdict(find(fn, X, grads=True)) == (guilty, "backward", None)
    assert find(lambda x: masked_softmax(x, x >= 0)[1], X, grads=True) is None
    assert "function given as `grads`" in repr(find(jnp.sin, X, grads=lambda out: jnp.log(out).sum()))


def test_iterations_count_through_nested_and_reversed_scans():
    def f(rows):
        return lax.map(lambda row: lax.scan(lambda c, x: (c + jnp.log(x), c), 0.0, row, reverse=True)[0], rows)

    found = find(f, jnp.ones((2, 3)).at[1, 0].set(-1).at[1, 1].set(-2))
    assert (found.iteration, found.inputs) == (4, (-2,))


def test_what_came_in_is_reported_as_that():
    x = normal(2, 3)
    variables = weights(MLP(), x)
    found = find(MLP().apply, variables, x.at[0, 0].set(jnp.nan))
    assert (found.phase, found.argument, found.node.is_ephemeral) == ("input", "1", True)
    variables["params"]["down"]["bias"] = jnp.array([0, jnp.inf])
    found = find(MLP().apply, variables, x)
    assert (found.phase, found.argument, found.node.name) == ("weight", "0/params/down/bias", "down")
    assert "came in with the weight `bias` of down (Dense)" in repr(found)
    assert verdict(find(lambda x: MLP().apply(variables, x), x)) == ("down", "weight", None)
    assert verdict(find(Stack(Rooted).apply, floors(0, np.nan, 0), ONES)) == ("root", "weight", 1)
    assert find(lambda x, y: jnp.where(x == 0, 0, y), X, BAD) is None
    assert find(jnp.add, X, np.float32([0, -np.inf, 0])) is None
    assert find(jnp.add, X, np.float32([3, -np.inf, 0])).phase == "input"


def test_a_transformer_is_clean_until_a_layer_is_broken():
    x = normal(1, 4, 4)
    variables = weights(Block(), x)
    mox = yax.make_mox(Block().apply)(variables, x)
    assert yax.find_nan(mox)(variables, x) is None
    broken = yax.sub("//gelu", yax.call(jnp.log), mox)
    assert yax.find_nan(broken)(variables, x).node is yax.query("//*[@primitive='log']", broken)[0]


def test_donated_arguments_are_left_alone():
    assert find(jax.jit(lambda x: x + 1, donate_argnums=0), x := normal(2, 3)) is None
    assert not x.is_deleted()


def test_needs_real_values():
    with pytest.raises(yax.YaxError, match="outside `jit`"):
        jax.jit(yax.find_nan(yax.make_mox(jnp.sin)(X)))(X)


@pytest.mark.parametrize("larger", [jnp.maximum, lambda a, b: jnp.stack([a, b]).max(0)], ids=["max", "reduce_max"])
def test_an_inf_that_a_maximum_discards_is_not_blamed(larger):
    assert find(lambda x: larger(jnp.log(x - 1), jnp.exp(200 * x)), jnp.ones(2)).node.tag == "exp"


@pytest.mark.parametrize(
    ("fn", "guilty"),
    [
        (lambda x: jax.ops.segment_max(x, jnp.array([0, 0, 2]), 3), "scatter-max"),
        (lambda x: nn.log_softmax(jnp.where(x > 0, x, -jnp.inf)).sum(), "reduce_sum"),
    ],
)
def test_a_minus_inf_that_is_no_mask_any_more(fn, guilty):
    assert find(fn, X).node.tag.replace("_", "-") == guilty.replace("_", "-")


def test_a_nan_in_numpy_weights_that_are_closed_over():
    variables = jax.tree.map(np.array, weights(MLP(), X))
    variables["params"]["down"]["kernel"][0, 0] = np.nan
    assert verdict(find(lambda x: MLP().apply(variables, x), X)) == ("down", "weight", None)


def spoil(x):
    """NaN, 0 and 1.41."""
    return jnp.sqrt(x)


def count_up(limit):
    return lax.while_loop(lambda n: n < limit, lambda n: n + 1, 0.0)


KEY = jax.random.key(0)
HIDERS = {
    "argmax": jnp.argmax,
    "argmin": jnp.argmin,
    "comparison": lambda y: y > 1,
    "where": lambda y: jnp.where(y > 1, y, 0),
    "cast": lambda y: y.astype(jnp.int32),
    "sort": lambda y: jnp.sort(y)[:2],
    "argsort": jnp.argsort,
    "top_k": lambda y: lax.top_k(y, 2)[1],
    "searchsorted": lambda y: jnp.searchsorted(ONES, y),
    "cond": lambda y: lax.cond(y[0] > 0, lambda: 1.0, lambda: 2.0),
    "while": lambda y: count_up(y[0]),
    "mapped while": jax.vmap(count_up),
    "scan": lambda y: lax.map(lambda each: each > 1, y),
    "categorical": lambda y: jax.random.categorical(KEY, y),
    "bernoulli": lambda y: jax.random.bernoulli(KEY, y),
    "choice": lambda y: jax.random.choice(KEY, 3, p=y),
    "a lookup": lambda y: jnp.tanh(jnp.eye(3)[y.argmax(keepdims=True)] @ ONES),
    "a write": lambda y: ONES.at[y.argmax()].set(0),
    "a seed": lambda y: jax.random.normal(jax.random.fold_in(KEY, y.argmax())),
    "a callback": lambda y: jax.pure_callback(lambda y: np.int32(np.argmax(y)), np.int32(0), y),
}
AROUND = {
    "plain": lambda fn: fn,
    "jit": jax.jit,
    "loops": lambda fn: lambda x: lax.map(lambda x: lax.cond(x[2] > 0, jax.checkpoint(fn), fn, x), x[None]),
}


@pytest.mark.parametrize(("name", "around"), [*zip(HIDERS, itertools.cycle(AROUND)), ("where", "loops")])
def test_a_nan_that_decides_a_finite_result(name, around):
    fn = AROUND[around](lambda x: HIDERS[name](spoil(x)))
    assert np.isfinite(fn(X)).all()
    search = yax.find_nan(yax.make_mox(fn)(X))
    found = search(X)
    assert (found.node.tag, found.hidden) == ("sqrt", True) and "does not show" in repr(found)
    assert search(X + 2) is None


HANDLED = {
    "isnan": lambda x: jnp.isnan(spoil(x)).sum(),
    "isinf": lambda x: jnp.isinf(spoil(x)) | jnp.isposinf(spoil(x)) | jnp.isneginf(spoil(x)),
    "nan_to_num": lambda x: jnp.nan_to_num(jnp.log(x)).argmax(),
    "fmax": lambda x: jnp.fmax(spoil(x), x),
    "nanargmax": lambda x: jnp.nanargmax(spoil(x)),
    "nanmedian": lambda x: jnp.nanmedian(spoil(x)) + jnp.nanpercentile(spoil(x), 30) + jnp.nanstd(spoil(x)),
    "where": lambda x: jnp.where(x > 0, jnp.log(x), 0).argmax(),
    "where, later": lambda x: jnp.where(x >= 0, spoil(x).astype(int), 0),
    "and": lambda x: (x >= 0) & (spoil(x) > 1),
    "or": lambda x: jnp.isnan(spoil(x)) | (spoil(x) > 1),
    "any": lambda x: (spoil(x) > 1).any(),
    "a weight of 0": lambda x: ((spoil(x) > 1) * (x >= 0).astype(float)).sum(),
    "another row": lambda x: jnp.eye(3)[jnp.stack([spoil(x), x]).argmax(1)][1],
    "another sorted row": lambda x: jnp.stack([spoil(x), x]).argsort(1)[1],
    "another loop": lambda x: jax.vmap(count_up)(spoil(x))[1:],
    "a skipped update": lambda x: lax.cond(jnp.isfinite(spoil(x)).all(), spoil, jnp.abs, x),
    "a mask": lambda x: jax.random.categorical(KEY, jnp.where(x > 0, x, -jnp.inf)),
    "a probability of 0": lambda x: jax.random.categorical(KEY, jnp.log(jnp.abs(x))),
    "a forced token": lambda x: jnp.where(x == 0, jnp.inf, x).argmax(),
    "a compared overflow": lambda x: jnp.exp(99 * x) > 1,
}


@pytest.mark.parametrize("around", ["plain", "jit"])
@pytest.mark.parametrize("name", HANDLED)
def test_a_nan_that_is_handled_decides_nothing(name, around):
    assert find(AROUND[around](HANDLED[name]), X) is None


def test_hidden_overflows_and_nans_that_are_written_anew():
    assert find(lambda x: jnp.exp(99 * x).argmax(), X).node.tag == "exp"
    assert find(lambda x: jnp.exp(99 * x).astype(int), X).node.tag == "exp"
    assert find(lambda x: x > jnp.nan, X).node.tag == "gt"
    found = find(lambda x: jnp.median(spoil(x)), X)
    assert (found.node.tag, found.hidden) == ("sqrt", False)


def test_the_gradient_of_a_masked_relu_hides_nothing():
    assert find(lambda x: jnp.where(x > 0, nn.relu(x + BAD), 0).sum(), X, grads=True) is None


@pytest.mark.parametrize("size", [4, 2**19], ids=["numpy", "compiled"])
def test_each_token_is_blamed_on_the_nan_in_its_own_row(size):
    def f(a, b, row):
        return (jnp.sqrt(a) + jnp.log(b)).argmax(1)[row]

    a, b = np.ones((2, 3, size), "f")
    a[0, 1] = b[2, 3] = -1
    search = yax.find_nan(yax.make_mox(f)(a, b, np.int32(0)))
    assert [(found := search(a, b, np.int32(row))) and found.node.tag for row in range(3)] == ["sqrt", None, "log"]


@pytest.mark.parametrize("mapped", [False, True])
def test_greedy_generation(mapped):
    def generate(table, first):
        def step(state):
            at, tokens = state
            return at + 1, tokens.at[at].set(jnp.log(table[tokens[at - 1]]).argmax())

        return lax.while_loop(lambda state: state[0] < 5 - first, step, (1, jnp.full(5, first)))[1]

    fn, first = (jax.vmap(generate, (None, 0)), jnp.arange(2)) if mapped else (generate, jnp.int32(0))
    table = np.roll(np.eye(6, dtype="f"), 1, 1) + 1  # each token is followed by the next
    search = yax.find_nan(yax.make_mox(fn)(table, first))
    table[4, 0] = -1  # only a loop that has finished reads this row
    assert search(table, first) is None
    table[2, 0] = -1
    found = search(table, first)
    assert found.node.tag == "log" and found.inputs[0].min() == -1


def test_a_nan_that_is_hidden_inside_shard_map():
    mesh, rows = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P("data")

    def sharded(fn):
        return jax.shard_map(fn, mesh=mesh, in_specs=rows, out_specs=rows)

    def looped(x):
        return lax.while_loop(lambda y: y.max() > 9, lambda y: y / 2, x).argmax(1)

    x = jnp.stack([X + 2, X])
    assert find(sharded(lambda x: looped(spoil(x))), x).node.tag == "shard_map"
    assert find(lambda x: sharded(looped)(spoil(x)), x).node.tag == "sqrt"
    assert find(sharded(lambda x: looped(jnp.where(x > 0, spoil(x), 0))), x) is None


def through_a_ref(x, change, read):
    ref = jax.new_ref(spoil(x))
    change(ref, x)
    return read(ref)


def set_first(ref, x):
    ref[0] = 1.0


def set_last(ref, x):
    ref[2] = jnp.arcsin(x[2])


def add_in_a_loop(ref, x):
    lax.fori_loop(1, 3, lambda i, _: jax.ref.addupdate(ref, i, jnp.arcsin(x[i])), None)


@pytest.mark.parametrize("around", ["plain", "jit"])
@pytest.mark.parametrize(
    ("change", "read", "guilty"),
    [
        (set_first, jax.ref.freeze, None),
        (set_last, jax.ref.freeze, "sqrt"),
        (set_last, lambda ref: ref[1:], "asin"),
        (set_last, lambda ref: ref[1], None),
        (set_last, lambda ref: ref[1:].argmax(), "asin"),
        (add_in_a_loop, lambda ref: ref[1:], "asin"),
        (add_in_a_loop, lambda ref: ref[1], None),
        (lambda ref, x: lax.cond(ref[0] > 0, lambda: None, lambda: set_first(ref, x)), jax.ref.freeze, "sqrt"),
    ],
)
def test_refs(change, read, guilty, around):
    found = find(AROUND[around](lambda x: through_a_ref(x, change, read)), X)
    assert (found and found.node.tag) == guilty


@pytest.mark.parametrize("closed_over", [False, True])
def test_the_callers_ref_counts_as_a_result_and_stays_as_it_was(closed_over):
    def add(ref, x):
        ref[...] += spoil(x)

    total = jax.new_ref(ONES)
    fn, args = (lambda x: add(total, x), ()) if closed_over else (add, (total,))
    assert find(fn, *args, ONES) is None
    assert find(fn, *args, X).node.tag == "sqrt"
    assert_near(total[...], ONES)
    total[0] = np.nan
    assert find(fn, *args, ONES).phase == "input"
