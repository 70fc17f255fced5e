"""Keys for the static values of a call. They tell what a value was then, although it may be changed later.

A key that only held a config object would go on comparing equal to it after the user has changed a field, and the old
trace would be used. So a key also has a snapshot of the contents.
"""

import copy
import enum
import functools
import types
from collections.abc import Hashable
from typing import Any

import jax

from yax_nb._tree.attributes import closed_over

_ATOMS = frozenset({type(None), bool, int, str, bytes})
_CODE = (type, types.FunctionType, types.MethodType, types.ModuleType, enum.Enum)
# A config is small. What is larger, such as a tokenizer's vocabulary, is not looked into.
MAX_DEPTH, MAX_ITEMS = 8, 1000  # a named item takes two levels


class _UnhashableKey:
    """A value that cannot be hashed, compared with what it was at the time of the call."""

    def __init__(self, value: Any) -> None:
        leaves = jax.tree.leaves([value, *(item for _, item in _attributes(value))])
        # A copy of a jitted function equals nothing, so the memo has `deepcopy` keep the functions themselves.
        self.value = copy.deepcopy(value, {id(leaf): leaf for leaf in leaves if callable(leaf) and leaf is not value})

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _UnhashableKey) and (self.value == other.value) is True


def static_key(leaf: Any) -> Hashable:
    """Returns a key that is equal for equal values of one type, as long as neither has changed."""
    if isinstance(leaf, float):
        return contents(leaf)
    try:
        hash(leaf)
    except TypeError:
        return _UnhashableKey(leaf)
    return leaf, contents(leaf)


def contents(value: Any, depth: int = 0) -> Any:
    """Returns what `==` against the same live object would miss: its type, its items and its public attributes."""
    kind = type(value)
    if kind in _ATOMS:
        return kind, value
    if isinstance(value, float):
        return float, repr(value)  # nan equals itself, and -0.0 is not 0.0
    items: Any = None
    if isinstance(value, tuple | list | set):
        items = value
    elif isinstance(value, dict):
        items = value.items()
    elif not callable(value) and not isinstance(value, _CODE):
        items = [item for item in _attributes(value) if not item[0].startswith("_")]
    if items is None or depth > MAX_DEPTH or len(items) > MAX_ITEMS:
        return value if isinstance(value, _CODE) else kind
    return kind, *(contents(item, depth + 1) for item in items)


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """Returns the names and values in an object's `__dict__` and in its slots."""
    members = (item for base in type(value).__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    slots = (name for name, each in members if isinstance(each, types.MemberDescriptorType) and hasattr(value, name))
    return [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name)) for name in slots)]


def captured_by(fn: Any) -> list[Any]:
    """Returns what a function, a method or a partial holds on to. Returns nothing for any other value."""
    if isinstance(fn, types.FunctionType):
        return [*closed_over(fn).values(), *(fn.__defaults__ or ())]
    if isinstance(fn, types.MethodType):
        return [fn.__self__]
    return [fn.func, *fn.args, *fn.keywords.values()] if isinstance(fn, functools.partial) else []


class Detached:
    """Stands for a value that belonged to the running trace."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text
