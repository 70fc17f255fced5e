"""The weights of NNX models, which are the model objects themselves.

A weight is an `nnx.Variable`, which may be shared and has metadata. So a rewrite swaps variables by identity, under all
their paths, and keeps the names of their axes in step with their arrays.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx
from flax.errors import TraceContextError

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP, Spread
from yax_nb._frameworks.nnx.graph import FrozenParam, ObjectGraph, clone, collection, mapped, nodes, parts_of
from yax_nb._frameworks.nnx.state import tell_lost
from yax_nb._frameworks.objects import ObjectFramework
from yax_nb._frameworks.placement import padded
from yax_nb._frameworks.pytrees import flatten, is_tracer, take_arrays
from yax_nb._frameworks.registry import is_object
from yax_nb._tree.symbols import KeyPath, path_text, plain_keys

Names = tuple[Any, ...]


# The metadata of a variable that names its axes.
#
# Flax has `out_sharding`, but a code base may keep the same names, or others, under keys of its own, and check each
# against the array's rank. So an entry is known by its value: a name, or None, for each axis.


def _is_name(entry: Any) -> bool:
    """Whether it can be one axis's entry in a sharding: None, a name, or several."""
    return entry is None or isinstance(entry, str) or (isinstance(entry, tuple | list) and all(map(_is_name, entry)))


def axis_names(variable: Any, gained: int = 0) -> dict[str, Names]:
    """Returns the entries that name axes, by key. The array has `gained` so many axes since they were written.

    A sharding may leave out the last axes, and any other entry must have all.
    """
    found, rank = {}, getattr(variable.get_raw_value(), "ndim", 0) - gained
    for key, value in variable.get_metadata().items():
        value = value.spec if isinstance(value, jax.NamedSharding) else value
        if isinstance(value, tuple | list | jax.P) and len(value) and not key.endswith("rules"):
            is_sharding = isinstance(value, jax.P) or "sharding" in key or key.endswith("axes")
            if all(map(_is_name, value)) and (is_sharding or len(value) == rank):
                found[key] = tuple(value)
    return found


def renamed(variable: Any, fn: Callable[[Names], Names], gained: int) -> Any:
    """Returns the variable with what `fn` makes of each entry that names axes, in the type that this had.

    It is a new one, since `set_metadata` would write an older key's names under Flax's present key.
    """
    metadata = dict(variable.get_metadata())
    for key, names in axis_names(variable, gained).items():
        old, new = metadata[key], fn(names)
        if isinstance(old, jax.NamedSharding):
            metadata[key] = old.update(spec=jax.P(*new))
        else:
            metadata[key] = jax.P(*new) if isinstance(old, jax.P) else type(old)(new)
    return type(variable).from_metadata(variable.get_raw_value(), metadata)


def adapter_like(kernel: Any, array: Any) -> Any:
    """Returns an adapter's variable with its kernel's metadata, such as how it is stacked, but without its hooks."""
    own = {key: x for key, x in kernel.get_metadata().items() if not key.startswith("on_") and key != "unfrozen"}
    return nnx.LoRAParam.from_metadata(array, own)


