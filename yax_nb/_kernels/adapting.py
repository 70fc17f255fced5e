"""The base of `lora` and `dora`: which kernels of a selected module get an adapter, and where that is kept."""

import math
import numbers
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from yax_nb._edit.anchors import conflict
from yax_nb._edit.contractions import params_of
from yax_nb._edit.draft import Draft, instance_of
from yax_nb._edit.records import Recipe, is_count, require_module
from yax_nb._edit.storage import Storage, is_update, readers_in, use_text
from yax_nb._errors import EditError, warn
from yax_nb._kernels.adapted import Adapted, KernelAdapter, LoRA
from yax_nb._kernels.adapters import Layout
from yax_nb._kernels.finding import (
    Found,
    Kernel,
    applied,
    but_tables,
    kernels_in,
    notice_others,
    uses_of,
    with_initialising,
)
from yax_nb._kernels.rounding import Rounding
from yax_nb._trace.folding.places import hits_around, hits_at
from yax_nb._trace.frames import Action
from yax_nb._trace.recording import Recording
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, is_module
from yax_nb._tree.symbols import KeyPath, path_text, starts_with

NAME = "lora"
_WHICH = (
    "A kernel is a matrix that reaches a matrix product or a convolution before it meets the data. An embedding counts "
    "where it is the only one, or is named in `kernels`. Inside a weight norm, select the module around it. Write any "
    "other adapter with `wrap`."
)


def checked(rank: Any, alpha: Any, kernels: Any) -> tuple[int, float | None, tuple[str, ...] | None]:
    if not is_count(rank):
        raise EditError(f"`rank` is an int of at least 1, not {rank!r}.")
    if alpha is not None and (not isinstance(alpha, numbers.Real) or not math.isfinite(alpha)):
        raise EditError(f"`alpha` is a number, not {alpha!r}.")
    names = tuple(kernels) if isinstance(kernels, Iterable) and not isinstance(kernels, str) else (kernels,)
    if kernels is not None and not (names and all(isinstance(name, str) for name in names)):
        raise EditError(f'`kernels` is a name or a list of names, such as ["query", "value"], not {kernels!r}.')
    return int(rank), None if alpha is None else float(alpha), None if kernels is None else names


