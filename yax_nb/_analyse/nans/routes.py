"""Which elements of its operands each element of a primitive's result is computed from.

Each element of an operand has a key. A route gives each element of the result the least key that reaches it.

To teach `find_nan` a primitive, add it to `ROUTES`. One that is not there gets `everything`, which is safe but coarse.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from yax_nb._tree.primitives import AXIS_REDUCTIONS, CUMULATIVE, MOVES, SAME_AXES, SAME_LAYOUT

CLEAN = np.int32(2**31 - 1)  # the key of an element with nothing to answer for


class Operand(NamedTuple):
    """Holds an array, and a key for each of its elements."""

    value: Any
    keys: Any


class RouteStep(NamedTuple):
    """Describes one result of one primitive. A ref is an operand, and a further result, by its contents."""

    xp: ModuleType  # NumPy, or `jnp` under `jit`
    primitive: Any
    params: dict[str, Any]
    operands: Sequence[Operand]
    position: int  # which of the results `out` is
    out: Any

    @property
    def keys(self) -> list[Any]:
        return [operand.keys for operand in self.operands]

    def least(self, keys: Sequence[Any]) -> Any:
        """Returns the elementwise minimum of these keys."""
        return functools.reduce(self.xp.minimum, keys, CLEAN)

    def only(self, where: Any, keys: Any) -> Any:
        """Returns `keys` at the places `where`, and `CLEAN` elsewhere."""
        return self.xp.where(where, keys, CLEAN)

    def along(self, keys: Any, axes: Sequence[int]) -> Any:
        """Broadcasts `keys`, whose axes are these axes of the result, along the others."""
        shape = self.out.shape
        if self.xp is np:
            return np.expand_dims(keys, tuple(axis for axis in range(len(shape)) if axis not in axes))
        sharding = jax.typeof(self.out).sharding
        return lax.broadcast_in_dim(keys, shape, axes, out_sharding=sharding if any(sharding.spec) else None)


Route = Callable[[RouteStep], Any]


def elementwise(step: RouteStep) -> Any:
    return step.least(step.keys)


def everything(step: RouteStep) -> Any:
    """Lets every element of every operand reach the whole result."""
    return step.least([keys.min(initial=CLEAN) for keys in step.keys])


def reduce(step: RouteStep) -> Any:
    return step.keys[0].min(tuple(step.params["axes"]), initial=CLEAN)


def select(step: RouteStep) -> Any:
    """Takes the keys of the chosen case, and those of the predicate only where the cases differ."""
    which, first, *others = step.operands
    keys = first.keys
    for number, case in enumerate(others, 1):
        keys = step.xp.where(which.value == number, case.keys, keys)
    differ = (step.only((case.value != first.value) | (case.keys != first.keys), which.keys) for case in others)
    return step.least([keys, *differ])


def order(step: RouteStep) -> Any:
    """Lets each element of a sorted row reach that whole row."""
    axis = next((step.params[name] for name in ("dimension", "axis", "reduction_dimension") if name in step.params), -1)
    return step.least([keys.min(axis, initial=CLEAN, keepdims=True) for keys in step.keys])


def dot(step: RouteStep) -> Any:
    """Lets each element reach the row or column of the product that it is summed into."""
    numbers, sides = step.params["dimension_numbers"], []
    start = len(numbers[1][0])
    for keys, contracted, batch in zip(step.keys, *numbers):
        free = [axis for axis in range(keys.ndim) if axis not in (*contracted, *batch)]
        keys = keys.transpose((*batch, *free, *contracted))
        keys = keys.min(tuple(range(len(batch) + len(free), keys.ndim)), initial=CLEAN)
        sides.append(step.along(keys, (*range(len(batch)), *range(start, start + len(free)))))
        start += len(free)
    return step.least(sides)


def conv(step: RouteStep) -> Any:
    """Follows keys by example and by output channel, but not by position."""
    numbers, sides = step.params["dimension_numbers"], []
    for keys, spec, target in zip(step.keys, (numbers.lhs_spec, numbers.rhs_spec), numbers.out_spec):
        keys = keys.min(tuple(spec[1:]), initial=CLEAN)
        sides.append(step.along(keys, (target,)) if keys.shape == (step.out.shape[target],) else keys.min())
    return step.least(sides)


def move(step: RouteStep) -> Any:
    """Applies the primitive itself to the keys in place of its data. The key of an index reaches the whole result."""
    data = _DATA.get(step.primitive.name, range(len(step.operands)))
    moved = (operand.keys if at in data else operand.value for at, operand in enumerate(step.operands))
    keys = step.primitive.bind(*moved, **step.params)
    indices = [operand for at, operand in enumerate(step.operands) if at not in data]
    keys = keys[step.position] if step.primitive.multiple_results else keys
    return step.least([keys, everything(step._replace(operands=indices))])


def gather(step: RouteStep) -> Any:
    data, indices = step.operands
    offsets = step.params["dimension_numbers"].offset_dims
    batch = [axis for axis in range(step.out.ndim) if axis not in offsets]
    keys = step.primitive.bind(data.keys, indices.value, **{**step.params, "fill_value": int(CLEAN)})
    return step.least([keys, step.along(indices.keys.min(-1, initial=CLEAN), batch)])


def scatter(step: RouteStep) -> Any:
    target, indices, updates = step.operands
    numbers, mode = step.params["dimension_numbers"], step.params["mode"]
    keys = lax.scatter_min(target.keys, indices.value, updates.keys, numbers, mode=mode)
    return step.least([keys, indices.keys.min(initial=CLEAN)])


def accumulate(step: RouteStep) -> Any:
    return lax.cummin(step.keys[0], step.params["axis"], step.params["reverse"])


def window(step: RouteStep) -> Any:
    names = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    return lax.reduce_window(step.keys[0], CLEAN, lax.min, *(step.params[name] for name in names))


def access(step: RouteStep) -> Any:
    """Repeats a read or write of a ref on a ref of keys."""
    name = step.primitive.name
    count = 1 if name == "get" else 2
    (before, *given), indices = step.keys[:count], step.operands[count:]

    def run(start: Any, given: Sequence[Any]) -> list[Any]:
        ref = jax.new_ref(start)
        read = step.primitive.bind(ref, *given, *(index.value for index in indices), **step.params)
        return [ref[...]] if name == "addupdate" else [read, ref[...]]

    if name == "addupdate":  # it would add the keys up, so it only marks where they go
        (touched,) = run(before * 0, [(given[0] != CLEAN).astype(np.int32)])
        keys = step.least([before, step.only(touched > 0, given[0].min(initial=CLEAN))])
    else:
        keys = run(before, given)[step.position]
    return step.least([keys, everything(step._replace(operands=indices))])


def named(route: Route, names: str) -> dict[str, Route]:
    """Returns entries for `ROUTES` that give one route to each of the space-separated names."""
    return dict.fromkeys(names.split(), route)


_DATA = {"dynamic_slice": (0,), "dynamic_update_slice": (0, 1), "scatter": (0, 2)}  # the others are indices
NEED_JAX = (move, gather, scatter, accumulate, window, access)  # these bind primitives, so they cannot run on NumPy
ROUTES: dict[str, Route] = {
    **dict.fromkeys(SAME_AXES | {"complex"}, elementwise),
    **dict.fromkeys(MOVES - SAME_LAYOUT, move),
    # The keys must get the sharding that `reshard` gives to the data.
    **named(move, "dynamic_update_slice optimization_barrier reshard scatter tile"),
    **named(scatter, "scatter-add scatter-sub scatter-mul scatter-min scatter-max"),
    **named(scatter, "scatter_add scatter_sub scatter_mul scatter_min scatter_max"),
    **dict.fromkeys(AXIS_REDUCTIONS, reduce),
    **dict.fromkeys(CUMULATIVE, accumulate),
    **named(window, "reduce_window_max reduce_window_min reduce_window_sum"),
    **named(order, "approx_top_k sort top_k"),
    **named(access, "addupdate get swap"),
    "select_n": select,
    "gather": gather,
    "dot_general": dot,
    "conv_general_dilated": conv,
}
