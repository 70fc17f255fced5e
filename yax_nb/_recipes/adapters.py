"""A low-rank adapter: how its two arrays are laid out, made, applied and folded into the kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from yax_nb._edit.contractions import Contraction, Roles
from yax_nb._frameworks.interface import Framework
from yax_nb._frameworks.placement import Stack, named_sharding, padded
from yax_nb._tree.symbols import KeyPath


@dataclass(frozen=True)
class Layout:
    """`a` is (batch, contracted, rank) and `b` is (batch, rank, free), stacked on the kernel's stack axes."""

    roles: Roles  # by the axes of one layer's kernel as stored, ascending
    stack: Stack
    rank: int

    def spread(self, per_axis: Sequence[Any], for_rank: Any) -> dict[str, tuple[Any, ...]]:
        """From something that the stored kernel has for each axis, the same for `a` and `b`."""
        inner = [item for axis, item in enumerate(per_axis) if axis not in self.stack.axes]
        outer = [per_axis[axis] for axis in self.stack.axes]
        batch, contracted, free = ([inner[axis] for axis in axes] for axes in self.roles)
        return {
            "a": self.stack.insert([*batch, *contracted, for_rank], outer),
            "b": self.stack.insert([*batch, for_rank, *free], outer),
        }

    def product(self, a: Any, b: Any, rank: int) -> Any:
        """`A B` in the layout of the stored kernel, which has `rank` axes."""
        labels = self.spread(range(rank), rank)
        return jnp.einsum(a, labels["a"], b, labels["b"], list(range(rank)), precision=lax.Precision.HIGHEST)


@dataclass
class NewAdapter:
    """A `Fresh`, boxed and sharded like its kernel."""

    paths: list[KeyPath]
    kernel: KeyPath  # of the box or variable, if there is one
    layout: Layout
    framework: Framework

    def make(self, read: Callable[[KeyPath], Any], key: Any) -> list[Any]:
        holder, layout = read(self.kernel), self.layout
        (kernel,) = jax.tree.leaves(holder)
        shapes, shardings = layout.spread(kernel.shape, layout.rank), dict.fromkeys("ab")
        if sharding := named_sharding(kernel):
            specs = layout.spread(padded(sharding.spec, kernel.ndim), None)
            shardings = {name: jax.NamedSharding(sharding.mesh, jax.P(*specs[name])) for name in specs}
        dtype = jax.dtypes.canonicalize_dtype(kernel.dtype)
        arrays = {name: jax.ShapeDtypeStruct(shapes[name], dtype, sharding=shardings[name]) for name in shapes}
        if key is not None:
            inner = [size for axis, size in enumerate(kernel.shape) if axis not in layout.stack.axes]
            arrays = _initialiser(arrays["a"], arrays["b"], math.prod(inner[a] for a in layout.roles.contracted))(key)
        names = layout.spread(padded(self.framework.axis_names(holder) or (), kernel.ndim), None)
        return [self.framework.adapter(arrays, names, holder)]


@functools.lru_cache(maxsize=64)
def _initialiser(a: Any, b: Any, fan_in: int) -> Callable[[Any], dict[str, Any]]:
    def initialise(key: Any) -> dict[str, Any]:
        return {
            "a": (jax.random.normal(key, a.shape) / math.sqrt(fan_in)).astype(a.dtype),
            "b": jnp.zeros(b.shape, b.dtype),
        }

    return jax.jit(initialise, out_shardings={"a": a.sharding, "b": b.sharding})


@functools.lru_cache(maxsize=64)
def merger(layout: Layout, scale: float, iterations: tuple[int, ...] | None, sharding: Any) -> Callable[..., Any]:
    def merged(kernel: Any, a: Any, b: Any) -> Any:
        wide = jnp.promote_types(kernel.dtype, jnp.float32)
        update = scale * layout.product(a.astype(wide), b.astype(wide), kernel.ndim)
        if iterations is not None:
            layer = jax.lax.broadcasted_iota(jnp.int32, kernel.shape, layout.stack.axes[0])
            update = jnp.where(jnp.isin(layer, jnp.array(iterations)), update, 0)
        return (kernel.astype(wide) + update).astype(kernel.dtype)

    return jax.jit(merged, out_shardings=sharding)


