"""`fake_quantize`: the model computes with the kernels that `quantize` would store, and trains the floats.

`actions` only collects the kernels of each match. Once all matches are known, `_round` decides for each kernel whether
it is rounded everywhere or only in the selected calls.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from yax_nb._edit.draft import Draft
from yax_nb._edit.matching.anchors import conflict
from yax_nb._edit.records import Recipe, require_holder
from yax_nb._edit.weights.contractions import params_of
from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.placement import Stack, through_device
from yax_nb._kernels.finding import (
    Candidate,
    applied,
    but_tables,
    is_beside_kernel,
    kernel_of,
    notice_others,
    selected_kernels,
    uses_of,
)
from yax_nb._kernels.scopes import limit, notice_outside, readers_outside
from yax_nb._kernels.stored import holder_in
from yax_nb._trace.folding.spans import module_frame
from yax_nb._trace.forms.form import Form, FormOrder, Read
from yax_nb._trace.forms.lazy import KERNEL, BoundKernel, FormContext, Lazy
from yax_nb._trace.forms.matrices import Matrices
from yax_nb._trace.frames import Action
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, is_module
from yax_nb._tree.symbols import KeyPath, Symbol, path_text

_WHICH = "It rounds what reaches a matrix product or a convolution, and an embedding where that is selected by itself."


@functools.partial(jax.jit, static_argnames=("axes", "bits"), inline=True)  # traced once for like kernels
def _rounded(kernel: jax.Array, axes: tuple[int, ...], bits: int) -> jax.Array:
    """Rounds a kernel, with one scale over `axes`. The last term is zero, and carries the gradient straight through."""
    exact = lax.stop_gradient(kernel)
    wide = exact.astype(jnp.promote_types(exact.dtype, jnp.float32))
    scale = jnp.max(jnp.abs(wide), axis=axes, keepdims=True) / (2 ** (bits - 1) - 1)
    scale = jnp.where(scale == 0, 1, scale)
    return (jnp.round(wide / scale) * scale).astype(kernel.dtype) + (kernel - exact)


@dataclass(eq=False)
class _Rounded(Form):
    """The form of a kernel that is stored as it was, and rounded wherever it is used."""

    order = FormOrder.ROUNDED

    def _round(self, kernel: jax.Array, inputs: tuple[int, ...]) -> jax.Array:
        # In an older folder, a layer that computes in another dtype than it stores has its kernel rounded in that one.
        is_cast = not self.plan.edit.every_use and self.kernel.is_plain and not self.kernel.is_table
        rounded = _rounded(kernel.astype(self.kernel.used_as) if is_cast else kernel, inputs, self.recipe.bits)
        return rounded.astype(kernel.dtype)

    def lazy(self, found: BoundKernel, value: Any, read: Read) -> Lazy:
        traced = self.kernel.matrices
        if isinstance(value, dict) or value.ndim < len(traced.shape):
            raise EditError(f"{path_text(found.path)} is not the kernel that `{self.label}` was applied to.")
        stack = self.kernel.stack.in_array(value.shape, len(traced.shape))
        return Lazy.of(
            found, {KERNEL: value}, replace(traced, shape=stack.remove(value.shape), dtype=value.dtype), stack
        )

    def decode(self, lazy: Lazy, parts: dict[str, Any], nodes: FormContext) -> Any:
        rounded = functools.partial(self._round, inputs=lazy.layout.roles.contracted)
        return nodes.function(lazy, rounded, parts[KERNEL], is_view=True, function=_rounded)

    def plain(self, stored: Any, stack: Stack) -> Any:
        return self._round(stored, self.kernel.matrices.stacked(stack).roles.contracted)

    def merged(self, read: Read) -> dict[KeyPath, Any]:
        holder, stack = holder_in(read, self.kernel), self.kernel.stack
        array = through_device(lambda x: stack.select(self.iterations, self.plain(x, stack), x), paths.contents(holder))
        return {self.kernel.place or (): paths.refilled(holder, array)}


# For each kernel, by its first stored array and its layout: its form, and the selected calls that use it.
_Chosen = dict[tuple[Symbol, Matrices], tuple[_Rounded, Candidate, list[Mox]]]


class _FakeQuantize(Recipe):
    label = "fake_quantize"
    bits: int

    def actions(self, node: Expr, draft: Draft) -> Mapping[Expr, Action]:
        module = applied(require_holder(node, self.label), draft)
        if not (found := but_tables(selected_kernels(node, module, draft))) and not is_beside_kernel(node, draft):
            raise EditError(
                f"{kind_of(node)} at {node.xpath} has no kernel to quantize: none of its params reaches a matrix "
                "product or a convolution. Select modules such as `//Dense`."
            )
        notice_others(self.label, module, [each.kernel for each in found], _WHICH, draft)
        chosen: _Chosen = draft.collect(_round, dict)
        for each in found:
            symbol, kernel = each.symbols[0], each.kernel
            uses = uses_of(draft.recording.mox, draft).get(symbol) if draft.plan.edit.every_use else None
            if uses and not each.stored_by and not kernel.is_computed:  # in the layout that `quantize` would give it
                kernel = kernel_of(params_of(module)[symbol], uses, draft)
            height = len(kernel.path) - 1 - len(module._setting.path)
            new = _Rounded(self, kernel, is_local=kernel.is_computed, height=max(height, 0))
            form, _, calls = chosen.setdefault((symbol, kernel.matrices), (new, each, []))
            if not self.is_same(form.recipe):
                raise conflict(module, repr(form.recipe), repr(self))
            calls.append(module)
        return {}


def _round(chosen: _Chosen, draft: Draft) -> Mapping[Expr, Action]:
    """Adds the forms to the draft, and returns the actions that limit some of them to their calls.

    A kernel is rounded for all its uses, unless the edit singles out calls or iterations of one module.
    """
    actions: dict[Expr, Action] = {}
    for form, candidate, calls in chosen.values():
        outside, methods = readers_outside(candidate.symbols, calls), {module_frame(x).names[0].general for x in calls}
        around = (outer for reader in outside for outer in reader._ancestry if is_module(outer))
        # Is the kernel also read in an unselected call of a selected method?
        is_one_call = any(module_frame(outer).names[0].general in methods for outer in around)
        if is_one_call or draft.is_gated or not draft.plan.edit.every_use:
            actions |= limit(form, calls, outside, draft)
        else:
            notice_outside(form, outside)
        draft.add_form(form)
    return actions


def fake_quantize(bits: int = 8) -> Recipe:
    """Rounds the module's kernels to `bits` signed bits, with a scale for each output channel.

    The gradient passes straight through, and the stored weights stay as they are.

    >>> rounded = yax.sub("//Dense", yax.fake_quantize(8), mox)
    >>> bool(jnp.allclose(rounded(variables, x), mox(variables, x), atol=0.05))
    True
    """
    if not isinstance(bits, int) or not 2 <= bits <= 24:
        raise EditError(f"`bits` is an int from 2 to 24, not {bits!r}.")
    return _FakeQuantize(bits)
