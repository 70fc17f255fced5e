"""Flax NNX: a model is a graph of mutable objects, and calls change their variables in place.

A trace runs on copies of the objects, and what it changed in those is then applied to the user's own.

- `graph.py`: takes objects apart, copies them and walks them. Start here
- `state.py`: finds what a call has changed, and applies it
- `calls.py`: tags modules, and has the `Host`
- `weights.py`: rewrites, splits and joins a model's variables
- `building.py`: follows the models that the traced function builds itself

This file joins them in the `Framework`.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import flax
from flax import nnx

from yax_nb._frameworks.interface import Args, Host, Kwargs, Objects, Store, listener
from yax_nb._frameworks.nnx.building import follow_builders, without_tags
from yax_nb._frameworks.nnx.calls import NnxCalls, NnxNotes
from yax_nb._frameworks.nnx.graph import ObjectGraph, attributes, clone, mapped, nodes
from yax_nb._frameworks.nnx.state import ChangeTracker, Copies
from yax_nb._frameworks.nnx.weights import NnxWeights, axis_names
from yax_nb._frameworks.objects import Tag
from yax_nb._frameworks.placement import Stack, padded
from yax_nb._frameworks.pytrees import children_of, flatten
from yax_nb._frameworks.registry import is_object
from yax_nb._tree.symbols import KeyPath


class _FollowedObjects(ObjectGraph):
    """The `Objects` of NNX: an `ObjectGraph` that also tags its modules while a call runs."""

    kinds: ClassVar[tuple[type, ...]] = (nnx.Pytree, nnx.Variable)

    @classmethod
    def take(cls, objects: Sequence[tuple[KeyPath, Any]]) -> tuple[Objects, list[tuple[KeyPath, Any]]]:
        if not objects[0][0]:  # they are results, which lose their tags: a gradient has those of its model
            objects = [((), each) for each in FRAMEWORK.rehome([each for _, each in objects], lambda _, homes: homes)]
        return cls.of(objects)

    def follow(self, objects: Sequence[Any], run: Callable[[], Any]) -> tuple[Any, dict[Any, Any]]:
        models = FRAMEWORK.models(zip(self.locations, objects))
        watch, tags = ChangeTracker(objects, are_copies=True), []
        for (index, *path), (module, _) in watch.holders.items():
            if isinstance(module, nnx.Module):
                tags.append((module, tag := FRAMEWORK.tag_of(module)))
                FRAMEWORK.retag(module, (tag or Tag())._replace(model=models[int(index)], path=tuple(path)))
        try:
            out = run()
        finally:
            for module, tag in tags:
                FRAMEWORK.retag(module, tag)
        return out, watch.changes()

    def update(self, objects: Sequence[Any], changes: dict[Any, Any]) -> None:
        ChangeTracker(objects).commit(changes)


class _Nnx(NnxCalls, NnxWeights):
    """The adapter. `interface.py` and `objects.py` say what each method is for."""

    namespace, objects = "flax.nnx", _FollowedObjects
    library, bridge = flax, "nnx.bridge.ToNNX(module).lazy_init(x)"

    def follow(self, run: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs) -> Any:
        def building(args: Args, kwargs: Kwargs) -> Any:
            follow_builders(self)
            return without_tags(run(args, kwargs), lambda model: self.rehome(model, lambda _, homes: homes))

        return super().follow(building, args, kwargs)

    def explain_edit(self, error: Exception) -> str | None:
        if isinstance(error, ValueError) and "number of leaves" in str(error):
            return (
                f"{error} The edit changes the variables, and the graph definition can follow only in a call that is "
                "written `nnx.merge(graphdef, state)`, with a `State`. Write it so, or edit a trace of the model."
            )
        return None

    def explain(self, error: Exception) -> Exception | None:
        """Explains Flax's refusal of a write if we have seen no module yet: the function has closed over its model."""
        is_unseen = isinstance(error, flax.errors.TraceContextError) and not listener().notes(NnxNotes).was_called
        return self.unseen("module") if is_unseen else None

    def store(self, host: Host | None, args: Args, kwargs: Kwargs) -> Store | None:
        objects = list(filter(is_object, [host.module if host else None, *flatten((args, kwargs))[0]]))
        return Copies(objects) if objects else None

    def adopt(self, module: Any) -> tuple[Any, str | None]:
        return clone(module), None

    def instantiate(self, module: Any, place: Callable[[Any], Any], near: Any, stack: Stack) -> Any:
        module = mapped(place, module)
        self.retag(module, (self.tag_of(module) or Tag())._replace(is_added=True))
        if stack.axes:  # they are named as `transform_metadata` would have, like those of the old weights there
            named = (names for _, param in nodes(near, nnx.Param) for names in axis_names(param).values())
            names = padded(next(named, ()), max(stack.axes) + 1)
            self.rename_axes(module, lambda own: stack.insert(own, [names[at] for at in stack.axes]), len(stack.axes))
        return module

    def can_assemble(self, cls: type) -> bool:
        return issubclass(cls, _FollowedObjects.kinds)

    def parts(self, value: Any) -> dict[str, Any]:
        if isinstance(value, nnx.Variable):
            return {"value": value.get_raw_value(), "metadata": dict(value.get_metadata())}
        self.require_unedited(value)
        return {"attributes": attributes(value), "data": [str(key) for key, _ in children_of(value) or ()]}

    def assemble(self, cls: type, parts: dict[str, Any]) -> Any:
        if issubclass(cls, nnx.Variable):
            return cls.from_metadata(parts["value"], parts["metadata"])
        made = nnx.Module()  # `cls` would need the arguments that it was built with
        for name in parts["attributes"]:
            if name.startswith(("__", "_pytree__")):
                raise ValueError(f"a module has no attribute {name}")
            setattr(made, name, nnx.data(None) if name in parts["data"] else nnx.static(None))
        vars(made).update(parts["attributes"])
        object.__setattr__(made, "__class__", cls)
        return made


FRAMEWORK = _Nnx()
