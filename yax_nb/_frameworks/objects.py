"""What NNX and Equinox share: a model is its own weights, and there is no interceptor for its calls.

We follow copies, each of which has a `Tag`. While a trace runs, the methods of their classes are wrapped, and pass
straight through for any other instance. A model that carries edits is of a subclass that is always wrapped.

That subclass is called a carrier. Every wrapper leads to `ObjectFramework._dispatch`, which is the place to start
reading. A carrier's method that needs no edit itself runs as plain Python (a "plain method"). If it reads a kernel that
an edit stores in another form, `_as_plain` decodes that for it.
"""

import copy
import functools
import inspect
import itertools
import threading
import traceback
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax

from yax_nb._errors import EditError, TraceError, warn
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import (
    Args,
    Framework,
    Host,
    Kwargs,
    Model,
    ModuleHome,
    Stacker,
    homes_below,
    listener,
    listening,
    set_to,
)
from yax_nb._frameworks.placement import Stack
from yax_nb._frameworks.pytrees import is_array, is_tracer
from yax_nb._frameworks.registry import framework_of, frameworks, is_object
from yax_nb._frameworks.stacks import layers_of, stacked_parts
from yax_nb._frameworks.statics import Detached
from yax_nb._tree.dataflow import nearest_first
from yax_nb._tree.symbols import KeyPath, path_text

CONSTRUCTOR = "__init__"  # the scope of what a model computes while the traced function builds it


class Tag(NamedTuple):
    """Our note on a module. It is kept in the module itself, so that it survives the framework's transforms."""

    model: Model | None = None  # None outside a trace
    path: KeyPath = ()
    homes: tuple[ModuleHome, ...] = ()  # of the latest `migrate` first
    is_added: bool = False  # an edit put it in


# Classes are shared by all threads, so this guards `_users` and `_replaced`.
_lock = threading.Lock()
_users: Counter[type] = Counter()  # how many running traces follow each class
_replaced: dict[type, dict[str, Any]] = {}  # what the class itself had under each wrapped name, or None
_carriers: dict[type, type] = {}  # our subclasses, and the user's class of each
_migrated_code: set[tuple[str, str]] = set()  # the module and the name of each class that a migrated model is made of


# It is True while a method of a migrated model runs as plain Python. `jit` keeps its cache apart by this value.
_in_plain_method = jax.make_user_context(False)
# What the outermost such method was given, its model first, and the ids of the arrays that those were seen to hold.
_plain_call: ContextVar[tuple[list[Any], set[int]] | None] = ContextVar("yax_plain_call", default=None)
_READ = "reading a kernel"  # the name of `_leaves_at` as a method


def _leaves_at(module: Any, path: KeyPath, structures: list[Any]) -> list[Any]:
    """Returns the leaves of an attribute, and appends its structure to `structures`. It runs as the method `_READ`."""
    leaves, structure = jax.tree.flatten(paths.read(module, path))
    structures.append(structure)
    return leaves


class _Followed(set[type]):
    """The classes that one trace has wrapped."""


def user_class(module: Any) -> type:
    """Returns the class of a module, or the one that its carrier was made from."""
    return _carriers.get(type(module), type(module))


def own_method(cls: type, name: str) -> Any:
    """Returns the method as the user wrote it, whether or not it is wrapped at the moment."""
    found = _leaves_at if name == _READ else next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
    return getattr(found, "_yax_wrapped", found)


class MethodCaller:
    """A method as a function that takes the model first."""

    def __init__(self, method: str) -> None:
        self.method = self.__name__ = method

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(model, self.method)(*args, **kwargs)


def object_framework(value: Any) -> "ObjectFramework | None":
    """Returns the framework of a model that holds its weights. None for variables, and for anything else."""
    return framework if isinstance(framework := framework_of(value), ObjectFramework) else None


def object_frameworks() -> list["ObjectFramework"]:
    return [framework for framework in frameworks() if isinstance(framework, ObjectFramework)]


