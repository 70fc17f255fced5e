"""Looking inside on eight virtual devices: values are right, and stay sharded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support.checks import assert_near, normal

import yax_nb as yax


def square(out):
    return (out**2).sum()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(kind):
    def model(kernels, x):
        return lax.scan(lambda h, kernel: (h + jnp.sin(h @ kernel), None), x, kernels)[0]

    def model_explicit(kernels, x):
        def layer(h, kernel):
            return h + jax.reshard(jnp.sin(h @ kernel), P("data", None)), None

        return lax.scan(layer, x, kernels)[0]

    kernels, x = normal(3, 8, 8) * 0.2, normal(4, 8, seed=1)
    plain = yax.make_mox(model)(kernels, x)
    expected = [yax.capture("//sin", plain, grads=grads)(kernels, x)[1] for grads in (False, square)]
    mesh = jax.make_mesh((2, 4), ("data", "model"), (kind, kind))
    with jax.set_mesh(mesh):
        args = jax.device_put(kernels, P(None, None, "model")), jax.device_put(x, P("data", None))
        mox = yax.make_mox(model_explicit if kind is AxisType.Explicit else model)(*args)
        for grads, values in zip((False, square), expected):
            _, got = yax.capture("//sin", mox, grads=grads)(*args)
            assert_near(got, values, 1e-4)
            (value,) = got.values()
            assert value.sharding.spec[1] == "data" and (grads or value.sharding.spec[2] == "model"), value.sharding
            table = yax.stats("//sin", mox, grads=grads)(*args)
            assert_near(table["std"].to_numpy(), np.asarray(value).std((1, 2)))
        found = yax.find_nan(mox)(
            jax.device_put(kernels * np.float32([1, 1e38, 1])[:, None, None] * 3, args[0].sharding),
            args[1] * 99,
        )
        assert (found.node.tag, found.iteration) == ("dot_general", 1), found
        assert yax.profile(mox, repeats=1)(*args).time.sum() > 0


def test_in_shard_map():
    mesh = jax.make_mesh((8,), ("data",), (AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def loss(scale, x):
        y = lax.cond(scale > 0, lambda: jnp.sin(x * jnp.exp(scale)), lambda: x)
        return lax.psum((3 * y).sum(), "data")

    args = jnp.float32(0.5), normal(16, 3)
    mox, x = yax.make_mox(loss)(*args), np.asarray(args[1])
    values = np.sin(x * np.exp(0.5)).reshape(8, 2, 3)
    assert_near(list(yax.capture("//sin", mox)(*args)[1].values()), [values])
    whole = np.full(8, (3 * x * np.cos(x * np.exp(0.5))).sum())
    assert_near(list(yax.capture("//exp | //sin", mox, grads=True)(*args)[1].values()), [whole, values * 0 + 3])
    (row,) = yax.stats("//sin", mox)(*args).itertuples()
    assert_near([row.mean, row.std, row.size], [values.mean(), values.std(), 48])
    assert yax.stats("//sin", mox, grads=True)(*args)["mean"].tolist() == [3]
    found = yax.find_nan(mox)(jnp.float32(99), args[1])
    assert found.node.tag == "shard_map", found
