"""`sub`, in five steps: match, choose an action for each match, anchor them, trace again, and verify."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from yax_nb._edit import rewrites, verification
from yax_nb._edit.draft import Draft
from yax_nb._edit.gating import gates
from yax_nb._edit.matching import anchors, notices
from yax_nb._edit.matching.choices import Choices, checked_matches, chosen_by
from yax_nb._edit.plan import check_matches, weight_changes
from yax_nb._edit.records import Edit, Equivalent, Recipe
from yax_nb._edit.replacements import modules
from yax_nb._edit.replacements.rules import as_recipe
from yax_nb._edit.weights import claims, discovery
from yax_nb._edit.weights.storage import mirrors_of
from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP
from yax_nb._frameworks.objects import object_frameworks
from yax_nb._query.language.names import names_in
from yax_nb._query.selection import Selection, chosen
from yax_nb._query.xpath import XPath
from yax_nb._trace.arguments import Signature, take_call
from yax_nb._trace.checks import require_open
from yax_nb._trace.folding.spans import module_frame, span_of
from yax_nb._trace.frames import Action, Anchor
from yax_nb._trace.recording import Recording, collector_paused, recording_of
from yax_nb._trace.running.actions import Instead, Renew
from yax_nb._trace.running.rewriting import Rewrite
from yax_nb._trace.traces import Traces
from yax_nb._tree.nodes import Expr, Mox, require_root
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import path_text

Gate = Callable[[Action, Expr, Draft], Action]


@takes_results
def sub(
    expr: Selection,
    repl: Recipe | Expr | Callable[..., Any],
    mox: Mox,
    *,
    resize: bool | Literal["force"] = False,
    missing_ok: bool = False,
    iterations: int | slice | Iterable[int] | None = None,
) -> Mox:
    """As `re.sub`, but for a model: returns a new Mox with `repl` at every node that `expr` selects.

    `repl` is `call(fn)`, `wrap(fn)`, a module, a node of another trace, a `rule`, or a recipe such as `lora`.
    Its results must have the old structure, shapes and dtypes, unless `resize` is set. Later weights then
    keep their meaning, or the edit is refused; `resize="force"` makes it all the same. `iterations` limits an
    edit under `scan` to those layers. No match is an error, unless `missing_ok` is set.

    If the edit adds or drops weights, `migrate` gives those that the new Mox takes.

    >>> edited = yax.sub("//relu", yax.call(jax.nn.gelu), mox)
    >>> edited = yax.sub("//Dense[@features=8]", yax.lora(2), edited)
    >>> edited(yax.migrate(edited, variables), x).shape
    (3, 2)
    """
    if isinstance(resize, str) and resize != "force":
        raise EditError(f'`resize` is True, False or "force", not {resize!r}.')
    recipe, query = as_recipe(repl), expr if isinstance(expr, str | XPath) else None
    try:
        nodes = chosen(expr, require_root(mox), missing_ok=missing_ok, error=EditError)
    except EditError as error:
        fix = "" if str(error).endswith("?") else " Pass `missing_ok=True` if no match is fine."
        raise EditError(f"{error}{fix}") from None
    if not nodes:
        return mox
    resize = resize if isinstance(resize, str) else bool(resize)
    edit = Edit(query or query_for(nodes), recipe, resize, missing_ok, gates.frozen(iterations))
    edited = make_edit(edit, nodes, mox, query)
    notices.of_uncalled(expr, nodes, mox)
    notices.of_activations(expr, nodes)
    return edited


def make_edit(
    edit: Edit, nodes: tuple[Expr, ...], mox: Mox, query: str | XPath | None = None, picks: Mapping[Expr, Recipe] = {}
) -> Mox:
    """`query` is given if later calls are to be warned of its other matches. `picks` stand in for a rule."""
    gate = None if edit.iterations is None else gates.in_iterations
    return apply_draft(Draft(recording_of(mox), edit), nodes, gate, query, picks)


def query_for(nodes: Sequence[Expr]) -> str:
    return " | ".join(node.xpath for node in nodes)


@collector_paused()
def apply_draft(
    draft: Draft,
    nodes: tuple[Expr, ...],
    gate: Gate | None,
    query: str | XPath | None = None,
    picks: Mapping[Expr, Recipe] = {},
) -> Mox:
    # Step 2: an action for each match.
    actions, choices = _actions(draft, nodes, gate, picks)
    edit = dataclasses.replace(draft.plan.edit, matches=checked_matches(draft.plan.edit, choices, draft.nodes))
    if query and names_in(str(query)):
        _require_whole_layers(actions, query)
    if not actions and not draft.plan.forms and not isinstance(edit.recipe, Equivalent):
        return draft.recording.mox
    draft.plan = dataclasses.replace(
        draft.plan, edit=edit, chosen=chosen_by(edit, choices), extra_inputs=len(draft.extra_inputs)
    )
    planned = anchors.spread(actions, draft)
    modules.require_unshared(planned, draft)
    # Step 3: file each action under an anchor, by which a new trace finds its match.
    anchored = anchors.choose(planned, draft)
    _register(planned, anchored, draft)
    for check in draft.plan.checks:
        check(draft.plan, draft.recording.mox, None)
    draft.add(checks=[claims.require_decoded, functools.partial(check_matches, query)])
    rewrites.require_in_place(planned, draft)
    modules.drop_unused(planned, draft)
    # Step 4: trace the function with the plan, on the weights that it takes now.
    with verification.explaining(draft):
        discovery.discover(draft, lambda: _signature(draft, is_final=False))
        edited = _record(draft)
        if discovery.drop_undeclared(draft, edited):
            edited = _record(draft)
    discovery.place_kept(draft, edited)
    # Step 5: every match was reached, and nothing else has changed.
    verification.verify(draft, planned, anchored, edited)
    notices.of_kept_kernels(draft.recording, edited)
    return edited.mox if rewrites.verify(draft, edited) else draft.recording.mox


def _require_whole_layers(actions: Mapping[Expr, Action], query: str | XPath) -> None:
    """In a model with no modules, a layer's name gives each equation that reads its weights. None is the layer."""
    readings = [node._reading for node, action in actions.items() if node._reading and action.label != "cast"]
    if len({reading.path[:-1] for reading in readings}) < len(readings):
        raise EditError(
            f"This model has no modules, so `{query}` stands for several equations, and each would be edited alone. "
            f'Select one, as in `//dot_general[@weight="{path_text(readings[0].path)}"]`, or `group` the layer first.'
        )


