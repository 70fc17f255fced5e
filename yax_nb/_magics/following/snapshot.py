"""Tells whether anything that some objects lead to has changed, without running them.

A snapshot follows items, attributes, closures, classes, and the globals that the user's functions read.
Where it errs, it is to be by seeing a change that makes no difference: that costs only a trace.
"""

import contextlib
import functools
import gc
import math
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from yax_nb._magics.following.reads import UNDEFINED, attributes_of, is_users, is_users_class, reads, variables_in
from yax_nb._tree.nodes import Expr, preorder
from yax_nb._tree.symbols import bytes_of, is_key

ObjectPath = tuple[Hashable, ...]  # begins with the name that the user knows
# Places that a call writes to, as `(id(owner), slot)`. The owner is kept so that its id stays its own.
Scratch = Mapping[tuple[int, Hashable], Any]

_ITEMS = object()  # the slot for all that a list holds
_ITEM_COST = 1000  # looking at an item takes about as long as a checksum of so many bytes
_ATOMS = frozenset({type(None), bool, int, str, bytes, range, type(...)})
_LISTS = (list, deque, set)
# Loggers, streams and the shell lead to the whole process. What else JAX and NumPy make does not change.
_SEALED = frozenset(
    {*sys.stdlib_module_names, "IPython", "ipykernel", "traitlets", "tqdm", "jax", "jaxlib", "numpy"}
    - {"__main__", "argparse", "builtins", "collections", "configparser", "functools", "os", "types"}
)


class _Same:
    """Equal for the very same object, which it keeps alive only if it must."""

    def __init__(self, value: Any) -> None:
        try:
            self.get: Any = weakref.ref(value)
        except TypeError:
            self.get = lambda: value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.get() is other.get() is not None


class _Mark(NamedTuple):
    """A record of what one place held, which equals a later one if nothing has changed there."""

    kind: type
    identity: Any  # tells which object it was; for a number or a string, its value
    contents: Any = None  # a checksum, or the slots of its parts; None where it was not opened

    def is_same_but_for_opening(self, other: "_Mark") -> bool:
        """Whether both record the same object, and at least one did not look inside it."""
        return self[:2] == other[:2] and (self.contents is None or other.contents is None)


class _Reachable(NamedTuple):
    """A value that the walk has come to, and how it got there."""

    path: ObjectPath
    value: Any
    owner: Any = None  # the object that holds it, in the slot `path[-1]`
    by_value: bool = False  # whether an equal container counts as the same, here and below


@dataclass(frozen=True)
class Snapshot:
    """The marks of all that some roots lead to, and the settings with which to take them again.

    `Snapshot()` has only settings. Take `old = Snapshot().of(roots)`, and later ask `old.changes(old.of(roots))`.
    """

    scratch: Scratch = field(default_factory=dict)  # not looked at
    budget: float = math.inf  # in bytes
    marks: Mapping[ObjectPath, _Mark] = field(default_factory=dict)
    is_complete: bool = True  # False if the budget did not last

    def of(self, roots: Mapping[str, Any], rebuilt: Mapping[str, Any] = {}) -> "Snapshot":
        """Returns a snapshot of `roots` as they are now, with the settings of this one.

        `rebuilt` are roots whose containers are made anew each time, so that only their contents count.
        """
        walk = _Walk(self.scratch, self.budget)
        marks = {place.path: mark for place, mark in walk.over(roots, rebuilt)}
        return replace(self, marks=marks, is_complete=walk.is_complete)

    def changes(self, now: "Snapshot") -> list[str]:
        """Returns the names behind which something is different in `now`."""
        paths = [path for path, mark in self.marks.items() if now.marks.get(path, mark) != mark]
        # A shared object is opened where it is met first, and a change elsewhere can move that place.
        causes = [path for path in paths if not self.marks[path].is_same_but_for_opening(now.marks[path])]
        return list(dict.fromkeys(str(path[0]) for path in causes or paths or self.marks.keys() ^ now.marks.keys()))

    def written(self, roots: Mapping[str, Any], rebuilt: Mapping[str, Any] = {}) -> Scratch:
        """Returns the counters and logs that a call, made since this snapshot, has moved on.

        Later snapshots skip those, or every trace would call for another. What the call has filled in for the first
        time is not included, since that may be a setting from then on.
        """
        found: dict[tuple[int, Hashable], Any] = {}
        for place, mark in _Walk(self.scratch, self.budget).over(roots, rebuilt):
            old = self.marks.get(place.path, mark)
            if old == mark or old.kind is not mark.kind:
                continue
            is_log = issubclass(mark.kind, _LISTS) and old.identity == mark.identity
            if is_log:
                found[id(place.value), _ITEMS] = place.value
            if place.owner is not None and (is_log or issubclass(mark.kind, int | np.generic | jax.Array)):
                found[id(place.owner), place.path[-1]] = place.owner
        return found


