"""Follows the calls of a running trace, and gives each one a name, a frame and a named scope.

JAX copies the open named scopes into every equation, so `folding/` can tell afterwards which frame made it.

Programs nest: a Mox that is called inside a traced function brings plans of its own, which know the modules by the
names of its own trace. So each frame has one `CallName` for each open program, outermost first.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
from jax.extend import core, source_info_util

from yax_nb._errors import TraceError
from yax_nb._frameworks.interface import Attachment, Held, Host, Model
from yax_nb._jaxpr.markers import SCOPE_PREFIX
from yax_nb._trace.callsites import SourceLine
from yax_nb._trace.frames import CallFrame, CallName, Frame, Hit, InForce, ModuleFrame, Plan
from yax_nb._trace.tables import grouped
from yax_nb._tree.symbols import KeyPath

MAX_CALL_DEPTH = 64
MAX_CALLS = 200_000
OF_A_MODULE, OF_A_CALL = slice(0, 4), slice(2, 4)  # the fields of a `CallName` that an anchor can be
# Opened where a whole program is traced on its own, in a nested trace that no cache of JAX's will keep.
WHOLE_PROGRAM = f"{SCOPE_PREFIX}program"

_serial = itertools.count()
F = TypeVar("F", bound=Frame)


class ActiveProgram:
    """The plans of a program that is running. A Mox that is called inside a traced function adds one."""

    def __init__(self, plans: Sequence[Plan], depth: int, attachment: Attachment | None) -> None:
        self.plans, self.attachment = plans, attachment
        self._families: dict[Model, Hashable] = {}
        hits = [
            Hit(depth, number, plan, anchor, action)
            for number, plan in enumerate(plans)
            for anchor, action in plan.actions.items()
        ]
        # The actions by the name in their anchor: those for calls, and those for the equations that a call owns.
        self.calls = dict(grouped((hit.anchor.name, hit) for hit in hits if hit.anchor.position is None))
        self.equations = dict(grouped((hit.anchor.name, hit) for hit in hits if hit.anchor.position is not None))

    def path_of(self, held: Held) -> KeyPath:
        """Returns the path at which these plans know the variable to be."""
        return next((home.path for home in held.homes if home.attachment is self.attachment), held.path)

    def home_of(self, host: Host, outer: CallName) -> tuple[Hashable, KeyPath]:
        """Returns the family and path under which these plans know the module."""
        for attachment, family, path in host.homes:
            if attachment is self.attachment:
                return family, path
        return self._families.setdefault(host.model, (outer.instance, host.model.title)), host.path


class _Open:
    """The state of the innermost frame that must not outlive the trace: its host, and its counts of calls."""

    __slots__ = ("counts", "frame", "host", "nested", "programs", "state")

    def __init__(self, frame: Frame, host: Host | None, programs: tuple[ActiveProgram, ...]) -> None:
        self.frame, self.host, self.programs = frame, host, programs
        self.restart()

    def restart(self) -> None:
        """Forgets the calls so far, and takes the current JAX trace for the frame's own."""
        self.state = core.get_opaque_trace_state()
        self.counts: dict[Hashable, int] = {}
        self.nested: list[tuple[Any, dict[Hashable, int]]] = []

    def occurrence(self, key: Hashable, line: SourceLine | None) -> Hashable:
        """Counts a call, and returns what tells it from the frame's other calls with this key.

        Each nested trace counts afresh, because `scan` may run its body more than once. There the line is part of the
        result, which keeps apart the calls in two different loops.
        """
        state, counts, where = core.get_opaque_trace_state(), self.counts, None
        if state != self.state:
            counts = next((known for at, known in reversed(self.nested) if at == state), {})
            if not counts:
                self.nested.append((state, counts))
            where = line
        counts[key] = counts.get(key, 0) + 1
        return counts[key], where


