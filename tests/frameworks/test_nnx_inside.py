"""Looking inside an NNX model changes its state only where a call would."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from support.checks import assert_near, normal

import yax_nb as yax

X = normal(2, 3)


class Normed(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(3, 4, kernel_init=lambda _, shape, dtype: normal(*shape), rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return nnx.relu(self.norm(self.linear(x)))


def test_capture_updates_state_and_stats_leaves_it_alone():
    model, twin = Normed(), Normed()
    mox = yax.make_mox(model)(X)
    assert_near(yax.stats("//Linear", mox)(model, X)["mean"][0], twin.linear(X).mean())
    assert_near(model.norm.mean[...], np.zeros(4))
    out, values = yax.capture("//BatchNorm", mox, grads=lambda out: (out**2).sum())(model, X)
    assert_near((out, *values.values()), (expected := twin(X), 2 * expected), 1e-4)
    assert_near(model.norm.mean[...], twin.norm.mean[...])


def test_find_nan_leaves_state_alone():
    model, x = Normed(), normal(2, 3)
    model.norm.scale[...] = jnp.full(4, jnp.nan)
    found = yax.find_nan(yax.make_mox(model)(x))(model, x)
    assert (found.node.name, found.phase, found.iteration) == ("norm", "weight", None)
    assert_near(model.norm.mean[...], np.zeros(4))


def test_sweep_leaves_state_alone():
    def metric(out):
        return (out**2).mean()

    model = Normed()
    table = yax.sweep("//relu", yax.patch(2), yax.make_mox(model)(X), metric)(model, X)
    assert_near([table.metric[0], table.attrs["baseline"]], [4, metric(Normed()(X))], 1e-4)
    assert_near(model.norm.mean[...], np.zeros(4))


def test_profile_leaves_state_alone():
    model, x = Normed(), normal(2, 3)
    table = yax.profile(yax.make_mox(model)(x))(model, x)
    assert table.set_index("path").time["linear"] > 0
    assert_near(model.norm.mean[...], np.zeros(4))