def stored_roles(found: Contraction, axes: Sequence[int], stack: Sequence[int] = ()) -> Roles:
    """`axes` gives the stored axis of each of the operand's."""

    def inner(group: tuple[int, ...]) -> tuple[int, ...]:
        stored = sorted(axes[axis] for axis in group if axes[axis] not in stack)
        return tuple(axis - sum(outer < axis for outer in stack) for axis in stored)

    return Roles(*map(inner, found.roles))


def update(found: Contraction, layout: Layout, x: Any, a: Any, b: Any, scale: float) -> Any:
    """What the contraction would give for the kernel `scale * A B`, computed through the narrow middle."""
    node, axes = found.node, found.origin.axes
    assert axes is not None
    dtype, result = node.arguments[found.side].value.dtype, node.outputs[0].value
    a, b = (array if array.dtype == dtype else lax.convert_element_type(array, dtype) for array in (a, b))
    through = _through_dot if node.tag == "dot_general" else _through_conv
    delta = through(found, layout, axes, x, a, b)
    if scale != 1:
        delta = delta * scale
    if delta.dtype != result.dtype:
        delta = lax.convert_element_type(delta, result.dtype)
    return jax.sharding.reshard(delta, result.sharding) if jax.typeof(delta).sharding != result.sharding else delta


def _through_dot(found: Contraction, layout: Layout, axes: Sequence[int], x: Any, a: Any, b: Any) -> Any:
    params, roles, other = found.node.params, found.roles, 1 - found.side
    x_contracted, x_batch = (tuple(pair[other]) for pair in params["dimension_numbers"])
    in_a = [*layout.roles.batch, *layout.roles.contracted]
    a_contracted, a_batch = (tuple(in_a.index(axes[i]) for i in group) for group in (roles.contracted, roles.batch))
    batch, x_free = len(x_batch), [i for i in range(x.ndim) if i not in (*x_contracted, *x_batch)]
    of_x = list(range(batch, batch + len(x_free)))
    of_kernel = [batch + len(x_free) + layout.roles.free.index(axes[axis]) for axis in roles.free]
    order = [*range(batch), *(of_x + of_kernel if found.side else of_kernel + of_x)]
    narrow = wide = None
    if (asked := params.get("out_sharding")) is not None:
        spec = padded(asked.spec, len(order))
        wide = asked.update(spec=jax.P(*(spec[order.index(axis)] for axis in range(len(order)))))
        narrow = asked.update(spec=jax.P(*wide.spec[: batch + len(x_free)], None))
    numbers = (x_contracted, a_contracted), (x_batch, a_batch)
    middle = lax.dot_general(x, a, numbers, params["precision"], out_sharding=narrow)
    numbers = ((middle.ndim - 1,), (batch,)), (tuple(range(batch)), a_batch)
    delta = lax.dot_general(
        middle,
        b.astype(middle.dtype),
        numbers,
        params["precision"],
        params["preferred_element_type"],
        out_sharding=wide,
    )
    return delta if order == sorted(order) else lax.transpose(delta, order)


def _through_conv(found: Contraction, layout: Layout, axes: Sequence[int], x: Any, a: Any, b: Any) -> Any:
    params, channel = dict(found.node.params), found.node.params["dimension_numbers"].out_spec[1]
    grouped = params["feature_group_count"] > 1 or params["batch_group_count"] > 1
    # Each group sees other inputs, so there is no common middle.
    kernel = jnp.tensordot(a, b, 1, precision=params["precision"]) if grouped else a
    wide = None
    if not grouped and (asked := params.get("out_sharding")) is not None:
        others = list(padded(asked.spec, x.ndim))
        last = others.pop(channel)
        wide = asked.update(spec=jax.P(*others, last))
        params["out_sharding"] = asked.update(spec=jax.P(*others[:channel], None, *others[channel:]))
    stored = [*layout.roles.contracted, *layout.roles.free]
    result = lax.conv_general_dilated_p.bind(x, jnp.transpose(kernel, [stored.index(axis) for axis in axes]), **params)
    if grouped:
        return result
    delta = jnp.tensordot(result, b, (channel, 0), precision=params["precision"], out_sharding=wide)
    return jnp.moveaxis(delta, -1, channel)
