"""What the trace knows of an op in a `Graph`: the calls around it, and its place in the source."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from yax_nb._jaxpr import compat
from yax_nb._jaxpr.graph import Op
from yax_nb._trace import callsites
from yax_nb._trace.folding.grouping import is_transform
from yax_nb._trace.folding.places import place_of
from yax_nb._trace.frames import Frame
from yax_nb._tree.nodes import Expr
from yax_nb._tree.snippets import place
from yax_nb._tree.symbols import path_text


class Framed(Protocol):
    """A region or a recording."""

    body: compat.Body

    @property
    def frames(self) -> Mapping[str, Frame]: ...


def frames_of(op: Op, traced: Framed) -> list[Frame]:
    """Outermost first."""
    return [traced.frames[entry.name] for entry in op.scopes() if entry.name in traced.frames]


def differentiates(entry: Any) -> bool:
    return is_transform(entry) and entry.name in ("jvp", "transpose")


def is_differentiated(op: Op) -> bool:
    return any(map(differentiates, op.scopes()))


def outermost_undifferentiated(node: Expr, traced: Framed) -> Frame | None:
    """The outermost call around an equation that does not differentiate it."""
    around, jaxpr = compat.locate(traced.body, place_of(node).address)
    entries = [
        entry for eqn in (*around, jaxpr.eqns[place_of(node).start]) for entry in eqn.source_info.name_stack.stack
    ]
    inside = itertools.takewhile(lambda entry: not differentiates(entry), reversed(entries))
    return next((traced.frames[entry.name] for entry in reversed([*inside]) if entry.name in traced.frames), None)


def _traceback(op: Op) -> Any:
    """The body of a function of JAX's may come from a cache, with the traceback of another call."""
    return next(filter(compat.is_jaxs, op.around), op.eqn).source_info.traceback


def spot_of(op: Op) -> callsites.Spot | None:
    return callsites.read(_traceback(op))[0]


def functions_of(op: Op) -> list[Any]:
    """The inlined functions of `jax.nn` that it is in."""
    return [call.function for call in callsites.read(_traceback(op))[1]]


def where(frames: Sequence[Frame], op: Op) -> str:
    line, path = callsites.line_in(_traceback(op)), frames and path_text(frames[-1].path)
    return f"in {path or 'the top level'}" + (f" ({place(line[0], line[1], is_short=True)})" if line else "")
