"""Leads from a node back to the trace that it came from, and finds the node again in another trace.

`_tree` knows nothing of jaxprs or frames, so it keeps `node._span` untyped. Other packages read it through here.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from yax_nb._jaxpr.compat import Body, BodyAddress, locate
from yax_nb._trace.callsites import SourceSpot
from yax_nb._trace.folding.grouping import EquationContext
from yax_nb._trace.folding.variables import Holdings
from yax_nb._trace.frames import Anchor, CallFrame, EquationKey, Frame, Hit, ModuleFrame, Plan
from yax_nb._trace.tables import grouped
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, walk


class JaxprSpan(NamedTuple):
    """Where a node is in the jaxpr."""

    context: EquationContext
    frame: CallFrame | None  # its own, if it is a recorded call; otherwise `context.owner` made it
    address: BodyAddress  # of the body that it is in
    start: int
    stop: int  # one past its last equation
    operands: Sequence[Any]
    results: Sequence[Any]  # atoms, one for each of the node's outputs
    spot: SourceSpot | None = None


def span_of(node: Expr) -> JaxprSpan:
    return cast(JaxprSpan, node._span)


def first_equation(node: Expr, body: Body) -> Any:
    """Returns the equation at which a node starts, given the body that its tree was folded from."""
    return locate(body, span_of(node).address)[1].eqns[span_of(node).start]


def module_frame(node: Expr) -> ModuleFrame:
    """Returns the frame of a node that is known to be a module's call."""
    frame = span_of(node).frame
    assert isinstance(frame, ModuleFrame)
    return frame


def holdings_of(node: Mox) -> Holdings:
    """Returns the variables of a node that is known to be a module's call."""
    assert isinstance(node._variables, Holdings)
    return node._variables


def hits_at(node: Expr) -> tuple[Hit, ...]:
    """Returns the actions that ran at this call. An equation has none."""
    frame = span_of(node).frame
    return frame.hits if frame else ()


def plans_at(node: Expr) -> list[Plan]:
    """Returns the plans that have an action at this call, or a form that it decodes."""
    frame = span_of(node).frame
    decoding = [frame.added] if frame and frame.added and frame.added.forms else []
    return [*(hit.plan for hit in hits_at(node)), *decoding]


def hits_around(node: Expr) -> Iterator[Hit]:
    """Yields the actions that ran at the calls which the node is in, outermost first."""
    return (hit for frame in span_of(node).context.frames for hit in frame.hits)


def is_in_model(node: Expr) -> bool:
    """Whether the node lies in a module or in a loss that is differentiated, as an optimiser's work does not."""
    context = span_of(node).context
    return context.is_differentiated or any(frame.kind == "module" for frame in context.frames)


def positions(nodes: Iterable[Expr]) -> Iterator[tuple[Expr, Frame, EquationKey]]:
    """Yields the equations among `nodes`, each with its owner and its position there. Pass them in document order."""
    counts: Counter[Hashable] = Counter()
    for node in nodes:
        span = span_of(node)
        if span.frame is None:
            key = (span.context.owner, node._setting.phase, kind_of(node), span.spot)
            counts[key] += 1
            yield node, span.context.owner, EquationKey(*key[2:], counts[key])


def anchors_of(nodes: Sequence[Expr]) -> dict[Expr, list[Anchor]]:
    """Returns the anchors that take in each node, from the most general to its own. `nodes` are in document order."""
    found = {}
    for node in nodes:
        if (frame := span_of(node).frame) and frame.names:
            found[node] = [Anchor(frame.names[0].general), Anchor(frame.names[0].exact)]
    for node, owner, position in positions(nodes):
        names = (owner.names[0].general, owner.names[0].exact) if owner.names else (None, None)
        found[node] = [Anchor(name, at) for name in names for at in (position._replace(occurrence=None), position)]
    return found


def counterparts(source: Expr, target: Expr) -> Callable[[Expr], Expr | None]:
    """Returns a function that finds a node of `source` in `target`, another trace of the same program.

    The nodes under one anchor are paired in order. If their numbers differ, the code took another path, and the
    function gives None for them.
    """
    if source is target:
        return lambda node: node
    ours, theirs = _by_anchor(source), _by_anchor(target)
    alike = ((nodes, theirs[key]) for key, nodes in ours.items() if len(nodes) == len(theirs.get(key, ())))
    return {source: target, **{node: twin for pair in alike for node, twin in zip(*pair)}}.get


def _by_anchor(root: Expr) -> dict[Hashable, list[Expr]]:
    """Groups a tree's nodes by their most general anchor and their phase."""
    anchored = anchors_of(list(walk(root)))
    return grouped(((anchors[0], node._setting.phase), node) for node, anchors in anchored.items())
