"""Parameters and FLOPs, counted from shapes alone. docs/reference/attributes.md states the rules.

A primitive is free, has a rule in `_RULES`, or is reported as uncounted. We never guess, so a total is either exact or
marked as a lower bound. XLA's own `cost_analysis` would miss the library matmuls of a GPU.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from yax_nb._tree.node import Costs, Node, Work
from yax_nb._tree.primitives import ELEMENTWISE, FREE, REDUCTIONS
from yax_nb._tree.reading import plain_model_of
from yax_nb._tree.symbols import Weight, bytes_of, shape_of


class _CostedPrimitive(NamedTuple):
    """Holds what a rule reads of a primitive, so that the rules serve both nodes and raw equations."""

    primitive: Any  # a `core.Primitive`
    params: Mapping[str, Any]
    inputs: Sequence[Any]  # abstract values
    outputs: Sequence[Any]


# Their bodies run a known number of times.
_COUNTED_BODIES = ("module_call", "function_call", "scan", "cond", "remat", "shard_map")


def total(node: Node) -> Costs:
    """Returns the costs of a node with all below it. A shared or tied weight counts once."""
    held = node._reading.weights if node._reading else node._held()
    if not node.children and not held:
        return Costs((), 0, 0, _work(node))
    weights: dict[Hashable, Weight] = {}
    # An adapter in a model with no modules may read the kernel too, and does not own it.
    is_adapter = node._module_ty and node.parent and plain_model_of(node.parent)
    children = () if is_adapter else node.children
    for weight in itertools.chain(held, *(child._costs.weights for child in children)):
        weights.setdefault(weight.identity, weight)
    params = [weight for weight in weights.values() if weight.is_counted]
    param_bytes = sum(bytes_of(weight.symbol.value) for weight in params)
    return Costs(tuple(weights.values()), sum(weight.size for weight in params), param_bytes, _work(node))


def is_container(node: Node) -> bool:
    """Returns whether a node's FLOPs are those of its children, and not given by a rule of its own."""
    if node.children and node.tag == _COMPOUND:
        return True
    return node.tag in _COUNTED_BODIES or (bool(node.children) and node.tag not in FREE and node.tag not in _RULES)


def together(siblings: Sequence[Node]) -> Work:
    """Returns the sum of the siblings' FLOPs. Of a `cond`'s branches, only the dearest counts."""
    by_branch: dict[int | None, int] = defaultdict(int)
    for node in siblings:
        is_branch = node.parent is not None and node.parent.tag == "cond"
        by_branch[node._setting.branch if is_branch else None] += node._costs.work.counted
    uncounted = frozenset(name for node in siblings for name in node._costs.work.uncounted)
    return Work(by_branch.pop(None, 0) + max(by_branch.values(), default=0), uncounted)


def _work(node: Node) -> Work:
    """Returns the FLOPs of a node, over all iterations and devices that run it."""
    if is_container(node):
        return together(node.children)
    if node.tag in FREE or node.tag == "while":  # a loop with no children does nothing
        return Work(0)
    rule, setting = _RULES.get(node.tag), node._setting
    if rule and setting.repeat is None:
        # It runs an unknown number of times, so we name the construct around it that is to blame.
        loops = (each.tag for each in reversed(node._ancestry) if each.tag not in _COUNTED_BODIES)
        return Work(0, frozenset(["while" if "while" in setting.transforms else next(loops, node.tag)]))
    inputs, outputs = ([symbol.value for symbol in symbols] for symbols in (node.arguments, node.outputs))
    once = rule(_CostedPrimitive(getattr(node, "prim", None), node._params, inputs, outputs)) if rule else None
    return Work(0, frozenset([node.tag])) if once is None else Work(once * (setting.repeat or 0) * setting.shards)


def _size(value: Any) -> int:
    return math.prod(shape_of(value))


def _dot(op: _CostedPrimitive) -> int:
    (contracted, _), _ = op.params["dimension_numbers"]
    return 2 * _size(op.outputs[0]) * math.prod(op.inputs[0].shape[axis] for axis in contracted)


def _ragged_dot(op: _CostedPrimitive) -> int:
    # Each row of the left operand meets one group of the right.
    numbers = op.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    shared = {*contracted, *batch, *numbers.rhs_group_dimensions}
    free = (size for axis, size in enumerate(op.inputs[1].shape) if axis not in shared)
    return 2 * _size(op.inputs[0]) * math.prod(free)