def _actions(
    draft: Draft, nodes: tuple[Expr, ...], gate: Gate | None, picks: Mapping[Expr, Recipe]
) -> tuple[dict[Expr, Action], Choices]:
    planned: dict[Expr, Action] = {}
    choices: Choices = {}
    gone: set[Expr] = set()
    draft.matches, draft.is_gated = anchors.forward_twins(nodes, draft), gate is not None

    def add(actions: Mapping[Expr, Action]) -> None:
        for place, action in actions.items():
            action = gate(action, place, draft) if gate else action
            if not isinstance(action, Rewrite) and planned.setdefault(place, action) is not action:
                raise anchors.conflict(place, planned[place].label, action.label)
            if isinstance(action, Instead | Renew):
                gone.add(place)

    for node in draft.matches:
        if node.parent is None and not isinstance(draft.plan.edit.recipe, Equivalent):
            raise EditError(
                "The selection includes the root, which stands for the traced function and is no call in it. "
                'Leave it out: add [@ephemeral=false()] to the query, or select the top module with "/*/*".'
            )
        if not gone.isdisjoint(node._ancestry):
            continue
        choices[node] = recipe = picks.get(node) or draft.plan.edit.recipe.choose(node)
        add(recipe.actions(node, draft) if recipe else {})
    for finish, collection in draft.collected.items():
        add(finish(collection, draft))
    return planned, choices


def _register(planned: Mapping[Expr, Action], anchored: Mapping[Expr, Anchor], draft: Draft) -> None:
    """Adds the actions to the plan, with what a later trace has to know of their matches."""
    actions, expected, renewed = {}, {}, set()
    for node, action in planned.items():
        require_open(node)
        actions[anchor := anchored[node]] = action
        if frame := span_of(node).frame:
            expected[frame.names[0].exact] = frame.takes, frame.gives, node.xpath
        if isinstance(action, Renew) and module_frame(node).model.location:
            # The migrated model has the new module there, and the edit must know it by that type too.
            name = module_frame(node).names[0]
            renewed.add(name.place)
            instance = (*name.instance[:-1], (action.label, None))
            actions[Anchor(instance if anchor.name == name.instance else (name.top, instance))] = action
    # A form is applied around a model's outermost call, if that lies in a custom derivative rule.
    outermost = [node for node in draft.modules if draft.plan.forms and module_frame(node).outermost is None]
    draft.add(
        actions=actions,
        expected=expected,
        renewed=renewed,
        vacated={n._setting.path for n in planned if isinstance(n, Mox) and isinstance(planned[n], Instead | Renew)},
        needs_root_pass=any(span_of(node).context.custom_rule is not None for node in (*planned, *outermost)),
    )


def _record(draft: Draft) -> Recording:
    """Traces the edited function.

    A dict that the edit empties is dropped, unless the function looks it up, as in `variables["batch_stats"]`.
    Only running the function tells that.
    """
    while True:
        signature, plan = _signature(draft), draft.plan
        try:
            return Traces(draft.program()).start(signature)
        except KeyError as error:
            holders = {
                path[:n] for path in plan.dropped for n in range(2, len(path) + 1) if path[n - 1 : n] == error.args
            }
            left = {path[:n] for path in signature.paths for n in range(len(path) + 1)}
            if not (missed := holders - left - plan.kept_empty):
                raise
            draft.add(kept_empty=missed)


def _signature(draft: Draft, is_final: bool = True) -> Signature:
    """That of the edited function. Until the new weights are known the old stay, or a dict might vanish."""
    plan, recording = draft.plan, draft.recording
    if not (plan.touched or draft.extra_inputs):
        return recording.signature
    if plan.touched:
        for framework in object_frameworks():
            framework.require_resizable(list(draft.arguments.values()))
        draft.add(mirrors=mirrors_of(recording))
    changes = weight_changes(draft.plan, draft.arguments, (), None, mirrored=True)
    args, kwargs = paths.rewrite_call(
        draft.arguments, {at: x for at, x in changes.items() if is_final or x is not DROP}
    )
    return take_call((*args, *draft.extra_inputs), kwargs)[0]
