"""Random stacks of edits on random NNX models, against the same model built by hand."""

import jax
import jax.numpy as jnp
from flax import nnx
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.checks import randomised
from support.nnx_models import assert_same_run, called
from support.random_edits import ACTS, X, held, layer_specs, stacked_edits

import yax_nb as yax


def nnx_model(specs):
    class Pair(nnx.Module):
        def __init__(self):
            self.a, self.b = nnx.LoRAParam(jnp.zeros((4, 2))), nnx.LoRAParam(jnp.zeros((2, 4)))

    class Layer(nnx.Module):
        def __init__(self, spec, key):
            self.spec, rngs = spec, nnx.Rngs(params=key, dropout=key)
            self.dense, self.drop = nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(spec.rate, rngs=rngs)
            self.norm = getattr(nnx, spec.norm)(4, rngs=rngs)
            if spec.adapter_gain:
                self.dense.lora = Pair()

        def __call__(self, x):
            spec, parts = self.spec, held(self.spec, {"norm": self.norm, "dense": self.dense})
            norm, dense = parts["norm"], parts["dense"]
            y = dense(h := norm(x))
            if spec.adapter_gain:
                y += spec.adapter_gain * h @ dense.lora.a[...] @ dense.lora.b[...]
            return x + self.drop(ACTS[spec.act](spec.gain * y))

    def builder(spec):
        return lambda key: Layer(spec, key)

    class Model(nnx.Module):
        def __init__(self):
            for index, spec in enumerate(specs):
                keys = jax.random.split(jax.random.key(index))
                is_stacked = spec.lift in ("scan", "vmap")
                layer = nnx.vmap(builder(spec))(keys) if is_stacked else Layer(spec, keys[0])
                setattr(self, f"layer{index}", layer)

        def __call__(self, x):
            def step(x, layer):
                return layer(x)

            for index, spec in enumerate(specs):
                run = {
                    "": step,
                    "twice": lambda x, layer: layer(layer(x)),
                    "remat": nnx.remat(step),
                    "scan": nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry),
                    "vmap": nnx.vmap(step),
                }[spec.lift]
                x = run(x, getattr(self, f"layer{index}"))
            return x

    return Model()


@settings(max_examples=10, phases=[Phase.generate])
@given(layer_specs("", "twice", "remat", "scan", "vmap"), st.data())
def test_equals_the_model_built_by_hand(specs, data):
    model = nnx_model(tuple(specs))
    edited = stacked_edits(data, yax.make_mox(model)(X), specs, "Linear", nnx.RMSNorm(4, rngs=nnx.Rngs(0)))
    new, by_hand = yax.migrate(edited, model), nnx_model(tuple(specs))
    params = randomised(nnx.state(new, nnx.Param))
    nnx.update(new, params), nnx.update(by_hand, params)
    assert_same_run(called, new, by_hand, X)
