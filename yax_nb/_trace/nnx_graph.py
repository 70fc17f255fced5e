"""NNX objects as a structure and a list of arrays, and the changes that a call makes to them."""

import functools
import types
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
from flax import nnx

from yax_nb._errors import TraceError
from yax_nb._trace.hosts import Args, Held, Kwargs
from yax_nb._trace.pytrees import flatten, is_array, is_stateful, plain_keys, take_arrays
from yax_nb._trace.statics import contents, static_key
from yax_nb._tree.attributes import closed_over
from yax_nb._tree.symbols import KeyPath, path_text

# Where a followed module keeps its path. NNX leaves attributes with this prefix out of reprs and bridges.
TAG = "_pytree__yax_tag"


Orders = dict[KeyPath, tuple[Any, ...]]  # of the dicts whose keys NNX would sort


@dataclass(frozen=True)
class _Structure:
    """Compared but not hashed, since a module may have a list among its settings."""

    graphdef: Any = field(hash=False)


@dataclass(frozen=True)
class Graph:
    """The NNX objects of a call, split together so that what they share stays shared."""

    graphdef: Any
    treedef: Any
    statics: Sequence[Any]  # the leaves of the state, with `...` for an array
    locations: Sequence[KeyPath]
    is_object: Sequence[bool]  # for each of the call's arrays and objects, in order
    orders: Orders
    closures: Sequence[tuple[str, Any]]

    @classmethod
    def of(
        cls, objects: Sequence[tuple[KeyPath, Any]], is_object: Sequence[bool]
    ) -> tuple["Graph", list[tuple[KeyPath, Any]]]:
        locations = [path for path, _ in objects]
        roots = [item for _, item in objects]
        graphdef, state = nnx.split(roots, graph=True)
        _require_plain_variables(state)
        keyed, treedef = jax.tree.flatten_with_path(state)
        arrays = []
        for keys, leaf in keyed:
            if is_array(leaf):
                index, *path = plain_keys(key for key in keys if not isinstance(key, jax.tree_util.GetAttrKey))
                arrays.append(((*locations[int(index)], *path), leaf))
        statics = [... if is_array(leaf) else leaf for _, leaf in keyed]
        return cls(
            graphdef, treedef, statics, locations, is_object, _orders(roots, graphdef), closures(roots, graphdef)
        ), arrays

    @property
    def start(self) -> int:
        """How many of the call's arrays come before those of the objects."""
        return len(self.is_object) - len(self.locations)

    @property
    def key(self) -> Hashable:
        settings = (item for name, item in self.graphdef.attributes if not str(name).startswith("_pytree__"))
        return (
            (_Structure(self.graphdef), self.treedef, tuple(self.orders.items())),
            tuple([contents(getattr(item, "value", None)) for item in settings]),
            tuple(map(static_key, self.statics)),
        )

    def build(self, arrays: Sequence[Any]) -> list[Any]:
        given = iter(arrays)
        state = self.treedef.unflatten(next(given) if leaf is ... else leaf for leaf in self.statics)
        return _reordered(nnx.merge(self.graphdef, state, copy=True), self.orders)


def _require_plain_variables(state: Any) -> None:
    """We follow a call on copies. A copy of these gets memory of its own, whose changes we would not see."""
    for path, variable in nnx.to_flat_state(state):
        if isinstance(variable, nnx.Variable) and (variable.ref or variable.hijax):
            raise TraceError(
                f"The variable {path_text(path[1:])} was made with `ref=True` or `hijax=True`, and its updates "
                "cannot be followed. Use `nnx.with_vars(model, ref=False, hijax=False)` in place of the model."
            )


def clone(tree: Any) -> Any:
    """New objects and variables around the very same arrays."""
    graphdef, state = nnx.split(tree, graph=True)
    state = jax.tree.map(lambda leaf: leaf, state)  # a variable may hold a dict
    return _reordered(nnx.merge(graphdef, state, copy=True), _orders(tree, graphdef))


def _orders(tree: Any, graphdef: Any) -> Orders:
    kinds = {getattr(node, "type", None) for node in graphdef.nodes}
    if not any(isinstance(kind, type) and issubclass(kind, dict | nnx.Dict) for kind in kinds):
        return {}  # spares a slow walk
    found = ((path, tuple(node)) for path, node in nodes(tree, dict | nnx.Dict))
    return {path: keys for path, keys in found if list(map(str, keys)) != sorted(map(str, keys))}


