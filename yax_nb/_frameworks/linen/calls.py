"""Following the calls of Linen modules.

Flax hands each call of a method to `intercept`, which makes a `_LinenHost` of it for the running trace. A compact
method cannot simply run twice on one module, since it would declare its names again. So a second or changed call is
made on a twin: a fresh instance on the same variables. Flax intercepts the twin too, and `intercept` must tell that
from a new call.
"""

import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
import jax
from flax.core import DenyList, Scope, meta, unfreeze
from jax.extend import source_info_util

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import (
    DROP,
    Args,
    Framework,
    Held,
    Host,
    Kwargs,
    Listener,
    Model,
    Stacker,
    listener,
    listening,
    set_to,
)
from yax_nb._frameworks.linen.params import ShapeChecks
from yax_nb._frameworks.linen.state import bound_in, entries, fields_of, put, rebound, unstacking
from yax_nb._frameworks.pytrees import is_array
from yax_nb._jaxpr import markers
from yax_nb._tree.symbols import KeyPath, path_text, plain_keys, starts_with

_FLAG = "yax_nb"
# The trace in which a twin of a module is running, if any.
_twin_in: ContextVar[Listener | None] = ContextVar("yax_twin_in", default=None)


class _NeverTheSame:
    """A flag of a scope whose hash always changes, so that `nn.jit` traces each instance anew.

    It would otherwise reuse the first one's jaxpr, and we would not see the calls of the others.
    """

    _count = itertools.count(1)

    def __hash__(self) -> int:
        return 0 if listening.get() is None else next(self._count)


@dataclass
class _LinenNotes:
    """What we keep during one trace."""

    models: dict[int, tuple[Model, Any]] = field(default_factory=dict)  # by id of the counters, which are held
    drawn_in_setup: set[tuple[Model, KeyPath]] = field(default_factory=set)  # the modules whose `setup` drew a key
    in_setup: list[Any] = field(default_factory=list)  # the modules whose `setup` is running


def intercept(linen: Framework, proceed: Callable[..., Any], args: Args, kwargs: Kwargs, context: Any) -> Any:
    """Hands a call of a bound module's method to the running trace. This is what `nn.intercept_methods` calls."""
    active, module = listening.get(), context.module
    if active is None:
        return proceed(*args, **kwargs)
    # Flax's own scope around the call must not pass for one that the user has opened.
    with jax.named_scope(markers.NOT_THE_USERS) if _has_named_scope(module, context.method_name) else nullcontext():
        function, is_bound = context.orig_method.func, module.scope is not None
        # The helpers of `setup` are part of it, and a lifted transform dresses plain functions as methods.
        is_in_setup = any(module is each for each in active.notes(_LinenNotes).in_setup)
        if is_bound:
            _flag(module)
        if not is_bound or is_in_setup or not (method := _method_name(type(module), function, context.method_name)):
            return proceed(*args, **kwargs)
        host = _LinenHost(module, method, function, _model(linen, active, module), proceed)
        running = active.running
        # From here on `running` is the innermost open call only if that is a call of this same module.
        running = running if isinstance(running, _LinenHost) and running.identity == host.identity else None
        if method == "setup":
            return _set_up(active, host, proceed) if running or active.needs_setup(host) else None
        if running and running.method == method and running.active != (id(module), function):
            # The same call, going on in `super()` or in a twin of the module.
            return running.go_on(module, function, proceed, args, kwargs)
        return active.module(host, args, kwargs)


def _has_named_scope(module: nn.Module, method: str) -> bool:
    """Whether the innermost named scope is the one that Flax opens for this call. It can be turned off."""
    scopes = source_info_util.current_name_stack().stack
    name = (module.name or type(module).__name__) + ("" if method == "__call__" else f".{method}")
    return bool(scopes) and scopes[-1].name == name


def _method_name(cls: type, function: Any, name: str) -> str | None:
    """Returns the name under which the class has this function, or None if it is no method of it.

    A lambda, or a method behind a careless decorator, is not called what the class calls it.
    """
    if hasattr(cls, name):
        return name
    members = (item for base in cls.__mro__ for item in vars(base).items() if inspect.isfunction(item[1]))
    return next((key for key, value in members if inspect.unwrap(value) is inspect.unwrap(function)), None)