def carried_plans(model: Any) -> set[Any]:
    """Returns the plans that any module of a migrated model carries."""
    if (framework := object_framework(model)) is None:
        return set()
    homes = (home for module in framework.modules(model) for home in (framework.tag_of(module) or Tag()).homes)
    return {plan for attachment in {home.attachment for home in homes} for plan in attachment.plans}


class ObjectFramework(Framework):
    """A framework whose models hold their own weights. A subclass says how to tag, copy and split its modules."""

    base: type  # the library's `Module`
    evaluation: str  # what to call on a module to put it in that mode
    mode_fields: frozenset[str]  # the fields that are True in evaluation
    # A field whose name ends so is read only while the module is built.
    built_from = ("features", "channels", "size", "heads", "embeddings", "use_bias", "use_scale", "use_weight", "_init")

    # What this file needs of a library

    @abstractmethod
    def tag_of(self, module: Any) -> Tag | None:
        """Returns the module's tag, or None if it has none."""

    @abstractmethod
    def modules(self, model: Any) -> Iterable[Any]:
        """Returns all the modules in a model, itself too."""

    @abstractmethod
    def host(self, module: Any, method: str, tag: Tag) -> Host:
        """Returns the host for a call of this method."""

    @abstractmethod
    def retagged(self, tree: Any, fn: Callable[[KeyPath, Tag], Tag]) -> Any:
        """Returns a copy in which each module has the tag that `fn` makes of its path and its old one."""

    @abstractmethod
    def is_plumbing(self, cls: type) -> bool:
        """Whether the methods that this class defines are the library's machinery, and no part of a model."""

    @abstractmethod
    def subclassing(self, variant: Any) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """Returns the members and the class keywords of a `carrier`."""

    # What `migrate`, `merge` and `split` do with a model

    @abstractmethod
    def instantiate(self, module: Any, place: Callable[[Any], Any], near: Any, stack: Stack) -> Any:
        """Returns a copy of a replacement for the model, with `place` applied to each array."""

    def rehome(self, model: Any, fn: Callable[[KeyPath, tuple[ModuleHome, ...]], tuple[ModuleHome, ...]]) -> Any:
        """Returns a copy in which each module has the homes that `fn` makes of its path and its old ones."""
        return self.retagged(model, lambda path, tag: Tag(None, (), fn(path, tag.homes), tag.is_added))

    def set_frozen(self, model: Any, frozen: set[KeyPath]) -> None:
        """Hides just the params at these paths from the library's optimiser. The model is a copy of our own."""

    def require_resizable(self, arguments: Sequence[Any]) -> None:
        """Refuses a call with a value that is tied to the model's present weights."""

    @abstractmethod
    def mask(self, model: Any, picked: set[KeyPath]) -> Any:
        """Returns a tree like the model, with True for each array at a picked path and False for the others."""

    @abstractmethod
    def split(self, model: Any, picked: set[KeyPath]) -> tuple[Any, Any]:
        """Returns the weights at the picked paths, and the rest of the model."""

    @abstractmethod
    def join(self, picked: Any, rest: Any) -> Any:
        """Undoes `split`. Returns None unless `rest` is a model of this library, or what `split` left of one."""

    # The rest is the same for all libraries.

    def is_module(self, value: Any) -> bool:
        return isinstance(value, self.base)

    def as_function(self, module: Any, method: str, args: Args, kwargs: Kwargs) -> tuple[Any, Any] | None:
        return MethodCaller(method), module

    def follow(self, run: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs) -> Any:
        """Makes the call, and then undoes each `patch` that no other trace still needs."""
        followed = listener().notes(_Followed)
        try:
            return run(args, kwargs)
        finally:
            with _lock:
                while followed:
                    _users[holder := followed.pop()] -= 1
                    if not _users[holder]:
                        del _users[holder]
                        for name, old in _replaced.pop(holder, {}).items():  # none if an interrupt came first
                            if old is None:
                                delattr(holder, name)
                            else:
                                setattr(holder, name, old)

    def followed(self, module: Any, model: Model, path: KeyPath) -> Any:
        """Returns a copy of a module, as a part of this model in the running trace."""
        return self.retagged(module, lambda below, tag: tag._replace(model=model, path=(*path, *below)))

    def wrap(self, cls: type) -> None:
        """Wraps the methods of a class until the running trace ends. Those of a carrier are wrapped already."""
        if cls not in _carriers:
            patch(cls, lambda: self._wrappers(cls, lambda module: type(module) is cls))  # not in a call of `super()`

    @functools.cache  # noqa: B019 (a framework lives as long as the process)
    def carrier(self, cls: type, variant: Hashable) -> type:
        """Returns the subclass of `cls` whose methods are always wrapped. `variant` goes to `subclassing`."""

        # Pickle cannot find the subclass by its name, which is that of the user's class.
        def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
            return _blank_carrier, (self, cls, variant), *cls.__reduce_ex__(module, 2)[2:]  # type: ignore[call-arg]

        def attribute(module: Any, name: str) -> Any:
            value = cls.__getattribute__(module, name)  # type: ignore[arg-type,call-arg]
            return value if name.startswith("__") else self._as_plain(module, name, value)

        members, options = self.subclassing(variant)
        namespace = {
            **self._wrappers(cls, lambda _: True),
            **members,
            "__reduce_ex__": reduce,
            "__getattribute__": attribute,
            "__module__": cls.__module__,
            "__qualname__": cls.__qualname__,
            "__doc__": cls.__doc__,
        }
        subclass = type(cls)(cls.__name__, (cls,), dict(namespace), **options)
        # The user's `__init_subclass__` has run again, without their class keywords.
        for name in vars(subclass).keys() - namespace.keys():
            if not name.startswith(("__", "_pytree__", "_abc_")) and hasattr(cls, name):
                delattr(subclass, name)
        _carriers[subclass] = cls
        _migrated_code.update(
            (base.__module__, base.__qualname__) for base in cls.__mro__ if not self.is_plumbing(base)
        )
        return subclass

    def _wrappers(self, cls: type, is_ours: Callable[[Any], bool]) -> dict[str, Any]:
        """Returns a wrapper for each method of the model's own, by name. It acts on tagged modules that `is_ours`."""

        def wrapped(name: str, function: Any) -> Any:
            @functools.wraps(function, updated=())
            def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
                if is_ours(module) and (tag := self.tag_of(module)):
                    return self._dispatch(module, name, tag, args, kwargs)
                return function.__get__(module, type(module))(*args, **kwargs)

            vars(method)["_yax_wrapped"] = function
            return method

        names = {name for base in cls.__mro__ if not self.is_plumbing(base) for name in vars(base)}
        names = {name for name in names if name == "__call__" or not name.startswith("__")}
        found = {name: own_method(cls, name) for name in names - {"set_view", *dir(self.base)}}
        return {
            name: wrapped(name, value)
            for name, value in found.items()
            if callable(value) and hasattr(value, "__get__") and not isinstance(value, type | staticmethod)
        }

    def _dispatch(self, module: Any, method: str, tag: Tag, args: Args, kwargs: Kwargs) -> Any:
        """Makes a call of a tagged module: by the edits that it carries, as plain Python, or in the running trace."""
        active = listening.get()
        function = own_method(type(module), method)
        # A module of a migrated model runs the program that its edits have for this method, if there is one.
        for home in tag.homes:
            if active is not None and tag.model is None:
                raise self.unseen(type(module).__name__)
            self._require_own_kernels(module, home)
            if inspect.isgeneratorfunction(function):  # its code runs later, when a trace of it would have ended
                break
            if program := home.attachment.program(home.path, method, module, (args, kwargs)):
                with _in_plain_method(False):
                    return program(module, *args, **kwargs)
        # No trace follows this module. The outermost such call notes what it was given, for `_require_own_kernels`.
        if active is None or tag.model is None:
            call = _plain_call.get() or ([module, *args, *kwargs.values()], set())
            with _in_plain_method(True), set_to(_plain_call, call):
                return function.__get__(module, type(module))(*args, **kwargs)
        return active.module(self.host(module, method, tag), args, kwargs)

    def _require_own_kernels(self, module: Any, home: ModuleHome) -> None:
        """Refuses a layer that a plain method has computed from stored arrays, by `jax.tree.map` or as a gradient.

        To decode such arrays would not give what that method makes of the original model's kernel.
        """
        if (call := _plain_call.get()) is None:
            return
        given, known = call
        for path in home.attachment.kernels_below(home.path):
            arrays = {id(x) for x in jax.tree.leaves(paths.read(module, path)) if not is_tracer(x)}
            if not arrays <= known:  # the method may have updated the model in place
                modules = (each for model in filter(self.is_module, given) for each in self.modules(model))
                known.update(map(id, jax.tree.leaves([list(vars(each).values()) for each in modules])))
            if not arrays <= known:
                raise EditError(
                    f"A method that was not traced computes a new {path_text((*home.path, *path))} from the stored "
                    "arrays, where the original model has a plain kernel. Call that method under `jit`, where it gets "
                    "the plain kernel. To train what is stored, use a function outside the model's class."
                )

    def owner_of(self, module: Any, name: str) -> tuple[ModuleHome, KeyPath, list[Any]] | None:
        """Tells whether the model's own code, as plain Python, is touching an attribute that has a kernel with a form.

        Returns the module's home, the path of the module that has all the kernel's arrays, and the calling modules.
        """
        tag = self.tag_of(module) or Tag()
        if tag.model is not None:  # a trace follows it, and decodes its kernels
            return None
        for home in tag.homes:
            owner = home.attachment.owner_of(home.path, int(name) if name.isdigit() else name)
            if owner is not None and (frames := list(_own_frames())):
                return home, owner, [x for frame in frames for x in frame.f_locals.values() if type(x) in _carriers]
        return None

    def _as_plain(self, module: Any, name: str, value: Any) -> Any:
        """Decodes an attribute for the model's own code, if it is a kernel with a form or holds one."""
        if (found := self.owner_of(module, name)) is None:
            return value
        home, owner, callers = found
        whole = (*home.path, int(name) if name.isdigit() else name)
        path = whole[len(owner) :]  # an adapter may be held by a module above its kernel
        holder = next((each for each in (module, *callers) if paths.read(each, path[:-1]) is module), None)
        if holder is None:
            raise EditError(
                f"A method that was not traced reads {path_text(whole)}, whose stored arrays are held by a module "
                "around it. Trace a function that calls this method too, and edit that."
            )
        if not any(map(is_array, jax.tree.leaves(value))):  # `eqx.tree_at` looks for a place by reading it
            raise lost_write(path_text(whole))
        self._require_own_kernels(module, home)
        with _in_plain_method(False):
            return self.read_only(home.attachment.running(self._read)(holder, path))

    def _read(self, module: Any, path: KeyPath) -> Any:
        """Reads an attribute in a call of the module, so that it lies within a boundary."""
        structures: list[Any] = []
        leaves = listener().module(self.host(module, _READ, self.tag_of(module) or Tag()), (path, structures), {})
        return jax.tree.unflatten(structures[-1], leaves)

    def read_only(self, holder: Any) -> Any:
        """Makes a write to a decoded variable an error, since it would be lost."""
        return holder

    def models(self, roots: Iterable[tuple[KeyPath, Any]]) -> list[Model]:
        """Returns a model for each outermost module among a call's arguments, which is given with its path."""
        counts: Counter[str] = Counter()
        models = []
        for location, root in roots:
            counts[name := type(root).__name__] += 1
            models.append(Model(self, (name, counts[name]), location=location))
        return models

    def unseen_code(self) -> Mapping[CodeType, tuple[type, ...]]:
        """Returns the methods that can run without being handed in, each with the classes that have it."""
        owners: dict[CodeType, tuple[type, ...]] = {}
        # These are the subclasses at any depth, but for our carriers.
        classes: Iterator[type] = nearest_first(
            [self.base], lambda cls: itertools.filterfalse(_carriers.__contains__, type.__subclasses__(cls))
        )
        for cls in itertools.filterfalse(self.is_plumbing, classes):
            for function in filter(inspect.isfunction, vars(cls).values()):
                code = getattr(inspect.unwrap(function), "__code__", None)
                if code is not None and code.co_name not in ("__init__", "__post_init__"):
                    owners[code] = (*owners.get(code, ()), cls)
        return owners

    def unseen(self, name: str) -> Exception:
        """Returns the error for a module of that class whose call was not handed in."""
        return TraceError(
            f"The function calls an {self.name} {name} that is not among its arguments: it closes over the model, or "
            "builds it from constants. Its modules cannot be seen, and its state would be frozen into the trace. Pass "
            "the model itself: `make_mox(model)(x)`, or `make_mox(lambda model, x: ...)(model, x)`."
        )

    def detach(self, value: Any, detach: Callable[[Any], Any]) -> Any:
        return Detached(type(value).__name__) if self.is_module(value) or is_object(value) else value

    def settings(self, module: Any) -> tuple[type, dict[str, Any]]:
        return user_class(module), self.host(module, "__init__", Tag(Model(self, None))).fields()

    def require_unedited(self, module: Any) -> None:
        """Refuses a module that carries edits of its own."""
        if (self.tag_of(module) or Tag()).homes:
            raise EditError(
                f"The {type(module).__name__} in it carries edits of its own. Put the unedited module in, and edit "
                "it there."
            )

    def is_evaluating(self, fields: Mapping[str, Any]) -> set[Any]:
        """Returns the set of modes that these fields keep: True for evaluation, and False for training."""
        return {fields[name] for name in self.mode_fields & fields.keys() if not is_array(fields[name])}

    def modes(self, module: Any) -> set[Any]:
        """Returns the set of modes of a module and of all modules in it."""
        return {mode for each in self.modules(module) for mode in self.is_evaluating(vars(each))}

    def is_fixed(self, name: str, has_parts: bool) -> bool:
        """Whether a module with weights reads this field only when it is built."""
        return name.endswith((*self.built_from, "param_dtype")) or (has_parts and name in ("dtype", "precision"))

    def is_added(self, value: Any) -> bool:
        return self.is_module(value) and (self.tag_of(value) or Tag()).is_added


