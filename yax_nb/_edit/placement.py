"""How weights are sharded, and how new ones are to be."""

import math
from typing import Any

import flax.linen as nn
import jax

from yax_nb._trace.pytrees import is_tracer


def named_sharding(value: Any) -> jax.NamedSharding | None:
    """Of an array, or of the array in a box or variable."""
    leaves = jax.tree.leaves(value)
    if not leaves:
        return None
    if is_tracer(leaves[0]):  # its type knows only explicit axes, and the rest is left to the compiler
        typed = jax.typeof(leaves[0]).sharding
        return typed if typed.mesh.explicit_axes else None
    sharding = getattr(leaves[0], "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty else None


def padded(spec: Any, rank: int) -> tuple[Any, ...]:
    return (*spec, *[None] * (rank - len(spec)))


def sharding_for(value: Any, shape: tuple[int, ...], old: Any, is_new: bool, mesh: Any) -> jax.NamedSharding:
    """For a Linen variable: as the one that it replaces, unless its box says otherwise."""
    spec: Any = ()
    before = named_sharding(old)
    names = value.names if isinstance(value, nn.Partitioned) else None
    if before and jax.tree.leaves(old)[0].ndim == len(shape) and names in (None, getattr(old, "names", None)):
        # Other code may not type-check with the explicit axes that the old module was written for.
        mesh, spec = before.mesh, before.spec
        usable = mesh.auto_axes if is_new and names is None else mesh.axis_names
    else:
        usable = mesh.axis_names
        if isinstance(value, nn.LogicallyPartitioned):
            spec = nn.logical_to_mesh_axes(names, value.rules)
        elif names is not None:
            spec = names

    def fitting(entry: Any, size: int) -> Any:
        axes = tuple(axis for axis in (entry if isinstance(entry, tuple | list) else (entry,)) if axis in usable)
        return axes if axes and size % math.prod(mesh.shape[axis] for axis in axes) == 0 else None

    return jax.NamedSharding(mesh, jax.P(*map(fitting, spec, shape)))
