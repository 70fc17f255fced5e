"""Spares Flax from checking like params again and again.

Flax traces a param's initialiser in every call, to check the stored shape. That is half of a Linen trace. Once it has
passed an initialiser with some arguments, the next param with the same ones is read as a plain variable.
"""

import enum
import functools
import types
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import flax.linen as nn
import numpy as np
from flax.core import meta

from yax_nb._frameworks.linen.state import fields_of
from yax_nb._tree.attributes import closed_over

_MAX_DEPTH = 4  # of functions that close over functions


class ShapeChecks:
    """The checks that Flax has passed in one trace. Another just like one of them is spared."""

    def __init__(self) -> None:
        self._passed: set[Hashable] = set()

    @contextmanager
    def sparing(self, module: nn.Module) -> Iterator[None]:
        """Shadows `param` on this bound instance while one of its methods runs."""
        param = functools.partial(self._param, module)
        if type(module).param is nn.Module.param and nn.Module.param.__globals__ is vars(nn.module):  # not patched
            vars(module).setdefault("param", param)
        try:
            yield
        finally:
            if vars(module).get("param") is param:  # `setup` may have assigned one of its own
                del vars(module)["param"]

    def _param(self, module: nn.Module, /, name: str, init_fn: Any, *args: Any, unbox: bool = True, **kw: Any) -> Any:
        """Stands in for `nn.Module.param`, and leaves any call that is not known to pass to that."""
        check = _check(init_fn, args, module.get_variable("params", name)) if unbox and not kw else None
        if check in self._passed:
            return module.variable("params", name).value
        value = nn.Module.param(module, name, init_fn, *args, unbox=unbox, **kw)  # type: ignore[call-overload]
        if check is not None:
            self._passed.add(check)
        return value


def _check(init_fn: Any, args: tuple[Any, ...], stored: Any) -> Hashable:
    """Returns a key for Flax's check, or None unless the call is `init_fn(key, shape, dtype)` for the stored shape."""
    shape = getattr(stored.value if isinstance(stored, meta.Partitioned) else stored, "shape", None)
    if not args or type(args[0]) is not tuple:
        return None
    try:
        check = _settings((init_fn, *args), depth=0)
    except LookupError:
        return None
    return check if args[0] == shape else None


def _settings(value: Any, depth: int) -> Hashable:
    """Returns all that an initialiser goes by. Raises `LookupError` if it can reach more, such as random streams."""
    if value is None or isinstance(value, int | float | str | type | np.dtype | enum.Enum):
        return value
    if type(value) is tuple:
        return tuple([_settings(item, depth) for item in value])
    if type(value) is not types.FunctionType or depth > _MAX_DEPTH:
        raise LookupError
    cells = list(closed_over(value).values())
    if value.__module__ == nn.DenseGeneral.__module__:  # its wrappers read only the module's fields
        cells = [tuple(fields_of(cell).values()) if isinstance(cell, nn.Module) else cell for cell in cells]
    defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    return value.__code__, _settings((*cells, *defaults), depth + 1)