def _set_up(active: Listener, host: "_LinenHost", proceed: Callable[[], None]) -> None:
    """Runs a module's `setup`. Its twins run that again, which is harmless unless it draws a key, and refused then."""
    counters = host.module.scope.rng_counters
    before = [counters[stream] for stream in host.rngs()]
    notes = active.notes(_LinenNotes)
    notes.in_setup.append(host.module)
    try:
        with active.notes(ShapeChecks).sparing(host.module), host.declaring(host.module):
            proceed()
    finally:
        notes.in_setup.pop()
    if before != [counters[stream] for stream in host.rngs()] and not host.is_initializing():
        if (host.model, host.path) in notes.drawn_in_setup and _twin_in.get() is active:
            raise EditError(
                f"{host.module_ty.__name__} at {path_text(host.path) or 'the top level'} draws a random key in "
                "`setup`. This edit would run `setup` again and get another key. Edit the modules inside it, "
                "or use `wrap`."
            )
        notes.drawn_in_setup.add((host.model, host.path))


def _flag(module: nn.Module) -> None:
    """Puts `_NeverTheSame` into a module's scope. Children inherit it, but those among the fields need their own."""
    assert module.scope is not None
    if not module.scope.has_flag(_FLAG):
        for bound in (module, *bound_in(fields_of(module))):
            assert bound.scope is not None
            bound.scope.flags = bound.scope.flags.copy({_FLAG: _NeverTheSame()})


def _model(linen: Framework, active: Listener, module: Any) -> Model:
    """Returns the model of the `apply` that the module belongs to.

    All scopes of one `apply`, lifted ones too, share their counters, so those identify it.
    """
    root, models = module.scope.root, active.notes(_LinenNotes).models
    if id(root.rng_counters) not in models:
        callers = [model for model, _ in active.callers()]
        model = next((model for model in callers if model.framework is linen), None)
        # The root scope of a lifted transform has a path, and stays in its caller's model. That of an `apply` has none.
        if model is None or not root.path:
            top = module
            while isinstance(top.parent, nn.Module):
                top = top.parent
            prefix = (*active.path, top.name) if callers and top.name else active.path
            model = Model(linen, lifted_class(type(top)).__name__, prefix, root_name=top.name)
        models[id(root.rng_counters)] = model, root.rng_counters
    return models[id(root.rng_counters)][0]


def lifted_class(cls: type) -> type:
    """Returns the class that a lifted transform was applied to, such as `Cell` for `ScanCell`."""
    while cls.__module__ == nn.transforms.__name__:
        cls = cls.__bases__[0]
    return cls


def _held(variables: Mapping[str, Any], prefix: KeyPath) -> list[Held]:
    """Returns a `Held` for each array in these collections, whose paths start at `prefix`. A box adds no key."""
    found = []
    for (collection, *path), value in entries(variables):
        if is_array(value):
            found.append(Held(str(collection), (*prefix, *path), value))
            continue
        leaves = [item for item in jax.tree.leaves_with_path(value) if is_array(item[1])]
        for keys, leaf in leaves:
            suffix = () if isinstance(value, meta.AxisMetadata) and len(leaves) == 1 else plain_keys(keys)
            found.append(Held(str(collection), (*prefix, *path, *suffix), leaf, getattr(value, "names", None)))
    return found


