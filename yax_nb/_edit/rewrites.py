"""The parts of `sub` that concern a `Rewrite`: its own, and those of earlier edits."""

from collections.abc import Iterable, Mapping

from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Equivalent
from yax_nb._edit.verification import require_same_rest
from yax_nb._errors import EditError
from yax_nb._trace.folding.places import hits_at, place_of
from yax_nb._trace.frames import Action, Anchor, Frame
from yax_nb._trace.recording import Recording
from yax_nb._trace.running.rewriting import EVERYWHERE, Miss, Rewrite, is_below, review
from yax_nb._tree.nodes import Expr


class NoOccurrence(EditError):
    pass


def file(action: Rewrite, owners: Iterable[Frame], draft: Draft) -> None:
    """Has all calls like these searched."""
    draft.plan.actions.update((Anchor(owner.names[0].general, EVERYWHERE), action) for owner in owners)


def absent(recipe: Equivalent, misses: Iterable[Miss]) -> NoOccurrence:
    nearest = max(misses, key=lambda miss: miss.closeness, default=None)
    return NoOccurrence(recipe.absence(nearest and nearest.text))


def require_in_place(planned: Iterable[Expr], draft: Draft) -> None:
    """An equation is found again among those that its owner's code makes, before any are moved."""
    movers = {spot: plan for plan, _, outcome in draft.recording.reports for spot in outcome.moved}
    for node in planned if movers and not isinstance(draft.plan.edit.recipe, Equivalent) else ():
        if not node._is_call and (plan := movers.get(place_of(node).spot)):
            raise EditError(
                f"{node.xpath} comes from code that `{plan.edit.recipe.label}` has rewritten. Make this edit first, "
                f"or leave the node out, with `[not(ancestor-or-self::{plan.edit.recipe.label})]` if it is in there."
            )


def verify(draft: Draft, planned: Mapping[Expr, Action], edited: Recording) -> bool:
    """False if the edit has found nothing, and may."""
    plan, old, recipe = draft.plan, draft.recording, draft.plan.edit.recipe
    if isinstance(recipe, Equivalent):
        if not planned:
            require_same_rest(draft, planned, edited)
        outcomes = [report.outcome for report in edited.reports if report.plan is plan]
        if not any(outcome.found for outcome in outcomes):
            if plan.edit.missing_ok:
                return False
            raise absent(recipe, (miss for outcome in outcomes for miss in outcome.misses))
    rewriters = {report.plan for report in old.reports}
    for node in draft.nodes if rewriters else ():
        for hit in hits_at(node):
            is_lost = (hit.plan, hit.anchor) not in edited.hits and planned.keys().isdisjoint((node, *node._ancestry))
            if is_lost and (makers := [each for each in rewriters if is_below(hit.anchor.name, each)]):
                raise EditError(
                    f"After this edit {makers[0].edit!r} no longer finds what it did, and the `{hit.action.label}` "
                    f"at {node.xpath} would be lost. Make this edit first, and then group."
                )
    review(old.reports, edited.reports, ())
    return True
