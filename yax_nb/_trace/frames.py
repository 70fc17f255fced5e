"""Defines what is noted about each call while tracing, and how an edit names the calls that it is for.

An edit is applied by tracing again, so it must find its matches in a trace that does not exist yet:
- Each call gets a `CallName`, which comes out the same in every trace.
- A `Plan` maps each `Anchor` to an `Action`. An anchor is one field of such a name, with a position for an equation.
- When a call has that name, the action is due there, as a `Hit`.
- A `Frame` notes what happened in the call, for the node that is made afterwards.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Held, Model
from yax_nb._frameworks.pytrees import Skeleton
from yax_nb._trace.arguments import Signature
from yax_nb._trace.callsites import SourceLine, SourceSpot
from yax_nb._tree.nodes import Expr, Mox
from yax_nb._tree.symbols import KeyPath


class CallName(NamedTuple):
    """The names by which a call is known in every trace. The first four go from general to exact.

    Their order matters: `OF_A_MODULE` and `OF_A_CALL` in `running/stack.py` are slices of this tuple.
    """

    instance: tuple[Any, ...] = ()  # every call of the module: its family, path and type
    local: Hashable = ("local",)  # every call of the module within one call of its model
    general: Hashable = ("general",)  # every call of this method of it
    exact: Hashable = ("exact",)  # this call alone
    top: Hashable = ()  # `exact` of the outermost call of its model

    @property
    def family(self) -> Hashable:
        """A key that is equal for the modules of like models. None for a call outside any module."""
        return self.instance[0] if self.instance else None

    @property
    def place(self) -> tuple[Any, ...]:
        """The module's family and path, whatever its type."""
        return self.instance[:2]

    def below(self, step: Hashable, exact_step: Hashable = None) -> "CallName":
        """Returns the name of something that an edit puts inside this call."""
        return CallName(self.instance, self.local, (self.general, step), (self.exact, step, exact_step), self.top)


class EquationKey(NamedTuple):
    """Identifies an equation among those that its owner's code makes."""

    kind: str
    spot: SourceSpot | None
    occurrence: int | None  # None stands for every one of that kind made at that spot


class Anchor(NamedTuple):
    """Finds a node again in another trace. It names a call, or an equation's owner and its position there."""

    name: Hashable  # a field of `CallName`
    position: EquationKey | None = None


class Action:
    """What an edit does at its matches. Its kinds are in `running/actions.py`."""

    label = "edit"
    iterations: tuple[int, ...] | None = None  # of the enclosing scans, if it is not on in all

    @property
    def ungated(self) -> "Action":
        """The action that runs where this one is switched on. Only a gate differs from its `ungated`."""
        return self

    def is_like(self, other: "Action") -> bool:
        """Whether the two actions do the same, so that one anchor can serve the matches of both."""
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
        """Lets the action inspect the calls that it has edited, in the tree that `sub` returns."""


class Fresh(Protocol):
    """Weights that an edit adds or converts."""

    @property
    def paths(self) -> list[KeyPath]:
        """Where they go among the arguments of the traced call."""

    def make(self, read: Callable[[KeyPath], Any], key: Any) -> list[Any]:
        """Returns a value for each path, abstract if `key` is None. `read` gives the weights that exist."""


# Raises or warns if an edit would be wrong in a trace. It gets the plan, the root of that trace, and the Mox that the
# user holds if this is the trace of another call or method.
Check = Callable[["Plan", Mox, Mox | None], None]


@dataclass(frozen=True, eq=False)
class Plan:
    """What one edit comes to for one function. Hits, frames and forms know it by its identity."""

    edit: Any  # the record that `mox.edits` shows
    before: Signature  # of the trace that it was made on
    chosen: Any = None  # for a rule, the `Chosen` that stands for it in a file

    # What a trace does.
    actions: Mapping[Anchor, Action] = field(default_factory=dict)
    forms: tuple[Any, ...] = ()  # a `Form` for each kernel that it stores, rounds or adapts
    checks: tuple[Check, ...] = ()  # they see the trace that is edited, and every trace with the plan
    # Call -> what it was given and returned before the edit, and how to name it in an error.
    expected: Mapping[Hashable, tuple[Skeleton, Skeleton, str]] = field(default_factory=dict)
    extra_inputs: int = 0
    needs_root_pass: bool = False  # see `root_pass`
    needs_same_trips: bool = False  # it was made for scans of the traced lengths
    by_call: bool = False  # some anchor or form counts calls from the root of the trace

    # What becomes of the modules and weights, by their paths in their models.
    vacated: frozenset[KeyPath] = frozenset()  # of the modules that it took out, where it still applies
    renewed: frozenset[tuple[Hashable, KeyPath]] = frozenset()  # family and path of each module put in a model
    # The paths of new modules and weights, by their model's family and outermost call.
    added_paths: Mapping[tuple[Hashable, Hashable], frozenset[KeyPath]] = field(default_factory=dict)
    # By family and path of an old module: the names of its weights that the edit initialises, in whole or in part.
    resized: Mapping[tuple[Hashable, KeyPath], frozenset[Any]] = field(default_factory=dict)

    # What `migrate` does, by places among the arguments.
    dropped: tuple[KeyPath, ...] = ()
    kept_empty: frozenset[KeyPath] = frozenset()  # the dicts that it empties, but the function reads
    fresh: tuple[Fresh, ...] = ()
    converted: tuple[Fresh, ...] = ()  # made from the old weights alone, with nothing to train
    mirrors: Mapping[KeyPath, KeyPath] = field(default_factory=dict)  # an optimiser's moments -> their params

    @property
    def token(self) -> Hashable:
        """A key that is the same for all plans of one edit, in whichever trace it was replayed."""
        return self.edit.token

    @property
    def resize(self) -> bool:
        return bool(self.edit.resize)

    @property
    def touched(self) -> list[KeyPath]:
        """The places of the weights that it drops, adds or converts."""
        return [*self.dropped, *(path for fresh in (*self.fresh, *self.converted) for path in fresh.paths)]

    def added_in(self, name: CallName) -> list[frozenset[KeyPath]]:
        """Returns the sets of paths that the plan adds to the model that this call is in."""
        return [
            paths
            for (family, top), paths in self.added_paths.items()
            if family == name.family and (top == name.top or not self.by_call)
        ]