class _Walk:
    """One breadth-first pass over objects, which looks inside them for as long as its budget lasts."""

    def __init__(self, scratch: Scratch, budget: float) -> None:
        self.scratch, self.budget, self.is_complete = scratch, budget, True
        self.seen: dict[int, _Reachable] = {}  # where each object was met first; this also keeps its id its own

    def over(self, roots: Mapping[str, Any], rebuilt: Mapping[str, Any]) -> Iterator[tuple[_Reachable, _Mark]]:
        queue = deque(_Reachable((name,), value) for name, value in roots.items())
        queue += (_Reachable((name,), value, by_value=True) for name, value in rebuilt.items())
        while queue:
            place = queue.popleft()
            if (id(place.owner), place.path[-1]) not in self.scratch:
                mark, inner = self._look(place)
                yield place, mark
                queue += inner

    def _look(self, place: _Reachable) -> tuple[_Mark, Iterable[_Reachable]]:
        """Returns the mark of one place, and the places inside it that are still to visit."""
        path, value, _, by_value = place
        kind = type(value)  # not `isinstance`, which would wake a lazy proxy
        # First come the values with nothing inside to look at.
        if kind in _ATOMS:
            return _Mark(kind, value), ()
        if kind in (float, complex, slice) or issubclass(kind, np.generic | np.dtype):
            return _Mark(kind, value.tobytes() if issubclass(kind, np.generic) else repr(value)), ()
        if issubclass(kind, jax.core.Tracer):  # left behind by a trace, and of no use to another
            return _Mark(jax.core.Tracer, None), ()
        is_array = issubclass(kind, np.ndarray | jax.Ref)
        if not is_array and _is_sealed(value):
            return _Mark(kind, _Same(value)), ()

        # Then the identity. What is rebuilt each time has none, except for being shared with an earlier place.
        by_value &= not (is_array or issubclass(kind, type | FunctionType | ModuleType))
        is_made_on_access = kind in (tuple, MethodType, BuiltinMethodType)
        first = place if is_made_on_access else self.seen.setdefault(id(value), place)
        identity: Any
        if by_value or is_made_on_access:
            identity = None if first is place else first.path
        else:  # the contents of a container tell it from a later one at its address
            identity = id(value) if issubclass(kind, dict | list | tuple) else _Same(value)
        # Last come the contents, which are looked at only where the object is met first.
        if first is not place or (id(value), _ITEMS) in self.scratch:
            return _Mark(kind, identity), ()
        if is_array:
            return _Mark(kind, identity, self._checksum(value)), ()
        size = kind.__len__(value) if kind in (dict, list, tuple, set) else 1
        if not self._can_afford(size * _ITEM_COST):
            return _Mark(kind, identity, size), ()
        parts = dict(_parts(value))
        inner = [_Reachable((*path, slot), part, value, by_value) for slot, part in parts.items()]
        # A global starts a path of its own, so that a change is reported under its name.
        if kind is FunctionType and is_users(names := value.__globals__):
            inner += (
                _Reachable((text, id(names), text), part, names) for text, part in reads(value.__code__, names).items()
            )
        return _Mark(kind, identity, tuple(parts)), inner

    def _checksum(self, array: Any) -> Any:
        """Returns the shape and dtype, with a checksum if the array can change in place and the budget allows."""
        if _is_read_only(array) or not self._can_afford(bytes_of(array)):
            return array.shape, array.dtype
        if isinstance(array, jax.Ref):
            array = array[...]
            array = jax.random.key_data(array) if is_key(array) else array
        array = np.ascontiguousarray(array)
        data = array.tobytes() if array.dtype.hasobject else array.reshape(-1).view(np.uint8).data
        return array.shape, array.dtype, zlib.crc32(data)

    def _can_afford(self, cost: int) -> bool:
        """Takes `cost` from the budget if it can, and else notes that the walk is incomplete."""
        if cost > self.budget:
            self.is_complete = False
            return False
        self.budget -= cost
        return True