class Adapting(Recipe):
    kind: ClassVar[type[LoRA]]
    rank: int
    alpha: float | None = None
    kernels: tuple[str, ...] | None = None

    def actions(self, node: Expr, draft: Draft) -> Mapping[Expr, Action]:
        module = applied(require_module(node, self.label), draft)
        found = kernels_in(module, draft)
        targets = [
            (each.kernel, at) for each in self._chosen(module, found) for at in self._targets(module, each, draft)
        ]
        if not targets:
            raise EditError(f"{kind_of(node)} at {node.xpath} has no kernel for `{self.label}`. {_WHICH}")
        taken = [each.kernel for each in found] if self.kernels else [kernel for kernel, _ in targets]
        notice_others(self.label, module, taken, _WHICH, draft)
        _notice_tied(self.label, module, [kernel for kernel, _ in targets if kernel.is_table], draft)
        return with_initialising({at: self._adapt(at, kernel, draft) for kernel, at in targets}, draft)

    def _chosen(self, module: Mox, found: list[Found]) -> list[Found]:
        if self.kernels is None or not found:
            return but_tables(found)
        texts = [path_text(_below(module, each.kernel) or each.kernel.path) for each in found]
        named = {
            name: [each for each, text in zip(found, texts) if f"/{name}/" in f"/{text}/"] for name in self.kernels
        }
        for name in (name for name in named if not named[name]):
            raise EditError(f"{module.xpath} has no kernel `{name}`. Its kernels are: {', '.join(texts)}.")
        return [each for each in found if any(each in some for some in named.values())]

    def _targets(self, module: Mox, found: Found, draft: Draft) -> list[Mox]:
        """A sole plain kernel is adapted at the selected module, and any other at the module that holds it."""
        kernel, holders = found.kernel, found.holders
        is_lifted = kernel.stack.axes and any(at._setting.transforms != module._setting.transforms for at in holders)
        is_plain = self.kind.is_linear and kernel.is_plain and not (kernel.is_table or found.is_stored or is_lifted)
        others = [each for each in but_tables(kernels_in(module, draft)) if each is not found]
        return [module] if not others and (is_plain or not holders) else holders

    def _adapt(self, node: Mox, kernel: Kernel, draft: Draft) -> Adapted:
        alpha = float(self.rank) if self.alpha is None else self.alpha
        action = draft.once((Adapted, instance_of(node)), lambda: Adapted(self.label, self.rank, alpha))
        if (action.label, action.size, action.alpha) != (self.label, self.rank, alpha):
            raise conflict(
                node, f"{self.label}({self.rank}, {alpha})", f"{action.label}({action.size}, {action.alpha})"
            )
        if any(other.path == kernel.path for other in action.kernels):
            return action
        if kernel.is_computed and not self.kind.is_linear:
            raise EditError(f"The model computes its kernel from the integers {kernel}. Use `lora` there.")
        if not (
            self.kind.is_linear or kernel.is_plain or any(node in each._ancestry for each in _readers(node, kernel))
        ):
            raise EditError(
                f"The model changes {kernel} before {node.xpath} gets it, as `nn.WeightNorm` does, so the lengths of "
                f"the stored columns are not those that `{self.label}` would scale. Use `lora` there."
            )
        storage, name = Storage.of(node, draft), self._name(node, kernel, draft)
        path = (*storage.own_path(node._setting.path), name)
        place = storage.place("params", path)
        earlier = [each.rounded(kernel) for hit in hits_around(node) if isinstance(each := hit.action, Rounding)]
        adapter = KernelAdapter(
            self.kind,
            kernel,
            Layout.of(kernel, self.rank),
            name,
            _below(node, kernel),
            place,
            earlier,
            _is_stopped_alike(node, kernel, draft),
        )
        draft.note_added(node, path)
        draft.taken_in(node).add((*node._setting.path, name))
        draft.plan.fresh.append(adapter)
        action.adapters.append(adapter)
        return action

    def _name(self, node: Mox, kernel: Kernel, draft: Draft) -> str:
        """`lora`, or with the kernel's name where several share a path."""
        path, earlier = node._setting.path, (hit.action.ungated for hit in hits_at(node))
        is_adapted = any(k.path == kernel.path for each in earlier if isinstance(each, Adapted) for k in each.kernels)
        unread = draft.once(Recording.ignored_additions, draft.recording.ignored_additions)
        is_adapted |= (*path, NAME, "a") in unread  # by another Mox, whose weights were traced
        rivals = draft.once(Adapting, lambda: self._rivals(draft))[path, instance_of(node)[1]] | {kernel.path}
        own = f"{NAME}_" + re.sub(r"\W", "_", path_text(_below(node, kernel) or kernel.path))
        for name in () if is_adapted else (own,) if len(rivals) > 1 else (NAME, own):
            if (*path, name) not in draft.taken_in(node):
                return name
        raise EditError(f"{kernel} has an adapter already. `merge` the first adapter, then add another.")

    def _rivals(self, draft: Draft) -> Mapping[tuple[KeyPath, Any], set[KeyPath]]:
        """For each path in each model, the kernels of the selection that would be adapted there."""
        rivals = defaultdict(set)
        for module in (node for node in draft.matches if isinstance(node, Mox) and is_module(node)):
            for found in but_tables(kernels_in(module, draft)):
                for at in self._targets(module, found, draft):
                    rivals[at._setting.path, instance_of(at)[1]].add(found.kernel.path)
        return rivals


def _notice_tied(label: str, module: Mox, tables: list[Kernel], draft: Draft) -> None:
    selected = draft.once(_notice_tied, lambda: set(draft.matches))
    for table in tables:
        readers = (reader for reader in _readers(module, table) if not is_update(reader))
        if outside := next((reader for reader in readers if selected.isdisjoint(reader._ancestry)), None):
            warn(
                f"{table} is also used outside the selection, {use_text(outside)}, which `{label}` does not adapt, so "
                f'`merge` will refuse. To adapt both, select a module around them, with `kernels="{table.path[-1]}"`.'
            )


def _readers(node: Mox, kernel: Kernel) -> Iterable[Expr]:
    """In the whole trace, the nodes that compute with one of the module's kernels as it is stored."""
    stored = (symbol for symbol, weight in params_of(node).items() if starts_with(weight.path, kernel.path))
    return (reader for symbol in stored for reader in readers_in(node._root)[symbol])


def _is_stopped_alike(node: Mox, kernel: Kernel, draft: Draft) -> bool:
    stored = [symbol for symbol, weight in params_of(node).items() if weight.path == kernel.path]
    if not any(use.track.stops for symbol in stored for use in uses_of(node, draft).by_kernel.get(symbol, ())):
        return False
    uses = uses_of(node._root, draft).by_kernel
    return len({use.track.stops for symbol in stored for use in uses.get(symbol, ())}) < 2


def _below(node: Mox, kernel: Kernel) -> KeyPath | None:
    return kernel.path[len(node._setting.path) :] if starts_with(kernel.path, node._setting.path) else None
