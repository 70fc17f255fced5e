"""The weights of NNX models, which are the model objects themselves."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx
from flax.errors import TraceContextError

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP
from yax_nb._frameworks.nnx.graph import FrozenParam, clone, collection, nodes, parts_of
from yax_nb._frameworks.nnx.state import tell_lost
from yax_nb._frameworks.placement import Stack, padded
from yax_nb._frameworks.pytrees import flatten, is_tracer
from yax_nb._frameworks.registry import is_object
from yax_nb._tree.symbols import KeyPath, path_text, plain_keys


class Arrays(nnx.Module):
    """What is stored in the place of a kernel."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        for name, variable in variables.items():
            setattr(self, name, variable)


class LoRA(Arrays):
    """Holds an adapter beside the kernel that it adapts."""


def adapter(arrays: Mapping[str, Any], names: Mapping[str, Any], kernel: Any) -> LoRA:
    return LoRA(_named({name: nnx.LoRAParam(array) for name, array in arrays.items()}, names, kernel))


def bundle(arrays: Mapping[str, Any], names: Mapping[str, Any], kernel: Any) -> Arrays:
    return Arrays(_named({name: holding(array, kernel) for name, array in arrays.items()}, names, kernel))


def holding(array: Any, like: Any) -> Any:
    """A variable of the type and metadata of the first in `like`."""
    return jax.tree.map(lambda _: array, nodes(like, nnx.Variable)[0][1])


def _named(variables: dict[str, Any], names: Mapping[str, Any], kernel: Any) -> dict[str, Any]:
    for name, variable in variables.items() if (key := _names_key(kernel)) else ():
        variable.set_metadata(**{str(key): names[name]})
    return variables


def _names_key(variable: Any) -> str | None:
    return next((key for key in ("out_sharding", "sharding_names") if variable.get_metadata().get(key)), None)


def axis_names(variable: Any) -> Any:
    return variable.get_metadata().get(_names_key(variable))


def name_stack_axes(module: Any, near: Any, stack: Stack) -> None:
    """As `transform_metadata` would have, with the names that the old weights have there."""
    named = filter(None, (axis_names(param) for _, param in nodes(near, nnx.Param)))
    names = padded(next(named, ()), max(stack.axes) + 1)
    rename_axes(module, lambda own: stack.insert(own, [names[axis] for axis in stack.axes]))


def rename_axes(tree: Any, fn: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> Any:
    """In place, for each variable that has axis names."""
    for _, variable in nodes(tree, nnx.Variable):
        if key := _names_key(variable):
            variable.set_metadata(**{key: fn(tuple(axis_names(variable)))})
    return tree


def rewrite_model(model: Any, changes: Mapping[KeyPath, Any]) -> Any:
    model = clone(model)
    olds = {path: paths.read(model, path) for path, value in changes.items() if value is not DROP}
    shared = (path for path, old in olds.items() if isinstance(old, nnx.Module) or isinstance(changes[path], Arrays))
    swaps = {id(olds[path]): changes[path] for path in shared if olds[path] is not None}
    swap(model, swaps)
    for path, value in changes.items():
        old = olds.get(path)
        if isinstance(old, nnx.Variable) and isinstance(value, nnx.Variable):
            old.set_raw_value(value.get_raw_value())
            if key := _names_key(value):
                old.set_metadata(**{key: axis_names(value)})
        elif id(old) not in swaps:
            set_at(model, path, value)
    return model


def swap(model: Any, swaps: Mapping[int, Any]) -> Callable[[], None]:
    """Replaces modules and variables by their ids, under all their paths. Returns what undoes that."""
    before = []
    for _, holder in nodes(model, nnx.Pytree) if swaps else ():
        for name, item in parts_of(holder):
            leaves, treedef = flatten(item)
            if any(id(leaf) in swaps for leaf in leaves):
                before.append((vars(holder), str(name), item))
                vars(holder)[str(name)] = treedef.unflatten(swaps.get(id(leaf), leaf) for leaf in leaves)
                if swaps.get(id(item)) is DROP:
                    del vars(holder)[str(name)]

    def undo() -> None:
        for members, name, item in before:
            members[name] = item

    return undo


def set_frozen(model: Any, frozen: set[KeyPath]) -> None:
    """Makes the params at these paths `FrozenParam`, in place, and gives all others their own type back."""
    swaps = {}
    for path, variable in nodes(model, (nnx.Param, FrozenParam)):
        if (path in frozen) != (type(variable) is FrozenParam):
            metadata = dict(variable.get_metadata())
            if path in frozen:
                kind, metadata["unfrozen"] = FrozenParam, type(variable)
            else:
                kind = metadata.pop("unfrozen", nnx.Param)
            swaps[id(variable)] = kind.from_metadata(variable.get_raw_value(), metadata)
    swap(model, swaps)


def set_at(model: Any, path: KeyPath, value: Any) -> None:
    depth = max(n for n in range(len(path)) if is_object(paths.read(model, path[:n])))
    holder, name, below = paths.read(model, path[:depth]), str(path[depth]), path[depth + 1 :]
    if below:
        vars(holder)[name] = paths.rewrite(vars(holder)[name], {below: value})
    elif value is not DROP:
        setattr(holder, name, nnx.data(value))
    elif name in vars(holder):
        delattr(holder, name)


class Rest(NamedTuple):
    """What `split` leaves of a model."""

    graphdef: Any
    state: Any


def mask_model(model: Any, picked: set[KeyPath]) -> Any:
    """In a pytree a shared variable stands under each of its paths."""

    def is_variable(value: Any) -> bool:
        return isinstance(value, nnx.Variable)

    def flagged(keys: Any, value: Any) -> Any:
        return jax.tree.map(lambda _: id(value) in chosen or plain_keys(keys) in picked, value)

    found = jax.tree.leaves_with_path(model, is_variable)
    chosen = {id(value) for keys, value in found if is_variable(value) and plain_keys(keys) in picked}
    return jax.tree.map_with_path(flagged, model, is_leaf=is_variable)


def join_model(picked: Any, rest: Any) -> Any:
    graphdef, state = rest if isinstance(rest, Rest) else nnx.split(rest, graph=True)
    flat: Any = () if isinstance(rest, Rest) else nnx.to_flat_state(picked)
    for path, _ in flat:
        if paths.read(rest, path) is None:
            raise EditError(f"The model has no {path_text(path)}. Join into `migrate(edited, model)`.")
    state = nnx.merge_state(state, picked)
    if not any(map(is_tracer, jax.tree.leaves(state))):
        return nnx.merge(graphdef, state, copy=True)
    # Inside a transform the model lasts for one step, and what it changes must reach `rest`.
    variables, copies = dict(nnx.to_flat_state(state)), dict(nnx.to_flat_state(nnx.clone(state)))
    for path, variable in variables.items():
        if isinstance(variable, nnx.Variable) and collection(variable) != "params":
            if _can_write(variable):
                copies[path] = variable
            elif not variable.has_metadata("on_set_value"):
                copies[path].set_metadata(on_set_value=tell_lost)
    return nnx.merge(graphdef, nnx.from_flat_state(copies), copy=False)


def _can_write(variable: Any) -> bool:
    """One of an enclosing trace cannot be changed in this one."""
    try:
        variable.set_raw_value(variable.get_raw_value())
    except TraceContextError:
        return False
    return True
