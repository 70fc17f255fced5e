"""Runs each call of a trace with the edits that are due at it.

A call of a module passes through four methods of `Recorder`:
- `module` names it, and has any forms of its kernels applied.
- `_module` lets `Rebuild` actions swap the module, and makes the frame.
- `_call` wraps the other actions around it, enters the frame and marks the values.
- `_body` runs the module's own code, in a region if its equations are edited.

Each of them stays on Python's stack for every level of the model, so think twice before adding a fifth.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from yax_nb._frameworks.interface import Args, Attachment, Host, Kwargs, Model, listening
from yax_nb._frameworks.pytrees import Skeleton
from yax_nb._trace.callsites import SourceLine, current_line
from yax_nb._trace.forms.boundary import Boundaries
from yax_nb._trace.frames import Action, Anchor, CallFrame, CallName, Frame, Hit, InForce, ModuleFrame, Plan
from yax_nb._trace.running.actions import Around, Descending, Instead, ModuleInstead, Rebuild, Renew, Running, Visit
from yax_nb._trace.running.isolation import Inner
from yax_nb._trace.running.marking import Marking
from yax_nb._trace.running.regions import root_pass
from yax_nb._trace.running.rewriting import Rewrite, RewriteReport, rewrite_call
from yax_nb._trace.running.splicing import edit_equations
from yax_nb._trace.running.stack import OF_A_CALL, OF_A_MODULE, ActiveProgram, CallStack
from yax_nb._tree.symbols import KeyPath

T = TypeVar("T")

# Sees each model's outermost call first, with a way to make that call on another host.
Hook = Callable[[CallName, Host, Callable[[Host], Any]], None]


class Recorder:
    """Listens to one trace. To the frameworks it is a `Listener`, and to the actions a `Runner`."""

    def __init__(self, hook: Hook | None = None) -> None:
        self.stack, self.marking, self._hook = CallStack(), Marking(), hook
        self.boundaries = Boundaries(self)
        self.hits: set[tuple[Plan, Anchor]] = set()  # the anchors at which an action has run
        self.sought: set[tuple[Plan, Anchor]] = set()  # the anchors of equations whose owners ran
        self.reports: list[RewriteReport] = []
        self.plans: set[Plan] = set()  # of every program that ran
        self.checked: set[Hashable] = set()  # the other Moxes that it has called
        self.extra_inputs: dict[Plan, Args] = {}
        self._notes: dict[type, Any] = {}

    def begin(self, arrays: Sequence[Any], places: Sequence[KeyPath]) -> None:
        """Notes the tracers of the traced call's arrays, and their paths. It is called first inside the trace."""
        self.marking.inputs = {id(array): index for index, array in enumerate(arrays)}
        self.boundaries.inputs = dict(zip(map(id, arrays), places))
        self.stack.open.restart()

    def end(self) -> None:
        """Lets go of all that belongs to the trace."""
        self.extra_inputs, self._notes, self.marking = {}, {}, Marking()

    def program(
        self, plans: Sequence[Plan], attachment: Attachment | None, run: Inner, args: Args, kwargs: Kwargs
    ) -> Any:
        """Runs a function under plans of its own, on top of those that are in force."""
        stack, outer = self.stack, self.stack.open
        stack.note_nested_trace()
        self.plans.update(plans)
        frame = stack.new(Frame, "root", (*outer.frame.names, CallName()))
        with stack.entered(frame, outer.host, (*outer.programs, ActiveProgram(plans, len(outer.programs), attachment))):
            run = functools.partial(self.boundaries.around_function, functools.partial(self._body, frame, run))
            if any(plan.needs_root_pass for plan in plans):
                return root_pass(stack, run, args, kwargs)
            return run(None, args, kwargs)

    def module(self, host: Host, args: Args, kwargs: Kwargs, occurrence: Hashable = None) -> Any:
        """Makes a call that gets a module's node. `occurrence` is given if the call has been counted already."""
        stack, line = self.stack, current_line()
        outer, top = stack.open, stack.top(host.model)
        if top is None:
            stack.note_nested_trace()
        occurrence = occurrence or outer.occurrence((host.path, host.method), line)
        names = stack.names(host, occurrence, top)
        if top is None and self._hook is not None:
            self._hook(names[0], host, functools.partial(self._unhooked, args, kwargs, occurrence))
        if not (due := self.boundaries.due(names, host)) or host.is_initializing():
            return self._module(names, occurrence, line, host, args, kwargs)  # Python's stack must hold 64 of these
        run = functools.partial(self._module, names, occurrence, line)
        return self.boundaries.around_module(due, names, run, host, args, kwargs)

    def _module(
        self,
        names: tuple[CallName, ...],
        occurrence: Hashable,
        line: SourceLine | None,
        host: Host,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        """Makes the frame of a module's call, for the module that the edits have put there, and runs the call."""
        stack, outer, top = self.stack, self.stack.open, self.stack.top(host.model)
        in_force, hits, added = stack.in_force_at(host, names), list[Hit](), outer.frame.added
        # Swap the module first. A new one has other names, under which later edits may swap it again.
        while hit := self._next_rebuild(names, in_force):
            assert isinstance(hit.action, Rebuild)
            self.hits.add((hit.plan, hit.anchor))
            hits.append(hit)
            host, in_force = hit.action.rebuild(host), in_force._replace(rebuilt=(*in_force.rebuilt, hit))
            if isinstance(hit.action, Renew):
                added, in_force = hit.plan, stack.starting_at(in_force, host, hit.depth, hit.number)
                renamed = stack.names(host, occurrence, top)
                names = tuple(new._replace(exact=old.exact, top=old.top) for new, old in zip(renamed, names))
        # Then the actions around it that descend, such as `cast`, have their turn.
        base: Inner = _run_method
        for action in in_force.descending:
            assert isinstance(action, Descending)
            host, base = action.inherit(host, base, stack)
        caller = next((frame for frame in outer.frame.lineage() if frame.kind in ("module", "function")), None)
        is_own = isinstance(caller, ModuleFrame) and caller.model is host.model
        frame = stack.new(
            ModuleFrame,
            "module",
            names,
            path=(*host.model.prefix, *host.path),
            added=added,
            in_force=in_force,
            hits=tuple(hits),
            line=line,
            label=host.name,
            function=host.function,
            model=host.model,
            module_ty=host.module_ty,
            method=host.method,
            fields={name: self.marking.detach(value) for name, value in host.fields().items()},
            rngs=host.rngs(),
            is_helper=is_own and caller is not None and caller.names[0].instance == names[0].instance,
            outermost=top,
            resized=stack.resized_at(names),
        )
        return self._call(frame, host, base, args, kwargs)

    def function(
        self, label: str, step: Hashable, fn: Callable[..., Any], args: Args, kwargs: Kwargs, **notes: Any
    ) -> Any:
        """Makes a call that gets a function's node. `notes` are fields of its frame."""
        names = notes.pop("names", None) or self.stack.names_below(step, self.stack.open.occurrence(step, None))
        frame = self.stack.new(CallFrame, notes.pop("kind", "function"), names, label=label, **notes)
        return self._call(frame, None, lambda _, args, kwargs: fn(*args, **kwargs), args, kwargs)

    def stand_in(self, hit: Hit, frame: Frame, host: Any, inner: Inner, args: Args, kwargs: Kwargs) -> Any:
        """Runs an action in a function's node, where the call `frame` or one of its equations would have been."""
        action = hit.action
        assert isinstance(action, Running)

        def run(*args: Any, **kwargs: Any) -> Any:
            return action.run(Visit(self, frame, host, args, kwargs, inner, hit))

        self.hits.add((hit.plan, hit.anchor))
        return self.function(
            action.label,
            (hit.plan, hit.anchor),
            run,
            *action.fit(args, kwargs),
            kind="edit" if isinstance(action, ModuleInstead) else "function",
            added=hit.plan,
            function=action.source,
            hits=(hit,),
            line=frame.line,
        )

    def as_before(self, owner: Frame, step: Hashable | None, base: Inner) -> Inner:
        def run(host: Any, args: Args, kwargs: Kwargs) -> Any:
            names = owner.names if step is None else self.stack.names_below(step)
            frame = self.stack.new(Frame, "original", names, added=owner.added, path=owner.path)
            with self.stack.entered(frame, host, self.stack.open.programs[: len(names)]):
                return base(host, args, kwargs) if step is None else self._body(frame, base, host, args, kwargs)

        return run

    def adding(self, step: Hashable, action: Action | None = None) -> AbstractContextManager[None]:
        return self.stack.entered(self._edit_frame(self.stack.names_below(step), action), self.stack.open.host)

    # The rest of `Listener`

    @property
    def running(self) -> Host | None:
        return self.stack.open.host

    @running.setter
    def running(self, host: Host | None) -> None:
        self.stack.open.host = host

    @property
    def path(self) -> KeyPath:
        return self.stack.open.frame.path

    @property
    def is_edited(self) -> bool:
        return any(program.plans for program in self.stack.open.programs)

    def callers(self) -> Iterator[tuple[Model, bool]]:
        return ((frame.model, frame.is_helper) for frame in self.stack.open.frame.modules())

    def needs_setup(self, host: Host) -> bool:
        in_force = self.stack.open.frame.in_force
        names = self.stack.names(host, None, self.stack.top(host.model))
        actions = (hit.action for hit in self.stack.due(names, in_force, OF_A_MODULE) if hit not in in_force.rebuilt)
        is_kept = all(action.keeps_variables() for action in actions if isinstance(action, Rebuild))
        return is_kept and not self.boundaries.stores_in_other_layout(names, host)

    def notes(self, kind: type[T]) -> T:
        if kind not in self._notes:
            self._notes[kind] = kind()
        return self._notes[kind]

    def _unhooked(self, args: Args, kwargs: Kwargs, occurrence: Hashable, host: Host) -> Any:
        """Makes a call for the hook, and takes the hook off so that it is not asked again."""
        self._hook = None
        return self.module(host, args, kwargs, occurrence)

    def _next_rebuild(self, names: Sequence[CallName], in_force: InForce) -> Hit | None:
        """Returns the `Rebuild` to apply next at a call, or None if all have been.

        Of several modules that were put in one place only the last is there, and nothing before it matters.
        """
        hits = self.stack.due(names, in_force, OF_A_MODULE)
        pending = [hit for hit in hits if isinstance(hit.action, Rebuild) and hit not in in_force.rebuilt]
        return next((hit for hit in reversed(pending) if isinstance(hit.action, Renew)), next(iter(pending), None))

    def _call(self, frame: CallFrame, host: Host | None, base: Inner, args: Args, kwargs: Kwargs) -> Any:
        """Runs `base` in its frame, inside the actions that are due there, and marks its arguments and result."""
        arrays = self.marking.note_arguments(frame, args, kwargs)
        run: Inner = functools.partial(self._body, frame, base)
        if renewals := [hit for hit in frame.hits if isinstance(hit.action, Renew)]:
            run = functools.partial(self._around, renewals[-1], frame, run)
        hits = self.stack.due(frame.names, frame.in_force, OF_A_MODULE if frame.kind == "module" else OF_A_CALL)
        for hit in hits:  # a later edit runs around an earlier one
            if isinstance(hit.action, Instead):
                frame.hits = (hit,)
                return self._checked(frame, self.stand_in(hit, frame, host, run, args, kwargs))
            if isinstance(hit.action, Around):
                frame.hits += (hit,)
                run = functools.partial(self._around, hit, frame, run)
        with self.stack.entered(frame, host):
            if frame.kind == "edit":  # it gets no node, and so needs no markers
                return run(host, args, kwargs)
            mark_result = self.marking.enter(frame, host, arrays, (*args, *kwargs.values()))
            return mark_result(self._checked(frame, run(host, args, kwargs)))

    def _edit_frame(self, names: tuple[CallName, ...], action: Action | None, **fields: Any) -> Frame:
        """Returns a frame for an edit's own code. A `Descending` action is in force from there down."""
        frame = self.stack.new(Frame, "edit", names, **fields)
        if isinstance(action, Descending):
            frame.in_force = frame.in_force._replace(descending=(*frame.in_force.descending, action))
        return frame

    def _around(self, hit: Hit, frame: Frame, inner: Inner, host: Any, args: Args, kwargs: Kwargs) -> Any:
        """Runs an action inside the call `frame`. `inner` is what the action gets as the original."""
        action, original = hit.action, self.as_before(frame, None, inner)
        assert isinstance(action, Running)

        def run(host: Any, args: Args, kwargs: Kwargs) -> Any:
            return action.run(Visit(self, frame, host, args, kwargs, original, hit))

        self.hits.add((hit.plan, hit.anchor))
        scope = self._edit_frame(
            tuple(name.below(hit.plan) for name in frame.names), action, added=hit.plan, line=frame.line
        )
        with self.stack.entered(scope, host):
            return self._body(scope, run, host, args, kwargs)

    def _body(self, frame: Frame, base: Inner, host: Any, args: Args, kwargs: Kwargs) -> Any:
        """Runs a frame's own code, with the edits of its equations."""
        hits = self.stack.due(frame.names, frame.in_force, OF_A_CALL, equations=True)
        # Each edit goes by the equations as they were when it was made, and a `Rewrite` changes those.
        hits.sort(key=lambda hit: (hit.order, isinstance(hit.action, Rewrite)))
        for is_rewrite, stage in itertools.groupby(hits, lambda hit: isinstance(hit.action, Rewrite)):
            due = list(stage)
            (self.hits if is_rewrite else self.sought).update((hit.plan, hit.anchor) for hit in due)
            if is_rewrite:
                for hit in due:
                    base = functools.partial(rewrite_call, self, self.reports, hit, base)
            else:
                base = functools.partial(edit_equations, self, due, base)
        if base is _run_method:  # this spares a frame of Python's stack for each level of the model
            return host.run(args, kwargs)
        return base(host, args, kwargs)

    def _checked(self, frame: CallFrame, out: Any) -> Any:
        """Returns `out`, after the call's actions have checked it against what the unedited call returned."""
        got = Skeleton.of(out) if frame.hits else None
        for hit in frame.hits:
            known = hit.plan.expected.get(frame.names[hit.depth].exact)
            # `known` has the old arguments, the old result and a name. Other arguments may well give another result.
            if got and known and not known[1].matches(got) and known[0].matches(frame.takes):
                plans = (*(each.plan for each in frame.hits), *(plan for _, plan in self.stack.after(hit)))
                # A later `cast` around the call decides its dtypes.
                around = (each for outer in frame.lineage() for each in outer.hits if each.order > hit.order)
                is_cast = any(isinstance(each.action.ungated, Descending) for each in around)
                if not is_cast and not any(plan.resize for plan in plans):
                    hit.action.check(known[2], known[1], got)
        return out


def _run_method(host: Host, args: Args, kwargs: Kwargs) -> Any:
    return host.run(args, kwargs)


def running_recorder() -> Recorder | None:
    """Returns the recorder of the trace that is running, or None outside a trace."""
    active = listening.get()
    return active if isinstance(active, Recorder) else None
