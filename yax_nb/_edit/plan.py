"""What an edit comes to for one function: a `Plan` of actions, which a trace runs, with its effect on the weights."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from yax_nb._errors import EditError, warn
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP
from yax_nb._frameworks.pytrees import is_array
from yax_nb._query.selection import select
from yax_nb._query.xpath import XPath
from yax_nb._trace.arguments import Signature
from yax_nb._trace.folding.places import anchors_of, hits_at, place_of
from yax_nb._trace.forms.form import Kernel
from yax_nb._trace.frames import Action, Anchor, Calls, Name, Plan
from yax_nb._trace.recording import Recording, recording_of
from yax_nb._tree.nodes import Expr, Mox, is_module, kept_on_node, walk
from yax_nb._tree.symbols import KeyPath, starts_with


class Fresh(Protocol):
    """Weights that an edit adds or converts."""

    @property
    def paths(self) -> list[KeyPath]:
        """Where they go among the arguments of the traced call."""

    def make(self, read: Callable[[KeyPath], Any], key: Any) -> list[Any]:
        """A value for each path, abstract if `key` is None. `read` gives the weights that exist."""


class Mergeable(Action):
    """An action whose effect `merge` can put into the weights."""

    is_for_evaluation = False  # the merged weights give that function only while the model is evaluating
    kernel: Kernel | None = None  # that it changes

    def merged(self, read: Callable[[KeyPath], Any]) -> dict[KeyPath, Any]:
        """A value or `DROP` for paths among the arguments, with which the function does without this action."""
        return {}


class Move(Protocol):
    """Weights that an edit has moved, on their way back."""

    @property
    def back(self) -> dict[KeyPath, Any]:
        """A value for each of the paths that they had before the edit."""

    def read(self, read: Callable[[KeyPath], Any], path: KeyPath) -> Any:
        """What a later edit expects at `path`, from weights that are back."""

    def carried(self, changes: dict[KeyPath, Any]) -> dict[KeyPath, Any]:
        """A later edit's changes, for weights that are back."""


class Neutral(Action):
    """The function computes what it did. The action may move weights, which `merge` moves back before all else."""

    def moves(self, read: Callable[[KeyPath], Any]) -> list[Move]:
        return []


