"""The base of `lora` and `dora`: which kernels of a selected module get an adapter, and where that is kept.

`Adapting.actions` makes an `Adapted` for each kernel of a match. Once all matches are known, `_limit_where_needed`
decides whether an adapter holds for every use of its kernel, or only in the selected calls.
"""

import math
import numbers
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from yax_nb._edit.draft import Draft, instance_of
from yax_nb._edit.matching.anchors import conflict
from yax_nb._edit.records import Recipe, is_count, require_holder
from yax_nb._edit.weights.storage import Storage, readers_in, use_text
from yax_nb._errors import EditError, warn
from yax_nb._frameworks import paths
from yax_nb._frameworks.plain import adapter_home
from yax_nb._kernels.finding import (
    Candidate,
    applied,
    but_tables,
    is_beside_kernel,
    kernels_in,
    notice_others,
    selected_kernels,
    uses_of,
)
from yax_nb._kernels.scopes import limit, readers_outside
from yax_nb._recipes.lora.adapted import Adapted, LoRA
from yax_nb._trace.folding.spans import hits_around
from yax_nb._trace.forms.form import Kernel
from yax_nb._trace.frames import Action
from yax_nb._trace.frozen import frozen_weights
from yax_nb._trace.recording import Recording
from yax_nb._tree.dataflow import consumers, reached
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, is_module
from yax_nb._tree.primitives import PRODUCTS, REDUCTIONS
from yax_nb._tree.reading import plain_model_of
from yax_nb._tree.symbols import KeyPath, Symbol, path_text, starts_with

# By the place of the module that holds it and its kernel's first array: each adapter, and that module's selected calls.
_Chosen = dict[tuple[KeyPath, Symbol], tuple[Adapted, Candidate, list[Mox]]]

NAME = "lora"
_WHICH = (
    "A kernel is a matrix that reaches a matrix product or a convolution before it meets the data. An embedding counts "
    "where it is the only one, or is named in `kernels`. If a layer is given a changed kernel, as by a weight norm or "
    "a mask, select the module around it. Write any other adapter with `wrap`."
)


def checked(rank: Any, alpha: Any, kernels: Any) -> tuple[int, float | None, tuple[str, ...] | None]:
    """Checks the arguments of `lora` or `dora`, and returns them as the recipe keeps them."""
    if not is_count(rank):
        raise EditError(f"`rank` is an int of at least 1, not {rank!r}.")
    if alpha is not None and (not isinstance(alpha, numbers.Real) or not math.isfinite(alpha)):
        raise EditError(f"`alpha` is a number, not {alpha!r}.")
    names = tuple(kernels) if isinstance(kernels, Iterable) and not isinstance(kernels, str) else (kernels,)
    if kernels is not None and not (names and all(isinstance(name, str) for name in names)):
        raise EditError(f'`kernels` is a name or a list of names, such as ["query", "value"], not {kernels!r}.')
    return int(rank), None if alpha is None else float(alpha), None if kernels is None else names


