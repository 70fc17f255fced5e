"""Sees the arguments and the result of chosen Python functions, which a jaxpr does not keep.

While `noting` is on, each call of one ends in a marker that holds its arrays and a `CallNote` of the rest.
"""

import inspect
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import jax

from yax_nb._errors import TraceError
from yax_nb._frameworks.interface import set_to
from yax_nb._frameworks.pytrees import Template, is_tracer, take_arrays
from yax_nb._jaxpr import markers
from yax_nb._trace.callsites import is_inlined

# Part of the key of `jit`'s cache, which would otherwise hand back a jaxpr without the marker.
_watched = jax.make_user_context(frozenset())
_running: ContextVar[dict[int, Any]] = ContextVar("yax_running")  # arguments, by the id of the frame


@dataclass(frozen=True, eq=False)
class CallStart:
    """The note in a marker before the equations of a call. Inlined `jax.nn` functions get no such marker."""

    code: CodeType


@dataclass(frozen=True, eq=False)
class CallNote:
    """The note in the marker that ends a call. Its operands are the tracers of `arguments`, then of `result`."""

    code: CodeType
    arguments: Template  # pairs of a parameter's name and its value; the items of `*args` go by their index
    result: Template
    start: CallStart


def _on_call(frame: FrameType) -> None:
    """Keeps the arguments of a watched function as it starts, before its code can rebind them."""
    if frame.f_code in _watched.value:
        names, rest, keywords, values = inspect.getargvalues(frame)
        count = frame.f_code.co_argcount
        given: list[tuple[Any, Any]] = [(name, values[name]) for name in names]
        given[count:count] = enumerate(values[rest] if rest else ())
        given += values[keywords].items() if keywords else ()
        _running.get()[id(frame)] = *take_arrays(given, is_tracer), (start := CallStart(frame.f_code))
        if not is_inlined(frame.f_code):
            markers.mark(0, "call", start)


def _on_return(frame: FrameType, value: Any) -> None:
    """Emits the marker that ends the call of a watched function."""
    if frame.f_code in _watched.value and id(frame) in _running.get():
        (operands, arguments, start), (results, result) = _running.get().pop(id(frame)), take_arrays(value, is_tracer)
        markers.mark(0, "call", CallNote(frame.f_code, arguments, result, start), [*operands, *results])


@contextmanager
def noting(codes: frozenset[CodeType]) -> Iterator[None]:
    """Watches the functions with this code until the block ends, beside those that are watched already."""
    if codes <= _watched.value:
        yield
    else:
        with set_to(_running, _running.get({})), _hooks(codes), _watched(codes | _watched.value):
            yield


if sys.version_info >= (3, 12):
    _lock = threading.Lock()
    _users: Counter[CodeType] = Counter()  # `sys.monitoring` is one for all threads
    _NAME, _EVENTS = "yax_nb", sys.monitoring.events

    def _tool() -> int:
        """Returns our tool id of `sys.monitoring`. If we have none, claims one and registers the callbacks."""
        names = {sys.monitoring.get_tool(number): number for number in (4, 3)}  # the rest are spoken for
        if _NAME not in names and None not in names:
            raise TraceError(f"This edit needs a tool id of `sys.monitoring`, and {list(names)} hold the free ones.")
        if _NAME not in names:
            sys.monitoring.use_tool_id(tool := names.setdefault(_NAME, names[None]), _NAME)
            sys.monitoring.register_callback(tool, _EVENTS.PY_START, lambda *_: _on_call(sys._getframe(1)))
            sys.monitoring.register_callback(tool, _EVENTS.PY_RETURN, lambda *a: _on_return(sys._getframe(1), a[2]))
        return names[_NAME]

    def _count(codes: frozenset[CodeType], change: int) -> None:
        """Changes the number of users of each code. Events are on while it has any, and the last one frees the id."""
        with _lock:
            tool = _tool()
            for code in codes:
                _users[code] += change
                sys.monitoring.set_local_events(tool, code, _EVENTS.PY_START | _EVENTS.PY_RETURN if _users[code] else 0)
            if not _users.total():
                _users.clear()
                sys.monitoring.free_tool_id(tool)

    @contextmanager
    def _hooks(codes: frozenset[CodeType]) -> Iterator[None]:
        _count(codes, 1)
        try:
            yield
        finally:
            _count(codes, -1)

else:

    @contextmanager
    def _hooks(codes: frozenset[CodeType]) -> Iterator[None]:
        ids = set(map(id, codes | _watched.value))  # a code object's hash is slow

        def profile(frame: FrameType, event: str, value: Any) -> None:
            if id(frame.f_code) in ids:
                if event == "call":
                    _on_call(frame)
                elif event == "return":
                    _on_return(frame, value)

        before: Any = sys.getprofile()
        sys.setprofile(profile)
        try:
            yield
        finally:
            sys.setprofile(None)
            # `cProfile` shows as an object that is no function.
            if before is not None and not callable(before):
                before.enable()
            else:
                sys.setprofile(before)
