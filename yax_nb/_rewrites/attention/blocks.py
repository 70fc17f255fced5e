"""Computes an attention a block of queries at a time, with all that goes into its scores.

Each block has whole rows of scores, so the model's own primitives run on it and give what they gave.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from yax_nb._jaxpr import axes, compat
from yax_nb._jaxpr.graph import Op, Value
from yax_nb._rewrites.attention.finding import Attention, is_softmax


class Rows(NamedTuple):
    """What a block needs of a value."""

    value: Value
    axis: int | None = None  # of the queries; None if it needs all of it
    shift: tuple[int | tuple[Value, int], ...] = ()  # from the slices on the way: an offset, or an index and its limit


class Blocks:
    """The plan for one attention. `replaced` are the results of all attentions that get one."""

    def __init__(self, attention: Attention, replaced: Collection[Value]) -> None:
        self.attention, self._replaced, last = attention, replaced, attention.last
        axis = max(attention.queries, key=lambda at: attention.result.shape[at])
        self.result, self.length = Rows(last.results[0], attention.rows[axis]), attention.result.shape[axis]
        self.steps: dict[Rows, list[Rows]] = {}  # made in each block from these operands; in order
        self.leaves: dict[Rows, None] = {}  # made outside the blocks
        self.quadratic: list[Value] = []  # the leaves that have queries and keys
        self.reads: dict[Value, None] = {}  # what the enclosing code must provide for the leaves
        self.lacks: Op | None = None  # a leaf depends on it, and it is out of reach
        self._costs: dict[tuple[Value, int | None, int | None], float] = {}
        self._repeated: dict[Op, None] = {}  # they ran in another body, whose values do not come out
        self._keys = _key_axes(attention)
        self._keys[attention.second.operands[attention.weights_side]] = attention.key_axis
        self._scored = {attention.first, *attention.scored}
        self._step(self.result, last, [None, None])

    def _need(self, rows: Rows, key: int | None) -> None:
        if rows in self.steps or rows in self.leaves:
            return
        value, op = rows.value, rows.value.maker
        key = self._keys.get(value, key)
        if op and (op in self._scored or self._inside(value, rows.axis, key) < self._outside(value, rows.axis, key)):
            keys = key is not None and axes.carried(op, key)
            return self._step(rows, op, keys or [None] * len(op.inputs))
        self.leaves[rows] = None
        self.quadratic += [value] if rows.axis is not None and key is not None else []
        for each in (value, *(term[0] for term in rows.shift if isinstance(term, tuple))):
            self._provide(each)

    def _step(self, rows: Rows, op: Op, keys: axes.Axes) -> None:
        assert rows.axis is not None
        shift, along = rows.shift, axes.carried(op, rows.axis) or []
        if op.name == "slice" and (offset := op.params["start_indices"][rows.axis]):
            shift += (offset,)
        if op.name == "dynamic_slice" and (room := op.operands[0].shape[rows.axis] - rows.value.shape[rows.axis]):
            shift += ((op.operands[1 + rows.axis], room),)
        operands = [Rows(value, at, () if at is None else shift) for value, at in zip(op.inputs, along)]
        operands += map(Rows, op.operands[len(operands) :])
        if op.name == "iota":
            operands += (Rows(term[0]) for term in shift if isinstance(term, tuple))
        for operand, key in zip(operands, [*keys, *[None] * len(operands)]):
            self._need(operand, key)
        self.steps[rows] = operands

    def _inside(self, value: Value, axis: int | None, key: int | None) -> float:
        """The bytes that stay quadratic if each block makes its own rows of this value."""
        op = value.maker
        if op is None or axis is None or key is None or value in self._replaced or not axes.is_rowwise(op, axis):
            return math.inf
        if (value, axis, key) not in self._costs:
            keys = axes.carried(op, key)
            inputs = zip(op.inputs, axes.carried(op, axis) or (), keys or ())
            cost = sum(min(self._inside(*each), self._outside(*each)) for each in inputs)
            self._costs[value, axis, key] = math.inf if keys is None else cost
        return self._costs[value, axis, key]

    def _outside(self, value: Value, axis: int | None, key: int | None) -> float:
        if axis is None or key is None:
            return 0
        return math.prod(value.shape) * value.aval.dtype.itemsize if self._is_in_sight(value) else math.inf

    def _is_in_sight(self, value: Value) -> bool:
        return value.const is not None or self.attention.last.address[: len(value.address)] == value.address

    def _provide(self, value: Value) -> None:
        op = value.maker
        if self._is_in_sight(value):
            self.reads[value] = None
        elif op is None or op.is_control or op.has_effects or value in self._replaced:
            self.lacks = op or self.attention.first
        elif op not in self._repeated:
            for operand in op.inputs:
                self._provide(operand)
            self._repeated[op] = None

    def arrays(self, read: Callable[[Value], Any]) -> list[Any]:
        """One for each leaf, with a row for each query. `read` gives the values that are in sight."""
        known = {value: read(value) if value.const is None else value.const for value in self.reads}
        for op in self._repeated:
            known.update(zip(op.results, bind(op, [known[value] for value in op.inputs])))
        arrays = [known[rows.value] for rows in self.leaves]
        for at, rows in enumerate(self.leaves):
            if rows.axis is not None and (rows.shift or rows.value.shape[rows.axis] != self.length):
                start = _offset(rows.shift, known.__getitem__)
                arrays[at] = lax.dynamic_slice_in_dim(_gathered(arrays[at], rows.axis), start, self.length, rows.axis)
        return arrays

    def run(self, arrays: Sequence[Any], block: int, scopes: Callable[[Op], Any]) -> Any:
        """The result. `scopes` gives the name stack for each op."""
        axis, cut = self.result.axis, [rows for rows in self.leaves if rows.axis is not None]
        assert axis is not None
        given = dict(zip(self.leaves, arrays))
        parts = [jnp.moveaxis(_gathered(given[rows], rows.axis), rows.axis or 0, 0) for rows in cut]
        # The gradient of what all blocks read is a sum over them, which would stall in half precision.
        wide = {rows: given[rows].astype(jnp.float32) for rows in self.leaves if _is_shared_and_coarse(rows)}
        given |= {rows: lax.stop_gradient(given[rows]) for rows in wide}

        def attend(start: Any, *parts: Any) -> Any:
            own = {rows: jnp.moveaxis(part, 0, rows.axis or 0) for rows, part in zip(cut, parts)}
            own |= {rows: _with_gradient_to(given[rows], wide[rows]) for rows in wide}
            return jnp.moveaxis(self._block(given | own, start, len(parts[0]), scopes), axis, 0)

        count, results = self.length // block, []
        whole = [given[rows] for rows in self.leaves if rows.axis is None]
        if count:
            starts = jnp.arange(count, dtype=jnp.int32) * block
            stacked = [part[: count * block].reshape(count, block, *part.shape[1:]) for part in parts]
            # Or the gradient of an enclosing scan would make the masks of all blocks once, before its first step.
            starts, stacked, _ = lax.optimization_barrier((starts, stacked, lax.stop_gradient(whole)))
            done = lax.map(lambda xs: jax.checkpoint(attend, prevent_cse=False)(*xs), (starts, *stacked))
            results.append(done.reshape(count * block, *done.shape[2:]))
        if self.length % block:
            results.append(jax.checkpoint(attend)(count * block, *(part[count * block :] for part in parts)))
        result, sharding = jnp.moveaxis(jnp.concatenate(results), 0, axis), self.result.value.aval.sharding
        return result if jax.typeof(result).sharding.spec == sharding.spec else jax.reshard(result, sharding)

    def _block(self, known: dict[Rows, Any], start: Any, count: int, scopes: Callable[[Op], Any]) -> Any:
        base = source_info_util.current_name_stack()
        for rows, operands in self.steps.items():
            op, axis, args = rows.value.maker, rows.axis, [known[each] for each in operands]
            assert op is not None and axis is not None
            names = scopes(op)
            if op.name == "dynamic_slice":
                args[1 + axis] = jnp.zeros_like(args[1 + axis])
            with source_info_util.set_name_stack(base + names):
                if op.name == compat.MARKER and names:
                    result = op.eqn.primitive.bind(*args, **op.params)
                else:
                    results = bind(op, args[: len(op.inputs)], _narrowed(op, axis, count))
                    result = results[list(op.results).index(rows.value)]
                if op.name == "iota" and op.params["dimension"] == axis:
                    first = start + _offset(rows.shift, lambda value: known[Rows(value)])
                    result = (result + first).astype(op.params["dtype"])
            known[rows] = result
        return known[self.result]

    def lost_sharding(self) -> bool:
        """Whether the model splits the queries over devices, by their type or by a constraint."""
        constraints = ((rows.value.maker.params.get("sharding"), rows.axis) for rows in self.steps if rows.value.maker)
        types = ((rows.value.aval.sharding, rows.axis) for rows in (*self.steps, *self.leaves) if rows.axis is not None)
        return any(_without(sharding, axis) is not sharding for sharding, axis in (*constraints, *types))


def _is_shared_and_coarse(rows: Rows) -> bool:
    dtype = rows.value.aval.dtype
    is_coarse = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return is_coarse and rows.axis is None and not rows.value.is_uniform


@jax.custom_jvp
def _with_gradient_to(array: Any, wide: Any) -> Any:
    """As `wide.astype(array.dtype)`, but `wide` is never read, and so takes no memory."""
    return array


_with_gradient_to.defjvp(lambda xs, tangents: (_with_gradient_to(*xs), tangents[1].astype(xs[0].dtype)))


def _key_axes(attention: Attention) -> dict[Value, int]:
    """Of the scores at each step. Going back from the weights loses it behind a sum along the keys."""
    first = attention.first
    along = [(axes.carried(first, at) or ())[attention.key_side] for at in range(len(first.results[0].shape))]
    found = {first.results[0]: along.index(attention.keys)}
    for op in reversed(attention.scored):
        for at in range(len(op.results[0].shape)):
            pairs = zip(op.inputs, axes.carried(op, at) or ())
            if any(inner is not None and found.get(value) == inner for value, inner in pairs):
                found.update(dict.fromkeys(op.results, at))
    return found


def bind(op: Op, args: Sequence[Any], params: dict[str, Any] | None = None) -> Sequence[Any]:
    """Returns the results of an op for these inputs, with its own params or with these."""
    if op.is_identity:
        return args[:1]
    if op.name == "reduce_max" and op.around and is_softmax(op.around[-1]):
        args = [lax.stop_gradient(args[0])]  # in place of the derivative rule, which is for whole arrays
    return compat.bind(op.eqn, args, params)


def _offset(shift: Sequence[int | tuple[Value, int]], read: Callable[[Value], Any]) -> Any:
    return sum(jnp.clip(read(term[0]), 0, term[1]) if isinstance(term, tuple) else term for term in shift)


def _narrowed(op: Op, axis: int, count: int) -> dict[str, Any]:
    """Its parameters for so many rows."""
    params = dict(op.params)
    sizes = {"shape": count, "new_sizes": count, "start_indices": 0, "limit_indices": count}
    for name, size in (sizes | ({"slice_sizes": count} if op.name == "dynamic_slice" else {})).items():
        if name in params:
            params[name] = (*params[name][:axis], size, *params[name][axis + 1 :])
    for name in params.keys() & {"sharding", "out_sharding", "dst_sharding"}:
        params[name] = _without(params[name], axis)
    if op.name == "iota" and params["dimension"] == axis and not jnp.issubdtype(params["dtype"], jnp.integer):
        params["dtype"] = jnp.dtype(jnp.int32)  # a float may not hold the offset
    return params


def _without(sharding: Any, axis: int | None) -> Any:
    """Replicated along this axis. The same object if it is already."""
    spec = tuple(sharding.spec) if isinstance(sharding, jax.NamedSharding) else ()
    if axis is None or axis >= len(spec) or spec[axis] in (None, jax.P.UNCONSTRAINED):
        return sharding
    return sharding.update(spec=sharding.spec.update(partitions=(*spec[:axis], None, *spec[axis + 1 :])))


def _gathered(array: Any, axis: int | None) -> Any:
    sharding = jax.typeof(array).sharding
    return array if (whole := _without(sharding, axis)) is sharding else jax.reshard(array, whole)
