"""The base of the recipes that store kernels in another form: which kernels, and which calls must be served."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp

from yax_nb._edit.anchors import conflict
from yax_nb._edit.contractions import params_of
from yax_nb._edit.draft import Draft, instance_of
from yax_nb._edit.records import Recipe, require_module
from yax_nb._edit.storage import Storage, is_update, readers_in, use_text
from yax_nb._errors import EditError, warn
from yax_nb._kernels.converting import Conversion
from yax_nb._kernels.finding import (
    Kernel,
    OnKernels,
    applied,
    holder_of,
    kernel_of,
    notice_others,
    stored_in,
    uses_of,
    view_in,
    with_initialising,
)
from yax_nb._kernels.forms import Form
from yax_nb._kernels.serving import Owning, Serving
from yax_nb._trace.folding.places import hits_at, holdings_of
from yax_nb._trace.frames import Action
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, is_module, walk
from yax_nb._tree.symbols import KeyPath, Weight, path_text, starts_with

_WHICH = "A kernel is a matrix of floats that reaches a matrix product, a convolution or a lookup."


class Storing(Recipe):
    """A subclass is a `Codec`. It may refuse a matrix with an `EditError` in `encode`."""

    product = None
    can_repeat = False  # storing what is stored already changes nothing

    @property
    def source(self) -> Callable[..., Any]:
        return type(self).decode

    def encode(self, kernel: Any, key: Any) -> Any:
        raise NotImplementedError

    def decode(self, stored: Any, fans: tuple[int, int]) -> Any:
        raise NotImplementedError

    def actions(self, node: Expr, draft: Draft) -> Mapping[Expr, Action]:
        module = require_module(node, self.label)
        if draft.plan.edit.iterations is not None:
            raise EditError(f"`{self.label}` stores all layers of a scan in one form. Leave out `iterations`.")
        module = applied(module, draft)
        params, inside = params_of(module), set(walk(module))
        uses, readers = uses_of(draft.recording.mox, draft).by_kernel, readers_in(draft.recording.mox)
        kept = {each.kernel.place: each.kernel for each in stored_in(walk(module), draft)}
        weights = [
            weight
            for symbol, weight in params.items()
            if jnp.issubdtype(symbol.value.dtype, jnp.floating) and not inside.isdisjoint(readers[symbol])
            if symbol in uses or _keeps_layout(kept.get(Storage.holder(weight, draft)))
        ]
        if not weights:
            stored = next(iter(kept.values()), None)
            why = (
                f"{stored} is stored by `{stored.steps[-1].form.codec.label}`. Make this edit first."
                if stored
                else _WHICH
            )
            raise EditError(f"{kind_of(module)} at {module.xpath} has no kernel for `{self.label}`. {why}")
        actions: dict[Expr, Action] = {}
        kernels = []
        for weight in weights:
            known = kept.get(Storage.holder(weight, draft))
            store = functools.partial(self._store, weight, known, module, draft)
            recipe, kernel, own = draft.once((Storing, weight.symbol), store)
            if recipe is not self and repr(recipe) != repr(self):
                raise conflict(module, repr(recipe), repr(self))
            actions |= own
            kernels.append(kernel)
        notice_others(self.label, module, [*kernels, *(k for k in kept.values() if _holds(k, kernels))], _WHICH, draft)
        return with_initialising(actions, draft)

    def _store(
        self, weight: Weight, known: Kernel | None, node: Mox, draft: Draft
    ) -> tuple["Storing", Kernel, dict[Expr, Action]]:
        if weight.argument is None:
            raise Storage.of(node, draft).refusal()
        uses = uses_of(draft.recording.mox, draft)
        kernel = known or kernel_of(weight, uses.by_kernel[weight.symbol], weight.symbol in uses.also_read, draft)
        kernel = dataclasses.replace(kernel, steps=())
        form = draft.once((self, kernel.matrices), lambda: self._form(kernel))
        (draft.plan.fresh if form.draws else draft.plan.converted).append(Conversion(kernel, form))
        actions: dict[Expr, Action] = {}
        for server in _servers(weight, kernel, node, self.label, draft):
            kind = Owning if _declares(server, draft) else Serving
            action = draft.once((Serving, instance_of(server)), functools.partial(kind, self.label))
            for view in view_in(server, weight.symbol, draft):
                action.served[view.weight.path[len(server._setting.path) :]] = kernel, form
            action.kernels += [] if actions else [kernel]
            actions[server] = action
        return self, kernel, actions

    def _form(self, kernel: Kernel) -> Form:
        form = Form(self, kernel.matrices)
        try:
            form.check()
        except EditError as error:
            fan_in, fan_out = kernel.matrices.fans
            raise EditError(f"{kernel} has {fan_in} inputs and {fan_out} outputs. {error}") from None
        return form


def _keeps_layout(kernel: Kernel | None) -> bool:
    return kernel is not None and all(step.form.keeps_layout for step in kernel.steps)


def _holds(stored: Kernel, kernels: list[Kernel]) -> bool:
    return any(starts_with(kernel.path, stored.path) for kernel in kernels)


def _servers(weight: Weight, kernel: Kernel, node: Mox, label: str, draft: Draft) -> Iterable[Mox]:
    """The calls that must see the kernel as a plain array."""
    servers: dict[Mox, None] = {}
    selected, outside = draft.once(Storing, lambda: set(draft.matches)), []
    for reader in readers_in(draft.recording.mox)[weight.symbol]:
        if holder := holder_of(reader, weight.symbol, draft):
            around = (outer for outer in holder._ancestry[1:] if isinstance(outer, Mox))
            servers |= dict.fromkeys([holder, *(outer for outer in around if _needs(outer, weight, label, draft))])
            computes = reader.tag != "optimization_barrier"
            outside += [reader] if computes and selected.isdisjoint(reader._ancestry) else []
        elif not is_update(reader):  # an optimiser takes any arrays
            raise _borrowed(kernel, reader, label, node, draft)
    if outside:
        warn(f"{kernel} is also used outside the selection, at {outside[0].xpath}. `{label}` changes it there too.")
    for held in {view.weight for server in servers for view in view_in(server, weight.symbol, draft)}:
        servers |= dict.fromkeys(each for each in _owners(held, draft) if any(view_in(each, weight.symbol, draft)))
    return servers


def _owners(weight: Weight, draft: Draft) -> list[Mox]:
    """The calls of the innermost module on a weight's path."""
    by_path = draft.once(_modules_by_path, lambda: _modules_by_path(draft))
    calls = next(filter(None, (by_path.get(weight.path[:n]) for n in reversed(range(len(weight.path))))), [])
    return [call for call in calls if holdings_of(call).owns(weight)]


