"""Sorts the flat equations of one body into the calls that made them. Start at `group`.

An equation's name stack has the scopes of our frames, the user's own scopes, and transforms such as `vmap`. That gives
its calls and its `EquationContext`. The `jax.nn` functions that JAX inlines open no scope, so they are read from the
traceback, and the bytecode offset tells where one call ends and the next begins.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from yax_nb._frameworks.registry import frameworks
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.markers import NOT_THE_USERS, SCOPE_PREFIX, is_call_note, marker_p
from yax_nb._trace import callsites
from yax_nb._trace.frames import CallFrame, Frame
from yax_nb._tree.node import Setting
from yax_nb._tree.nodes import preorder

_VISIBLE = ("module", "function")  # the kinds of frame that become nodes
_JAX_SCOPES = ("checkpoint", "rematted_computation")


class EquationContext(NamedTuple):
    """Where an equation stands."""

    owner: Frame  # the innermost frame, whose own code made it
    setting: Setting
    frames: tuple[Frame, ...]  # all that are open
    between: tuple[str, ...] = ()  # the transforms between the owner's code and the equation
    custom_rule: str | None = None  # the enclosing function with a derivative rule of its own
    opaque: str | None = None  # the enclosing primitive that `compat.is_opaque`
    # Where the JAX function that it is in was called. That function's body may come from a cache, with old tracebacks.
    spot: callsites.SourceSpot | None = None
    is_looped: bool = False  # by the owner's own code
    is_differentiated: bool = False  # by any code around it


class LocatedEquation(NamedTuple):
    """An equation, with where it stands in its body, among the calls, and in the source."""

    position: int  # among the equations of its body
    eqn: Any
    context: EquationContext
    spot: callsites.SourceSpot | None


@dataclass(eq=False, slots=True)
class CallEquations:
    """The equations of a recorded call or of an inlined `jax.nn` function."""

    context: EquationContext
    start: int
    stop: int = 0  # one past its last equation
    frame: CallFrame | None = None
    inline: callsites.InlineCall | None = None
    members: "list[CallEquations | LocatedEquation]" = field(default_factory=list)
    offset: int = -1  # how far the inlined function has run
    direction: int = 0  # the sign of the last change of `offset`
    finished: bool = False  # its last result has been marked

    def items(self) -> Iterator[LocatedEquation]:
        """Yields all its equations in order, also those of the calls in it."""
        nested = preorder(self.members, lambda member: member.members if isinstance(member, CallEquations) else ())
        return (member for member in nested if isinstance(member, LocatedEquation))


class _ParsedNameStack(NamedTuple):
    """What a name stack says: the context of its equations, and the visible calls that it opens."""

    context: EquationContext
    calls: tuple[tuple[CallFrame, EquationContext], ...]  # outermost first, each with the context of its own node

    def enter(self, entry: Any, frames: Mapping[str, Frame]) -> "_ParsedNameStack":
        """Returns what the name stack says with one more entry: a frame's scope, a transform or another scope."""
        context, calls = self
        frame, setting = frames.get(entry.name), context.setting
        if frame is not None and frame not in context.frames:
            setting = setting._replace(path=frame.path, added=frame.added is not None, resized=frame.resized)
            context = context._replace(
                owner=frame, setting=setting, frames=(*context.frames, frame), between=(), spot=None, is_looped=False
            )
            if frame.kind not in _VISIBLE or not isinstance(frame, CallFrame):
                return _ParsedNameStack(context, calls)
            inside = context if setting.branch is None else _with(context, branch=None)
            return _ParsedNameStack(inside, (*calls, (frame, context)))
        if is_transform(entry):
            if entry.name == "vmap":
                context = _with(context, transforms=(*setting.transforms, "vmap"))
            elif entry.name == "jvp":
                context = context._replace(is_differentiated=True)
            elif entry.name == "transpose":  # the calls around it take a gradient, and go on forward themselves
                context = _with(context, phase="backward")
            return _ParsedNameStack(context._replace(between=(*context.between, entry.name)), calls)
        if entry.name == NOT_THE_USERS:
            return _ParsedNameStack(_with(context, scope=setting.scope[:-1]), calls)
        if not _is_users(entry.name):
            return self
        return _ParsedNameStack(_with(context, scope=(*setting.scope, entry.name)), calls)


def _is_users(scope: str) -> bool:
    """Whether a named scope is none of ours, of JAX's or of a framework's."""
    is_a_frameworks = (scope.startswith(framework.own_scopes) for framework in frameworks())
    return not (scope.startswith(SCOPE_PREFIX) or scope in _JAX_SCOPES or any(is_a_frameworks))


