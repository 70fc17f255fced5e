"""What the kinds of pattern share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from yax_nb._edit.draft import Draft
from yax_nb._jaxpr.compat import Address
from yax_nb._trace.folding.places import place_of
from yax_nb._trace.frames import Frame, Plan
from yax_nb._trace.groups.regrouping import Occurrence, Regrouper
from yax_nb._trace.groups.units import Units, own_bodies
from yax_nb._trace.running.actions import Runner
from yax_nb._trace.running.regions import Region
from yax_nb._trace.running.rewriting import Miss, Outcome, Rewrite
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import path_text


class Pattern(Rewrite):
    def __init__(self, label: str) -> None:
        self.label = label
        self.misses: list[Miss] = []  # that `owners` has seen

    def owners(self, draft: Draft) -> Iterable[Frame]:
        """The calls whose own code may have an occurrence."""
        raise NotImplementedError

    def occurrences(self, region: Region, bodies: Mapping[Address, Units]) -> Iterator[Occurrence | Miss]:
        """Of those that overlap, the first is taken."""
        raise NotImplementedError

    def rewrite(self, recorder: Runner, plan: Plan, region: Region) -> tuple[Any, Outcome]:
        groups, misses = list[Occurrence](), list[Miss]()
        taken: set[tuple[Address, int]] = set()
        for found in self.occurrences(region, own_bodies(region)):
            if isinstance(found, Miss):
                misses.append(found)
            elif found.body.is_differentiated(found.units):
                text = (
                    f"the `{found.label}` in {path_text(region.frame.path) or 'the top level'} has been differentiated "
                    "already. Group the model, and take `jax.grad` of the grouped Mox"
                )
                misses.append(Miss(2, text))
            elif taken.isdisjoint(units := {(found.body.address, unit) for unit in found.units}):
                for span, _ in found.body.calls:  # a watched call that lies in it, for a later `group`
                    found.units.update(span if span[2:] and found.units.issuperset(span[1:-1]) else ())
                taken |= units
                groups.append(found)
        return region.evaluate(Regrouper(recorder, plan, groups)), Outcome(len(groups), misses)


def callers(node: Expr) -> Iterator[Frame]:
    """The call whose code made a node, and the frames of edits between the two."""
    for frame in reversed(place_of(node).context.frames):
        if frame is not place_of(node).frame:
            yield frame
            if frame.kind not in ("edit", "original"):
                return