class Adapting(Recipe):
    """A recipe that gives kernels an adapter of its `kind`."""

    kind: ClassVar[type[LoRA]]
    rank: int
    alpha: float | None = None
    kernels: tuple[str, ...] | None = None

    def actions(self, node: Expr, draft: Draft) -> Mapping[Expr, Action]:
        module = applied(require_holder(node, self.label), draft)
        found = selected_kernels(node, module, draft)
        targets = [(each, at) for each in self._chosen(module, found) for at in self._targets(module, each, draft)]
        if not targets and not is_beside_kernel(node, draft):
            raise EditError(f"{kind_of(node)} at {node.xpath} has no kernel for `{self.label}`. {_WHICH}")
        taken = found if self.kernels else [each for each, _ in targets]
        notice_others(self.label, module, [each.kernel for each in taken], _WHICH, draft)
        # The calls of one module share the adapter of each kernel.
        chosen: _Chosen = draft.collect(_limit_where_needed, dict)
        for each, at in targets:
            storage = Storage.of(at, draft)
            key = storage.place("params", storage.own_path(at._setting.path)), each.symbols[0]
            if key not in chosen:
                chosen[key] = self._adapter(at, each, draft), each, []
            form, _, calls = chosen[key]
            if (self.label, self.rank, self._alpha) != (form.label, form.rank, form.alpha):
                raise conflict(at, repr(self), repr(form.recipe))
            calls.append(at)
        return {}

    @property
    def _alpha(self) -> float:
        return float(self.rank) if self.alpha is None else self.alpha

    def _chosen(self, module: Mox, found: list[Candidate]) -> list[Candidate]:
        """Returns the candidates that `kernels` names. Without it, `but_tables` chooses."""
        if self.kernels is None or not found:
            return but_tables(found)
        texts = [path_text(_below(module, each.kernel) or each.kernel.path) for each in found]
        named = {
            name: [each for each, text in zip(found, texts) if f"/{name}/" in f"/{text}/"] for name in self.kernels
        }
        if missing := [name for name in named if not named[name]]:
            raise EditError(f"{module.xpath} has no kernel `{missing[0]}`. Its kernels are: {', '.join(texts)}.")
        return [each for each in found if any(each in some for some in named.values())]

    def _targets(self, module: Mox, found: Candidate, draft: Draft) -> list[Mox]:
        """Returns the calls that get the adapter: the selected one for a sole plain kernel, or else its holders."""
        kernel, holders = found.kernel, found.holders
        is_lifted = kernel.stack.axes and any(at._setting.transforms != module._setting.transforms for at in holders)
        is_plain = self.kind.is_linear and kernel.is_plain and not (kernel.is_table or found.stored_by or is_lifted)
        others = [each for each in but_tables(kernels_in(module, draft)) if each is not found]
        return [module] if not others and (is_plain or not holders) else list(holders)

    def _adapter(self, node: Mox, found: Candidate, draft: Draft) -> Adapted:
        """Makes the form of one kernel's adapter, and adds it and its new weights to the draft."""
        kernel = found.kernel
        if kernel.is_computed and not self.kind.is_linear:
            raise EditError(f"The model computes its kernel from the integers {kernel}. Use `lora` there.")
        is_normed = _is_normed(node, found, draft)
        if is_normed and not self.kind.is_linear:
            raise EditError(
                f"The model changes {kernel} before {node.xpath} gets it, as `nn.WeightNorm` does, so the lengths of "
                f"the stored columns are not those that `{self.label}` would scale. Use `lora` there."
            )
        storage = Storage.of(node, draft)
        if plain_model_of(node):
            owner, name = _in_pytree(node, found, draft)
        else:
            owner, name = storage.own_path(node._setting.path), self._name(node, found, draft)
        place = storage.place("params", (*owner, name))
        form = Adapted(self, kernel, self.kind, self.rank, self._alpha, owner, place, found.earlier)
        form.name, form.is_local = name, kernel.is_computed or (is_normed and _below(node, kernel) is not None)
        form.ignores_stops = _is_always_stopped(node, found, draft)
        if form.ignores_stops:
            warn(
                f"The model stops the gradient of {kernel} in all its products. Its adapter gets one all the same. To "
                "choose what trains, take that `stop_gradient` out of the model, and use `freeze` or `split`."
            )
        draft.note_added(node, (*owner, name))
        draft.taken_in(node).add((*node._setting.path, name))
        draft.add(fresh=[form])
        draft.add_form(form)
        return form

    def _name(self, node: Mox, found: Candidate, draft: Draft) -> str:
        """Returns a free name for the adapter: `lora`, or `lora_<kernel>` where several share a path."""
        path, kernel, owner = node._setting.path, found.kernel, Storage.of(node, draft).own_path(node._setting.path)
        is_adapted = any(isinstance(each.form, Adapted) and each.form.owner == owner for each in found.earlier)
        unread = draft.once(Recording.ignored_additions, draft.recording.ignored_additions)
        is_adapted |= (*path, NAME, "a") in unread  # by another Mox, whose weights were traced
        rivals = draft.once(Adapting, lambda: self._rivals(draft))[path, instance_of(node)[1]] | {kernel.path}
        own = _named_after(_below(node, kernel) or kernel.path)
        for name in [own] if len(rivals) > 1 else [NAME, own]:
            if not is_adapted and (*path, name) not in draft.taken_in(node):
                return name
        raise _adapted_already(kernel)

    def _rivals(self, draft: Draft) -> Mapping[tuple[KeyPath, Any], set[KeyPath]]:
        """Returns, for each path in each model, the kernels of the selection that would be adapted there."""
        rivals = defaultdict(set)
        for module in (node for node in draft.matches if isinstance(node, Mox) and is_module(node)):
            for found in but_tables(kernels_in(module, draft)):
                for at in self._targets(module, found, draft):
                    rivals[at._setting.path, instance_of(at)[1]].add(found.kernel.path)
        return rivals


