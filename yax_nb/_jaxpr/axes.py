"""Follows an axis from the result of a primitive back to its operands.

The rules read only a primitive's name, its params and its shapes. So they serve both the ops of a `Graph` and the nodes
of a tree.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from yax_nb._jaxpr.graph import Op, Value
from yax_nb._tree.nodes import Expr
from yax_nb._tree.primitives import AXIS_REDUCTIONS, CUMULATIVE, SAME_AXES
from yax_nb._tree.symbols import shape_of

# These keep the rank, and work along the axes in this parameter.
_ALONG = {
    **dict.fromkeys((*CUMULATIVE, "split", "top_k"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    "rev": "dimensions",
}
# These keep the rank, and may change the size of any axis.
_WINDOWS = frozenset({"slice", "dynamic_slice", "pad", "tile"})

Axes = list[int | None]  # an axis for each input, or None for an input that lacks it


def _read(op: Op | Expr) -> tuple[str, Mapping[str, Any], list[tuple[int, ...]], tuple[int, ...]]:
    """Returns a primitive's name, its params, the shapes of its inputs and the shape of its first result."""
    if isinstance(op, Op):
        name = "copy" if op.is_identity else op.name
        return name, op.params, [value.shape for value in op.inputs], op.results[0].shape
    return op.tag, op.params, [shape_of(each.value) for each in op.arguments], shape_of(op.outputs[0].value)


def free_axes(product: Op | Expr, side: int) -> list[int]:
    """Returns the axes of one operand of a `dot_general` that the other lacks."""
    _, params, inputs, _ = _read(product)
    contracted, batch = (each[side] for each in params["dimension_numbers"])
    return [axis for axis in range(len(inputs[side])) if axis not in (*contracted, *batch)]


def gathered_axes(gather: Expr) -> dict[int, int]:
    """Maps each axis of a gather's result that runs along a slice to that axis of the table."""
    numbers = gather.params["dimension_numbers"]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = (axis for axis in range(gather.arguments[0].value.ndim) if axis not in gone)
    return dict(zip(numbers.offset_dims, kept))


def carried(op: Op | Expr, axis: int) -> Axes | None:
    """Returns, for each input, the axis that runs along this axis of the result.

    An entry is None if that input has no such axis, as when it is broadcast. The whole result is None if the primitive
    has no rule here. For `x @ w` with two matrices, axis 0 gives `[0, None]` and axis 1 gives `[None, 1]`.
    """
    name, params, inputs, shape = _read(op)
    if name in SAME_AXES:
        return [axis if each and each[axis] == shape[axis] else None for each in inputs]
    if name in _ALONG or name in _WINDOWS:
        return [axis if each else None for each in inputs]
    if name in AXIS_REDUCTIONS or name == "squeeze":
        gone = params["dimensions" if name == "squeeze" else "axes"]
        return [[each for each in range(len(inputs[0])) if each not in gone][axis]]
    match name:
        case "iota":
            return []
        case "transpose":
            return [int(params["permutation"][axis])]
        case "broadcast_in_dim":
            kept = (at for at, to in enumerate(params["broadcast_dimensions"]) if to == axis)
            return [next((at for at in kept if inputs[0][at] == shape[axis]), None)]
        case "reshape" if params["dimensions"] is None:
            return _reshaped(inputs[0], shape, axis)
        case "dot_general":
            # The result has the batch axes first, then the free axes of the left operand, then those of the right.
            table: list[Axes] = [[int(a), int(b)] for a, b in zip(*params["dimension_numbers"][1])]
            table += ([each, None] for each in free_axes(op, 0))
            table += ([None, each] for each in free_axes(op, 1))
            return table[axis]
        case "gather" if axis not in (numbers := params["dimension_numbers"]).offset_dims:
            at = axis - sum(each < axis for each in numbers.offset_dims)
            return [dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims)).get(at), at]
    return None


def _reshaped(old: Sequence[int], new: Sequence[int], axis: int) -> Axes | None:
    """Applies `carried` to a reshape. An axis survives if it keeps its size, and the axes before it their product."""

    def like(shape: Sequence[int]) -> list[int]:
        wanted = math.prod(new[:axis]), new[axis]
        return [at for at, size in enumerate(shape) if (math.prod(shape[:at]), size) == wanted]

    if not (before := like(old)):
        return [None] if new[axis] == 1 else None
    after = like(new)  # several only if they have size 1
    return [before[max(after.index(axis) - len(after), -len(before))]]


def is_rowwise(op: Op | Expr, axis: int) -> bool:
    """Whether some rows of the result along this axis come from as many rows of the inputs, by the same primitive."""
    name, params, _, shape = _read(op)
    if carried(op, axis) is None:
        return False
    if name in _ALONG:
        along = params.get(_ALONG[name], -1)
        return axis not in [each % len(shape) for each in (along if isinstance(along, tuple) else (along,))]
    match name:
        case "slice":
            return not params["strides"] or params["strides"][axis] == 1
        case "pad":
            return not any(params["padding_config"][axis])
        case "tile":
            return params["reps"][axis] == 1
    return True


def is_cut(op: Op, axis: int) -> bool:
    """Whether the op is a slice that leaves out some entries along this axis."""
    return op.name in ("slice", "dynamic_slice") and op.operands[0].shape[axis] != op.results[0].shape[axis]


class AxisPart(NamedTuple):
    """An axis, or one of several that a reshape has merged.

    If 4 heads of size 8 are merged into axis 2, the heads are `AxisPart(2, 8, 4)` and their entries `AxisPart(2, 1,
    8)`.
    """

    axis: int
    stride: int  # the step along `axis` from one entry of the part to the next
    size: int

    @classmethod
    def whole(cls, value: Value, axis: int) -> "AxisPart":
        return cls(axis, 1, value.shape[axis])


def part_in(op: Op, slot: int, part: AxisPart) -> AxisPart | None:
    """Returns where a part of the result is in the input at `slot`, or None if it is not there in one piece."""
    old, new = op.inputs[slot].shape, op.results[0].shape
    if op.name == "reshape" and op.params["dimensions"] is None and part.size > 1:
        stride = part.stride * math.prod(new[part.axis + 1 :])
        for axis, size in enumerate(old):
            own, rest = divmod(stride, math.prod(old[axis + 1 :]))
            if own and not rest and size % (own * part.size) == 0:
                return AxisPart(axis, own, part.size)
        return None
    along = carried(op, part.axis)
    if not along or (at := along[slot]) is None:
        return None
    return AxisPart.whole(op.inputs[slot], at) if part.size == new[part.axis] else part._replace(axis=at)