def _reordered(tree: Any, orders: Orders) -> Any:
    for path, node in list(nodes(tree, dict | nnx.Dict)) if orders else ():
        mapping = node if isinstance(node, dict) else vars(node)
        for key in orders.get(path, ()):
            mapping[key] = mapping.pop(key)
    return tree


def nodes(tree: Any, kind: Any) -> Iterator[tuple[Any, Any]]:
    return ((path, node) for path, node in nnx.iter_graph(tree, graph=True) if isinstance(node, kind))


def attributes(node: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(node).items() if not name.startswith("_pytree__")}


def modes(model: Any, names: frozenset[str]) -> set[Any]:
    return {vars(module)[name] for _, module in nodes(model, nnx.Module) for name in names & vars(module).keys()}


def closures(roots: Sequence[Any], graphdef: Any) -> list[tuple[str, Any]]:
    """The attributes that are functions and hold a part of their own model, each with that part."""
    values = ((name, getattr(item, "value", None)) for name, item in graphdef.attributes)
    found = [(str(name), part) for name, value in values if callable(value) for part in _captured(value)]
    own = {id(node) for _, node in nodes(list(roots), nnx.Pytree | nnx.Variable)} if found else set()
    return [item for item in found if id(item[1]) in own]


def _captured(value: Any, depth: int = 3) -> Iterator[Any]:
    inner: Iterable[Any] = ()
    if is_stateful(value):
        yield value
    elif isinstance(value, types.MethodType):
        inner = [value.__self__]
    elif isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.FunctionType):
        inner = [*closed_over(value).values(), *(value.__defaults__ or ())]
    for item in inner if depth else ():
        yield from _captured(item, depth - 1)


def collection(variable: Any) -> str:
    known = {nnx.Param: "params", nnx.BatchStat: "batch_stats", nnx.Cache: "cache", nnx.RngState: "rngs"}
    return next((name for kind, name in known.items() if isinstance(variable, kind)), type(variable).__name__)


def held_by(module: Any, below: KeyPath, collection: str, value: Any) -> Held:
    """Under the module's own path, whichever way a shared one was reached."""
    if module is None or TAG not in vars(module):
        return Held(collection, below, value)
    _, path, birthplaces = vars(module)[TAG].tag
    places = tuple(place._replace(path=(*place.path, *below)) for place in birthplaces)
    return Held(collection, (*path, *below), value, birthplaces=places)


class _NewVariable:
    """A variable that a call made, with its value as a pytree so that it can leave a transform."""

    def __init__(self, value: Any, treedef: Any) -> None:
        self.value, self.treedef = value, treedef


jax.tree_util.register_pytree_node(
    _NewVariable,
    lambda new: ((new.value,), new.treedef),
    lambda treedef, value: _NewVariable(value[0], treedef),
)
_DELETED = "\0deleted"
_CONTAINERS = (dict, list, tuple)


class Watch:
    """Notes how objects are, to tell later what has changed. Keys are paths, good for any copy of them."""

    def __init__(self, objects: Sequence[Any], are_copies: bool = False) -> None:
        """Copies get containers of their own: NNX shares the static ones with the original."""
        found = list(nodes(list(objects), nnx.Variable | nnx.Pytree))
        self.variables = {path: (v, _copied(v.get_raw_value())) for path, v in found if isinstance(v, nnx.Variable)}
        self.holders = {path: (node, attributes(node)) for path, node in found if path not in self.variables}
        for node, before in self.holders.values():
            twins = {name: _copied(value) for name, value in before.items() if type(value) in _CONTAINERS}
            (vars(node) if are_copies else before).update(twins)

    def changes(self) -> dict[Any, Any]:
        changes: dict[Any, Any] = {
            (path, None): variable.get_raw_value()
            for path, (variable, value) in self.variables.items()
            if not _same(value, variable.get_raw_value())
        }
        held = (value for _, before in self.holders.values() for value in before.values())
        holders = Counter(id(value) for value in held if type(value) in (dict, list))
        for path, (node, before) in self.holders.items():
            now = attributes(node)
            changes.update({(path, name): _DELETED for name in before.keys() - now.keys()})
            for name, value in now.items():
                if name not in before or not _same(before[name], value):
                    if holders[id(before.get(name))] > 1:  # each has a copy, and would miss the others' changes
                        raise TraceError(
                            f"The call changes {path_text((*path[1:], name))}, a {type(before[name]).__name__} that "
                            "several attributes share. Pass it as an argument, or keep it in an `nnx.Variable`."
                        )
                    changes[path, name] = _portable(value, path, name)
        return changes

    def commit(self, changes: dict[Any, Any]) -> None:
        for (path, name), value in changes.items():
            if name is None:
                self.variables[path][0].set_raw_value(value)
            elif value is _DELETED:
                delattr(self.holders[path][0], name)
            else:
                setattr(self.holders[path][0], name, _restored(value))


