"""What is noted about each call while tracing, and how an edit names the calls that it is for."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Held, Model
from yax_nb._frameworks.pytrees import Skeleton
from yax_nb._trace.callsites import Line, Spot
from yax_nb._tree.nodes import Expr, Mox
from yax_nb._tree.symbols import KeyPath


class Name(NamedTuple):
    """What a call is known by in every trace, from the most general to the most exact."""

    instance: tuple[Any, ...] = ()  # every call of the module: its family, path and type
    local: Hashable = ("local",)  # every call of the module within one call of its model
    general: Hashable = ("general",)  # every call of this method of it
    exact: Hashable = ("exact",)  # this call alone
    top: Hashable = ()  # `exact` of the outermost call of its model

    @property
    def family(self) -> Hashable:
        """Equal for the modules of like models."""
        return self.instance[0] if self.instance else None

    @property
    def place(self) -> tuple[Any, ...]:
        """The module's family and path, whatever its type."""
        return self.instance[:2]

    def below(self, step: Hashable, exact_step: Hashable = None) -> "Name":
        """For something that an edit puts inside the call."""
        return Name(self.instance, self.local, (self.general, step), (self.exact, step, exact_step), self.top)


class Position(NamedTuple):
    """An equation among those of its owner."""

    kind: str
    spot: Spot | None
    occurrence: int | None  # None stands for every one of that kind made at that spot


class Anchor(NamedTuple):
    """The one way to find a node again: a call, or the owner of an equation and its position there."""

    name: Hashable  # a field of `Name`
    position: Position | None = None


class Action:
    """What an edit does at its matches. Its kinds are in `running/actions.py`."""

    label = "edit"
    iterations: tuple[int, ...] | None = None  # of the enclosing scans, if it is not on in all

    @property
    def ungated(self) -> "Action":
        """What it does where it is on."""
        return self

    def is_like(self, other: "Action") -> bool:
        return self is other

    def check(self, where: str, expected: Skeleton, got: Skeleton) -> None:
        """Refuses a result that the rest of the model was not written for."""
        if not expected.matches(got):
            raise EditError(
                f"At {where}, `{self.label}` returns {got}, but the model expects {expected}. Return the same "
                "structure, shapes and dtypes, or pass `resize=True` (in `%%yax`, `--resize`) to let the rest of "
                "the model follow."
            )

    def confirm(self, nodes: Sequence[Expr]) -> None:
        """Sees the calls that it has edited, in the tree that `sub` returns."""

    def review(self, base: "Calls", other: "Calls") -> None:
        """Raises or warns if what `sub` has checked does not hold in the trace of another call."""


Calls = Mapping[Action, Sequence[Expr]]  # where each action of one plan has run, in the forward pass of one trace


@dataclass(eq=False)
class Plan:
    """What one edit comes to for one function. `sub` fills it in, and nothing changes it afterwards."""

    edit: Any  # the record that `mox.edits` shows
    resize: bool = False
    actions: dict[Anchor, Action] = field(default_factory=dict)
    forms: list[Any] = field(default_factory=list)  # a `Form` for each kernel that it stores, rounds or adapts
    extra_inputs: int = 0
    needs_root_pass: bool = False  # see `root_pass`
    by_call: bool = False  # some anchor counts calls from the root of the trace
    renewed: set[tuple[Hashable, KeyPath]] = field(default_factory=set)  # family and path of each module put in a model
    # By family and path of an old module: the names of its weights that the edit initialises, in whole or in part.
    resized: dict[tuple[Hashable, KeyPath], set[Any]] = field(default_factory=dict)
    # Call -> what it was given and returned before the edit, and how to name it in an error.
    expected: dict[Hashable, tuple[Skeleton, Skeleton, str]] = field(default_factory=dict)
    # Each sees the trace that is edited and every trace with the plan, and raises if the edit would be wrong there.
    checks: list[Callable[[Mox], None]] = field(default_factory=list)

    @property
    def token(self) -> Hashable:
        """The same for the plans of one edit, in whichever trace it was replayed."""
        return self.edit.token

    def added_in(self, name: Name) -> list[set[KeyPath]]:
        """The paths that it adds to the model that this call is in."""
        return []

    def review(self, base: Mox, other: Mox, may_miss: bool = False) -> None:
        """Raises or warns if it fares differently in the trace `other` than in `base`."""

    def review_actions(self, base: Mox, other: Mox) -> None:
        """The part of `review` that also holds for a trace of another method of the model."""

    def explain(self, error: Exception) -> Exception | None:
        """What it has to do with an error of the model's code, if anything."""


