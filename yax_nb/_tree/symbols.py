"""The values that flow between nodes, and small helpers for shapes, dtypes and key paths.

A symbol is to the tree what a variable is to a jaxpr. Nodes are connected where the output of one is the argument of
another, or is among that argument's `_sources`. `dataflow.py` follows both.
"""

import functools
import math
from collections.abc import Container, Hashable, Iterable
from typing import Any, NamedTuple

import jax

Key = str | int
KeyPath = tuple[Key, ...]


class Origin(NamedTuple):
    """Names the stored array that a value is a view of: transposed, cast, or one layer of a stack."""

    stored: "Var"
    # For each axis of the view, the stored axis that it is. None once a reshape has mixed them.
    axes: tuple[int, ...] | None
    stops: int = 0  # how many `stop_gradient` lie between


class Symbol:
    """An abstract array. `value` has its `shape` and `dtype`; symbols compare by identity.

    >>> mox.outputs[0].value.shape
    (3, 2)
    """

    __slots__ = ("value",)
    _sources: tuple["Symbol", ...] = ()  # only a `Var` has any

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({describe(self.value)})"


class Var(Symbol):
    """A value that is computed, or passed in.

    >>> yax.query("//relu", mox)[0].outputs
    (Var(float32[3,8]),)
    """

    __slots__ = ("_mapped", "_origin", "_sources")

    def __init__(self, value: Any, sources: tuple[Symbol, ...] = (), origin: Origin | None = None) -> None:
        self.value = value
        # What it is handed on from with no equation between: across the edge of a loop or a
        # branch, or through a module that returns its argument.
        self._sources = sources
        self._origin = origin
        # The axes that enclosing `vmap`s added, innermost first. Known for what a call hands on.
        self._mapped: tuple[int, ...] = ()


class Literal(Symbol):
    """A scalar that was known while tracing.

    >>> float(yax.query("//relu//max", mox)[0].inputs[1].const)
    0.0
    """

    __slots__ = ("const",)

    def __init__(self, value: Any, const: Any) -> None:
        self.value = value
        self.const = const


class Weight(NamedTuple):
    """One array of a model's variables, in its stored shape: all scanned or mapped layers together."""

    collection: str
    path: KeyPath  # as in `@path`, and then the variable's name
    symbol: Symbol
    identity: Hashable  # equal for shared and tied weights
    argument: KeyPath | None  # where the traced call takes it; None if closed over or computed
    sharding: Any
    is_counted: bool = True  # not if it is computed from other weights, or initialised beside them

    @property
    def size(self) -> int:
        return math.prod(self.symbol.value.shape)


def origin_of(symbol: Symbol) -> Origin | None:
    """Returns the array that `symbol` is a view of, which may be itself. A literal gives None."""
    if not isinstance(symbol, Var):
        return None
    return symbol._origin or Origin(symbol, tuple(range(len(shape_of(symbol.value)))))


def stored_of(symbol: Symbol) -> Symbol:
    """Returns the array that `symbol` is a view of, or else `symbol` itself."""
    return origin.stored if (origin := origin_of(symbol)) else symbol


def plain_keys(path: Iterable[Any]) -> KeyPath:
    """Returns JAX's key path as bare keys, indices and attribute names."""
    return tuple([k.key if hasattr(k, "key") else k.idx if hasattr(k, "idx") else k.name for k in path])


def starts_with(path: KeyPath, prefix: KeyPath) -> bool:
    return path[: len(prefix)] == prefix


def starts_with_any(path: KeyPath, prefixes: Container[KeyPath]) -> bool:
    return any(path[:length] in prefixes for length in range(len(path) + 1))


def path_text(path: Iterable[Any]) -> str:
    """Returns a text such as `block_0/attn/query`."""
    return "/".join(map(str, path))


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def bytes_of(value: Any) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def is_key(value: Any) -> bool:
    """Returns whether it is an array of random keys."""
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def dtype_of(value: Any) -> str:
    """Returns the name of a value's dtype. JAX's tokens, which order effects, have none and give "token"."""
    return _dtype_name(getattr(value, "dtype", "token"))


# NumPy takes microseconds to name a dtype, and every node asks.
_dtype_name = functools.lru_cache(maxsize=256, typed=True)(str)


def describe(value: Any) -> str:
    """Returns a text such as `float32[2,10]`."""
    return f"{dtype_of(value)}[{','.join(map(str, shape_of(value)))}]"
