"""Reading and rewriting nested weights by key path. The input is never changed."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax

from yax_nb._frameworks.interface import DROP, Args, Kwargs
from yax_nb._frameworks.registry import framework_of, is_box, is_module, is_object, objects_of
from yax_nb._tree.symbols import KeyPath, plain_keys, starts_with


def read(tree: Any, path: KeyPath) -> Any:
    """None if there is nothing at `path`."""
    for key in path:
        if is_object(tree):
            tree = getattr(tree, "__dict__", {}).get(str(key))  # a variable has none
        elif isinstance(tree, Mapping):
            tree = tree.get(key)
        elif isinstance(key, int):
            tree = tree[key] if isinstance(tree, list | tuple) and key < len(tree) else None
        else:
            tree = getattr(tree, key, None)
    return tree


def read_part(part: Any, prefix: KeyPath, path: KeyPath) -> Any:
    """Reads a place among a call's arguments from `part`, which lies at `prefix` there. None if it is elsewhere."""
    return read(part, path[len(prefix) :]) if starts_with(path, prefix) else None


def contents(holder: Any) -> Any:
    """The array in a box or variable, or those of a bundle as a dict. None for anything else."""
    if isinstance(holder, Mapping) or is_module(holder):
        items = (holder if isinstance(holder, Mapping) else vars(holder)).items()
        return {name: contents(part) for name, part in items if not str(name).startswith("_")}
    leaves = jax.tree.leaves(holder)
    return leaves[0] if len(leaves) == 1 else None


def refilled(holder: Any, array: Any) -> Any:
    """`array` in a box or variable like `holder`."""
    return jax.tree.unflatten(jax.tree.structure(holder), [array])


def holder_path(tree: Any, path: KeyPath) -> KeyPath:
    """The path of an array's box, or its own if it has none."""
    return path[:-1] if is_box(read(tree, path[:-1])) else path


def as_stored_at(read: Callable[[KeyPath], Any], path: KeyPath, value: Any) -> Any:
    """Returns a new module as it is if it goes into a model, and else just its weights."""
    if not is_module(value):
        return value
    around = [read(path[:length]) for length in range(len(path), 0, -1)]
    if any(map(is_module, around)):
        return value
    return framework_of(value).apart(value, next(filter(jax.tree.leaves, around), None))  # type: ignore[union-attr]


def items(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """Returns the entries as the mapping keeps them. Indexing a `State` or a `FrozenDict` wraps them in another."""
    if isinstance(mapping, dict) or jax.tree_util.all_leaves([mapping]):
        return dict(mapping)
    keyed = jax.tree.leaves_with_path(mapping, is_leaf=lambda part: part is not mapping)
    return {plain_keys(keys)[0]: part for keys, part in keyed}


def by_first_key(changes: Mapping[KeyPath, Any]) -> dict[Any, dict[KeyPath, Any]]:
    grouped: dict[Any, dict[KeyPath, Any]] = {}
    for path, value in changes.items():
        grouped.setdefault(path[0], {})[path[1:]] = value
    return grouped


def rewrite(tree: Any, changes: Mapping[KeyPath, Any]) -> Any:
    """A copy with a value, or `DROP`, at each path. Mappings that become empty go too, unless set to `{}`."""
    if () in changes:
        below = {path: value for path, value in changes.items() if path}
        return rewrite({}, below) if below and not framework_of(tree) else changes[()]
    if not isinstance(tree, dict) and (framework := framework_of(tree)):
        return framework.rewrite(tree, changes)
    by_key = by_first_key(changes)
    own = items(tree) if isinstance(tree, Mapping) else {key: read(tree, (key,)) for key in by_key}
    new = {key: rewrite({} if own.get(key) is None else own[key], below) for key, below in by_key.items()}
    if isinstance(tree, Mapping):
        emptied = {key for key, value in new.items() if _is_empty(value) and not _is_empty(by_key[key].get(()))}
        kept = {key: value for key, value in {**own, **new}.items() if value is not DROP and key not in emptied}
        return type(tree)(kept)  # type: ignore[call-arg]
    if type(tree) in (list, tuple) and max(new, default=-1) >= len(tree) - 1:
        return _with_last(tree, new)
    new = {key: None if value is DROP else value for key, value in new.items()}
    if dataclasses.is_dataclass(tree):
        return dataclasses.replace(tree, **new)  # type: ignore[type-var]
    if hasattr(tree, "_replace"):
        return tree._replace(**new)
    return type(tree)(new.get(index, item) for index, item in enumerate(tree))


def holds_adapters(item: Any) -> bool:
    """Whether it is the dict that `lora` adds to a list or a tuple."""
    return type(item) is dict and bool(item) and all(str(key).startswith("lora") for key in item)


def _with_last(sequence: Any, new: Mapping[int, Any]) -> Any:
    """A sequence may gain a last item, a dict that holds adapters. That goes again once it is empty."""
    whole = [None if item is DROP else item for item in {**dict(enumerate(sequence)), **new}.values()]
    is_emptied = _is_empty(whole[-1]) and holds_adapters(sequence[-1])
    return type(sequence)(whole[:-1] if is_emptied else whole)


@contextmanager
def swapped(tree: Any, changes: Mapping[KeyPath, Any]) -> Iterator[Any]:
    """As `rewrite`, but mutable objects keep their identity: they are changed in place until the block ends."""
    objects, news, others = dict[int, Any](), dict[int, Any](), dict[KeyPath, Any]()
    for path, value in changes.items():
        outermost = next(filter(is_object, (read(tree, path[:length]) for length in range(len(path)))), None)
        if outermost is None:
            others[path] = value
        else:
            objects[id(outermost)], news[id(read(tree, path))] = outermost, value
    roots = list(objects.values())
    undo = objects_of(roots[0]).swap(roots, news) if roots else lambda: None
    try:
        yield rewrite(tree, others) if others else tree
    finally:
        undo()


def rewrite_call(arguments: dict[Any, Any], changes: Mapping[KeyPath, Any]) -> tuple[Args, Kwargs]:
    """For a call given by position and keyword. An argument stays even if it becomes empty."""
    own = by_first_key(changes)
    new = {name: rewrite(value, own[name]) if name in own else value for name, value in arguments.items()}
    args = tuple(value for name, value in new.items() if isinstance(name, int))
    return args, {name: value for name, value in new.items() if isinstance(name, str)}


def _is_empty(value: Any) -> bool:
    return isinstance(value, Mapping) and not value
