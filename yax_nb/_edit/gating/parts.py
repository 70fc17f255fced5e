"""What holds for every edit of a part of a node's output: `patch(at=)` and `sweep(over=)`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp

from yax_nb._errors import EditError
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import describe, shape_of

T = TypeVar("T")
Axes = tuple[int, ...]


def common_shape(arrays: Sequence[Any], option: str, where: str) -> tuple[int, ...]:
    """Returns the one shape of these arrays. In arrays of different shapes, an axis would mean different things."""
    shapes = set(map(shape_of, arrays))
    if len(shapes) != 1:
        raise EditError(
            f"`{option}` needs a result of one shape, and {where} returns "
            f"{', '.join(map(describe, arrays)) or 'no array'}. Select the node that makes the array you mean."
        )
    return shapes.pop()


class Unmapped(Generic[T]):
    """Translates an option that names axes of a node's output, for a node under `vmap`.

    Users count the axes as `out_shape` shows them, but an edit does not see the mapped ones. `translate` gets those,
    and says what the option comes to without them, or None if it picks along one of them.
    """

    def __init__(self, node: Expr, option: str, translate: Callable[[Axes], T | None]) -> None:
        self._option, self._translate, self._where = option, translate, node.xpath
        self._shape = common_shape([output.value for output in node.outputs], option, node.xpath)
        self._noted = getattr(node.outputs[0], "_mapped", ()) if node._is_call else None
        self._known: dict[int, tuple[T, bool]] = {}

    def for_shape(self, seen: tuple[int, ...]) -> tuple[T, bool]:
        """Returns the translation for the shape that the edit sees, and whether the mapped axes surely come first.

        It is worked out in the trace that `sub` makes. Later ones have other sizes, and the same axes.
        """
        if len(seen) not in self._known:
            self._known[len(seen)] = self._worked_out(seen)
        return self._known[len(seen)]

    def _worked_out(self, seen: tuple[int, ...]) -> tuple[T, bool]:
        """Tries each set of axes whose removal leaves the shape `seen`. All of them must give the same translation."""
        shape = self._shape
        choices = itertools.combinations(range(len(shape)), max(0, len(shape) - len(seen)))
        fitting = [axes for axes in choices if tuple(n for at, n in enumerate(shape) if at not in axes) == seen]
        if self._noted is not None and tuple(sorted(self._noted)) in fitting:
            fitting = [tuple(sorted(self._noted))]
        readings = list(map(self._translate, fitting))
        if len(set(map(repr, readings))) != 1:
            raise EditError(
                f"{self._where} runs under `vmap`, and its shape {shape} does not tell which axes are mapped, so "
                f"`{self._option}` could mean several things. Trace it with sizes that differ, or select a module."
            )
        if readings[0] is None:
            raise EditError(
                f"`{self._option}` picks along an axis that `vmap` maps at {self._where}: of its shape {shape}, an "
                f"edit sees only {seen}. Select a node around the map."
            )
        return readings[0], fitting == [tuple(range(len(fitting[0])))]


def is_mapped(node: Expr) -> bool:
    return "vmap" in node._setting.transforms


def where(is_edited: Any, new: Any, old: Any) -> Any:
    """As `jnp.where`, but the result has the shape and the sharding of `old`."""
    return jnp.where(broadcast_like(is_edited, old), broadcast_like(new, old), old)


def broadcast_like(value: Any, like: Any) -> Any:
    """Broadcasts `value` to the shape of `like`, and to its sharding along explicit axes."""
    value, sharding = jnp.broadcast_to(value, like.shape), jax.typeof(like).sharding
    return jax.sharding.reshard(value, sharding) if any(sharding.spec) else replicated(value)


def replicated(value: Any) -> Any:
    """Returns the value with no sharding along explicit axes."""
    sharding = jax.typeof(value).sharding
    return jax.sharding.reshard(value, sharding.update(spec=jax.P())) if any(sharding.spec) else value
