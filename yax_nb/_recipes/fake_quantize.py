"""`fake_quantize`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from yax_nb._edit import contractions
from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Recipe, require_module
from yax_nb._errors import EditError, warn
from yax_nb._trace.frames import Action
from yax_nb._trace.running.actions import Around, Visit
from yax_nb._trace.running.regions import Region, in_place_of
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.symbols import path_text


@functools.partial(jax.jit, static_argnames=("axes", "bits"), inline=True)  # traced once for like kernels
def _rounded(kernel: Any, axes: tuple[int, ...], bits: int) -> Any:
    exact = lax.stop_gradient(kernel)
    wide = exact.astype(jnp.promote_types(exact.dtype, jnp.float32))
    scale = jnp.max(jnp.abs(wide), axis=axes, keepdims=True) / (2 ** (bits - 1) - 1)
    scale = jnp.where(scale == 0, 1, scale)
    return (jnp.round(wide / scale) * scale).astype(kernel.dtype) + (kernel - exact)


class _Quantize(Recipe, Around):
    label = "fake_quantize"
    bits: int

    def action(self, node: Expr, draft: Draft) -> Action:
        params = contractions.params_of(require_module(node, self.label))
        found = list(contractions.contractions(walk(node), params))
        rounded = {each.origin.stored for each in found}
        missed = [w.path for symbol, w in params.items() if w.path[-1] == "kernel" and symbol not in rounded]
        missed += [w.path for w in contractions.unreached(node, found) if w.path not in missed]
        if found and missed:
            message = (
                f"`fake_quantize` leaves {len(missed)} kernel(s) of {node.xpath} as they are, such as "
                f"{path_text(missed[0])}: they are not used, or go through other arithmetic before their product."
            )
            warn(message)
        return self

    def run(self, visit: Visit) -> Any:
        if visit.host.is_initializing():
            return visit.original(*visit.args, **visit.kwargs)
        region = Region(visit.recorder.stack, visit.isolated())
        found = contractions.in_region(region, visit.host.params())
        if not found:
            raise EditError(
                f"{visit.host.module_ty.__name__} at {visit.where} has no kernel to quantize: none of its "
                "params goes straight into a matrix product or a convolution. Select modules such as `//Dense`."
            )
        return region.finish(
            {each.node: in_place_of(each.node, functools.partial(self._splice, visit, each)) for each in found}
        )

    def _splice(
        self,
        visit: Visit,
        found: contractions.Contraction,
        _: Any,
        original: Callable[..., Any],
        operands: list[Any],
    ) -> Any:
        rounded = functools.partial(_rounded, axes=found.roles.contracted, bits=self.bits)
        notes = {"is_view": True, "function": _rounded, "path": found.node._setting.path}
        kernel = visit.recorder.function(self.label, self.label, rounded, (operands[found.side],), {}, **notes)
        return original(*(kernel if side == found.side else operand for side, operand in enumerate(operands)))


def fake_quantize(bits: int = 8) -> Recipe:
    """Rounds the module's kernels to `bits` signed bits, with a scale for each output channel.

    The gradient passes straight through, and the stored weights stay as they are.

    >>> rounded = yax.sub("//Dense", yax.fake_quantize(8), mox)
    >>> bool(jnp.allclose(rounded(variables, x), mox(variables, x), atol=0.05))
    True
    """
    if not isinstance(bits, int) or not 2 <= bits <= 24:
        raise EditError(f"`bits` is an int from 2 to 24, not {bits!r}.")
    return _Quantize(bits)
