"""Lays out an attention's queries, keys, values and result as `(batch, length, head, size)`, whatever the model's.

That is the layout of `jax.nn.dot_product_attention`, which cuDNN and the node of a `group` both use. The roles of the
axes are settled on the result, and then followed back to each operand.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from yax_nb._jaxpr import axes
from yax_nb._jaxpr.axes import AxisPart
from yax_nb._jaxpr.graph import Op, Value
from yax_nb._rewrites.attention.finding import Attention, Step
from yax_nb._tree.primitives import IDENTITIES, LAYOUT, SAME_AXES


class HeadLayout:
    """Converts one array between the model's layout and `(batch, length, head, size)`.

    `roles` are the parts of `shape` that are batch, length and size. All the rest is the heads, in the model's order.
    """

    def __init__(self, shape: Sequence[int], *roles: Iterable[AxisPart | None]) -> None:
        batch, length, size = ([part for part in role if part and part.size > 1] for role in roles)
        known, pieces = [*batch, *length, *size], list[AxisPart]()
        # Cut each axis wherever a known part begins or ends.
        for axis, whole in enumerate(shape):
            cuts = {cut for part in known if part.axis == axis for cut in (part.stride, part.stride * part.size)}
            pieces += (
                AxisPart(axis, low, high // low) for high, low in itertools.pairwise(sorted({1, whole, *cuts})[::-1])
            )
        self.batch, self.length = batch, length
        self.heads = heads = [part for part in pieces if part not in known]
        self._shape, self._pieces = tuple(shape), [part.size for part in pieces]
        self._order = [pieces.index(part) for part in (*batch, *length, *heads, *size)]
        self.shape = tuple(math.prod(part.size for part in role) for role in (batch, length, heads, size))

    def outward(self, array: Array) -> Array:
        """Brings an array from the model's layout to `(batch, length, head, size)`."""
        if self._order != sorted(self._order):
            array = lax.transpose(lax.reshape(array, self._pieces), self._order)
        return lax.reshape(array, self.shape)

    def inward(self, array: Array) -> Array:
        """Brings an array from `(batch, length, head, size)` back to the model's layout."""
        if self._order != sorted(self._order):
            array = lax.reshape(array, [self._pieces[at] for at in self._order])
            array = lax.transpose(array, np.argsort(self._order).tolist())
        return lax.reshape(array, self._shape)


class AttentionOutline(NamedTuple):
    """An attention with the steps next to it. Each way runs from an operand to its product."""

    ways: Sequence[Sequence[Step]]  # of the queries, the keys and the values
    tail: Sequence[Step]  # after the second product
    whole_ways: Sequence[Sequence[Step]]  # each of `ways`, and on from there to `result`
    result: Value
    layouts: Sequence[HeadLayout]  # of those three and the result


def outline(
    attention: Attention, takes: Callable[[Op], bool], may_take: Callable[[Op], bool]
) -> AttentionOutline | None:
    """Returns the attention with the steps next to it and its layouts, or None if it cannot take a step that it must.

    It must take in the ops that `takes` accepts. Of those that `may_take` accepts, it takes a scale before the
    products, and the transposes and reshapes after them.
    """
    first, second = attention.first, attention.second
    entries = [(first, 1 - attention.key_side), (first, attention.key_side), (second, 1 - attention.weights_side)]
    ways = [_way_in(entry, takes, may_take) for entry in entries]
    # The size of a head is the last axis that only the values have. `sizes` has that axis in the product's result.
    size = axes.free_axes(second, entries[2][1])[-1:]
    sizes = [at for at in range(len(attention.result.shape)) if (axes.carried(second, at) or ())[entries[2][1]] in size]
    if None in ways or (tail := _way_out(attention, sizes, takes, may_take)) is None:
        return None
    result = tail[-1][0].results[0] if tail else attention.result
    batch, length, size_parts = _roles(attention, tail, result, sizes)
    scores = [*attention.path, (second, attention.weights_side), *tail]
    q, k, v = (way or [] for way in ways)
    whole_q, whole_k, whole_v = [*q, *scores], [*k, *scores], [*v, *tail]

    def layout(way: Sequence[Step], *roles: Iterable[AxisPart | None]) -> HeadLayout:
        op, slot = way[0]
        return HeadLayout(op.inputs[slot].shape, (back(way, part) for part in batch), *roles)

    def along(way: Sequence[Step], chosen: Iterable[int]) -> list[AxisPart | None]:
        """Returns where these axes of a product's operand are at the start of the way to it."""
        op, slot = way[-1]
        return [back(way[:-1], AxisPart.whole(op.operands[slot], at)) for at in chosen]

    def summed(way: Sequence[Step]) -> list[AxisPart | None]:
        """Returns where the axes that the product sums over are at the start of the way to it."""
        return along(way, way[-1][0].params["dimension_numbers"][0][way[-1][1]])

    layouts = [
        layout(whole_q, (back(whole_q, part) for part in length), summed(q)),
        layout(whole_k, along(k, [attention.keys]), summed(k)),
        layout(whole_v, summed(v), along(v, size)),
        HeadLayout(result.shape, batch, length, size_parts),
    ]
    return AttentionOutline((q, k, v), tail, (whole_q, whole_k, whole_v), result, layouts)


def pairs_heads_in_order(shape: AttentionOutline) -> bool:
    """Whether the node's heads pair as in `jax.nn.dot_product_attention`, where neighbours share a key head."""
    heads = head_parts(shape)
    for way in shape.whole_ways:
        parts = (back(way, part) for part in heads)
        # The heads of a group have no place among the keys, and must come last.
        places = [(part.axis, -part.stride) if part else (math.inf, 0) for part in parts]
        if places != sorted(places):
            return False
    return True


def head_parts(shape: AttentionOutline) -> list[AxisPart]:
    """Returns the heads of the result, in parts that can be followed back."""
    return [part for whole in shape.layouts[3].heads for part in _factors(whole, shape.whole_ways[0])]


