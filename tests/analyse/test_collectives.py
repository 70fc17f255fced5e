"""`collectives`, on shardings whose transfers can be worked out by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.checks import KEY

import yax_nb as yax

MODEL, P = nn.Sequential([nn.Dense(32, use_bias=False), jnp.tanh, nn.Dense(8, use_bias=False)]), jax.P
MESH = jax.make_mesh((2, 4), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)


def array(shape, spec, mesh=MESH):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=jax.NamedSharding(mesh, spec))


def traced(up, down, data=P("data"), mesh=MESH):  # noqa: B008
    kernels = {"layers_0": {"kernel": array((8, 32), up, mesh)}, "layers_2": {"kernel": array((32, 8), down, mesh)}}
    return yax.make_mox(MODEL.apply)({"params": kernels}, array((64, 8), data, mesh))


def rows(mox, **options):
    return [tuple(row) for row in yax.collectives(mox, **options).drop(columns="xpath").values]


@pytest.mark.parametrize("mesh", [MESH, MESH.abstract_mesh], ids=["real", "abstract"])
def test_a_split_layer_pair_needs_one_sum(mesh):
    mox = traced(P(None, "model"), P("model"), mesh=mesh)
    assert rows(mox) == [("layers_2", "all-reduce", 32 * 8 * 4, ("model",), "forward", 1)]
    assert yax.query("$rows/@path", mox, rows=yax.collectives(mox)) == ("layers_2",)


def test_gradients_that_are_summed_together_have_a_row_each():
    expected = {(path, "all-reduce", 8 * 32 * 4, ("data",), "backward", 1) for path in ("layers_0", "layers_2")}
    assert set(rows(traced(P(), P()), grads=True)) == expected


def test_a_kernel_that_is_split_like_the_batch_is_gathered():
    both = ("data", "model")
    assert rows(traced(P(None, both), P(), P(both))) == [("layers_0", "all-gather", 8 * 32 * 4, both, "forward", 1)]


def test_a_loop_repeats_its_transfers():
    @jax.shard_map(mesh=MESH, in_specs=P("model"), out_specs=P("model"))
    def passed_round(x):
        step = lambda x, _: (jax.lax.ppermute(jnp.sin(x), "model", [(0, 1), (1, 2), (2, 3), (3, 0)]), None)  # noqa: E731
        return jax.lax.scan(step, x, length=3)[0]

    mox = yax.make_mox(passed_round)(array((8,), P("model")))
    assert rows(mox) == [("", "collective-permute", 2 * 4, ("model",), "forward", 3)]


def test_one_device_has_none():
    x = jnp.ones((2, 8))
    assert rows(yax.make_mox(MODEL.apply)(jax.eval_shape(MODEL.init, KEY, x), x), grads=True) == []
