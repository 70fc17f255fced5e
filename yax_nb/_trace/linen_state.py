"""The variables and random streams of bound Linen modules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax

from yax_nb._trace.fields import linen_fields
from yax_nb._trace.hosts import Args, Held, Kwargs
from yax_nb._tree.symbols import KeyPath


def entries(tree: Mapping[Any, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The values in nested mappings. A box such as `nn.Partitioned` is one value."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from entries(value, (*path, key))
        else:
            yield (*path, key), value


def is_bound(value: Any) -> bool:
    return isinstance(value, nn.Module) and value.scope is not None


def bound_in(fields: Mapping[str, Any]) -> list[nn.Module]:
    """The bound modules among a module's fields, and among theirs."""
    holders = [value for value in fields.values() if isinstance(value, nn.Module | tuple | list | Mapping)]
    direct = [leaf for leaf in jax.tree.leaves(holders) if is_bound(leaf)] if holders else []
    return [found for module in direct for found in (module, *bound_in(linen_fields(module)))]


def rebound(module: nn.Module, **changes: Any) -> nn.Module:
    """A twin on the same variables and random streams that has not been set up or called yet."""
    twins: dict[int, nn.Module] = {}

    def twin(module: Any, changes: Mapping[str, Any]) -> Any:
        if id(module) not in twins:
            fields = {
                name: jax.tree.map(lambda leaf: twin(leaf, {}) if is_bound(leaf) else leaf, value)
                for name, value in linen_fields(module).items()
                if bound_in({name: value})
            }
            twins[id(module)] = module.clone(parent=module.scope.rewound(), **{**fields, **changes})
        return twins[id(module)]

    return twin(module, changes)


class Scopes:
    """The mutable variables that a call can reach. As a `Store`, it works in place."""

    def __init__(self, values: Sequence[Any]) -> None:
        modules = [m for value in filter(is_bound, values) for m in (value, *bound_in(linen_fields(value)))]
        self.scopes = [m.scope for m in modules if m.scope is not None and m.scope.mutable is not False]

    def _read(self) -> dict[Any, Any]:
        return {
            (index, *path): value
            for index, scope in enumerate(self.scopes)
            for path, value in entries(scope.mutable_variables())
        }

    def enter(self, host: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        self.before = self._read()
        return host.isolated() if host is not None else None, args, kwargs

    def leave(self) -> dict[Any, Any]:
        changes = {key: value for key, value in self._read().items() if self.before.get(key) is not value}
        self.commit({key: self.before[key] for key in changes if key in self.before})
        for index, *path in changes.keys() - self.before.keys():
            branch: Any = self.scopes[index].mutable_variables()
            for key in path[:-1]:
                branch = branch[key]
            if isinstance(branch, dict):
                branch.pop(path[-1], None)
        return changes

    def read(self, key: Any) -> Any:
        return self.before.get(key)

    def statistic(self, key: Any) -> Held | None:
        is_sown = key not in self.before or isinstance(self.before[key], tuple)
        if is_sown or key[1] in ("intermediates", "cache"):
            return None
        return Held(key[1], (*self.scopes[key[0]].path, *key[2:]), None)

    def caches(self) -> dict[Any, Any]:
        return {key: value for key, value in self._read().items() if key[1] == "cache"}

    def commit(self, changes: dict[Any, Any]) -> None:
        for (index, collection, name, *rest), value in changes.items():
            for key in reversed(rest):
                value = {key: value}
            self.scopes[index].put_variable(collection, name, value)  # merges into what is there


def rng_checkpoint(module: Any) -> Callable[[], None]:
    """Returns a function that winds the module's random streams back to where they are now."""
    if not is_bound(module):
        return lambda: None
    counters = [m.scope.rng_counters for m in (module, *bound_in(linen_fields(module)))]  # type: ignore[union-attr]
    saved = [dict(entries(counter)) for counter in counters]

    def rewind() -> None:
        for counter, counts in zip(counters, saved):
            for path, _ in list(entries(counter)):
                branch: Any = counter
                for key in path[:-1]:
                    branch = branch[key]
                branch[path[-1]] = counts.get(path, 0)

    return rewind