def _declares(node: Mox, draft: Draft) -> bool:
    return any(node in _owners(weight, draft) for weight in node._held() if weight.collection == "params")


def _needs(node: Mox, weight: Weight, label: str, draft: Draft) -> bool:
    """Whether an earlier recipe at this call works on the weight."""
    earlier = [action for hit in hits_at(node) if isinstance(action := hit.action.ungated, OnKernels)]
    paths = [view.weight.path for view in view_in(node, weight.symbol, draft)] if earlier else []
    for action in earlier if not paths else ():
        if any(kernel.path == weight.path for kernel in action.kernels):
            raise EditError(
                f"The `{action.label}` at {node.xpath} works on {path_text(weight.path)}, which that module does not "
                f"hold, and would not see it any more. Make the `{label}` edit first."
            )
    return any(action.concerns(path[len(node._setting.path) :]) for path in paths for action in earlier)


def _modules_by_path(draft: Draft) -> Mapping[KeyPath, list[Mox]]:
    found = defaultdict(list)
    for node in filter(is_module, draft.modules):
        found[node._setting.path].append(node)
    return found


def _borrowed(kernel: Kernel, reader: Expr, label: str, node: Mox, draft: Draft) -> EditError:
    if not (storage := Storage.of(node, draft)).can_change() and node in reader._ancestry:
        return storage.refusal()
    return EditError(
        f"{kernel} is also read {use_text(reader)}, outside any module that holds it, where `{label}` cannot restore "
        "it. Leave that weight out of the selection, or make that use of it in a method of the model."
    )
