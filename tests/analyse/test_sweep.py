"""`sweep`, against each single edit."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checks import assert_near, normal
from support.inside_models import MLP, Stack, weights

import yax_nb as yax

X = normal(2, 3)


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, name="last")(Stack(name="stack")(x))


def metric(out):
    return (out**2).mean()


@pytest.mark.parametrize(("query", "repl"), [("//Dense", yax.patch(0)), ("//tanh | //Stack", yax.skip())])
def test_each_row_equals_that_single_edit(query, repl):
    variables = weights(Mixed(), X)
    mox = yax.make_mox(Mixed().apply)(variables, X)
    table = yax.sweep(query, repl, mox, metric)(variables, X)
    assert sorted(table.iteration.fillna(-1)) == [-1, 0, 1, 2]
    assert list(table.change.abs()) == sorted(table.change.abs(), reverse=True)
    baseline = metric(Mixed().apply(variables, X))
    assert_near(table.attrs["baseline"], baseline)
    for index, iteration in enumerate(table.iteration.fillna(-1)):
        edited = yax.sub(table.iloc[index], repl, mox, iterations=None if iteration < 0 else [iteration])
        single = metric(edited(variables, X))
        assert_near([table.metric[index], table.change[index]], [single, single - baseline], 1e-4)


def test_rows_equal_a_loop_by_hand_and_need_one_compilation(caplog):
    mox = yax.make_mox(Stack().apply)(weights(Stack(), X), X)
    x = np.asarray(normal(5, 3))
    variables = weights(Stack(), x)
    dense = jax.device_get(variables["params"]["layers"]["dense"])

    def without(skipped):
        h = x
        for layer in sorted({0, 1, 2} - {skipped}):
            h = h + np.tanh(h @ dense["kernel"][layer] + dense["bias"][layer])
        return metric(h)

    run = yax.sweep("//Dense", yax.patch(0), mox, lambda out: float(metric(np.asarray(out))))
    with jax.log_compiles():
        table, again = run(variables, x), run(variables, x)
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 1
    assert_near(list(table.metric), list(map(without, table.iteration)))
    assert table.equals(again)


def test_an_edit_that_gives_nan_spoils_only_its_row_and_comes_first():
    variables = weights(MLP(), X)
    mox = yax.make_mox(MLP().apply)(variables, X)
    repl = yax.rule(lambda _, node: yax.patch(jnp.nan if node.name == "down" else 0))
    table = yax.sweep("//Dense", repl, mox, metric)(variables, X)
    assert list(zip(table.path, table.change.isna())) == [("down", True), ("up", False)]


def test_mistakes_are_refused_with_the_fix():
    mox = yax.make_mox(jnp.sin)(X)
    with pytest.raises(yax.YaxError, match=r"a real number.*but it returns \[float32\[2,3\]\]"):
        yax.sweep("//sin", yax.skip(), mox, lambda out: [out])(X)
    with pytest.raises(yax.YaxError, match="`metric` is a function"):
        yax.sweep("//sin", yax.skip(), mox, "loss")
    with pytest.raises(yax.QueryError, match="matches nothing"):
        yax.sweep("//cos", yax.skip(), mox, metric)
