"""The interface through which the recorder meets edits: what they do, and at which calls."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

from yax_nb._errors import EditError
from yax_nb._trace.hosts import Args, Held, Host, Kwargs, Model
from yax_nb._trace.pytrees import Outline
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import KeyPath

if TYPE_CHECKING:
    from yax_nb._trace.frames import Frame
    from yax_nb._trace.recorder import Recorder


class Name(NamedTuple):
    """The ways in which an edit can find a call again in another trace."""

    instance: tuple[Any, ...] = ()  # every call of the module: its family, path and type
    local: Hashable = ("local",)  # every call of the module within one call of its model
    general: Hashable = ("general",)  # every call of this method of it
    exact: Hashable = ("exact",)  # this call alone
    top: Hashable = ()  # `exact` of the outermost call of its model

    @property
    def family(self) -> Hashable:
        """Equal for the modules of like models."""
        return self.instance[0] if self.instance else None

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
    iterations: tuple[int, ...] | None = None  # of the enclosing scans, if it is not on in all

    watched: CodeType | None = None  # the function whose call it gets, where the match is one

    def takes(self, args: Args, kwargs: Kwargs, operands: int) -> bool:
        """Whether it goes with this call of `watched`. If not, it gets the equation's operands."""
        return True

    def fit(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The arguments of the function_call that stands in for the match."""
        return args, kwargs

    def check(self, where: str, expected: Outline, got: Outline) -> None:
        if not expected.matches(got):
            raise EditError(
                f"At {where}, `{self.label}` returns {got}, but the model expects {expected}. Return the same "
                "structure, shapes and dtypes, or pass `resize=True` (in `%%yax`, `--resize`) to let the rest of "
                "the model follow."
            )

    def is_like(self, other: "Action") -> bool:
        return self is other

    def rebuild(self, host: Host) -> Host:
        return host

    def inherit(self, host: Host, inner: Inner) -> tuple[Host, Inner]:
        return host, inner

    def run(self, visit: Visit) -> Any:
        return visit.original(*visit.args, **visit.kwargs)

    def confirm(self, nodes: Sequence[Expr]) -> None:
        """Sees the calls that it has edited, in the tree that `sub` returns."""


@dataclass(eq=False)
class Edit:
    """One `sub`. The trace layer applies it; the edit layer adds what concerns weights."""

    actions: dict[Anchor, Action]
    resize: bool = False
    extra_inputs: int = 0
    needs_root_pass: bool = False  # it goes by scan iteration, or lies inside a custom derivative rule
    renewed: set[tuple[Hashable, KeyPath]] = field(default_factory=set)  # family and path of its new NNX modules
    # Call -> what it was given and returned before the edit, and how to name it in an error.
    expected: dict[Hashable, tuple[Outline, Outline, str]] = field(default_factory=dict)

    def review(self, base: Any, other: Any, may_miss: bool = False) -> None:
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

    def path_of(self, held: Held) -> KeyPath:
        """Where this program's edits know the variable to be."""
        return next((place.path for place in held.birthplaces if place.attachment is self.attachment), held.path)

    def home(self, host: Host, outer: Name) -> tuple[Hashable, KeyPath]:
        """The family and path under which this program's edits know the module."""
        for attachment, family, path in host.birthplaces:
            if attachment is self.attachment:
                return family, path
        return self.families.setdefault(host.model, (outer.instance, host.model.title)), host.path
