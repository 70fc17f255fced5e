"""Reading and rewriting nested weights by key path. Only `swapped` changes its input, and it undoes that.

A path is a tuple of plain keys, such as `("params", "Dense_0", "kernel")`. Each is a dict's key, an index or the name
of an attribute, so the same code serves Linen's dicts and the models of NNX and Equinox.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax

from yax_nb._frameworks.interface import DROP, Args, Kwargs
from yax_nb._frameworks.pytrees import children_of
from yax_nb._frameworks.registry import framework_of, is_box, is_module, is_object, objects_of
from yax_nb._tree.symbols import KeyPath, starts_with


def read(tree: Any, path: KeyPath) -> Any:
    """Returns what lies at `path`, or None if there is nothing."""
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
    """Reads a place among a call's arguments from `part`, which lies at `prefix`. Returns None if it is elsewhere."""
    return read(part, path[len(prefix) :]) if starts_with(path, prefix) else None


def contents(holder: Any) -> Any:
    """Returns the array in a box or variable, those of a bundle as a dict, or None for anything else."""
    if isinstance(holder, Mapping) or is_module(holder):
        parts = holder if isinstance(holder, Mapping) else vars(holder)
        return {name: contents(part) for name, part in parts.items() if not str(name).startswith("_")}
    leaves = jax.tree.leaves(holder)
    return leaves[0] if len(leaves) == 1 else None


def refilled(holder: Any, array: Any) -> Any:
    """Returns `array` in a box or variable like `holder`."""
    return jax.tree.unflatten(jax.tree.structure(holder), [array])


def holder_path(tree: Any, path: KeyPath) -> KeyPath:
    """Returns the path of an array's box, or the array's own if it has none."""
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
    parts = None if isinstance(mapping, dict) else children_of(mapping)
    return dict(mapping if parts is None else parts)


def by_first_key(changes: Mapping[KeyPath, Any]) -> dict[Any, dict[KeyPath, Any]]:
    """Groups changes by the first key of their paths, which it takes off them."""
    grouped: dict[Any, dict[KeyPath, Any]] = {}
    for path, value in changes.items():
        grouped.setdefault(path[0], {})[path[1:]] = value
    return grouped


def rewrite(tree: Any, changes: Mapping[KeyPath, Any]) -> Any:
    """Returns a copy with a value, or `DROP`, at each path. Mappings that become empty go too, unless set to `{}`."""
    # The tree itself is replaced. Outside a model, changes below it win, and start from an empty dict.
    if () in changes:
        below = {path: value for path, value in changes.items() if path}
        return rewrite({}, below) if below and not framework_of(tree) else changes[()]
    if not isinstance(tree, dict) and (framework := framework_of(tree)):
        return framework.rewrite(tree, changes)
    # Rewrite each part that changes. One that is missing starts as an empty dict.
    by_key = by_first_key(changes)
    own = items(tree) if isinstance(tree, Mapping) else {key: read(tree, (key,)) for key in by_key}
    new = {key: rewrite({} if own.get(key) is None else own[key], below) for key, below in by_key.items()}

    # Put the parts into a container of the same type. Only a mapping can lose an entry; the others get None.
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
    """Rewrites a list or tuple whose last item changes or is new. A dict of adapters there goes once it is empty."""
    whole = [None if item is DROP else item for item in {**dict(enumerate(sequence)), **new}.values()]
    is_emptied = _is_empty(whole[-1]) and holds_adapters(sequence[-1])
    return type(sequence)(whole[:-1] if is_emptied else whole)


@contextmanager
def swapped(tree: Any, changes: Mapping[KeyPath, Any]) -> Iterator[Any]:
    """Yields what `rewrite` returns, but changes mutable objects in place until the block ends.

    So those keep their identity, and what a call does to them is not lost on a copy.
    """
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
    """Rewrites a call's arguments, given by position and keyword. An argument stays even if it becomes empty."""
    own = by_first_key(changes)
    new = {name: rewrite(value, own[name]) if name in own else value for name, value in arguments.items()}
    args = tuple(value for name, value in new.items() if isinstance(name, int))
    return args, {name: value for name, value in new.items() if isinstance(name, str)}


def _is_empty(value: Any) -> bool:
    return isinstance(value, Mapping) and not value
