"""The pattern `"scopes"`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from yax_nb._edit.draft import Draft
from yax_nb._jaxpr.compat import Address
from yax_nb._rewrites.grouping.patterns import Pattern, callers
from yax_nb._rewrites.grouping.regrouping import Occurrence, Port, bare, positional
from yax_nb._rewrites.grouping.units import Units
from yax_nb._trace.frames import Frame, Hit
from yax_nb._trace.running.regions import Region


class Scopes(Pattern):
    def owners(self, draft: Draft) -> set[Frame]:
        opening = (node for node in draft.nodes if node.parent and node._setting.scope != node.parent._setting.scope)
        return {frame for node in opening for frame in callers(node)}

    def occurrences(self, region: Region, bodies: Mapping[Address, Units]) -> Iterator[Occurrence]:
        for body in bodies.values():
            yield from _within(body, range(len(body.units)), 0)


def _within(body: Units, units: Sequence[int], depth: int) -> Iterator[Occurrence]:
    # Each `with` makes an entry of its own, so like scopes that follow each other stay apart.
    for entry, run in itertools.groupby(units, lambda unit: [*map(id, body.scopes(unit)[depth : depth + 1])]):
        if entry:
            inside = list(run)
            name, members = body.scopes(inside[0])[depth].name, set(inside)
            given, made = ([Port([var]) for var in each] for each in (body.reads(members), body.gives(members)))
            found = Occurrence(body, members, name, given, positional, made, bare(len(made)))
            found.inner = list(_within(body, inside, depth + 1))
            if all(map(body.transforms, inside)):
                found.refusal = refuse_functions
            yield found


def refuse_functions(hit: Hit) -> str | None:
    if getattr(hit.action.ungated, "source", None) is None:
        return None
    return (
        "it runs under a `jax.vmap` that its own caller applies, so your function would see whole batches. Trace "
        "the function of one example, and map the edited Mox"
    )
