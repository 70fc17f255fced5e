"""The adapter for Flax NNX, which has no interceptor: the modules of a copy get recording subclasses."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
from flax import nnx

from yax_nb._errors import EditError, TraceError
from yax_nb._trace import nnx_graph, recorder
from yax_nb._trace.hosts import Args, Birthplace, Held, Kwargs, Model
from yax_nb._trace.nnx_graph import TAG, Graph, Watch
from yax_nb._trace.pytrees import is_array, is_stateful
from yax_nb._tree.symbols import KeyPath, path_text

ADDED = "_pytree__yax_added"  # set on a module that an edit put in
PLUMBING = (nnx.Module, nnx.List, nnx.Dict)
_subclasses: dict[type, type] = {}


class Tag(NamedTuple):
    """An attribute, because that survives the splits and merges of NNX's transforms."""

    model: Model | None  # None outside a trace
    path: KeyPath
    birthplaces: tuple[Birthplace, ...]  # of the latest `migrate` first


class _Static:
    """Keeps a tag in one piece: NNX would look into a tuple."""

    def __init__(self, tag: Tag) -> None:
        self.tag = tag

    def __hash__(self) -> int:
        return hash(self.tag)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self.tag == other.tag


def tag_of(module: Any) -> Tag | None:
    return vars(module)[TAG].tag if TAG in vars(module) else None


def user_class(module: Any) -> type:
    cls = type(module)
    return cls.__bases__[0] if is_recording(cls) else cls


def is_recording(cls: type) -> bool:
    return _subclasses.get(cls.__bases__[0]) is cls


def retag(module: Any, tag: Tag | None) -> None:
    """Turns the recording of a module on or off. Only ever called on our own copies."""
    cls = user_class(module)
    if tag is None:
        vars(module).pop(TAG, None)
    else:
        vars(module)[TAG] = _Static(tag)
        if cls not in _subclasses:
            _subclasses[cls] = _recording_subclass(cls, not jax.tree_util.all_leaves([module]))
    object.__setattr__(module, "__class__", cls if tag is None else _subclasses[cls])


