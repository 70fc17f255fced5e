"""Captures, patches, sweeps and tables of weights on models that are grouped, rolled or quantised."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import attentions
from support.checks import assert_near, numpy_normal

import yax_nb as yax

DEPTH, WIDTH = 3, 4
X = numpy_normal(DEPTH, WIDTH)  # a batch as long as the loop
MODEL = nn.Sequential([nn.Dense(WIDTH, use_bias=False) for _ in range(DEPTH)])
KERNELS = numpy_normal(DEPTH, WIDTH, WIDTH)
VARIABLES = {"params": {f"layers_{index}": {"kernel": kernel} for index, kernel in enumerate(KERNELS)}}


@pytest.fixture(scope="module")
def mox():
    return yax.make_mox(MODEL.apply)(VARIABLES, X)


def test_a_rolled_and_quantised_model(mox):
    small = yax.sub("//Dense", yax.roll(), yax.sub("//Dense", yax.quantize(8), mox))
    weights = yax.migrate(small, VARIABLES)
    stored = jax.device_get(weights["params"]["layers_0"]["kernel"])
    kernels = stored["q"] * stored["scale"][:, None]

    def by_hand(x, layer=None, feature=None, value=0):
        for index, kernel in enumerate(kernels):
            x = x @ kernel
            x = np.where((index == layer) & (np.arange(WIDTH) == feature), value, x)
            yield x

    _, values = yax.capture("//Dense", small)(weights, X)
    assert_near(*values.values(), np.stack(clean := list(by_hand(X))), 1e-4)
    for estimate in (False, True):  # the model is linear
        table = yax.sweep("//Dense", yax.patch(values), small, jnp.sum, over=1, estimate=estimate)(weights, -X)
        expected = [list(by_hand(-X, i, at, clean[i]))[-1].sum() for i, at in zip(table.iteration, table.position)]
        assert len(table) == DEPTH * WIDTH
        assert_near(list(table.metric), expected, 1e-4)
    table = yax.weight_table("/*", small, weights, leaf="kernel")
    assert table[["path", "bytes"]].values.tolist() == [[f"layers_0/kernel/{k}", x.nbytes] for k, x in stored.items()]
    assert_near(list(table.norm), [np.linalg.norm(x) for x in stored.values()], 1e-4)


def test_values_from_before_the_roll_are_not_read_by_layer(mox):
    _, values = yax.capture("//Dense", mox)(VARIABLES, X)
    with pytest.raises(yax.EditError, match=r"leading axes \(3,\).*Capture from this Mox"):
        yax.sub("//Dense", yax.patch(values), yax.sub("//Dense", yax.roll(), mox))


@pytest.mark.parametrize("recipe", [yax.quantize(), yax.prune(0.5), yax.roll(), yax.after(nn.LayerNorm())], ids=repr)
def test_a_sweep_refuses_what_changes_the_weights(mox, recipe):
    with pytest.raises(yax.EditError, match="A sweep runs on the model's own weights"):
        yax.sweep("//Dense", recipe, mox, jnp.sum)


def test_the_heads_of_a_group_are_one_axis_whatever_the_layout():
    args = attentions.arrays(length=attentions.HEADS)
    mox = yax.group("attention", yax.make_mox(attentions.heads_in_batch)(*args))
    out, values = yax.capture("//attention", mox)(*args)
    assert_near(*values.values(), out)
    table = yax.sweep("//attention", yax.patch(0), mox, jnp.sum, over=2)(*args).sort_values("position")
    assert_near(table.change.to_numpy(), -np.asarray(out).sum((0, 1, 3)), 1e-4)
