"""Runs a traced call whose kernels are stored in another form, and restores each only where it is used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from yax_nb._jaxpr import compat
from yax_nb._jaxpr.markers import marker_p
from yax_nb._jaxpr.walker import BodyRun, Walker
from yax_nb._kernels.forms import Form
from yax_nb._kernels.products import through_product
from yax_nb._tree.primitives import VIEWS

_PICKS = frozenset({"broadcast_in_dim", "slice", "dynamic_slice", "mul", "div"})  # with scalars alone
_KEEP_AXES = VIEWS - {"dynamic_slice", "reshape", "rev", "squeeze"}


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Deferred:
    """A view of a kernel that has not been computed. To JAX's transforms it is no array."""

    form: Form
    stored: Any
    restore: Callable[[Any], Any]  # the kernel, from those arrays
    as_node: Callable[..., Any]  # calls a function, and gives the call a node of the recipe's name
    axes: tuple[int, ...] | None  # the kernel's axis for each of the view's, while it is all of one layer's
    view: Callable[[Any], Any] = lambda kernel: kernel
    is_frozen: bool = False
    shared: dict[Any, Any] = field(default_factory=dict)  # the restored kernel, for each body


class Deferring(Walker):
    """XLA would restore all kernels at once, and keep them for the backward pass. That needs more memory than
    floats do. So each waits behind a barrier for the other operands, and is restored again for the gradient.
    """

    def run(self, body: compat.Body, args: Sequence[Any], run: BodyRun) -> list[Any]:
        return [_forced(result, run) for result in super().run(body, args, run)]

    def bind(self, eqn: Any, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        deferred = [at for at, arg in enumerate(args) if isinstance(arg, Deferred)]
        if not deferred:
            return super().bind(eqn, index, args, run)
        if _is_transparent(eqn):
            self.opened.add((run.address, index))
            return super().bind(eqn, index, args, run)

        def bind(*args: Any) -> Sequence[Any]:
            return Walker().bind(eqn, index, list(args), BodyRun(run.address))

        at, kernel = deferred[0], args[deferred[0]]
        if len(deferred) > 1 or eqn.primitive is marker_p or eqn.effects or compat.tag_of(eqn) in ("scan", "while"):
            return bind(*(_forced(arg, run) for arg in args))
        before, after, name = args[:at], args[at + 1 :], eqn.primitive.name
        if name in VIEWS | _PICKS and not any(map(jnp.ndim, (*before, *after))):
            return [
                replace(
                    kernel,
                    axes=_axes_after(eqn, kernel.axes),
                    view=lambda value: bind(*before, kernel.view(value), *after)[0],
                    is_frozen=kernel.is_frozen or name == "stop_gradient",
                )
            ]
        if kernel.form.codec.product is not None:
            product = kernel.axes and through_product(eqn, at, kernel.axes, kernel.form)
            if not product:  # restoring it is likely to be dear
                return bind(*(_forced(arg, run) for arg in args))
            stored = lax.stop_gradient(kernel.stored) if kernel.is_frozen else kernel.stored
            return [kernel.as_node(product, args[1 - at], stored)]
        arrays = {at: arg for at, arg in enumerate(args) if not isinstance(eqn.invars[at], core.Literal)} | {at: None}

        def use(arrays: dict[int, Any], stored: Any) -> Sequence[Any]:
            arrays, stored = lax.optimization_barrier((arrays, stored))
            arrays[at] = kernel.view(kernel.as_node(kernel.restore, stored))
            return list(bind(*(arrays.get(at, arg) for at, arg in enumerate(args))))

        return jax.checkpoint(use)(arrays, kernel.stored)


def _is_transparent(eqn: Any) -> bool:
    """Whether it hands its operands to the user's own code as they are."""
    tag = compat.tag_of(eqn)
    if tag == "function_call" and not compat.has_custom_rule(eqn):
        return not compat.is_jaxs(eqn)
    return tag in ("remat", "cond")


def _axes_after(eqn: Any, axes: tuple[int, ...] | None) -> tuple[int, ...] | None:
    if axes is None or eqn.primitive.name not in _KEEP_AXES:
        return None
    return tuple(axes[axis] for axis in eqn.params.get("permutation", range(len(axes))))


def _forced(value: Any, run: BodyRun) -> Any:
    if not isinstance(value, Deferred):
        return value
    if run.address not in value.shared:
        value.shared[run.address] = value.as_node(value.restore, value.stored)
    return value.view(value.shared[run.address])
