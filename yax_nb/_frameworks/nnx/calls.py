"""Following the calls of NNX modules.

A module's tag is an attribute, which NNX keeps in the graph definition through its transforms. Modules are mutable, so
a host changes the trace's own copy in place and undoes that afterwards.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP, Args, Held, Host, Kwargs, Stacker, listening
from yax_nb._frameworks.nnx.graph import TAG, ObjectGraph, attributes, clone, collection, held_by, nodes
from yax_nb._frameworks.nnx.state import ChangeTracker
from yax_nb._frameworks.nnx.weights import set_at
from yax_nb._frameworks.objects import ObjectFramework, ObjectHost, Tag, lost_write, user_class
from yax_nb._frameworks.pytrees import is_array
from yax_nb._frameworks.registry import is_object
from yax_nb._tree.symbols import KeyPath, path_text, plain_keys


class NnxNotes:
    """Notes whether any NNX module has been handed in during one trace."""

    was_called = False


class NnxCalls(ObjectFramework):
    """The half of the adapter that tags modules and follows their calls."""

    name, base, evaluation = "NNX", nnx.Module, "`.eval()`"
    mode_fields = frozenset({"deterministic", "use_running_average"})

    def subclassing(self, is_pytree: bool) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """Gives a carrier a `__setattr__` that refuses a plain method's write to a kernel with a form."""

        def write(module: Any, name: str, value: Any) -> None:
            if self.owner_of(module, name) and value is not vars(module).get(name):
                raise lost_write(f"`{name}`")
            user_class(module).__setattr__(module, name, value)  # type: ignore[call-arg,arg-type]

        return {"__setattr__": write}, {"pytree": is_pytree}

    def tag_of(self, module: Any) -> Tag | None:
        return vars(module)[TAG].tag if TAG in vars(module) else None

    def retag(self, module: Any, tag: Tag | None) -> None:
        """Sets a module's tag in place, and its class to match. It is only ever called on our own copies."""
        cls = user_class(module)
        if tag is None or tag == Tag():
            vars(module).pop(TAG, None)
        else:
            vars(module)[TAG] = _Static(tag)
            if tag.model is not None:
                self.wrap(cls)
            elif tag.homes:
                cls = self.carrier(cls, not jax.tree_util.all_leaves([module]))
        if cls is not type(module):
            object.__setattr__(module, "__class__", cls)

    def retagged(self, tree: Any, fn: Callable[[KeyPath, Tag], Tag], *, in_place: bool = False) -> Any:
        tree = tree if in_place else clone(tree)
        for path, module in nodes(tree, nnx.Module):
            self.retag(module, fn(path, self.tag_of(module) or Tag()))
        return tree

    def modules(self, model: Any) -> Iterable[Any]:
        return (module for _, module in nodes(model, nnx.Module))

    def host(self, module: Any, method: str, tag: Tag) -> Host:
        if active := listening.get():
            active.notes(NnxNotes).was_called = True
        return _NnxHost(self, module, method, tag)

    def read_only(self, holder: Any) -> Any:
        for _, variable in nodes(holder, nnx.Variable):
            variable.set_metadata(on_set_value=_refuse_write)
        return holder

    def is_plumbing(self, cls: type) -> bool:
        return any(cls in each.__mro__ for each in (nnx.Module, nnx.List, nnx.Dict))


def _refuse_write(variable: Any, value: Any) -> Any:
    raise lost_write("a kernel")


@dataclass(frozen=True)
class _Static:
    """Keeps a tag in one piece: NNX would look into a tuple."""

    tag: Tag


def _held(variables: Iterable[tuple[KeyPath, Any]], prefix: KeyPath) -> list[Held]:
    """Returns a `Held` for each array in these variables. Where one has several, their index ends the path."""
    found = []
    for path, variable in variables:
        value = variable.get_raw_value()
        leaves = [value] if is_array(value) else list(filter(is_array, jax.tree.leaves(value)))
        for index, leaf in enumerate(leaves):
            suffix = (index,) if len(leaves) > 1 else ()
            found.append(Held(collection(variable), (*prefix, *path, *suffix), leaf))
    return found


