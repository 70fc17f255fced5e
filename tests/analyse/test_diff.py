"""`diff`, against counts by hand."""

import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.edit_models import Lifted
from support.inside_models import MLP, Block, Stack

import yax_nb as yax

X = jax.ShapeDtypeStruct((2, 3), jnp.float32)


def rows(before, after):
    table = yax.diff(before, after)
    assert table.params_change.sum() == after.attrs.get("num_params", 0) - before.attrs.get("num_params", 0)
    assert table.flops_change.sum() == after.attrs["flops"] - before.attrs["flops"]
    names = table.name.fillna(table.type).fillna(table.primitive)
    return list(zip(table.status, names, table.params_change, table.flops_change))


def test_two_traces_of_one_model_do_not_differ():
    x = jax.ShapeDtypeStruct((2, 4, 4), jnp.float32)
    assert rows(yax.make_mox(Block())(x), yax.make_mox(Block())(x)) == []


def test_a_replaced_function_is_one_row_out_and_one_in():
    before = yax.make_mox(MLP())(X)
    after = yax.sub("//relu", yax.call(jax.nn.gelu), before)
    assert rows(before, after) == [("removed", "relu", 0, -8), ("added", "gelu", 0, 64)]
    table = yax.diff(before, after)
    assert list(yax.table(table, after).name) == ["gelu"]
    assert yax.query(table.xpath_before[0], before) == yax.query("//relu", before)


def test_a_changed_module_covers_its_primitives():
    before, after = yax.make_mox(MLP(4))(X), yax.make_mox(MLP(8))(X)
    assert rows(before, after) == [
        ("changed", "MLP", 0, 0),
        ("changed", "up", 16, 56),
        ("changed", "relu", 0, 8),
        ("changed", "down", 8, 32),
    ]
    assert "features: 4 -> 8" in yax.diff(before, after).detail[1]


def test_a_helper_method_is_not_taken_for_the_owner_of_weights():
    class Helped(nn.Module):
        def double(self, x):
            return x * 2

        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(self.double(x))

    before = yax.make_mox(Helped())(X)
    after = yax.sub("//Dense", yax.lora(2), before)
    assert [row[:3] for row in rows(before, after) if row[2]] == [("added", "lora", 12)]


def test_remat_does_not_seem_to_replace_what_it_holds():
    before = yax.make_mox(MLP())(X)
    assert rows(before, yax.sub("//MLP", yax.remat(), before)) == [("added", "remat", 0, 0)]


def test_a_weight_that_another_call_still_uses_is_not_removed():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x, twice):
            dense = nn.Dense(3)
            return dense(jnp.sin(dense(x) if twice else x))

    found = rows(yax.make_mox(Twice())(X, True), yax.make_mox(Twice())(X, False))
    assert found == [("removed", "Dense_0", 0, -42)]


def test_constants_and_unknown_costs():
    table = yax.diff(yax.make_mox(lambda x: x * 2)(X), yax.make_mox(lambda x: jax.pure_callback(abs, X, x * 3))(X))
    assert (table.status[0], table.detail[0]) == ("changed", "in: float32[2,3], 2.0 -> float32[2,3], 3.0")
    assert table.flops_change.isna().sum() == 1


def test_long_runs_of_like_nodes():
    def chain(step):
        def f(x):
            for index in range(600):
                x = step(index, x) + 1
            return x

        return yax.make_mox(f)(X)

    before = chain(lambda _, x: jnp.sin(x))
    assert rows(before, chain(lambda i, x: x if i == 300 else jnp.sin(x))) == [("removed", "sin", 0, -6)]
    swapped = rows(before, chain(lambda _, x: jnp.cos(x)))
    assert swapped == [("removed", "sin", 0, -6), ("added", "cos", 0, 6)] * 600


def test_takes_only_trees():
    with pytest.raises(yax.YaxError, match="compares two Moxes"):
        yax.diff(yax.make_mox(jnp.sin)(X), MLP())


def test_a_scan_does_not_change_with_the_weights_of_its_body():
    model, x = Lifted("scan"), jnp.ones((2, 8))
    mox = yax.make_mox(model)(x)
    rows = yax.diff(mox, yax.sub("//Dense", yax.lora(2), mox))
    assert list(zip(rows.status, rows.primitive)) == [("added", "module_call"), ("added", "add")]
    assert rows.params_change.sum() == 128


def test_settings_that_read_alike_are_compared_by_their_parts():
    class Configured(nn.Dense):
        config: object = None

    def mox(deviation, window):
        config = types.SimpleNamespace(padding="x" * 300, window=window)
        return yax.make_mox(Configured(2, kernel_init=nn.initializers.normal(deviation), config=config))(X)

    assert rows(mox(1.0, 3), mox(1.0, 3)) == []
    assert list(yax.diff(mox(1.0, 3), mox(0.5, 4)).detail) == ["kernel_init.stddev: 1.0 -> 0.5; config.window: 3 -> 4"]


def test_branches_that_change_places():
    one, other = (
        yax.make_mox(lambda x, branches=branches: jax.lax.cond(x.sum() > 0, *branches, x))(X)
        for branches in [(jnp.sin, jnp.positive), (jnp.positive, jnp.sin)]
    )
    assert sorted(yax.diff(one, other).status) == ["added", "removed"]


@pytest.mark.parametrize("edit", [("//tanh", yax.call(jnp.sin)), ("//Dense", yax.patch(0)), ("//Dense", yax.lora(2))])
def test_an_edit_of_some_iterations_says_which(edit):
    mox = yax.make_mox(Stack())(X)
    first, last = (yax.sub(*edit, mox, iterations=[index]) for index in (0, -1))
    assert yax.query("//@edited_in", last) == ((2,),)
    assert "edited_in: (0,) -> (2,)" in "".join(yax.diff(first, last).detail)
    for picture in repr(last), last._repr_html_(), yax.to_graphviz(last).source:
        assert "edited in iteration 2" in picture


def test_rolled_blocks_and_stored_kernels_read_as_what_they_are():
    model, x = nn.Sequential([nn.Dense(3) for _ in range(3)]), jnp.ones((1, 3))
    mox = yax.make_mox(model.apply)(jax.eval_shape(model.init, jax.random.key(0), x), x)
    rolled = yax.diff(mox, yax.sub("//Dense[position() > 1]", yax.roll(), mox))
    assert rolled.detail.tolist() == ["rolled into a scan", "rolled into a scan", "rolls 2 x Dense"]
    small = yax.diff(mox, yax.sub("(//Dense)[1]", yax.quantize(8), mox))
    assert list(zip(small.status, small.name)) == [("changed", "layers_0"), ("added", "quantize")]
