"""Copies of modules' fields that are safe to keep: no tracer, and no live module."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax

from yax_nb._trace.pytrees import is_array, is_stateful, is_tracer
from yax_nb._tree.attributes import closed_over

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A Linen module that another holds as a field."""

    module_ty: type
    fields: dict[str, Any]

    def __repr__(self) -> str:
        return self.module_ty.__name__


class Detached:
    """Stands for a value that belonged to the running trace."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


@functools.lru_cache(maxsize=256)
def _field_names(module_ty: Any) -> tuple[str, ...]:
    return tuple(f.name for f in dataclasses.fields(module_ty) if f.init and f.name not in ("parent", "name"))


def linen_fields(module: nn.Module) -> dict[str, Any]:
    module_ty: Any = type(module)
    return {name: getattr(module, name) for name in _field_names(module_ty)}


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
            if isinstance(value, nn.Module | types.FunctionType):
                self._copies[key] = weakref.ref(value), copy
        return copy

    def _copy(self, value: Any) -> Any:
        if is_array(value):
            return jax.ShapeDtypeStruct(value.shape, value.dtype) if is_tracer(value) else value
        if isinstance(value, nn.Module):
            return Blueprint(type(value), {name: self(item) for name, item in linen_fields(value).items()})
        if is_stateful(value) or isinstance(value, nn.Variable):
            return Detached(type(value).__name__)
        if isinstance(value, types.FunctionType):
            return self._function(value)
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

    def _function(self, fn: types.FunctionType) -> Any:
        return fn if self._is_safe([*closed_over(fn).values(), *(fn.__defaults__ or ())]) else _hollow(fn)

    def _is_safe(self, values: Any) -> bool:
        return all(self(value) is value for value in values)


def _hollow(fn: Any) -> Any:
    """A function that `source` can show but that nobody can call."""
    cells = tuple(types.CellType() for _ in fn.__code__.co_freevars)
    copy = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, None, cells)
    vars(copy)["_yax_detached"] = True
    return copy


def revive(value: Any, made: dict[int, Any]) -> Any:
    """The unbound module that a blueprint describes. LookupError if part of it stayed in its trace."""
    if isinstance(value, Blueprint):
        if id(value) not in made:
            fields = {name: revive(item, made) for name, item in value.fields.items()}
            made[id(value)] = value.module_ty(**fields, parent=None)
        return made[id(value)]
    if isinstance(value, Detached | jax.ShapeDtypeStruct) or hasattr(value, "_yax_detached"):
        raise LookupError(value)
    if type(value) is tuple:
        return tuple(revive(item, made) for item in value)
    if type(value) is dict:
        return {key: revive(item, made) for key, item in value.items()}
    return value
