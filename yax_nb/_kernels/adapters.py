"""The arrays of a low-rank adapter: their layout, and the narrow way to apply them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from yax_nb._edit.contractions import Contraction, Roles
from yax_nb._frameworks.placement import Stack, padded
from yax_nb._kernels.finding import Kernel
from yax_nb._tree.nodes import Expr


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

    @classmethod
    def of(cls, kernel: Kernel, rank: int) -> "Layout":
        return cls(Roles(*(tuple(sorted(axes)) for axes in kernel.matrices.roles)), kernel.stack, rank)

    @property
    def layer(self) -> "Layout":
        return Layout(self.roles, Stack(), self.rank)

    def transposed(self, a: Any, b: Any) -> tuple["Layout", Any, Any]:
        """The same adapter of one layer, for a product that takes the kernel's outputs as its inputs."""
        batch, contracted, free = self.roles
        layout = Layout(Roles(batch, free, contracted), self.stack, self.rank)
        return layout, jnp.moveaxis(b, len(batch), -1), jnp.moveaxis(a, -1, len(batch))

    def product(self, a: Any, b: Any, rank: int) -> Any:
        """`A B` in the layout of the stored kernel, which has `rank` axes."""
        labels = self.spread(range(rank), rank)
        return jnp.einsum(a, labels["a"], b, labels["b"], list(range(rank)), precision=lax.Precision.HIGHEST)


def stored_roles(found: Contraction) -> Roles:
    axes = found.origin.axes
    assert axes is not None
    return Roles(*(tuple(sorted(axes[axis] for axis in group)) for group in found.roles))


def looked_up(node: Expr, indices: Any, a: Any, b: Any, scale: float) -> Any:
    """What a lookup of whole rows would give for the table `scale * A B`."""
    (axis,), dtype = node.params["dimension_numbers"].offset_dims, node.outputs[0].value.dtype
    own = {"slice_sizes": (1, a.shape[1]), "fill_value": 0}  # an index past the table gets the table's filling alone
    rows = lax.gather_p.bind(a.astype(dtype), indices, **{**node.params, **own})
    # A lookup rounds nothing, but a product at the default precision does on a GPU or a TPU.
    delta = jnp.tensordot(rows, b.astype(dtype), (axis, 0), precision=lax.Precision.HIGHEST)
    return jnp.moveaxis(delta * scale, -1, axis)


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
    if result.sharding.mesh.explicit_axes and jax.typeof(delta).sharding != result.sharding:
        return jax.sharding.reshard(delta, result.sharding)
    return delta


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
