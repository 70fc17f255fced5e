"""The arrays of a low-rank adapter: their layout, and the narrow way to apply them.

A kernel may have any number of axes, in any order. `Roles` sorts them into batch axes, inputs (contracted) and outputs
(free). `share` looks at one equation that uses the kernel, and returns a function that repeats it with `a` and then
multiplies by `b`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from yax_nb._frameworks.placement import Stack, padded
from yax_nb._trace.forms.matrices import Roles


@dataclass(frozen=True)
class FactorLayout:
    """The axes of an adapter: `a` is (batch, contracted, rank) and `b` is (batch, rank, free).

    Both are stacked on the kernel's stack axes.
    """

    roles: Roles  # by the axes of one layer's kernel as stored; the inputs and outputs ascending
    stack: Stack
    rank: int

    def spread(self, per_axis: Sequence[Any], for_rank: Any) -> dict[str, tuple[Any, ...]]:
        """Takes something that the stored kernel has for each axis, such as sizes, and returns it for `a` and `b`.

        For a plain matrix, `spread((4, 8), 2)` is `{"a": (4, 2), "b": (2, 8)}`.
        """
        inner = self.stack.remove(per_axis)
        outer = [per_axis[axis] for axis in self.stack.axes]
        batch, contracted, free = ([inner[axis] for axis in axes] for axes in self.roles)
        return {
            "a": self.stack.insert([*batch, *contracted, for_rank], outer),
            "b": self.stack.insert([*batch, for_rank, *free], outer),
        }

    def transposed(self, a: Any, b: Any) -> tuple["FactorLayout", Any, Any]:
        """Returns the same adapter of one layer, for a product that takes the kernel's outputs as its inputs."""
        batch, contracted, free = self.roles
        layout = FactorLayout(Roles(batch, free, contracted), self.stack, self.rank)
        return layout, jnp.moveaxis(b, len(batch), -1), jnp.moveaxis(a, -1, len(batch))

    def product(self, a: Any, b: Any, rank: int) -> Any:
        """Returns `A B` in the layout of the stored kernel, which has `rank` axes."""
        labels = self.spread(range(rank), rank)
        return jnp.einsum(a, labels["a"], b, labels["b"], list(range(rank)), precision=lax.Precision.HIGHEST)


def share(eqn: Any, side: int, axes: tuple[int, ...], layout: FactorLayout) -> Callable[..., Any] | None:
    """Returns the adapter's share of an equation's result, as a function of its other operand, if it has such a way.

    The kernel is the operand at `side`, and `axes` are the kernel's for each of that operand's.
    """
    name, kernel = eqn.primitive.name, eqn.invars[side].aval
    # An embedding looks up whole rows of its table.
    if name == "gather" and side == 0 and axes == (0, 1) and layout.roles == Roles((), (0,), (1,)):
        is_rows = (
            eqn.params["slice_sizes"] == (1, kernel.shape[1]) and eqn.params["dimension_numbers"].collapsed_slice_dims
        )
        if is_rows and not kernel.sharding.mesh.explicit_axes:
            return lambda indices, arrays, scale: _looked_up(eqn, indices, arrays["a"], arrays["b"], scale)
    if name != "dot_general" and (name, side) != ("conv_general_dilated", 1):
        return None
    # A product takes the kernel as the adapter was made for it, or transposed, as a tied output layer does.
    use = _WholeProduct(eqn, side, axes, Roles.of_operand(name, eqn.params, side, len(axes)))
    batch, contracted, free = roles = use.roles.renamed(axes).ascending()
    if roles == layout.roles.ascending():
        return lambda x, arrays, scale: update(use, layout, x, arrays["a"], arrays["b"], scale)
    if Roles(batch, free, contracted) != layout.roles.ascending() or name != "dot_general":
        return None

    def transposed(x: Any, arrays: Mapping[str, Any], scale: float) -> Any:
        flipped, a, b = layout.transposed(arrays["a"], arrays["b"])
        return update(use, flipped, x, a, b, scale)

    return transposed


class _WholeProduct(NamedTuple):
    """A product that takes the whole kernel."""

    eqn: Any
    side: int  # which operand the kernel is
    axes: tuple[int, ...]  # the kernel's axis for each of that operand's
    roles: Roles  # by the operand's axes


def _looked_up(eqn: Any, indices: Any, a: Any, b: Any, scale: float) -> Any:
    """Returns what a lookup of whole rows would give for the table `scale * A B`."""
    (axis,), dtype = eqn.params["dimension_numbers"].offset_dims, eqn.outvars[0].aval.dtype
    own = {"slice_sizes": (1, a.shape[1]), "fill_value": 0}  # an index past the table gets the table's filling alone
    rows = lax.gather_p.bind(a.astype(dtype), indices, **{**eqn.params, **own})
    # A lookup rounds nothing, but a product at the default precision does on a GPU or a TPU.
    delta = jnp.tensordot(rows, b.astype(dtype), (axis, 0), precision=lax.Precision.HIGHEST)
    return jnp.moveaxis(delta * scale, -1, axis)


def update(found: _WholeProduct, layout: FactorLayout, x: Any, a: Any, b: Any, scale: float) -> Any:
    """Returns what the contraction would give for the kernel `scale * A B`, computed through the narrow middle."""
    dtype, result = found.eqn.invars[found.side].aval.dtype, found.eqn.outvars[0].aval
    through = _through_dot if found.eqn.primitive.name == "dot_general" else _through_conv
    delta = through(found, layout, x, a.astype(dtype), b.astype(dtype))
    if scale != 1:
        delta = delta * scale
    delta = delta.astype(result.dtype)
    if result.sharding.mesh.explicit_axes and jax.typeof(delta).sharding != result.sharding:
        return jax.sharding.reshard(delta, result.sharding)
    return delta


def _through_dot(found: _WholeProduct, layout: FactorLayout, x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `(x A) B` with the axes, precision and sharding of the `dot_general` in `found`."""
    params, roles, other = found.eqn.params, found.roles, 1 - found.side
    x_contracted, x_batch = (tuple(pair[other]) for pair in params["dimension_numbers"])
    # Find the axes of `a` that stand for the kernel's in this product.
    in_a = [*layout.roles.batch, *layout.roles.contracted]
    a_contracted, a_batch = (
        tuple(in_a.index(found.axes[i]) for i in group) for group in (roles.contracted, roles.batch)
    )
    batch, x_free = len(x_batch), [i for i in range(x.ndim) if i not in (*x_contracted, *x_batch)]
    # `(x A) B` has the axes (batch, free of x, free of the kernel). `order` takes them to those of the equation.
    of_x = list(range(batch, batch + len(x_free)))
    of_kernel = [batch + len(x_free) + layout.roles.free.index(found.axes[axis]) for axis in roles.free]
    order = [*range(batch), *(of_x + of_kernel if found.side else of_kernel + of_x)]
    # If the equation asks for a sharding, so do both products. The rank's axis is never sharded.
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


def _through_conv(found: _WholeProduct, layout: FactorLayout, x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """Convolves `x` with `a` as the equation in `found` does with the kernel, and mixes the channels with `b`."""
    params, channel = dict(found.eqn.params), found.eqn.params["dimension_numbers"].out_spec[1]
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
    result = lax.conv_general_dilated_p.bind(
        x, jnp.transpose(kernel, [stored.index(axis) for axis in found.axes]), **params
    )
    if grouped:
        return result
    delta = jnp.tensordot(result, b, (channel, 0), precision=params["precision"], out_sharding=wide)
    return jnp.moveaxis(delta, -1, channel)
