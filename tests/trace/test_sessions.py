"""A notebook's kernel lives for days: tracing must leave nothing behind, whatever happens during it."""

import gc
import inspect
import itertools
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.extend import core
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.checks import assert_tight, numpy_normal
from support.tracing_checks import nodes, paths, stablehlo
from support.zoo import MLP, ZOO, random_variables

import yax_nb as yax
from yax_nb._frameworks.interface import listening
from yax_nb._trace.folding import census
from yax_nb._trace.running import stack as recorder

X = numpy_normal(2, 4)
VARIABLES = random_variables(MLP(), X)


class Hooked(nn.Module):
    """Calls `hook` in the middle of its work."""

    hook: object

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(8)(x)
        self.hook()
        return nn.Dense(3)(x)


def program_text(fn):
    """With the name stacks, where a scope that was left open would show."""
    return jax.make_jaxpr(lambda *args: fn(*args))(VARIABLES, X).pretty_print(name_stack=True)


def assert_nothing_is_left(text):
    assert listening.get() is None
    assert program_text(MLP().apply) == text and "yax" not in text
    assert paths(yax.make_mox(MLP().apply)(VARIABLES, X)) == ["", "Dense_0", "Dense_1"]


@pytest.mark.parametrize("lift", [lambda cls: cls, nn.jit], ids=["jit", "nn.jit"])
def test_no_marker_gets_into_the_users_caches(lift):
    apply = jax.jit(lift(MLP)().apply)
    assert paths(yax.make_mox(apply)(VARIABLES, X)) == ["", "Dense_0", "Dense_1"]
    assert "yax" not in program_text(apply)


def step(carry, _=None):
    variables, x = carry
    return (variables, x + MLP().apply(variables, x).sum()), None


@pytest.mark.parametrize(
    "fn",
    [
        jax.jit(step, inline=True),
        jax.checkpoint(step),
        jax.grad(lambda carry: jax.jit(step)(carry)[0][1].sum()),
        lambda carry: jax.lax.scan(step, carry, length=2),
        lambda carry: jax.lax.cond(True, step, step, carry),
    ],
    ids=["inline jit", "checkpoint", "grad of jit", "scan", "cond"],
)
def test_a_function_that_jax_caches_shows_its_modules_every_time(fn):
    for _ in range(2):
        assert paths(yax.make_mox(fn)((VARIABLES, X)))[:3] == ["", "Dense_0", "Dense_1"]


def test_lifted_classes_that_live_on_show_their_modules_every_time():
    jitted, checkpointed = nn.jit(MLP), nn.remat(MLP)
    for model in (jitted(), nn.Sequential([jitted(), checkpointed()])):
        variables = random_variables(model, X)
        first, second = (paths(yax.make_mox(model.apply)(variables, X)) for _ in range(2))
        assert first == second and first[-1].endswith("Dense_1")


def test_no_marker_is_left_in_what_a_mox_runs():
    mox = yax.make_mox(jax.jit(nn.remat(MLP)().apply))(VARIABLES, X)
    assert "yax" not in program_text(mox)


@pytest.mark.parametrize("lift", [lambda cls: cls, nn.remat, nn.jit], ids=["plain", "remat", "jit"])
@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_of_the_model_passes_through(kind, lift):
    def fail():
        raise kind("the user's own")

    text = program_text(MLP().apply)
    with pytest.raises(kind, match="the user's own") as caught:
        yax.make_mox(lift(Hooked)(fail).apply)(VARIABLES, X)
    assert caught.traceback[-1].name == "fail"
    assert_nothing_is_left(text)


