"""Which frameworks there are. None is imported before the user has imported its library.

A value can belong to a library only once that is imported, so `sys.modules` tells which adapters are needed.
"""

import functools
import importlib
import sys
from typing import Any

from yax_nb._frameworks.interface import Framework, Objects

# For each module that a user may import: the folder of our adapter, and the module that has its layers.
_ADAPTERS = {
    "flax.linen": ("linen", "flax.linen"),
    "flax.nnx": ("nnx", "flax.nnx"),
    "equinox": ("equinox", "equinox.nn"),
}
NAMESPACES = tuple(layers for _, layers in _ADAPTERS.values())
LIBRARIES = {name.partition(".")[0] for name in _ADAPTERS}


def frameworks() -> tuple[Framework, ...]:
    """Returns the adapters of the libraries that are imported now."""
    return _load(tuple([name for name in _ADAPTERS if name in sys.modules]))


@functools.cache
def _load(libraries: tuple[str, ...]) -> tuple[Framework, ...]:
    return tuple(importlib.import_module(f"{__package__}.{_ADAPTERS[name][0]}").FRAMEWORK for name in libraries)


def framework_of(value: Any) -> Framework | None:
    """Returns the framework of a module, or of another object that calls may change. Returns None for all else."""
    objects = objects_of(value)
    return next((each for each in frameworks() if each.is_module(value) or (objects and each.objects is objects)), None)


def is_module(value: Any) -> bool:
    return any(framework.is_module(value) for framework in frameworks())


def is_box(value: Any) -> bool:
    """Whether it wraps one array with notes on it, as `nn.Partitioned` does."""
    return any(isinstance(value, framework.box_types) for framework in frameworks())


def is_object(value: Any) -> bool:
    """Whether a call may change `value` in place, as it may an NNX module. It is then a leaf of our pytrees."""
    return _objects_of(type(value)) is not None  # type: ignore[arg-type]


def objects_of(value: Any) -> Any:
    """Returns the class of `Objects` that takes such a value apart, or None."""
    return _objects_of(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _objects_of(cls: type) -> type[Objects] | None:
    return next((each.objects for each in frameworks() if each.objects and issubclass(cls, each.objects.kinds)), None)


def is_state(value: Any) -> bool:
    """Whether a value is a pytree of statistics that is passed beside its model."""
    return any(isinstance(value, framework.state_types) for framework in frameworks())
