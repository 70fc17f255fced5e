"""Tells what only the whole jaxpr can tell: whether it is too big, and which of its calls are real.

Python may run a call that leaves next to nothing in the jaxpr, as in the trial run that `nn.scan` makes of its body.
Such a ghost has a frame like any other call, but must not become a node.
"""

from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any

from jax.extend import core

from yax_nb._errors import TraceError
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.markers import marker_p
from yax_nb._trace.callsites import is_users
from yax_nb._trace.folding.grouping import frames_in
from yax_nb._trace.frames import Frame
from yax_nb._trace.tables import grouped
from yax_nb._tree.dataflow import reached

MAX_NODES = 1_000_000
MAX_DEPTH = 100


def check_depth(depth: int) -> None:
    """Refuses a level of nesting that a tree cannot hold."""
    if depth > MAX_DEPTH:
        raise TraceError(
            f"The trace is nested more than {MAX_DEPTH} levels deep, the most that a tree can hold. "
            "Trace a part of the model, or turn recursion into a scan."
        )


class Census:
    """A survey of one jaxpr and all its bodies. Making it refuses one that is too big, before any node is made."""

    def __init__(self, jaxpr: core.Jaxpr, frames: Mapping[str, Frame]) -> None:
        self._top, self._frames = jaxpr, frames
        self._sizes: dict[core.Jaxpr, int] = {}  # has every body as a key
        self._live: dict[core.Jaxpr, set[core.Var]] = {}
        self._has_scan = False
        self.has_users_body = False  # JAX may have cached such a body, with the values that its globals have now
        if self._size(jaxpr, 0) > MAX_NODES:
            raise TraceError(
                f"The trace has more than {MAX_NODES:,} equations, the most that a tree can hold. "
                "Trace a part of the model, or turn long Python loops into a scan."
            )

    def _size(self, jaxpr: core.Jaxpr, depth: int) -> int:
        """Returns the number of equations at and below a jaxpr, without markers. Sets the flags on the way."""
        check_depth(depth)
        if jaxpr not in self._sizes:
            size = 0
            for eqn in jaxpr.eqns:
                size += eqn.primitive is not marker_p
                for body in compat.bodies(eqn):
                    self._has_scan |= eqn.primitive.name == "scan"
                    self.has_users_body |= is_users(body.jaxpr.debug_info.func_filename or "")
                    size += self._size(body.jaxpr, depth + 1)
            self._sizes[jaxpr] = size
        return self._sizes[jaxpr]

    @cached_property
    def returned(self) -> set[Frame]:
        """The calls that have a marked result somewhere."""
        return {frame for jaxpr in self._sizes for frame, _ in self._results(jaxpr)}

    def is_ghost(self, frame: Frame) -> bool:
        """Whether the call is from the trial run that `nn.scan` makes of its body.

        That run leaves behind whatever does not depend on the carry, and the real one makes the call again.
        """
        return self._has_scan and any(
            frame not in self._real.get(_identity(frame), (frame,)) for frame in frame.lineage()
        )

    def is_live(self, jaxpr: core.Jaxpr, eqn: core.JaxprEqn) -> bool:
        """Whether an equation of this jaxpr has an effect, or leads to an effect or a result."""
        return bool(eqn.effects) or not self._live_vars(jaxpr).isdisjoint(eqn.outvars)

    @cached_property
    def _real(self) -> dict[Hashable, list[Frame]]:
        """The real calls for each `_identity`: those whose results are used, or failing that, those with results."""
        used = {
            frame
            for jaxpr in reached([self._top], self._live_bodies)
            for frame, result in self._results(jaxpr)
            if isinstance(result, core.Literal) or result in self._live_vars(jaxpr)
        }
        with_results = grouped((_identity(frame), frame) for frame in self.returned)
        return with_results | grouped((_identity(frame), frame) for frame in used)

    def _live_bodies(self, jaxpr: core.Jaxpr) -> list[core.Jaxpr]:
        return [body.jaxpr for eqn in jaxpr.eqns if self.is_live(jaxpr, eqn) for body in compat.bodies(eqn)]

    def _results(self, jaxpr: core.Jaxpr) -> Iterator[tuple[Frame, Any]]:
        """Yields each marked result in one body, after the frame of its call."""
        for eqn in jaxpr.eqns:
            if eqn.primitive is marker_p and eqn.params["role"] in ("out", "empty"):
                around = frames_in(reversed(eqn.source_info.name_stack.stack), self._frames)
                if frame := next(around, None):
                    yield frame, eqn.invars[0]

    def _live_vars(self, jaxpr: core.Jaxpr) -> set[core.Var]:
        """Returns the variables of one body that lead to its results or effects.

        A `Graph` could tell too, but it would copy a shared body for each call, on every trace with a scan.
        """
        if jaxpr not in self._live:
            live = {atom for atom in jaxpr.outvars if isinstance(atom, core.Var)}
            for eqn in reversed(jaxpr.eqns):
                if eqn.effects or not live.isdisjoint(eqn.outvars):
                    live.update(atom for atom in eqn.invars if isinstance(atom, core.Var))
            self._live[jaxpr] = live
        return self._live[jaxpr]


def _identity(frame: Frame) -> Hashable:
    """Returns a key that is equal for the calls that each run of a body makes at one point."""
    return (frame.parent, frame.names[-1].exact) if frame.kind in ("module", "function") else frame