def interrupted_at(point, fn):
    """Interrupts `fn` on entry to the `point`th function of ours. False if it ends first."""
    ours, steps = os.path.dirname(yax.__file__), itertools.count()

    def on_call(frame, event, _):
        # The garbage collector enters a generator to close it, and Python drops what is raised there.
        is_function = not frame.f_code.co_flags & inspect.CO_GENERATOR
        if frame.f_code.co_filename.startswith(ours) and is_function and next(steps) == point:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        fn()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def test_an_interrupt_at_any_point():
    text = program_text(MLP().apply)
    mox = yax.make_mox(MLP().apply)(VARIABLES, X)
    for point in itertools.count(0, 37):
        if not interrupted_at(point, lambda: yax.make_mox(MLP().apply)(VARIABLES, X).to_dict()):
            break
        assert_nothing_is_left(text)
    assert point > 500
    for point in range(0, 1000, 131):  # while it traces again
        assert interrupted_at(point, lambda: mox(VARIABLES, X[:1]))
    assert stablehlo(mox, VARIABLES, X[:1]) == stablehlo(MLP().apply, VARIABLES, X[:1])


def test_an_interrupt_while_editing_looking_inside_or_exporting(tmp_path):
    text, mox = program_text(MLP().apply), yax.make_mox(MLP().apply)(VARIABLES, X)

    def work():
        edited = yax.sub("//Dense", yax.lora(2), mox)
        out, _ = jax.eval_shape(yax.capture("//Dense", edited), yax.migrate(edited, VARIABLES), X)
        return out.shape, yax.export(edited, tmp_path / "model.xml").read_text(), len(yax.diff(mox, edited))

    expected = work()
    for point in itertools.count(0, 499):
        if not interrupted_at(point, work):
            break
        assert_nothing_is_left(text)
    assert point > 2000 and work() == expected
    assert [path.name for path in tmp_path.iterdir()] == ["model.xml"]


def test_threads_do_not_mix():
    """Two traces and a plain call are all in the middle of their models at the same moment."""
    meet = threading.Barrier(3, timeout=60).wait

    class Other(Hooked):
        pass

    with ThreadPoolExecutor(3) as pool:
        first = pool.submit(yax.make_mox(Hooked(meet).apply), VARIABLES, X)
        second = pool.submit(yax.make_mox(Other(meet).apply), VARIABLES, X[:1])
        plain = pool.submit(program_text, Hooked(meet).apply)
    for future, kind, rows in ((first, "Hooked", 2), (second, "Other", 1)):
        found = [(n.attrs["type"], n.attrs["in_shape"][0]) for n in nodes(future.result()) if "type" in n.attrs]
        assert found == [(kind, rows), ("Dense", rows), ("Dense", rows)]
    assert "yax" not in plain.result()


def test_threads_share_one_mox():
    mox = yax.make_mox(MLP().apply)(VARIABLES, X)

    def rows(count):
        return jax.eval_shape(mox, VARIABLES, numpy_normal(count, 4)).shape[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(rows, [1, 2, 3, 4] * 3)) == [1, 2, 3, 4] * 3


def test_a_trace_inside_a_trace():
    inner = []
    model = Hooked(lambda: inner.append(yax.make_mox(MLP().apply)(VARIABLES, X)))
    outer = yax.make_mox(model.apply)(VARIABLES, X)
    assert paths(outer) == paths(inner[0]) == ["", "Dense_0", "Dense_1"]


class Nested(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, x):
        return Nested(self.depth - 1)(x) if self.depth > 1 else jnp.sin(x)


def nested_jits(depth, calls=1):
    """Each level is traced before the next, so that JAX itself never recurses."""
    fn = jnp.sin
    for _ in range(depth):
        fn = jax.jit(lambda x, fn=fn: [fn(x) for _ in range(calls)][-1])
        yield fn


def test_the_deepest_tree_can_be_used():
    mox = yax.make_mox(Nested(recorder.MAX_CALL_DEPTH).apply)({}, X)
    assert nodes(mox)[-1].attrs["level"] == recorder.MAX_CALL_DEPTH + 1
    assert mox.attrs["flops"] == 8 and '"sin"' in mox.to_json() and "Nested" in repr(mox)
    assert_tight(mox({}, X), jnp.sin(X))


