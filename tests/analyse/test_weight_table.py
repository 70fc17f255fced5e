"""`weight_table` in the odd cases. tests/conformance has the plain ones."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support.checks import normal

import yax_nb as yax

X = normal(2, 4)


class Tied(nn.Module):
    @nn.compact
    def __call__(self, x):
        dense = nn.Dense(4, name="dense")
        return dense(dense(x)) + self.param("shift", nn.initializers.zeros, (4,))


VARIABLES = {
    "params": {
        "dense": {"kernel": jnp.full((4, 4), 1e30), "bias": jnp.array([0, 0, jnp.nan, jnp.inf])},
        "shift": jnp.array([1, 2, 2, jnp.inf], jnp.bfloat16),
    }
}


@pytest.fixture(scope="module")
def mox():
    return yax.make_mox(Tied().apply)(VARIABLES, X)


def test_each_array_has_one_row_and_a_huge_one_a_finite_norm(mox):
    table = yax.weight_table("//module_call", mox, VARIABLES["params"]).set_index("path").sort_index()
    assert list(table.index) == ["dense/bias", "dense/kernel", "shift"]
    np.testing.assert_allclose(table.norm, [np.nan, 4e30, np.inf], rtol=1e-6)
    assert table[["zeros", "nans", "infs", "bytes"]].values.tolist() == [[2, 1, 1, 16], [0, 0, 0, 64], [0, 0, 1, 8]]


def test_shapes_alone_give_no_figures(mox):
    for weights in (None, jax.eval_shape(lambda: VARIABLES)):
        table = yax.weight_table("//Dense", mox, weights)
        assert list(table["shape"]) == [(4,), (4, 4)] and "norm" not in table


def test_a_row_stands_for_its_array_and_not_for_all_that_its_module_holds(mox):
    table = yax.weight_table("/*", mox, VARIABLES)
    row = table[table.path == "shift"]
    for selection in (row, row.iloc[0], [row]):
        assert list(yax.split(selection, mox, VARIABLES)[0]["params"]) == ["shift"]
    with pytest.raises(yax.EditError, match="Keep the columns `path` and `collection`"):
        yax.split(row.xpath, mox, VARIABLES)
    assert yax.show(mox, table, column="zeros").selected[0].name == "dense"


def test_the_sharding_is_that_of_the_weights_given(mox):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("model",)), P("model"))
    table = yax.weight_table("//Dense", mox, jax.device_put(VARIABLES, sharding), leaf="kernel")
    assert (list(table.sharding), list(table["max"])) == (["P('model')"], [np.float32(1e30)])


def test_mistakes_are_refused_with_the_fix(mox):
    for message, mistake in {
        "matches nothing": lambda: yax.weight_table("//Conv", mox),
        "`leaf` is the name": lambda: yax.mask("//Dense", mox, VARIABLES, leaf=3),
        "no array named 'shift'.*bias, kernel": lambda: yax.split("//Dense", mox, VARIABLES, leaf=["bias", "shift"]),
        "not the weights that the Mox takes": lambda: yax.weight_table("//Dense", mox, {"other": X}),
        "outside `jit`": lambda: jax.jit(lambda v: yax.weight_table("//Dense", mox, v))(VARIABLES),
    }.items():
        with pytest.raises(yax.YaxError, match=message):
            mistake()