class CallStack:
    """The frames of one trace, and which of them is open."""

    def __init__(self) -> None:
        self.root = CallFrame("root", None, ())
        self.frames: dict[str, Frame] = {}  # by the name of their scope
        self.open = _Open(self.root, None, ())
        self.programs: dict[Frame, tuple[ActiveProgram, ...]] = {}  # those that were in force in each frame
        self.decodes: frozenset[Any] = frozenset()  # the forms that the open boundaries have applied
        self.may_be_cached = False  # JAX may keep a jaxpr that has our scopes in it

    def new(self, cls: type[F], kind: str, names: tuple[CallName, ...], **fields: Any) -> F:
        """Returns a frame below the open one, which inherits the fields that are not given. It is not entered yet."""
        parent = self.open.frame
        depth = parent.depth + (cls is ModuleFrame)
        if depth > MAX_CALL_DEPTH or len(self.frames) >= MAX_CALLS:
            raise TraceError(
                f"The model is past what a tree can hold: {MAX_CALLS:,} module calls, nested {MAX_CALL_DEPTH} "
                "deep. Trace a part of it, or turn long Python loops and recursion into a scan."
            )
        inherited: dict[str, Any] = {
            "path": parent.path,
            "added": parent.added,
            "in_force": parent.in_force,
            "depth": depth,
            "decodes": self.decodes,
        }
        return cls(kind, parent, names, **inherited | fields)

    @contextmanager
    def entered(
        self, frame: Frame, host: Host | None, programs: tuple[ActiveProgram, ...] | None = None
    ) -> Iterator[None]:
        """Makes `frame` the open one, under a named scope of its own. By default the same programs stay in force."""
        outer, tag = self.open, f"{SCOPE_PREFIX}{next(_serial)}"
        self.frames[tag] = frame
        self.open = _Open(frame, host, outer.programs if programs is None else programs)
        self.programs[frame] = self.open.programs
        try:
            with jax.named_scope(tag):
                yield
        finally:
            self.open = outer

    def top(self, model: Model) -> ModuleFrame | None:
        """Returns the outermost open call of that model, if there is one."""
        return next((frame.top for frame in self.open.frame.modules() if frame.model is model), None)

    def names(self, host: Host, occurrence: Hashable, top: ModuleFrame | None) -> tuple[CallName, ...]:
        """Returns the name of a module's call in each open program. `top` is the open call of its model."""
        names = []
        for depth, (program, outer) in enumerate(zip(self.open.programs, self.open.frame.names)):
            family, path = program.home_of(host, outer)
            instance = (family, path, (host.module_ty.__name__, host.alias))
            exact = (outer.exact, path, host.method, occurrence)
            if top and depth < len(top.names):
                outermost = top.names[depth].top
            else:  # this call is the outermost, or the program began inside that one
                outermost = outer.top if top and outer.top else exact
            names.append(CallName(instance, (outermost, instance), (instance, host.method), exact, outermost))
        return tuple(names)

    def names_below(self, step: Hashable, exact_step: Hashable = None) -> tuple[CallName, ...]:
        """Returns the names of something that an edit puts inside the open frame."""
        return tuple(name.below(step, exact_step) for name in self.open.frame.names)

    def due(self, names: Sequence[CallName], in_force: InForce, keys: slice, equations: bool = False) -> list[Hit]:
        """Returns the actions that are anchored at the fields `keys` of a call's names, earliest edit first.

        With `equations`, they are those for the equations that the call owns, and not for the call itself.
        """
        found = [
            hit
            for program, name, first in zip(self.open.programs, names, (*in_force.first_plans, *[0] * len(names)))
            # Most tables are empty, and then the deeply nested names need no hashing.
            if (table := program.equations if equations else program.calls)
            for key in tuple(name)[keys]
            for hit in table.get(key, ())
            if hit.number >= first
        ]
        return sorted(found, key=lambda hit: hit.order)

    def resized_at(self, names: Sequence[CallName]) -> tuple[Any, ...]:
        """Returns the names of the weights that the plans in force have reshaped in the module of this call."""
        return tuple(
            weight
            for program, name in zip(self.open.programs, names)
            for plan in program.plans
            for weight in plan.resized.get(name.place, ())
        )

    def after(self, hit: Hit) -> Iterator[tuple[int, Plan]]:
        """Yields the plans in force that were made after this hit's, each with the depth of its program."""
        for depth, program in enumerate(self.open.programs[: hit.depth + 1]):
            yield from ((depth, plan) for plan in program.plans[hit.number + 1 if depth == hit.depth else 0 :])

    def in_force_at(self, host: Host, names: Sequence[CallName]) -> InForce:
        """Returns what a call of this module inherits from the edits around it.

        Earlier edits do not apply to the parts of a new module. They do apply to a module from elsewhere that it is
        handed, so that one goes by the call that owns it, and not by its caller.
        """
        in_force = self.open.frame.in_force
        if in_force.first_plans:
            path = (*host.model.prefix, *host.path)
            around = (frame for frame in self.open.frame.modules() if path[: len(frame.path)] == frame.path)
            owner = next((frame for frame in around if frame.model is host.model or not host.model.location), None)
            in_force = in_force._replace(first_plans=owner.in_force.first_plans if owner else ())
        # The parts of a module that a model holds can be called past it.
        for depth, program in enumerate(self.open.programs):
            for number, plan in enumerate(program.plans):
                if plan.renewed:
                    family, known = names[depth].place
                    if any((family, known[:length]) in plan.renewed for length in range(len(known))):
                        in_force = self.starting_at(in_force, host, depth, number)
        return in_force

    def starting_at(self, in_force: InForce, host: Host, depth: int, number: int) -> InForce:
        """Returns `in_force` without the plans before the one at `depth` and `number`, which put `host` in.

        The plans of inner programs are earlier too, unless the new module has brought them along.
        """
        own = {home.attachment for home in host.homes}
        inner = [0 if program.attachment in own else len(program.plans) for program in self.open.programs[depth + 1 :]]
        pairs = itertools.zip_longest(in_force.first_plans, [*[0] * depth, number, *inner], fillvalue=0)
        return in_force._replace(first_plans=tuple(map(max, pairs)))

    def note_nested_trace(self) -> None:
        """Sets `may_be_cached` if we are inside a transform that caches a function's jaxpr.

        Such a transform starts a new name stack, unlike `grad` and `vmap`, so the root's scope is missing from it.
        """
        if root := next(iter(self.frames), None):
            scopes = source_info_util.current_name_stack().stack
            self.may_be_cached |= all(scope.name not in (root, WHOLE_PROGRAM) for scope in scopes)
