"""What the recorder notes about a call, and the interfaces through which it meets frameworks and edits."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from yax_nb._trace.callsites import Line
from yax_nb._trace.pytrees import Outline
from yax_nb._tree.symbols import KeyPath

if TYPE_CHECKING:
    from yax_nb._trace.recorder import Recorder

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

MADE = -1  # in place of an index: the call made this variable, as `init` and `sow` do


class Held(NamedTuple):
    """One array of a module's variables, as the module sees it."""

    collection: str
    path: KeyPath
    value: Any
    axis_names: Any = None  # of its box


@dataclass(eq=False)
class Model:
    """A set of modules with one tree of variables: a Linen `apply`, or an NNX object."""

    framework: str
    title: Hashable  # tells it from the other models of a trace
    prefix: KeyPath = ()  # the path of the module that it runs in
    location: KeyPath | None = None  # of an NNX object, among the arguments of the traced call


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

    def statistic(self, key: Any) -> tuple[str, KeyPath] | None:
        """Its collection and path below the module, unless it is new, sown, a cache or a random stream."""

    def commit(self, changes: dict[Any, Any]) -> None: ...


class Host(Protocol):
    """A method of a live module. One adapter for each framework implements this."""

    module: Any
    model: Model
    module_ty: type
    name: str | None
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


class Name(NamedTuple):
    """The ways in which an edit can find a call again in another trace."""

    instance: Hashable = ()  # every call of the module
    local: Hashable = ("local",)  # every call of the module within one call of its model
    general: Hashable = ("general",)  # every call of this method of it
    exact: Hashable = ("exact",)  # this call alone
    top: Hashable = ()  # `exact` of the outermost call of its model

    def below(self, step: Hashable, exact_step: Hashable = None) -> "Name":
        """For something that an edit puts inside the call."""
        return self._replace(general=(self.general, step), exact=(self.exact, step, exact_step))


class Position(NamedTuple):
    """An equation among those of its owner."""

    kind: str
    spot: Hashable
    occurrence: int | None  # None stands for every one of that kind made at that spot


class Anchor(NamedTuple):
    name: Hashable  # a field of `Name`
    position: Position | None = None


Inner = Callable[[Any, Args, Kwargs], Any]


class Visit(NamedTuple):
    """What an action is given at a match."""

    recorder: "Recorder"
    frame: "Frame"
    host: Any  # for an equation, its owner; None if that is no module
    args: Args
    kwargs: Kwargs
    inner: Inner
    entry: "Entry"

    def original(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(self.host, args, kwargs)


class Action:
    """What an edit does at its matches. The subclasses are the recipes."""

    label = "edit"
    source: Any = None  # the user's callable
    takes_scalars = False  # gets a named function's scalar operands too, whether `source` needs them or not
    stands_alone = False  # is one call of a module, and needs no function_call around it
    replaces = False  # the match is gone, and a function_call stands in its place
    renews = False  # the match and what was in it are gone, and another module stands in its place
    for_instance = False  # works through `rebuild`, on every call of the module
    drops_setup = False  # the module's own variables are gone or have other shapes
    adapts = False  # `run` goes with `rebuild`
    descends = False  # `inherit` applies to every module that is called inside the match

    def rebuild(self, host: Host) -> Host:
        return host

    def inherit(self, host: Host, inner: Inner) -> tuple[Host, Inner]:
        return host, inner

    def run(self, visit: Visit) -> Any:
        return visit.original(*visit.args, **visit.kwargs)


@dataclass(eq=False)
class Edit:
    """One `sub`. The trace layer applies it; the edit layer adds what concerns weights."""

    actions: dict[Anchor, Action]
    resize: bool = False
    extra_inputs: int = 0
    needs_root_pass: bool = False  # it goes by scan iteration, or lies inside a custom derivative rule
    # Call -> what it was given and returned before the edit, and how to name it in an error.
    expected: dict[Hashable, tuple[Outline, Outline, str]] = field(default_factory=dict)

    def review(self, base: Any, other: Any) -> None:
        """Raises or warns if the edit fares differently in the recording `other` than in `base`."""


class Entry(NamedTuple):
    order: tuple[int, int]  # inner programs first, then the order of their edits
    edit: Edit
    anchor: Anchor
    action: Action


class Layer:
    """The edits of one program. A Mox that is called inside a traced function adds a layer."""

    def __init__(self, edits: Sequence[Edit], depth: int, attachment: Any) -> None:
        self.edits, self.attachment = edits, attachment
        self.families: dict[Model, Hashable] = {}
        self.calls: dict[Hashable, list[Entry]] = {}
        self.equations: dict[Hashable, list[Entry]] = {}
        for order, edit in enumerate(edits):
            for anchor, action in edit.actions.items():
                table = self.calls if anchor.position is None else self.equations
                table.setdefault(anchor.name, []).append(Entry((-depth, order), edit, anchor, action))

    def home(self, host: Host, outer: Name) -> tuple[Hashable, KeyPath]:
        """The family and path under which this program's edits know the module."""
        for attachment, family, path in host.birthplaces:
            if attachment is self.attachment:
                return family, path
        return self.families.setdefault(host.model, (outer.instance, host.model.title)), host.path


@dataclass(eq=False, slots=True)
class Frame:
    """One call, noted while tracing. It holds nothing of the running trace."""

    kind: str  # module, function, root; edit and original only say who wrote the equations in them
    parent: "Frame | None"
    names: tuple[Name, ...]  # one for each layer
    path: KeyPath = ()
    added: Edit | None = None
    floor: tuple[int, int] | None = None  # edits before this one concerned what it replaced
    applied: tuple[Entry, ...] = ()  # the instance edits at and above it
    inherited: tuple[Action, ...] = ()  # the actions above it that descend
    depth: int = 0
    label: str | None = None
    function: Any = None
    line: Line | None = None
    hits: tuple[Entry, ...] = ()
    is_view: bool = False  # returns its argument in another precision
    takes: Outline | None = None
    statics: Sequence[Any] = ()  # the leaves of its arguments, with None for an array
    gives: Outline | None = None
    results: int = 0
    # The rest concerns modules.
    module_ty: type | None = None
    method: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict)
    rngs: tuple[str, ...] = ()
    helper: bool = False
    initializes: bool = False
    model: Model | None = None
    top: "Frame | None" = None  # the outermost call of its model
    # Variables, each with its index among the traced call's arrays, or None if it rides on a marker.
    carried: Sequence[tuple[Held, int | None]] = ()

    def lineage(self) -> Iterator["Frame"]:
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent
