"""What each primitive does to a resized axis.

Most primitives hand an axis on as it is, and `_jaxpr/axes.py` knows which. The others have a rule in `_RULES`. A
resized axis that neither accounts for is a doubt, so an unknown primitive can lead to a refusal but not to a guess.
"""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from yax_nb._edit.resizing.widths import Inlay, Width, rows_of_all
from yax_nb._jaxpr import axes
from yax_nb._tree.nodes import Expr
from yax_nb._tree.primitives import MOVES, REDUCTIONS
from yax_nb._tree.symbols import Symbol, shape_of

# Their result is zero where all their operands are. `gather` and `pad` may fill it with another number.
_KEEP_ZERO = (MOVES - {"gather", "pad"}) | {"add", "sub", "neg"}


class Doubt(NamedTuple):
    """Values of the edited trace that may not hold what they held."""

    values: Sequence[Symbol]
    node: Expr
    cause: str
    is_scrambled: bool  # where their old entries are is not known; otherwise those are in place, with other values


@dataclass
class PairedOp:
    """One primitive in both traces, with the axes of its operands and results."""

    old: Expr
    new: Expr
    operands: list[list[Width]]
    results: list[list[Width]]
    data: Container[Symbol]  # the values that depend on the function's inputs
    doubts: list[Doubt]
    wholes: list[Width]  # the axes that have inlays, which are checked at the end
    explained: set[Width] = field(default_factory=set)  # the axes that a rule has accounted for

    def follow(self) -> None:
        """Relates the axes of the results to those of the operands."""
        for result in self.results:
            for axis, width in enumerate(result):
                if width.is_resized and (carried := _carried(self.new, axis)) is not None:
                    self.carry(width, [None if at is None else each[at] for each, at in zip(self.operands, carried)])
        if rule := _RULES.get(self.new.tag):
            rule(self)
        left = {width for value in (*self.operands, *self.results) for width in value if width.is_resized}
        left -= self.explained
        if left and self.new.tag in REDUCTIONS | {"top_k"} and left.isdisjoint(self.results[0]):
            self.doubt("mixes the new entries into the old, as a norm, a mean or a softmax does", is_scrambled=False)
        elif left:
            self.doubt("uses a resized axis in a way that cannot be followed")

    def doubt(self, cause: str, is_scrambled: bool = True) -> None:
        self.doubts.append(Doubt(self.new.outputs, self.new, cause, is_scrambled))

    def join(self, first: Width, *others: Width) -> None:
        """Joins axes that run along each other, if they have the same sizes."""
        if all(other.sizes == first.sizes for other in others):
            self.explained.update((first, *others))
            for other in others:
                first.join(other)

    def carry(self, result: Width, along: Sequence[Width | None]) -> None:
        """Hands an axis on to the result. `along` has for each operand the axis that runs along `result`, or None."""
        widths = [width or Width(1, 1) for width in along]
        self.join(*(width for width in widths if width.sizes != (1, 1)), result)
        if self.new.tag in _KEEP_ZERO:
            result.rows = rows_of_all(widths)
        elif self.new.tag == "mul":
            result.rows = widths[0].rows or widths[1].rows
        elif self.new.tag == "div":
            result.rows = widths[0].rows

    def inlay(self, whole: Width, parts: Sequence[Width], old: np.ndarray, new: np.ndarray) -> None:
        """Notes that `parts` lie within `whole`, at the indices `old` in the old trace and `new` in the edited one."""
        if whole.is_resized or not np.array_equal(old, new):
            cause = "needs the old entries in other places than the rest of the model does"
            whole.contain(Inlay(parts, old, new, lambda: self.doubt(cause)))
            self.wholes.append(whole)
        self.explained.update((whole, *parts))

    def window(self, whole: Width, part: Width, starts: Sequence[int], steps: Sequence[int] = (1, 1)) -> None:
        """Notes that `part` is a stretch of `whole`. `starts` and `steps` are for the old trace and the new."""
        if part.sizes == whole.sizes:
            self.join(whole, part)
        else:
            old, new = (start + step * np.arange(size) for start, step, size in zip(starts, steps, part.sizes))
            self.inlay(whole, [part], old, new)

    def pin(self, width: Width) -> None:
        """Keeps the old entries at their indices, because the model computes with those."""
        size = min(width.sizes)
        self.window(width, Width(size, size), (0, 0))

    def merged(self, parts: Sequence[Width]) -> Width:
        """Returns the axis that a reshape makes of several."""
        parts = [part for part in parts if part.sizes != (1, 1)]
        if len(parts) == 1:
            return parts[0]
        shapes = [part.old for part in parts], [part.new for part in parts]
        resized = [part for part in parts if part.is_resized]
        whole = Width(math.prod(shapes[0]), math.prod(shapes[1]), rows_of_all(resized))
        if resized:
            old, new = (np.arange(math.prod(shape)).reshape(shape) for shape in shapes)
            self.inlay(whole, parts, old, new)
        return whole

    def contract(self, left: Width, right: Width) -> None:
        """Follows a product's sum over these axes. The new entries must be zero in an operand that is a weight."""
        self.join(left, right)
        if left.new <= left.old:
            return
        sides = zip((left, right), self.new.arguments)
        rows = [width.rows for width, value in sides if width.rows and value not in self.data]
        if rows and left.rows != right.rows:  # a weight times itself is a penalty or a norm, and not a layer
            for row in rows[-1]:
                row.starts_at_zero = True
        else:
            self.doubt("sums over the new entries, and has no weight that could start them at zero", is_scrambled=False)