def _with(context: EquationContext, **changes: Any) -> EquationContext:
    """Returns the context with these changes to its `setting`."""
    return context._replace(setting=context.setting._replace(**changes))


def is_transform(entry: Any) -> bool:
    """Whether an entry of a name stack is a transform, and not a scope. JAX does not export the class."""
    return type(entry).__name__ == "Transform"


def differentiates(entry: Any) -> bool:
    """Whether an entry of a name stack is one of the transforms that make up `grad`."""
    return is_transform(entry) and entry.name in ("jvp", "transpose")


def frames_in(entries: Iterable[Any], frames: Mapping[str, Frame]) -> Iterator[Frame]:
    """Yields the frames that these entries of a name stack stand for."""
    return (frames[entry.name] for entry in entries if entry.name in frames)


def _entries(eqn: core.JaxprEqn) -> Sequence[Any]:
    """Returns an equation's name stack, without the scope that `jnp.einsum` opens for itself."""
    entries = eqn.source_info.name_stack.stack
    if entries and callsites.is_einsum_scope(entries[-1].name, eqn.source_info.traceback):
        return entries[:-1]
    return entries


def users_scopes(eqn: core.JaxprEqn, frames: Mapping[str, Frame]) -> list[Any]:
    """Returns the entries of an equation's name stack that are the user's own scopes, up to the first frame."""
    found: list[Any] = []
    for entry in itertools.takewhile(lambda entry: entry.name not in frames, _entries(eqn)):
        if entry.name == NOT_THE_USERS:
            del found[-1:]
        elif not is_transform(entry) and _is_users(entry.name):
            found.append(entry)
    return found


class _ScopeReader:
    """Reads name stacks from one base. They share long prefixes, and each prefix is read once."""

    def __init__(self, base: _ParsedNameStack, frames: Mapping[str, Frame]) -> None:
        self._frames = frames
        self._entries: Sequence[Any] = ()
        self._trail = [base]  # the scope after each prefix of `_entries`

    def read(self, eqn: core.JaxprEqn) -> _ParsedNameStack:
        entries, trail = _entries(eqn), self._trail
        if compat.tag_of(eqn) == "remat":
            entries = _without_echo(entries)
        if entries is self._entries:
            return trail[-1]
        shared = 0
        for old, new in zip(self._entries, entries):
            if old is not new and (old != new or type(old) is not type(new)):
                break
            shared += 1
        del trail[shared + 1 :]
        for entry in entries[shared:]:
            trail.append(trail[-1].enter(entry, self._frames))
        self._entries = entries
        return trail[-1]


