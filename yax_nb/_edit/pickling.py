"""A Mox is pickled as its function, the types of its call and its edits, and is traced again when it is read."""

import copyreg
from collections.abc import Callable
from typing import Any

from yax_nb._edit.records import Edit
from yax_nb._edit.replaying import replay
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._trace.arguments import abstract_array, take_call
from yax_nb._trace.program import Program
from yax_nb._trace.recording import recording_of
from yax_nb._trace.traces import Traces
from yax_nb._tree.nodes import Equation, Expr, Mox, walk


def register() -> None:
    copyreg.pickle(Mox, _reduce)
    copyreg.pickle(Equation, _reduce)


def _reduce(node: Expr) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    if node.parent is not None:
        return _node_at, (node._root, list(walk(node._root)).index(node))
    recording = recording_of(node)
    signature = next((plan.before for plan in recording.program.plans), recording.signature)
    args, kwargs, _ = signature.fill([abstract_array(aval, None) for aval in signature.avals])  # no devices
    return _traced, (recording.program.fn, args, kwargs, recording.mox.edits)


def _traced(fn: Callable[..., Any], args: Args, kwargs: Kwargs, edits: tuple[Edit, ...]) -> Mox:
    return replay(edits, Traces(Program(fn)).start(take_call(args, kwargs)[0]).mox)


def _node_at(root: Mox, index: int) -> Expr:
    return list(walk(root))[index]