def _factors(whole: AxisPart, way: Sequence[Step]) -> list[AxisPart]:
    """Splits an axis that reshapes on the way have merged into parts that can be followed, the outermost first."""
    for size in range(2, whole.size):
        if whole.size % size == 0 and back(way, inner := whole._replace(size=size)):
            return [*_factors(AxisPart(whole.axis, whole.stride * size, whole.size // size), way), inner]
    return [whole]


def back(way: Sequence[Step], part: AxisPart | None) -> AxisPart | None:
    """Follows a part of an axis from the end of these steps to their start. Returns None if it is lost there."""
    for op, slot in reversed(way):
        part = None if part is None else axes.part_in(op, slot, part)
    return part


def is_scale(op: Op) -> bool:
    """Whether the op multiplies or divides, and just one of its operands is a scalar."""
    return op.name in ("mul", "div") and bool(op.operands[0].shape) != bool(op.operands[1].shape)


def _data_slot(op: Op) -> int | None:
    """Returns the index of the array that an op only moves, converts or scales, or None if it does something else.

    `IDENTITIES` do not count. Outside the attention, a name or a sharding constraint survives its replacement.
    """
    if op.is_identity or op.name in LAYOUT or op.name == "convert_element_type":
        return 0
    if is_scale(op) and op.operands[0].shape:
        return 0
    return 1 if is_scale(op) and op.name == "mul" else None  # a scalar divided by the array is no scaling


def _way_in(entry: Step, takes: Callable[[Op], bool], may_take: Callable[[Op], bool]) -> list[Step] | None:
    """Returns the steps that lead to one operand of a product, with that product last. None means that one is unfit.

    The way starts at the earliest step that is required or is a scale.
    """
    way, kept = [entry], 1
    while op := (value := way[-1][0].inputs[way[-1][1]]).maker:
        slot, is_optional = _data_slot(op), may_take(op) and len(value.users) == 1
        if not takes(op) and (slot is None or not is_optional):
            break
        if slot is None:
            return None
        way.append((op, slot))
        kept = len(way) if takes(op) or is_scale(op) else kept
    return way[:kept][::-1]


def _way_out(
    attention: Attention, sizes: Sequence[int], takes: Callable[[Op], bool], may_take: Callable[[Op], bool]
) -> list[Step] | None:
    """Returns the steps after the second product, or None if a required one is unfit.

    An optional step must keep the head's size and the queries as axes of their own.
    """
    tail, value = list[Step](), attention.result
    while op := next(filter(takes, value.users), None) or (len(value.users) == 1 and value.users[0]):
        if takes(op) and _data_slot(op) != 0 and op.name not in SAME_AXES:
            return None
        if not takes(op):
            if not (may_take(op) and op.name in LAYOUT and op.results[0].aval.size == value.aval.size):
                break
            kept = set(_origins(attention, [*tail, (op, 0)]).values())
            if not kept.issuperset(sizes) or not kept.issuperset(_long(attention)):
                break
        tail.append((op, list(op.operands).index(value)))
        value = op.results[0]
    return tail


def _long(attention: Attention) -> list[int]:
    """Returns the axis of the result that is the queries, in a list that is empty unless exactly one can be."""
    long = [at for at in attention.queries if attention.result.shape[at] > 1]
    return long if len(long) == 1 else []


def _origins(attention: Attention, tail: Sequence[Step]) -> dict[int, int]:
    """Maps each axis at the end of the tail to the axis of the second product that it is, if it is a whole one."""
    result = tail[-1][0].results[0] if tail else attention.result
    parts = {at: back(tail, AxisPart.whole(result, at)) for at in range(len(result.shape))}
    return {at: part.axis for at, part in parts.items() if part and part.size == attention.result.shape[part.axis]}


def _roles(attention: Attention, tail: Sequence[Step], result: Value, sizes: Sequence[int]) -> list[list[AxisPart]]:
    """Returns the batch, the length and the size among the axes of the result.

    Shapes alone cannot tell heads from batch, but their next use can: it merges the heads with the size.
    """
    origins = _origins(attention, tail)
    size = [at for at, origin in origins.items() if origin in sizes]
    heads = _joined_with(result, size[0]) if size else set()
    others = [at for at in range(len(result.shape)) if at not in size and at not in heads]
    asking = [at for at in others if origins.get(at) in attention.queries]
    length = asking[-1:]
    if not heads:
        # With no such use we guess. The length is the one axis that is as long as the keys, or else goes by position.
        keys = attention.second.operands[attention.weights_side].shape[attention.key_axis]
        alike = [at for at in asking if result.shape[at] == keys]
        if len(alike) == 1:
            length = alike
        elif asking and ((asking[0] < 2 and asking[0] != others[0]) or others[-1] not in asking):
            length = asking[:1]
        # The batch is what comes before the length, but for the heads in `(batch, head, length, size)`.
        before = [at for at in others if not length or at < length[0]]
        is_last = not length or length[0] == others[-1]
        others = before[:-1] if is_last and len(before) > 1 else before
    return [
        [AxisPart.whole(result, at) for at in role]
        for role in ([at for at in others if at not in length], length, size)
    ]


def _joined_with(value: Value, axis: int) -> set[int]:
    """Returns the axes that the next reshape merges with this one, or that the next product sums along with it."""
    pending = [value]
    for each in pending:
        for op in each.users:
            if op.is_identity or op.name in IDENTITIES or op.name == "convert_element_type":
                pending += op.results if op.operands[0] is each else ()
            elif op.name == "dot_general":
                summed = set(map(int, op.params["dimension_numbers"][0][list(op.operands).index(each)]))
                return summed - {axis} if axis in summed else set()
            elif op.name == "reshape" and axis == len(value.shape) - 1 and (new := op.results[0].shape):
                merged = (at for at in range(axis + 1) if math.prod(value.shape[at:]) == new[-1])
                return set(range(max(merged, default=axis), axis))
    return set()
