"""Random stacks of edits on random Linen models, against the same model built by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.checks import KEY, randomised, shapes
from support.edit_models import assert_same_model
from support.random_edits import ACTS, Spec, X, held, layer_specs, stacked_edits

import yax_nb as yax


class Adapted(nn.Module):
    gain: float | None

    @nn.compact
    def __call__(self, x):
        dense = nn.Dense(4)
        nn.share_scope(self, dense)
        if self.gain is None:
            return dense(x)
        pair = self.variable("params", "lora", lambda: {"a": jnp.zeros((4, 2)), "b": jnp.zeros((2, 4))}).value
        return dense(x) + self.gain * x @ pair["a"] @ pair["b"]


class Layer(nn.Module):
    spec: Spec
    by_hand: bool

    @nn.compact
    def __call__(self, x, _):
        spec = self.spec
        dense = Adapted(spec.adapter_gain, name="dense") if self.by_hand else nn.Dense(4, name="dense")
        y = ACTS[spec.act](spec.gain * dense(getattr(nn, spec.norm)(name="norm")(x)))
        return x + nn.Dropout(spec.rate, deterministic=False)(y), None


class Model(nn.Module):
    specs: tuple[Spec, ...]
    by_hand: bool = False

    @nn.compact
    def __call__(self, x):
        stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True, "dropout": True}}
        lifts = {
            "": Layer,
            "twice": Layer,
            "remat": nn.remat(Layer),
            "scan": nn.scan(Layer, length=2, **stacked),
            "vmap": nn.vmap(Layer, **stacked),
        }
        for index, spec in enumerate(self.specs):
            layer = lifts[spec.lift](spec, self.by_hand, name=f"layer{index}")
            for _ in range(1 + (spec.lift == "twice")):
                x = layer(x, None)[0]
        return x


@settings(max_examples=12, phases=[Phase.generate])
@given(layer_specs("", "twice", "remat", "scan", "vmap"), st.data())
def test_equals_the_model_built_by_hand(specs, data):
    model, rngs = Model(tuple(specs)), {"dropout": KEY}
    variables = randomised(jax.eval_shape(model.init, KEY, X))
    edited = stacked_edits(data, yax.make_mox(model.apply)(variables, X, rngs=rngs), specs, "Dense", nn.RMSNorm())
    by_hand, weights = Model(tuple(specs), True), randomised(yax.migrate(edited, variables))
    assert shapes(weights) == shapes(jax.eval_shape(by_hand.init, KEY, X))

    def expected(variables, x, **kwargs):
        params = dict(variables["params"])
        for name, spec in zip(sorted(params), specs):
            params[name] = held(spec, params[name])
        return by_hand.apply({"params": params}, x, **kwargs)

    assert_same_model(edited, expected, weights, X, rngs=rngs)
