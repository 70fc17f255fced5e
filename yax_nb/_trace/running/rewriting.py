"""Actions that go through all the equations of a call, and what they tell `sub` of it."""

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

EVERYWHERE = EquationKey("*", None, None)  # in the anchor of a `Rewrite`


class Miss(NamedTuple):
    """Something that is nearly an occurrence."""

    closeness: float  # from 1 up, it has all the steps
    text: str


class Outcome(NamedTuple):
    """Of one `Rewrite` of one call."""

    found: int
    misses: Sequence[Miss] = ()
    warnings: Sequence[str] = ()
    moved: frozenset[SourceSpot | None] = (
        frozenset()
    )  # of the equations that are no longer as their owner's code made them


class RewriteReport(NamedTuple):
    plan: Plan
    owner: Hashable
    outcome: Outcome


class Rewrite(Action):
    watched: CodeType | None = None  # a function whose calls it has to see

    def rewrite(self, recorder: Runner, plan: Plan, region: Region) -> tuple[Any, Outcome]:
        """Evaluates the region."""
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
    """Tells what is new in another trace: of other shapes, or with a further edit."""
    fewest: dict[tuple[Plan, Hashable], int] = {}
    for plan, owner, outcome in before:
        fewest[plan, owner] = min(outcome.found, fewest.get((plan, owner), outcome.found))
    for plan, owner, outcome in now:
        close = [miss.text for miss in outcome.misses if miss.closeness >= 1]
        if close and outcome.found < fewest.get((plan, owner), 0) and (edits := edits_inside(plan, plans)):
            raise EditError(
                f"In this call {plan.edit!r} misses an occurrence, and the edit of {edits[0].query} would be lost "
                f"with it: {close[0]}. Trace this call with `make_mox`, and edit that Mox."
            )
    known = {text for report in before for text in report.outcome.warnings}
    for text in {text: None for report in now for text in report.outcome.warnings if text not in known}:
        warn(text)


def edits_inside(plan: Plan, plans: Sequence[Plan]) -> list[Any]:
    """The edits of calls that `plan` makes, or of what is in those."""
    return [each.edit for each in plans if any(is_below(anchor.name, plan) for anchor in each.actions)]


def is_below(name: Hashable, plan: Plan) -> bool:
    return name is plan or (isinstance(name, tuple) and any(is_below(part, plan) for part in name))
