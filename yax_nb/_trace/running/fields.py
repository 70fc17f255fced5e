"""Copies of modules' fields that are safe to keep: no tracer, and no live module."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Mapping
from typing import Any

import jax

from yax_nb._frameworks.pytrees import is_array, is_tracer
from yax_nb._frameworks.registry import frameworks, is_module
from yax_nb._frameworks.statics import Detached
from yax_nb._tree.attributes import closed_over

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


class Detacher:
    """Gives one copy of a module or function that many fields hold, and keeps nothing of the trace alive."""

    def __init__(self) -> None:
        self._safe: dict[int, Any] = {}
        self._copies: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def __call__(self, value: Any) -> Any:
        """`value` itself if it is safe."""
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
        if is_array(value):
            return jax.ShapeDtypeStruct(value.shape, value.dtype) if is_tracer(value) else value
        for framework in frameworks():
            if (stand_in := framework.detach(value, self)) is not value:
                return stand_in
        if isinstance(value, types.FunctionType):
            captured = [*closed_over(value).values(), *(value.__defaults__ or ())]
            return value if self._is_safe(captured) else _hollow(value)
        if isinstance(value, types.MethodType):
            return value if self._is_safe([value.__self__]) else _hollow(value.__func__)
        if isinstance(value, functools.partial):
            if self._is_safe([value.func, *value.args, *value.keywords.values()]):
                return value
            return Detached(f"partial({getattr(value.func, '__name__', '...')}, ...)")
        if isinstance(value, Mapping):
            return value if self._is_safe(value.values()) else {k: self(item) for k, item in value.items()}
        if isinstance(value, tuple | list):
            return value if self._is_safe(value) else tuple(map(self, value))
        if dataclasses.is_dataclass(value) and not self._is_safe(getattr(value, "__dict__", {}).values()):
            return Detached(type(value).__name__)
        return value

    def _is_safe(self, values: Any) -> bool:
        return all(self(value) is value for value in values)


def _hollow(fn: Any) -> Any:
    """A function that `source` can show but that nobody can call."""
    cells = tuple(types.CellType() for _ in fn.__code__.co_freevars)
    copy = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, None, cells)
    vars(copy)["_yax_detached"] = True
    return copy
