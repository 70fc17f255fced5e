"""The action that rounds a module's kernels as they are used."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._jaxpr.walker import Splice
from yax_nb._kernels.converting import holder_in
from yax_nb._kernels.finding import Kernel, OnKernels, live_uses, takes_gradient
from yax_nb._kernels.uses import Use
from yax_nb._trace.running.actions import Around, Visit
from yax_nb._trace.running.regions import Region, in_place_of
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import KeyPath

NO_KERNEL = "none of its params reaches a matrix product or a convolution. Select modules such as `//Dense`."


@functools.partial(jax.jit, static_argnames=("axes", "bits"), inline=True)  # traced once for like kernels
def _rounded(kernel: Any, axes: tuple[int, ...], bits: int) -> Any:
    exact = lax.stop_gradient(kernel)
    wide = exact.astype(jnp.promote_types(exact.dtype, jnp.float32))
    scale = jnp.max(jnp.abs(wide), axis=axes, keepdims=True) / (2 ** (bits - 1) - 1)
    scale = jnp.where(scale == 0, 1, scale)
    return (jnp.round(wide / scale) * scale).astype(kernel.dtype) + (kernel - exact)


def _stored_inputs(kernel: Kernel) -> tuple[int, ...]:
    inner = kernel.stack.remove(range(len(kernel.shape)))
    return tuple(inner[axis] for axis in kernel.matrices.roles.contracted)


class Rounding(Around, OnKernels):
    label, is_by_call = "fake_quantize", True

    def __init__(self, bits: int, takes_tables: bool) -> None:
        self.bits, self.takes_tables = bits, takes_tables
        self.kernels: list[Kernel] = []

    def run(self, visit: Visit) -> Any:
        if visit.host.is_initializing():
            return visit.original(*visit.args, **visit.kwargs)
        region = Region(visit.recorder.stack, visit.isolated())
        found, values, only_read = live_uses(region, visit.host)
        found = {
            symbol: [use for use in uses if self.takes_tables or not use.is_lookup] for symbol, uses in found.items()
        }
        known = {kernel.path: kernel for kernel in self.kernels if not kernel.is_computed} if only_read else {}
        unmultiplied = {symbol: known[path] for symbol, path in only_read.items() if path in known}
        for symbol, kernel in unmultiplied.items():
            is_layer = values[symbol].ndim == len(kernel.matrices.shape)
            axes = kernel.matrices.roles.contracted if is_layer else _stored_inputs(kernel)
            region.swap(values[symbol], self._round(visit, kernel.path[:-1], values[symbol], axes))
        if not any(found.values()) and not unmultiplied:
            raise EditError(f"{visit.host.module_ty.__name__} at {visit.where} has no kernel to quantize: {NO_KERNEL}")
        splices: dict[Expr, Splice] = {}
        is_whole = takes_gradient(region)
        for symbol, uses in (item for item in found.items() if item[1]):
            if all(use.contraction for use in uses) and not is_whole:
                splices |= {use.node: self._splice(visit, use) for use in uses}
            elif uses[0].track.axes is not None:
                path, axes = uses[0].node._setting.path, uses[0].roles.contracted
                region.swap(values[symbol], self._round(visit, path, values[symbol], axes))
            elif is_whole:
                raise EditError(
                    f"{visit.where} computes a kernel from integers and takes a gradient through it, which "
                    "`fake_quantize` cannot reach. Select the layers inside it."
                )
        return region.finish(splices)

    def _splice(self, visit: Visit, use: Use) -> Splice:
        def splice(_: Any, original: Callable[..., Any], operands: list[Any]) -> Any:
            assert use.contraction is not None
            kernel = self._round(visit, use.node._setting.path, operands[use.side], use.contraction.roles.contracted)
            return original(*(kernel if side == use.side else operand for side, operand in enumerate(operands)))

        return in_place_of(use.node, splice)

    def _round(self, visit: Visit, path: KeyPath, kernel: Any, axes: tuple[int, ...]) -> Any:
        rounded = functools.partial(_rounded, axes=axes, bits=self.bits)
        notes = {"is_view": True, "function": _rounded, "path": path}
        return visit.recorder.function(self.label, self.label, rounded, (kernel,), {}, **notes)

    def rounded(self, kernel: Kernel) -> Callable[[Any], Any]:
        """The same as a function of the stored array."""
        axes, is_cast_first = _stored_inputs(kernel), kernel.is_plain and not kernel.is_table
        return lambda x: _rounded(x.astype(kernel.used_as) if is_cast_first else x, axes, self.bits).astype(x.dtype)

    def require_mergeable(self, kernel: Kernel) -> None:
        roles = {other.matrices.roles for other in self.kernels if other.place == kernel.place}
        if kernel.is_computed or not kernel.is_one_way or len(roles) > 1 or (kernel.is_also_read and kernel.is_plain):
            raise EditError(
                f"{kernel} is not rounded in the same way wherever it is used, which one array cannot express. Keep "
                "running the edited Mox, or use `quantize`."
            )

    def merged(self, read: Callable[[KeyPath], Any], iterations: tuple[int, ...] | None) -> dict[KeyPath, Any]:
        changes = {}
        for place, kernel in {kernel.place or (): kernel for kernel in self.kernels}.items():
            array = paths.contents(holder := holder_in(read, kernel))
            changes[place] = paths.refilled(holder, kernel.stack.select(iterations, self.rounded(kernel)(array), array))
        return changes
