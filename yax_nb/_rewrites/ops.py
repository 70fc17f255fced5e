"""Tells what the trace knows of an op in a `Graph`: the calls around it, and its place in the source."""

import itertools
from collections.abc import Mapping
from typing import Any

from yax_nb._jaxpr import compat
from yax_nb._jaxpr.graph import Op
from yax_nb._trace import callsites
from yax_nb._trace.folding.grouping import differentiates, frames_in
from yax_nb._trace.folding.spans import span_of
from yax_nb._trace.frames import Frame
from yax_nb._tree.nodes import Expr
from yax_nb._tree.snippets import place
from yax_nb._tree.symbols import KeyPath, path_text


def frames_of(op: Op, frames: Mapping[str, Frame]) -> list[Frame]:
    """Returns the frames around an op, the outermost first."""
    return list(frames_in(op.scopes(), frames))


def is_differentiated(op: Op) -> bool:
    return any(map(differentiates, op.scopes()))


def outermost_undifferentiated(node: Expr, body: compat.Body, frames: Mapping[str, Frame]) -> Frame | None:
    """Returns the outermost call around an equation that does not differentiate it."""
    around, jaxpr = compat.locate(body, span_of(node).address)
    entries = [
        entry for eqn in (*around, jaxpr.eqns[span_of(node).start]) for entry in eqn.source_info.name_stack.stack
    ]
    inside = itertools.takewhile(lambda entry: not differentiates(entry), reversed(entries))
    return next(frames_in(reversed([*inside]), frames), None)


def _traceback(op: Op) -> Any:
    """Returns the traceback of an op, or of the outermost call of JAX's own function that it is in.

    The body of such a function may come from a cache, with the traceback of another call.
    """
    return next(filter(compat.is_jaxs, op.around), op.eqn).source_info.traceback


def spot_of(op: Op) -> callsites.SourceSpot | None:
    return callsites.read(_traceback(op))[0]


def functions_of(op: Op) -> list[Any]:
    """Returns the inlined functions of `jax.nn` that an op is in."""
    return [call.function for call in callsites.read(_traceback(op))[1]]


def where(op: Op, frames: Mapping[str, Frame], start: KeyPath = ()) -> str:
    """Describes an op's place for a message. `start` is the path of the call that was traced."""
    line, around = callsites.line_in(_traceback(op)), frames_of(op, frames)
    path = path_text(around[-1].path if around else start)
    return f"in {path or 'the top level'}" + (f" ({place(line[0], line[1], is_short=True)})" if line else "")