def _carried(node: Expr, axis: int) -> Sequence[int | None] | None:
    """As `axes.carried`, but only where each entry stays by itself, and for some more primitives."""
    match node.tag:
        case "reshape":
            return None
        case "random_bits":  # a dropout mask is drawn anew for the new shape
            return [None]
        case "bitcast_convert_type" | "dynamic_update_slice" | "device_put" if len(node.outputs) == 1:
            return [axis if axis < len(shape_of(each.value)) else None for each in node.arguments]
        case "reduce_window_max" | "reduce_window_min" | "reduce_window_sum":
            return [axis] if node.params["window_dimensions"][axis] == 1 else None
        case "stack" if axis != node.params["axis"]:
            return [axis - (axis > node.params["axis"])] * len(node.arguments)
        case "unstack":
            return [axis + (axis >= node.params["axis"])]
    return axes.carried(node, axis) if axes.is_rowwise(node, axis) else None


def _reshape(pair: PairedOp) -> None:
    """Cuts both shapes where they have come equally far in both traces. Between two cuts they hold the same entries."""

    def ends(widths: list[Width]) -> list[tuple[int, int]]:
        return list(itertools.accumulate((each.sizes for each in widths), lambda a, b: (a[0] * b[0], a[1] * b[1])))

    def groups(widths: list[Width]) -> list[list[Width]]:
        stops = [stop for stop, end in enumerate(ends(widths), 1) if end in cuts]
        return [widths[start:stop] for start, stop in itertools.pairwise([0, *stops])]

    before, after = ([each for each in value if each.sizes != (1, 1)] for value in (pair.operands[0], pair.results[0]))
    before = before if pair.new.params["dimensions"] is None else []
    cuts = set(ends(before)) & set(ends(after))
    for given, made in zip(groups(before), groups(after)):
        whole = pair.merged(given)
        pair.join(whole, pair.merged(made))
        for width in made:
            width.rows = whole.rows


def _end_to_end(pair: PairedOp, whole: list[Width], pieces: list[list[Width]], axis: int) -> None:
    """Follows a concatenation or a split: the pieces lie one after the other along `axis` of the whole."""
    starts = np.zeros(2, int)
    for piece in pieces:
        pair.window(whole[axis], piece[axis], list(starts))
        starts += piece[axis].sizes


def _slice(pair: PairedOp) -> None:
    both = pair.old.params, pair.new.params
    for axis, (whole, part) in enumerate(zip(pair.operands[0], pair.results[0])):
        steps = [params["strides"][axis] if params["strides"] else 1 for params in both]
        pair.window(whole, part, [params["start_indices"][axis] for params in both], steps)


def _pad(pair: PairedOp) -> None:
    configs = zip(pair.old.params["padding_config"], pair.new.params["padding_config"])
    for whole, part, (old, new) in zip(pair.results[0], pair.operands[0], configs):
        if min(*old, *new) >= 0:
            pair.window(whole, part, (old[0], new[0]), (old[2] + 1, new[2] + 1))
        elif old != new:
            pair.doubt("crops at another place")


def _gather(pair: PairedOp) -> None:
    """Follows a lookup of whole rows, as in an embedding."""
    (table, indices), numbers = pair.operands[:2], pair.new.params["dimension_numbers"]
    for axis, at in axes.gathered_axes(pair.new).items():
        pair.join(table[at], pair.results[0][axis])
    if not any(width.is_resized for width in indices):
        for axis in numbers.collapsed_slice_dims:
            pair.pin(table[axis])


def _scatter(pair: PairedOp) -> None:
    """Follows a write of whole rows, as in a segment sum, and a write at an index, as where a token is banned."""
    (target, _, updates), numbers = pair.operands, pair.new.params["dimension_numbers"]
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(target)) if axis not in gone]
    for axis, at in zip(kept, numbers.update_window_dims):
        pair.join(target[axis], updates[at], pair.results[0][axis])
    for axis in numbers.inserted_window_dims:
        pair.join(target[axis], pair.results[0][axis])
        pair.pin(target[axis])


def _dot(pair: PairedOp) -> None:
    for left, right in zip(*pair.new.params["dimension_numbers"][0]):
        pair.contract(pair.operands[0][left], pair.operands[1][right])


def _convolution(pair: PairedOp) -> None:
    """Follows the channels, which on both sides are the groups times each group's own. A plain one has one group."""
    specs = zip((*pair.operands, *pair.results), pair.new.params["dimension_numbers"])
    (batch, inputs), (columns, rows), (result_batch, outputs) = (
        [value[at] for at in spec[:2]] for value, spec in specs
    )
    groups = Width(pair.old.params["feature_group_count"], pair.new.params["feature_group_count"])
    own_inputs = Width(*rows.sizes)
    own_outputs = Width(columns.old // groups.old, columns.new // groups.new)
    pair.join(inputs, pair.merged([groups, own_inputs]))
    pair.join(columns, outputs, pair.merged([groups, own_outputs]))
    pair.join(batch, result_batch)
    pair.contract(own_inputs, rows)


_RULES: dict[str, Callable[[PairedOp], None]] = {
    "reshape": _reshape,
    "concatenate": lambda pair: _end_to_end(pair, pair.results[0], pair.operands, pair.new.params["dimension"]),
    "split": lambda pair: _end_to_end(pair, pair.operands[0], pair.results, pair.new.params["axis"]),
    "slice": _slice,
    "pad": _pad,
    "iota": lambda pair: pair.pin(pair.results[0][pair.new.params["dimension"]]),
    "gather": _gather,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
}