def _copied(value: Any) -> Any:
    """New containers around the same leaves, since a call may change a list or dict in place."""
    kind = type(value)
    if kind is dict:
        return {key: _copied(item) for key, item in value.items()}
    return kind(map(_copied, value)) if kind in _CONTAINERS else value


def _same(old: Any, new: Any) -> bool:
    """NNX's transforms rebuild the containers that they pass through, so those compare by content."""
    if old is new:
        return True
    (old_leaves, old_def), (new_leaves, new_def) = flatten(old), flatten(new)
    return old_def == new_def and all(
        a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)
        for a, b in zip(old_leaves, new_leaves)
    )


def _portable(value: Any, path: KeyPath, name: str) -> Any:
    def leaf(item: Any) -> Any:
        if isinstance(item, nnx.Variable):
            (inner,), treedef = jax.tree.flatten(item, is_leaf=lambda part: part is not item)
            return _NewVariable(inner, treedef)
        if is_stateful(item):
            raise TraceError(
                f"The call puts a new {type(item).__name__} at {path_text((*path[1:], name))}. "
                "Call the model once to let it build itself, and trace it then."
            )
        return item

    return jax.tree.map(leaf, value, is_leaf=is_stateful)


def _restored(value: Any) -> Any:
    def is_new(item: Any) -> bool:
        return isinstance(item, _NewVariable)

    def leaf(item: Any) -> Any:
        return item.treedef.unflatten([item.value]) if is_new(item) else item

    restored = jax.tree.map(leaf, value, is_leaf=is_new)
    holds_data = any(is_new(item) or is_array(item) for item in jax.tree.leaves(value, is_leaf=is_new))
    return nnx.data(restored) if holds_data else restored


class Copies:
    """A `Store` for NNX objects, which can be changed only in the trace that made them."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self.objects = list(objects)

    @cached_property
    def outside(self) -> Watch:
        return Watch(self.objects)

    def enter(self, host: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        copies = clone(self.objects)
        self.inside = Watch(copies, are_copies=True)
        twins = {id(original): copy for original, copy in zip(self.objects, copies)}

        def swapped(value: Any) -> Any:
            found, template = take_arrays(value, is_stateful)
            return template.fill(twins[id(item)] for item in found) if found else value

        if host is not None and id(host.module) in twins:
            host = host.on(twins[id(host.module)])
        return host, tuple(map(swapped, args)), {name: swapped(value) for name, value in kwargs.items()}

    def leave(self) -> dict[Any, Any]:
        return self.inside.changes()

    def read(self, key: Any) -> Any:
        path, name = key
        if name is None:
            return self.outside.variables[path][1]
        return _portable(self.outside.holders[path][1].get(name), path, name)

    def statistic(self, key: Any) -> Held | None:
        path, name = key
        variable, value = self.outside.variables[path] if name is None else (None, ())
        if isinstance(value, tuple) or isinstance(variable, nnx.RngState | nnx.Intermediate | nnx.Cache):
            return None
        holders = self.outside.holders
        depth = max(
            (n for n in range(len(path)) if path[:n] in holders and TAG in vars(holders[path[:n]][0])), default=0
        )
        return held_by(holders[path[:depth]][0] if depth else None, path[depth:], collection(variable), None)

    def caches(self) -> dict[Any, Any]:
        variables = self.outside.variables.items()
        return {(path, None): each.get_raw_value() for path, (each, _) in variables if isinstance(each, nnx.Cache)}

    def commit(self, changes: dict[Any, Any]) -> None:
        if changes:
            self.outside.commit(changes)
