"""Checking the trace that `sub` has made, and saying why it failed if it did."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from yax_nb._edit.draft import Draft
from yax_nb._edit.plan import Mergeable, calls_in
from yax_nb._errors import EditError, YaxError
from yax_nb._frameworks.pytrees import is_tracer
from yax_nb._frameworks.registry import framework_of, frameworks
from yax_nb._trace import drift
from yax_nb._trace.folding.places import hits_at, place_of
from yax_nb._trace.frames import Action, Anchor, Plan
from yax_nb._trace.recording import Recording
from yax_nb._trace.running.actions import Instead, ModuleInstead, Rebuild, Renew
from yax_nb._tree.nodes import Expr


@contextmanager
def explaining(draft: Draft) -> Iterator[None]:
    """Turns the failures of an edited model into their likely causes."""
    plan = draft.plan
    try:
        yield
    except YaxError:
        raise
    except Exception as error:
        for message in filter(None, (framework.explain_edit(error) for framework in frameworks())):
            draft.recording.require_unchanged()
            raise EditError(message) from error
        is_renewed = any(isinstance(each, Rebuild) and not each.keeps_variables() for each in plan.actions.values())
        if isinstance(error, AttributeError) and is_renewed and framework_of(error.obj):
            raise EditError(
                f"{error}\nIf a parent reads that from the module that is replaced or resized, edit the parent instead."
            ) from error
        if isinstance(error, TypeError | ValueError) and plan.resize:
            raise EditError(
                f"The rest of the model does not follow the new shapes: {error}\nLayers that infer their input "
                "size follow by themselves. Replace or configure the others in the same `sub`, with a `rule`."
            ) from error
        raise


def verify(draft: Draft, planned: dict[Expr, Action], chosen: dict[Expr, Anchor], edited: Recording) -> None:
    if any(map(_has_escaped, filter(is_tracer, edited.body.consts))):
        raise EditError(
            "A value has escaped from a JAX transform inside the replacement, probably the state of a module that "
            "`original` updates. Call it outside such transforms; `remat()` checkpoints a module with state."
        )
    _require_same_function(draft, planned, edited)
    _require_all_reached(draft.plan, planned, chosen, edited)
    _require_earlier_kept(draft, planned, edited)
    ungated = set(draft.plan.actions.values())
    for action, nodes in list(calls_in(edited.mox)[draft.plan].items()):
        if action in ungated:
            action.confirm(nodes)


def _has_escaped(tracer: Any) -> bool:
    """One of a transform around `sub` is alive, and may be closed over."""
    try:
        jnp.copy(tracer)
    except jax.errors.UnexpectedTracerError:
        return True
    return False


def _require_same_function(draft: Draft, planned: dict[Expr, Action], edited: Recording) -> None:
    """The new trace usually shows that the function is as it was, which saves a trace made only for that."""

    def kept(nodes: Iterator[Expr]) -> Iterator[Expr]:
        own = (node for node in nodes if place_of(node).context.owner.added is not draft.plan)
        return (node for node in own if node.tag != "convert_element_type")

    gone = {node for node, action in planned.items() if isinstance(action, Instead | Renew)} | draft.folded
    old, new = list(kept(drift.primitives(draft.recording.mox, gone))), list(kept(drift.primitives(edited.mox)))
    if not drift.alike(iter(old), iter(new), draft.recording.consts, edited.consts):
        draft.recording.require_unchanged()
        if _only_subclasses(draft, planned) and _own_arithmetic(old) != _own_arithmetic(new):
            raise EditError(
                "With the new weights, the rest of the function computes something else too. A layer that gains "
                "weights is of a subclass: if the model tests its exact type, use `isinstance`."
            )


def _own_arithmetic(nodes: list[Expr]) -> list[tuple[str, ...]]:
    """Without that of earlier edits: a stored kernel is restored once for each use."""
    own = (node for node in nodes if place_of(node).context.owner.added is None)
    return drift.arithmetic([node for node in own if node.tag != "optimization_barrier"])


def _only_subclasses(draft: Draft, planned: dict[Expr, Action]) -> bool:
    """Whether the edit leaves the rest of the function as it is, unless that looks at the classes of its modules."""
    if draft.plan.resize or draft.folded or not all(_only_adds(action) for action in planned.values()):
        return False
    return any(frame.model.framework.adds_by_subclass for frame in draft.recording.module_frames) and (
        not draft.is_differentiated
    )


def _only_adds(action: Action) -> bool:
    return isinstance(action, ModuleInstead) or (isinstance(action, Mergeable) and action.only_adds)


def _require_all_reached(
    plan: Plan, planned: dict[Expr, Action], chosen: dict[Expr, Anchor], edited: Recording
) -> None:
    reached = {anchor for each, anchor in edited.hits if each is plan}
    renewals = {plan.actions[anchor] for anchor in reached if isinstance(plan.actions[anchor], Renew)}
    for node, anchor in chosen.items():
        if anchor not in reached and planned[node] not in renewals and planned.keys().isdisjoint(node._ancestry):
            raise EditError(
                f"{node.xpath} is not in the model's own code: a transform such as `grad` or `vmap` made it, or "
                "it cannot be reached again. Select the function or module that it comes from."
            )


def _require_earlier_kept(draft: Draft, planned: dict[Expr, Action], edited: Recording) -> None:
    for node in draft.nodes if draft.plan.vacated else ():
        lost, path = [hit for hit in hits_at(node) if (hit.plan, hit.anchor) not in edited.hits], node._setting.path
        is_moved = lost and any(path[:n] in draft.plan.vacated for n in range(len(path)))
        if is_moved and planned.keys().isdisjoint((node, *node._ancestry)):
            raise EditError(
                f"This edit would undo the `{lost[0].action.label}` at {node.xpath}: it moves that shared "
                "module to another path. Make this edit first."
            )
