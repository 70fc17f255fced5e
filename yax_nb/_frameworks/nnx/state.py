"""The changes that a call makes to NNX objects.

Changes are a dict that can leave a JAX transform as a pytree. The key `(path, None)` has the new value of the variable
at `path`, and `(path, name)` that of an object's attribute. A path starts with the index of its object in the call.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
from flax import nnx

from yax_nb._errors import EditError, TraceError
from yax_nb._frameworks.interface import Args, Held, Kwargs, Store
from yax_nb._frameworks.nnx.graph import TAG, attributes, clone, collection, held_by, nodes
from yax_nb._frameworks.pytrees import Flattened, flatten, is_array, take_arrays
from yax_nb._frameworks.registry import is_object
from yax_nb._tree.symbols import KeyPath, path_text

_DELETED = "\0deleted"  # among the changes, the value of an attribute that is gone
_CONTAINERS = (dict, list, tuple)


class ChangeTracker:
    """Notes how objects are, to tell later what has changed. Keys are paths, good for any copy of them."""

    def __init__(self, objects: Sequence[Any], are_copies: bool = False) -> None:
        """Takes a snapshot. Copies get containers of their own, since NNX shares static ones with the original."""
        found = nodes(list(objects), nnx.Variable | nnx.Pytree)
        # By path: each variable with its value, and each other object with its attributes.
        self.variables = {path: (v, _copied(v.get_raw_value())) for path, v in found if isinstance(v, nnx.Variable)}
        self.holders = {path: (node, attributes(node)) for path, node in found if path not in self.variables}
        self._containers = [
            ((path, name), container)
            for path, (_, before) in self.holders.items()
            for name, value in before.items()
            for container in _mutable_containers(value)
        ]
        for node, before in self.holders.values():
            # The snapshot and the object must not share a container. The user's own object keeps the one that it has.
            twins = {name: _copied(value) for name, value in before.items() if type(value) in _CONTAINERS}
            (vars(node) if are_copies else before).update(twins)

    def changes(self) -> dict[Any, Any]:
        """Returns what has changed since the snapshot."""
        changes: dict[Any, Any] = {
            (path, None): variable.get_raw_value()
            for path, (variable, value) in self.variables.items()
            if not _same(value, variable.get_raw_value())
        }
        for path, (node, before) in self.holders.items():
            now = attributes(node)
            changes.update({(path, name): _DELETED for name in before.keys() - now.keys()})
            for name, value in now.items():
                if name not in before or not _same(before[name], value):
                    changes[path, name] = _portable(value, path, name)
        self._require_unshared(changes)
        return changes

    def _require_unshared(self, changes: dict[Any, Any]) -> None:
        """Refuses a change to a shared list or dict. In the trace each attribute has a copy, which would miss it."""
        counts = Counter(id(container) for _, container in self._containers)
        for (path, name), container in self._containers:
            if counts[id(container)] > 1 and changes.get((path, name), _DELETED) is not _DELETED:
                raise TraceError(
                    f"The call changes {path_text((*path[1:], name))}, with a {type(container).__name__} that "
                    "several attributes share. Pass it as an argument, or keep it in an `nnx.Variable`."
                )

    def commit(self, changes: dict[Any, Any]) -> None:
        """Applies changes, which may be those of a copy, to these objects."""
        self._require_unshared(changes)  # only the user's own objects still share a container of arrays
        for (path, name), value in changes.items():
            if name is None:
                variable = self.variables[path][0]  # the user's hooks have run in the trace, which may be an old one
                if variable.get_metadata().get("on_set_value") is tell_lost:
                    tell_lost(variable, value)
                variable.set_raw_value(value)
            elif value is _DELETED:
                delattr(self.holders[path][0], name)
            else:
                setattr(self.holders[path][0], name, _restored(value))


def _mutable_containers(value: Any) -> Iterator[Any]:
    """Yields the lists and dicts in a value, at any depth."""
    if type(value) in (dict, list):
        yield value
    if type(value) in _CONTAINERS:
        for item in value.values() if type(value) is dict else value:
            yield from _mutable_containers(item)


def _copied(value: Any) -> Any:
    """Returns new containers around the same leaves, since a call may change a list or dict in place."""
    kind = type(value)
    if kind is dict:
        return {key: _copied(item) for key, item in value.items()}
    return kind(map(_copied, value)) if kind in _CONTAINERS else value


def _same(old: Any, new: Any) -> bool:
    """Whether a value is unchanged. Containers compare by content, since NNX's transforms rebuild them."""
    if old is new:
        return True
    (old_leaves, old_def), (new_leaves, new_def) = flatten(old), flatten(new)
    return old_def == new_def and all(
        a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)
        for a, b in zip(old_leaves, new_leaves)
    )


