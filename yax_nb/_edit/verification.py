"""Checking the trace that `sub` has made, and saying why it failed if it did.

An edit is applied by running the user's function again, which may have changed, or may react to the edit. So the
wiring of the new trace is compared with that of the old one. `_rest_follows` has the cases where they rightly differ.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import jax
import jax.numpy as jnp
from jax.extend import core

from yax_nb._edit.draft import Draft
from yax_nb._edit.plan import Neutral, calls_in
from yax_nb._edit.records import Equivalent
from yax_nb._errors import EditError, YaxError
from yax_nb._frameworks.pytrees import is_tracer
from yax_nb._frameworks.registry import framework_of, frameworks
from yax_nb._jaxpr.likeness import ACROSS_TRACES, IN_ANY_DTYPE
from yax_nb._jaxpr.wiring import (
    UNKNOWN,
    WiredEquation,
    Wiring,
    WiringDifference,
    differences,
    is_seed,
    needed_differences,
)
from yax_nb._trace.folding.spans import hits_at, span_of
from yax_nb._trace.frames import Action, Anchor, Plan
from yax_nb._trace.recording import Recording, change_text, primitives, walk_to
from yax_nb._trace.running.actions import Descending, Instead, Rebuild, Renew
from yax_nb._trace.running.rewriting import is_below
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.primitives import LAYOUT
from yax_nb._tree.symbols import KeyPath, origin_of


@contextmanager
def explaining(draft: Draft) -> Iterator[None]:
    """Turns the failures of an edited model into their likely causes."""
    try:
        yield
    except YaxError:
        raise
    except Exception as error:
        for message in filter(None, (framework.explain_edit(error) for framework in frameworks())):
            draft.recording.require_unchanged()
            raise EditError(message) from error
        actions = draft.plan.actions.values()
        is_renewed = any(isinstance(each, Rebuild) and not each.keeps_variables() for each in actions)
        if isinstance(error, AttributeError) and is_renewed and framework_of(error.obj):
            raise EditError(
                f"{error}\nIf a parent reads that from the module that is replaced or resized, edit the parent instead."
            ) from error
        if isinstance(error, TypeError | ValueError) and draft.plan.resize:
            raise EditError(
                f"The rest of the model does not follow the new shapes: {error}\nLayers that infer their input "
                "size follow by themselves. Replace or configure the others in the same `sub`, with a `rule`."
            ) from error
        raise


def verify(draft: Draft, planned: dict[Expr, Action], chosen: dict[Expr, Anchor], edited: Recording) -> None:
    """Refuses the edited trace unless it is the old one with just the planned actions."""
    if any(map(_has_escaped, filter(is_tracer, edited.body.consts))):
        raise EditError(
            "A value has escaped from a JAX transform inside the replacement, probably the state of a module that "
            "`original` updates. Call it outside such transforms; `remat()` checkpoints a module with state."
        )
    _require_same_rest(draft, planned, edited)
    _require_all_reached(draft.plan, planned, chosen, edited)
    _require_earlier_kept(draft, planned, edited)
    for action in dict.fromkeys(draft.plan.actions.values()):
        if nodes := calls_in(edited.mox)[draft.plan, action]:  # a gated one is not there
            action.confirm(nodes)


def _has_escaped(tracer: jax.Array) -> bool:
    """Whether a tracer has outlived its transform. One of a transform around `sub` is still alive."""
    try:
        jnp.copy(tracer)
    except jax.errors.UnexpectedTracerError:
        return True
    return False


def _require_same_rest(draft: Draft, planned: Mapping[Expr, Action], edited: Recording) -> None:
    """Refuses a trace that differs from the old one in more than the edit, and a function that has changed."""
    old, plan = draft.recording, draft.plan
    if plan.forms:  # the model sees plain kernels, so the edit cannot change what it does
        if planned or not old.has_same_model(edited):
            old.require_unchanged()
        return
    calls = {node for node in walk(edited.mox) if any(hit.plan is plan for hit in hits_at(node))}
    gone = {node for node, action in planned.items() if isinstance(action, Instead | Renew)}
    is_cast = any(isinstance(action.ungated, Descending) for action in plan.actions.values())
    likeness = IN_ANY_DTYPE if is_cast else ACROSS_TRACES
    # Most edits leave all the code that still runs as it was. That saves a trace of the unedited function.
    before, after = _wiring(old, planned, gone, [plan], is_cast), _wiring(edited, calls, (), [plan], is_cast)
    if not any(differences(before, after, likeness)):
        return
    old.require_unchanged()
    # So the edit has made the difference, as it may inside the calls that it edits.
    sides = (old, planned), (edited, calls)
    before, after = (_wiring(at, own, own, [plan, *draft.earlier], is_cast, is_exact=False) for at, own in sides)
    found = (
        each for each in needed_differences(before, after, likeness) if not _is_incidental(each, planned, old, edited)
    )
    if (first := next(found, None)) and not _rest_follows(draft, sides, first):
        raise EditError(
            f"With this edit, the function also computes something else outside the edited calls. {change_text(first)} "
            "The model may look at a module that has changed. If it tests its exact type, use `isinstance`, since a "
            "layer that gains weights is of a subclass. Otherwise edit the module that looks at it."
        )


def _wiring(
    recording: Recording,
    calls: Collection[Expr],
    boxes: Collection[Expr],
    unseen: Collection[Plan],
    is_cast: bool,
    is_exact: bool = True,
) -> Wiring:
    """Returns how the trace is wired outside the edit.

    `calls` are the edited nodes, whose operands and results are compared. `boxes` are the nodes whose insides are left
    out. So is the code that a plan in `unseen` has added, and with `is_cast` every conversion of a dtype.

    Unless `is_exact`, it leaves out what loops and branches are handed and what state the function updates. Both
    change with the variables of those calls, whose results then match any value: a replacement may give a constant.
    """
    nodes = list(walk_to(recording.mox, boxes))
    kept = (node for node in nodes if node not in boxes and span_of(node).context.owner.added not in unseen)
    kept = (n for n in kept if (is_exact or n._is_primitive) and not (is_cast and n.tag == "convert_element_type"))
    places = [span_of(node) for node in nodes if node in calls]
    results = [(at.address, var) for at in places for var in at.results if isinstance(var, core.Var)]
    wiring = recording.wiring(kept, {each: ("edited", at) if is_exact else UNKNOWN for at, each in enumerate(results)})
    if not is_exact:
        del wiring.steps[-1].operands[len(recording.mox.outputs) :]
    # A last step compares what the calls are given, and which of their own values they return.
    given = [wiring.read(at.address, var) for at in places for var in at.operands if isinstance(var, core.Var)]
    wiring.steps.append(WiredEquation(None, given + [wiring.values[each] for each in results if is_exact]))
    return wiring


def _is_incidental(found: WiringDifference, planned: Collection[Expr], old: Recording, edited: Recording) -> bool:
    """Whether the edit explains this difference, after which the two traces are still in line."""
    if any(step.eqn for step in found.steps):
        return is_seed(found.steps[0].eqn, found.operand)  # a random stream counts the calls that draw from it
    # Returned state comes and goes, and the replacement of an equation need not take its operands.
    return found.operand is None or old.mox.out_tree != edited.mox.out_tree or not all(n._is_call for n in planned)


def _rest_follows(draft: Draft, sides: Sequence[tuple[Recording, Collection[Expr]]], first: WiringDifference) -> bool:
    """Whether code outside the edited calls rightly depends on the edit, so that the two traces cannot be compared."""
    types = [[x.value for node in walk_to(at.mox, calls) if node in calls for x in node.outputs] for at, calls in sides]
    before, after = ({*zip(at.signature.paths, at.signature.avals)} for at, _ in sides)
    names = [step.eqn.primitive.name for step in first.steps if step.eqn]
    is_layout = first.operand is None and (len(set(names)) < len(names) or not LAYOUT.isdisjoint(names))
    return (
        # A resize is meant to spread, and so are other types, as those of `cast(back=False)`.
        draft.plan.resize
        or types[0] != types[1]
        # `vmap` finds its axis wherever the edited call has left it.
        or (is_layout and any("vmap" in node._setting.transforms for node in sides[0][1]))
        # A backward pass and an optimiser are derived from the model.
        or draft.is_differentiated
        # The function itself goes through weights that come, go or change their type, as a penalty does.
        or any({path for path, _ in before ^ after} & _inputs_read(*side) for side in sides)
        # The edit, or an earlier one, rewrites what is around its matches.
        or any(map(_rewrites, (draft.plan, *draft.earlier)))
        # The loops, branches or derivative rules around a match are issued anew.
        or draft.plan.needs_root_pass
        or any(map(_is_staged_anew, sides[0][1]))
    )


def _rewrites(plan: Plan) -> bool:
    """Whether it is a `group`, a `flash_attention` or a `roll`."""
    is_roll = bool(plan.converted) and any(isinstance(action, Neutral) for action in plan.actions.values())
    return is_roll or isinstance(plan.edit.recipe, Equivalent)


def _is_staged_anew(node: Expr) -> bool:
    """Whether it is an equation in a loop, a branch or a `vmap` of its owner's, which the `Walker` issues again."""
    context = span_of(node).context
    around = {outer.tag for outer in node._ancestry if span_of(outer).context.owner is context.owner}
    return not node._is_call and not {*around, *context.between}.isdisjoint(("scan", "while", "cond", "vmap"))