class _NnxHost(ObjectHost):
    framework: NnxCalls
    overrides: Mapping[str, Any] = {}  # of its fields, while the method runs

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        before = {name: vars(self.module)[name] for name in self.overrides}
        vars(self.module).update(self.overrides)
        try:
            return super().run(args, kwargs)
        finally:
            vars(self.module).update(before)

    def fields(self) -> dict[str, Any]:
        fields = {
            name: value
            for name, value in vars(self.module).items()
            if not name.startswith("_") and not is_object(value)
            if not (isinstance(value, list | tuple | dict) and nnx.has_data(value))
        }
        return {**fields, **self.overrides}

    def rngs(self) -> tuple[str, ...]:
        return tuple(value.tag for value in vars(self.module).values() if type(value) is nnx.RngStream)

    def all_variables(self) -> list[Held]:
        return _held(nodes(self.module, nnx.Variable), self.path)

    def own_variables(self) -> list[Held]:
        items = (item for item in vars(self.module).items() if is_object(item[1]))
        return _held((((name,), value) for name, value in items if isinstance(value, nnx.Variable)), self.path)

    def with_fields(self, fields: Mapping[str, Any]) -> Host:
        twin = copy.copy(self)
        twin.overrides = {**self.overrides, **fields}
        return twin

    def _in_place(self, found: Any, module: Any, path: KeyPath) -> Any:
        """Also serves a model that is built from a `State`, which has only the variables of its new modules.

        Such a model gets a copy of the module here, with those variables in it.
        """
        if self.model.location is not None:
            return super()._in_place(found, module, path)
        twin = self.framework.followed(module, self.model, path)
        own = {id(variable): paths.read(found, at) for at, variable in nodes(twin, nnx.Variable)}
        if not all(isinstance(variable, nnx.Variable) for variable in own.values()):
            return super()._in_place(None, module, path)
        ObjectGraph.swap(twin, own)
        return twin

    def unstacked(self, run: Sequence[KeyPath], stacker: Stacker, then: Callable[[Host], Any]) -> Any:
        """Works in place, on the copies that an isolated call has."""
        # Give each block its own layer.
        module, layers = self.module, self.layers(run, stacker)
        before = {(*block, *path): paths.read(module, (*block, *path)) for block in run for path in layers[0]}
        for block, layer in zip(run, layers):
            for path, value in layer.items():
                set_at(module, (*block, *path), value)
        watches = [ChangeTracker(list(layer.values())) for layer in layers]
        out = then(self)

        # Stack what the blocks have now, since the call may have updated their variables.
        for path in layers[0]:
            stack, values = before[*run[0], *path], [paths.read(module, (*block, *path)) for block in run]
            if is_array(stack):
                before[*run[0], *path] = stacker.stack(values)
            elif any(value is not layer[path] for value, layer in zip(values, layers)):
                raise _rebound((*run[0], *path))
            for (_, variable), *own in zip(*(nodes(each, nnx.Variable) for each in (stack, *values))):
                raw = (each.get_raw_value() for _, each in own)
                variable.set_raw_value(jax.tree.map(lambda *xs: stacker.stack(xs) if is_array(xs[0]) else xs[0], *raw))
        assigned = (name for watch in watches for _, name in watch.changes() if name)
        if name := next(assigned, None):
            raise _rebound((*run[0], "...", name))

        # Put the stacks back into the first block, and leave the others without.
        for path, value in before.items():
            set_at(module, path, DROP if value is None else value)
        return out

    def params(self) -> dict[KeyPath, Held]:
        found = {}
        for path, module in nodes(self.module, nnx.Module):
            for keys, value in jax.tree.leaves_with_path(attributes(module), is_leaf=is_object):
                if isinstance(value, nnx.Variable) and collection(value) == "params":
                    below = plain_keys(keys)
                    found[*self.path, *path, *below] = held_by(module, below[:1], "params", value)
        return found


def _rebound(path: KeyPath) -> EditError:
    """Returns the error for a call that assigns to an attribute of a stacked block."""
    return EditError(
        f"The call sets the attribute {path_text(path)} anew, in blocks whose variables are stacked. Update the "
        "variable in place, or leave these blocks unrolled."
    )