def _own_frames() -> Iterator[FrameType]:
    """Yields the frames on Python's stack whose code is written in a migrated model's class, up to the first of ours.

    That code may run after its method has returned, as a generator or a closure does, or be a property.
    """
    for frame, _ in traceback.walk_stack(None):
        source, names = str(frame.f_globals.get("__name__")), frame.f_code.co_qualname.split(".")
        if source.startswith("yax_nb.") and source != __name__:
            return
        classes = ((source, ".".join(names[:length])) for length in range(1, len(names)))
        if frame.f_code is ObjectFramework._dispatch.__code__ or not _migrated_code.isdisjoint(classes):
            yield frame


def lost_write(kernel: str) -> EditError:
    """Returns the error for a plain method that assigns to a kernel with a form."""
    return EditError(
        f"A method that was not traced replaces {kernel}, which an edit stores, rounds or adapts. The model's own code "
        "has only a decoded copy. Change the original model before `migrate`, or the stored arrays from outside it."
    )


def is_followed(value: Any) -> bool:
    """Whether it is a module of a model. One without a tag may be a mere record of results."""
    framework = framework_of(value)
    if isinstance(framework, ObjectFramework) and framework.is_module(value):
        return (framework.tag_of(value) or Tag()).model is not None
    return framework is not None


