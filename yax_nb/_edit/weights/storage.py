"""Where a model's weights are among the arguments of the traced call, and how they are stacked and sharded.

A weight has a path in its model, such as `("Dense_0", "kernel")`, and a place among the arguments, such as `(0,
"params", "Dense_0", "kernel")`. An edit thinks in paths, and `migrate` needs places. `Storage` translates.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from yax_nb._edit.draft import Draft
from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.objects import ObjectFramework
from yax_nb._frameworks.placement import Stack
from yax_nb._frameworks.registry import is_object
from yax_nb._trace.folding.spans import holdings_of, is_in_model, module_frame
from yax_nb._trace.folding.variables import Carried, WeightView
from yax_nb._trace.recording import Recording, recording_of
from yax_nb._trace.tables import grouped
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, is_module, kept_on_node, walk
from yax_nb._tree.primitives import PRODUCTS, VIEWS
from yax_nb._tree.symbols import KeyPath, Symbol, Weight, origin_of, shape_of, starts_with


def root_of(weight: Weight, prefix: KeyPath) -> KeyPath | None:
    """Returns the place of the weight's collection, if the function passes the weight on under its own path."""
    path, argument = weight.path[len(prefix) :], weight.argument or ()
    starts = range(len(argument) - len(path), 0, -1)
    return next((argument[:start] for start in starts if argument[start : start + len(path)] == path), None)


def collection_roots(carried: Carried) -> dict[str, KeyPath]:
    """Returns the place of each of a model's collections among the arguments."""
    roots: dict[str, KeyPath] = {}
    for weight, _ in carried.views:
        if weight.collection not in roots and (root := root_of(weight, carried.frame.model.prefix)):
            roots[weight.collection] = root
    return roots


class Storage:
    """Knows where the variables of one model are among the arguments, and where new ones would go."""

    def __init__(self, node: Mox, draft: Draft) -> None:
        self.node, self.draft, self.carried = node, draft, holdings_of(node).model
        self.model = module_frame(node).model
        self.roots = collection_roots(self.carried)
        places = {(weight.collection, root_of(weight, self.model.prefix)) for weight, _ in self.carried.views}
        # Whether the function puts one collection together from several places.
        self.is_scattered = any(root and root != self.roots[collection] for collection, root in places)

    @staticmethod
    def of(node: Mox, draft: Draft) -> "Storage":
        """Returns the storage of the model that a module node belongs to."""
        return draft.once(holdings_of(node).model, lambda: Storage(node, draft))

    @staticmethod
    def holder(weight: Weight, draft: Draft) -> KeyPath | None:
        """Returns the place of a weight's box or variable among the arguments, or else its own. None if it has none."""
        return weight.argument and paths.holder_path(draft.arguments, weight.argument)

    def own_path(self, path: KeyPath) -> KeyPath:
        """Returns a node's path without the modules that the model runs in."""
        return path[len(self.model.prefix) :]

    def can_change(self) -> bool:
        """Whether the model's weights lie together among the arguments, so that an edit can add or drop some."""
        if self.model.location is not None:
            return True
        root = next(iter(self.roots.values()), ())
        holders = (paths.read(self.draft.arguments, root[:length]) for length in range(1, len(root) + 1))
        return bool(root) and not self.is_scattered and not any(map(is_object, holders))

    def is_made(self, collection: str) -> bool:
        """Whether the function makes this collection itself, as a decoding loop makes its cache."""
        return (
            self.model.framework.declares_weights
            and self.can_change()
            and collection != "params"
            and not self._root(collection)
        )

    def place(self, collection: str, path: KeyPath) -> KeyPath:
        """Returns where a variable or a module goes among the arguments, or raises if it can go nowhere."""
        if self.model.location is not None:
            return (*self.model.location, *path)
        if self.can_change():
            if root := self._root(collection):
                return (*root, *path)
            raise EditError(
                f"The edit adds a `{collection}` collection, but the traced function takes bare "
                f"{' and '.join(self.roots)}. Trace a function that takes all the variables, such as `model.apply`."
            )
        # A model that had no weights gets them in an empty dict, if the call has one.
        if not self.carried.views:
            empty = [name for name, value in self.draft.arguments.items() if value == {} or value == {"params": {}}]
            if empty:
                return (empty[0], collection, *path)
        raise self.refusal()

    def has_place(self, weight: Weight) -> bool:
        """Whether a weight is passed for this very path, and is not borrowed or computed."""
        if weight.argument is None or not self.can_change():
            return False
        return self.model.location is not None or root_of(weight, self.model.prefix) is not None

    def _root(self, collection: str) -> KeyPath | None:
        """Returns the place of the collection, or that which it would get beside the others."""
        holders = (root[:-1] for name, root in self.roots.items() if len(root) > 1 and root[-1] == name)
        beside = ((*at, collection) for at in holders if isinstance(paths.read(self.draft.arguments, at), Mapping))
        return self.roots.get(collection) or next(beside, None)

    def refusal(self) -> EditError:
        """Returns the error that says why this model's weights cannot be changed."""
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
        if isinstance(self.model.framework, ObjectFramework) and not self.roots:
            return EditError(
                f"{start} the function builds the model from arrays that it does not take by their own paths, as in a "
                "flat list. So edit a trace of the model itself, and build the function on that model, migrated."
            )
        if self.roots:
            return EditError(
                f"{start} a bridge between two frameworks keeps them. Use a replacement without weights, "
                "or trace and edit the wrapped model by itself."
            )
        layers = (each for each in walk(self.node._root) if is_module(each) and each.weights)
        leaves = (each for each in layers if not any(map(is_module, each.children)))
        kinds = {kind_of(each) for each in leaves if any(step.tag in PRODUCTS for step in each.children)}
        kinds.discard(kind_of(self.node))
        others = f" The other layers with a kernel are `{', '.join(sorted(kinds))}`." if kinds else ""
        return EditError(
            f"{start} they are computed, or borrowed from another module (as a tied output layer's are), so they "
            f"have no place of their own. Leave that node out of the selection.{others}"
        )