def tokens(plans: Iterable[Plan]) -> set[Hashable]:
    return {plan.token for plan in plans}


class Hit(NamedTuple):
    """An action that is due at a call."""

    depth: int  # of its layer
    number: int  # of its plan in that layer
    plan: Plan
    anchor: Anchor
    action: Action

    @property
    def order(self) -> tuple[int, int]:
        """Inner programs were edited first."""
        return -self.depth, self.number


class InForce(NamedTuple):
    """What the edits at and above a call pass down to the calls in it."""

    first_plans: tuple[int, ...] = ()  # for each layer. Earlier plans were made for a module that is gone
    rebuilt: tuple[Hit, ...] = ()  # those that have had their turn at an instance
    descending: tuple[Action, ...] = ()


@dataclass(eq=False, slots=True)
class Frame:
    """A stretch of the running trace, with a named scope of its own. It holds no tracer.

    A plain frame makes no node. It tells whose code made the equations in it: an edit's, or the original's.
    """

    kind: str  # root, edit or original; for a call, function or module
    parent: "Frame | None"
    names: tuple[Name, ...]  # one for each layer
    path: KeyPath = ()
    added: Plan | None = None  # the edit that put it in
    in_force: InForce = field(default_factory=InForce)
    depth: int = 0  # how many module calls are open
    hits: tuple[Hit, ...] = ()
    line: Line | None = None
    resized: tuple[Any, ...] = ()  # the names of its module's weights that an edit has reshaped
    decodes: Collection[Any] = ()  # the forms that a boundary around it has applied

    def lineage(self) -> Iterator["Frame"]:
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent

    def modules(self) -> Iterator["ModuleFrame"]:
        """The module calls at and around it, innermost first."""
        return (frame for frame in self.lineage() if isinstance(frame, ModuleFrame))


_NOTHING = Skeleton.of(())


@dataclass(eq=False, slots=True)
class CallFrame(Frame):
    """A call with marked arguments and results: of a module, or of a function that an edit put in."""

    label: str | None = None
    function: Any = None
    is_group: bool = False  # of its caller's own equations
    signature: Any = None  # a function with that group's parameters, if it has any
    takes: Skeleton = _NOTHING
    statics: Sequence[Any] = ()  # the leaves of its arguments, with None for an array
    gives: Skeleton = _NOTHING
    is_view: bool = False  # returns its argument in another precision


MADE = -1  # in place of an index: the call made this variable, as `init` and `sow` do


@dataclass(eq=False, slots=True, kw_only=True)
class ModuleFrame(CallFrame):
    model: Model
    module_ty: type
    method: str
    fields: Mapping[str, Any]
    rngs: tuple[str, ...]
    is_helper: bool  # its own instance called it
    outermost: "ModuleFrame | None"  # the call of its model that it is in
    initializes: bool = False
    frozen: set[KeyPath] = field(default_factory=set)  # the paths of the params that a `freeze` of this call holds
    # For an outermost call: the `Stack` of each kernel that has a form, by the kernel's path and that form.
    forms: dict[tuple[KeyPath, Any], Any] = field(default_factory=dict)
    # Each with its index among the traced call's arrays, or None if it is an operand of the result's marker.
    variables: Sequence[tuple[Held, int | None]] = ()

    @property
    def top(self) -> "ModuleFrame":
        return self.outermost or self
