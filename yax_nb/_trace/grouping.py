"""Sorts the flat equations of one body into the calls that made them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from yax_nb._trace import callsites
from yax_nb._trace.frames import Frame
from yax_nb._trace.markers import marker_p
from yax_nb._tree.nodes import Setting

_VISIBLE = ("module", "function")


class Context(NamedTuple):
    """Where an equation stands."""

    owner: Frame
    setting: Setting
    frames: tuple[Frame, ...]  # all that are open
    between: tuple[str, ...] = ()  # the transforms between the owner's code and the equation
    custom_rule: str | None = None  # the enclosing function with a derivative rule of its own


class Item(NamedTuple):
    index: int  # type: ignore[assignment]
    eqn: Any
    context: Context
    spot: callsites.Spot | None


@dataclass(eq=False, slots=True)
class Group:
    """The equations of a recorded call or of an inlined `jax.nn` function."""

    context: Context
    frame: Frame | None = None
    inline: callsites.InlineCall | None = None
    members: "list[Group | Item]" = field(default_factory=list)
    offset: int = -1  # how far the inlined function has run
    finished: bool = False  # its last result has been marked

    def items(self) -> Iterator[Item]:
        for member in self.members:
            if isinstance(member, Group):
                yield from member.items()
            else:
                yield member


def _descend(
    base: Context, name_stack: Any, frames: Mapping[str, Frame]
) -> tuple[Context, list[tuple[Frame, Context]]]:
    """The context of an equation, and the visible calls that its name stack opens."""
    context, calls = base, []
    if any(entry.name == "transpose" and type(entry).__name__ == "Transform" for entry in name_stack.stack):
        context = context._replace(setting=context.setting._replace(phase="backward"))
    for entry in name_stack.stack:
        frame, setting = frames.get(entry.name), context.setting
        if frame is not None and frame not in context.frames:
            setting = setting._replace(path=frame.path, added=frame.added is not None)
            context = Context(frame, setting, (*context.frames, frame), (), context.custom_rule)
            if frame.kind in _VISIBLE:
                calls.append((frame, context))
                context = context._replace(setting=setting._replace(branch=None))
        elif type(entry).__name__ == "Transform":
            if entry.name == "vmap":
                setting = setting._replace(transforms=(*setting.transforms, "vmap"))
            context = context._replace(setting=setting, between=(*context.between, entry.name))
    return context, calls


def group(jaxpr: Any, base: Context, frames: Mapping[str, Frame]) -> Group:
    top = Group(base)
    stack = [top]
    contexts: dict[Any, tuple[Context, list[tuple[Frame, Context]]]] = {}
    name_stack = None
    for index, eqn in enumerate(jaxpr.eqns):
        if eqn.source_info.name_stack is not name_stack:
            name_stack = eqn.source_info.name_stack
            if name_stack not in contexts:
                contexts[name_stack] = _descend(base, name_stack, frames)
            context, calls = contexts[name_stack]
        role = eqn.params["role"] if eqn.primitive is marker_p else None
        for depth, (frame, outer) in enumerate(calls, 1):
            if depth == len(stack) or not _continues(stack[depth], frame, outer, role):
                del stack[depth:]
                stack.append(Group(outer, frame))
                stack[-2].members.append(stack[-1])
        spot, inlined = (None, []) if role else callsites.read(eqn.source_info.traceback)
        for depth, call in enumerate(inlined, len(calls) + 1):
            if depth == len(stack) or not _continues_inline(stack[depth], call, context, eqn):
                del stack[depth:]
                stack.append(Group(context, inline=call))
                stack[-2].members.append(stack[-1])
            stack[depth].offset = call.offset
        del stack[len(calls) + len(inlined) + 1 :]
        stack[-1].members.append(Item(index, eqn, context, spot))
        if role == "out" and stack[-1].frame and eqn.params["index"] == stack[-1].frame.results - 1:
            stack[-1].finished = context.setting.phase == "forward"
    return top


def _continues(group: Group, frame: Frame, context: Context, role: str | None) -> bool:
    # A body that JAX has cached and inlined twice repeats its calls, names and all.
    repeated = group.finished and role != "tangent"
    return group.frame is frame and group.context.setting.phase == context.setting.phase and not repeated


def _continues_inline(group: Group, call: callsites.InlineCall, context: Context, eqn: Any) -> bool:
    first = group.inline
    if first is None or first[:2] != call[:2] or group.context.frames != context.frames:
        return False
    if group.context.setting.phase != context.setting.phase:
        return False
    if context.setting.phase == "backward":
        return call.offset <= group.offset or group.offset == first.offset
    # A loop that calls it again from the same spot starts over.
    starts_over = call == first and eqn.primitive is next(group.items()).eqn.primitive
    return call.offset >= group.offset and not starts_over
