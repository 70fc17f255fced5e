"""A module as the replacement: in the place of another module, or of an equation."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import flax.linen as nn
import jax

from yax_nb._edit.anchors import conflict, instance_of
from yax_nb._edit.contractions import is_adapter
from yax_nb._edit.draft import Draft, Replacement
from yax_nb._edit.storage import Storage, stack_around, stored_operands
from yax_nb._errors import EditError, warn
from yax_nb._trace.actions import Action, Visit
from yax_nb._trace.fields import linen_fields
from yax_nb._trace.hosts import Args, Host, Kwargs
from yax_nb._trace.linen import user_class
from yax_nb._trace.regions import positions
from yax_nb._tree.attributes import plain
from yax_nb._tree.nodes import Expr, Mox, walk
from yax_nb._tree.symbols import path_text, shape_of

# A replacement that has no such modes is not told which one the model is in.
MODE_KEYWORDS = frozenset({"deterministic", "train", "training", "use_running_average"})
_MODE_FIELDS = frozenset({"deterministic", "use_running_average"})

Adapt = Callable[[Visit], tuple[Args, Kwargs]]


def fitted(fn: Any, visit: Visit, args: Args, kwargs: Kwargs, where: str) -> Kwargs:
    """The keywords with which `fn` can stand in for a call."""
    try:
        signature = inspect.signature(fn)
    except ValueError:  # a builtin
        return kwargs
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        withheld = (kwargs.keys() & MODE_KEYWORDS) - signature.parameters.keys()
        if withheld and (own := (signature.parameters.keys() & MODE_KEYWORDS) - kwargs.keys()):
            raise EditError(
                f"At {where}, the model passes `{min(withheld)}=`, and `{visit.entry.action.label}` calls its mode "
                f"`{min(own)}`, which would stay as it is. Give it a `{min(withheld)}` parameter."
            )
        kwargs = {name: value for name, value in kwargs.items() if name not in withheld}
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        given = ", ".join([f"{len(args)} positional argument(s)", *(f"{name}=" for name in kwargs)])
        raise EditError(
            f"At {where}, `{visit.entry.action.label}` is called with {given}, and does not take that ({error}). "
            "Give it the same parameters as what it replaces, or add `*args, **kwargs`."
        ) from None
    return kwargs


def place_text(visit: Visit) -> str:
    return path_text(visit.frame.path) or "the top level"


class NewModule(Replacement):
    def __init__(self, module: Any, name: str | None, method: str | None = None, adapt: Adapt | None = None) -> None:
        self.module, self.name, self.method, self.adapt = module, name, method, adapt
        self.framework = "linen" if isinstance(module, nn.Module) else "nnx"
        self.label = user_class(type(module)).__name__

    @cached_property
    def outline(self) -> Any:
        """Equal for modules that a rule has built alike."""
        if self.framework == "linen":
            return self.label, plain(list(linen_fields(self.module).values()))
        return self.label, list(map(shape_of, jax.tree.leaves(self.module)))

    def plan(self, node: Expr, draft: Draft) -> Action:
        owner = next((n for n in (node, *reversed(node._ancestry)) if isinstance(n, Mox)), None)
        if owner is None or owner.is_ephemeral:
            raise EditError(
                f"{node.xpath} is in no module, so a {self.label} in its place would have nowhere to keep "
                "its variables. Replace it with a function: `call(fn)`."
            )
        framework = owner._place.frame.model.framework
        if framework != self.framework:
            bridge = "ToLinen(cls, args=...)" if framework == "linen" else "ToNNX(module).lazy_init(x)"
            raise EditError(
                f"{node.xpath} is part of a {_NAMES[framework]} model, and {self.label} is a "
                f"{_NAMES[self.framework]} module. Use one of the model's own kind, or `nnx.bridge.{bridge}`."
            )
        if node is owner:
            action = draft.once((NewModule, instance_of(owner)), lambda: self._for_module(owner, draft))
            if not isinstance(action, _InPlaceOfModule) or action.new.outline != self.outline:
                raise conflict(node, self.label, action.label)
            return action
        return self._for_equation(node, owner, draft)

    def _for_module(self, node: Mox, draft: Draft) -> Action:
        storage, path = Storage.of(node, draft), node._setting.path
        own, name = storage.own_path(path), node.name
        sharers = draft.once("types by path", lambda: _types_by_path(draft))[storage.model, path]
        if len(sharers) > 1:
            raise EditError(
                f"{node.xpath} shares its scope with another module, so their variables cannot be told apart. "
                "Replace the modules inside it."
            )
        if self.name and own and (*path[:-1], self.name) not in draft.taken and self.framework == "linen":
            name = self.name
            draft.taken.add((*path[:-1], name))
        if self.framework == "linen" and not node._place.frame.top.initializes:
            collections = {weight.collection for weight in node._held() if not storage.is_made(weight.collection)}
            draft.edit.dropped += [storage.place(collection, own) for collection in sorted(collections)]
        if self.framework == "nnx":
            self._notice_mode(node)
        self._add_weights(node, node, (*own[:-1], name) if name != node.name else own, draft)
        return _InPlaceOfModule(self, name)

    def _notice_mode(self, node: Mox) -> None:
        """An NNX module keeps its own mode, whichever the model is in."""
        from yax_nb._trace.nnx_graph import modes

        traced = {each.params[name] for each in walk(node._root) for name in _MODE_FIELDS & each.params.keys()}
        if traced == {True} and False in modes(self.module, _MODE_FIELDS):
            warn(
                f"The model is evaluating, and the new {self.label} at {node.xpath} is in training mode. "
                "Call `.eval()` on it first, or on what `migrate` returns."
            )

    def _for_equation(self, node: Expr, owner: Mox, draft: Draft) -> Action:
        place = node._place
        if place.frame or place.context.owner.kind == "edit" or place.address != owner._place.address:
            raise EditError(
                f"{node.xpath} lies in a transform or an earlier edit within its module, where a {self.label} "
                "cannot declare variables. Replace it with a function, or replace the module that holds it."
            )
        known = draft.once("positions", lambda: {n: position for n, _, position in positions(iter(draft.nodes))})

        def add() -> Action:
            path = owner._setting.path
            names = (f"{self.label}_{index}" for index in range(len(draft.taken) + 1))
            name = next(name for name in (self.name, *names) if name and (*path, name) not in draft.taken)
            draft.taken.add((*path, name))
            self._add_weights(node, owner, (*Storage.of(owner, draft).own_path(path), name), draft)
            return _InPlaceOfEquation(self, name)

        return draft.once((instance_of(owner), owner.entrypoint, known[node]), add)

    def _add_weights(self, node: Expr, owner: Mox, path: Any, draft: Draft) -> None:
        draft.note_added(owner, path)
        if self.framework == "linen":
            draft.new_modules.append((owner, path))
        else:
            from yax_nb._edit.nnx_weights import ModuleCopy

            place = Storage.of(owner, draft).place("params", path)
            edits: list[Any] = [*draft.recording.foreign_edits, *draft.recording.program.edits, draft.edit]
            number = sum(len(edit.fresh) for edit in edits)
            draft.edit.fresh.append(ModuleCopy([place], self.module, stack_around(node), number))

    def arguments(self, visit: Visit, method: Any) -> tuple[Args, Kwargs]:
        args, kwargs = self.adapt(visit) if self.adapt else (visit.args, visit.kwargs)
        return args, fitted(method, visit, args, kwargs, place_text(visit))


def _types_by_path(draft: Draft) -> dict[Any, set[type | None]]:
    types = defaultdict(set)
    for node in draft.nodes[1:]:
        if isinstance(node, Mox):
            types[node._place.frame.model, node._setting.path].add(node.module_ty)
    return types


_NAMES = {"linen": "Linen", "nnx": "NNX"}


class _InPlaceOfModule(Action):
    renews = for_instance = drops_setup = adapts = True

    def __init__(self, new: NewModule, name: str | None) -> None:
        self.new, self.name, self.label = new, name, new.label

    def rebuild(self, host: Host) -> Host:
        return host.replaced(self.new.module, self.name, self.new.method or host.method)

    def run(self, visit: Visit) -> Any:
        args, kwargs = self.new.arguments(visit, getattr(self.new.module, visit.host.method))
        return visit.original(*args, **kwargs)


class _InPlaceOfEquation(Action):
    replaces = stands_alone = True

    def __init__(self, new: NewModule, name: str) -> None:
        self.new, self.name, self.label = new, name, new.label

    def run(self, visit: Visit) -> Any:
        method = self.new.method or "__call__"
        args, kwargs = self.new.arguments(visit, getattr(self.new.module, method))
        return getattr(visit.host.child(self.new.module, self.name), method)(*args, **kwargs)


class WithoutSetup(Action):
    """For a module that never runs and whose weights are gone."""

    for_instance = drops_setup = True


def require_unshared(planned: dict[Expr, Action], draft: Draft) -> None:
    """Linen stores a shared module under its first holder, and a new holder would take it along."""
    renewed = {(n._place.frame.model, n._setting.path): n for n, action in planned.items() if action.renews}
    for node in draft.nodes if renewed else ():
        frame, path = node._place.frame, node._setting.path
        if frame and frame.model and frame.model.framework == "linen" and node.weights:
            holder = next(filter(None, (renewed.get((frame.model, path[:n])) for n in range(len(path)))), None)
            if holder and not any(outer in planned and planned[outer].renews for outer in node._ancestry):
                raise EditError(
                    f"{holder.xpath} holds the weights of {node.xpath}, which is also called from elsewhere, and "
                    "they would be lost. Replace the other modules inside it, or use `wrap`."
                )


def drop_unused(planned: dict[Expr, Action], draft: Draft) -> list[Mox]:
    """Drops the weights of the modules that functions replace, unless something else needs them."""
    gone = {n for n, action in planned.items() if action.replaces and isinstance(n, Mox) and n._held()}
    gone = {n for n in gone if not is_adapter(n)}  # its owner still reads it
    if not gone:
        return []
    inside = {below for node in gone for below in walk(node)}
    outside = [node for node in draft.nodes if node not in inside]
    used = {symbol for node in outside for symbol in stored_operands(node)}
    called = {node._setting.path[:n] for node in outside for n in range(len(node._setting.path) + 1)}
    emptied = []
    for node in gone:
        storage, weights = Storage.of(node, draft), [w for w in node._held() if w.collection != "rngs"]
        if node._setting.path not in called and storage.can_change() and not any(w.symbol in used for w in weights):
            given = (w for w in weights if not storage.is_made(w.collection))
            places = (storage.place(w.collection, storage.own_path(w.path)) for w in given)
            draft.edit.dropped += places
            emptied.append(node)
    return emptied
