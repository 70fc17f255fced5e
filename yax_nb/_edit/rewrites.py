"""The parts of `sub` that concern a `Rewrite`: its own, and those of earlier edits."""

from collections.abc import Iterable

from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Equivalent
from yax_nb._errors import EditError
from yax_nb._trace.folding.spans import span_of
from yax_nb._trace.frames import Anchor, Frame
from yax_nb._trace.recording import Recording
from yax_nb._trace.running.rewriting import EVERYWHERE, Miss, Rewrite, review
from yax_nb._tree.nodes import Expr


class NoOccurrence(EditError):
    pass


def file(action: Rewrite, owners: Iterable[Frame], draft: Draft) -> None:
    """Has all calls like these searched."""
    draft.add(actions={Anchor(owner.names[0].general, EVERYWHERE): action for owner in owners})


def absent(recipe: Equivalent, misses: Iterable[Miss]) -> NoOccurrence:
    nearest = max(misses, key=lambda miss: miss.closeness, default=None)
    return NoOccurrence(recipe.absence(nearest and nearest.text))


def require_in_place(planned: Iterable[Expr], draft: Draft) -> None:
    """An equation is found again among those that its owner's code makes, before any are moved."""
    movers = {spot: plan for plan, _, outcome in draft.recording.reports for spot in outcome.moved}
    for node in planned if movers and not isinstance(draft.plan.edit.recipe, Equivalent) else ():
        if not node._is_call and (plan := movers.get(span_of(node).spot)):
            raise EditError(
                f"{node.xpath} comes from code that `{plan.edit.recipe.label}` has rewritten. Make this edit first, "
                f"or leave the node out, with `[not(ancestor-or-self::{plan.edit.recipe.label})]` if it is in there."
            )


def verify(draft: Draft, edited: Recording) -> bool:
    """False if the edit has found nothing, and may."""
    plan, old, recipe = draft.plan, draft.recording, draft.plan.edit.recipe
    if isinstance(recipe, Equivalent):
        outcomes = [report.outcome for report in edited.reports if report.plan is plan]
        if not any(outcome.found for outcome in outcomes):
            if plan.edit.missing_ok:
                return False
            raise absent(recipe, (miss for outcome in outcomes for miss in outcome.misses))
    review(old.reports, edited.reports, ())
    return True
