"""An edit in the making, and the finished edit with its changes to the weights."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

from yax_nb._errors import EditError, warn
from yax_nb._query.selection import select
from yax_nb._trace.actions import Action, Edit, Name
from yax_nb._trace.arguments import Signature
from yax_nb._trace.recording import Recording
from yax_nb._trace.regions import positions
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, walk
from yax_nb._tree.symbols import KeyPath

T = TypeVar("T")


class Fresh(Protocol):
    """Weights that an edit adds."""

    @property
    def paths(self) -> list[KeyPath]:
        """Where they go among the arguments of the traced call."""

    def make(self, read: Callable[[KeyPath], Any], key: Any) -> list[Any]:
        """A value for each path, abstract if `key` is None. `read` gives the weights that exist."""


@dataclass(eq=False)
class Substitution(Edit):
    before: Signature | None = None
    query: Any = None
    dropped: list[KeyPath] = field(default_factory=list)
    kept_empty: set[KeyPath] = field(default_factory=set)  # the dicts that it empties, but the function reads
    fresh: list[Fresh] = field(default_factory=list)
    mirrors: dict[KeyPath, KeyPath] = field(default_factory=dict)  # an optimiser's moments -> their params
    # Of new modules and weights, in their model. By that model's family and outermost call.
    added_paths: dict[tuple[Hashable, Hashable], set[KeyPath]] = field(default_factory=dict)
    vacated: set[KeyPath] = field(default_factory=set)  # of the modules that it took out, where it still applies
    needs_same_trips: bool = False  # it was made for scans of the traced lengths
    by_call: bool = False  # some anchor counts calls from the root of the trace

    def review(self, base: Recording, other: Recording, may_miss: bool = False) -> None:
        name = "An edit" if self.query is None else f"The edit of {getattr(self.query, 'text', self.query)}"
        if self._is_hit(base) and not self._is_hit(other) and not may_miss:
            raise EditError(
                f"{name} matches nothing in this call: none of the nodes that it was made for runs. "
                "Trace this call with `make_mox`, and edit that Mox."
            )
        if self.needs_same_trips and self._trips(base) != self._trips(other):
            raise EditError(
                f"{name} goes by scan iteration, and in this call the scan has another length. "
                "Trace this call with `make_mox`, and edit that Mox."
            )
        if self.query is not None:
            known = self._unedited(base)
            more = [node for key, node in self._unedited(other).items() if key not in known]
            if more:
                message = (
                    f"{name} stays with the nodes that it first matched. In this call the query matches "
                    f"{len(more)} more, such as {more[0].xpath}. To edit those too, trace this call and edit that."
                )
                warn(message)

    def added_in(self, name: Name) -> list[set[KeyPath]]:
        """The paths that it adds to the model that this call is in."""
        found = self.added_paths.items()
        return [
            paths for (family, top), paths in found if family == name.family and (top == name.top or not self.by_call)
        ]

    def _trips(self, recording: Recording) -> set[int | None]:
        calls = (node for node in walk(recording.mox) if node._place.frame)
        return {node._setting.repeat for node in calls if any(hit.edit is self for hit in node._place.frame.hits)}

    def _is_hit(self, recording: Recording) -> bool:
        return any(edit is self for edit, _ in recording.hits)

    def _unedited(self, recording: Recording) -> dict[Hashable, Expr]:
        found: dict[Hashable, Expr] = {}
        # An edit that tells like calls apart by counting them may have counted from the end.
        is_counted = self.by_call or any(anchor.position and anchor.position.occurrence for anchor in self.actions)
        counts = {node: position for node, _, position in positions(walk(recording.mox))} if is_counted else {}
        for node in select(self.query, recording.mox):
            place = node._place
            frame = place.frame or place.context.owner
            if not node._setting.added and frame.names and not any(hit.edit is self for hit in frame.hits):
                name = frame.names[0].exact if self.by_call else frame.names[0].general
                found.setdefault((name, kind_of(node), place.spot, counts.get(node)), node)
        return found


class Draft:
    """What the replacements of one `sub` plan together."""

    def __init__(self, recording: Recording, edit: Substitution) -> None:
        self.recording, self.edit = recording, edit
        self.extra_inputs: list[Any] = []
        self.new_modules: list[tuple[Mox, KeyPath]] = []  # each with the path of the module, in its model
        self.configured: set[KeyPath] = set()  # modules that may have gained variables
        self._shared: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def note_added(self, node: Mox, path: KeyPath) -> None:
        """A new module or weight in the node's model, in all calls of that on the same weights."""
        for call in self._model_calls[_model_of(node)]:
            self.edit.added_paths.setdefault(call, set()).add(path)

    @cached_property
    def _model_calls(self) -> dict[Hashable, set[tuple[Hashable, Hashable]]]:
        calls = defaultdict(set)
        for node in self.nodes[1:]:
            if isinstance(node, Mox):
                name = node._place.frame.names[0]
                calls[_model_of(node)].add((name.family, name.top))
        return calls

    @cached_property
    def arguments(self) -> dict[Any, Any]:
        """The traced call, abstract, by position and keyword."""
        args, kwargs = self.recording.signature.abstract()
        return {**dict(enumerate(args)), **kwargs}

    @cached_property
    def nodes(self) -> list[Expr]:
        return [node for node in walk(self.recording.mox) if node._setting.phase == "forward"]

    @cached_property
    def is_differentiated(self) -> bool:
        return any(node._setting.phase == "backward" for node in walk(self.recording.mox))

    @cached_property
    def taken(self) -> set[KeyPath]:
        """The paths of modules and variables, and those at which an earlier edit would catch a new module."""
        paths = {*(node._setting.path for node in self.nodes), *(w.path for w in self.recording.mox.weights)}
        for edit in (*self.recording.program.edits, *self.recording.foreign_edits):
            paths |= edit.vacated if isinstance(edit, Substitution) else set()
        return {path[:length] for path in paths for length in range(len(path) + 1)}


def weights_key(node: Mox) -> Hashable:
    """Equal for the calls of a model on one set of weights."""
    views = node._variables.model.views
    return views[0].weight.identity if views else None


def _model_of(node: Mox) -> Hashable:
    return node._place.frame.names[0].family, weights_key(node)


class Replacement:
    """What `call`, `lora` and the other recipes return. It holds no state, so it can be used again."""

    def plan(self, node: Expr, draft: Draft) -> Action:
        """The action for one match. Matches that are to be treated alike get the same object."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<yax_nb replacement: {getattr(self, 'label', type(self).__name__)}>"


class Recipe(Replacement, Action):
    """A replacement that does the same at every match."""

    for_modules = False

    def plan(self, node: Expr, draft: Draft) -> Action:
        if self.for_modules:
            require_module(node, self.label)
        return self


def require_module(node: Expr, label: str) -> Mox:
    if not isinstance(node, Mox):
        raise EditError(
            f"`{label}` works on modules, and {node.xpath} is an equation. Select the module that holds it."
        )
    return node
