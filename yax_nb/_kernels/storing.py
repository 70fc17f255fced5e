"""The base of the recipes that store kernels in another way: `quantize`, `nf4`, `prune` and their kin.

A subclass writes `encode` and `decode` for one matrix of the shape `(fan_in, fan_out)`. The rest is done here:
`actions` collects the kernels of each match, and after the last match `_store` adds a `Stored` form for each.
"""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from yax_nb._edit.draft import Draft
from yax_nb._edit.gating.switchboard import unsweepable
from yax_nb._edit.matching.anchors import conflict
from yax_nb._edit.records import Recipe, require_holder
from yax_nb._edit.weights.storage import Storage, readers_in, use_text
from yax_nb._errors import EditError
from yax_nb._kernels.encoding import Codec, encoding_of
from yax_nb._kernels.finding import (
    applied,
    factor_of,
    holder_of,
    is_beside_kernel,
    kernel_of,
    notice_others,
    selected_kernels,
    selected_params,
    stored_kernel,
    users_in,
    uses_of,
)
from yax_nb._kernels.scopes import notice_outside, readers_outside
from yax_nb._kernels.stored import Stored
from yax_nb._trace.forms.form import Kernel
from yax_nb._trace.frames import Action
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox
from yax_nb._tree.symbols import Symbol, Weight, starts_with

_WHICH = "A kernel is a matrix of floats that reaches a matrix product, a convolution or a lookup."

# For each stored array of the selection: its recipe, its kernel, and the selected calls that use it.
_Chosen = dict[Symbol, tuple["Storing", Kernel, list[Mox]]]


class Storing(Recipe, Codec):
    """A recipe that stores kernels in another way. A subclass writes the methods of `Codec`."""

    can_repeat = False  # storing what is stored already changes nothing

    def advice(self, kernels: Sequence[Kernel]) -> str:
        """Returns a sentence on what to pass instead, if `encode` has refused one of these kernels."""
        return ""

    def actions(self, node: Expr, draft: Draft) -> Mapping[Expr, Action]:
        """Collects the kernels of one match for `_store`. A form is tied to no call, so there is no action."""
        module = applied(require_holder(node, self.label), draft)
        if draft.plan.edit.iterations is not None:
            raise EditError(f"`{self.label}` stores all layers of a scan in one form. Leave out `iterations`.")
        if draft.is_gated:
            raise unsweepable(self.label, node)
        chosen: _Chosen = draft.collect(_store, dict)
        kernels = []
        for symbol, weight in selected_params(node, module).items():
            if kernel := chosen[symbol][1] if symbol in chosen else _kernel(weight, module, draft):
                recipe, _, calls = chosen.setdefault(symbol, (self, kernel, []))
                if recipe is not self and repr(recipe) != repr(self):
                    raise conflict(module, repr(recipe), repr(self))
                calls.append(module)
                kernels.append(kernel)
        # Refuse a match with no kernel, and warn of the matrices that are left alone.
        stored = [each for each in selected_kernels(node, module, draft) if each.stored_by] if draft.earlier else []
        if not kernels and not is_beside_kernel(node, draft):
            why = _WHICH
            if stored:
                why = f"{stored[0].kernel} is stored by `{stored[0].stored_by[0].label}`. Make this edit first."
            raise EditError(f"{kind_of(node)} at {node.xpath} has no kernel for `{self.label}`. {why}")
        around = [each.kernel for each in stored if any(starts_with(part.path, each.kernel.path) for part in kernels)]
        notice_others(self.label, module, [*kernels, *around], _WHICH, draft)
        return {}


def _kernel(weight: Weight, module: Mox, draft: Draft) -> Kernel | None:
    """Returns the kernel that this array is, if the module uses it. The factors of a kernel are kernels too."""
    symbol, root = weight.symbol, draft.recording.mox
    if not users_in(module, symbol, draft) or not jnp.issubdtype(symbol.value.dtype, jnp.floating):
        return None
    kernel, uses = stored_kernel(weight, draft), uses_of(root, draft).get(symbol)
    if kernel is None or kernel.path != weight.path:
        kernel = kernel_of(weight, uses, draft) if uses else kernel and factor_of(weight, kernel, draft)
    if kernel and weight.argument is None:
        raise Storage.of(module, draft).refusal()
    return kernel


def _store(chosen: _Chosen, draft: Draft) -> Mapping[Expr, Action]:
    """Checks that each chosen kernel can be stored, and adds its form to the plan."""
    for symbol, (recipe, kernel, calls) in chosen.items():
        form = Stored(recipe, kernel, encoding_of(recipe, kernel.matrices))
        try:
            draft.once(form.encoding, form.encoding.check)
        except EditError as error:
            (fan_in, fan_out), own = kernel.matrices.fans, [each[1] for each in chosen.values() if each[0] is recipe]
            raise EditError(
                f"{kernel} has {fan_in} inputs and {fan_out} outputs. {error}{recipe.advice(own)}"
            ) from None
        outside = readers_outside([symbol], calls)
        if not any(holder_of(reader, symbol, draft) for reader in readers_in(calls[0]._root)[symbol]):
            raise Storage.of(calls[0], draft).refusal()
        # With no `root`, the kernel is decoded only inside the modules that hold it.
        if kernel.root is None and (strays := [each for each in outside if not holder_of(each, symbol, draft)]):
            raise EditError(form.undecoded(use_text(strays[0])))
        notice_outside(form, outside)
        draft.add_form(form)
        # The form also tells `migrate` how to make its arrays. Those count as new weights if they are drawn at random.
        if form.encoding.draws:
            draft.add(fresh=[form])
        else:
            draft.add(converted=[form])
    return {}