def _blank_carrier(framework: ObjectFramework, cls: type, variant: Hashable) -> Any:
    """Returns an empty instance of a carrier, for pickle and `copy` to fill."""
    return object.__new__(framework.carrier(cls, variant))


def patch(holder: Any, wrappers: Callable[[], Mapping[str, Any]]) -> None:
    """Sets these attributes of a class or a Python module, until the last trace that has asked for it ends."""
    followed = listener().notes(_Followed)
    if holder in followed:
        return
    with _lock:
        followed.add(holder)
        _users[holder] += 1
        if _users[holder] == 1:
            made = wrappers()
            _replaced[holder] = {name: vars(holder).get(name) for name in made}
            for name, wrapper in made.items():
                setattr(holder, name, wrapper)


class ObjectHost(Host):
    """What the hosts of NNX and Equinox share. Its paths are from the top of the model, not from the module."""

    def __init__(self, framework: ObjectFramework, module: Any, method: str, tag: Tag) -> None:
        assert tag.model is not None
        self.framework, self.module, self.method, self.tag = framework, module, method, tag
        self.model, self.path, self.homes = tag.model, tag.path, tag.homes
        self.module_ty = user_class(module)
        self.name = str(tag.path[-1]) if tag.path else None
        self.function = own_method(self.module_ty, method)

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        return self.function.__get__(self.module, type(self.module))(*args, **kwargs)

    def read(self, path: KeyPath) -> Any:
        return paths.read(self.module, path[len(self.path) :])

    def with_weights(self, changes: Mapping[KeyPath, Any], then: Callable[[Host], Any]) -> Any:
        twin = copy.copy(self)
        with paths.swapped(self.module, {path[len(self.path) :]: x for path, x in changes.items()}) as twin.module:
            return then(twin)

    def layers(self, run: Sequence[KeyPath], stacker: Stacker) -> list[dict[KeyPath, Any]]:
        """Returns what each block of the run lacks, by its path in the block.

        That is its layer of the stacked weights, and a copy of each module that only the first block has.
        """

        def own(path: KeyPath, part: Any) -> Any:
            if not self.framework.is_module(part):
                return part
            moved = self.framework.rehome(part, lambda below, _: homes_below(self.homes, (*path, *below)))
            return self.framework.followed(moved, self.model, (*self.path, *path))

        parts = stacked_parts(self.framework, paths.read(self.module, run[0]), paths.read(self.module, run[1]))
        layers = layers_of(self.framework, parts, len(run), stacker.unstack)
        return [{path: own((*block, *path), x) for path, x in layer.items()} for block, layer in zip(run, layers)]

    def replaced(self, module: Any, name: str | None, method: str) -> Host:
        """Returns a host for the replacement. A module is its weights, so `migrate` has put it in already."""
        return self.framework.host(self._in_place(self.module, module, self.path), method, self.tag)

    def child(self, module: Any, name: str) -> Callable[..., Any]:
        return self._in_place(vars(self.module).get(name), module, (*self.path, name))

    def _in_place(self, found: Any, module: Any, path: KeyPath) -> Any:
        """Returns `found` if `migrate` has put it there for `module`. A module without weights can do without that."""
        tag = self.framework.tag_of(found) if found is not None else None
        if tag and tag.is_added and user_class(found) is user_class(module):
            return found
        if self.framework.host(module, "__init__", self.tag).all_variables():
            raise EditError(
                f"The edit puts a {type(module).__name__} into {path_text(self.path) or 'its top module'}, but this "
                "model does not have it. Pass `migrate(edited, model)`."
            )
        if found is not None and self.framework.modes(found) == {True} and False in self.framework.modes(module):
            warn(
                f"{path_text(path) or 'The model'} is evaluating, and the {type(module).__name__} that an edit puts "
                f"there is in training mode. Call {self.framework.evaluation} on what `migrate` returns, and pass that."
            )
        return self.framework.followed(module, self.model, path)
