"""Following the calls of Equinox modules, on copies whose pytree structure holds their tags.

Equinox's transforms flatten a module and build it anew, which would lose an extra attribute. Its `__doc__` survives
that, so the tag rides on a `_Docstring`.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from yax_nb._errors import YaxError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP, Args, Held, Host, Kwargs, Stacker, homes_below, listener
from yax_nb._frameworks.objects import ObjectFramework, ObjectHost, Tag, user_class
from yax_nb._frameworks.pytrees import is_array
from yax_nb._frameworks.registry import is_object
from yax_nb._tree.symbols import KeyPath, plain_keys


class _Docstring(str):
    """A module's docstring with its tag. Equinox keeps that in the structure, for `module_update_wrapper`.

    So a tagged module is of the user's own class. Like models in one trace compare equal, or an optimiser's
    moments would not map with the model. Any two traces differ, or `jit` would answer one with the other's jaxpr.
    """

    tag: Tag
    trace: object  # stands for the running trace, or is None outside one

    def _key(self) -> Hashable:
        return self.tag[1:], self.trace  # all of the tag but its model

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Docstring) and self._key() == other._key()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._key())


class Arrays(eqx.Module):
    """What is stored in the place of a kernel. Its fields are those of a subclass."""


def is_index(value: Any) -> bool:
    """Whether it is a module's key into a `State`."""
    return isinstance(value, eqx.nn.StateIndex)


def _map_modules(fn: Callable[[KeyPath, Any], Any], tree: Any, path: KeyPath = ()) -> Any:
    """Applies `fn` to the outermost modules strictly inside `tree`. Returns `tree` itself if it changes none."""

    def visit(key: KeyPath, value: Any) -> Any:
        is_ours = isinstance(value, eqx.Module) and not _is_plumbing(type(value)) and not is_index(value)
        return fn((*path, *key), value) if is_ours else _map_modules(fn, value, (*path, *key))

    if is_array(tree) or is_object(tree) or isinstance(tree, eqx.nn.State) or jax.tree_util.all_leaves([tree]):
        return tree
    if type(tree) is dict:  # JAX would sort it
        new = {key: visit((key,), value) for key, value in tree.items()}
        return tree if all(new[key] is tree[key] for key in tree) else new
    keyed, treedef = jax.tree.flatten_with_path(tree, is_leaf=lambda part: part is not tree)
    children = [visit(plain_keys(keys), child) for keys, child in keyed]
    return tree if all(new is old for new, (_, old) in zip(children, keyed)) else jax.tree.unflatten(treedef, children)


def _is_plumbing(cls: type) -> bool:
    """Whether the class is Equinox's machinery, as `eqx.Partial` and what `eqx.filter_jit` returns are."""
    return cls.__module__.partition(".")[0] in ("equinox", "builtins", "typing") and ".nn." not in cls.__module__


