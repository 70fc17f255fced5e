"""`memory`: which gradient it is about, and its heat column."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.checks import KEY

import yax_nb as yax

MODEL = nn.Sequential([nn.Dense(8, use_bias=False), jnp.sin, nn.Dense(2, use_bias=False)])
X = jax.ShapeDtypeStruct((1000, 4), jnp.float32)
VARIABLES = jax.eval_shape(MODEL.init, KEY, X)
MOX = yax.make_mox(MODEL.apply)(VARIABLES, X)
HIDDEN = 1000 * 8 * 4


def saved(mox, **options):
    table = yax.memory(mox, **options).fillna({"type": "root"})
    return {
        row.name or row.type if isinstance(row.name, str) else row.type: row.saved_bytes
        for row in table.itertuples()
        if row.saved_bytes
    }


def test_a_function_of_the_output_keeps_values_of_its_own():
    assert saved(MOX) == {"Sequential": HIDDEN, "layers_2": HIDDEN}
    assert saved(MOX, grads=lambda out: jnp.sin(out).sum()) == {**saved(MOX), "root": 1000 * 2 * 4}


@pytest.mark.parametrize("wrap", [lambda step: step, jax.jit])
def test_a_traced_step_has_its_own_backward_pass(wrap):
    def step(variables, x):
        grads = jax.grad(lambda variables: MODEL.apply(variables, x).sum())(variables)
        return jax.tree.map(jnp.subtract, variables, grads)

    mox = yax.make_mox(wrap(step))(VARIABLES, X)
    assert saved(mox) == saved(MOX)
    with pytest.raises(yax.YaxError, match="backward pass of its own"):
        yax.memory(mox, grads=jnp.sum)


def test_weights_that_are_closed_over_or_in_no_module():
    variables = jax.tree.map(lambda w: jnp.ones(w.shape), VARIABLES)
    assert saved(yax.make_mox(lambda x: MODEL.apply(variables, x))(X)) == saved(MOX)
    assert saved(yax.make_mox(lambda w, x: jnp.sin(x @ w))(jnp.ones((4, 8)), X)) == {"root": HIDDEN}


def test_what_has_no_gradient():
    assert saved(yax.make_mox(lambda *args: MODEL.apply(*args).argmax())(VARIABLES, X)) == {}
    looped = yax.make_mox(lambda *args: jax.lax.while_loop(lambda y: y.sum() < 1, jnp.exp, MODEL.apply(*args)))(
        VARIABLES, X
    )
    with pytest.raises(ValueError, match="grads=False"):
        yax.memory(looped)
    table = yax.memory(looped, grads=False)
    assert (list(table.param_bytes[:2]), "saved_bytes" in table) == ([128, 64], False)
    with pytest.raises(yax.YaxError, match="`grads` is"):
        yax.memory(MOX, grads="yes")


@pytest.mark.parametrize(
    ("column", "whole", "last"), [("saved_bytes", "64 KB", "32 KB"), ("param_bytes", "192 B", "64 B")]
)
def test_the_heat_adds_up_over_a_subtree(column, whole, last):
    table = yax.memory(MOX)
    viewer = yax.show(MOX, table, column=None if column == "saved_bytes" else column)
    page = viewer._opening["page"]
    heat = {row["name"]: row["heat"] and row["heat"][0] for rows in page["lists"].values() for row in rows}
    assert (page["root"]["heat"][0], heat["layers_2"]) == (whole, last)


def test_what_flash_attention_keeps_is_not_put_down_to_a_dropout_in_its_blocks():
    class Attention(nn.Module):
        @nn.compact
        def __call__(self, x):
            q = nn.Dense(4)(x)
            return nn.Dropout(0.0, deterministic=True)(jax.nn.softmax(q @ q.T)) @ q

    mox = yax.make_mox(nn.Sequential([Attention()]))(jnp.ones((8, 4)))
    saved = yax.memory(yax.sub("/*", yax.flash_attention(4), mox)).groupby("type").saved_bytes.sum()
    assert saved["Dropout"] == 0 and saved["Attention"] >= 8 * 4 * 4
