"""`capture` and `stats` inside `while`, and `capture(inputs=True)`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support.checks import assert_near, normal
from support.inside_models import weights

import yax_nb as yax

START = np.float32([8, 4])


def halving(x):
    return lax.while_loop(lambda y: y.max() > 1, lambda y: y / 2, x)


def halves(steps, start=START):
    return start / 2 ** np.arange(1, steps + 1)[:, None]


def only(values):
    (value,) = values.values()
    return value


@pytest.fixture(scope="module")
def mox():
    return yax.make_mox(halving)(START)


def test_only_the_steps_that_ran_come_back(mox):
    run = yax.capture("//div", mox)
    for scale, steps in ((1, 3), (4, 5), (0.25, 1), (0.01, 0)):
        out, values = run(START * scale)
        assert values.steps == steps
        assert_near((out, only(values)), (START * scale / 2**steps, halves(steps, START * scale)))
    assert jax.tree.map(jnp.sum, values).steps == 0 and len(jax.tree.leaves(values)) == 1


def test_the_test_of_a_loop_runs_once_more(mox):
    _, values = yax.capture("//div | //gt", mox, max_steps=9, reduce=jnp.max)(START)
    assert list(values.steps.values()) == [4, 3]
    assert [value.tolist() for value in values.values()] == [[True, True, True, False], [4, 2, 1]]


def test_an_overflow_is_said_and_leaves_the_first_steps(mox):
    run = yax.capture("//div", mox, max_steps=2)
    for way in (run, jax.jit(run)):
        with pytest.warns(yax.YaxWarning, match="ran 3 steps, and only the first 2.*`max_steps=3`"):
            out, values = jax.block_until_ready(way(START))
            jax.effects_barrier()
        assert_near((out, only(values), values.steps), (START / 8, halves(2), 3))
    with pytest.warns(yax.YaxWarning, match="ran 3 steps"):
        assert list(yax.stats("//div", mox, max_steps=2)(START)["max"]) == [4, 2]


def test_under_jit_and_vmap_the_steps_that_did_not_run_are_missing(mox):
    _, values = jax.jit(jax.vmap(yax.capture("//div", mox, max_steps=4)))(np.stack([START, START / 4]))
    gap = np.full((3, 2), np.nan)
    assert_near(only(values), np.stack([[*halves(3), gap[0]], [*halves(1, START / 4), *gap]]))
    assert values.steps.tolist() == [3, 1]
    _, whole = jax.jit(yax.capture("//div", mox, max_steps=4, reduce=jnp.argmin))(START)
    assert only(whole).tolist() == [1, 1, 1, -(2**31)]


def test_loops_in_loops():
    def model(x):
        def round_(carry):
            scanned = lax.scan(lambda _, scale: (None, halving(x * scale)), None, carry[0] * jnp.array([0.25, 0.5]))
            return carry[0] + 1, scanned[1]

        return lax.while_loop(lambda carry: carry[0] < 3, round_, (1.0, jnp.zeros((2, 2))))[1]

    nested = yax.make_mox(model)(START)
    _, values = yax.capture("//div", nested, reduce=jnp.max)(START)
    assert values.steps.tolist() == [[1, 2], [2, 3]]
    assert_near(only(values), np.array([[[1, np.nan, np.nan], [2, 1, np.nan]], [[2, 1, np.nan], [4, 2, 1]]]))
    table = yax.stats("//div", nested)(START)
    rows = dict(zip(zip(table.step, table.iteration), table["max"]))
    assert len(rows) == 8 and [rows[(1, step), 1] for step in range(3)] == [4, 2, 1]


def test_a_loop_in_a_branch_that_is_not_taken_has_no_steps():
    branched = yax.make_mox(lambda x: lax.cond(x[0] < 0, halving, jnp.sin, x))(START)
    _, values = yax.capture("//div", branched)(START)
    assert (values.steps, only(values).shape) == (0, (0, 2))
    assert yax.stats("//div", branched)(START).empty


def test_on_a_mesh_and_with_a_loop_of_its_own_on_each_device():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(START, P("data"))
        _, values = yax.capture("//div", yax.make_mox(halving)(x), max_steps=4)(x)
        assert_near(only(values), halves(3))
        assert only(values).sharding.spec[1] == "data"
        _, values = yax.capture("//div", yax.make_mox(jax.shard_map(halving, out_specs=P("data")))(x))(x)
    assert values.steps.tolist() == [3, 2]
    assert_near(only(values)[..., 0], np.array([[4, 2, 1], [2, 1, np.nan]]))


class Mixer(nn.Module):
    def __call__(self, x, mode, pair, scale=None, name=""):
        return x * scale + pair["b"]


class Outer(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Mixer()(nn.Dense(2)(x), "add", {"b": x + 1, "a": x + 2}, scale=x + 3, name="mix")


def test_inputs_are_the_arguments_as_they_were_passed():
    x = normal(2)
    variables = weights(Outer(), x)
    traced, dense = yax.make_mox(Outer().apply)(variables, x), variables["params"]["Dense_0"]
    _, values = yax.capture("//Dense | //Mixer | //mul", traced, inputs=True)(variables, x)
    hidden = x @ dense["kernel"] + dense["bias"]
    assert_near(
        list(values.values()), [(x,), (hidden, None, {"a": x + 2, "b": x + 1}, {"scale": x + 3}), (hidden, x + 3)]
    )


def test_inputs_inside_a_loop(mox):
    _, values = yax.capture("//div", mox, inputs=True, max_steps=3)(START)
    assert_near(only(values), (2 * halves(3), np.full(3, 2.0)))


def test_mistakes_are_refused_with_the_fix(mox):
    def loud(x):
        jax.debug.callback(lambda: None)
        return halving(x)

    for message, mistake in {
        "`max_steps` is how many": lambda: yax.stats("//div", mox, max_steps=0),
        "under `jit`.*`max_steps=32`": lambda: jax.jit(yax.capture("//div", mox))(START),
        "side effects": lambda: yax.capture("//div", yax.make_mox(loud)(START))(START),
        "each example ends": lambda: yax.capture("//div", yax.make_mox(jax.vmap(halving))(START))(START),
        "does not go with `grads`": lambda: yax.capture("//div", mox, inputs=True, grads=True),
        "includes the root": lambda: yax.capture("/*", mox, inputs=True)(START),
        "cannot hand out captured values by step": lambda: yax.sub("//div", yax.patch({'//div[@path=""]': START}), mox),
    }.items():
        with pytest.raises(yax.YaxError, match=message):
            mistake()