@dataclass(eq=False, kw_only=True)
class Substitution(Plan):
    before: Signature  # of the trace that it was made on
    query: str | XPath | None = None
    chosen: Any = None  # for a rule, the `Chosen` that stands for it in a file
    dropped: list[KeyPath] = field(default_factory=list)
    kept_empty: set[KeyPath] = field(default_factory=set)  # the dicts that it empties, but the function reads
    fresh: list[Fresh] = field(default_factory=list)
    converted: list[Fresh] = field(default_factory=list)  # made from the old weights alone, with nothing to train
    mirrors: dict[KeyPath, KeyPath] = field(default_factory=dict)  # an optimiser's moments -> their params
    # Of new modules and weights, in their model. By that model's family and outermost call.
    added_paths: dict[tuple[Hashable, Hashable], set[KeyPath]] = field(default_factory=dict)
    vacated: set[KeyPath] = field(default_factory=set)  # of the modules that it took out, where it still applies
    needs_same_trips: bool = False  # it was made for scans of the traced lengths

    @property
    def touched(self) -> list[KeyPath]:
        return [*self.dropped, *(path for fresh in (*self.fresh, *self.converted) for path in fresh.paths)]

    def changes(self, tree: Any, prefix: KeyPath, key: Any, mirrored: bool) -> dict[KeyPath, Any]:
        """What it does to `tree`, which is the part of the call's arguments at `prefix`."""

        def read(path: KeyPath) -> Any:
            return paths.read(tree, path[len(prefix) :]) if starts_with(path, prefix) else None

        mirrors = self.mirrors if mirrored else {}
        wanted = [prefix, *(root for mirror, root in mirrors.items() if starts_with(mirror, prefix))]
        found: dict[KeyPath, Any] = dict.fromkeys(self.dropped, DROP) | {path: {} for path in self.kept_empty}
        for index, fresh in enumerate((*self.fresh, *self.converted)):
            if any(starts_with(path, start) for path in fresh.paths for start in wanted):
                own_key = key if key is None or not index else jax.random.fold_in(key, index)
                found.update(zip(fresh.paths, fresh.make(read, own_key)))
        for mirror, root in mirrors.items():
            for path, value in list(found.items()):
                if starts_with(path, root):
                    found[mirror + path[len(root) :]] = value if key is None else jax.tree.map(_zeros, value)
        return {path[len(prefix) :]: value for path, value in found.items() if starts_with(path, prefix)}

    def added_in(self, name: Name) -> list[set[KeyPath]]:
        """The paths that it adds to the model that this call is in."""
        ours = (key for key in self.added_paths if key[0] == name.family and (key[1] == name.top or not self.by_call))
        return [self.added_paths[key] for key in ours]

    def review(self, base: Mox, other: Mox, may_miss: bool = False) -> None:
        name = "An edit" if self.query is None else f"The edit of {self.query}"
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
        self.review_actions(base, other)
        known = self._unedited(base)
        if more := [node for anchor, node in self._unedited(other).items() if anchor not in known]:
            warn(
                f"{name} stays with the nodes that it first matched. In this call the query matches "
                f"{len(more)} more, such as {more[0].xpath}. To edit those too, trace this call and edit that."
            )

    def review_actions(self, base: Mox, other: Mox) -> None:
        calls = calls_in(base)[self], calls_in(other)[self]
        for action in list(calls[1]):
            action.review(*calls)

    def explain(self, error: Exception) -> Exception | None:
        if not (isinstance(error, AttributeError) and self.converted and isinstance(paths.contents(error.obj), dict)):
            return None
        return EditError(
            f"The model reads the `{error.name}` of a kernel from outside its layer, where it is stored in another "
            "form. Leave that layer out of the selection, or read a field of the layer in its place. If this call "
            "was not the traced one, trace it and edit that."
        )

    def _has_edited(self, node: Expr) -> bool:
        is_around_form = is_module(node) and node._setting.path in self._around_forms
        return is_around_form or any(hit.plan is self for hit in hits_at(node))

    @cached_property
    def _around_forms(self) -> set[KeyPath]:
        whole = (form.kernel.path for form in self.forms if not form.scopes)
        return {path[:length] for path in whole for length in range(len(path))}

    def _trips(self, root: Mox) -> set[int | None]:
        return {node._setting.repeat for node in walk(root) if self._has_edited(node)}

    def _is_hit(self, root: Mox) -> bool:
        return any(plan is self for plan, _ in recording_of(root).hits)

    def _unedited(self, root: Mox) -> dict[Anchor, Expr]:
        """What the query matches beside what was edited, told apart as finely as the edit's own matches are."""
        nodes = () if self.query is None else select(self.query, root)
        nodes = tuple(node for node in nodes if node.parent and not node._setting.added and not self._has_edited(node))
        nodes = tuple(
            node
            for node in nodes
            if node._is_call or all(h.plan is not self for h in place_of(node).context.owner.hits)
        )
        is_counted = any(anchor.position and anchor.position.occurrence for anchor in self.actions)
        anchors = anchors_of(list(walk(root))) if nodes else {}
        return {
            anchors[node][-1 if self.by_call else is_counted and not node._is_call]: node for node in reversed(nodes)
        }


@kept_on_node
def calls_in(root: Expr) -> Mapping[Plan, Calls]:
    calls: dict[Plan, dict[Action, list[Expr]]] = defaultdict(lambda: defaultdict(list))
    for node in (node for node in walk(root) if node._setting.phase == "forward"):
        for hit in hits_at(node):
            calls[hit.plan][hit.action.ungated].append(node)
    return calls


def _zeros(leaf: Any) -> Any:
    return jnp.zeros_like(leaf) if is_array(leaf) else leaf


def plans_of(recording: Recording) -> tuple[Substitution, ...]:
    return tuple(plan for plan in recording.program.plans if isinstance(plan, Substitution))