class _LinenHost(Host):
    """A method of a bound module. One that `intercept` makes has `proceed`, and one for a twin has not."""

    def __init__(self, module: Any, method: str, function: Any, model: Model, proceed: Any = None) -> None:
        self.module, self.method, self.function, self.model = module, method, function, model
        self.module_ty, self.name, self.path = lifted_class(type(module)), module.name, module.path
        self.alias = self.name if self.name != (self.path[-1] if self.path else model.root_name) else None
        self.active: tuple[int, Any] | None = None  # the id of the instance and the function that are running
        self._proceed = proceed  # Flax's way on to the method, good for one call
        self._used = False

    @property
    def identity(self) -> tuple[KeyPath, str | None, Model, type]:
        """What a module has in common with its twins, and with no other."""
        return self.path, self.alias, self.model, self.module_ty

    @contextmanager
    def declaring(self, module: Any) -> Iterator[None]:
        """Notes which names the module declares during the block.

        After `nn.share_scope`, only the names that a module reserves tell its variables from the others'.
        """
        path = (*self.model.prefix, *self.path)
        if self.alias is None and path not in self.model.declared:
            yield
            return
        owners, scope = self.model.declared.setdefault(path, {}), module.scope
        before = set(scope.reservations)
        yield
        for name in scope.reservations.keys() - before:
            owners.setdefault(name, self.name)

    def go_on(self, module: Any, function: Any, proceed: Any, args: Args, kwargs: Kwargs) -> Any:
        """Lets Flax run the method of `module`, which is this host's own or a twin, as a part of this call."""
        before, self.active = self.active, (id(module), function)
        try:
            with listener().notes(ShapeChecks).sparing(module), self.declaring(module):
                out = proceed(*args, **kwargs)
        finally:
            self.active = before
        # A submodule knows its parent weakly. Once a twin is collected, Flax would move its shared modules elsewhere.
        for part in out if type(out) in (tuple, list) else (out,):
            if isinstance(part, nn.Module) and part.scope is not None and part is not module:
                vars(part).setdefault("_yax_nb_holders", []).append(module)
        return out

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        listener().running = self
        used, self._used = self._used, True
        if self._proceed is not None and (not used or self._is_helper()):
            return self.go_on(self.module, self.function, self._proceed, args, kwargs)
        # Call the method anew. `intercept` sees that it is the same call, and comes back to `go_on`.
        module: Any = rebound(self.module) if used else self.module
        with set_to(_twin_in, listener()):
            out = getattr(module, self.method)(*args, **kwargs)
        # `capture_intermediates` has noted the twin's result, and is about to note that of the call itself.
        noted = module.scope.get_variable("intermediates", self.method)
        if isinstance(noted, tuple) and noted and noted[-1] is out and module.is_mutable_collection("intermediates"):
            module.scope.put_variable("intermediates", self.method, noted[:-1])
        return out

    def _is_helper(self) -> bool:
        """Whether this is a helper method. It may use what the running method has declared, which a twin lacks."""
        return next((is_helper for _, is_helper in listener().callers()), False)

    def _twin(self, module: Any) -> "_LinenHost":
        """Returns a host for the same method of this other instance."""
        return _LinenHost(module, self.method, getattr(type(module), self.method), self.model)

    def isolated(self) -> "_LinenHost":
        """Returns a twin if `setup` may compute something, which must not outlive the nested trace."""
        is_lazy = type(self.module).setup is not nn.Module.setup or bound_in(self.fields())
        return self._twin(rebound(self.module)) if is_lazy and not self._is_helper() else self

    def fields(self) -> dict[str, Any]:
        return fields_of(self.module)

    def rngs(self) -> tuple[str, ...]:
        return tuple(self.module.scope.rngs)

    def all_variables(self) -> list[Held]:
        root = self.module.scope.root
        return _held(root.variables(), root.path)

    def own_variables(self) -> list[Held]:
        scope = self.module.scope
        if scope.root.debug_path == scope.root.path:  # not lifted
            return []
        own = {
            collection: {name: value for name, value in tree.items() if not isinstance(value, Mapping)}
            for collection, tree in scope.variables().items()
        }
        return _held(own, self.path)

    def params(self) -> dict[KeyPath, Held]:
        found = (
            item for module in self._holders() for item in entries(module.variables.get("params", {}), module.path)
        )
        return {path: Held("params", path, value) for path, value in found}

    def may_train(self, collections: Collection[str]) -> bool:
        return self.module_ty is not nn.BatchNorm and any(map(self.module.is_mutable_collection, collections))

    def is_initializing(self) -> bool:
        return self.module.is_initializing()

    def initialize(self, key: Any, call: Callable[[Host], Any], anew: Collection[KeyPath]) -> dict[KeyPath, Any]:
        # A decoding step may have a mask that fits only a filled cache.
        cache = {} if self.path in anew else unfreeze(self.module.variables.get("cache", {}))
        cache = paths.rewrite(cache, {path: DROP for path in anew if paths.read(cache, path)})
        # Make the call in a scope of its own, as `init` would, but as a part of the same model.
        streams = {name: jax.random.fold_in(key, index) for index, name in enumerate(self.rngs())}
        scope = Scope(
            {"cache": cache} if cache else {},
            {**streams, "params": key},
            self.module.scope.name,
            mutable=DenyList("intermediates"),
            path=self.module.path,
            flags={"initializing": True},
        )
        listener().notes(_LinenNotes).models[id(scope.rng_counters)] = self.model, scope.rng_counters
        call(self._twin(self.module.copy(parent=scope, name=self.name)))
        found = entries(scope.variables())
        return {(path[0], *self.path, *path[1:]): value for path, value in found if not isinstance(value, tuple)}

    def with_fields(self, fields: Mapping[str, Any]) -> "_LinenHost":
        return self._twin(rebound(self.module, **fields))

    def _holders(self) -> list[Any]:
        """Returns the module, and those among its fields, which have scopes of their own."""
        return [self.module, *bound_in(self.fields())]

    def _holder(self, path: KeyPath) -> Any:
        """Returns the first of `_holders` that has the variable at `path`."""
        if starts_with(path, self.path):
            return self.module
        return next(module for module in self._holders() if starts_with(path, module.path))

    def read(self, path: KeyPath) -> Any:
        module = self._holder(path)
        return paths.read(module.scope.variables().get("params", {}), path[len(module.path) :])

    def with_weights(self, changes: Mapping[KeyPath, Any], then: Callable[[Any], Any]) -> Any:
        def identity(name: Any, value: Any) -> tuple[Any, ...]:
            return name, *map(id, jax.tree.leaves(value))

        # The params to swap are known by name and identity, since Flax does not say which scope it is mapping.
        stored = {path: self.read(path) for path in changes}
        wanted, names = {identity(at[-1], stored[at]): x for at, x in changes.items()}, {at[-1] for at in changes}

        def mapped(value: Any, name: Any = None) -> Any:
            if name in names and (key := identity(name, value)) in wanted:
                return wanted[key]
            if not isinstance(value, Mapping):
                return value
            return {key: new for key, part in value.items() if (new := mapped(part, key)) is not DROP}

        mutable = self.module.is_mutable_collection("params")
        lifted = nn.map_variables(lambda module: then(self._twin(module)), "params", mapped, mutable=mutable)
        with set_to(_twin_in, listener()):
            # A lifted call leaves its count of automatic names in the module, which may be called again.
            out = lifted(self.module if self._is_helper() else rebound(self.module))
        if mutable:  # `map_variables` has written the swapped values back
            for path, value in stored.items():
                module = self._holder(path)
                put(module.scope, "params", path[len(module.path) :], value)
        return out

    def unstacked(self, run: Sequence[KeyPath], stacker: Stacker, then: Callable[[Host], Any]) -> Any:
        def call(module: Any) -> Any:
            with unstacking(self.model.framework, module, run, stacker):
                return then(self._twin(module))

        with set_to(_twin_in, listener()):
            return nn.map_variables(call, True, mutable=True)(rebound(self.module))

    def replaced(self, module: Any, name: str | None, method: str) -> "_LinenHost":
        scope = self.module.scope
        if name == self.name or not self.path:
            scope = scope.rewound()
        elif scope.parent is not None:
            scope = scope.parent.push(name, reuse=True)
        else:
            raise EditError(
                f"{path_text(self.path)} is lifted by a transform, so its replacement cannot be named {name!r}. "
                "Leave out `name=`."
            )
        return _LinenHost(module.copy(parent=scope, name=name), method, getattr(type(module), method), self.model)

    def child(self, module: Any, name: str) -> Callable[..., Any]:
        return module.copy(parent=self.module.scope.push(name, reuse=True), name=name)
