"""Runs the blocks of a plan in a loop. Each is under `jax.checkpoint`, so the backward pass computes it again.

The first half of this file computes a job's results from its leaves. The second half is the `Pruner`, which evaluates
the rest of the region around those results.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util

from yax_nb._jaxpr import compat
from yax_nb._jaxpr.accumulating import with_gradient_to
from yax_nb._jaxpr.compat import BodyAddress
from yax_nb._jaxpr.graph import Graph, Op, Value, is_softmax, upstream
from yax_nb._jaxpr.markers import is_call_note, mark
from yax_nb._jaxpr.walker import BodyRun, Walker, enclosing
from yax_nb._rewrites.blocks.plan import BlockRows, Blocks
from yax_nb._trace.tables import grouped
from yax_nb._tree.dataflow import reached

Run = Callable[[Sequence[Any]], Sequence[Any]]  # from a plan's leaves to its results
Scopes = Callable[[Op], Any]  # gives the name stack for an op that runs in a block


class Stretch(NamedTuple):
    """Rows that share one loop, with the columns that they need. None stands for all."""

    rows: range
    columns: range | None = None


class _Block(NamedTuple):
    """The rows and columns of one block. `start` is traced in a loop, and `columns` is None for all."""

    start: Any
    size: int
    columns: range | None


def leaves_of(blocks: Blocks, read: Callable[[Value], Any]) -> list[Any]:
    """Returns an array for each leaf, with the job's number of rows. `read` gives the values that are in sight."""
    known = {value: read(value) if value.const is None else value.const for value in blocks.reads}
    for op in blocks.repeated:
        known.update(zip(op.results, bind(op, [known[value] for value in op.inputs])))
    arrays, length = [], blocks.job.length
    for rows in blocks.leaves:
        array = known[rows.value]
        if rows.axis is not None and (rows.shift or rows.value.shape[rows.axis] != length * rows.folds):
            start = _offset(rows.shift, known.__getitem__)
            array = _rows_back(lax.dynamic_slice_in_dim(_rows_first(array, rows), start, length), rows)
        arrays.append(array)
    return arrays


def run(blocks: Blocks, arrays: Sequence[Any], size: int, stretches: Sequence[Stretch], scopes: Scopes) -> list[Any]:
    """Returns the job's results from its leaves, computed `size` rows at a time."""
    given = dict(zip(blocks.leaves, arrays))
    cut = {rows: _rows_first(array, rows) for rows, array in given.items() if rows.axis is not None}
    # The gradient of what all blocks read is a sum over them, which would stall in half precision.
    wide = {rows: array.astype(jnp.float32) for rows, array in given.items() if _is_shared_and_coarse(rows)}
    whole = {rows: lax.stop_gradient(x) if rows in wide else x for rows, x in given.items() if rows.axis is None}
    pieces = []
    for rows, columns in stretches:
        count = len(rows) // size
        shared, sums = _in_columns(whole, columns), _in_columns(wide, columns)

        def block(start: Any, *parts: Any, shared: Any = shared, sums: Any = sums, columns: Any = columns) -> Any:
            own = _in_columns({leaf: _rows_back(part, leaf) for leaf, part in zip(cut, parts)}, columns)
            own |= {leaf: with_gradient_to(shared[leaf], sums[leaf]) for leaf in sums}
            return _results(blocks, shared | own, _Block(start, len(parts[0]), columns), scopes)

        # The full blocks run in a loop, and the rows that are left over as one smaller block.
        rest = rows.start + count * size
        if count:
            starts = jnp.arange(rows.start, rest, size, dtype=jnp.int32)
            stacked = [x[rows.start : rest].reshape(count, size, *x.shape[1:]) for x in cut.values()]
            # Or the gradient of an enclosing scan would make the masks of all blocks once, before its first step.
            starts, stacked = lax.optimization_barrier((starts, stacked))
            step = jax.checkpoint(block, prevent_cse=False)
            done = lax.map(lambda xs, step=step: step(*xs), (starts, *stacked))
            pieces.append([x.reshape(len(x) * x.shape[1], *x.shape[2:]) for x in done])
        if rest < rows.stop:
            pieces.append(jax.checkpoint(block)(rest, *(x[rest : rows.stop] for x in cut.values())))
    return [_joined(parts, *result) for parts, result in zip(zip(*pieces), blocks.job.results.items())]


