"""What a `Plan` means beyond the trace that runs it: for the weights, for `merge`, and for other calls.

The plan itself is plain data in `_trace/frames.py`, since a trace needs it and knows nothing of `sub`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from yax_nb._errors import EditError, warn
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP
from yax_nb._frameworks.pytrees import is_array
from yax_nb._query.selection import select
from yax_nb._query.xpath import XPath
from yax_nb._trace.folding.spans import anchors_of, hits_at, span_of
from yax_nb._trace.forms.form import Kernel
from yax_nb._trace.frames import Action, Anchor, Plan
from yax_nb._trace.recording import recording_of
from yax_nb._trace.tables import grouped
from yax_nb._tree.nodes import Expr, Mox, is_module, kept_on_node, walk
from yax_nb._tree.symbols import KeyPath, starts_with


class Mergeable(Action):
    """An action whose effect `merge` can put into the weights."""

    is_for_evaluation = False  # the merged weights give that function only while the model is evaluating
    kernel: Kernel | None = None  # the kernel that it changes, if any

    def merged(self, read: Callable[[KeyPath], Any]) -> dict[KeyPath, Any]:
        """Returns a value or `DROP` for paths among the arguments, with which the function does without this action."""
        return {}


class Move(Protocol):
    """Tells `merge` how to put back the weights that an edit has moved, as `roll` does when it stacks them."""

    @property
    def back(self) -> dict[KeyPath, Any]:
        """A value for each of the paths that they had before the edit."""

    def read(self, read: Callable[[KeyPath], Any], path: KeyPath) -> Any:
        """Returns what a later edit expects at `path`, given weights that have been moved back."""

    def carried(self, changes: dict[KeyPath, Any]) -> dict[KeyPath, Any]:
        """Returns a later edit's changes as they apply to weights that have been moved back."""


class Neutral(Action):
    """An action that changes no value. It may move weights, which `merge` moves back before all else."""

    def moves(self, read: Callable[[KeyPath], Any]) -> list[Move]:
        return []


def weight_changes(plan: Plan, tree: Any, prefix: KeyPath, key: jax.Array | None, mirrored: bool) -> dict[KeyPath, Any]:
    """Returns what a plan does to `tree`, which is the part of the call's arguments at `prefix`.

    The result has a new value or `DROP` for each path in `tree` that changes. With `key=None` the values are
    abstract, which is how `sub` learns the new signature. With `mirrored`, an optimiser's moments change with their
    params.
    """
    read, mirrors = functools.partial(paths.read_part, tree, prefix), plan.mirrors if mirrored else {}
    wanted = [prefix, *(root for mirror, root in mirrors.items() if starts_with(mirror, prefix))]
    found: dict[KeyPath, Any] = dict.fromkeys(plan.dropped, DROP) | {path: {} for path in plan.kept_empty}
    # Make only the weights that lie in `tree`, or whose moments do.
    for index, fresh in enumerate((*plan.fresh, *plan.converted)):
        if any(starts_with(path, start) for path in fresh.paths for start in wanted):
            own_key = key if key is None or not index else jax.random.fold_in(key, index)
            made = zip(fresh.paths, fresh.make(read, own_key))
            found.update((path, paths.as_stored_at(read, path, value)) for path, value in made)
    # A moment gets the shape of its new param, and starts at zero.
    for mirror, root in mirrors.items():
        for path, value in list(found.items()):
            if starts_with(path, root):
                found[mirror + path[len(root) :]] = value if key is None else jax.tree.map(_zeros, value)
    return {path[len(prefix) :]: value for path, value in found.items() if starts_with(path, prefix)}


def _zeros(leaf: Any) -> Any:
    return jnp.zeros_like(leaf) if is_array(leaf) else leaf


def check_matches(query: str | XPath | None, plan: Plan, root: Mox, first: Mox | None) -> None:
    """Refuses a call in which none of the edit's matches runs, and warns if `query` has more matches there.

    This is a `Check`. `first` is the trace that the user holds, and `root` is that of the new call.
    """
    if first is None or not _is_same_method(first, root):
        return
    name = "An edit" if query is None else f"The edit of {query}"
    may_miss = recording_of(root).program.attachment is not None  # a model must run in every mode
    if _is_hit(plan, first) and not _is_hit(plan, root) and not may_miss:
        raise EditError(
            f"{name} matches nothing in this call: none of the nodes that it was made for runs. "
            "Trace this call with `make_mox`, and edit that Mox."
        )
    if plan.needs_same_trips and _trips(plan, first) != _trips(plan, root):
        raise EditError(
            f"{name} goes by scan iteration, and in this call the scan has another length. "
            "Trace this call with `make_mox`, and edit that Mox."
        )
    if query is None:
        return
    known = _unedited_matches(query, plan, first)
    if more := [node for anchor, node in _unedited_matches(query, plan, root).items() if anchor not in known]:
        warn(
            f"{name} stays with the nodes that it first matched. In this call the query matches "
            f"{len(more)} more, such as {more[0].xpath}. To edit those too, trace this call and edit that."
        )


def _is_same_method(first: Mox, other: Mox) -> bool:
    """Whether both traces are of one method. A model that carries its edits is traced for its others too."""
    return len({getattr(recording_of(each).program.fn, "method", None) for each in (first, other)}) == 1


def _is_hit(plan: Plan, root: Mox) -> bool:
    """Whether anything of the plan has run in this trace."""
    return any(each is plan for each, _ in recording_of(root).hits)


def _edited_nodes(plan: Plan, root: Mox) -> set[Expr]:
    """Returns the calls that have an action of the plan, and the modules around its forms."""
    whole = (form.kernel.path for form in plan.forms if not form.scopes)
    around = {path[:length] for path in whole for length in range(len(path))}
    return {
        node
        for node in walk(root)
        if (is_module(node) and node._setting.path in around) or any(hit.plan is plan for hit in hits_at(node))
    }


def _trips(plan: Plan, root: Mox) -> set[int | None]:
    """Returns how often the scans around the edited nodes repeat them."""
    return {node._setting.repeat for node in _edited_nodes(plan, root)}


def _unedited_matches(query: str | XPath, plan: Plan, root: Mox) -> dict[Anchor, Expr]:
    """Returns the query's matches that the plan has not edited, by anchors about as exact as the plan's own."""
    edited = _edited_nodes(plan, root)
    nodes = [
        node
        for node in select(query, root)
        if node.parent and not node._setting.added and node not in edited
        if node._is_call or all(hit.plan is not plan for hit in span_of(node).context.owner.hits)
    ]
    is_counted = any(anchor.position and anchor.position.occurrence for anchor in plan.actions)
    anchors = anchors_of(list(walk(root))) if nodes else {}

    def anchor_of(node: Expr) -> Anchor:
        # The anchors go from general to exact. An equation's second tells apart those from one place in the source.
        if plan.by_call:
            return anchors[node][-1]
        return anchors[node][1 if is_counted and not node._is_call else 0]

    return {anchor_of(node): node for node in reversed(nodes)}


@kept_on_node
def calls_in(root: Expr) -> Mapping[tuple[Plan, Action], Sequence[Expr]]:
    """Returns the calls of the forward pass at which each action of each plan has run."""
    forward = (node for node in walk(root) if node._setting.phase == "forward")
    return grouped(((hit.plan, hit.action.ungated), node) for node in forward for hit in hits_at(node))