def stack_of(view: WeightView) -> Stack:
    """Returns the axes along which a scan or a `vmap` has stacked the weight, with their sizes."""
    axes, shape = view.stack_axes or (), shape_of(view.weight.symbol.value)
    return Stack(axes, tuple(shape[axis] for axis in axes))


def views_of(node: Mox) -> Iterator[WeightView]:
    """Yields how the module's code sees the weights at and below it, its own first."""
    holdings = holdings_of(node)
    yield from holdings.own.views if holdings.own else ()
    yield from holdings.model.by_module.get(holdings.path, ())


def stack_around(node: Expr) -> Stack:
    """Returns how the weights of the nearest modules under the same scans and vmaps are stacked."""
    lifts = lifts_of(node)
    for outer in (node, *reversed(node._ancestry)):
        if not lifts or lifts_of(outer) != lifts:
            break
        for near in walk(outer):
            if isinstance(near, Mox) and lifts_of(near) == lifts:
                path = near._setting.path
                own = (view for view in views_of(near) if view.weight.path[:-1] == path)
                if view := next((view for view in own if view.weight.collection == "params"), None):
                    return stack_of(view)
    return Stack()


def lifts_of(node: Expr) -> list[str]:
    """Returns the transforms around a node that may stack its weights."""
    return [name for name in node._setting.transforms if name in ("scan", "vmap")]


def outermost_calls(recording: Recording) -> list[Carried]:
    """Returns the variables of each call of a whole model in the trace."""
    return [carried for carried in recording.carried if carried.frame.top is carried.frame]


def mirrors_of(recording: Recording) -> dict[KeyPath, KeyPath]:
    """Maps the place of each of an optimiser's moments to that of its params, since both must change together.

    A model that is a mutable object has no mirrors.
    """
    calls = (
        each for each in outermost_calls(recording) if not (recording.signature.objects and each.frame.model.location)
    )
    roots = {each.frame.model.location or collection_roots(each).get("params") for each in calls}
    return {mirror: root for root in filter(None, roots) for mirror in _mirrors(recording, root)}


def _mirrors(recording: Recording, root: KeyPath) -> list[KeyPath]:
    """Returns the other parts of the arguments that are shaped like the weights at `root`: an optimiser's moments."""
    signature = recording.signature
    weights = {weight.argument for weight in recording.mox._held()}
    shapes = {path: shape_of(aval) for path, aval in zip(signature.paths, signature.avals)}
    below = {path[len(root) :]: shape for path, shape in shapes.items() if starts_with(path, root)}
    if not below:
        return []
    first = next(iter(below))
    starts = (path[: -len(first)] for path in shapes if path[-len(first) :] == first and path not in weights)
    return [start for start in starts if all(shapes.get(start + path) == shape for path, shape in below.items())]


def is_view(node: Expr) -> bool:
    """Whether a primitive gives its operand in another layout or dtype, or a layer of it."""
    return node.tag in VIEWS and (node.tag != "dynamic_slice" or getattr(node.outputs[0], "_origin", None) is not None)


def stored_operands(node: Expr) -> list[Any]:
    """Returns the stored arrays that a primitive computes with, or the root returns, through any views of them."""
    if isinstance(node, Mox) and node.parent is None and node._recording:
        return recording_of(node).returned
    if not node._is_primitive or is_view(node):
        return []
    return [origin.stored for origin in map(origin_of, node.arguments) if origin]


@kept_on_node
def readers_in(root: Expr) -> Mapping[Symbol, list[Expr]]:
    """Returns for each stored array the nodes of the forward pass that have it among their `stored_operands`."""
    forward = (node for node in walk(root) if node._setting.phase == "forward")
    return grouped((symbol, node) for node in forward for symbol in stored_operands(node))


def use_text(reader: Expr) -> str:
    return f"at {reader.xpath}" if reader.parent else "in what the function returns"


@kept_on_node
def _is_training_step(root: Expr) -> bool:
    """Whether it differentiates its modules. A gradient that a module takes, as of an energy, is that module's work."""
    backward = (node for node in walk(root) if node._setting.phase == "backward")
    return any(
        not any(is_module(outer) for outer in node._ancestry if outer._setting.phase == "forward") for node in backward
    )


def is_update(node: Expr) -> bool:
    """Whether it is the optimiser's part of a training step: in no module, and not in the loss."""
    return not is_in_model(node) and _is_training_step(node._root)
