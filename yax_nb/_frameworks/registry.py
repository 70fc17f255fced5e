"""Which frameworks there are. None is imported before the user has imported its library."""

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any

from yax_nb._frameworks.interface import Framework, Objects
from yax_nb._tree.symbols import KeyPath

# The module that the user imports: our adapter for it, and where its layers are.
_ADAPTERS = {
    "flax.linen": ("linen", "flax.linen"),
    "flax.nnx": ("nnx", "flax.nnx"),
    "equinox": ("equinox", "equinox.nn"),
}
NAMESPACES = tuple(layers for _, layers in _ADAPTERS.values())
LIBRARIES = {name.partition(".")[0] for name in _ADAPTERS}


def frameworks() -> tuple[Framework, ...]:
    return _load(tuple([name for name in _ADAPTERS if name in sys.modules]))


@functools.cache
def _load(libraries: tuple[str, ...]) -> tuple[Framework, ...]:
    return tuple(importlib.import_module(f"{__package__}.{_ADAPTERS[name][0]}").FRAMEWORK for name in libraries)


def framework_of(value: Any) -> Framework | None:
    """Of a module, or of another object that calls may change."""
    return next((each for each in frameworks() if each.is_module(value) or each.is_object(type(value))), None)


def is_module(value: Any) -> bool:
    return any(framework.is_module(value) for framework in frameworks())


def is_box(value: Any) -> bool:
    return any(framework.is_box(value) for framework in frameworks())


def is_object(value: Any) -> bool:
    """Whether a call may change `value` in place, as it may an NNX module. It is then a leaf of our pytrees."""
    cls: Any = type(value)
    return _is_object(cls)


@functools.lru_cache(maxsize=1024)
def _is_object(cls: type) -> bool:
    return any(framework.is_object(cls) for framework in frameworks())


def take_objects(objects: Sequence[tuple[KeyPath, Any]]) -> tuple[Objects, list[tuple[KeyPath, Any]]]:
    return next(each for each in frameworks() if each.is_object(type(objects[0][1]))).take_objects(objects)


def is_state(value: Any) -> bool:
    """Whether a value is a pytree of statistics that is passed beside its model."""
    return any(framework.is_state(value) for framework in frameworks())
