"""Tells which edits some weights have been migrated for already, so that `migrate` never redoes one.

Weights are at stage `n` once the first `n` edits have had their turn. A model that carries its edits says which
those are. For other weights the shapes tell, and where an edit keeps the shapes, the trace's `Provenance` does.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.objects import carried_plans, object_framework
from yax_nb._trace.arguments import Signature
from yax_nb._trace.frames import Plan
from yax_nb._trace.provenance import ORIGINAL
from yax_nb._trace.recording import Recording
from yax_nb._tree.symbols import KeyPath, path_text, shape_of, starts_with, starts_with_any
from yax_nb._weights.locating import arrays_in, edited_places, prefix_for, require_no_other_edit, shapes_at

T = TypeVar("T")


def still_due(
    weights: Any, plans: Sequence[Plan], recording: Recording, *, is_told: bool
) -> tuple[KeyPath, Sequence[Plan]]:
    """Returns the place of `weights` among the arguments, and those of `plans` that they have not been migrated for.

    `is_told` says that the user has vouched for the first stage, with `since=`.
    """
    signatures = [*(plan.before for plan in plans), recording.signature]
    relevant = [*(path for plan in plans for path in plan.touched), *edited_places(recording)]
    arrays = arrays_in(weights, ())
    prefix = _prefix_at_any_stage(arrays, signatures, recording, relevant)
    given = {(*prefix, *path): array for path, array in arrays.items()}
    stage = _carried_stage(weights, prefix, plans, recording)
    if stage is None:
        stages = _stages_by_shape(given, prefix, plans, signatures)
        stage = _stage_by_values(given, stages, plans, recording, is_told=is_told) if stages else 0
    prefix_for(arrays, signatures[stage], recording, relevant)  # refuses weights that do not fit there
    _require_unmigrated(given, signatures[stage], plans[stage:])
    require_no_other_edit(given, prefix, signatures[stage], recording)
    return prefix, plans[stage:]


def touched_by(plans: Sequence[Plan], by_path: Mapping[KeyPath, T]) -> dict[KeyPath, T]:
    """Returns the entries at and below the paths that these plans add, drop or convert."""
    touched = {path for plan in plans for path in plan.touched}
    return {path: x for path, x in by_path.items() if starts_with_any(path, touched)}


def _prefix_at_any_stage(
    arrays: Mapping[KeyPath, Any], signatures: Sequence[Signature], recording: Recording, relevant: list[KeyPath]
) -> KeyPath:
    """Returns the place of these arrays by the first signature that they fit, or raises the first one's error."""
    errors = []
    for signature in signatures:
        try:
            return prefix_for(arrays, signature, recording, relevant)
        except EditError as error:
            errors.append(error)
    raise errors[0]


def _carried_stage(weights: Any, prefix: KeyPath, plans: Sequence[Plan], recording: Recording) -> int | None:
    """Returns the stage that the models in `weights` say they are at, or None if the weights lie apart from theirs."""
    locations = {frame.model.location or () for frame in recording.module_frames}
    roots = [paths.read(weights, at[len(prefix) :]) for at in locations if starts_with(at, prefix)]
    if not any(map(object_framework, roots)):
        return None
    carried = {plan.token for root in roots for plan in carried_plans(root)}
    return next((stage for stage, plan in enumerate(plans) if plan.token not in carried), len(plans))


def _stages_by_shape(
    given: Mapping[KeyPath, Any], prefix: KeyPath, plans: Sequence[Plan], signatures: Sequence[Signature]
) -> list[int]:
    """Returns the stages at which all that the plans touch has the given shapes. A whole collection may be left out."""
    shapes = {path: shape_of(array) for path, array in touched_by(plans, given).items()}
    present = {path[: len(prefix) + 1] for path in given}

    def fits(signature: Signature) -> bool:
        expected = touched_by(plans, shapes_at(signature, ()))
        return shapes == {path: shape for path, shape in expected.items() if path[: len(prefix) + 1] in present}

    return [stage for stage, signature in enumerate(signatures) if fits(signature)]


def _stage_by_values(
    given: Mapping[KeyPath, Any],
    stages: list[int],
    plans: Sequence[Plan],
    recording: Recording,
    *,
    is_told: bool,
) -> int:
    """Chooses among stages that have the same shapes, as those before and after a new head of the old size do."""
    # A recipe that can be repeated does no harm if the weights have had it already.
    in_doubt = [plan for plan in plans[stages[0] : stages[-1]] if not getattr(plan.edit.recipe, "can_repeat", False)]
    arrays = {path: x for path, x in touched_by(in_doubt, given).items() if not isinstance(x, jax.ShapeDtypeStruct)}
    every, provenance = recording.program.plans, recording.program.provenance
    if not arrays:
        return stages[0]
    # At the right stage, each array comes from the last edit that has touched it, or else from the original weights.
    for stage in stages:
        sources: dict[KeyPath, Hashable] = {}
        for plan in every[: len(every) - len(plans) + stage]:
            sources |= dict.fromkeys(touched_by([plan], arrays), plan.token)
        if all(provenance.came_from(path, array, sources.get(path, ORIGINAL)) for path, array in arrays.items()):
            return stage
    if is_told and stages[0] == 0:
        return 0
    culprit = next(plan for plan in in_doubt if touched_by([plan], arrays))
    raise EditError(
        f"{culprit.edit!r} keeps the shape of {path_text(next(iter(touched_by([culprit], arrays)))[1:])}, so these "
        "weights may have been migrated for it already, and would then be spoiled. Pass the Mox that takes them as "
        "`since=`: the unedited one for the original model's weights, and else the one that they were trained with."
    )


def _require_unmigrated(given: Mapping[KeyPath, Any], before: Signature, due: Sequence[Plan]) -> None:
    """Refuses weights that have only some of what an edit adds, or have it in another shape."""
    old, there = ({path[:n] for path in each for n in range(len(path) + 1)} for each in (before.paths, given))
    added = (path for plan in due for fresh in plan.fresh for path in fresh.paths)
    if early := [path for path in added if path not in old and path in there]:
        raise EditError(
            f"These weights have {path_text(early[0][1:])} already, but they are not all that this Mox takes, and "
            "migrating would initialise it again. Pass the Mox that they were trained with, and all of its weights."
        )
