"""Bounds on the elements of an array, found without computing it. They prove what a mask hides, at any length.

This is interval arithmetic on a `Graph`. A primitive with no rule here may give any value, so a bound is never wrong.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._jaxpr import axes, compat
from yax_nb._jaxpr.graph import Op, Value
from yax_nb._tree.primitives import LAYOUT, SAME_LAYOUT

Bounds = tuple[Any, Any]  # the least and the greatest, as numbers or as arrays for many cases at once

_MOVES = LAYOUT | SAME_LAYOUT | {"slice"}
# A rule gets the bounds of each operand. A bool counts as 0 or 1, so the bounds of a comparison are whether it surely
# holds, and whether it may.
_RULES: dict[str, Callable[..., Bounds]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "neg": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (np.maximum(0, np.maximum(a[0], -a[1])), np.maximum(-a[0], a[1])),
    "mul": lambda a, b: _hull(*(x * y for x in a for y in b)),
    "lt": lambda a, b: (a[1] < b[0], a[0] < b[1]),
    "le": lambda a, b: (a[1] <= b[0], a[0] <= b[1]),
    "gt": lambda a, b: _RULES["lt"](b, a),
    "ge": lambda a, b: _RULES["le"](b, a),
    "eq": lambda a, b: ((a[1] <= b[0]) & (a[0] >= b[1]), (a[0] <= b[1]) & (a[1] >= b[0])),
    "ne": lambda a, b: _BOOLEAN["not"](_RULES["eq"](a, b)),
    "tanh": lambda a: (np.tanh(a[0]), np.tanh(a[1])),
}
_BOOLEAN: dict[str, Callable[..., Bounds]] = {
    "and": lambda a, b: (np.minimum(a[0], b[0]), np.minimum(a[1], b[1])),
    "or": lambda a, b: (np.maximum(a[0], b[0]), np.maximum(a[1], b[1])),
    "not": lambda a: (1.0 - a[1], 1.0 - a[0]),
}


def number(value: Value) -> Any:
    """Returns the one number in an array that `is_uniform`."""
    op = value.maker
    if op is None:
        return np.asarray(value.const, value.aval.dtype)
    if op.is_identity or op.name in LAYOUT:
        return number(op.operands[0])
    with jax.ensure_compile_time_eval():
        return np.asarray(compat.bind(op.eqn, list(map(number, op.operands)))[0])


def bounds(value: Value, indices: Mapping[int, Bounds], given: Mapping[Value, Bounds]) -> Bounds:
    """Returns bounds on the elements whose indices are within `indices`, by axis. `given` has those of some values."""

    @functools.cache
    def visit(value: Value, places: tuple[tuple[int, int, int], ...]) -> Bounds:
        """Returns a value's bounds. A place is one of its axes, the key in `indices` along that, and an offset."""
        with np.errstate(invalid="ignore", over="ignore"):
            return _in_dtype(given.get(value) or compute(value, places), value.aval.dtype)

    def compute(value: Value, places: tuple[tuple[int, int, int], ...]) -> Bounds:
        """Returns the bounds in exact arithmetic. `visit` allows for the dtype."""
        op = value.maker
        if value.is_uniform:
            return (float(number(value).real),) * 2
        if op and op.name == "iota":
            own = ((indices[key], offset) for axis, key, offset in places if axis == op.params["dimension"])
            (low, high), offset = next(own, ((0, value.shape[op.params["dimension"]] - 1), 0))
            return low + offset, high + offset
        if isinstance(value.const, np.ndarray | jax.Array) and not isinstance(value.const, jax.core.Tracer):
            return _of_constant(value.const, [(indices[key][0] + by, indices[key][1] + by) for _, key, by in places])
        # Otherwise the places are followed back into the operands. One that is lost there only loosens the bounds.
        if op is None or (rule := _rule(op)) is None:
            return -np.inf, np.inf
        starts = op.params["start_indices"] if op.name == "slice" else [0] * len(value.shape)
        followed = [
            (axes.carried(op, at), key, shift + starts[at]) for at, key, shift in places if axes.is_rowwise(op, at)
        ]
        operands = [
            visit(
                operand,
                tuple((to, key, shift) for along, key, shift in followed if along and (to := along[slot]) is not None),
            )
            for slot, operand in enumerate(op.inputs)
        ]
        return rule(*operands)

    return visit(value, tuple((axis, axis, 0) for axis in indices))


def _of_constant(array: Any, indices: Sequence[Bounds]) -> Bounds:
    """Bounds a constant vector of integers, as positions often are. Any other constant may hold anything."""
    if array.ndim != 1 or not indices or not jnp.issubdtype(array.dtype, jnp.integer):
        return -np.inf, np.inf
    array = np.asarray(array)
    return (
        (array[indices[0][0]], array[indices[0][1]]) if np.all(array[1:] >= array[:-1]) else (array.min(), array.max())
    )


def _rule(op: Op) -> Callable[..., Bounds] | None:
    """Returns the function from the bounds of an op's inputs to those of its result, if there is one."""
    dtype = op.results[0].aval.dtype
    if op.name == "convert_element_type" and dtype == jnp.bool_:
        return lambda a: _RULES["ne"](a, (0, 0))
    if op.name == "convert_element_type":  # rounding keeps the order
        return lambda a: (_rounded(a[0], dtype), _rounded(a[1], dtype))
    if op.is_identity or (op.name in _MOVES and len(op.results) == 1):
        return lambda a: a
    if op.name == "select_n" and len(op.operands) == 3:
        return _selected
    if op.name == "div" and op.operands[1].is_uniform and jnp.issubdtype(dtype, jnp.floating):
        return lambda a, b: _hull(a[0] / b[0], a[1] / b[0])
    return (_BOOLEAN | _RULES if dtype == jnp.bool_ else _RULES).get(op.name)


def _selected(which: Bounds, a: Bounds, b: Bounds) -> Bounds:
    """Bounds a `select_n` of two cases by those that `which` may choose."""
    low = np.minimum(np.where(which[0] < 1, a[0], np.inf), np.where(which[1] > 0, b[0], np.inf))
    return low, np.maximum(np.where(which[0] < 1, a[1], -np.inf), np.where(which[1] > 0, b[1], -np.inf))


def _hull(*values: Any) -> Bounds:
    """Returns the least and the greatest of these values, element by element."""
    stacked = np.stack(np.broadcast_arrays(*values))
    return stacked.min(0), stacked.max(0)


def _rounded(bound: Any, dtype: jax.typing.DTypeLike) -> Any:
    return np.asarray(bound).astype(dtype).astype(float) if jnp.issubdtype(dtype, jnp.floating) else np.trunc(bound)


def _in_dtype(found: Bounds, dtype: jax.typing.DTypeLike) -> Bounds:
    """Allows for what a dtype does to exact arithmetic: a float rounds, and an integer wraps around."""
    low, high = (np.asarray(each, float) for each in found)
    if jnp.issubdtype(dtype, jnp.floating):
        low, high, least, most = _rounded(low, dtype), _rounded(high, dtype), -np.inf, np.inf
    elif jnp.issubdtype(dtype, jnp.integer):
        least, most = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    elif dtype == jnp.bool_:
        least, most = 0, 1
    else:
        return -np.inf, np.inf
    fits = (low >= least) & (high <= most)  # not for a NaN
    return np.where(fits, low, float(least)), np.where(fits, high, float(most))
