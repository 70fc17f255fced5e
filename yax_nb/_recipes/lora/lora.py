"""`lora` and `dora`. They differ only in their `kind`, which says what the adapter adds to a kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from yax_nb._edit.records import Recipe
from yax_nb._recipes.lora.adapted import LoRA
from yax_nb._recipes.lora.choosing import Adapting, checked
from yax_nb._recipes.lora.factors import FactorLayout


class _Lora(Adapting):
    label, kind = "lora", LoRA


def lora(rank: int, alpha: float | None = None, *, kernels: str | Sequence[str] | None = None) -> Recipe:
    """Adds `alpha / rank * x A B` to each product of the module with a kernel. `alpha` defaults to `rank`.

    `migrate` makes the new weights, `<path>/lora/a` and `<path>/lora/b`. `b` starts at zero. `kernels` names some of
    a module's several, by any part of their paths in it.

    >>> tuned = yax.sub("//Dense", yax.lora(2, alpha=4), mox)
    >>> jax.tree.map(jnp.shape, yax.migrate(tuned, variables)["params"]["layers_0"]["lora"])
    {'a': (4, 2), 'b': (2, 8)}
    """
    return _Lora(*checked(rank, alpha, kernels))


class DoRA(LoRA):
    """The type of its node, which takes the kernel and gives what is added to that."""

    is_linear = False

    @staticmethod
    def change(kernel: Any, arrays: Mapping[str, Any], layout: FactorLayout, scale: float) -> Any:
        """Returns what takes the kernel to `magnitude * (W + update) / norm`, with a norm for each output column."""
        update = LoRA.change(kernel, arrays, layout, scale)
        axes = list(range(kernel.ndim))
        squares = _squares(kernel + update, layout)
        ratio = arrays["magnitude"] / jnp.sqrt(jnp.where(squares == 0, 1, squares))
        # Give the ratio the kernel's order of axes, and a size of one along its inputs.
        kept = DoRA.entries(layout, axes, None)["magnitude"]
        ratio = jnp.expand_dims(jnp.einsum(ratio, kept, sorted(kept)), [axis for axis in axes if axis not in kept])
        return (ratio - 1) * kernel + ratio * update

    __call__ = change  # type: ignore[assignment]

    @staticmethod
    def entries(layout: FactorLayout, per_axis: Sequence[Any], for_rank: Any) -> dict[str, tuple[Any, ...]]:
        inner, outer = layout.stack.remove(per_axis), [per_axis[axis] for axis in layout.stack.axes]
        columns = [inner[axis] for axis in (*layout.roles.batch, *layout.roles.free)]
        return layout.spread(per_axis, for_rank) | {"magnitude": layout.stack.insert(columns, outer)}

    @staticmethod
    def initial(kernel: Any, layout: FactorLayout) -> dict[str, Any]:
        return {"magnitude": jnp.sqrt(_squares(jnp.asarray(kernel, jnp.promote_types(kernel.dtype, "f4")), layout))}


def _squares(kernel: Any, layout: FactorLayout) -> Any:
    """Returns the squared length of each output column."""
    axes = list(range(kernel.ndim))
    return jnp.einsum(kernel * kernel, axes, DoRA.entries(layout, axes, None)["magnitude"])


class _Dora(Adapting):
    label, kind = "dora", DoRA


def dora(rank: int, alpha: float | None = None, *, kernels: str | Sequence[str] | None = None) -> Recipe:
    """As `lora`, but each output column of the adapted kernel is scaled to a learned length, `<path>/lora/magnitude`.

    That starts as the column's own, so nothing changes at first.

    >>> tuned = yax.sub("//Dense", yax.dora(2), mox)
    >>> jax.tree.map(jnp.shape, yax.migrate(tuned, variables)["params"]["layers_0"]["lora"])
    {'a': (4, 2), 'b': (2, 8), 'magnitude': (8,)}
    """
    return _Dora(*checked(rank, alpha, kernels))