def _conv(op: _CostedPrimitive) -> int:
    """Counts a multiplication and an addition for each pair of a kernel's tap and a place in the result."""
    values = (*op.inputs, *op.outputs)
    # Each shape is put in the order: batch or output channels, the other channels, and then the spatial axes.
    image, kernel, out = ([x.shape[axis] for axis in spec] for x, spec in zip(values, op.params["dimension_numbers"]))
    pairs = [taps * places for taps, places in zip(kernel[2:], out[2:])]
    # A transposed convolution spreads its input out with zeros, which cost nothing.
    if any(spacing > 1 for spacing in op.params["lhs_dilation"]):
        layout = (op.params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
        pairs = list(map(_real_pairs, image[2:], kernel[2:], out[2:], *layout))
    return 2 * out[0] * out[1] * kernel[1] * math.prod(pairs)


def _real_pairs(size: int, taps: int, places: int, stride: int, padding: Any, spacing: int, dilation: int) -> int:
    """Counts, along one axis, how often a tap of the kernel meets an element of the input and no inserted zero."""
    met = (np.arange(places) * stride + tap * dilation - padding[0] for tap in range(taps))
    return sum(int(np.count_nonzero((at % spacing == 0) & (at >= 0) & (at < size * spacing))) for at in met)


def _attention(op: _CostedPrimitive) -> int:
    """Counts the two products of cuDNN's kernel, whatever its mask. The gradient of each takes two more."""
    query, key, value = (x.shape for x in op.inputs[:3])
    length = key[2 if op.params["layout"] == 1 else 1]  # BNTH or BTNH
    # In paged attention the keys' length is that of one page.
    if "fp8" not in op.primitive.name and len(pages := op.inputs[8].shape) == 4:
        length *= pages[2]
    return (4 if "bwd" in op.primitive.name else 2) * math.prod(query[:3]) * length * (query[3] + value[3])


def _fft(op: _CostedPrimitive) -> int:
    """Counts the customary 5 n log2(n) for each complex transform, and half of that for a real one."""
    points, source, result = math.prod(op.params["fft_lengths"]), op.inputs[0], op.outputs[0]
    factor = 5 if source.dtype == result.dtype else 2.5
    return round(factor * max(_size(source), _size(result)) * math.log2(points or 1))


def _window(op: _CostedPrimitive) -> int:
    """Returns the number of elements in one window of a pooling primitive."""
    return math.prod(op.params["window_dimensions"])


def _compound(op: _CostedPrimitive) -> int | None:
    """Counts a primitive that JAX defines by others, such as `searchsorted`, by tracing it into those."""
    try:
        traced = jax.jit(functools.partial(op.primitive.bind, **op.params)).trace(*op.inputs).lojax
    except Exception:  # it runs code of its author's, which may need a device or a mesh that is not here
        return None
    return _in_jaxpr(traced.jaxpr.jaxpr)


def _in_jaxpr(jaxpr: core.Jaxpr) -> int | None:
    """Returns the FLOPs of a raw jaxpr, or None if any of its equations has no rule."""
    total = 0
    for eqn in (each for each in jaxpr.eqns if each.primitive.name not in FREE):
        name, counts = eqn.primitive.name, []
        if name in _RULES:
            inputs, outputs = ([atom.aval for atom in atoms] for atoms in (eqn.invars, eqn.outvars))
            counts = [_RULES[name](_CostedPrimitive(eqn.primitive, eqn.params, inputs, outputs))]
        elif name in ("jit", "scan", "cond", "custom_jvp_call", "custom_vjp_call", "remat2"):
            counts = list(map(_in_jaxpr, core.jaxprs_in_params(eqn.params)))
        if not counts or None in counts:
            return None
        total += max(count or 0 for count in counts) * (eqn.params["length"] if name == "scan" else 1)
    return total


_COMPOUND = "call_hi_primitive"
# Each rule gives the FLOPs of one run of a primitive, or None if it cannot tell.
_RULES: dict[str, Callable[[_CostedPrimitive], int | None]] = {
    _COMPOUND: _compound,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": _conv,
    "fft": _fft,
    "addupdate": lambda op: _size(op.inputs[1]),
    "polynomial": lambda op: 2 * (len(op.inputs) - 2) * _size(op.outputs[0]),
    **dict.fromkeys(ELEMENTWISE, lambda op: _size(op.outputs[0])),
    **dict.fromkeys(REDUCTIONS, lambda op: sum(map(_size, op.inputs[: len(op.outputs)]))),
    **dict.fromkeys(("dot_general", "scaled_dot"), _dot),
    **dict.fromkeys(
        ("scaled_matmul", "scaled_matmul_wrapper"), lambda op: 2 * _size(op.outputs[0]) * op.inputs[0].shape[-1]
    ),
    **{
        f"dot_product_attention_{kind}{suffix}": _attention
        for kind, suffix in itertools.product(("fwd", "bwd", "fp8_fwd", "fp8_bwd"), ("", "_wrapper"))
    },
    **dict.fromkeys(("fma", "fmuladd"), lambda op: 2 * _size(op.outputs[0])),
    **dict.fromkeys(
        ("reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum", "select_and_gather_add"),
        lambda op: _size(op.outputs[0]) * _window(op),
    ),
    "select_and_scatter_add": lambda op: _size(op.inputs[0]) * _window(op),
    "select_and_scatter": lambda op: _size(op.inputs[1]) * _window(op),
    **dict.fromkeys(
        ("scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"), lambda op: _size(op.inputs[2])
    ),
}
