"""Finds a loss in a graph by its shape: a product whose result is only reduced along one axis, row by row.

We call that result the logits, and that axis the columns. What follows them is wide for as long as it has the columns.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jax.extend import core

from yax_nb._jaxpr import axes, compat
from yax_nb._jaxpr.axes import AxisPart
from yax_nb._jaxpr.graph import Graph, Op, Value, is_softmax, upstream
from yax_nb._jaxpr.likeness import name_of
from yax_nb._rewrites.blocks.plan import BlockRows, Job
from yax_nb._trace.tables import grouped
from yax_nb._tree.dataflow import reached
from yax_nb._tree.primitives import AXIS_REDUCTIONS, PRODUCTS


class Loss(NamedTuple):
    """The products that make the logits of one loss, and what follows them until the columns are reduced."""

    products: list[Op]  # a teacher's and a student's logits meet in one loss
    columns: dict[Value, int]  # the wide values, each with that axis
    ends: set[Op]  # these reduce the columns


def is_followed(eqn: core.JaxprEqn) -> bool:
    """Whether it calls one of JAX's functions whose derivative rule gives what its own steps do."""
    return compat.has_custom_rule(eqn) and (is_softmax(eqn) or (compat.is_jaxs(eqn) and "logsumexp" in name_of(eqn)))


def find(graph: Graph) -> Iterator[tuple[Op, Loss | str]]:
    """Yields the product of each loss. One that is nearly such a product comes with the reason why it is none."""
    losses: list[Loss] = []
    for product in (op for op in graph.ops if op.name == "dot_general"):
        # The columns are the one axis that an operand adds to the result, as a kernel does.
        sides = [(side, own) for side in (1, 0) if len(own := axes.free_axes(product, side)) == 1]
        tried = [_downstream(product, _axis_after(product, side, own[0]) or 0) for side, own in sides]
        # If both do, then along the rows the wide values go on past the reduction of the columns.
        found = min(
            (each for each in tried if isinstance(each, Loss)), key=lambda each: len(each.columns), default=None
        )
        obstacle = next((each for each in tried if isinstance(each, str)), None)
        # A product that is no loss is reported only if something stood in its way. Losses with a common end are one.
        if found is None or (obstacle and isinstance(jobs_of(found), str)):
            if obstacle:
                yield product, obstacle
        elif other := next((each for each in losses if not each.ends.isdisjoint(found.ends)), None):
            other.products.append(product)
            other.columns.update(found.columns)
            other.ends.update(found.ends)
        else:
            losses.append(found)
    yield from ((loss.products[0], loss) for loss in losses)


def _downstream(product: Op, axis: int) -> Loss | str | None:
    """Follows one axis of a product's result to its reductions. Returns the loss, or what stands in its way.

    Returns None if the axis is never reduced, or reaches another product or a loop, as a hidden layer does.
    """
    loss, pending, obstacles = Loss([product], {product.results[0]: axis}, set()), [product.results[0]], []
    for value in pending:
        for op in (op for op in value.users if value in op.inputs):
            if op.name in PRODUCTS or op.is_control:
                return None
            slot, own = list(op.inputs).index(value), loss.columns[value]
            if (onward := _axis_after(op, slot, own)) is not None:
                pending += (result for result in op.results if result not in loss.columns)
                loss.columns.update(dict.fromkeys(op.results, onward))
            elif op.name in (*AXIS_REDUCTIONS, "squeeze") or _picks_elements(op, slot, own):
                loss.ends.add(op)
            else:
                obstacles.append(f"its result goes to `{name_of(op.eqn)}`, which cannot run on a few rows at a time")
    return obstacles[0] if obstacles else loss if loss.ends else None


def _axis_after(op: Op, slot: int, axis: int) -> int | None:
    """Returns the axis of an op's result that runs along this axis of the input at `slot`, if there is one."""
    every = range(len(op.results[0].shape)) if op.results else ()
    return next((at for at in every if (along := axes.carried(op, at)) and along[slot] == axis), None)


def _picks_elements(op: Op, slot: int, axis: int) -> bool:
    """Whether the op gathers single entries along this axis of the input at `slot`, as for a label's logit."""
    return op.name == "gather" and slot == 0 and op.params["slice_sizes"][axis] == 1


