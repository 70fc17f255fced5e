"""Random stacks of edits on random models, against the same model built by hand."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from edit_models import KEY, assert_same_model, normal, randomised, shapes
from flax import nnx
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from nnx_models import assert_same_run, called

import yax_nb as yax

X = normal(2, 4)
ACTS = {"relu": jax.nn.relu, "gelu": jax.nn.gelu, "softmax": jax.nn.softmax, "silu": jax.nn.silu}


@dataclasses.dataclass(frozen=True)
class Spec:
    act: str
    lift: str
    norm: str = "LayerNorm"
    rate: float = 0.25
    gain: float = 1.0  # on the kernel's module, adapter included if that came first
    adapter_gain: float | None = None
    frozen: frozenset = frozenset()  # of "dense", "norm" and "lora": what was there when the layer was frozen


def held(spec, params):
    def leaf(keys, value):
        part = next(name for name in ("lora", "dense", "norm") if name in jax.tree_util.keystr(keys))
        return jax.lax.stop_gradient(value) if part in spec.frozen else value

    return jax.tree.map_with_path(leaf, params)


def edits(index, spec, dense, norm):
    """Each edit that applies to a layer, with the spec of the layer written by hand."""
    layer, change = f'//Layer[@name="layer{index}"]', dataclasses.replace
    other = next(name for name in ACTS if name > spec.act) if spec.act != "softmax" else "gelu"
    parts = ["dense", "norm", *(["lora"] if spec.adapter_gain else [])]
    found = [
        (f"{layer}//{spec.act}[not(ancestor::{spec.act})]", yax.call(ACTS[other]), change(spec, act=other)),
        (f"{layer}//Dropout", yax.configure(rate=0.5), change(spec, rate=0.5)),
        (layer, yax.remat(), spec),
        (layer, yax.freeze(), change(spec, frozen=frozenset(parts))),
        (f"{layer}//{dense}", yax.wrap(lambda f, x: 2 * f(x)), change(spec, gain=2 * spec.gain)),
    ]
    if spec.norm == "LayerNorm":
        found.append((f"{layer}//LayerNorm", norm, change(spec, norm="RMSNorm", frozen=spec.frozen - {"norm"})))
    if spec.adapter_gain is None:
        found.append((f"{layer}//{dense}", yax.lora(2, alpha=3), change(spec, adapter_gain=1.5)))
    return found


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


def stacked_edits(data, mox, specs, dense, norm):
    for _ in range(data.draw(st.integers(2, 4))):
        index = data.draw(st.integers(0, len(specs) - 1))
        query, repl, specs[index] = data.draw(st.sampled_from(edits(index, specs[index], dense, norm)))
        mox = yax.sub(query, repl, mox)
    return mox


def layer_specs(*lifts):
    return st.lists(st.builds(Spec, st.sampled_from(list(ACTS)), st.sampled_from(lifts)), min_size=1, max_size=2)


@settings(max_examples=15, phases=[Phase.generate])
@given(layer_specs("", "twice", "remat", "scan", "vmap"), st.data())
def test_linen(specs, data):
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
def test_nnx(specs, data):
    model = nnx_model(tuple(specs))
    edited = stacked_edits(data, yax.make_mox(model)(X), specs, "Linear", nnx.RMSNorm(4, rngs=nnx.Rngs(0)))
    new, by_hand = yax.migrate(edited, model), nnx_model(tuple(specs))
    params = randomised(nnx.state(new, nnx.Param))
    nnx.update(new, params), nnx.update(by_hand, params)
    assert_same_run(called, new, by_hand, X)
