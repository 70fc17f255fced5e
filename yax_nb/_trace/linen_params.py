"""Flax traces a param's initialiser in every call, to check the stored shape. That is half of a Linen trace."""

import functools
import inspect
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import flax.linen as nn
from flax.core import meta


class ShapeChecks:
    """The checks that Flax has passed in one trace. Another just like one of them is spared."""

    def __init__(self) -> None:
        self._passed: set[Hashable] = set()

    @contextmanager
    def sparing(self, module: nn.Module) -> Iterator[None]:
        """Shadows `param` on this bound instance while one of its methods runs."""
        param = functools.partial(self._param, module)
        if type(module).param is nn.Module.param:
            vars(module).setdefault("param", param)
        try:
            yield
        finally:
            if vars(module).get("param") is param:  # `setup` may have assigned one of its own
                del vars(module)["param"]

    def _param(self, module: nn.Module, /, name: str, init_fn: Any, *args: Any, unbox: bool = True, **kw: Any) -> Any:
        check = _check(init_fn, args, module.get_variable("params", name)) if unbox and not kw else None
        if check in self._passed:
            return module.variable("params", name).value
        value = nn.Module.param(module, name, init_fn, *args, unbox=unbox, **kw)  # type: ignore[call-overload]
        if check is not None:
            self._passed.add(check)
        return value


def _check(init_fn: Any, args: tuple[Any, ...], stored: Any) -> Hashable:
    """None unless the call is `init_fn(key, shape, dtype)` for the very shape that is stored."""
    code = getattr(inspect.unwrap(init_fn), "__code__", None)
    shape = getattr(stored.value if isinstance(stored, meta.Partitioned) else stored, "shape", None)
    if code is None or not 1 <= len(args) <= 2 or type(args[0]) is not tuple:
        return None
    if not all(type(size) is int for size in args[0]) or args[0] != shape:
        return None
    return code, shape, *map(repr, args[1:])