def jobs_of(loss: Loss) -> list[Job] | str:
    """Returns a job for each number of rows among the results, or why the loss cannot run in blocks."""
    wide = {value.maker for value in loss.columns if value.maker}
    # What is made from a reduction and is spread over the columns again, as a softmax's maximum is, runs there too.
    later = reached((value for op in loss.ends for value in op.results), made_from)
    feeding = reached(loss.columns, lambda value: [each for each in upstream(value) if each in later])
    ops = wide | loss.ends | {value.maker for value in feeding if value.maker}
    # A function with a derivative rule cannot be taken apart, so all of it runs there.
    whole = {id(eqn) for op in ops for eqn in op.around if is_followed(eqn)}
    ops |= {op for value in later if (op := value.maker) and not whole.isdisjoint(map(id, (*op.around, op.eqn)))}
    logits = loss.products[0].results[0]
    long = [at for at, size in enumerate(logits.shape) if at != loss.columns[logits] and size > 1]
    if not long:
        return "it has only one row"
    axis = long[-1]  # the first is usually the batch, which may be split over devices
    # A reshape may split the rows into sequences, so each size that divides their number is tried, the largest first.
    sizes = {size for value in loss.columns for size in value.shape if size > 1 and logits.shape[axis] % size == 0}
    for size in sorted(sizes, reverse=True):
        start = BlockRows(logits, axis, folds=logits.shape[axis] // size)
        if not isinstance(found := _jobs(loss, sorted(ops, key=lambda op: op.number), start), str):
            break
    return found


def made_from(value: Value) -> list[Value]:
    """Returns the values that are computed from this one in one step."""
    return [result for op in value.users if value in op.inputs for result in op.results]


def _jobs(loss: Loss, ops: list[Op], start: BlockRows) -> list[Job] | str:
    """Follows the rows from the logits through `ops` to the results. Returns the jobs, or why the rows are lost."""
    rows = {product.results[0]: start._replace(value=product.results[0]) for product in loss.products}
    if any(value.shape != start.value.shape for value in rows):
        return "it has logits of several shapes"
    inside, results = set(ops), dict[Value, BlockRows]()
    for op in (op for op in ops if op not in loss.products):
        given = [(slot, rows[value]) for slot, value in enumerate(op.inputs) if value in rows]
        found = {_rows_after(op, *each) for each in given}
        result, unknown = op.results[0], f"`{name_of(op.eqn)}` is not known to treat each row alone"
        is_used_outside = not result.users or not inside.issuperset(result.users)
        # An op must either keep the rows, on which all its operands agree, or be a last one that adds them up.
        if len(found) == 1 and (own := found.pop()) is not None:
            rows.update({value: own._replace(value=value) for value in op.results})
            if result not in loss.columns and is_used_outside:
                if op.slot is not None or len(op.eqn.outvars) > 1:
                    return unknown
                results[result] = own
        elif op in loss.ends and inside.isdisjoint(result.users) and _adds_rows(op, given[0][1]):
            results[result] = given[0][1]._replace(columns=loss.columns[op.operands[0]])
        elif op in loss.ends and op.name in AXIS_REDUCTIONS and op.name != "reduce_sum":
            return f"`{op.name}` goes over several rows. Reduce each row first, as in `logits.max(-1).max()`"
        else:
            return unknown
    by_length = grouped((_length(own), (value, own)) for value, own in results.items())
    return [Job(dict(each), length, inside, loss.columns) for length, each in by_length.items()]


def _length(rows: BlockRows) -> int:
    """Returns the number of rows in one sequence."""
    return rows.value.shape[rows.axis or 0] // rows.folds


def _rows_after(op: Op, slot: int, rows: BlockRows) -> BlockRows | None:
    """Returns where the rows of the input at `slot` are in the op's result, or None if it may mix them."""
    assert rows.axis is not None
    result, length = op.results[0], _length(rows)
    if (axis := _axis_after(op, slot, rows.axis)) is not None:
        is_cut = result.shape[axis] != rows.value.shape[rows.axis]
        is_known = axes.is_rowwise(op, axis) and not (is_cut and rows.folds > 1)
        return BlockRows(result, axis, folds=rows.folds) if is_known else None
    # A reshape may also merge sequences of rows into one axis, or take them apart.
    for axis, size in enumerate(result.shape if op.name == "reshape" else ()):
        if size % length == 0 and axes.part_in(op, 0, AxisPart(axis, 1, length)) == AxisPart(rows.axis, 1, length):
            return BlockRows(result, axis, folds=size // length)
    return None


def _adds_rows(op: Op, rows: BlockRows) -> bool:
    """Whether its result is a sum of one term for each block: a total, or elements that are picked by their rows."""
    if op.name == "gather":
        numbers = op.params["dimension_numbers"]
        return not numbers.offset_dims and rows.axis in numbers.start_index_map
    return op.name == "reduce_sum"
