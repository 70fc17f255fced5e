"""What the rest of the package asks of a framework, and what a framework may ask of the running trace.

A `Framework` does three jobs, with a protocol for each: it follows `Calls`, it knows how `Weights` are laid out, and it
treats `Modules` as values. During a trace it hands each call to the `Listener`, as a `Host`. What concerns only models
that hold their own weights is in `objects.py`.
"""

import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import jax

from yax_nb._errors import EditError
from yax_nb._frameworks.placement import Stack
from yax_nb._tree.symbols import KeyPath

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# A function that takes the axis names of a kernel, and returns those of each array that a recipe makes of it.
Spread = Callable[[tuple[Any, ...]], Mapping[str, tuple[Any, ...]]]
T = TypeVar("T")


class Attachment(Protocol):
    """The edits that a migrated model carries."""

    plans: tuple[Any, ...]

    def program(self, path: KeyPath, method: str, module: Any, given: Any) -> Callable[..., Any] | None:
        """Returns what to call, with the module first, in place of its method. Returns None if the method will do."""

    def owner_of(self, path: KeyPath, key: Any) -> KeyPath | None:
        """Returns the path of the module that has all the arrays of a kernel with a form.

        The kernel is the attribute `key` of the module at `path`. For any other attribute this returns None.
        """

    def kernels_below(self, path: KeyPath) -> list[KeyPath]:
        """Returns the paths, from the module at `path`, of its kernels that have a form."""

    def running(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `fn`, which takes a module first, with the edits in force."""


class ModuleHome(NamedTuple):
    """Where a module was when `migrate` attached edits to its model.

    The edits find the module by this path, wherever the user puts it later.
    """

    attachment: Attachment
    family: Hashable
    path: KeyPath


def homes_below(homes: tuple[ModuleHome, ...], below: KeyPath) -> tuple[ModuleHome, ...]:
    """Returns the homes of the part that lies at `below` in a module with these homes."""
    return tuple(home._replace(path=(*home.path, *below)) for home in homes)


class Held(NamedTuple):
    """One array of a module's variables, as the module sees it."""

    collection: str
    path: KeyPath
    value: Any
    axis_names: Any = None  # those that its box gives to its axes, if it has one
    homes: tuple[ModuleHome, ...] = ()


@dataclass(eq=False)
class Model:
    """A set of modules with one tree of variables: a Linen `apply`, or an NNX or Equinox object.

    The NNX modules that a Linen module builds from its variables are a part of that one's model.
    """

    framework: "Framework"
    title: Hashable  # tells it from the other models of a trace
    prefix: KeyPath = ()  # the path of the module that it runs in
    location: KeyPath | None = None  # among the traced call's arguments, if the model is its own weights
    root_name: str | None = None  # of its outermost module
    # Where modules share one path: for each name below it, the name of the module that declared it.
    declared: dict[KeyPath, dict[Any, str | None]] = field(default_factory=dict)

    def __deepcopy__(self, memo: Any) -> "Model":
        """A copy that the model's code makes of a module belongs to the same model."""
        return self


class Stacker(Protocol):
    """Takes the arrays of a stack of layers apart, and puts them together."""

    def unstack(self, stack: Any) -> Sequence[Any]:
        """Returns one array for each layer."""

    def stack(self, layers: Sequence[Any]) -> Any:
        """Undoes `unstack`."""


class Host(ABC):
    """A method of a live module, about to be called.

    An edit changes a call by making it on a twin: another host for the same module, with other fields or weights.
    """

    module: Any
    model: Model
    module_ty: type  # the user's class, and not a subclass that the library or we have made
    name: str | None
    path: KeyPath  # from the top of its model
    method: str
    function: Any  # the method as its class has it, unbound
    alias: str | None = None  # its name, if it keeps its variables under another module's path
    homes: tuple[ModuleHome, ...] = ()

    @abstractmethod
    def run(self, args: Args, kwargs: Kwargs) -> Any:
        """Calls the method. May be called any number of times."""

    # What the module has

    @abstractmethod
    def fields(self) -> dict[str, Any]:
        """Returns its settings, without weights and submodules."""

    def rngs(self) -> tuple[str, ...]:
        """Returns the names of its random streams."""
        return ()

    @abstractmethod
    def all_variables(self) -> list[Held]:
        """Returns the variables of the whole model, as far as this module can see them."""

    @abstractmethod
    def own_variables(self) -> list[Held]:
        """Returns its own variables if they may look different from outside, as one layer of a stack does."""

    def params(self) -> dict[KeyPath, Held]:
        """Returns the params at and below it, in their boxes or variables, by the paths that `with_weights` takes."""
        return {held.path: held for held in self.all_variables() if held.collection == "params"}

    @abstractmethod
    def read(self, path: KeyPath) -> Any:
        """Returns its param at this path of the model: an array, a box or variable, a `bundle`, or None."""

    # Twins of the module, on which an edit makes the call

    def isolated(self) -> "Host":
        """Returns the module as it is to be used inside a nested trace."""
        return self

    def with_fields(self, fields: Mapping[str, Any]) -> "Host":
        """Returns a twin with these settings, on the same weights."""
        raise NotImplementedError

    @abstractmethod
    def with_weights(self, changes: Mapping[KeyPath, Any], then: Callable[["Host"], Any]) -> Any:
        """Calls `then` on a twin that has these values, or nothing for `DROP`. Afterwards all is as it was stored."""

    def unstacked(self, run: Sequence[KeyPath], stacker: Stacker, then: Callable[["Host"], Any]) -> Any:
        """Calls `then` on a twin in which each of these parts has its layer of what the first holds for all."""
        raise NotImplementedError

    def replaced(self, module: Any, name: str | None, method: str) -> "Host":
        """Returns `module`, in this one's place or under another name beside it."""
        raise NotImplementedError

    def child(self, module: Any, name: str) -> Callable[..., Any]:
        """Returns `module`, as a new submodule."""
        raise NotImplementedError

    # Only where the framework `declares_weights`

    def is_initializing(self) -> bool:
        """Whether the call makes its variables, as under `init`."""
        return False

    def may_train(self, collections: Collection[str]) -> bool:
        """Whether a norm might conclude that it is training because this call may write to these collections."""
        return False

    def initialize(self, key: Any, call: Callable[["Host"], Any], anew: Collection[KeyPath]) -> dict[KeyPath, Any]:
        """Returns the variables that `call` makes, by collection and path.

        Decode caches start as they are, but for those of the modules `anew`.
        """
        raise NotImplementedError


class Store:
    """State that a call may change, and that must be carried out of a JAX transform by hand.

    `enter` and `leave` run inside the transform, around the call. The changes that `leave` returns come out as results
    of the transform, and `commit` applies them outside. The defaults are those of a store with no state.
    """

    def enter(self, host: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        """Returns the host and the arguments that the call is to use inside the transform."""
        return host, args, kwargs

    def returned(self, out: Any) -> Any:
        """Returns the call's result, with the caller's own objects in the place of their copies."""
        return out

    def has(self, value: Any) -> bool:
        """Whether this object is one of the caller's own."""
        return False

    def leave(self) -> dict[Any, Any]:
        """Undoes the changes and returns them."""
        return {}

    def read(self, key: Any) -> Any:
        """Returns the value under a key of the changes, as it was before the call."""

    def commit(self, changes: dict[Any, Any]) -> None:
        """Makes the changes for good."""

    def hold(self, out: Any, changes: dict[Any, Any], is_held: Callable[[Held], bool]) -> tuple[Any, dict[Any, Any]]:
        """Returns a call's result and changes without its updates of the statistics that `is_held` picks.

        Caches and random streams are still updated.
        """
        return out, changes

    def caches(self) -> dict[Any, Any]:
        """Returns the decode caches as they are now, under keys that `commit` takes."""
        return {}

    def rewinder(self) -> Callable[[], None]:
        """Returns a function that winds the random streams back to where they are now, if `leave` does not."""
        return lambda: None


class Objects(Protocol):
    """The mutable objects of a call, as a structure with its arrays taken out. What they share stays shared."""

    kinds: ClassVar[tuple[type, ...]]  # a call may change such a value in place, so its identity matters

    @classmethod
    def take(cls, objects: Sequence[tuple[KeyPath, Any]]) -> tuple["Objects", list[tuple[KeyPath, Any]]]:
        """Returns the structure of these objects, and their arrays.

        Objects and arrays come with their paths among the arguments. An object in a result has the empty path.
        """

    @staticmethod
    def swap(objects: Any, news: Mapping[int, Any]) -> Callable[[], None]:
        """Replaces parts of these objects in place, by their ids. Returns what undoes that."""

    @property
    def key(self) -> Hashable:
        """A cache key, which is equal for objects that differ only in their arrays."""

    def build(self, arrays: Sequence[Any]) -> list[Any]:
        """Returns new objects of this structure around these arrays."""

    def follow(self, objects: Sequence[Any], run: Callable[[], Any]) -> tuple[Any, dict[Any, Any]]:
        """Runs a call on what `build` gave. Returns its result, and what it changed in them."""

    def update(self, objects: Sequence[Any], changes: dict[Any, Any]) -> None:
        """Applies the changes that `follow` found to the caller's own objects."""

    def check(self, consts: Iterable[Any]) -> None:
        """Refuses a trace that has closed over these arrays, if it should have got them from the objects."""


class Calls(Protocol):
    """How a trace follows the calls of a library's modules, and the state that those change."""

    library: types.ModuleType  # lines in it are not the user's
    own_scopes: tuple[str, ...] = ()  # how the names of its `jax.named_scope`s start
    objects: type[Objects] | None = None  # if its calls change their arguments in place
    state_types: tuple[type, ...] = ()  # of pytrees of statistics that are passed beside a model

    def as_function(self, module: Any, method: str, args: Args, kwargs: Kwargs) -> tuple[Any, Any] | None:
        """Returns a call of a module as a function that takes the weights first, and those weights or their shapes."""

    def follow(self, run: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs) -> Any:
        """Makes the traced call, and meanwhile hands each call of a module to `listener().module`."""

    def store(self, host: Host | None, args: Args, kwargs: Kwargs) -> Store | None:
        """Returns the library's state that this call can change."""

    def detach(self, value: Any, detach: Callable[[Any], Any]) -> Any:
        """Returns a stand-in that can outlive the trace if `value` is a module or a variable, and else `value`."""

    def explain(self, error: Exception) -> Exception | None:
        """Returns our error in place of one of the library's that ended a trace, if it is our doing."""
        return None

    def explain_edit(self, error: Exception) -> str | None:
        """Says what an error of the library means when only the edited model raises it."""
        return None


class Weights(Protocol):
    """How a library lays out weights. A holder is an array, or the box or variable around one."""

    # Its weights are dicts that are passed beside the model, and a call declares those that it needs.
    # Otherwise a model holds its weights, and the framework is an `ObjectFramework`.
    declares_weights: bool = False
    box_types: tuple[type, ...] = ()  # they wrap one array with notes on it

    def children(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        """Returns the parts of a module or a container of weights, each with its key. None for a holder."""

    def is_added(self, value: Any) -> bool:
        """Whether it is a module that an edit has put into a model."""
        return False

    def with_axis(self, holder: Any, axis: int) -> Any:
        """Returns a holder whose array has gained this axis, with its axis names to match."""
        return holder

    def one_layer(self, parts: list[Any], take: Callable[[Any], Any], axis: int) -> list[Any]:
        """Returns copies of stacked weights or modules, whose leaves went through `take` and so lost this axis."""
        return jax.tree.map(take, parts)

    def apart(self, module: Any, near: Any) -> Any:
        """Returns a module's weights as they go into a dict, beside the weights `near`."""
        return module

    def bundle(self, arrays: Mapping[str, Any], spread: Spread, kernel: Any, is_adapter: bool = False) -> Any:
        """Returns params that are boxed like `kernel` as one value, to be stored in its place.

        An adapter goes beside it instead, and the library may tell its params from the others by their type.
        """


class Modules(Protocol):
    """A library's modules as values outside any trace: as replacements, in text and in files."""

    name: str
    namespace: str  # the Python module that has its `Module`
    bridge: str = ""  # how to write a module of another framework as one of this

    def is_module(self, value: Any) -> bool:
        """Whether the value is an instance of one of this library's modules."""

    def settings(self, module: Any) -> tuple[type, dict[str, Any]]:
        """Returns the user's class of a module, and the fields that tell it from others of that class."""

    def adopt(self, module: Any) -> tuple[Any, str | None]:
        """Returns a replacement as an edit keeps it, and the name that it asks for."""
        return module, None

    def revive(self, module_ty: type, fields: Mapping[str, Any]) -> Any:
        """Returns the module that a node of another trace shows."""
        raise EditError(f"A trace keeps no {self.name} module. Pass the {module_ty.__name__} itself.")

    def as_module(self, fn: Any, kwargs: Kwargs, edited: Callable[..., Any], migrate: Callable[..., Any]) -> Any:
        """Undoes `as_function`, with `edited` in place of `fn`. Returns None if `fn` is not of this library.

        `kwargs` are those of the traced call, and `migrate(variables, key)` converts what `init` gives.
        """
        return None

    def can_assemble(self, cls: type) -> bool:
        """Whether it is a class of modules, or of what they hold."""

    def parts(self, value: Any) -> dict[str, Any]:
        """Returns all that a file needs to tell it from others of its class."""

    def assemble(self, cls: type, parts: dict[str, Any]) -> Any:
        """Undoes `parts`."""


class Framework(Calls, Weights, Modules):
    """One library of modules. Each adapter has one instance, called `FRAMEWORK`."""

    def __reduce__(self) -> str:
        """Pickles the instance by its global name, so that it stays the only one."""
        return "FRAMEWORK"

    # A framework writes the first of these if it `declares_weights`, and the second if not.

    def stored(self, value: Any, old: Any, is_new: bool, near: Any, stack: Stack) -> Any:
        """Returns an abstract value from `Host.initialize`, stacked and sharded for the place of `old`."""
        raise NotImplementedError

    def rewrite(self, model: Any, changes: Mapping[KeyPath, Any]) -> Any:
        """Returns a copy of a model that holds its weights, with a value or `DROP` at each path."""
        raise NotImplementedError


DROP = object()  # in `rewrite`: take this away


class Listener(Protocol):
    """The running trace."""

    running: Host | None  # the innermost module that is being called

    @property
    def path(self) -> KeyPath:
        """The path of that module."""

    @property
    def is_edited(self) -> bool:
        """Whether any edit is in force."""

    def module(self, host: Host, args: Args, kwargs: Kwargs) -> Any:
        """Makes the call, with its edits, and notes it for the tree."""

    def callers(self) -> Iterator[tuple[Model, bool]]:
        """Yields, for each open call of a module from the innermost, its model and whether it is a helper method."""

    def needs_setup(self, host: Host) -> bool:
        """Whether to run the module's `setup`. An edit that drops or reshapes its own variables rules that out."""

    def notes(self, kind: type[T]) -> T:
        """Returns this trace's one instance of `kind`, in which a framework keeps what it needs meanwhile."""


# The trace that is running in this context, if any.
listening: ContextVar[Listener | None] = ContextVar("yax_listener", default=None)


@contextmanager
def set_to(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Gives a context variable a value until the block ends."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def listener() -> Listener:
    """Returns the running trace. Code that may also run outside one asks `listening` instead."""
    found = listening.get()
    assert found is not None
    return found
