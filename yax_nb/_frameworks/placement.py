"""How weights are stacked and sharded, and in which memory they are.

A `Stack` says which axes of a weight count layers, so that other code can think of one layer at a time. The functions
keep new arrays sharded like the old ones, and fetch those that are offloaded to the host.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Stack(NamedTuple):
    """The axes that scan and vmap add to a weight."""

    axes: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()

    def insert(self, inner: Sequence[Any], outer: Sequence[Any]) -> tuple[Any, ...]:
        """Returns a shape, or anything else with an entry for each axis, with the stack's entries in their places.

        For the axes `(1,)`, `insert((4, 8), (12,))` is `(4, 12, 8)`.
        """
        merged = list(inner)
        for axis, item in zip(self.axes, outer):
            merged.insert(axis, item)
        return tuple(merged)

    def arrange(self, x: Any) -> Any:
        """Moves the stack's axes from the front of an array to their places."""
        return jnp.moveaxis(x, range(len(self.axes)), self.places(x.ndim))

    def lift(self, x: Any) -> Any:
        """Undoes `arrange`."""
        return jnp.moveaxis(x, self.places(x.ndim), range(len(self.axes)))

    def places(self, rank: int) -> list[int]:
        """Returns where its axes are in an array of that rank, which may be less than the kernel's."""
        return [min(axis, rank - len(self.axes) + index) for index, axis in enumerate(self.axes)]

    def in_array(self, shape: Sequence[int], layer_rank: int) -> "Stack":
        """Returns the stack as an array has it now. `roll` adds axes in front, and a scan takes the first away."""
        extra = max(len(shape) - layer_rank, 0) - len(self.axes)  # axes gained in front, or lost if negative
        axes = (*range(extra), *(axis + extra for axis in self.axes[max(-extra, 0) :]))
        return Stack(axes, tuple(shape[at] for at in Stack(axes).places(len(shape))))

    def remove(self, items: Sequence[Any]) -> tuple[Any, ...]:
        """Undoes `insert`."""
        return tuple(item for axis, item in enumerate(items) if axis not in self.axes)

    def select(self, iterations: tuple[int, ...] | None, on: Any, off: Any) -> Any:
        """Returns an array that is `on` in these layers of a scan and `off` in the others. None means all layers."""
        if iterations is None:
            return on
        layer = jax.lax.broadcasted_iota(jnp.int32, on.shape, self.axes[0])
        return jnp.where(jnp.isin(layer, jnp.array(iterations)), on, off)


def named_sharding(value: Any) -> jax.NamedSharding | None:
    """Returns the sharding of an array, or of the array in a box or variable, or None if it is on no mesh."""
    leaves = jax.tree.leaves(value)
    if not leaves:
        return None
    if isinstance(leaves[0], jax.core.Tracer):  # its type knows only explicit axes; the compiler chooses the rest
        typed = jax.typeof(leaves[0]).sharding
        return typed if typed.mesh.explicit_axes else None
    sharding = getattr(leaves[0], "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty else None


def in_device_memory(tree: Any) -> Any:
    """Copies the arrays that are in pinned host memory to their devices, since JAX computes nothing from them."""
    return jax.tree.map(lambda x: jax.device_put(x, jax.memory.Space.Device) if _is_pinned(x) else x, tree)


def through_device(fn: Callable[..., Any], weights: Any, *others: Any) -> Any:
    """Returns `fn(weights, *others)`. Weights in pinned host memory visit their devices, and the result goes back."""
    result = fn(*in_device_memory((weights, *others)))
    if any(map(_is_pinned, jax.tree.leaves(weights))):
        return jax.block_until_ready(jax.device_put(result, jax.memory.Space.Host))
    return result


def _is_pinned(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.typeof(leaf).memory_space == jax.memory.Space.Host


def dividing_axes(entries: Sequence[Any], size: int, mesh: Any, usable: Sequence[Any]) -> tuple[Any, ...] | None:
    """Joins entries of a `PartitionSpec` for an axis of that size. Returns None if their devices do not divide it."""
    named = (axis for entry in entries for axis in (entry if isinstance(entry, tuple | list) else (entry,)))
    axes = tuple(axis for axis in named if axis in usable)
    return axes if axes and size % math.prod(mesh.shape[axis] for axis in axes) == 0 else None


def padded(spec: Any, rank: int) -> tuple[Any, ...]:
    """Returns the entries of a `PartitionSpec`, with None for the last axes that it leaves out."""
    return (*spec, *[None] * (rank - len(spec)))


def abstract_stack(layer: Any, axis: int, count: int) -> jax.ShapeDtypeStruct:
    """Returns the type of `count` arrays like `layer`, stacked along `axis`. The new axis is not sharded."""
    if sharding := named_sharding(layer):
        spec = padded(sharding.spec, layer.ndim)
        sharding = sharding.update(spec=jax.P(*spec[:axis], None, *spec[axis:]))
    return jax.ShapeDtypeStruct((*layer.shape[:axis], count, *layer.shape[axis:]), layer.dtype, sharding=sharding)
