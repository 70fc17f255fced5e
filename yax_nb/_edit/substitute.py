"""`sub`, from the query to the edited Mox.

`sub` never changes the old jaxpr. It makes a `Plan`, which says what to do at which calls, and traces the user's
function again with that plan. So the framework and JAX handle random keys, state, stacking and gradients themselves.
For `sub("//relu", call(gelu), mox)` the five steps are:

1. Match (`sub`): the query gives the `relu` nodes.
2. Choose (`_choose_actions`): the recipe gives an `Action` for each, here "run `gelu` instead".
3. Anchor (`anchors.choose`, `_add_to_plan`): each action is filed under a name that every trace gives its node.
4. Trace (`_trace_edited`): the function runs again, and the recorder runs each action at its anchor.
   A module's action runs at its call. A `relu` is only an equation, which `splicing.edit_equations` replaces.
5. Verify (`verification.verify`): every match was reached, and the rest of the function is as it was.

`apply_draft` runs steps 2 to 5. A recipe on weights, such as `quantize`, adds a `Form` for each kernel in step 2,
and usually no action. docs/architecture.md follows both examples into the other packages.
"""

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

# Wraps the action at a node, so that it is on only in some scan iterations, or in some runs of a sweep.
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

    `expr` is names, such as `"q_proj, v_proj"`, or XPath. A name means modules if some have it, and else a function.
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
    recipe = as_recipe(repl)
    query = expr if isinstance(expr, str | XPath) else None  # None if the user has passed nodes or rows
    # Step 1: match.
    try:
        nodes = chosen(expr, require_root(mox), missing_ok=missing_ok, error=EditError)
    except EditError as error:
        # A message that ends in "Did you mean ...?" has better advice already.
        fix = "" if str(error).endswith("?") else " Pass `missing_ok=True` if no match is fine."
        raise EditError(f"{error}{fix}") from None
    if not nodes:
        return mox
    resize = resize if isinstance(resize, str) else bool(resize)
    edit = Edit(query or query_for(nodes), recipe, resize, missing_ok, gates.frozen(iterations))
    edited = make_edit(edit, nodes, mox, query)  # steps 2 to 5
    notices.of_uncalled(expr, nodes, mox)
    notices.of_activations(expr, nodes)
    return edited


def make_edit(
    edit: Edit, nodes: tuple[Expr, ...], mox: Mox, query: str | XPath | None = None, picks: Mapping[Expr, Recipe] = {}
) -> Mox:
    """Makes an edit at nodes that are matched already. `replay` and `group` come in here too.

    With a `query`, a later call of the Mox warns if that matches more nodes there. `picks` holds the recipes that a
    rule has chosen before, which are used without asking the rule again.
    """
    gate = None if edit.iterations is None else gates.in_iterations
    return apply_draft(Draft(recording_of(mox), edit), nodes, gate, query, picks)


def query_for(nodes: Sequence[Expr]) -> str:
    """Returns a query that selects just these nodes."""
    return " | ".join(node.xpath for node in nodes)


@collector_paused()
def apply_draft(
    draft: Draft,
    nodes: tuple[Expr, ...],
    gate: Gate | None,
    query: str | XPath | None = None,
    picks: Mapping[Expr, Recipe] = {},
) -> Mox:
    """Runs steps 2 to 5. Returns the edited Mox, or the old one if there was nothing to edit."""
    # Step 2: an action for each match. Meanwhile the recipes tell the draft which weights they add or drop.
    actions, choices = _choose_actions(draft, nodes, gate, picks)
    edit = dataclasses.replace(draft.plan.edit, matches=checked_matches(draft.plan.edit, choices, draft.nodes))
    if query and names_in(str(query)):
        _require_whole_layers(actions, query)
    if not actions and not draft.plan.forms and not isinstance(edit.recipe, Equivalent):
        return draft.recording.mox  # a rule has left every match as it is
    draft.plan = dataclasses.replace(
        draft.plan, edit=edit, chosen=chosen_by(edit, choices), extra_inputs=len(draft.extra_inputs)
    )
    planned = anchors.spread(actions, draft)  # a module that is replaced is replaced in all its calls
    modules.require_unshared(planned, draft)

    # Step 3: file each action under an anchor, by which a new trace finds its match.
    anchored = anchors.choose(planned, draft)
    _add_to_plan(planned, anchored, draft)
    # The recipes' checks see the old trace too. The two that are added next only make sense in edited traces.
    for check in draft.plan.checks:
        check(draft.plan, draft.recording.mox, None)
    draft.add(checks=[claims.require_decoded, functools.partial(check_matches, query)])
    rewrites.require_in_place(planned, draft)
    modules.drop_unused(planned, draft)

    # Step 4: trace the function with the plan, on the weights that it takes now.
    # `discovery` has work only if the edit adds, configures or resizes a module.
    with verification.explaining(draft):
        discovery.discover(draft, lambda: _edited_signature(draft, is_final=False))
        edited = _trace_edited(draft)
        if discovery.drop_undeclared(draft, edited):
            edited = _trace_edited(draft)
    discovery.place_kept(draft, edited)

    # Step 5: every match was reached, and nothing else has changed.
    verification.verify(draft, planned, anchored, edited)
    notices.of_kept_kernels(draft.recording, edited)
    return edited.mox if rewrites.verify(draft, edited) else draft.recording.mox


