"""Flax NNX: a model is a graph of mutable objects, and calls change their variables in place."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import flax
import jax
from flax import nnx

from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Args, Home, Host, Kwargs, Objects, Store, listener
from yax_nb._frameworks.nnx import weights
from yax_nb._frameworks.nnx.calls import NnxCalls, NnxNotes
from yax_nb._frameworks.nnx.graph import Graph, attributes, clone, nodes, parts_of
from yax_nb._frameworks.nnx.state import Copies, Watch
from yax_nb._frameworks.objects import Tag
from yax_nb._frameworks.placement import Stack
from yax_nb._frameworks.pytrees import flatten
from yax_nb._frameworks.registry import is_object
from yax_nb._tree.symbols import KeyPath, plain_keys


class _Nnx(NnxCalls):
    namespace = "flax.nnx"
    library, bridge = flax, "nnx.bridge.ToNNX(module).lazy_init(x)"

    def is_object(self, cls: type) -> bool:
        return issubclass(cls, nnx.Pytree | nnx.Variable)

    def take_objects(self, objects: Sequence[tuple[KeyPath, Any]]) -> tuple[Objects, list[tuple[KeyPath, Any]]]:
        if not objects[0][0]:  # a gradient has the tags of its model
            objects = [((), each) for each in self.rehome([each for _, each in objects], lambda _, homes: homes)]
        return _Graph.of(objects)

    def swap(self, objects: Sequence[Any], news: Mapping[int, Any]) -> Callable[[], None]:
        return weights.swap(list(objects), news)

    def explain(self, error: Exception) -> Exception | None:
        is_unseen = isinstance(error, flax.errors.TraceContextError) and not listener().notes(NnxNotes).was_called
        return self.unseen("module") if is_unseen else None

    def store(self, host: Host | None, args: Args, kwargs: Kwargs) -> Store | None:
        objects = list(filter(is_object, [host and host.module, *flatten((args, kwargs))[0]]))
        return Copies(objects) if objects else None

    def adopt(self, module: Any) -> tuple[Any, str | None]:
        return clone(module), None

    def axis_names(self, holder: Any) -> Sequence[Any] | None:
        return weights.axis_names(holder) if isinstance(holder, nnx.Variable) else None

    def adapter(self, arrays: Mapping[str, Any], names: Mapping[str, Any], kernel: Any) -> Any:
        return weights.adapter(arrays, names, kernel)

    def bundle(self, arrays: Mapping[str, Any], names: Mapping[str, Any], kernel: Any) -> Any:
        return weights.bundle(arrays, names, kernel)

    def children(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        is_leaf = isinstance(value, nnx.Variable) or (not is_object(value) and jax.tree_util.all_leaves([value]))
        return None if is_leaf else parts_of(value)

    def with_axis(self, holder: Any, axis: int) -> Any:
        return weights.rename_axes(holder, lambda names: (*names[:axis], None, *names[axis:]))

    def one_layer(self, parts: list[Any], take: Callable[[Any], Any], axis: int) -> list[Any]:
        graphdef, state = nnx.split(parts, graph=True)
        layer = nnx.merge(graphdef, jax.tree.map(take, state), copy=True)
        return weights.rename_axes(layer, lambda names: (*names[:axis], *names[axis + 1 :]))

    def rewrite(self, model: Any, changes: Mapping[KeyPath, Any]) -> Any:
        return weights.rewrite_model(model, changes)

    def instantiate(self, module: Any, place: Callable[[Any], Any], near: Any, stack: Stack) -> Any:
        graphdef, state = nnx.split(module, graph=True)
        module = nnx.merge(graphdef, jax.tree.map(place, state), copy=True)
        self.retag(module, (self.tag_of(module) or Tag())._replace(is_added=True))
        if stack.axes:
            weights.name_stack_axes(module, near, stack)
        return module

    def can_assemble(self, cls: type) -> bool:
        return self.is_object(cls)

    def parts(self, value: Any) -> dict[str, Any]:
        if isinstance(value, nnx.Variable):
            return {"value": value.get_raw_value(), "metadata": dict(value.get_metadata())}
        self.require_unedited(value)
        keyed = jax.tree.leaves_with_path(value, is_leaf=lambda part: part is not value)
        return {"attributes": attributes(value), "data": [str(key) for keys, _ in keyed for key in plain_keys(keys)]}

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

    def rehome(self, model: Any, fn: Callable[[KeyPath, tuple[Home, ...]], tuple[Home, ...]]) -> Any:
        model = clone(model)
        for path, module in nodes(model, nnx.Module):
            tag = self.tag_of(module) or Tag()
            self.retag(module, Tag(None, (), fn(path, tag.homes), tag.is_added))
        return model

    def set_frozen(self, model: Any, frozen: set[KeyPath]) -> None:
        weights.set_frozen(model, frozen)

    def require_resizable(self, arguments: Sequence[Any]) -> None:
        if any(isinstance(leaf, nnx.Optimizer) for leaf in flatten(list(arguments))[0]):
            raise EditError(
                "The edit changes the model's weights, and the traced call has an `nnx.Optimizer` made for the old "
                "ones. Edit a trace of the model alone, and build the optimiser on what `migrate` returns."
            )

    def mask(self, model: Any, picked: set[KeyPath]) -> Any:
        return weights.mask_model(model, picked)

    def split(self, model: Any, picked: set[KeyPath]) -> tuple[Any, Any]:
        graphdef, *states = nnx.split(clone(model), lambda path, _: path in picked, ..., graph=True)
        return states[0], weights.Rest(graphdef, states[1])

    def join(self, picked: Any, rest: Any) -> Any:
        return weights.join_model(picked, rest) if isinstance(rest, weights.Rest) or is_object(rest) else None


class _Graph(Graph):
    def follow(self, objects: Sequence[Any], run: Callable[[], Any]) -> tuple[Any, dict[Any, Any]]:
        models = FRAMEWORK.models(zip(self.locations, objects))
        watch, tags = Watch(objects, are_copies=True), []
        for (index, *path), (module, _) in watch.holders.items():
            if isinstance(module, nnx.Module):
                tags.append((module, FRAMEWORK.tag_of(module)))
                FRAMEWORK.follow_module(module, models[int(index)], tuple(path))
        try:
            out = run()
        finally:
            for module, tag in tags:
                FRAMEWORK.retag(module, tag)
        return out, watch.changes()

    def update(self, objects: Sequence[Any], changes: dict[Any, Any]) -> None:
        Watch(objects).commit(changes)


FRAMEWORK = _Nnx()
