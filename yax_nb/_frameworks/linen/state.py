"""The variables and random streams of bound Linen modules.

Flax keeps both in a module's `Scope`, and changes them in place. A module that another holds as a field may have a
scope elsewhere in the tree, so most functions here also go through `bound_in`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import flax.linen as nn
import jax

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Args, Framework, Held, Kwargs, Stacker, Store
from yax_nb._frameworks.stacks import layers_of, stacked_parts
from yax_nb._tree.symbols import KeyPath, path_text


@functools.lru_cache(maxsize=256)
def _field_names(module_ty: Any) -> tuple[str, ...]:
    return tuple(f.name for f in dataclasses.fields(module_ty) if f.init and f.name not in ("parent", "name"))


def fields_of(module: nn.Module) -> dict[str, Any]:
    """Returns the arguments of a module's constructor, without `parent` and `name`."""
    module_ty: Any = type(module)
    return {name: getattr(module, name) for name in _field_names(module_ty)}


def entries(tree: Mapping[Any, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields the values in nested mappings with their paths. A box such as `nn.Partitioned` is one value."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from entries(value, (*path, key))
        else:
            yield (*path, key), value


def is_bound(value: Any) -> bool:
    return isinstance(value, nn.Module) and value.scope is not None


def bound_in(fields: Mapping[str, Any]) -> list[nn.Module]:
    """Returns the bound modules among a module's fields, and among theirs."""
    holders = [value for value in fields.values() if isinstance(value, nn.Module | tuple | list | Mapping)]
    direct = [leaf for leaf in jax.tree.leaves(holders) if is_bound(leaf)] if holders else []
    return [found for module in direct for found in (module, *bound_in(fields_of(module)))]


def rebound(module: nn.Module, **changes: Any) -> nn.Module:
    """Returns a twin on the same variables and random streams that has not been set up or called yet."""
    twins: dict[int, nn.Module] = {}  # by id, so that a shared module stays shared

    def twin(module: Any, changes: Mapping[str, Any]) -> Any:
        if id(module) not in twins:
            fields = {
                name: jax.tree.map(lambda leaf: twin(leaf, {}) if is_bound(leaf) else leaf, value)
                for name, value in fields_of(module).items()
                if bound_in({name: value})
            }
            twins[id(module)] = module.clone(parent=module.scope.rewound(), **{**fields, **changes})
        return twins[id(module)]

    return twin(module, changes)


def put(scope: Any, collection: str, path: Sequence[Any], value: Any) -> None:
    """Sets the variable at a path below a scope."""
    nested = paths.rewrite({}, {tuple(path[1:]): value})
    scope.put_variable(collection, path[0], nested)  # merges into what is there


class LinenStore(Store):
    """The mutable variables that a call can reach. It works in place.

    A key is the index of a scope, a collection, and then the path in that scope.
    """

    def __init__(self, module: Any, arguments: Sequence[Any]) -> None:
        self.module = module
        bound = filter(is_bound, (module, *arguments))
        modules = [m for value in bound for m in (value, *bound_in(fields_of(value)))]
        self.scopes = [m.scope for m in modules if m.scope is not None and m.scope.mutable is not False]

    def _read(self) -> dict[Any, Any]:
        return {
            (index, *path): value
            for index, scope in enumerate(self.scopes)
            for path, value in entries(scope.mutable_variables())
        }

    def enter(self, host: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        self.before = self._read()
        return host, args, kwargs

    def leave(self) -> dict[Any, Any]:
        changes = {key: value for key, value in self._read().items() if self.before.get(key) is not value}
        # Put the old values back, and take away the variables that the call has made.
        self.commit({key: self.before[key] for key in changes if key in self.before})
        for index, *path in changes.keys() - self.before.keys():
            branch = paths.read(self.scopes[index].mutable_variables(), tuple(path[:-1]))
            if isinstance(branch, dict):
                branch.pop(path[-1], None)
        return changes

    def read(self, key: Any) -> Any:
        return self.before.get(key)

    def hold(self, out: Any, changes: dict[Any, Any], is_held: Callable[[Held], bool]) -> tuple[Any, dict[Any, Any]]:
        def goes_on(key: Any) -> bool:
            index, collection, *path = key
            is_sown = key not in self.before or isinstance(self.before[key], tuple)
            held = Held(collection, (*self.scopes[index].path, *path), None)
            return is_sown or collection in ("intermediates", "cache") or not is_held(held)

        return out, {key: value for key, value in changes.items() if goes_on(key)}

    def caches(self) -> dict[Any, Any]:
        return {key: value for key, value in self._read().items() if key[1] == "cache"}

    def commit(self, changes: dict[Any, Any]) -> None:
        for (index, collection, *path), value in changes.items():
            put(self.scopes[index], collection, path, value)

    def rewinder(self) -> Callable[[], None]:
        modules: Any = (self.module, *bound_in(fields_of(self.module))) if is_bound(self.module) else ()
        saved = [(module.scope.rng_counters, dict(entries(module.scope.rng_counters))) for module in modules]

        def rewind() -> None:
            for counters, counts in saved:
                for path, _ in list(entries(counters)):
                    paths.read(counters, path[:-1])[path[-1]] = counts.get(path, 0)

        return rewind


# Showing a module's stacked children their own layers of the variables.


@contextmanager
def unstacking(linen: Framework, module: Any, run: Sequence[KeyPath], stacker: Stacker) -> Iterator[None]:
    """Gives each block of the run its own layer of the variables, and stacks them again afterwards.

    `module` is lifted, so its dicts of variables are its own to change. What `init` makes is stacked too.
    """
    stacked: dict[str, list[KeyPath]] = {}  # by collection, the paths within a block
    for collection, tree in module.scope.variables().items():
        parts = stacked_parts(linen, paths.read(tree, run[0]), paths.read(tree, run[1]))
        layers = layers_of(linen, parts, len(run), stacker.unstack)
        stacked[collection] = list(layers[0])
        for block, layer in zip(run, layers):
            for path, value in layer.items():
                set_in(tree, (*block, *path), value)
    yield
    for collection, tree in module.scope.mutable_variables().items():
        made = entries(paths.read(tree, run[0]) or {}) if module.is_initializing() else ()
        for path in {*stacked.get(collection, ()), *(path for path, value in made if not isinstance(value, tuple))}:
            values = [_pop(tree, (*block, *path)) for block in run]
            if len(set(map(jax.tree.structure, values))) > 1:
                raise EditError(f"The blocks from {path_text(run[0])} on differ in their variable {path_text(path)}.")
            set_in(tree, (*run[0], *path), linen.with_axis(jax.tree.map(lambda *xs: stacker.stack(xs), *values), 0))


def set_in(tree: dict[Any, Any], path: KeyPath, value: Any) -> None:
    """Sets a value in nested dicts, in place, and makes those that are missing."""
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value


def _pop(tree: dict[Any, Any], path: KeyPath) -> Any:
    """Takes a value out of nested dicts and returns it, or None. A dict that becomes empty goes too."""
    if len(path) == 1 or path[0] not in tree:
        return tree.pop(path[0], None)
    value = _pop(tree[path[0]], path[1:])
    if not tree[path[0]]:
        del tree[path[0]]
    return value
