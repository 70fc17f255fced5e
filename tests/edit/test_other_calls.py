"""What an edit has checked in the traced call, in a call that runs other code."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.checks import KEY, assert_close, normal

import yax_nb as yax

X = normal(2, 4)


class Normed(nn.Module):
    bias: bool

    @nn.compact
    def __call__(self, x, mode=None):
        dense, norm = nn.Dense(4, self.bias, name="dense"), nn.BatchNorm(True, name="norm")
        h = nn.Dropout(0.5, deterministic=mode != "dropout")(dense(x))
        y = h if mode == "no norm" else norm(jnp.tanh(h) if mode == "between" else h)
        more = {
            "returned": lambda: h,
            "branch": lambda: h * 2,
            "norm again": lambda: norm(x),
            "layer again": lambda: dense(y),
            "kernel": lambda: x @ dense.variables["params"]["kernel"],
            "both again": lambda: norm(dense(y)),
            "after": lambda: jnp.sin(y),
        }
        return y, more.get(mode, lambda: None)()


@pytest.mark.parametrize("bias", [False, True])
def test_a_folded_layer_must_still_feed_its_norm_alone(bias):
    def apply(variables, x, mode=None):
        return Normed(bias).apply(variables, x, mode, rngs={"dropout": KEY})

    variables = jax.tree.map(lambda w: 0.5 + abs(normal(*w.shape)), jax.eval_shape(Normed(bias).init, KEY, X))
    folded = yax.sub("//BatchNorm", yax.fold_batchnorm(), yax.make_mox(apply)(variables, X))
    weights = yax.migrate(folded, variables)
    for mode in ("dropout", "no norm", "between", "returned", "branch", "norm again", "layer again"):
        with pytest.raises(yax.EditError, match="does not go straight to the norm alone"):
            folded(weights, X, mode)
    with pytest.raises(yax.EditError, match="In this call dense/kernel is also used at //dot_general"):
        folded(weights, X, "kernel")
    for x, mode in ((X, "after"), (X, "both again"), (X[None], None)):
        assert_close(folded(weights, x, mode), apply(variables, x, mode), 1e-4)


MODEL = nn.Sequential([nn.Dense(4), nn.Dense(4)])


def penalised():
    def loss(variables, x, penalty=False):
        kernel = variables["params"]["layers_0"]["kernel"]
        return MODEL.apply(variables, x).sum() + ((kernel**2).sum() if penalty else 0)

    variables = MODEL.init(KEY, X)
    return yax.make_mox(loss)(variables, X), variables


def test_a_rolled_weight_is_not_handed_out_as_a_stack():
    mox, variables = penalised()
    rolled = yax.sub("//Dense", yax.roll(), mox)
    with pytest.raises(yax.EditError, match="In this call layers_0/kernel is also used outside"):
        rolled(yax.migrate(rolled, variables), X, True)


def test_another_use_of_a_frozen_weight_is_warned_of():
    mox, variables = penalised()
    edited = yax.sub("//Dense", yax.freeze(), mox)
    with pytest.warns(yax.YaxWarning, match="layers_0/kernel is also used"):
        jax.eval_shape(lambda weights: edited(weights, X, True), yax.migrate(edited, variables))


class Returning(nn.Module):
    @nn.compact
    def __call__(self, x):
        first = nn.Dense(4)
        return nn.Dense(4)(first(x)), first.variables["params"]["kernel"].T


def test_a_weight_that_is_returned_counts_as_read():
    variables = Returning().init(KEY, X)
    with pytest.warns(yax.YaxWarning, match="Dense_0/kernel is also used .* in what the function returns"):
        small = yax.sub("//Dense", yax.quantize(), yax.make_mox(Returning().apply)(variables, X))
    weights = yax.migrate(small, variables)
    assert_close(small(weights, X), Returning().apply(yax.merge(small, weights), X))


def test_weights_that_are_returned_as_a_tree_are_not_read():
    model = nn.Sequential([nn.Dense(4), nn.Dense(4)])
    variables = model.init(KEY, X)
    small = yax.sub("//Dense", yax.quantize(8), yax.make_mox(model.apply)(variables, X, mutable=True))
    weights = yax.migrate(small, variables)
    assert_close(small(weights, X, mutable=True)[1], weights)
    mox = yax.make_mox(lambda v: (model.apply(v, X), v["params"]["layers_0"]["bias"]))(variables)
    with pytest.raises(yax.EditError, match="in what the function returns, which would get the whole stack"):
        yax.sub("//Dense", yax.roll(), mox)
