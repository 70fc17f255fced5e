"""Draws stacks of edits, each with a description of the model that one would write by hand."""

import dataclasses

import jax
from hypothesis import strategies as st

import yax_nb as yax
from support.checks import normal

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


def stacked_edits(data, mox, specs, dense, norm):
    for _ in range(data.draw(st.integers(2, 4))):
        index = data.draw(st.integers(0, len(specs) - 1))
        query, repl, specs[index] = data.draw(st.sampled_from(edits(index, specs[index], dense, norm)))
        mox = yax.sub(query, repl, mox)
    return mox


def layer_specs(*lifts):
    return st.lists(st.builds(Spec, st.sampled_from(list(ACTS)), st.sampled_from(lifts)), min_size=1, max_size=2)