def _joined(parts: Sequence[jax.Array], value: Value, rows: BlockRows) -> jax.Array:
    """Returns one result from its parts, which are either its rows or the terms of its sum."""
    stacked, sharding = jnp.concatenate(parts), value.aval.sharding
    result = _rows_back(stacked, rows) if rows.value is value else stacked.sum(0, dtype=stacked.dtype)
    return result if jax.typeof(result).sharding.spec == sharding.spec else jax.reshard(result, sharding)


def _results(blocks: Blocks, known: dict[BlockRows, Any], block: _Block, scopes: Scopes) -> list[Any]:
    """Returns one block's part of each result: its rows first, or one term of a sum."""
    _evaluate(blocks.steps, known, block, scopes)
    parts = []
    for value, rows in blocks.job.results.items():
        op = value.maker
        if op is None or rows.value is value:
            parts.append(_rows_first(known[rows], rows))
        elif op.name == "gather":
            parts.append(_gathered_here(op, rows, known[rows], known[BlockRows(op.operands[1])], block)[None])
        else:
            parts.append(bind(op, [known[rows]])[0][None])
    return parts


def _gathered_here(op: Op, rows: BlockRows, array: jax.Array, indices: jax.Array, block: _Block) -> jax.Array:
    """Returns the elements that a gather takes from this block's rows, and zeros for the others."""
    assert rows.axis is not None
    at, total = op.params["dimension_numbers"].start_index_map.index(rows.axis), rows.value.shape[rows.axis]
    asked = indices[..., at].astype(jnp.int32)
    nearest = asked.clip(0, total - 1)
    fold, row = divmod(nearest, total // rows.folds)
    is_here = (row >= block.start) & (row < block.start + block.size)
    # An index past either end is past the block's end too, so the gather's own mode decides.
    local = jnp.where(asked == nearest, fold * block.size + row - block.start, asked)
    indices = indices.astype(jnp.int32).at[..., at].set(jnp.where(is_here, local, 0))
    (found,) = bind(op, [array, indices], {**op.params, "unique_indices": False, "indices_are_sorted": False})
    return jnp.where(is_here, found, jnp.zeros_like(found))


def with_all_rows(blocks: Blocks, known: Mapping[BlockRows, Any], wanted: BlockRows) -> Any:
    """Returns one value of the plan whole. `known` has the leaves, and any steps that are not to be computed."""
    steps, values = list(blocks.steps), dict(known)
    due = {rows: blocks.steps[rows] for rows in steps[: steps.index(wanted) + 1] if rows not in known}
    _evaluate(due, values, _Block(0, blocks.job.length, None), lambda _: source_info_util.new_name_stack())
    return values[wanted]


def _evaluate(
    steps: Mapping[BlockRows, Sequence[BlockRows]], known: dict[BlockRows, Any], block: _Block, scopes: Scopes
) -> None:
    """Runs these steps for one block, with their shapes narrowed to it, and adds their results to `known`."""
    base = source_info_util.current_name_stack()
    for rows, operands in steps.items():
        op, axis, args = rows.value.maker, rows.axis, [known[each] for each in operands]
        assert op is not None and axis is not None
        params = op.params if rows.folds > 1 else _unsharded(op.params, axis)  # merged sequences stay split
        names, params = scopes(op), _narrowed(params, op.name, axis, block.size * rows.folds)
        starts = {axis: block.start}
        if block.columns is not None and rows.columns is not None:
            params = _narrowed(params, op.name, rows.columns, len(block.columns))
            starts[rows.columns] = block.columns.start
        if op.name == "dynamic_slice":
            args[1 + axis] = jnp.zeros_like(args[1 + axis])  # the operand's rows are shifted by this index already
        with source_info_util.set_name_stack(base + names):
            if op.name == compat.MARKER and names:
                result = op.eqn.primitive.bind(*args, **op.params)
            else:
                result = bind(op, args[: len(op.inputs)], params)[list(op.results).index(rows.value)]
            if op.name == "iota" and (counted := op.params["dimension"]) in starts:
                shift = _offset(rows.shift if counted == axis else (), lambda value: known[BlockRows(value)])
                result = (result + (starts[counted] + shift)).astype(op.params["dtype"])
        known[rows] = result


def bind(op: Op, args: Sequence[Any], params: dict[str, Any] | None = None) -> Sequence[Any]:
    """Returns the results of an op for these inputs, with its own params or with these."""
    if op.is_identity:
        return args[:1]
    if op.name == "reduce_max" and op.around and is_softmax(op.around[-1]):
        args = [lax.stop_gradient(args[0])]  # in place of the derivative rule, which is for whole arrays
    return compat.bind(op.eqn, args, params)


def loses_sharding(blocks: Blocks) -> bool:
    """Whether the model splits the rows over devices, by their type or by a constraint."""
    cut = [rows for rows in (*blocks.steps, *blocks.leaves) if rows.axis is not None and rows.folds == 1]
    constraints = (
        (rows.value.maker.params.get("sharding"), rows.axis)
        for rows in cut
        if rows in blocks.steps and rows.value.maker
    )
    types = ((rows.value.aval.sharding, rows.axis) for rows in cut)
    return any(_without(sharding, axis) is not sharding for sharding, axis in (*constraints, *types))


def _rows_first(array: jax.Array, rows: BlockRows) -> jax.Array:
    """Moves the rows to axis 0, apart from their sequences, and replicated over the devices."""
    axis = rows.axis or 0
    if rows.folds > 1:
        array, axis = array.reshape(*array.shape[:axis], rows.folds, -1, *array.shape[axis + 1 :]), axis + 1
    sharding = jax.typeof(array).sharding
    if (whole := _without(sharding, axis)) is not sharding:
        array = jax.reshard(array, whole)
    return jnp.moveaxis(array, axis, 0)


def _rows_back(array: jax.Array, rows: BlockRows) -> jax.Array:
    """Moves the rows from axis 0 back to their place, and merges their sequences again."""
    axis = rows.axis or 0
    if rows.folds == 1:
        return jnp.moveaxis(array, 0, axis)
    return lax.collapse(jnp.moveaxis(array, 0, axis + 1), axis, axis + 2)


def _in_columns(arrays: Mapping[BlockRows, Any], columns: range | None) -> dict[BlockRows, Any]:
    """Returns the arrays, with those that have columns cut down to this range."""
    if columns is None:
        return dict(arrays)
    return {
        rows: x if rows.columns is None else lax.slice_in_dim(x, columns.start, columns.stop, axis=rows.columns)
        for rows, x in arrays.items()
    }


def _is_shared_and_coarse(rows: BlockRows) -> bool:
    """Whether all blocks read this leaf whole, and it is a float of less than 32 bits."""
    dtype = rows.value.aval.dtype
    is_coarse = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return is_coarse and rows.axis is None and not rows.value.is_uniform


def _offset(shift: Sequence[int | tuple[Value, int]], read: Callable[[Value], Any]) -> Any:
    """Adds up a `BlockRows.shift`. An index is clamped, as `dynamic_slice` clamps it."""
    return sum(jnp.clip(read(term[0]), 0, term[1]) if isinstance(term, tuple) else term for term in shift)


def _narrowed(given: Mapping[str, Any], primitive: str, axis: int, count: int) -> dict[str, Any]:
    """Returns a primitive's params for a result with `count` entries along this axis."""
    params = dict(given)
    sizes = {"shape": count, "new_sizes": count, "start_indices": 0, "limit_indices": count}
    for name, size in (sizes | ({"slice_sizes": count} if primitive == "dynamic_slice" else {})).items():
        if name in params:
            params[name] = (*params[name][:axis], size, *params[name][axis + 1 :])
    if primitive == "iota" and params["dimension"] == axis and not jnp.issubdtype(params["dtype"], jnp.integer):
        params["dtype"] = jnp.dtype(jnp.int32)  # a float may not hold the offset
    return params


def _unsharded(given: Mapping[str, Any], axis: int | None) -> dict[str, Any]:
    """Returns a primitive's params, with each sharding among them replicated along this axis."""
    names = given.keys() & {"sharding", "out_sharding", "dst_sharding"}
    return {**given, **{name: _without(given[name], axis) for name in names}}


def _without(sharding: Any, axis: int | None) -> Any:
    """Returns the sharding, replicated along this axis. That is the same object if it is already."""
    spec = tuple(sharding.spec) if isinstance(sharding, jax.NamedSharding) else ()
    if axis is None or axis >= len(spec) or spec[axis] in (None, jax.P.UNCONSTRAINED):
        return sharding
    return sharding.update(spec=sharding.spec.update(partitions=(*spec[:axis], None, *spec[axis + 1 :])))


# Evaluates a jaxpr with some results computed in another way, and without what only the old way needed.


class Pruner(Walker):
    """Evaluates a jaxpr with the results of some plans computed in blocks, and without what that makes needless.

    A value that is left out is None, which `jit` and its kin pass on like any other pytree. `live` has the values that
    are still needed, and `gone` the ops that are left out.
    """

    def __init__(self, graph: Graph, runs: Mapping[Blocks, Run], emptied: Collection[Op]) -> None:
        """`emptied` are the markers of calls that stay in the tree, with their weights, if their result is left out."""
        shortcuts = {value.maker: each for each in runs for value in each.job.results if value.maker}

        def needs(value: Value) -> Iterable[Value]:
            return shortcuts[value.maker].reads if value.maker and value.maker in shortcuts else upstream(value)

        def feeds(value: Value) -> Iterable[Value]:
            return (result for op in value.users if op not in shortcuts for result in op.results)

        # Find what is still needed. A bypassed value that is not goes, with all that is computed from it.
        roots = [*graph.results, *(value for op in graph.ops if op.has_effects for value in op.operands)]
        self.live = reached([*roots, *(op.results[0] for op in shortcuts)], needs)
        bypassed = (value for blocks in runs for value in blocks.inner)
        gone = reached((v for v in bypassed if v.maker and self.live.isdisjoint(v.maker.results)), feeds)
        self.gone = {value.maker for value in gone if value.maker} | {
            op for value in gone for op in value.users if op not in shortcuts
        }
        for op in reversed(graph.ops):  # what only served those
            users = {user for value in op.results for user in value.users}
            is_idle = users and all(user in self.gone or user in shortcuts for user in users)
            if is_idle and self.live.isdisjoint(op.results) and not op.has_effects:
                self.gone.add(op)
        self._computations = runs
        # The plans, by the equation before which they run.
        self._due = grouped(((blocks.address, blocks.index), blocks) for blocks in runs)
        # What the blocks gave, by the equation that it replaces.
        self._results: dict[tuple[BodyAddress, int], Any] = {}
        self._emptied = {(op.address, op.index) for op in emptied}
        # An equation is skipped if all of its ops are gone, and opened if only some are.
        changed, kept = set[tuple[BodyAddress, int]](), set[tuple[BodyAddress, int]]()
        for op in graph.ops:
            own = (*op.address, (op.index, 0))
            if op in self.gone:
                changed |= enclosing([own])
            elif op.slot is None:
                kept |= enclosing([own]) if op.has_effects else {(op.address, op.index)}
        self._skipped = changed - kept
        opened = [(*address, (index, 0)) for address, index in changed & kept]
        super().__init__(rewritten=[*opened, *(op.address for op in shortcuts)])
        self._handed_on = graph.handed_on
        self._runs: dict[BodyAddress, BodyRun] = {}  # the latest run of each body, for the blocks to read

    def run(self, body: compat.Body, args: Sequence[Any], run: BodyRun) -> list[Any]:
        self._runs[run.address] = run
        results, handed = super().run(body, args, run), self._handed_on.get(run.address, {})
        # A carry that is only handed on keeps its value, though the equations that hand it on may be gone.
        return [args[handed[at]] if at in handed else result for at, result in enumerate(results)]

    def bind(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        here = run.address, index
        for blocks in self._due.get(here, ()):
            leaves = leaves_of(blocks, lambda value: self._runs[value.address].read(value.atom))
            makers, results = (value.maker for value in blocks.job.results), self._computations[blocks](leaves)
            self._results.update(((op.address, op.index), x) for op, x in zip(makers, results) if op)
        if here in self._results:
            return [self._results[here]]
        if here in self._emptied and args[0] is None:
            mark(0, "empty", 0, args[1:])
        if here in self._skipped or (is_call_note(eqn) and any(arg is None for arg in args)):
            return [None] * len(eqn.outvars)
        return super().bind(eqn, index, args, run)
