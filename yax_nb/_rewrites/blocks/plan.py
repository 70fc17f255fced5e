"""Works out which ops run inside the blocks, and which arrays the blocks are given.

Each block has whole rows, so the model's own primitives run on it and give what they gave. We go back from the
results. An operand with rows and columns, as a mask has, is sliced or made in the blocks, whichever keeps fewer bytes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from yax_nb._jaxpr import axes
from yax_nb._jaxpr.graph import Op, Value


class BlockRows(NamedTuple):
    """Says what a block needs of a value: its rows along one axis, or all of it."""

    value: Value
    axis: int | None = None  # of the rows; None if it needs all of it
    shift: tuple[int | tuple[Value, int], ...] = ()  # from the slices on the way: an offset, or an index and its limit
    folds: int = 1  # a reshape has merged this many sequences of rows into the axis, and a block takes from each
    columns: int | None = None  # the axis of the keys or the words


class Job(NamedTuple):
    """A computation that is to run in blocks."""

    # Each result has its own rows. If it is a sum over the blocks, it has those of its maker's operand instead.
    results: Mapping[Value, BlockRows]
    length: int  # the number of rows
    ops: Collection[Op]  # these must run in the blocks
    columns: Mapping[Value, int]  # the axis of the columns in the values that these ops make
    summed: Mapping[Op, axes.Axes] = {}  # for a product that sums along the columns, that axis in its operands


class Blocks:
    """The plan for one job: the steps of a block, and the leaves that it is given from outside.

    `replaced` are the results of all jobs in the region, and `is_kept` picks the markers that move into the blocks. The
    plan cannot run if `lacks` is set. Its dicts of None are ordered sets.
    """

    def __init__(self, job: Job, replaced: Collection[Value], is_kept: Callable[[Op], bool]) -> None:
        self.job, self._replaced, self._is_kept = job, replaced, is_kept
        makers = [value.maker for value in job.results if value.maker]
        # The blocks run before the first result is due, in the innermost body that is around all results.
        levels = itertools.takewhile(lambda steps: len(set(steps)) == 1, zip(*(op.address for op in makers)))
        self.address = tuple(steps[0] for steps in levels)
        self.index = min(_position(op)[len(self.address)][0] for op in makers)
        self.steps: dict[BlockRows, list[BlockRows]] = {}  # made in each block from these operands; in order
        self.leaves: dict[BlockRows, None] = {}  # made outside the blocks
        self.reads: dict[Value, None] = {}  # what the enclosing code must provide for the leaves
        self.repeated: dict[Op, None] = {}  # the leaves need them, and they run later or in another body
        self.lacks: Op | None = None  # a leaf depends on it, and it is out of reach
        self._inside = functools.cache(self._cost_inside)
        for result, rows in job.results.items():
            self._need(rows)
            if rows.value is not result:
                assert result.maker is not None
                for operand in result.maker.operands[1:]:
                    self._need(BlockRows(operand))

    @property
    def large_leaves(self) -> list[Value]:
        """The leaves that have rows and columns."""
        return [rows.value for rows in self.leaves if rows.axis is not None and rows.columns is not None]

    @property
    def inner(self) -> list[Value]:
        """The values that are made in the blocks and do not come out."""
        return [rows.value for rows in self.steps if rows.value not in self.job.results]

    def _need(self, rows: BlockRows) -> None:
        """Makes these rows a step if the job demands it or it saves memory, and otherwise a leaf."""
        if rows in self.steps or rows in self.leaves:
            return
        op, own = rows.value.maker, (rows.value, rows.axis, rows.columns)
        is_movable = op is not None and not (rows.folds > 1 and _counts_rows(op, rows.axis))
        if op and (op in self.job.ops or (is_movable and self._inside(*own) < self._outside(*own))):
            return self._step(rows, op)
        self.leaves[rows] = None
        for each in (rows.value, *(term[0] for term in rows.shift if isinstance(term, tuple))):
            self._provide(each)

    def _step(self, rows: BlockRows, op: Op) -> None:
        """Adds the step in which `op` makes these rows, after all that its operands need."""
        assert rows.axis is not None
        shift, folds, along = rows.shift, rows.folds, axes.carried(op, rows.axis) or []
        # Find the rows in the operands. A slice shifts them, and a reshape may change how many sequences they have.
        if op.name == "slice" and (offset := op.params["start_indices"][rows.axis]):
            shift += (offset,)
        if op.name == "dynamic_slice" and (room := op.operands[0].shape[rows.axis] - rows.value.shape[rows.axis]):
            shift += ((op.operands[1 + rows.axis], room),)
        if op.name == "reshape" and not along:
            part = axes.part_in(op, 0, axes.AxisPart(rows.axis, 1, rows.value.shape[rows.axis] // folds))
            assert part is not None
            along, folds = [part.axis], op.operands[0].shape[part.axis] // part.size
        across = self.job.summed.get(op) or (None if rows.columns is None else axes.carried(op, rows.columns))
        operands = []
        for value, axis, columns in zip(op.inputs, along, across or [None] * len(along)):
            whole = BlockRows(value, columns=self.job.columns.get(value, columns))
            operands.append(whole if axis is None else whole._replace(axis=axis, shift=shift, folds=folds))
        if not op.is_identity or self._is_kept(op):  # a marker's other operands are the variables of its call
            operands += map(BlockRows, op.operands[len(operands) :])
        # An iota counts from the block's first row, so it needs the indices that shift that row.
        if op.name == "iota":
            operands += (BlockRows(term[0]) for term in shift if isinstance(term, tuple))
        for operand in operands:
            self._need(operand)
        self.steps[rows] = operands

    def _cost_inside(self, value: Value, axis: int | None, columns: int | None) -> float:
        """Returns the bytes of large arrays that remain if each block makes its own rows. `_inside` caches it."""
        op = value.maker
        if op is None or axis is None or columns is None or value in self._replaced or not axes.is_rowwise(op, axis):
            return math.inf
        across = axes.carried(op, columns)
        inputs = zip(op.inputs, axes.carried(op, axis) or (), across or ())
        return math.inf if across is None else sum(min(self._inside(*each), self._outside(*each)) for each in inputs)

    def _outside(self, value: Value, axis: int | None, columns: int | None) -> float:
        """Returns the bytes of large arrays that remain if this value is made whole, outside the blocks."""
        if axis is None or columns is None:
            return 0
        return math.prod(value.shape) * value.aval.dtype.itemsize if self._is_in_sight(value) else math.inf

    def _is_in_sight(self, value: Value) -> bool:
        """Whether a value exists already where the blocks run."""
        is_made = value.maker is None or _position(value.maker) < (*self.address, (self.index,))
        return value.const is not None or (is_made and self.address[: len(value.address)] == value.address)

    def _provide(self, value: Value) -> None:
        """Notes how to get a value before the blocks run: by reading it, or by repeating the ops that make it."""
        op = value.maker
        if self._is_in_sight(value):
            self.reads[value] = None
        elif op is None or op.is_control or op.has_effects or value in self._replaced or op in self.job.ops:
            self.lacks = op or next(iter(self.job.ops))
        elif op not in self.repeated:
            for operand in op.inputs:
                self._provide(operand)
            self.repeated[op] = None


def _position(op: Op) -> tuple[tuple[int, ...], ...]:
    """Returns a key that sorts ops in the order in which they run."""
    return (*op.address, (op.index,))


def _counts_rows(op: Op, axis: int | None) -> bool:
    """Whether the op goes by the index along this axis, which is no row's number once sequences are merged."""
    return axis is not None and (axes.is_cut(op, axis) or (op.name == "iota" and op.params["dimension"] == axis))
