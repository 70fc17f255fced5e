"""capture, stats, find_nan, sweep and diff, against arithmetic written out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checks import assert_close, assert_near
from support.kits import BATCH, DEPTH, Layer, X

import yax_nb as yax


@pytest.fixture
def stack(kit):
    return kit.net(Layer("scan", norm=None))


def square(out):
    return (out**2).sum()


def unrolled(model, nudges=(0,) * DEPTH, without=None):
    """The output of `stack`, and that of its dense layer in each iteration."""
    kit, params, x, seen = model.kit, model.params, X, []
    for index, nudge in enumerate(nudges):
        kernel, bias = (params[f"block_0/dense/{name}"][index] for name in (kit.KERNEL, "bias"))
        seen.append(x @ kit.matrix(kernel) + bias + nudge)
        x = x if index == without else x + jax.nn.relu(seen[-1])
    return x @ kit.matrix(params[f"head/{kit.KERNEL}"]) + params["head/bias"], jnp.stack(seen)


def test_capture_gives_values_and_gradients_for_each_layer(kit, stack):
    query, (expected, seen) = f"//Block/{kit.DENSE} | //relu", unrolled(stack)
    out, values = yax.capture(query, stack.mox)(*stack.args)
    assert list(values) == [node.xpath for node in yax.query(query, stack.mox)]
    assert_close((out, *values.values()), (expected, seen, jax.nn.relu(seen)))
    _, gradients = yax.capture(f"//Block/{kit.DENSE}", stack.mox, grads=square)(*stack.args)
    assert_close(*gradients.values(), jax.grad(lambda nudges: square(unrolled(stack, nudges)[0]))(0 * seen))


def test_capture_at_another_batch_size(kit):
    model, x = kit.model("tied"), BATCH[:2]
    _, values = yax.capture(f"//{kit.DENSE}", model.mox)(*kit.arguments(model, x))
    assert_close(*values.values(), x @ kit.matrix(model.params[f"dense/{kit.KERNEL}"]) + model.params["dense/bias"])


def test_patch_takes_captured_values_back_in(stack):
    out, values = yax.capture("//Block", stack.mox)(*stack.args)
    assert_close(stack.migrated(yax.sub("//Block", yax.patch(values), stack.mox))(X + 1), out)


def test_stats_have_a_row_for_each_layer(stack):
    table, seen = yax.stats("//relu", stack.mox)(*stack.args), np.maximum(unrolled(stack)[1], 0)
    assert list(table.iteration) == [0, 1, 2]
    expected = np.stack([seen.mean(1), seen.std(1), seen.min(1), seen.max(1), (seen == 0).sum(1)], 1)
    assert_near(table[["mean", "std", "min", "max", "zeros"]].to_numpy(float), expected)
    assert list(yax.table(table, stack.mox).path) == ["block_0"]


def test_find_nan_names_the_primitive_and_the_layer(stack):
    assert yax.find_nan(stack.mox, grads=square)(*stack.args) is None
    broken = yax.sub("//relu", yax.call(lambda x: jnp.sqrt(-1 - x * x)), stack.mox, iterations=1)
    found = yax.find_nan(broken)(*stack.args)
    assert (found.node.tag, found.module.name, found.iteration, found.phase) == ("sqrt", "block_0", 1, "forward")


def test_find_nan_in_a_gradient(kit):
    model = kit.net(Layer(act=lambda x: jnp.sqrt(0 * x)))
    assert yax.find_nan(model.mox)(*model.args) is None
    found = yax.find_nan(model.mox, grads=square)(*model.args)
    assert (found.node.tag, found.module.name, found.phase) == ("sqrt", "block_0", "backward")


def test_find_nan_in_a_weight(net):
    broken = net.with_params(net.params | {"block_1/dense/bias": jnp.full(4, jnp.nan, jnp.float32)})
    found = yax.find_nan(net.mox)(*broken.args)
    assert (found.node.attrs["path"], found.phase) == ("block_1/dense", "weight")
    assert "block_1/dense/bias" in found.argument


def test_sweep_leaves_out_each_layer(stack):
    table = yax.sweep("//Block", yax.skip(), stack.mox, square)(*stack.args)
    assert sorted(table.iteration) == [0, 1, 2]
    assert_near(table.attrs["baseline"], square(unrolled(stack)[0]))
    assert_near(list(table.metric), [square(unrolled(stack, without=index)[0]) for index in table.iteration])


def test_diff(kit, stack):
    edited = yax.sub(f"//Block/{kit.DENSE}", yax.lora(2), yax.sub("//relu", yax.call(jax.nn.gelu), stack.mox))
    table = yax.diff(stack.mox, edited)
    rows = set(zip(table.status, table.name, table.params_change))
    assert {row for row in rows if row[2]} == {("added", "lora", DEPTH * 16)}
    assert {("removed", "relu", 0), ("added", "gelu", 0)} <= rows
    assert table.flops_change.sum() == edited.attrs["flops"] - stack.mox.attrs["flops"]
    assert yax.diff(stack.mox, kit.trace(stack)).empty
