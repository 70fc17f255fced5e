"""`sub`: plans an edit, makes room for its weights, traces again and checks the outcome."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp

from yax_nb._edit import anchors, discovery, gates, modules, notices, replacements, trees, weights
from yax_nb._edit.draft import Draft, Substitution
from yax_nb._errors import EditError, YaxError
from yax_nb._interpreter import deep_and_allocating
from yax_nb._query.hints import no_match_hint
from yax_nb._query.selection import select
from yax_nb._query.xpath import XPath
from yax_nb._trace import drift
from yax_nb._trace.actions import Action, Anchor
from yax_nb._trace.arguments import Signature, take_call
from yax_nb._trace.program import Program
from yax_nb._trace.pytrees import is_tracer
from yax_nb._trace.recording import Recording, require_open
from yax_nb._tree.nodes import Expr, Mox, program_of, walk

Gate = Callable[[Action, Expr, Draft], Action]


@deep_and_allocating
def sub(
    expr: Any, repl: Any, mox: Mox, *, resize: bool = False, missing_ok: bool = False, iterations: Any = None
) -> Mox:
    """As `re.sub`, but for a model: returns a new Mox with `repl` at every node that `expr` selects.

    `repl` is `call(fn)`, `wrap(fn)`, a module, a node of another trace, a `rule`, or a recipe such as `lora`.
    Its results must have the old structure, shapes and dtypes, unless `resize` is set. `iterations` limits an
    edit under `scan` to those layers. No match is an error, unless `missing_ok` is set.

    If the edit adds or drops weights, `migrate` gives those that the new Mox takes.
    """
    recording = program_of(mox)
    iterations = list(iterations) if isinstance(iterations, Iterator) else iterations
    replacement, nodes = replacements.interpret(repl), select(expr, mox)
    query = expr if isinstance(expr, str | XPath) else None
    if not nodes:
        if missing_ok:
            return mox
        subject = "The selection is empty" if query is None else f"{getattr(query, 'text', query)} matches nothing"
        raise EditError(f"{subject}. {no_match_hint(expr, mox) or 'Pass `missing_ok=True` if that is fine.'}")

    def gate(action: Action, node: Expr, draft: Draft) -> Action:
        chosen = gates.chosen_iterations(iterations, node)
        draft.edit.needs_root_pass = True
        draft.edit.needs_same_trips = gates.counts_from_the_end(iterations)
        return draft.once((action, chosen), lambda: gates.in_iterations(action, chosen, node))

    edit = Substitution({}, resize=resize, before=recording.signature, query=query)
    edited = _apply(Draft(recording, edit), nodes, replacement, None if iterations is None else gate)
    notices.of_uncalled(expr, nodes, mox)
    notices.of_activations(expr, nodes)
    return edited


@deep_and_allocating
def switchboard(nodes: Sequence[Expr], repl: Any, mox: Mox) -> Mox:
    """`repl` on each node behind a switch: a new last argument, `[index of the node, scan iteration]`."""
    recording, indices = program_of(mox), {node: index for index, node in enumerate(nodes)}

    def gate(action: Action, node: Expr, draft: Draft) -> Action:
        if draft.edit.fresh or draft.extra_inputs[1:] or node not in indices:
            raise EditError(
                f"A sweep runs on the model's own weights and forward pass, so it cannot try `{action.label}` at "
                f"{node.xpath}. Use `skip()`, `patch(0)`, `call`, `wrap`, `cast` or `fake_quantize`."
            )
        draft.edit.needs_root_pass |= gates.is_scanned(node)
        return gates.behind_switch(action, indices[node], node)

    draft = Draft(recording, Substitution({}, before=recording.signature))
    draft.extra_inputs.append(jax.ShapeDtypeStruct((2,), jnp.int32))
    return _apply(draft, tuple(nodes), replacements.interpret(repl), gate)


def _apply(draft: Draft, nodes: tuple[Expr, ...], replacement: Any, gate: Gate | None) -> Mox:
    edit, recording = draft.edit, draft.recording
    planned = anchors.spread(_plan(draft, nodes, replacement, gate), draft)
    if not planned:
        return recording.mox
    for node in planned:
        require_open(node)
    modules.require_unshared(planned, draft)
    chosen = anchors.anchor(planned, draft)
    for node, action in planned.items():
        _register(edit, node, chosen[node], action)
    for node in modules.drop_unused(planned, draft):
        edit.actions[Anchor(node._place.frame.names[0].local)] = modules.WithoutSetup()
    edit.extra_inputs = len(draft.extra_inputs)
    program = Program(recording.program.fn, (*recording.program.edits, edit))
    with _explained(draft):
        discovery.discover(draft, program, lambda: _signature(draft, is_final=False))
        edited = _record(draft, program)
        if discovery.drop_undeclared(draft, edited):
            edited = _record(draft, Program(program.fn, program.edits))
    _verify(draft, planned, chosen, edited)
    return edited.mox


def _record(draft: Draft, program: Program) -> Recording:
    """A dict that the edit empties is dropped, unless the function looks it up, as in `variables["batch_stats"]`."""
    edit = draft.edit
    while True:
        signature = _signature(draft)
        try:
            return program.start(signature)
        except KeyError as error:
            holders = {
                path[:n] for path in edit.dropped for n in range(2, len(path) + 1) if (path[n - 1],) == error.args
            }
            left = {path[:n] for path in signature.paths for n in range(len(path) + 1)}
            if not (missed := holders - left - edit.kept_empty):
                raise
            edit.kept_empty |= missed


@contextmanager
def _explained(draft: Draft) -> Iterator[None]:
    """Turns the failures of an edited model into their likely causes."""
    edit, recording = draft.edit, draft.recording
    try:
        yield
    except flax.errors.ScopeParamNotFoundError as error:
        recording.require_unchanged()
        raise EditError(
            f"The edited model needs a weight that it does not have: {error}\nA function in `call` or `wrap` cannot "
            "make weights, so pass a module as the replacement. For `configure`, pass `resize=True`."
        ) from error
    except AttributeError as error:
        is_renewed = any(action.drops_setup for action in edit.actions.values())
        if not is_renewed or "object has no attribute" not in str(error):
            raise
        raise EditError(
            f"{error}\nIf a parent reads that from the module which is replaced or resized, edit the parent instead."
        ) from error
    except flax.errors.FlaxError as error:
        recording.require_unchanged()
        fix = " If the edit changes the shape of a weight, pass `resize=True`, and edit what is tied to it too."
        raise EditError(f"Flax cannot run the edited model: {error}{fix}") from error
    except (TypeError, ValueError) as error:
        if not edit.resize or isinstance(error, YaxError):
            raise
        raise EditError(
            f"The rest of the model does not follow the new shapes: {error}\nLinen layers that infer their input "
            "size follow by themselves. Replace or configure the others in the same `sub`, with a `rule`."
        ) from error


def _plan(draft: Draft, nodes: tuple[Expr, ...], replacement: Any, gate: Gate | None) -> dict[Expr, Action]:
    planned: dict[Expr, Action] = {}
    gone: set[Expr] = set()
    for node in anchors.forward_twins(nodes, draft):
        if node.parent is None:
            raise EditError(
                "The selection includes the root, which stands for the traced function and is no call in it. "
                'Leave it out: add [@ephemeral=false()] to the query, or select the top module with "/*/*".'
            )
        if not gone.isdisjoint(node._ancestry) or (chosen := replacements.choose(replacement, node)) is None:
            continue
        action = chosen.plan(node, draft)
        planned[node] = action = gate(action, node, draft) if gate else action
        if action.replaces or action.renews:
            gone.add(node)
    return planned


def _register(edit: Substitution, node: Expr, anchor: Anchor, action: Action) -> None:
    edit.actions[anchor] = action
    edit.needs_root_pass |= node._place.context.custom_rule is not None
    if isinstance(node, Mox) and (action.replaces or action.renews):
        edit.vacated.add(node._setting.path)
    if frame := node._place.frame:
        edit.expected[frame.names[0].exact] = frame.takes, frame.gives, node.xpath
        if action.renews and frame.model.framework == "nnx":
            # The migrated model has the new module there, and the edit must know it by that type too.
            name = frame.names[0]
            edit.renewed.add(name.instance[:2])
            instance = (*name.instance[:-1], (action.label, None))
            edit.actions[Anchor(instance if anchor.name == name.instance else (name.top, instance))] = action


def _signature(draft: Draft, is_final: bool = True) -> Signature:
    """Until the new weights are known the old stay, or a dict that the function reads might vanish."""
    edit = draft.edit
    if not (edit.dropped or edit.fresh or draft.extra_inputs):
        return draft.recording.signature
    weights.note_mirrors(draft)
    changes = weights.changes(edit, draft.arguments, (), None, mirrored=True)
    changes = {path: value for path, value in changes.items() if is_final or value is not trees.DROP}
    args, kwargs = trees.rewrite_call(draft.arguments, changes)
    return take_call((*args, *draft.extra_inputs), kwargs)[0]


def _has_escaped(tracer: Any) -> bool:
    """One of a transform around `sub` is alive, and may be closed over."""
    try:
        jnp.copy(tracer)
    except jax.errors.UnexpectedTracerError:
        return True
    return False


def _verify(draft: Draft, planned: dict[Expr, Action], chosen: dict[Expr, Anchor], edited: Recording) -> None:
    edit, recording = draft.edit, draft.recording

    if any(map(_has_escaped, filter(is_tracer, edited.body.consts))):
        raise EditError(
            "A value has escaped from a JAX transform inside the replacement, probably the state of a module that "
            "`original` updates. Call it outside such transforms; `remat()` checkpoints a module with state."
        )

    def kept(root: Expr, skipped: Callable[[Expr], bool]) -> Iterator[Expr]:
        for node in drift.primitives(root, skipped):
            if node._place.context.owner.added is not edit and node.tag != "convert_element_type":
                yield node

    # The new trace usually shows that the function is as it was, which saves a trace made only for that.
    old = kept(recording.mox, lambda node: node in planned and (planned[node].replaces or planned[node].renews))
    if not drift.alike(old, kept(edited.mox, lambda _: False), recording.consts, edited.consts):
        recording.require_unchanged()
    hit = {edit.actions[anchor] if edit.actions[anchor].renews else anchor for e, anchor in edited.hits if e is edit}
    for node, anchor in chosen.items():
        if anchor not in hit and planned[node] not in hit and not any(n in planned for n in node._ancestry):
            raise EditError(
                f"{node.xpath} is not in the model's own code: a transform such as `grad` or `vmap` made it, or "
                "it cannot be reached again. Select the function or module that it comes from."
            )
    for node in draft.nodes:
        hits = node._place.frame.hits if node._place.frame else ()
        lost = [entry for entry in hits if (entry.edit, entry.anchor) not in edited.hits]
        is_moved = lost and any(node._setting.path[:n] in edit.vacated for n in range(len(node._setting.path)))
        if is_moved and not any(outer in planned for outer in (node, *node._ancestry)):
            raise EditError(
                f"This edit would undo the `{lost[0].action.label}` at {node.xpath}: it moves that shared "
                "module to another path. Make this edit first."
            )
    calls: dict[Action, list[Expr]] = defaultdict(list)
    for node in walk(edited.mox):
        for entry in node._place.frame.hits if node._place.frame else ():
            if entry.edit is edit:
                calls[entry.action].append(node)
    for action, nodes in calls.items():
        action.confirm(nodes)
