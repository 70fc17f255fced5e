"""Views a kernel of any layout as `(fan_in, fan_out)` matrices, one for each expert and each layer of a stack.

A recipe can then be written for one matrix. For example, an attention kernel of shape `(512, 8, 64)` that is contracted
over its first axis flattens to `(512, 512)`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._frameworks.placement import Stack


class Roles(NamedTuple):
    """The axes of a kernel, sorted by what a product does with them."""

    batch: tuple[int, ...]  # one kernel for each, as with experts
    contracted: tuple[int, ...]  # the input channels
    free: tuple[int, ...]  # the output channels

    @classmethod
    def of_operand(cls, primitive: str, params: Any, side: int, rank: int) -> "Roles":
        """Returns the roles of an operand's axes in a matrix product or a convolution."""
        numbers = params["dimension_numbers"]
        if primitive == "dot_general":
            contracted, batch = (tuple(pair[side]) for pair in numbers)
        else:
            contracted, batch = tuple(numbers.rhs_spec[1:]), ()
        return cls(batch, contracted, tuple(axis for axis in range(rank) if axis not in (*batch, *contracted)))

    def renamed(self, names: Sequence[int]) -> "Roles":
        """Returns the roles with each axis `i` replaced by `names[i]`."""
        return Roles(*(tuple(names[axis] for axis in group) for group in self))

    def ascending(self) -> "Roles":
        return Roles(*(tuple(sorted(group)) for group in self))


@dataclass(frozen=True)
class Matrices:
    """The layout of one layer's kernel."""

    shape: tuple[int, ...]
    dtype: np.dtype
    roles: Roles  # each in the order in which its axes are flattened

    @property
    def batch(self) -> tuple[int, ...]:
        """The sizes of the batch axes."""
        return self.sizes(self.roles.batch)

    @property
    def fans(self) -> tuple[int, int]:
        """The shape `(fan_in, fan_out)` of one matrix."""
        return math.prod(self.sizes(self.roles.contracted)), math.prod(self.sizes(self.roles.free))

    def sizes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    def stacked(self, stack: Stack) -> "Matrices":
        """Returns the layout of all layers, whose stacking axes are the first batch axes."""
        shape = stack.insert(self.shape, stack.sizes)
        batch, *fans = self.roles.renamed(stack.remove(range(len(shape))))
        return Matrices(shape, self.dtype, Roles((*stack.axes, *batch), *fans))

    def without(self, axis: int) -> "Matrices":
        """Returns the layout of one index along a batch axis."""
        roles = self.roles._replace(batch=tuple(each for each in self.roles.batch if each != axis))
        names = [each - (each > axis) for each in range(len(self.shape))]
        return Matrices(self.shape[:axis] + self.shape[axis + 1 :], self.dtype, roles.renamed(names))

    def flatten(self, kernel: jax.Array) -> Any:
        """Returns the kernel with the shape `(*batch, fan_in, fan_out)`."""
        return jnp.transpose(kernel, sum(self.roles, ())).reshape(*self.batch, *self.fans)

    def unflatten(self, matrices: Any) -> Any:
        """Undoes `flatten`."""
        order = sum(self.roles, ())
        return jnp.transpose(matrices.reshape(self.sizes(order)), np.argsort(order).tolist())

    def each(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Maps a function of one matrix's arrays over all the batch axes."""
        return functools.reduce(lambda fn, _: jax.vmap(fn), self.batch, fn)


def each_layer(fn: Callable[..., Any], stack: Stack) -> Callable[..., Any]:
    """Maps a function of one layer's arrays over the layers of a stack."""
    mapped = functools.reduce(lambda fn, _: jax.vmap(fn), stack.axes, fn)
    if not stack.axes:
        return fn
    return lambda *args: jax.tree.map(stack.arrange, mapped(*jax.tree.map(stack.lift, args)))


def unsharded(fn: Callable[..., Any], like: Any, shardings: Any) -> Callable[..., Any]:
    """Wraps `fn` so that it need not know explicit sharding, if an array in `like` has that.

    The compiler then places its values, and its results get `shardings`.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(like))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return fn

    def run(*args: Any) -> Any:
        specs = jax.tree.map(lambda each: jax.P(*map(explicit, each.spec)), shardings)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=specs)(*args)

    def explicit(entry: Any) -> Any:
        """Returns the explicit mesh axes in one entry of a partition spec."""
        return tuple(axis for axis in (entry if isinstance(entry, tuple) else (entry,)) if axis in mesh.explicit_axes)

    return run
