"""`fold_batchnorm`, against the model with its norms."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.checks import KEY, assert_close, normal, shapes
from support.uncompiled import uncompiled

import yax_nb as yax

X = normal(2, 5, 3)


def positive(tree):
    """Every weight differs from its neutral value, and a variance is positive."""
    return jax.tree.map(lambda w: 0.5 + jnp.abs(normal(*w.shape)) if w.dtype == jnp.float32 else w + 3, tree)


class Stage(nn.Module):
    bias: bool = False
    between: object = lambda y: y
    shortcut: bool = False

    @nn.compact
    def __call__(self, x, train=False):
        y = self.between(nn.Conv(3, (3,), use_bias=self.bias, name="conv")(x))
        return jnp.tanh(nn.BatchNorm(not train, epsilon=0.1, name="norm")(y)) + (y if self.shortcut else x), None


def scanned():
    return nn.scan(
        Stage, {"params": 0, "batch_stats": 0}, split_rngs={"params": True}, in_axes=nn.broadcast, length=2
    )()


def traced(model, *args, **kwargs):
    variables = positive(jax.eval_shape(lambda: model.init(KEY, X, *args)))
    return yax.make_mox(model.apply)(variables, X, *args, **kwargs), variables


@pytest.mark.parametrize("model", [Stage(), Stage(bias=True), scanned()], ids=["no bias", "bias", "scan"])
def test_the_norm_goes_and_comes_back(model, tmp_path):
    mox, variables = traced(model, False)
    folded = yax.sub("//BatchNorm", yax.fold_batchnorm(), mox)
    weights, stack = yax.migrate(folded, variables), (2,) * (type(model) is not Stage)
    assert shapes(weights) == {"params": {"conv": {"kernel": (*stack, 3, 3, 3), "bias": (*stack, 3)}}}
    assert not yax.query("//BatchNorm | //rsqrt", folded)
    assert_close(uncompiled(lambda: folded(weights, X, False)), uncompiled(lambda: mox(variables, X, False)), 1e-4)
    assert_close(yax.load(yax.save(tmp_path / "folded", folded), mox, variables)[1], weights)
    tuned = yax.sub("//Conv", yax.lora(2), yax.sub("//Conv", yax.prune(0.5), folded))
    trained = positive(yax.migrate(tuned, variables))
    merged = yax.merge(tuned, trained)
    assert shapes(merged) == shapes(variables)
    assert_close(uncompiled(lambda: mox(merged, X, False)), uncompiled(lambda: tuned(trained, X, False)), 1e-4)


def test_what_cannot_be_folded_is_refused():
    for mox, message in [
        (traced(Stage(), True, mutable=["batch_stats"])[0], "as in training"),
        (traced(Stage(between=jnp.sin))[0], "comes from a `sin`"),
        (traced(Stage(shortcut=True))[0], "also used by"),
        (traced(Stage(between=lambda y: y[:, :3].swapaxes(1, 2).repeat(2, 1)[:, :5]))[0], "comes from"),
        (yax.sub("//Conv", yax.quantize(), traced(Stage())[0]), "Fold before"),
    ]:
        with pytest.raises(yax.EditError, match=message):
            yax.sub("//BatchNorm", yax.fold_batchnorm(), mox)
    with pytest.raises(yax.EditError, match="does not go by the product's output channels"):
        model = nn.Sequential([nn.Dense(5), nn.BatchNorm(True, axis=1)])
        yax.sub("//BatchNorm", yax.fold_batchnorm(), traced(model)[0])


def test_a_folded_model_neither_trains_its_norm_nor_takes_the_old_weights():
    mox, variables = traced(Stage(bias=True))
    folded = yax.sub("//BatchNorm", yax.fold_batchnorm(), mox)
    with pytest.raises(yax.EditError, match="cannot run in another mode"):
        folded(yax.migrate(folded, variables), X, True)
    with pytest.raises(yax.EditError, match="still have the norm"):
        folded(variables, X)
    with pytest.raises(yax.EditError, match="lack batch_stats/norm/mean"):
        yax.migrate(folded, variables["params"])


def test_nnx():
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 4, use_bias=False, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
    nnx.update(model, positive(nnx.state(model)))
    model.eval()
    folded = yax.sub("//BatchNorm", yax.fold_batchnorm(), yax.make_mox(model)(X))
    small = yax.migrate(folded, model)
    assert [leaf.shape for leaf in jax.tree.leaves(small)] == [(4,), (3, 4)]
    assert_close((small(X), yax.merge(folded, small)(X)), (model(X), model(X)), 1e-4)
    small.train()
    with pytest.raises(yax.EditError, match="cannot run in another mode"):
        small(X)


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_equinox_whose_statistics_come_with_the_model(mode):
    import equinox as eqx

    def build():
        norm = eqx.nn.BatchNorm(4, "batch", mode=mode, inference=True)
        return eqx.nn.Sequential([eqx.nn.Conv1d(5, 4, 2, use_bias=False, key=KEY), norm])

    def apply(both, x):
        return jax.vmap(both[0], (0, None), (0, None))(x, jax.tree.map(lambda s: s, both[1]))[0]

    model, state = eqx.nn.make_with_state(build)()
    both = jax.tree.map(lambda w: positive(w) if eqx.is_array(w) and w.dtype != bool else w, (model, state))
    folded = yax.sub("//BatchNorm", yax.fold_batchnorm(), yax.make_mox(apply)(both, X))
    small = yax.migrate(folded, both)
    assert small[0].layers[0].bias.shape == (4, 1) and small[0].layers[1].weight is None
    for got in (folded(small, X), apply(small, X), apply(yax.merge(folded, small), X)):
        assert_close(got, apply(both, X), 1e-4)
    apart = yax.make_mox(lambda model, state, x: apply((model, state), x))(*both, X)
    with pytest.raises(yax.EditError, match="takes both in one"):
        yax.sub("//BatchNorm", yax.fold_batchnorm(), apart)