def _portable(value: Any, path: KeyPath, name: str) -> Any:
    """Returns an attribute's value in a form that can leave a transform. Refuses one that holds a new module."""

    def leaf(item: Any) -> Any:
        if isinstance(item, nnx.Variable):
            return Flattened(*jax.tree.flatten(item, is_leaf=lambda part: part is not item))
        if is_object(item):
            raise TraceError(
                f"The call puts a new {type(item).__name__} at {path_text((*path[1:], name))}. "
                "Call the model once to let it build itself, and trace it then."
            )
        return item

    return jax.tree.map(leaf, value, is_leaf=is_object)


def _restored(value: Any) -> Any:
    """Undoes `_portable`, and marks a value that holds arrays as data for NNX."""

    def is_new(item: Any) -> bool:
        return isinstance(item, Flattened)

    restored = jax.tree.map(lambda x: x.treedef.unflatten(x.leaves) if is_new(x) else x, value, is_leaf=is_new)
    holds_data = any(is_new(item) or is_array(item) for item in jax.tree.leaves(value, is_leaf=is_new))
    return nnx.data(restored) if holds_data else restored


class Copies(Store):
    """Gives a call copies of its objects, since NNX lets an object change only in the trace that made it.

    `outside` tracks the caller's objects, and `inside` the copies.
    """

    def __init__(self, objects: Sequence[Any]) -> None:
        self.objects = list(objects)

    @cached_property
    def outside(self) -> ChangeTracker:
        return ChangeTracker(self.objects)

    def enter(self, host: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        copies = clone(self.objects)
        self.inside = ChangeTracker(copies, are_copies=True)
        twins = {id(original): twin for original, twin in zip(self.objects, copies)}

        def swapped(value: Any) -> Any:
            found, template = take_arrays(value, is_object)
            return template.fill(twins[id(item)] for item in found) if found else value

        if host is not None and id(host.module) in twins:
            host = copy.copy(host)
            host.module = twins[id(host.module)]
        return host, tuple(map(swapped, args)), {name: swapped(value) for name, value in kwargs.items()}

    def returned(self, out: Any) -> Any:
        found, template = take_arrays(out, is_object)
        if not found:
            return out
        inside, outside = (watch.holders | watch.variables for watch in (self.inside, self.outside))
        originals = {id(twin): outside[path][0] for path, (twin, _) in inside.items()}
        return template.fill(originals.get(id(each), each) for each in found)

    def has(self, value: Any) -> bool:
        return id(value) in self._own

    @cached_property
    def _own(self) -> set[int]:
        return {id(each) for each, _ in (self.outside.holders | self.outside.variables).values()}

    def leave(self) -> dict[Any, Any]:
        return vars(self).pop("inside").changes()  # the copies hold tracers of a trace that is about to end

    def read(self, key: Any) -> Any:
        path, name = key
        if name is None:
            return self.outside.variables[path][1]
        return _portable(self.outside.holders[path][1].get(name), path, name)

    def hold(self, out: Any, changes: dict[Any, Any], is_held: Callable[[Held], bool]) -> tuple[Any, dict[Any, Any]]:
        return out, {key: x for key, x in changes.items() if not ((held := self._statistic(key)) and is_held(held))}

    def _statistic(self, key: Any) -> Held | None:
        """Returns the statistic that a change updates. Returns None for attributes, sown values, streams and caches."""
        path, name = key
        variable, value = self.outside.variables[path] if name is None else (None, ())
        if isinstance(value, tuple) or isinstance(variable, nnx.RngState | nnx.Intermediate | nnx.Cache):
            return None
        holders = self.outside.holders
        # The variable belongs to the innermost tagged module on its path.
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


def tell_lost(variable: Any, value: Any) -> Any:
    """Refuses a write, as Flax does for the original. It is the hook on a variable that `join` has had to copy."""
    raise EditError(
        f"The joined model changes a {type(variable).__name__}, and here that cannot reach what was joined, so each "
        "step would start from the same state. Pass `rest` as an argument of `nnx.jit` and `nnx.grad` too."
    )
