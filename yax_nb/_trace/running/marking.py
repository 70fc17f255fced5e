"""Marks the values of a call in the jaxpr: its arguments, its results, and the variables that it holds.

A named scope tells which equations a call made, but not which values went in and out. A marker, which is an identity
primitive, does. Arguments are marked on the side and passed on as they are, since rebuilding them would break `q is kv`
and lists that the callee fills.

Frames outlive the trace, so `Detacher` makes copies of their static values that hold no tracer.
"""

import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from yax_nb._frameworks.interface import Args, Held, Host, Kwargs
from yax_nb._frameworks.pytrees import Skeleton, dicts_in, flatten, is_array, is_tracer
from yax_nb._frameworks.registry import frameworks, is_module
from yax_nb._frameworks.statics import Detached, captured_by
from yax_nb._jaxpr.markers import mark
from yax_nb._trace.frames import MADE, CallFrame, Frame, ModuleFrame
from yax_nb._tree.symbols import KeyPath, shape_of

_RESULTS_WITH_VARIABLES = 4  # any one result may turn out dead, and take its marker along


class Marking:
    """Marks the calls of one trace, and notes their structure in their frames."""

    def __init__(self) -> None:
        self.detach = Detacher()
        self.inputs: dict[int, int] = {}  # id of a tracer -> its index among the traced call's arrays
        self._shapes: dict[Frame, dict[tuple[str, KeyPath], tuple[int, ...]]] = {}  # of each model's variables

    def note_arguments(self, frame: CallFrame, args: Args, kwargs: Kwargs) -> list[Any]:
        """Notes the structure and the static values of a call's arguments in its frame. Returns the arrays."""
        leaves, treedef = flatten((args, kwargs))
        frame.takes = Skeleton(leaves, treedef)
        frame.statics = [None if value else self.detach(leaf) for leaf, value in zip(leaves, frame.takes.values)]
        return [leaf for leaf, value in zip(leaves, frame.takes.values) if value]

    def enter(self, frame: CallFrame, host: Host | None, arrays: list[Any], given: Args) -> Callable[[Any], Any]:
        """Marks a call that is `given` these values, with `arrays` in them. Returns what marks its result."""
        before = self._before(frame, host) if host and isinstance(frame, ModuleFrame) and frame.top is frame else []
        for index, array in enumerate(arrays):
            mark(array, "in", index)
        # The ids of the containers that the caller holds too. If the call returns one, it must not be rebuilt.
        shared = {*map(id, given), *map(id, dicts_in(given))} if not all(map(is_array, given)) else set()
        return functools.partial(self._leave, frame, host, before, shared)

    def _leave(self, frame: CallFrame, host: Host | None, before: list[Held], shared: set[int], out: Any) -> Any:
        """Marks each array of a call's result, and returns the result with the marked arrays in it."""
        variables = self._after(frame, host, before) if host and isinstance(frame, ModuleFrame) else []
        leaves, treedef = flatten(out)
        frame.gives, marked = Skeleton(leaves, treedef), dict[int, Any]()
        for index, array in enumerate(leaf for leaf, value in zip(leaves, frame.gives.values) if value):
            marked.setdefault(
                id(array), mark(array, "out", index, variables if index < _RESULTS_WITH_VARIABLES else ())
            )
        if not marked:
            mark(0, "empty", 0, variables)
        return _handed_on(out, marked, shared)

    def _before(self, frame: ModuleFrame, host: Host) -> list[Held]:
        """Returns the model's variables at the start of its outermost call, and notes their shapes."""
        held, frame.initializes = host.all_variables(), host.is_initializing()
        self._shapes[frame] = {item[:2]: shape_of(item.value) for item in held}
        return held

    def _after(self, frame: ModuleFrame, host: Host, before: list[Held]) -> list[Any]:
        """Notes the variables that the tree needs from this call. Returns those that only a marker can tell."""
        shapes, held, made = self._shapes[frame.top], before, []
        # The outermost call notes all variables. An inner one notes only those that look different from there, as one
        # layer of a stack does.
        if frame.top is frame:
            now = host.all_variables() if host.model.framework.declares_weights else ()
            made = [item for item in now if item[:2] not in shapes]
        else:
            own = (item for item in host.own_variables() if item[:2] in shapes or item.collection == "params")
            held = [item for item in own if shapes.get(item[:2]) != shape_of(item.value)]
        indices = [*(self.inputs.get(id(item.value)) for item in held), *(MADE for _ in made)]
        frame.variables = [(item._replace(value=jax.typeof(item.value)), at) for item, at in zip(held + made, indices)]
        return [item.value for item, at in zip(held, indices) if at is None]


def _handed_on(value: Any, marked: Mapping[int, Any], shared: set[int]) -> Any:
    """Returns `value` with the tracers in its built-in containers replaced by their marked twins.

    Other objects, and containers that the caller holds too, must keep their identity and stay as they are.
    """
    if is_tracer(value):
        return marked.get(id(value), value)
    kind = type(value)
    if kind is not tuple and id(value) in shared:
        return value
    if kind is tuple or kind is list:
        return kind(_handed_on(item, marked, shared) for item in value)
    if kind is dict:
        return {key: _handed_on(item, marked, shared) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(_handed_on(item, marked, shared) for item in value)
    return value


# Copies of modules' fields that are safe to keep: no tracer, and no live module.

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


class Detacher:
    """Gives one copy of a module or function that many fields hold, and keeps nothing of the trace alive."""

    def __init__(self) -> None:
        self._safe: dict[int, Any] = {}
        self._copies: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def __call__(self, value: Any) -> Any:
        """Returns `value` itself if it is safe to keep, and else a copy or a description that is."""
        key = id(value)
        if type(value) in _ATOMS or isinstance(value, type) or key in self._safe:
            return value
        if key in self._copies and self._copies[key][0]() is value:
            return self._copies[key][1]
        self._safe[key] = value  # until shown otherwise, which ends a cycle
        copy = self._copy(value)
        if copy is not value:
            del self._safe[key]
            if isinstance(value, types.FunctionType) or is_module(value):
                self._copies[key] = weakref.ref(value), copy
        return copy

    def _copy(self, value: Any) -> Any:
        """Does the work of `__call__` for a value that is not cached."""
        if is_array(value):
            return jax.ShapeDtypeStruct(value.shape, value.dtype) if is_tracer(value) else value
        for framework in frameworks():
            if (stand_in := framework.detach(value, self)) is not value:
                return stand_in
        if not self._is_safe(captured_by(value)):
            if isinstance(value, functools.partial):
                return Detached(f"partial({getattr(value.func, '__name__', '...')}, ...)")
            return _hollow(value.__func__ if isinstance(value, types.MethodType) else value)
        if isinstance(value, Mapping):
            return value if self._is_safe(value.values()) else {k: self(item) for k, item in value.items()}
        if isinstance(value, tuple | list):
            return value if self._is_safe(value) else tuple(map(self, value))
        if dataclasses.is_dataclass(value) and not self._is_safe(getattr(value, "__dict__", {}).values()):
            return Detached(type(value).__name__)
        return value

    def _is_safe(self, values: Iterable[Any]) -> bool:
        return all(self(value) is value for value in values)


def _hollow(fn: Any) -> Any:
    """Returns a copy of a function without its closure and defaults, which `source` can show but nobody should call."""
    cells = tuple(types.CellType() for _ in fn.__code__.co_freevars)
    copy = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, None, cells)
    vars(copy)["_yax_detached"] = True
    return copy
