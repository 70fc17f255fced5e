"""Where a model's weights are among the arguments of the traced call, and how they are stacked and sharded."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from yax_nb._edit import trees
from yax_nb._edit.draft import Draft
from yax_nb._errors import EditError
from yax_nb._trace.pytrees import is_stateful
from yax_nb._trace.variables import VIEWS, Carried, View
from yax_nb._tree.nodes import Expr, Mox, walk
from yax_nb._tree.symbols import KeyPath, Weight, origin_of, shape_of


def root_of(weight: Weight, prefix: KeyPath) -> KeyPath | None:
    """The place of the weight's collection, if the function passes the weight on under its own path."""
    path, argument = weight.path[len(prefix) :], weight.argument or ()
    starts = range(len(argument) - len(path), 0, -1)
    return next((argument[:start] for start in starts if argument[start : start + len(path)] == path), None)


def collection_roots(carried: Carried) -> dict[str, KeyPath]:
    assert carried.frame.model is not None
    roots: dict[str, KeyPath] = {}
    for weight, _ in carried.views:
        if weight.collection not in roots and (root := root_of(weight, carried.frame.model.prefix)):
            roots[weight.collection] = root
    return roots


class Storage:
    """The variables of the model that a module node belongs to."""

    def __init__(self, node: Mox, draft: Draft) -> None:
        self.node, self.draft, self.carried = node, draft, node._variables.model
        self.model = node._place.frame.model
        self.roots = collection_roots(self.carried)
        places = {(weight.collection, root_of(weight, self.model.prefix)) for weight, _ in self.carried.views}
        self.is_scattered = any(root and root != self.roots[collection] for collection, root in places)

    @staticmethod
    def of(node: Mox, draft: Draft) -> "Storage":
        return draft.once(node._variables.model, lambda: Storage(node, draft))

    def own_path(self, path: KeyPath) -> KeyPath:
        """A node's path without the modules that the model runs in."""
        return path[len(self.model.prefix) :]

    def can_change(self) -> bool:
        if self.model.framework == "nnx":
            return self.model.location is not None
        root = next(iter(self.roots.values()), ())
        holders = (trees.read(self.draft.arguments, root[:length]) for length in range(1, len(root) + 1))
        return bool(root) and not self.is_scattered and not any(map(is_stateful, holders))

    def is_made(self, collection: str) -> bool:
        """Whether the function makes this collection itself, as a decoding loop makes its cache."""
        return (
            self.model.framework == "linen"
            and self.can_change()
            and collection != "params"
            and not self._root(collection)
        )

    def place(self, collection: str, path: KeyPath) -> KeyPath:
        """Where a variable or a module goes among the arguments."""
        if self.model.framework == "nnx" and self.model.location is not None:
            return (*self.model.location, *path)
        if self.can_change():
            if root := self._root(collection):
                return (*root, *path)
            raise EditError(
                f"The edit adds a `{collection}` collection, but the traced function takes bare "
                f"{' and '.join(self.roots)}. Trace a function that takes all the variables, such as `model.apply`."
            )
        if not self.carried.views and self.model.framework == "linen":
            empty = [name for name, value in self.draft.arguments.items() if value == {} or value == {"params": {}}]
            if empty:
                return (empty[0], collection, *path)
        raise self._refusal()

    def _root(self, collection: str) -> KeyPath | None:
        """Where the collection is, or would go beside the others."""
        holders = (root[:-1] for name, root in self.roots.items() if len(root) > 1 and root[-1] == name)
        beside = ((*holder, collection) for holder in holders if isinstance(self._read(holder), Mapping))
        return self.roots.get(collection) or next(beside, None)

    def _read(self, path: KeyPath) -> Any:
        return trees.read(self.draft.arguments, path)

    def _refusal(self) -> EditError:
        start = f"The edit changes the weights of {self.node.xpath}, but"
        weights = [view.weight for view in self.carried.views]
        if not weights or any(weight.symbol in self.draft.recording.consts for weight in weights):
            return EditError(
                f"{start} the traced function closes over them. Pass them as an argument: "
                "`make_mox(model.apply)(variables, x)`, or `make_mox(lambda variables, x: ...)(variables, x)`."
            )
        if self.is_scattered:
            return EditError(
                f"{start} the traced function puts them together from several dicts. Trace a function that takes "
                "them as one, and use `split` and `join` around the edited Mox."
            )
        if self.roots or self.model.framework == "nnx":
            return EditError(
                f"{start} a bridge between Linen and NNX keeps them. Use a replacement without weights, "
                "or trace and edit the wrapped model by itself."
            )
        return EditError(
            f"{start} they are computed, or borrowed from another module (as a tied output layer's are), so they "
            "have no place of their own. Leave that node out of the selection."
        )


class Stack(NamedTuple):
    """The axes that scan and vmap add to a weight."""

    axes: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()

    @classmethod
    def of(cls, view: View) -> "Stack":
        axes, shape = view.stack_axes or (), shape_of(view.weight.symbol.value)
        return cls(axes, tuple(shape[axis] for axis in axes))

    def insert(self, inner: Sequence[Any], outer: Sequence[Any]) -> tuple[Any, ...]:
        """A shape, or anything else with an entry for each axis, with the stack's entries in their places."""
        merged = list(inner)
        for axis, item in zip(self.axes, outer):
            merged.insert(axis, item)
        return tuple(merged)

    def places(self, rank: int) -> tuple[int, ...]:
        """The stack's axes in an array that has `rank` more."""
        return tuple(min(axis, rank + index) for index, axis in enumerate(self.axes))


def views_of(node: Mox) -> Iterator[View]:
    """How the module's code sees the weights at and below it, its own first."""
    holdings = node._variables
    yield from holdings.own.views if holdings.own else ()
    yield from holdings.model.by_module.get(holdings.path, ())


def stack_around(node: Expr) -> Stack:
    """How the weights of the nearest modules under the same scans and vmaps are stacked."""
    lifts = _lifts(node)
    for outer in (node, *reversed(node._ancestry)):
        if not lifts or _lifts(outer) != lifts:
            break
        for near in walk(outer):
            if isinstance(near, Mox) and _lifts(near) == lifts:
                path = near._setting.path
                own = (view for view in views_of(near) if view.weight.path[:-1] == path)
                if view := next((view for view in own if view.weight.collection == "params"), None):
                    return Stack.of(view)
    return Stack()


def _lifts(node: Expr) -> list[str]:
    return [name for name in node._setting.transforms if name in ("scan", "vmap")]


def mirrors(draft: Draft, root: KeyPath) -> list[KeyPath]:
    """The other parts of the arguments that are shaped like the weights at `root`: an optimiser's moments."""
    signature = draft.recording.signature
    weights = {weight.argument for weight in draft.recording.mox._held()}
    shapes = {path: shape_of(aval) for path, aval in zip(signature.paths, signature.avals)}
    below = {path[len(root) :]: shape for path, shape in shapes.items() if path[: len(root)] == root}
    if not below:
        return []
    first = next(iter(below))
    starts = (path[: -len(first)] for path in shapes if path[-len(first) :] == first and path not in weights)
    return [start for start in starts if all(shapes.get(start + path) == shape for path, shape in below.items())]


def stored_operands(node: Expr) -> list[Any]:
    """The stored arrays that a primitive computes with, through any views of them."""
    if node.children or node._place.frame or node.tag in VIEWS:
        return []
    return [origin.stored for origin in map(origin_of, node.arguments) if origin]