class EquinoxCalls(ObjectFramework):
    """The half of the adapter that tags modules and follows their calls."""

    name, base, mode_fields = "Equinox", eqx.Module, frozenset({"inference"})

    def subclassing(self, added: tuple[str, ...]) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """Declares a field for each name that an edit has added, since Equinox flattens only declared fields."""
        fields = {name: eqx.field(default=None) for name in added}
        return fields | {"__annotations__": dict.fromkeys(added, Any)}, {}

    def is_module(self, value: Any) -> bool:
        return isinstance(value, eqx.Module) and not _is_plumbing(type(value))

    def is_plumbing(self, cls: type) -> bool:
        return _is_plumbing(cls)

    def tag_of(self, module: Any) -> Tag | None:
        return getattr(vars(module).get("__doc__"), "tag", None)

    def host(self, module: Any, method: str, tag: Tag) -> Host:
        return _EquinoxHost(self, module, method, tag)

    def modules(self, model: Any) -> Iterator[Any]:
        for module in filter(self.is_module, jax.tree.leaves(model, is_leaf=self.is_module)):
            yield module
            yield from self.modules(jax.tree.leaves(module, is_leaf=lambda part: part is not module))  # noqa: B023

    def copy(self, module: Any, tag: Tag | None, changes: Mapping[str, Any] | None = None) -> Any:
        """Returns a copy with this tag and these fields. A field that its class lacks, as `lora`, needs a carrier."""
        cls, tag = user_class(module), None if tag == Tag() else tag
        declared = {each.name for each in dataclasses.fields(cls)}
        fields = {each.name: vars(module)[each.name] for each in dataclasses.fields(module)} | dict(changes or {})
        # A dropped field becomes None if the class declares it, and goes altogether if an edit had added it.
        fields = {name: None if x is DROP else x for name, x in fields.items() if x is not DROP or name in declared}
        added = tuple(sorted(fields.keys() - declared))
        if added or (tag and tag.homes and tag.model is None):
            cls = self.carrier(cls, added)
        if tag:
            note = _Docstring(cls.__doc__ or "")
            note.tag, note.trace = tag, listener().notes(object) if tag.model else None
            fields.update(__module__=cls.__module__, __name__=cls.__name__, __qualname__=cls.__qualname__, __doc__=note)
            if tag.model is not None:
                self.wrap(cls)
        # This runs no `__init__`, and gets past the frozen dataclass.
        new: Any = object.__new__(cls)
        vars(new).update(fields)
        return new

    def retagged(self, tree: Any, fn: Callable[[KeyPath, Tag], Tag]) -> Any:
        def visit(path: KeyPath, module: Any) -> Any:
            return self.copy(_map_modules(visit, module, path), fn(path, self.tag_of(module) or Tag()))

        return visit((), tree) if self.is_module(tree) else _map_modules(visit, tree)

    def follow(self, run: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs) -> Any:
        """Makes the call on tagged copies of the modules among its arguments, and untags those that it returns."""
        roots: list[tuple[KeyPath, Any]] = []

        def note(path: KeyPath, root: Any) -> Any:
            roots.append((path[1:], root))
            return root

        def tagged(args: Args, kwargs: Kwargs) -> Any:
            _map_modules(note, (args, kwargs))
            if not roots:
                return run(args, kwargs)
            models = iter(self.models(roots))
            out = run(*_map_modules(lambda _, root: self.followed(root, next(models), ()), (args, kwargs)))
            return self.retagged(out, lambda _, tag: tag._replace(model=None, path=()))

        try:
            return super().follow(tagged, args, kwargs)
        except ValueError as error:
            if roots and not isinstance(error, YaxError):
                error.add_note(
                    "While yax_nb traces, each Equinox module among the arguments has its path in its pytree "
                    "structure. To map it with another tree, such as the static half of `eqx.partition`, pass that "
                    "as an argument too."
                )
            raise


class _EquinoxHost(ObjectHost):
    framework: EquinoxCalls

    def fields(self) -> dict[str, Any]:
        def is_setting(value: Any) -> bool:
            parts = jax.tree.leaves([value], is_leaf=lambda part: isinstance(part, eqx.Module))
            return not any(is_array(part) or isinstance(part, eqx.Module) for part in parts)

        values = ((each.name, vars(self.module)[each.name]) for each in dataclasses.fields(self.module))
        return {name: value for name, value in values if not name.startswith("_") and is_setting(value)}

    def _held(self, keys: Any, array: Any) -> Held:
        """Sorts an array into a collection. Floats are params, as for `eqx.filter_grad`, and so is a stored kernel."""
        path, is_float = plain_keys(keys), jnp.issubdtype(array.dtype, jnp.inexact)
        collection = "params" if is_float or isinstance(paths.read(self.module, path[:-1]), Arrays) else "buffers"
        return Held(collection, (*self.path, *path), array, None, homes_below(self.homes, path))

    def _variables(self, is_leaf: Callable[[Any], bool]) -> list[Held]:
        found = jax.tree.leaves_with_path(self.module, is_leaf=is_leaf)
        return [self._held(keys, leaf) for keys, leaf in found if is_array(leaf)]

    def all_variables(self) -> list[Held]:
        return self._variables(is_index)

    def own_variables(self) -> list[Held]:
        return self._variables(lambda part: part is not self.module and isinstance(part, eqx.Module))

    def with_fields(self, fields: Mapping[str, Any]) -> Host:
        return self.framework.host(self.framework.copy(self.module, self.tag, fields), self.method, self.tag)

    def unstacked(self, run: Sequence[KeyPath], stacker: Stacker, then: Callable[[Host], Any]) -> Any:
        layers = zip(run, self.layers(run, stacker))
        twin = paths.rewrite(self.module, {(*block, *path): x for block, layer in layers for path, x in layer.items()})
        return then(self.framework.host(twin, self.method, self.tag))
