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


@pytest.mark.parametrize("estimate", [False, True])
def test_sweep_over_each_feature_of_each_layer(kit, stack, estimate):
    shift = yax.wrap(lambda dense, x: dense(x) + 1)
    table = yax.sweep(f"//Block/{kit.DENSE}", shift, stack.mox, square, over=0, estimate=estimate)(*stack.args)
    table, zeros = table.sort_values(["iteration", "position"]), np.zeros((DEPTH, 4), np.float32)

    def loss(nudges):
        return square(unrolled(stack, nudges)[0])

    exact = np.array([loss(one.reshape(DEPTH, 4)) - loss(zeros) for one in np.eye(DEPTH * 4, dtype=np.float32)])
    assert_near(table.change.to_numpy(), jax.grad(loss)(zeros).ravel() if estimate else exact, 1e-4)


def test_capture_of_inputs_and_a_patch_of_one_feature(kit, stack):
    query, (_, seen) = f"//Block/{kit.DENSE}", unrolled(stack)
    _, values = yax.capture("//relu", stack.mox, inputs=True)(*stack.args)
    assert_close(*values.values(), (seen,))
    _, values = yax.capture(query, stack.mox, inputs=True)(*stack.args)
    assert_close(*values.values(), (X + jnp.cumsum(jax.nn.relu(seen), 0) - jax.nn.relu(seen),))
    raised = dict.fromkeys(values, seen + 1)
    edited = yax.sub(query, yax.patch(raised, at=2), stack.mox, iterations=1)
    assert_close(stack.migrated(edited)(), unrolled(stack, np.outer([0, 1, 0], [0, 0, 1, 0]))[0])


def test_weight_table_and_leaf(kit, stack):
    table = yax.weight_table("/*", stack.mox, stack.weights).query("collection == 'params'")
    assert sorted(table.path) == sorted(stack.params)
    for row in table.itertuples():
        array = np.asarray(stack.params[row.path])
        assert (row.shape, row.dtype, row.bytes, row.nans) == (array.shape, "float32", array.nbytes, 0)
        assert_near([row.norm, row.min, row.max], [np.linalg.norm(array), array.min(), array.max()])
        assert yax.query(row.xpath, stack.mox)[0].attrs["path"] == row.path.rpartition("/")[0]
    biases = {"block_0/dense/bias", "head/bias"}
    for selection, leaf in (("/*", "bias"), (f"//{kit.DENSE}", ["bias"]), (table[table.path.isin(biases)], None)):
        picked, rest = yax.split(selection, stack.mox, stack.weights, leaf=leaf)
        assert set(kit.rest(rest)) == set(stack.params) - biases
        assert_close(stack.using(weights=yax.join(picked, rest))(), stack())
        assert (
            sum(flag is True for flag in jax.tree.leaves(yax.mask(selection, stack.mox, stack.weights, leaf=leaf))) == 2
        )
    assert set(yax.weight_table("/*", stack.mox, leaf="bias").path) == biases
    with pytest.raises(yax.EditError, match=r"no array named 'bais'\. Did you mean `?'?bias"):
        yax.split("/*", stack.mox, stack.weights, leaf="bais")