def _inputs_read(recording: Recording, calls: Collection[Expr]) -> set[KeyPath]:
    """Returns the paths of the arguments that are returned, or read outside these calls and the code of edits."""
    nodes = (node for node in primitives(recording.mox, calls) if not node._setting.added)
    origins = filter(None, map(origin_of, [*recording.mox.outputs, *(x for node in nodes for x in node.arguments)]))
    return {recording.inputs.about[each.stored].path for each in origins if each.stored in recording.inputs.about}


def _require_all_reached(
    plan: Plan, planned: dict[Expr, Action], chosen: dict[Expr, Anchor], edited: Recording
) -> None:
    """Refuses a match whose action never ran, unless it lies in another match or its module was replaced."""
    reached = {anchor for each, anchor in edited.hits if each is plan}
    renewals = {plan.actions[anchor] for anchor in reached if isinstance(plan.actions[anchor], Renew)}
    for node, anchor in chosen.items():
        if anchor not in reached and planned[node] not in renewals and planned.keys().isdisjoint(node._ancestry):
            raise EditError(
                f"{node.xpath} is not in the model's own code: a transform such as `grad` or `vmap` made it, or "
                "it cannot be reached again. Select the function or module that it comes from."
            )


def _require_earlier_kept(draft: Draft, planned: dict[Expr, Action], edited: Recording) -> None:
    """Refuses an edit after which an earlier one misses a call that is still there."""
    rewriters, vacated = {report.plan for report in draft.recording.reports}, draft.plan.vacated
    old, new = ({form for frame in at.module_frames for _, form in frame.forms} for at in (draft.recording, edited))
    unapplied = {form.kernel.path[:-1]: form.label for form in old - new}
    if not vacated and not rewriters:  # only a moved module or a rewrite can take an earlier edit's anchor away
        return
    for node in draft.nodes:
        lost, path = [hit for hit in hits_at(node) if (hit.plan, hit.anchor) not in edited.hits], node._setting.path
        labels = [hit.action.label for hit in lost]
        if node._module_ty and path in unapplied:
            labels.append(unapplied[path])
        if not labels or not planned.keys().isdisjoint((node, *node._ancestry)):
            continue
        if any(path[:length] in vacated for length in range(len(path))):
            raise EditError(
                f"This edit would undo the `{labels[0]}` at {node.xpath}: it moves that shared "
                "module to another path. Make this edit first."
            )
        for hit, maker in itertools.product(lost, rewriters):
            if is_below(hit.anchor.name, maker):
                raise EditError(
                    f"After this edit {maker.edit!r} no longer finds what it did, and the `{hit.action.label}` "
                    f"at {node.xpath} would be lost. Make this edit first, and then group."
                )
