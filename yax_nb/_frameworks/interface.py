"""What the rest of the package asks of a framework, and what a framework may ask of the running trace."""

import types
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, Protocol, TypeVar

import jax

from yax_nb._errors import EditError
from yax_nb._frameworks.placement import Stack
from yax_nb._tree.symbols import KeyPath, plain_keys

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
T = TypeVar("T")


class Attachment(Protocol):
    """The edits that a migrated model carries."""

    plans: tuple[Any, ...]

    def program(self, path: KeyPath, method: str, given: Any) -> Callable[..., Any] | None:
        """What to call, with the module first, in place of its method. None if the method itself is right."""

    def owner_of(self, path: KeyPath, key: Any) -> KeyPath | None:
        """If this attribute of the module at `path` is a kernel with a form: the module that has all its arrays."""

    def running(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, which takes a module first, with the edits in force."""


class Home(NamedTuple):
    """For a module of a model that carries edits: where those know it to be, wherever it is put later."""

    attachment: Attachment
    family: Hashable
    path: KeyPath


def homes_below(homes: tuple[Home, ...], below: KeyPath) -> tuple[Home, ...]:
    return tuple(home._replace(path=(*home.path, *below)) for home in homes)


class Held(NamedTuple):
    """One array of a module's variables, as the module sees it."""

    collection: str
    path: KeyPath
    value: Any
    axis_names: Any = None  # of its box
    homes: tuple[Home, ...] = ()


@dataclass(eq=False)
class Model:
    """A set of modules with one tree of variables: a Linen `apply`, or an NNX or Equinox object."""

    framework: "Framework"
    title: Hashable  # tells it from the other models of a trace
    prefix: KeyPath = ()  # the path of the module that it runs in
    location: KeyPath | None = None  # among the traced call's arguments, if the model is its own weights
    is_bridged: bool = False  # a module of another framework keeps its weights
    root_name: str | None = None  # of its outermost module
    # Where modules share one path: for each name below it, the name of the module that declared it.
    declared: dict[KeyPath, dict[Any, str | None]] = field(default_factory=dict)

    @property
    def keeps_weights_apart(self) -> bool:
        """Whether its weights are a dict that is passed beside it, and its calls declare them."""
        return self.location is None


class Stacker(Protocol):
    """Takes the arrays of a stack of layers apart, and puts them together."""

    def unstack(self, stack: Any) -> Sequence[Any]: ...

    def stack(self, layers: Sequence[Any]) -> Any: ...


class Host:
    """A method of a live module, about to be called."""

    module: Any
    model: Model
    module_ty: type
    name: str | None
    path: KeyPath
    method: str
    function: Any
    alias: str | None = None  # its name, if it keeps its variables under another module's path
    homes: tuple[Home, ...] = ()

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        """Calls the method. May be called any number of times."""
        raise NotImplementedError

    def fields(self) -> dict[str, Any]:
        raise NotImplementedError

    def rngs(self) -> tuple[str, ...]:
        return ()

    def all_variables(self) -> list[Held]:
        """Those of the whole model, as far as this module can see them."""
        raise NotImplementedError

    def own_variables(self) -> list[Held]:
        """Its own that may look different from outside: one layer of a stack, or held under two paths."""
        raise NotImplementedError

    def new_variables(self, known: Container[tuple[str, KeyPath]]) -> list[Held]:
        """Those that the model's call has made, by collection and path."""
        return []

    def params(self) -> list[Held]:
        """Those of the module and all below it."""
        return [held for held in self.all_variables() if held.collection == "params"]

    def is_initializing(self) -> bool:
        return False

    def may_train(self, collections: Collection[str]) -> bool:
        """Whether a norm might learn that it is training from this call's leave to write to these collections."""
        return False

    def isolated(self) -> "Host":
        """The module as it is to be used inside a nested trace."""
        return self

    def initialize(self, key: Any, call: Callable[["Host"], Any], anew: Collection[KeyPath]) -> dict[KeyPath, Any]:
        """Where calls make the variables: those that `call` makes, by collection and path.

        Decode caches start as they are, but for those of the modules `anew`.
        """
        raise NotImplementedError

    def with_fields(self, fields: Mapping[str, Any]) -> "Host":
        raise NotImplementedError

    def with_params(self, fn: Callable[[Held], Any], then: Callable[["Host"], Any]) -> Any:
        """Calls `then` on a twin whose params, its submodules' too, went through `fn`."""
        return self.with_weights({held.path: fn(held) for held in self.params()}, then)

    def read(self, path: KeyPath) -> Any:
        """Its param at this path of the model: an array, a box or variable, a `bundle`, or None."""
        raise NotImplementedError

    def with_weights(self, changes: Mapping[KeyPath, Any], then: Callable[["Host"], Any]) -> Any:
        """Calls `then` on a twin that has these values, or nothing for `DROP`. Afterwards all is as it was stored."""
        raise NotImplementedError

    def unstacked(self, run: Sequence[KeyPath], stacker: Stacker, then: Callable[["Host"], Any]) -> Any:
        """Calls `then` on a twin in which each of these parts has its layer of what the first holds for all."""
        raise NotImplementedError

    def replaced(self, module: Any, name: str | None, method: str) -> "Host":
        """`module`, in this one's place or under another name beside it."""
        raise NotImplementedError

    def child(self, module: Any, name: str) -> Callable[..., Any]:
        """`module`, as a new submodule."""
        raise NotImplementedError


class Store:
    """State that a call may change, and that must be carried out of a JAX transform by hand."""

    def enter(self, host: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        """Called inside the transform. Returns what the call is to use there."""
        return host, args, kwargs

    def leave(self) -> dict[Any, Any]:
        """Undoes the changes and returns them."""
        return {}

    def read(self, key: Any) -> Any:
        """A value as it was before the call."""

    def commit(self, changes: dict[Any, Any]) -> None:
        """Makes the changes for good."""

    def hold(self, out: Any, changes: dict[Any, Any], is_held: Callable[[Held], bool]) -> tuple[Any, dict[Any, Any]]:
        """A call's result and changes, less its updates of these statistics. Caches and random streams go on."""
        return out, changes

    def caches(self) -> dict[Any, Any]:
        """The decode caches as they are now."""
        return {}

    def rewinder(self) -> Callable[[], None]:
        """Winds the random streams back to where they are now, if `leave` does not."""
        return lambda: None


class Objects(Protocol):
    """The mutable objects of a call, as a structure with its arrays taken out. What they share stays shared."""

    @property
    def key(self) -> Hashable: ...

    def build(self, arrays: Sequence[Any]) -> list[Any]: ...

    def follow(self, objects: Sequence[Any], run: Callable[[], Any]) -> tuple[Any, dict[Any, Any]]:
        """Runs a call on what `build` gave. Returns its result, and what it changed in them."""

    def update(self, objects: Sequence[Any], changes: dict[Any, Any]) -> None: ...

    def check(self, consts: Iterable[Any]) -> None:
        """Refuses a trace that has closed over these arrays, if it should have got them from the objects."""


class Framework:
    """One library of modules. A framework implements what concerns it, and the defaults say that it has none.

    All write "Modules and calls", "Stacks of layers", `settings` and `bundle`. One with mutable objects writes
    "State". Then each writes one of the last two sections.
    """

    name: str
    namespace: str  # the module that has its `Module`
    library: types.ModuleType  # lines in it are not the user's
    evaluation = ""  # what to call on a module to put it in that mode
    bridge = ""  # how to write a module of another framework as one of this

    def __reduce__(self) -> str:
        return "FRAMEWORK"

    # Modules and calls

    def is_module(self, value: Any) -> bool:
        raise NotImplementedError

    def as_function(self, module: Any, method: str, args: Args, kwargs: Kwargs) -> tuple[Any, Any] | None:
        """A call of a module as a function that takes the weights first, and those weights or their shapes."""
        raise NotImplementedError

    def follow(self, run: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs) -> Any:
        """Makes the traced call, and meanwhile hands each call of a module to `listener().module`."""
        raise NotImplementedError

    def as_module(self, fn: Any, kwargs: Kwargs, edited: Callable[..., Any], migrate: Callable[..., Any]) -> Any:
        """Undoes `as_function`, with `edited` in place of `fn`. None if `fn` is not of ours.

        `kwargs` are those of the traced call, and `migrate(variables, key)` converts what `init` gives.
        """

    def bridged(self, host: Host) -> Host:
        """For another framework's module that builds one of ours: the same, but what it builds is followed."""
        return host

    def is_own_scope(self, name: str) -> bool:
        """Whether the library opens a `jax.named_scope` of this name."""
        return False

    def unseen_code(self) -> Mapping[CodeType, tuple[type, ...]]:
        """The methods that can run without being handed in, each with the classes that have it."""
        return {}

    def unseen(self, name: str) -> Exception:
        """The error for a module of that class whose call was not handed in."""
        raise NotImplementedError

    def explain(self, error: Exception) -> Exception | None:
        """Our error in place of one of the library's that ended a trace, if it is our doing."""
        return None

    def explain_edit(self, error: Exception) -> str | None:
        """What an error of the library means when only the edited model raises it."""
        return None

    def detach(self, value: Any, detach: Callable[[Any], Any]) -> Any:
        """A stand-in that can outlive the trace, if `value` is a module or a variable. Else `value`."""
        return value

    # State

    def is_object(self, cls: type) -> bool:
        """Whether a call may change such a value in place, so that its identity matters."""
        return False

    def take_objects(self, objects: Sequence[tuple[KeyPath, Any]]) -> tuple[Objects, list[tuple[KeyPath, Any]]]:
        """Objects and their arrays, each with its path among the arguments. A result's have the empty path."""
        raise NotImplementedError

    def swap(self, objects: Sequence[Any], news: Mapping[int, Any]) -> Callable[[], None]:
        """Replaces parts of these objects in place, by their ids. Returns what undoes that."""
        raise NotImplementedError

    def is_state(self, value: Any) -> bool:
        """Whether an argument is a pytree of statistics, which `cast` must leave precise."""
        return False

    def store(self, host: Host | None, args: Args, kwargs: Kwargs) -> Store | None:
        """What of ours this call can change."""
        return None

    # Modules as replacements

    def adopt(self, module: Any) -> tuple[Any, str | None]:
        """The module as an edit keeps it, and the name that it asks for."""
        return module, None

    def revive(self, module_ty: type, fields: Mapping[str, Any]) -> Any:
        """The module that a node of another trace shows."""
        raise EditError(f"A trace keeps no {self.name} module. Pass the {module_ty.__name__} itself.")

    def settings(self, module: Any) -> tuple[type, dict[str, Any]]:
        """The user's class of a module, and the fields that tell it from others of that class."""
        raise NotImplementedError

    def modes(self, module: Any) -> set[Any]:
        """For it and each module in it that keeps a mode: whether that is evaluation."""
        return set()

    def is_evaluating(self, fields: Mapping[str, Any]) -> set[Any]:
        """The same, from the fields of one call."""
        return set()

    def is_fixed(self, name: str, has_parts: bool) -> bool:
        """Whether a module with weights reads this field only when it is built."""
        return False

    # Modules in files

    def can_assemble(self, cls: type) -> bool:
        """Whether it is a class of modules, or of what they hold."""
        raise NotImplementedError

    def parts(self, value: Any) -> dict[str, Any]:
        """All that tells it from others of its class."""
        raise NotImplementedError

    def assemble(self, cls: type, parts: dict[str, Any]) -> Any:
        """Undoes `parts`."""
        raise NotImplementedError

    # Stacks of layers

    def children(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        """Of a module or a container of weights, each with its key. None for an array, a box or a variable."""
        raise NotImplementedError

    def is_added(self, value: Any) -> bool:
        """Whether it is a module that an edit has put into a model."""
        return False

    def with_axis(self, holder: Any, axis: int) -> Any:
        """A box or variable whose array has gained this axis, with its axis names to match."""
        return holder

    def one_layer(self, parts: list[Any], take: Callable[[Any], Any], axis: int) -> list[Any]:
        """Copies of stacked weights or modules, whose leaves went through `take` and so lost this axis."""
        return jax.tree.map(take, parts)

    # Weights in dicts

    def is_box(self, value: Any) -> bool:
        """Whether `value` wraps one array with notes on it."""
        return False

    def axis_names(self, holder: Any) -> Sequence[Any] | None:
        """Of an array, or of its box or variable."""
        return None

    def bundle(self, arrays: Mapping[str, Any], names: Mapping[str, Any], kernel: Any) -> Any:
        """Params with these axis names, as one value that can be stored in the place of `kernel`."""
        raise NotImplementedError

    def adapter(self, arrays: Mapping[str, Any], names: Mapping[str, Any], kernel: Any) -> Any:
        """The same for new weights beside `kernel`, which the library may tell from the others by their type."""
        return self.bundle(arrays, names, kernel)

    def stored(self, value: Any, old: Any, is_new: bool, near: Any, stack: Stack) -> Any:
        """An abstract value from `Host.initialize`, stacked and sharded for the place of `old`."""
        raise NotImplementedError

    # Models that are their own weights

    def rewrite(self, model: Any, changes: Mapping[KeyPath, Any]) -> Any:
        """A copy with a value or `DROP` at each path."""
        raise NotImplementedError

    def instantiate(self, module: Any, place: Callable[[Any], Any], near: Any, stack: Stack) -> Any:
        """A copy of a replacement for the model, with `place` applied to each array."""
        raise NotImplementedError

    def homes(self, model: Any) -> Iterator[Home]:
        """Those of all its modules."""
        return iter(())

    def rehome(self, model: Any, fn: Callable[[KeyPath, tuple[Home, ...]], tuple[Home, ...]]) -> Any:
        """A copy in which each module has the homes that `fn` makes of its path and its old ones."""
        raise NotImplementedError

    def set_frozen(self, model: Any, frozen: set[KeyPath]) -> None:
        """Hides just the params at these paths from the library's optimiser. The model is a copy of our own."""

    def require_resizable(self, arguments: Sequence[Any]) -> None:
        """Refuses a call with a value that is tied to the model's present weights."""

    def mask(self, model: Any, picked: set[KeyPath]) -> Any:
        return jax.tree.map_with_path(lambda keys, _: plain_keys(keys) in picked, model)

    def split(self, model: Any, picked: set[KeyPath]) -> tuple[Any, Any]:
        raise NotImplementedError

    def join(self, picked: Any, rest: Any) -> Any:
        """None unless `rest` is a model of ours, or what `split` left of one."""


DROP = object()  # in `rewrite`: take this away


class Listener(Protocol):
    """The running trace."""

    running: Host | None  # the innermost module that is being called

    @property
    def path(self) -> KeyPath:
        """Of that module."""

    def module(self, host: Host, args: Args, kwargs: Kwargs) -> Any:
        """Makes the call, with its edits, and notes it for the tree."""

    def callers(self) -> Iterator[tuple[Model, bool]]:
        """For each module call that is open, innermost first: its model, and whether it is a helper method."""

    def needs_setup(self, host: Host) -> bool:
        """False if an edit does away with the module's own variables, or reshapes them."""

    def notes(self, kind: type[T]) -> T:
        """What a framework keeps for this trace: one `kind()`."""


listening: ContextVar[Listener | None] = ContextVar("yax_listener", default=None)


def listener() -> Listener:
    found = listening.get()
    assert found is not None
    return found