class Arrays(nnx.Module):
    """What is stored in the place of a kernel."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        for name, variable in variables.items():
            setattr(self, name, variable)


class LoRA(Arrays):
    """Holds an adapter beside the kernel that it adapts."""


class Rest(NamedTuple):
    """What `split` leaves of a model."""

    graphdef: Any
    state: Any


class NnxWeights(ObjectFramework):
    """The half of the adapter that reads and rewrites the variables of a model."""

    def children(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        is_leaf = isinstance(value, nnx.Variable) or (not is_object(value) and jax.tree_util.all_leaves([value]))
        return None if is_leaf else parts_of(value)

    def rename_axes(self, tree: Any, fn: Callable[[Names], Names], gained: int) -> Any:
        """Returns `tree` with other names in its variables, which have `gained` so many axes. Its modules change."""
        news = {id(variable): renamed(variable, fn, gained) for _, variable in nodes(tree, nnx.Variable)}
        ObjectGraph.swap(tree, news)
        outermost, around = take_arrays(tree, is_object)
        return around.fill(news.get(id(each), each) for each in outermost)

    def with_axis(self, holder: Any, axis: int) -> Any:
        return self.rename_axes(holder, lambda names: (*names[:axis], None, *names[axis:]), 1)

    def one_layer(self, parts: list[Any], take: Callable[[Any], Any], axis: int) -> list[Any]:
        return self.rename_axes(mapped(take, parts), lambda names: (*names[:axis], *names[axis + 1 :]), -1)

    def bundle(self, arrays: Mapping[str, Any], spread: Spread, kernel: Any, is_adapter: bool = False) -> Any:
        kernel = kernel if isinstance(kernel, nnx.Variable) else nnx.Param(kernel)  # a pure dict has bare arrays
        rank = paths.contents(kernel).ndim

        def variable(name: str, array: Any) -> Any:
            made = adapter_like(kernel, array) if is_adapter else paths.refilled(kernel, array)
            return self.rename_axes(made, lambda names: spread(padded(names, rank))[name], array.ndim - rank)

        return (LoRA if is_adapter else Arrays)({name: variable(name, array) for name, array in arrays.items()})

    def apart(self, module: Any, near: Any) -> Any:
        state = nnx.state(module)
        return state.raw_mapping if any(map(is_object, flatten(near)[0])) else nnx.to_pure_dict(state)

    def rewrite(self, model: Any, changes: Mapping[KeyPath, Any]) -> Any:
        model = clone(model)
        olds = {path: paths.read(model, path) for path, value in changes.items() if value is not DROP}
        # What may be shared is swapped by identity: a module, or a kernel that becomes several arrays.
        shared = (
            path for path, old in olds.items() if isinstance(old, nnx.Module) or isinstance(changes[path], Arrays)
        )
        swaps = {id(olds[path]): changes[path] for path in shared if olds[path] is not None}
        # So is a variable, which keeps its type and metadata, but for the names of its axes.
        for path, old in olds.items():
            if isinstance(old, nnx.Variable) and isinstance(new := changes[path], nnx.Variable):
                names = {key: new.get_metadata()[key] for key in axis_names(new)}
                swaps[id(old)] = type(old).from_metadata(new.get_raw_value(), {**old.get_metadata(), **names})
        ObjectGraph.swap(model, swaps)
        # All else is set or dropped at its one path.
        for path, value in changes.items():
            if id(olds.get(path)) not in swaps:
                set_at(model, path, value)
        return model

    def set_frozen(self, model: Any, frozen: set[KeyPath]) -> None:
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
        ObjectGraph.swap(model, swaps)

    def require_resizable(self, arguments: Sequence[Any]) -> None:
        if any(isinstance(leaf, nnx.Optimizer | nnx.OptState) for leaf in flatten(list(arguments))[0]):
            raise EditError(
                "The edit changes the model's weights, and the traced call has an `nnx.Optimizer` made for the old "
                "ones. Edit a trace of the model alone, and build the optimiser on what `migrate` returns."
            )

    def mask(self, model: Any, picked: set[KeyPath]) -> Any:
        """Flags a shared variable under all its paths if one is picked, since in a pytree it stands under each."""

        def is_variable(value: Any) -> bool:
            return isinstance(value, nnx.Variable)

        def flagged(keys: Any, value: Any) -> Any:
            return jax.tree.map(lambda _: id(value) in chosen or plain_keys(keys) in picked, value)

        found = jax.tree.leaves_with_path(model, is_variable)
        chosen = {id(value) for keys, value in found if is_variable(value) and plain_keys(keys) in picked}
        return jax.tree.map_with_path(flagged, model, is_leaf=is_variable)

    def split(self, model: Any, picked: set[KeyPath]) -> tuple[Any, Any]:
        graphdef, *states = nnx.split(clone(model), lambda path, _: path in picked, ..., graph=True)
        return states[0], Rest(graphdef, states[1])

    def join(self, picked: Any, rest: Any) -> Any:
        if not isinstance(rest, Rest) and not is_object(rest):
            return None
        graphdef, state = rest if isinstance(rest, Rest) else nnx.split(rest, graph=True)
        if not isinstance(rest, Rest):
            flat: Any = nnx.to_flat_state(picked)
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


def set_at(model: Any, path: KeyPath, value: Any) -> None:
    """Sets or drops the value at a path, in place, by way of the innermost object on it."""
    depth = max(n for n in range(len(path)) if is_object(paths.read(model, path[:n])))
    holder, name, below = paths.read(model, path[:depth]), str(path[depth]), path[depth + 1 :]
    if below:
        vars(holder)[name] = paths.rewrite(vars(holder)[name], {below: value})
    elif value is not DROP:
        setattr(holder, name, nnx.data(value))
    elif name in vars(holder):
        delattr(holder, name)


def _can_write(variable: Any) -> bool:
    """Whether the variable can be changed in this trace. One of an enclosing trace cannot."""
    try:
        variable.set_raw_value(variable.get_raw_value())
    except TraceContextError:
        return False
    return True
