"""The interface through which the recorder meets a framework."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from yax_nb._tree.symbols import KeyPath

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Held(NamedTuple):
    """One array of a module's variables, as the module sees it."""

    collection: str
    path: KeyPath
    value: Any
    axis_names: Any = None  # of its box
    birthplaces: tuple["Birthplace", ...] = ()


@dataclass(eq=False)
class Model:
    """A set of modules with one tree of variables: a Linen `apply`, or an NNX object."""

    framework: str
    title: Hashable  # tells it from the other models of a trace
    prefix: KeyPath = ()  # the path of the module that it runs in
    location: KeyPath | None = None  # of an NNX object, among the arguments of the traced call
    root_name: str | None = None  # of its outermost module
    # Where modules share one path: for each name below it, the name of the module that declared it.
    declared: dict[KeyPath, dict[Any, str | None]] = field(default_factory=dict)


class Birthplace(NamedTuple):
    """For a module of an NNX model that carries its edits: where they know it to be."""

    attachment: Any
    family: Hashable
    path: KeyPath


class Store(Protocol):
    """State that a call may change, and that must be carried out of a JAX transform by hand."""

    def enter(self, host: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        """Called inside the transform. Returns what the call is to use there."""

    def leave(self) -> dict[Any, Any]:
        """Undoes the changes and returns them."""

    def read(self, key: Any) -> Any: ...

    def statistic(self, key: Any) -> Held | None:
        """The variable, without its value, unless it is new, sown, a cache or a random stream."""

    def caches(self) -> dict[Any, Any]:
        """The decode caches as they are now."""

    def commit(self, changes: dict[Any, Any]) -> None: ...


class Host(Protocol):
    """A method of a live module. One adapter for each framework implements this."""

    module: Any
    model: Model
    module_ty: type
    name: str | None
    alias: str | None  # its name, if it keeps its variables under another module's path
    path: KeyPath
    method: str
    function: Any
    birthplaces: tuple[Birthplace, ...]

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        """Calls the method. May be called any number of times."""

    def fields(self) -> dict[str, Any]: ...

    def rngs(self) -> tuple[str, ...]: ...

    def all_variables(self) -> list[Held]:
        """Those of the whole model, as far as this module can see them."""

    def own_variables(self) -> list[Held]:
        """Its own that may look different from outside: one layer of a stack, or held under two paths."""

    def params(self) -> list[Held]:
        """Those of the module and all below it."""

    def is_initializing(self) -> bool: ...

    def isolated(self) -> "Host":
        """The module as it is to be used inside a nested trace."""

    def with_fields(self, fields: Mapping[str, Any]) -> "Host": ...

    def with_params(self, fn: Callable[[Held], Any], then: Callable[["Host"], Any]) -> Any:
        """Calls `then` on a twin whose params, its submodules' too, went through `fn`."""

    def replaced(self, module: Any, name: str | None, method: str) -> "Host":
        """`module`, in this one's place or under another name beside it."""

    def child(self, module: Any, name: str) -> Callable[..., Any]:
        """`module`, as a new submodule."""