def _without_echo(entries: Sequence[Any]) -> Sequence[Any]:
    """Drops the repeat in the name stack of a transposed `remat`, to which JAX gives its forward stack twice."""
    first, second = entries[: len(entries) // 2 + 1], entries[len(entries) // 2 + 1 :]
    return first if [entry for entry in first if not _is_transposed(entry)] == list(second) else entries


def _is_transposed(entry: Any) -> bool:
    return entry.name == "transpose" and is_transform(entry)


def is_backward(eqn: core.JaxprEqn) -> bool:
    """Whether the equation belongs to the backward pass of a gradient."""
    return any(map(_is_transposed, eqn.source_info.name_stack.stack))


def _scopes(
    eqns: Sequence[core.JaxprEqn], base: EquationContext, frames: Mapping[str, Frame]
) -> list[_ParsedNameStack]:
    """Parses the name stack of each equation. Those hoisted out of a loop are put back in the call of that loop."""
    reader = _ScopeReader(_ParsedNameStack(base, ()), frames)
    scopes: list[_ParsedNameStack] = []
    running: dict[Frame, int] = {}  # for each outermost call that has not returned, its latest equation
    for index, eqn in enumerate(eqns):
        scope = reader.read(eqn)
        scopes.append(scope)
        if scope.calls and scope.context.setting.phase == "forward":
            outermost = scope.calls[0][0]
            # What differentiation has hoisted out of a loop has the name stack that it had inside. It stands before
            # the loop, or under `vmap` before the broadcasts of the loop's carry.
            is_carry = eqn.primitive.name == "broadcast_in_dim" and scope.context.is_differentiated
            if (eqn.primitive.name == "scan" or is_carry) and outermost in running:
                for hoisted in range(running[outermost] + 1, index):
                    scopes[hoisted] = _ScopeReader(scope, frames).read(eqns[hoisted])
            running[outermost] = index
            if len(scope.calls) == 1 and _ends(outermost, eqn):
                del running[outermost]
    return scopes


def _ends(frame: CallFrame, eqn: core.JaxprEqn) -> bool:
    """Whether this equation marks the last result of that call."""
    return (
        eqn.primitive is marker_p
        and eqn.params["role"] == "out"
        and eqn.params["index"] == sum(map(bool, frame.gives.values)) - 1
    )


def group(jaxpr: core.Jaxpr, base: EquationContext, frames: Mapping[str, Frame]) -> CallEquations:
    """Returns a body's equations, nested by the calls that made them. `base` is the context of the body itself."""
    eqns = jaxpr.eqns
    stack = [CallEquations(base, 0, len(eqns))]  # the body, then the open calls, then the open inlined functions

    def close(depth: int, index: int) -> None:
        """Ends all but the first `depth` open groups, before the equation at `index`."""
        while len(stack) > depth:
            stack.pop().stop = index

    def begin(depth: int, new: CallEquations) -> None:
        """Opens a group at this depth, in place of whatever is open there."""
        close(depth, new.start)
        stack[-1].members.append(new)
        stack.append(new)

    previous = None
    for index, (eqn, scope) in enumerate(zip(eqns, _scopes(eqns, base, frames))):
        if is_call_note(eqn):
            if not callsites.is_inlined(eqn.params["index"].code):  # so it is no part of what came before it
                close(next((depth for depth, each in enumerate(stack) if each.inline), len(stack)), index)
            continue
        context, calls = scope
        role = eqn.params["role"] if eqn.primitive is marker_p else None
        # Open the recorded calls that the equation is in, unless they are open already.
        if scope is not previous or stack[-1].finished:
            for depth, (frame, outer) in enumerate(calls, 1):
                if depth == len(stack) or not _continues(stack[depth], frame, outer, role):
                    begin(depth, CallEquations(outer, index, frame=frame))
        previous = scope
        # Then do the same for the inlined functions.
        spot, inlined = (None, []) if role else callsites.read(eqn.source_info.traceback)
        if eqn.primitive is lax.logistic_p:
            inlined.append(callsites.SIGMOID)
        for depth, call in enumerate(inlined, len(calls) + 1):
            if depth == len(stack) or not _advance(stack[depth], call, context, eqn):
                begin(depth, CallEquations(context, index, inline=call, offset=call.offset))
        # Whatever is open below those has ended.
        close(len(calls) + len(inlined) + 1, index)
        innermost = stack[-1]
        innermost.members.append(LocatedEquation(index, eqn, context, context.spot or spot))
        if role == "out" and innermost.frame and _ends(innermost.frame, eqn):
            innermost.finished = context.setting.phase == "forward"
    close(1, len(eqns))
    return stack[0]


def _continues(group: CallEquations, frame: Frame, context: EquationContext, role: str | None) -> bool:
    """Whether an equation of the call `frame` belongs to this open group. `role` is that of a marker, or None."""
    # A body that JAX has cached and inlined twice repeats its calls, names and all.
    repeated = group.finished and role != "tangent"
    return group.frame is frame and group.context.setting.phase == context.setting.phase and not repeated


def _advance(group: CallEquations, call: callsites.InlineCall, context: EquationContext, eqn: core.JaxprEqn) -> bool:
    """Moves an inlined function's group on to `call`. Returns False if that is another call, as in a loop."""
    first, phase = group.inline, context.setting.phase
    if first is None or (first.function, first.caller) != (call.function, call.caller):
        return False
    if group.context.frames != context.frames or group.context.setting.phase != phase:
        return False
    direction = (call.offset > group.offset) - (call.offset < group.offset)
    if phase == "backward":
        # Recomputation goes down the function's code and transposition up, but neither turns round.
        if direction * group.direction < 0:
            return False
    elif direction < 0 or (call == first and _repeats(eqn, next(group.items()).eqn)):
        return False
    group.offset, group.direction = call.offset, direction or group.direction
    return True


def _repeats(eqn: core.JaxprEqn, first: core.JaxprEqn) -> bool:
    """Whether `eqn`, made at the same spot as a group's `first` equation, starts the function over.

    The derivative of a power does not, although it is another power of the same operand.
    """
    is_derivative = eqn.primitive is lax.integer_pow_p and eqn.invars == first.invars and eqn.params != first.params
    return eqn.primitive is first.primitive and not is_derivative
