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
    assert not yax.query("//BatchNorm | //rsqrt", folded, missing_ok=True)
    assert_close(uncompiled(lambda: folded(weights, X, False)), uncompiled(lambda: mox(variables, X, False)), 1e-4)
    assert_close(yax.load(yax.save(tmp_path / "folded", folded), mox, variables)[1], weights)
    tuned = yax.sub("//Conv", yax.lora(2), yax.sub("//Conv", yax.prune(0.5), folded))
    trained = positive(yax.migrate(tuned, variables))
    merged = yax.merge(tuned, trained, evaluating=True)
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
    assert_close((small(X), yax.merge(folded, small, evaluating=True)(X)), (model(X), model(X)), 1e-4)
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
    for got in (folded(small, X), apply(small, X), apply(yax.merge(folded, small, evaluating=True), X)):
        assert_close(got, apply(both, X), 1e-4)
    apart = yax.make_mox(lambda model, state, x: apply((model, state), x))(*both, X)
    with pytest.raises(yax.EditError, match="takes both in one"):
        yax.sub("//BatchNorm", yax.fold_batchnorm(), apart)


class OwnNorm(nn.Module):
    last: object = lambda y: y

    @nn.compact
    def __call__(self, x):
        mean, var = (self.variable("batch_stats", name, jnp.ones, x.shape[-1:]).value for name in ("mean", "var"))
        if self.is_mutable_collection("batch_stats"):
            mean, var = x.mean((0, 1)), x.var((0, 1))
        return self.last((x - mean) * jax.lax.rsqrt(var + 0.1))


class Integers(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x @ self.param("kernel", nn.initializers.ones, (3, 3), jnp.int8).astype(x.dtype)


class Pulled(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.Dense(3)(x)
        return nn.BatchNorm(True)(y) + jax.vjp(jnp.tanh, x)[1](y)[0]


def penalised(model, variables):
    return model.apply(variables, X).sum() + jnp.abs(variables["params"]["layers_0"]["norm"]["scale"]).sum()


NORMS = yax.XPath("//BatchNorm | //OwnNorm", missing_ok=True)
UNFOLDABLE = {
    "kernel before it is int8": nn.Sequential([Integers(), nn.BatchNorm(True)]),
    "also rearranges": nn.Sequential([nn.Dense(5), OwnNorm(lambda y: y.swapaxes(1, 2))]),
    "input is also used by": Pulled(),
}


@pytest.mark.parametrize("cause", UNFOLDABLE)
def test_what_a_folded_kernel_cannot_express_is_refused(cause):
    mox = yax.make_mox(UNFOLDABLE[cause].apply)(jax.eval_shape(UNFOLDABLE[cause].init, KEY, X), X)
    with pytest.raises(yax.EditError, match=cause):
        yax.sub(NORMS, yax.fold_batchnorm(), mox)


def test_a_penalty_on_the_scales_is_not_dropped():
    model = nn.Sequential([Stage(), lambda y, _: y])
    mox = yax.make_mox(lambda v: penalised(model, v))(traced(model)[1])
    with pytest.raises(yax.EditError, match="norm/scale is also used at //abs"):
        yax.sub(NORMS, yax.fold_batchnorm(), mox)


def test_a_norm_that_trains_when_it_may_write_is_refused_then():
    model = nn.Sequential([nn.Dense(3), OwnNorm()])
    mox, variables = traced(model)
    folded = yax.sub(NORMS, yax.fold_batchnorm(), mox)
    weights = yax.migrate(folded, variables)
    assert_close(folded(weights, X), model.apply(variables, X), 1e-4)
    with pytest.raises(yax.EditError, match="may change its statistics"):
        folded(weights, X, mutable=["batch_stats"])
