"""Arranges the weights of a grouped attention as (batch, head, query, key), whatever the model's own layout.

The group's result is known to be (batch, query, head, size). So we follow the axes of its softmax through each
primitive to that result. A reshape may split or merge axes, so each is tracked as factors, which are known by their
strides in the softmax's array.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from yax_nb._jaxpr.axes import carried
from yax_nb._tree.dataflow import first_alias
from yax_nb._tree.naming import is_attention
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.symbols import Symbol, shape_of

AXES = ("batch", "head", "query", "key")


class _Factor(NamedTuple):
    """An axis of the softmax, or a part of one. A stride of 0 stands for an axis from elsewhere."""

    stride: int
    size: int


Axis = tuple[_Factor, ...]  # none if its size is 1, and several after a reshape has merged them


def softmax_of(node: Expr) -> Expr | None:
    """Returns the softmax of a grouped attention, or its division if it is written out. Other nodes give None."""
    if not is_attention(node):
        return None
    inside = list(walk(node))
    named = (each for each in inside if (each.tag, each.name) == ("function_call", "softmax"))
    last_sum = max((at for at, each in enumerate(inside) if each.tag == "reduce_sum"), default=len(inside))
    return next(named, None) or next((each for each in inside[last_sum:] if each.tag == "div"), None)


def by_head(weights: jax.Array, attention: Expr, softmax: Expr) -> jax.Array | None:
    """Returns the softmax's output `weights` with the axes `AXES`, or None if its axes cannot be followed.

    Axes that loops have put in front stay there.
    """
    shape, result = shape_of(softmax.outputs[0].value), _followed(attention, softmax)
    if result is None or len(result) < 3 or weights.shape[weights.ndim - len(shape) :] != shape:
        return None
    *batch, query, head, _ = result
    groups = [sum(batch, ()), head, query]
    rows = [factor for group in groups for factor in group]
    # List all factors of the softmax as they lie in memory.
    spans = {factor.stride: factor.size for factor in rows}
    stored, stride = list[_Factor](), 1
    while stride < math.prod(shape):  # the keys are what lies between the others
        above = min([each for each in spans if each > stride], default=math.prod(shape))
        stored.insert(0, _Factor(stride, spans.get(stride, above // stride)))
        stride *= stored[0].size
    keys = [factor for factor in stored if factor not in rows]
    if len(keys) > 1 or sorted([*rows, *keys]) != sorted(stored):
        return None
    # Split the array into those, sort them, and merge them into the four axes.
    leading = weights.shape[: weights.ndim - len(shape)]
    order = [*range(len(leading)), *(len(leading) + stored.index(factor) for factor in (*rows, *keys))]
    split = weights.reshape(*leading, *(factor.size for factor in stored))
    return split.transpose(order).reshape(*leading, *(_size(group) for group in (*groups, keys)))


def _size(factors: Sequence[_Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def _foreign(size: int) -> Axis:
    """Returns an axis that does not come from the softmax."""
    return (_Factor(0, size),) if size != 1 else ()


def _followed(attention: Expr, softmax: Expr) -> list[Axis] | None:
    """Returns the axes of the attention's result in factors of the softmax, or None if they get lost on the way."""
    shape = shape_of(softmax.outputs[0].value)
    first = [(_Factor(math.prod(shape[at + 1 :]), size),) if size > 1 else () for at, size in enumerate(shape)]
    known: dict[Symbol, list[Axis] | None] = {softmax.outputs[0]: list(first)}

    def axes_of(symbol: Symbol) -> list[Axis] | None:
        return known.get(first_alias(symbol, known))

    for node in (node for node in walk(attention) if node._is_primitive and len(node.outputs) == 1):
        for operand, axes in enumerate(map(axes_of, node.arguments)):
            if axes is not None and node.outputs[0] not in known:
                known[node.outputs[0]] = _through(node, operand, axes)
    return axes_of(attention.outputs[0])


def _through(node: Expr, operand: int, axes: list[Axis]) -> list[Axis] | None:
    """Returns the axes of a primitive's result, given those of one operand."""
    shape = shape_of(node.outputs[0].value)
    if node.tag == "reshape" and node.params["dimensions"] is None:
        return _regrouped([factor for axis in axes for factor in axis], shape)
    placed = []
    for at, size in enumerate(shape):
        if (along := carried(node, at)) is None:
            return None
        own = along[operand]
        placed.append(axes[own] if own is not None and _size(axes[own]) == size else _foreign(size))
    return placed


def _regrouped(factors: list[_Factor], shape: Sequence[int]) -> list[Axis] | None:
    """Deals the factors out to the axes of a reshape's result, and splits one where needed. None if sizes clash."""
    axes = []
    for size in shape:
        axis: Axis = ()
        while (rest := size // _size(axis)) > 1:
            stride, length = factors.pop(0)
            if max(length, rest) % min(length, rest):
                return None
            if length > rest:
                factors.insert(0, _Factor(stride, length // rest))
                stride, length = stride * (length // rest), rest
            axis += (_Factor(stride, length),)
        axes.append(axis)
    return axes
