"""The pattern `"scopes"`."""

from collections.abc import Iterator, Mapping

from yax_nb._edit.draft import Draft
from yax_nb._jaxpr.compat import Address
from yax_nb._rewrites.grouping.patterns import Pattern, callers
from yax_nb._trace.frames import Frame
from yax_nb._trace.groups.regrouping import Occurrence
from yax_nb._trace.groups.scopes import scopes_in
from yax_nb._trace.groups.units import Units
from yax_nb._trace.running.regions import Region


class Scopes(Pattern):
    def owners(self, draft: Draft) -> set[Frame]:
        opening = (node for node in draft.nodes if node.parent and node._setting.scope != node.parent._setting.scope)
        return {frame for node in opening for frame in callers(node)}

    def occurrences(self, region: Region, bodies: Mapping[Address, Units]) -> Iterator[Occurrence]:
        for body in bodies.values():
            yield from scopes_in(body, range(len(body.units)))
