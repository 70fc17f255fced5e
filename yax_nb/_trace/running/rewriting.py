"""Runs the actions that go through all the equations of a call, such as `group` and `flash_attention`.

A `Rewrite` searches anew in every trace, so it needs no anchor for each occurrence. But then another trace may have
fewer occurrences than the one that was edited. So each run leaves a report, and `review` compares those.
"""

from collections.abc import Hashable, Sequence
from types import CodeType
from typing import Any, NamedTuple

from yax_nb._errors import EditError, warn
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._trace.callsites import SourceSpot
from yax_nb._trace.frames import Action, EquationKey, Hit, Plan
from yax_nb._trace.running.actions import Runner
from yax_nb._trace.running.isolation import Inner, Isolated
from yax_nb._trace.running.regions import Region
from yax_nb._trace.tables import grouped

EVERYWHERE = EquationKey("*", None, None)  # in the anchor of a `Rewrite`


class Miss(NamedTuple):
    """Something that is nearly an occurrence."""

    closeness: float  # from 1 up, it has all the steps
    text: str


class Outcome(NamedTuple):
    """What one `Rewrite` has found and done in one call."""

    found: int  # the number of occurrences
    misses: Sequence[Miss] = ()
    warnings: Sequence[str] = ()
    # The spots of the equations that are no longer as their owner's code made them.
    moved: frozenset[SourceSpot | None] = frozenset()


class RewriteReport(NamedTuple):
    """An outcome, with the plan and the name of the call that it is of."""

    plan: Plan
    owner: Hashable
    outcome: Outcome


class Rewrite(Action):
    """An action that is handed a whole call as a region."""

    watched: CodeType | None = None  # a function whose calls it has to see

    def rewrite(self, recorder: Runner, plan: Plan, region: Region) -> tuple[Any, Outcome]:
        """Evaluates the region in its own way. Returns the call's result, and what it has found."""
        raise NotImplementedError


def rewrite_call(
    recorder: Runner, reports: list[RewriteReport], hit: Hit, base: Inner, host: Any, args: Args, kwargs: Kwargs
) -> Any:
    """Runs the code of the open frame with a `Rewrite`."""
    action, stack = hit.action, recorder.stack
    assert isinstance(action, Rewrite)
    # No Python runs in a call that it makes, so what later edits need to see there is noted now.
    later = (each for _, plan in stack.after(hit) for each in plan.actions.values())
    watched = [getattr(each, "watched", None) for each in (action, *later)]
    region = Region(stack, Isolated(base, host, args, kwargs), watched)
    out, outcome = action.rewrite(recorder, hit.plan, region)
    reports.append(RewriteReport(hit.plan, hit.anchor.name, outcome))
    return out


def review(before: Sequence[RewriteReport], now: Sequence[RewriteReport], plans: Sequence[Plan]) -> None:
    """Compares the reports of a new trace, for other shapes or with a further edit, with those of an earlier one.

    Raises if an occurrence is lost that a later edit needs, and gives the warnings that are new.
    """
    counts = grouped(((plan, owner), outcome.found) for plan, owner, outcome in before)
    for plan, owner, outcome in now:
        close = [miss.text for miss in outcome.misses if miss.closeness >= 1]
        if close and outcome.found < min(counts[plan, owner], default=0) and (edits := edits_inside(plan, plans)):
            raise EditError(
                f"In this call {plan.edit!r} misses an occurrence, and the edit of {edits[0].query} would be lost "
                f"with it: {close[0]}. Trace this call with `make_mox`, and edit that Mox."
            )
    known = {text for report in before for text in report.outcome.warnings}
    for text in {text: None for report in now for text in report.outcome.warnings if text not in known}:
        warn(text)


def edits_inside(plan: Plan, plans: Sequence[Plan]) -> list[Any]:
    """Returns the edits of the calls that `plan` makes, or of what is in those."""
    return [each.edit for each in plans if any(is_below(anchor.name, plan) for anchor in each.actions)]


def is_below(name: Hashable, plan: Plan) -> bool:
    """Whether an anchor's name lies inside something that `plan` has put in. Such a name has the plan nested in it."""
    return name is plan or (isinstance(name, tuple) and any(is_below(part, plan) for part in name))
