"""Lets the result of a `%%yax` cell go wherever a Mox does.

That result's class is in `_magics`, which the other packages may not import. They know it only as a `HasMox`.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class HasMox:
    """Marks an object that stands for the Mox that it holds."""

    mox: Any


def takes_results(fn: Callable[P, T]) -> Callable[P, T]:
    """Decorates a public function so that each `HasMox` among its arguments is replaced by its Mox."""

    def plain(value: Any) -> Any:
        return value.mox if isinstance(value, HasMox) else value

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return fn(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})

    return call