@pytest.mark.parametrize("depth", [recorder.MAX_CALL_DEPTH + 1, 10**9])
def test_modules_nested_too_deep_are_refused(depth):
    text = program_text(MLP().apply)
    with pytest.raises(yax.TraceError, match=f"nested {recorder.MAX_CALL_DEPTH} deep"):
        yax.make_mox(Nested(depth).apply)({}, X)
    assert_nothing_is_left(text)


def test_functions_nested_to_the_limit_and_past_it():
    def fn(x, depth):
        return [level(x) for level in nested_jits(depth)][-1]

    deepest = yax.make_mox(fn)(X, census.MAX_DEPTH - 1).children[-1]
    assert deepest.to_dict()["attrs"]["flops"] == 8 and "<lambda>" in repr(deepest)
    with pytest.raises(yax.TraceError, match=f"more than {census.MAX_DEPTH} levels deep"):
        yax.make_mox(fn)(X, census.MAX_DEPTH + 1)


def test_endless_recursion_is_refused():
    def endless(x):
        return endless(x)

    with pytest.raises(yax.TraceError, match="too deeply"):
        yax.make_mox(endless)(X)


def test_a_tree_too_big_is_refused_before_it_is_built():
    *_, doubling = nested_jits(30, calls=2)
    with pytest.raises(yax.TraceError, match="more than 1,000,000 equations"):
        yax.make_mox(doubling)(X)


def test_too_many_calls_are_refused_while_tracing(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_CALLS", 20)

    def endless(x):
        while True:
            x = Nested(1).apply({}, x)

    with pytest.raises(yax.TraceError, match="20 module calls"):
        yax.make_mox(endless)(X)


def alive():
    gc.collect()
    kinds = {core.Jaxpr, jax.Array, yax.Expr, recorder.Frame, nn.Module}
    objects = gc.get_objects()
    wanted = {found for found in set(map(type, objects)) if not kinds.isdisjoint(found.__mro__)}
    return {id(each): each for each in objects if type(each) in wanted}


@pytest.mark.parametrize("name", ["scanned", "gradient"])
def test_memory_does_not_grow(name):
    specimen = ZOO.get(name, ZOO["mlp"])
    apply = specimen.model.apply
    fn = jax.grad(lambda *args: apply(*args).sum()) if name == "gradient" else apply

    def work(rounds):
        for _ in range(rounds):
            mox = yax.make_mox(fn)(specimen.variables, *specimen.args)
            mox.to_dict()
        return weakref.ref(mox)

    work(2)
    before = alive()  # held, since JAX's caches may drop what other tests left, and that would hide growth
    last = work(4)
    assert [type(each) for key, each in alive().items() if key not in before] == []
    assert last() is None


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_weights(axis_type):
    mesh = jax.make_mesh((2, 4), ("data", "model"), (axis_type,) * 2)
    model = nn.Sequential([nn.Dense(8), nn.gelu])
    plain = random_variables(model, X)
    specs = {"params": {"layers_0": {"kernel": P(None, "model"), "bias": P("model")}}}
    variables = jax.device_put(plain, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    unsharded = yax.make_mox(model.apply)(plain, X)
    with jax.set_mesh(mesh):
        mox = yax.make_mox(model.apply)(variables, x)
        assert [weight.sharding.spec for weight in mox.weights] == [P("model"), P(None, "model")]
        assert (mox.attrs["num_params"], mox.attrs["flops"]) == (40, unsharded.attrs["flops"])
        assert stablehlo(mox, variables, x) == stablehlo(unsharded, variables, x)
        assert stablehlo(mox, variables, x) == stablehlo(model.apply, variables, x)
        compiled = jax.jit(mox).lower(variables, x).compile()
        assert "all-gather" not in compiled.as_text()
        results = [compiled(variables, x), mox(variables, x)]
    for result in results:
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, P("data", "model")), 2)
        assert_tight(result, jax.jit(model.apply)(plain, X))