def _require_whole_layers(actions: Mapping[Expr, Action], query: str | XPath) -> None:
    """Refuses a query that names a layer in a model with no modules, if that layer has several equations.

    There the name selects each equation that reads the layer's weights, and none of those is the whole layer.
    """
    readings = [node._reading for node, action in actions.items() if node._reading and action.label != "cast"]
    if len({reading.path[:-1] for reading in readings}) < len(readings):
        raise EditError(
            f"This model has no modules, so `{query}` stands for several equations, and each would be edited alone. "
            f'Select one, as in `//dot_general[@weight="{path_text(readings[0].path)}"]`, or `group` the layer first.'
        )


def _choose_actions(
    draft: Draft, nodes: tuple[Expr, ...], gate: Gate | None, picks: Mapping[Expr, Recipe]
) -> tuple[dict[Expr, Action], Choices]:
    """Asks the recipe about each match. Returns the action at each node, and the recipe that each match has got."""
    planned: dict[Expr, Action] = {}
    choices: Choices = {}
    gone: set[Expr] = set()  # the nodes that are replaced whole, so that matches inside them no longer run
    draft.matches = anchors.forward_twins(nodes, draft)
    draft.is_gated = gate is not None

    def add(actions: Mapping[Expr, Action]) -> None:
        for place, action in actions.items():
            action = gate(action, place, draft) if gate else action
            # A `Rewrite` has filed itself with `rewrites.file`, and needs no anchor at the node.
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
    # Some recipes act only once they have seen all matches, as when two of those share a kernel.
    for finish, collection in draft.collected.items():
        add(finish(collection, draft))
    return planned, choices


def _add_to_plan(planned: Mapping[Expr, Action], anchored: Mapping[Expr, Anchor], draft: Draft) -> None:
    """Adds the actions to the plan by anchor, with what a later trace has to know of their matches."""
    actions, expected, renewed = {}, {}, set()
    for node, action in planned.items():
        require_open(node)
        actions[anchor := anchored[node]] = action
        if frame := span_of(node).frame:  # a call, whose result is later compared with what it gave before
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


def _trace_edited(draft: Draft) -> Recording:
    """Traces the edited function.

    A dict that the edit empties is dropped, unless the function looks it up, as in `variables["batch_stats"]`.
    Only running the function tells that.
    """
    while True:
        signature, plan = _edited_signature(draft), draft.plan
        try:
            return Traces(draft.program()).start(signature)
        except KeyError as error:
            # The missing key may name a dict that held dropped weights. If so, keep that dict and try again.
            holders = {
                path[:n] for path in plan.dropped for n in range(2, len(path) + 1) if path[n - 1 : n] == error.args
            }
            left = {path[:n] for path in signature.paths for n in range(len(path) + 1)}
            if not (missed := holders - left - plan.kept_empty):
                raise
            draft.add(kept_empty=missed)


def _edited_signature(draft: Draft, is_final: bool = True) -> Signature:
    """Returns the types of the edited function's arguments: the old ones, with the plan's changes to the weights.

    Unless `is_final`, dropped weights stay. The new ones are not all known yet, and an emptied dict would vanish.
    """
    plan, recording = draft.plan, draft.recording
    if not (plan.touched or draft.extra_inputs):
        return recording.signature
    if plan.touched:
        for framework in object_frameworks():
            framework.require_resizable(list(draft.arguments.values()))
        draft.add(mirrors=mirrors_of(recording))
    changes = weight_changes(draft.plan, draft.arguments, prefix=(), key=None, mirrored=True)
    args, kwargs = paths.rewrite_call(
        draft.arguments, {at: x for at, x in changes.items() if is_final or x is not DROP}
    )
    return take_call((*args, *draft.extra_inputs), kwargs)[0]
