"""Reading and rewriting nested weights by key path. The input is never changed."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from yax_nb._trace.pytrees import flatten, is_stateful
from yax_nb._tree.symbols import KeyPath

DROP = object()


def read(tree: Any, path: KeyPath) -> Any:
    """None if there is nothing at `path`."""
    for key in path:
        if is_stateful(tree):
            tree = vars(tree).get(str(key))
        elif isinstance(tree, Mapping):
            tree = tree.get(key)
        elif isinstance(key, int):
            tree = tree[key] if isinstance(tree, list | tuple) and key < len(tree) else None
        else:
            tree = getattr(tree, key, None)
    return tree


def rewrite(tree: Any, changes: Mapping[KeyPath, Any]) -> Any:
    """A copy with a value, or `DROP`, at each path. Mappings that become empty go too, unless set to `{}`."""
    if is_stateful(tree):
        return _rewrite_model(tree, changes)
    if () in changes:
        below = {path: value for path, value in changes.items() if path}
        return rewrite({}, below) if below else changes[()]
    by_key: dict[Any, dict[KeyPath, Any]] = {}
    for path, value in changes.items():
        by_key.setdefault(path[0], {})[path[1:]] = value
    new = {}
    for key, below in by_key.items():
        old = read(tree, (key,))
        new[key] = rewrite({} if old is None else old, below)
    if isinstance(tree, Mapping):
        merged = {**tree, **new}
        emptied = {key for key, value in new.items() if _is_empty(value) and not _is_empty(by_key[key].get(()))}
        kept = {key: value for key, value in merged.items() if value is not DROP and key not in emptied}
        return type(tree)(kept)  # type: ignore[call-arg]
    if dataclasses.is_dataclass(tree):
        return dataclasses.replace(tree, **new)  # type: ignore[type-var]
    if hasattr(tree, "_replace"):
        return tree._replace(**new)
    return type(tree)(new.get(index, item) for index, item in enumerate(tree))


def rewrite_call(arguments: dict[Any, Any], changes: Mapping[KeyPath, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """For a call given by position and keyword. An argument stays even if it becomes empty."""
    new = {}
    for name, value in arguments.items():
        own = {path[1:]: change for path, change in changes.items() if path[0] == name}
        new[name] = rewrite(value, own) if own else value
    args = tuple(value for name, value in new.items() if isinstance(name, int))
    return args, {name: value for name, value in new.items() if isinstance(name, str)}


def _is_empty(value: Any) -> bool:
    return isinstance(value, Mapping) and not value


def _rewrite_model(model: Any, changes: Mapping[KeyPath, Any]) -> Any:
    from flax import nnx

    from yax_nb._trace import nnx_graph

    if () in changes:
        return changes[()]
    model = nnx_graph.clone(model)
    olds = {path: read(model, path) for path, value in changes.items() if value is not DROP}
    swaps = {id(old): changes[path] for path, old in olds.items() if isinstance(old, nnx.Module)}
    # A module may stand under several paths, and is replaced under all.
    for _, holder in list(nnx_graph.nodes(model, nnx.Pytree)) if swaps else ():
        for name, item in nnx_graph.attributes(holder).items():
            leaves, treedef = flatten(item)
            if any(id(leaf) in swaps for leaf in leaves):
                vars(holder)[name] = treedef.unflatten(swaps.get(id(leaf), leaf) for leaf in leaves)
    for path, value in changes.items():
        old = olds.get(path)
        if isinstance(old, nnx.Variable) and isinstance(value, nnx.Variable):
            old.set_raw_value(value.get_raw_value())
        elif id(old) not in swaps:
            _set(model, path, value)
    return model


def _set(model: Any, path: KeyPath, value: Any) -> None:
    from flax import nnx

    depth = max(n for n in range(len(path)) if is_stateful(read(model, path[:n])))
    holder, name, below = read(model, path[:depth]), str(path[depth]), path[depth + 1 :]
    if below:
        vars(holder)[name] = rewrite(vars(holder)[name], {below: value})
    elif value is not DROP:
        setattr(holder, name, nnx.data(value))
    elif name in vars(holder):
        delattr(holder, name)
