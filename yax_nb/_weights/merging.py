"""`merge`: puts the effect of edits into the weights, in the model's own layout.

Each `Form` and each `Mergeable` action knows how to fold itself into the weights. This module refuses what cannot be
merged, and runs those steps in the right order.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from yax_nb._edit.plan import Mergeable, Move, Neutral
from yax_nb._edit.records import Equivalent
from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.objects import object_framework
from yax_nb._frameworks.pytrees import PyTree
from yax_nb._trace.attached import detach, models_in
from yax_nb._trace.forms.boundary import decoding_order
from yax_nb._trace.forms.form import Form, FormOrder, Read
from yax_nb._trace.frames import Plan
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Mox
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import KeyPath, starts_with
from yax_nb._weights.locating import arrays_in, plans_since, prefix_of, require_no_other_edit
from yax_nb._weights.migration import carry_edits, own_copy


@takes_results
def merge(edited: Mox, weights: PyTree, *, since: Mox | None = None, evaluating: bool = False) -> Any:
    """Weights with which the original model, or the Mox `since`, computes what `edited` does with `weights`.

    It folds adapters into their kernels, restores the kernels that a recipe stores in another form, and unstacks
    rolled blocks. It passes over `freeze`, `remat`, `flash_attention` and `group`, which change no value.

    A norm that was folded comes back neutral, which is right only in evaluation. `evaluating` says that this will do.

    >>> tuned = yax.sub("//Dense", yax.lora(2), yax.sub("//Dense", yax.quantize(8), mox))
    >>> merged = yax.merge(tuned, yax.migrate(tuned, variables))
    >>> model.apply(merged, x).shape
    (3, 2)
    """
    recording, plans = recording_of(edited), plans_since(edited, since)
    actions = _mergeable_actions(plans)
    forms = [form for plan in plans for form in plan.forms]
    _require_decodable(forms, [form for plan in recording.program.plans for form in plan.forms], actions)
    if not evaluating and any(action.is_for_evaluation for action in actions):
        raise EditError(
            "`fold_batchnorm` has done away with a norm's own weights, so the merged model would be another function "
            "in training. To evaluate it, pass `evaluating=True`. To train it, start from the weights before that edit."
        )
    # Find out which part of the traced call's arguments `weights` is.
    places = [form.kernel.place or () for form in forms]
    touched = [path for plan in plans for path in plan.touched]
    prefix = prefix_of(weights, recording.signature, recording, [*places, *touched])
    require_no_other_edit(arrays_in(weights, prefix), prefix, recording.signature, recording)
    weights = own_copy(weights, recording)

    def read(path: KeyPath) -> Any:
        return paths.read_part(weights, prefix, path)

    def changed(changes: dict[KeyPath, Any]) -> Any:
        return paths.rewrite(weights, {at[len(prefix) :]: x for at, x in changes.items() if starts_with(at, prefix)})

    # The forms of one kernel are decoded in their own order, on whichever side of a `roll` they were made. So all
    # weights go back to their places first, and each edit is shown them as it found them.
    moves: dict[Plan, list[Move]] = {}  # those made before it, latest first
    for plan in reversed(plans):
        own = dict.fromkeys(plan.actions.values())
        for move in [move for action in own if isinstance(action, Neutral) for move in action.moves(read)]:
            weights = changed(move.back)
            for earlier in moves.values():
                earlier.append(move)
        moves[plan] = []
    # A norm is unfolded last, when its layer's kernel has taken up all else.
    forms.sort(key=lambda form: decoding_order(form, plans.index(form.plan)))
    steps = [*((form.plan, form) for form in forms), *((plan, action) for action, plan in reversed(actions.items()))]
    for (plan, _), group in itertools.groupby(steps, lambda step: (step[0], type(step[1]))):
        changes: dict[KeyPath, Any] = {}
        for _, step in group:
            if step.kernel is None or starts_with(step.kernel.place or (), prefix):  # or else it is another model's
                changes |= _merged(step, read, moves[plan])
        weights = changed(changes)
    # A model that carried its edits gives them up, and gets back those of `since`.
    for model in models_in(recording):
        if (location := model.location) and (framework := object_framework(read(location))):
            weights = paths.rewrite(weights, {location[len(prefix) :]: detach(read(location), framework, recording)})
    return weights if since is None else carry_edits(weights, prefix, recording_of(since), {})


def _merged(step: Form | Mergeable, read: Read, moves: Sequence[Move]) -> dict[KeyPath, Any]:
    """Returns the changes of one step, which sees the weights as the `moves` before its edit had left them."""
    for move in reversed(moves):
        read = functools.partial(move.read, read)
    changes = step.merged(read)
    for move in moves:
        changes = move.carried(changes)
    return changes


def _mergeable_actions(plans: Sequence[Plan]) -> dict[Mergeable, Plan]:
    """Returns the actions that change a value, each with its plan. Refuses one that weights cannot express."""
    found: dict[Mergeable, Plan] = {}
    for plan in plans:
        if isinstance(plan.edit.recipe, Equivalent):
            continue
        for action in plan.actions.values():
            if isinstance(action, Mergeable):
                found[action] = plan
            elif not isinstance(action.ungated, Neutral):
                raise EditError(
                    f"`merge` gives weights for the original model, but this Mox also has a `{action.label}` edit, "
                    "which weights cannot express. Make the other edits first and those on weights last, and pass the "
                    "Mox before these as `since=`: the result is then for that Mox."
                )
    if not found and not any(plan.touched or plan.forms for plan in plans):
        raise EditError(
            "This Mox has no adapter to merge, or other edit of its weights, so they fit the original model as they "
            "are. Pass the Mox that `lora` or the like gave."
        )
    return found


def _require_decodable(merging: Sequence[Form], every: Sequence[Form], actions: dict[Mergeable, Plan]) -> None:
    """Refuses a form that holds in some calls only, or that lies on top of one that is to stay."""
    due = set(merging)
    staying = {form.kernel.place: form for form in every if form not in due}
    stored = {form.kernel.place: form for form in merging if form.has_other_layout}
    for form in merging:
        kernel = form.kernel
        if kernel.place is None:
            raise EditError(f"{kernel} is not among the weights: the traced function closes over it, or computes it.")
        if kernel.is_computed:
            raise EditError(
                f"The model computes its kernel from the integers {kernel}, which cannot take up `{form.label}`. Keep "
                "running the edited Mox."
            )
        if form.unmergeable:
            raise EditError(form.unmergeable)
        if (other := staying.get(kernel.place)) and other.order <= form.order != FormOrder.STORED:
            raise EditError(
                f"{kernel} with this `{form.label}` in it cannot stay as `{other.label}` has it. Merge without "
                f"`since`, and make the `{other.label}` edit again with the result."
            )
    for action in actions:
        if action.kernel and (maker := stored.get((action.kernel.place or ())[:-1])):
            raise EditError(
                f"The `{action.label}` works on {action.kernel}, which the `{maker.label}` has made. Merge in two "
                "steps, with the Mox between these edits: `merge(between, merge(edited, weights, since=between))`."
            )