def _methods(cls: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if not any(issubclass(plumbing, base) for plumbing in PLUMBING):
            found.update(vars(base))
    return {
        name: value
        for name, value in found.items()
        if callable(value) and hasattr(value, "__get__") and not isinstance(value, type | staticmethod)
        if name == "__call__" or not (name.startswith("__") or name == "set_view" or hasattr(nnx.Module, name))
    }


def _recording_subclass(cls: type, is_pytree: bool) -> type:
    def recording(name: str, function: Any) -> Any:
        @functools.wraps(function, updated=())
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return _dispatch(self, name, args, kwargs)

        return method

    namespace = {name: recording(name, function) for name, function in _methods(cls).items()}
    namespace.update(__module__=cls.__module__, __qualname__=cls.__qualname__, __doc__=cls.__doc__)
    subclass = type(cls)(cls.__name__, (cls,), dict(namespace), pytree=is_pytree)  # type: ignore[misc]
    # The user's `__init_subclass__` has run again, without their class keywords.
    for name in vars(subclass).keys() - namespace.keys():
        if not name.startswith(("__", "_pytree__", "_abc_")) and hasattr(cls, name):
            delattr(subclass, name)
    return subclass


def _dispatch(module: Any, method: str, args: Args, kwargs: Kwargs) -> Any:
    tag, active = tag_of(module), recorder.current.get()
    for attachment, _, path in tag.birthplaces if tag else ():
        if active is not None and tag and tag.model is None:
            raise unseen(type(module).__name__)
        if program := attachment.program(path, method, active, (args, kwargs)):
            return program(module, *args, **kwargs)
    if active is None or tag is None or tag.model is None:
        return _plain(module, method)(*args, **kwargs)
    return active.module(NnxHost(module, method, tag), args, kwargs)


def _plain(module: Any, method: str) -> Any:
    return getattr(super(type(module), module), method)


def method_caller(method: str) -> Callable[..., Any]:
    def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(model, method)(*args, **kwargs)

    call.__name__ = method
    vars(call)["method"] = method
    return call


def _follow(module: Any, model: Model, path: KeyPath) -> None:
    tag = tag_of(module)
    retag(module, Tag(model, path, tag.birthplaces if tag else ()))


def _follow_modules(root: Any, model: Model, path: KeyPath = ()) -> None:
    for below, module in list(nnx_graph.nodes(root, nnx.Module)):
        _follow(module, model, (*path, *below))


def follow(objects: Sequence[Any], locations: Sequence[KeyPath], run: Callable[[], Any]) -> tuple[Any, Any]:
    """Runs a call on our copies of its objects. Returns (result, state), and how to write that state back."""
    titles: Counter[str] = Counter()
    models = []
    for root, location in zip(objects, locations):
        titles[type(root).__name__] += 1
        models.append(Model("nnx", (type(root).__name__, titles[type(root).__name__]), (), location))
    watch, tags = Watch(objects, are_copies=True), []
    for (index, *path), (module, _) in watch.holders.items():
        if isinstance(module, nnx.Module):
            tags.append((module, tag_of(module)))
            _follow(module, models[int(index)], tuple(path))
    try:
        out = run()
    finally:
        for module, tag in tags:
            retag(module, tag)
    changes = watch.changes()
    keys = list(changes)

    def update(objects: Sequence[Any], state: Sequence[Any]) -> None:
        if keys:
            Watch(objects).commit(dict(zip(keys, state)))

    return (out, list(changes.values())), update


def returned(objects: Sequence[Any]) -> tuple[Graph, list[Any]]:
    """The NNX objects in a result, as a structure and arrays. A gradient has the tags of its model."""
    copies = nnx_graph.clone(list(objects))
    for _, module in list(nnx_graph.nodes(copies, nnx.Module)):
        if tag := tag_of(module):
            retag(module, tag._replace(model=None) if tag.birthplaces else None)
    graph, arrays = Graph.of([((), each) for each in copies], [True] * len(copies))
    return graph, [array for _, array in arrays]


def bridged(host: Any) -> Any:
    """`ToLinen` builds its NNX module anew in each call, and this one follows what it builds."""
    build, model = host.module.nnx_class, Model("nnx", ("bridged", 1), (*host.model.prefix, *host.path))

    class Follower:
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            module = build(*args, **kwargs)
            _follow_modules(module, model)
            return module

        def __getattr__(self, name: str) -> Any:
            return getattr(build, name)

    return host.with_fields({"nnx_class": Follower()}) if type(build).__name__ != "Follower" else host


def _held(variables: Iterator[tuple[KeyPath, Any]], prefix: KeyPath) -> list[Held]:
    found = []
    for path, variable in variables:
        leaves = list(filter(is_array, jax.tree.leaves(variable)))
        for index, leaf in enumerate(leaves):
            suffix = (index,) if len(leaves) > 1 else ()
            found.append(Held(nnx_graph.collection(variable), (*prefix, *path, *suffix), leaf))
    return found


@contextmanager
def _changed(module: Any, values: Mapping[str, Any]) -> Iterator[None]:
    before = {name: vars(module)[name] for name in values}
    vars(module).update(values)
    try:
        yield
    finally:
        vars(module).update(before)


class NnxHost:
    alias: str | None = None

    def __init__(self, module: Any, method: str, tag: Tag, overrides: Mapping[str, Any] | None = None) -> None:
        assert tag.model is not None
        self.module, self.method, self._tag, self._overrides = module, method, tag, overrides or {}
        self.model, self.path, self.birthplaces = tag.model, tag.path, tag.birthplaces
        self.module_ty = user_class(module)
        self.name = str(tag.path[-1]) if tag.path else None
        self.function = inspect.getattr_static(self.module_ty, method)

    def on(self, module: Any) -> "NnxHost":
        return NnxHost(module, self.method, self._tag, self._overrides)

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        with _changed(self.module, self._overrides):
            return _plain(self.module, self.method)(*args, **kwargs)

    def fields(self) -> dict[str, Any]:
        fields = {
            name: value
            for name, value in vars(self.module).items()
            if not name.startswith("_") and not is_stateful(value)
            if not (isinstance(value, list | tuple | dict) and nnx.has_data(value))
        }
        return {**fields, **self._overrides}

    def rngs(self) -> tuple[str, ...]:
        return tuple(value.tag for value in vars(self.module).values() if isinstance(value, nnx.RngStream))

    def all_variables(self) -> list[Held]:
        return _held(nnx_graph.nodes(self.module, nnx.Variable), self.path)

    def own_variables(self) -> list[Held]:
        items = vars(self.module).items()
        return _held((((name,), value) for name, value in items if isinstance(value, nnx.Variable)), self.path)

    def params(self) -> list[Held]:
        return _held(nnx_graph.nodes(self.module, nnx.Param), self.path)

    def is_initializing(self) -> bool:
        return False

    def isolated(self) -> "NnxHost":
        return self

    def with_fields(self, fields: Mapping[str, Any]) -> "NnxHost":
        return NnxHost(self.module, self.method, self._tag, {**self._overrides, **fields})

    def with_params(self, fn: Callable[[Held], Any], then: Callable[[Any], Any]) -> Any:
        def mapped(holder: Any, name: str, value: Any) -> Any:
            if not isinstance(value, nnx.Param):
                return value
            return jax.tree.map(lambda leaf: fn(nnx_graph.held_by(holder, (name,), "params", leaf)), value)

        restore = []
        for _, module in list(nnx_graph.nodes(self.module, nnx.Module)):
            for name, value in nnx_graph.attributes(module).items():
                if any(isinstance(leaf, nnx.Param) for leaf in jax.tree.leaves(value, is_leaf=is_stateful)):
                    restore.append((module, name, value))
                    swap = functools.partial(mapped, module, name)
                    vars(module)[name] = jax.tree.map(swap, value, is_leaf=is_stateful)
        try:
            return then(self)
        finally:
            for module, name, value in restore:
                vars(module)[name] = value

    def replaced(self, module: Any, name: str | None, method: str) -> "NnxHost":
        """An NNX module is its weights, so `migrate` has put the replacement in already."""
        if not hasattr(module, method):
            raise EditError(
                f"The model calls `{method}` on {self._where()}, and {type(module).__name__} has no such "
                "method. Give it one, or replace single calls with `call`."
            )
        return NnxHost(self._in_place(self.module, module, self.path), method, self._tag)

    def child(self, module: Any, name: str) -> Callable[..., Any]:
        return self._in_place(vars(self.module).get(name), module, (*self.path, name))

    def _in_place(self, found: Any, module: Any, path: KeyPath) -> Any:
        if found is not None and vars(found).get(ADDED) and user_class(found) is user_class(module):
            return found
        if jax.tree.leaves(nnx.state(module)):
            raise EditError(
                f"The edit puts a {type(module).__name__} into {self._where()}, but this model does not have "
                "it. Pass `migrate(edited, model)`."
            )
        module = nnx_graph.clone(module)
        _follow_modules(module, self.model, path)
        return module

    def _where(self) -> str:
        return path_text(self.path) or "its top module"


def unseen(name: str) -> TraceError:
    return TraceError(
        f"The function calls an NNX {name} that is not among its arguments: it closes over the model, or builds "
        "it with `nnx.merge`. Its modules cannot be seen, and its state would be frozen into the trace. Pass the "
        "model itself: `make_mox(model)(x)`, or `make_mox(lambda model, x: ...)(model, x)`."
    )
