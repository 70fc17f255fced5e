"""The parts of `sub` that concern a `Rewrite`: its own, and those of earlier edits.

A `Rewrite` is the action of an `Equivalent` recipe such as `group`. It searches the equations of a call while that
is traced, so `sub` learns only afterwards whether it has found anything.
"""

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
    """A rewrite has found nothing. `replay` lets this pass with `missing_ok`."""


def file(action: Rewrite, owners: Iterable[Frame], draft: Draft) -> None:
    """Files the action so that it searches every call of the same methods as `owners`."""
    draft.add(actions={Anchor(owner.names[0].general, EVERYWHERE): action for owner in owners})


def absent(recipe: Equivalent, misses: Iterable[Miss]) -> NoOccurrence:
    """Returns the error for a rewrite that has found nothing, which names its closest miss."""
    nearest = max(misses, key=lambda miss: miss.closeness, default=None)
    return NoOccurrence(recipe.absence(nearest and nearest.text))


def require_in_place(planned: Iterable[Expr], draft: Draft) -> None:
    """Refuses an edit of an equation that an earlier rewrite has moved.

    An anchor finds an equation among those that its owner's code makes, before any are moved.
    """
    movers = {spot: plan for plan, _, outcome in draft.recording.reports for spot in outcome.moved}
    is_rewrite = isinstance(draft.plan.edit.recipe, Equivalent)
    for node in planned:
        if not is_rewrite and not node._is_call and (plan := movers.get(span_of(node).spot)):
            raise EditError(
                f"{node.xpath} comes from code that `{plan.edit.recipe.label}` has rewritten. Make this edit first, "
                f"or leave the node out, with `[not(ancestor-or-self::{plan.edit.recipe.label})]` if it is in there."
            )


def verify(draft: Draft, edited: Recording) -> bool:
    """Refuses a rewrite that has found nothing, and has earlier rewrites check what they find now.

    Returns False if nothing was found and `missing_ok` allows that.
    """
    plan, old, recipe = draft.plan, draft.recording, draft.plan.edit.recipe
    if isinstance(recipe, Equivalent):
        outcomes = [report.outcome for report in edited.reports if report.plan is plan]
        if not any(outcome.found for outcome in outcomes):
            if plan.edit.missing_ok:
                return False
            raise absent(recipe, (miss for outcome in outcomes for miss in outcome.misses))
    review(old.reports, edited.reports, ())
    return True