def tokens(plans: Iterable[Plan]) -> set[Hashable]:
    return {plan.token for plan in plans}


class Hit(NamedTuple):
    """An action that is due at a call."""

    depth: int  # of its program
    number: int  # of its plan in that program
    plan: Plan
    anchor: Anchor
    action: Action

    @property
    def order(self) -> tuple[int, int]:
        """A sort key that puts earlier edits first. Those of inner programs were made before those of outer ones."""
        return -self.depth, self.number


class InForce(NamedTuple):
    """What the edits at and above a call pass down to the calls in it."""

    # For each program, the number of the first plan that applies. Earlier ones were made for a module that is gone.
    first_plans: tuple[int, ...] = ()
    rebuilt: tuple[Hit, ...] = ()  # the `Rebuild` actions that have been applied already
    descending: tuple[Action, ...] = ()  # the `Descending` actions that are running


@dataclass(eq=False, slots=True)
class Frame:
    """A stretch of the running trace, with a named scope of its own. It holds no tracer.

    A plain frame makes no node. It tells whose code made the equations in it: an edit's, or the original's.
    """

    kind: str  # "root", "edit" or "original"; for a call that gets a node, "function" or "module"
    parent: "Frame | None"
    names: tuple[CallName, ...]  # one for each program
    path: KeyPath = ()  # of its module, or of the one around it
    added: Plan | None = None  # the edit that put it in
    in_force: InForce = field(default_factory=InForce)
    depth: int = 0  # how many module calls are open
    hits: tuple[Hit, ...] = ()  # the actions that ran at it
    line: SourceLine | None = None
    resized: tuple[Any, ...] = ()  # the names of its module's weights that an edit has reshaped
    decodes: Collection[Any] = ()  # the forms that a boundary around it has applied

    def lineage(self) -> Iterator["Frame"]:
        """Yields this frame and all those around it, innermost first."""
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent

    def modules(self) -> Iterator["ModuleFrame"]:
        """Yields the module calls at and around this frame, innermost first."""
        return (frame for frame in self.lineage() if isinstance(frame, ModuleFrame))


_NOTHING = Skeleton.of(())


@dataclass(eq=False, slots=True)
class CallFrame(Frame):
    """A call with marked arguments and results: of a module, or of a function that an edit put in."""

    label: str | None = None
    function: Any = None
    is_group: bool = False  # it is made of its caller's own equations
    signature: Any = None  # a function with that group's parameters, if it has any
    takes: Skeleton = _NOTHING  # its `(args, kwargs)`
    statics: Sequence[Any] = ()  # the leaves of its arguments, with None for an array
    gives: Skeleton = _NOTHING  # its result
    is_view: bool = False  # returns its argument in another precision


MADE = -1  # in place of an index: the call made this variable, as `init` and `sow` do


@dataclass(eq=False, slots=True, kw_only=True)
class ModuleFrame(CallFrame):
    """A call of a module's method."""

    model: Model
    module_ty: type
    method: str
    fields: Mapping[str, Any]  # the module's settings, as copies that hold no tracer
    rngs: tuple[str, ...]
    is_helper: bool  # its own instance called it
    outermost: "ModuleFrame | None"  # the outermost call of its model, or None if it is that call
    initializes: bool = False  # for an outermost call: it is an `init`
    blocks: Sequence[KeyPath] = ()  # if `roll` has made it the body of a loop: the paths of all that it stands for
    frozen: set[KeyPath] = field(default_factory=set)  # the paths of the params that a `freeze` of this call holds
    # For an outermost call: the `Stack` of each kernel that has a form, by the kernel's path and that form.
    forms: dict[tuple[KeyPath, Any], Any] = field(default_factory=dict)
    # Each with its index among the traced call's arrays, or None if it is an operand of the result's marker.
    variables: Sequence[tuple[Held, int | None]] = ()

    @property
    def top(self) -> "ModuleFrame":
        """The outermost call of its model, which may be this one."""
        return self.outermost or self
