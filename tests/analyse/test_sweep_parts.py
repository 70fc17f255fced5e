"""`sweep` with `over` and `estimate` in the odd cases, and how it skips what comes before an edit."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support.checks import assert_near, normal

import yax_nb as yax
from yax_nb._analyse.sweep import resuming
from yax_nb._analyse.sweep import sweep as sweeping

X = normal(2, 4)


def chain(x, scale=lambda number: 1):
    first = jnp.sin(x) * scale(0)
    second = jnp.sin(2 * first) * scale(1)
    return (jnp.sin(second + x) * scale(2) * first).sum()


def zeroed(which, column):
    return chain(X, lambda number: (np.arange(4) != column) | (number != which))


def by_node(table, mox):
    numbers = {node.xpath: number for number, node in enumerate(yax.query("//sin", mox))}
    return list(zip(map(numbers.get, table.xpath), table.position))


@pytest.mark.parametrize(("wrap", "free", "stages"), [(jax.jit, 2**30, 3), (lambda f: f, 16 * 70, 2), (jax.jit, 0, 1)])
def test_a_row_runs_only_from_its_own_stage_if_memory_allows(monkeypatch, wrap, free, stages):
    programs = []

    class Noted(resuming.Resumable):
        def start(self, *args):
            programs.append(self)
            return super().start(*args)

    monkeypatch.setattr(sweeping, "Resumable", Noted)
    monkeypatch.setattr(sweeping, "free_bytes", lambda _: free)
    mox = yax.make_mox(wrap(chain))(X)
    table = yax.sweep("//sin", yax.patch(0), mox, float, over=1)(X)
    assert_near(list(table.metric), [zeroed(*row) for row in by_node(table, mox)])
    assert len(set(programs[0].stages)) == stages


def test_effects_happen_in_every_row_and_keys_may_cross_a_stage():
    seen = []

    def noisy(x, key):
        first, second = jax.random.split(key)
        return jnp.sin(jnp.sin(x + jax.random.normal(first)) + jax.random.normal(second)).sum()

    def loud(x):
        jax.debug.callback(seen.append, x)
        return chain(x)

    key = jax.random.key(0)
    table = yax.sweep("//sin", yax.patch(0), yax.make_mox(noisy)(X, key), float)(X, key)
    assert_near(sorted(table.metric), sorted([0, 8 * jnp.sin(jax.random.normal(jax.random.split(key)[1]))]))
    yax.sweep("//sin", yax.patch(0), yax.make_mox(loud)(X), float)(X)
    jax.effects_barrier()
    assert len(seen) == 4


def test_an_interrupt_stops_it_and_the_next_call_is_whole():
    calls = []

    def metric(out):
        calls.append(out)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return out

    mox = yax.make_mox(chain)(X)
    run = yax.sweep("//sin", yax.patch(0), mox, metric, over=1)
    with pytest.raises(KeyboardInterrupt):
        run(X)
    table = run(X)
    assert_near(list(table.metric), [zeroed(*row) for row in by_node(table, mox)])
    assert len(run(normal(2, 5))) == 15


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(kind, estimate):
    def model(x):
        return (3 * jnp.sin(x)).sum()

    with jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"), (kind, kind))):
        x = jax.device_put(X, P("data", "model"))
        mox = yax.make_mox(model)(x)
        table = yax.sweep("//sin", yax.patch(0, at=1), mox, lambda out: out, over=1, estimate=estimate)(x)
    assert_near(table.sort_values("position").change.to_numpy(), -3 * np.sin(X[1]))


def test_an_estimate_keeps_a_nan_to_its_row_and_passes_a_mask():
    def model(x):
        return jnp.exp(jnp.sin(x) + jnp.array([0, 0, 0, -jnp.inf])).sum()

    repl = yax.wrap(lambda f, *args: f(*args) + jnp.array([1, jnp.nan, 0, 1]))
    table = yax.sweep("//add", repl, yax.make_mox(model)(X), lambda out: {"out": out}, over=1, estimate=True)(X)
    assert list(table.position) == [1, 0, 2, 3]
    assert_near(table.out_change.to_numpy(), np.array([np.nan, np.exp(np.sin(X[:, 0])).sum(), 0, 0]))


def test_an_estimate_with_no_gradient_warns():
    mox = yax.make_mox(jnp.sin)(X)
    with pytest.warns(yax.YaxWarning, match="Every estimate is 0"):
        yax.sweep("//sin", yax.patch(0), mox, lambda out: (out.argmax(1) == 0).mean(), estimate=True)(X)


def halving_module(x):
    return nn.Sequential([lambda x: x / 2]).apply({}, x)


@pytest.mark.parametrize("query", ["//Sequential", "//div"])
@pytest.mark.parametrize("mapped", [0, 1])
def test_under_vmap_axes_count_as_the_tree_shows_them(query, mapped):
    def model(x):
        return jax.vmap(halving_module, mapped, mapped)(x)

    mox, own = yax.make_mox(model)(X), 1 - mapped
    assert yax.query(query, mox)[0].attrs["out_shape"] == X.shape
    run = yax.sweep(query, yax.patch(0), mox, jnp.sum, over=own)
    at = (slice(None),) * own + (1,)
    edited = yax.sub(query, yax.patch(7, at=at), mox)
    for x in (X, normal(3, 3)):
        assert_near(run(x).sort_values("position").change.to_numpy(), -x.sum(mapped) / 2)
        assert_near(edited(x), (x / 2).at[at].set(7))
    with pytest.raises(yax.EditError, match="`over` picks along an axis that `vmap` maps"):
        yax.sweep(query, yax.patch(0), mox, jnp.sum, over=mapped)
    with pytest.raises(yax.EditError, match="`at` picks along an axis that `vmap` maps"):
        yax.sub(query, yax.patch(0, at=np.s_[..., 0] if mapped else 0), mox)


def test_under_vmap_what_could_mean_two_things_is_refused():
    x = normal(3, 3, 2)
    mox, out = yax.make_mox(jax.vmap(halving_module))(x), x / 2
    assert_near(yax.sub("//div", yax.patch(0, at=np.s_[..., 1]), mox)(x), out.at[..., 1].set(0))
    assert_near(yax.sub("//Sequential", yax.patch(x[0, 0], at=np.s_[:, 1]), mox)(x), out.at[:, 1].set(x[0, 0]))
    with pytest.raises(yax.EditError, match="does not tell which axes are mapped"):
        yax.sub("//div", yax.patch(0, at=np.s_[:, 1]), mox)
    with pytest.raises(yax.EditError, match="Patch a node around the map"):
        yax.sub("//Sequential", yax.patch(x[:, 1], at=np.s_[:, 1]), mox)


def test_each_row_gets_a_ref_as_it_was():
    def counting(x):
        y = jnp.sin(x).sum()
        count[...] += 1
        return y + count[...]

    count = jax.new_ref(jnp.zeros(()))
    table = yax.sweep("//sin", yax.patch(0), yax.make_mox(counting)(X), float, over=0)(X)
    assert_near((table.sort_values("position").change.to_numpy(), count[...]), (-np.sin(X).sum(1), 0))


def test_mistakes_are_refused_with_the_fix():
    def run(fn=jnp.sin, query="//sin", metric=jnp.sum, repl=yax.patch(0), **options):  # noqa: B008
        return lambda: yax.sweep(query, repl, yax.make_mox(fn)(X), metric, **options)(X)

    shapes = iter(range(2, 9))
    for message, mistake in {
        "`over` is an axis": run(over=1.5),
        "Only an attention's axes have names": run(over="head"),
        r"`over=2` does not fit //sin.*\(2, 4\)": run(over=2),
        "each once": run(over=(1, -1)),
        "result of one shape": run(lambda x: jnp.split(x, [1], 1), "//split", over=0),
        r"float32\[1,4\] in place of": run(repl=yax.call(lambda x: x[:1]), over=0),
        "nothing to sweep": run(repl=yax.rule(lambda _, node: node)),
        "same keys and shapes": run(metric=lambda _: np.zeros(next(shapes))),
        "has a column `path`": run(metric=lambda out: {"path": 0}),
        "`estimate` is True or False": run(estimate="yes"),
        "with `jax.numpy`": run(metric=lambda out: float(out.sum()), estimate=True),
        "must return floats": run(metric=jnp.argmax, estimate=True),
        "a backward pass for each": run(metric=lambda out: jnp.tile(out, 99), estimate=True),
        "need real floats": run(lambda x: lax.top_k(x, 2)[0], "//top_k", estimate=True),
        "holds a backward pass": run(jax.grad(chain), estimate=True),
        "has no backward pass": run(lambda x: lax.while_loop(lambda y: y.max() > 0.9, jnp.sin, x), estimate=True),
    }.items():
        with pytest.raises(yax.YaxError, match=message):
            mistake()