def _named_after(path: KeyPath) -> str:
    return f"{NAME}_" + re.sub(r"\W", "_", path_text(path))


def _adapted_already(kernel: Kernel) -> EditError:
    return EditError(f"{kernel} has an adapter already. `merge` the first adapter, then add another.")


def _in_pytree(model: Mox, found: Candidate, draft: Draft) -> tuple[KeyPath, str]:
    """Returns where the adapter goes in a model with no modules, and its name: `lora` beside a sole kernel."""
    weights, path = paths.read(draft.arguments, Storage.of(model, draft).place("params", ())), found.kernel.paths[0]
    owner, below = adapter_home(weights, path)
    parents = draft.once((_in_pytree, model), lambda: Counter(x.kernel.paths[0][:-1] for x in kernels_in(model, draft)))
    name = NAME if len(below) == 1 and parents[path[:-1]] == 1 else _named_after(below)
    if paths.read(weights, (*owner, name)) is not None:
        raise _adapted_already(found.kernel)
    return owner, name


def _limit_where_needed(chosen: _Chosen, draft: Draft) -> Mapping[Expr, Action]:
    """Returns the actions that limit adapters to their calls. Most need none, and hold for every use of a kernel.

    An adapter is limited if it is on one use of a tied table or of a shared layer, in some iterations, or on a
    kernel that the model has normalised before.
    """
    actions: dict[Expr, Action] = {}
    for form, found, calls in chosen.values():
        kernel, outside = form.kernel, readers_outside(found.symbols, calls)
        prefix = kernel.path[: len(calls[0]._setting.path) - len(form.owner)]
        owners = {(*prefix, *path[:-1]) for path in kernel.paths}
        is_shared = any(
            outer._setting.path in owners for each in outside for outer in filter(is_module, each._ancestry)
        )
        is_exception = form.is_local or (outside and (kernel.is_table or is_shared))
        if is_exception or draft.is_gated or not draft.plan.edit.every_use:
            actions |= limit(form, calls, outside, draft)
        unselected = (each for each in outside if set(draft.matches).isdisjoint(each._ancestry))
        if kernel.is_table and (tied := next(unselected, None)) is not None:
            warn(
                f"{kernel} is also used outside the selection, {use_text(tied)}, which `{form.label}` does not adapt, "
                "so `merge` will refuse. To adapt both, select a module around them, with "
                f'`kernels="{kernel.path[-1]}"`.'
            )
    return actions


def _is_normed(node: Mox, found: Candidate, draft: Draft) -> bool:
    """Whether the module gets its kernel from a weight norm. An adapter goes in before any other change, as a mask."""
    readers = [reader for symbol in found.symbols for reader in readers_in(node._root)[symbol]]
    if found.kernel.is_plain or any(node in reader._ancestry for reader in readers):
        return False

    def following(step: Expr) -> list[Expr]:
        return [] if step.tag in PRODUCTS else [user for user in consumers(step) if user._is_primitive]

    norms = [step for step in reached(readers, following) if step.tag in REDUCTIONS]
    return any(node in step._ancestry for step in reached(norms, following)) or not draft.plan.edit.every_use


def _is_always_stopped(node: Mox, found: Candidate, draft: Draft) -> bool:
    """Whether the model's own code stops the kernel's gradient, in the same way in all its products."""
    if not any(use.track.stops for use in uses_of(node, draft).get(found.symbols[0], ())):
        return False
    uses = uses_of(node._root, draft)[found.symbols[0]]
    is_frozen = found.symbols[0] in draft.once(frozen_weights, lambda: frozen_weights(draft.modules))
    # Each `freeze` around the product accounts for one of the stops.
    freezes = [hit for hit in hits_around(uses[0].node) if is_frozen and hit.action.label == "freeze"]
    return len({use.track.stops for use in uses}) < 2 and uses[0].track.stops > len(freezes)


def _below(node: Mox, kernel: Kernel) -> KeyPath | None:
    """Returns the kernel's path from this module, or None if it lies elsewhere."""
    return kernel.path[len(node._setting.path) :] if starts_with(kernel.path, node._setting.path) else None