def _is_read_only(array: Any) -> bool:
    """Whether it is a NumPy array that cannot be written, even through an array that it is a view of."""
    if not isinstance(array, np.ndarray) or array.flags.writeable:
        return False
    return not isinstance(array.base, np.ndarray) or _is_read_only(array.base)


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_sealed(value: Any) -> bool:
    """Whether only its identity counts. An iterator that moves on is still the same source."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        return not is_users(attributes_of(value))
    if issubclass(kind, type):
        return all(_package(base) in _SEALED or base.__module__ == "builtins" for base in value.__mro__)
    if issubclass(kind, Expr | jax.Array | CodeType) or value is UNDEFINED:
        return True
    if kind is PyTreeDef:
        return False
    if issubclass(kind, Iterator) and not callable(value):
        return True
    # A function from `jax.jit` or the like wraps one of the user's, which must be followed.
    is_transformed = callable(value) and _package(kind) in ("jax", "jaxlib", "numpy")
    return _package(kind) in _SEALED and not is_transformed


def _parts(value: Any) -> Iterator[tuple[Hashable, Any]]:
    """Yields each thing that `value` holds, with a slot that names it."""
    kind: Any = type(value)
    if issubclass(kind, type):
        yield "__bases__", value.__bases__
        # Of a library's class only the methods, which the user may have patched.
        is_own = is_users_class(value)
        for name, member in list(vars(value).items()):
            if type(member) is FunctionType or (is_own and not name.startswith("__")) or name == "__call__":
                yield name, member
        return
    if kind is PyTreeDef:
        yield from enumerate(_static_fields(value))
        return
    if issubclass(kind, ModuleType):
        yield from variables_in(attributes_of(value)).items()
        return
    # Items are read with the methods of the built-in class, since a subclass may override them.
    if issubclass(kind, dict | MappingProxyType):
        items = dict.items(value) if issubclass(kind, dict) else value.items()
        yield from (((_ITEMS, key), item) for key, item in list(items))
    for base in (*_LISTS, tuple, frozenset):
        if issubclass(kind, base):
            yield from enumerate(list(base.__iter__(value)))  # type: ignore[arg-type]
    if kind in (dict, list, tuple):
        return
    # Any other object also has a class, and attributes in its slots, its extension's fields or its `__dict__`.
    yield "__class__", kind
    for name in _fields(kind):
        with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
            yield name, object.__getattribute__(value, name)
    if _is_compiled(kind):
        yield from (((gc, index), part) for index, part in enumerate(gc.get_referents(value)))
    is_ours = _package(kind) == "yax_nb"
    yield from (item for item in list(attributes_of(value).items()) if not (is_ours and item[0].startswith("_")))


def _static_fields(treedef: PyTreeDef) -> Iterator[Any]:
    """Yields each custom node's class and what it keeps beside its children, as a `TrainState` does `apply_fn`."""
    nodes = (each.node_data() for each in preorder([treedef], PyTreeDef.children))
    return (data for data in nodes if data and data[0] not in (dict, list, tuple))


@functools.lru_cache(maxsize=256)
def _is_compiled(kind: type) -> bool:
    """Whether an extension keeps fields for it, as pandas does for the arrays of a DataFrame."""
    return any(
        type(member) is GetSetDescriptorType and not name.startswith("__")
        for base in kind.__mro__
        if _package(base) not in _SEALED and _package(base) not in sys.stdlib_module_names
        for name, member in vars(base).items()
    )


_FIELDS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__code__", "__defaults__", "__kwdefaults__", "__closure__"),
    BuiltinMethodType: ("__self__", "__name__"),
    CellType: ("cell_contents",),
}


@functools.lru_cache(maxsize=256)
def _fields(kind: type) -> Iterable[str]:
    """Returns the names of the attributes that an object keeps outside its `__dict__`."""
    if kind in _FIELDS:
        return _FIELDS[kind]
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, member in members if type(member) is MemberDescriptorType and name != "__dict__"]
