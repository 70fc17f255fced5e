"""Follows the module calls of a running trace: names each one, applies its edits, marks its values."""

import contextvars
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import jax
from jax.extend import core, source_info_util

from yax_nb._errors import TraceError
from yax_nb._trace import callsites, markers, regions
from yax_nb._trace.actions import Action, Edit, Entry, Inner, Layer, Name, Visit
from yax_nb._trace.fields import Detacher
from yax_nb._trace.frames import MADE, Frame
from yax_nb._trace.hosts import Args, Held, Host, Kwargs
from yax_nb._trace.pytrees import Outline, dicts_in, flatten, is_array
from yax_nb._tree.symbols import shape_of

T = TypeVar("T")

MAX_CALL_DEPTH = 64
MAX_CALLS = 200_000
_MARKERS_WITH_RIDERS = 4  # any one result may turn out dead, and take its marker along

current: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar("yax_recorder", default=None)
_serial = itertools.count()


def _run_method(host: Host, args: Args, kwargs: Kwargs) -> Any:
    return host.run(args, kwargs)


class _Open:
    """The live side of the innermost frame."""

    __slots__ = ("counts", "frame", "host", "layers", "nested", "state")

    def __init__(self, frame: Frame, host: Any, layers: tuple[Layer, ...]) -> None:
        self.frame, self.host, self.layers = frame, host, layers
        self.restart()

    def restart(self) -> None:
        self.state = core.get_opaque_trace_state()
        self.counts: Counter[Hashable] = Counter()
        self.nested: list[tuple[Any, Counter[Hashable]]] = []

    def occurrence(self, key: Hashable, line: Any) -> Hashable:
        """Counts afresh in each nested trace, because `scan` may run its body more than once."""
        state, counts, where = core.get_opaque_trace_state(), self.counts, None
        if state != self.state:
            counts = next((known for at, known in reversed(self.nested) if at == state), Counter())
            if not counts:
                self.nested.append((state, counts))
            where = line
        counts[key] += 1
        return counts[key], where


class Recorder:
    def __init__(self) -> None:
        self.root = Frame("root", None, ())
        self.frames: dict[str, Frame] = {}
        self.hits: set[tuple[Edit, Any]] = set()
        self.sought: set[tuple[Edit, Any]] = set()  # the anchors of equations whose owners ran
        self.edits: set[Edit] = set()  # of every program that ran
        self.checked: set[Any] = set()  # the other programs that it has called
        self.extra_inputs: dict[Edit, Args] = {}
        self.inputs: dict[int, int] = {}  # id of a tracer -> its index among the traced call's arrays
        self.entered_nested_trace = False
        # Sees each model's outermost call first, with a way to make that call on another host.
        self.hook: Callable[[Name, Host, Callable[[Host], Any]], None] | None = None
        self._notes: dict[type, Any] = {}
        self._detach = Detacher()
        self._shapes: dict[Frame, dict[Hashable, tuple[int, ...]]] = {}
        self.open = _Open(self.root, None, ())

    def begin(self, arrays: Sequence[Any]) -> None:
        """Called first thing inside the trace."""
        self.inputs = {id(array): index for index, array in enumerate(arrays)}
        self.open.restart()

    def end(self) -> None:
        """Lets go of all that belongs to the trace."""
        self.extra_inputs, self._notes, self._detach = {}, {}, Detacher()

    def notes(self, kind: type[T]) -> T:
        """What an adapter keeps for this trace: one `kind()`."""
        if kind not in self._notes:
            self._notes[kind] = kind()
        return self._notes[kind]

    def program(self, edits: Sequence[Edit], fn: Any, args: Args, kwargs: Kwargs, attachment: Any = None) -> Any:
        """Runs `fn` under edits of its own, on top of those that are in force."""
        self._note_nested_trace()
        outer = self.open
        self.edits.update(edits)
        layers = (*outer.layers, Layer(edits, len(outer.layers), attachment))
        frame = self._below("root", (*outer.frame.names, Name()))
        with self._enter(frame, outer.host, layers):
            run: Inner = functools.partial(self._body, frame, lambda _, args, kwargs: fn(*args, **kwargs))
            if any(edit.needs_root_pass for edit in edits):
                return regions.root_pass(self, run, args, kwargs)
            return run(None, args, kwargs)

    def module(self, host: Host, args: Args, kwargs: Kwargs, occurrence: Hashable = None) -> Any:
        """Every adapter hands its calls in here."""
        outer, line = self.open, callsites.current_line()
        top = self._top(host)
        # Linen's transforms stage a new closure each time, and an NNX module's tag is new in each trace.
        if top is None and host.model.framework == "linen":
            self._note_nested_trace()
        occurrence = occurrence or outer.occurrence((host.path, host.method), line)
        frame = self._below("module", self._names(host, occurrence, top))
        self._set_floors(frame, host)
        if top is None and self.hook is not None:
            self.hook(frame.names[0], host, functools.partial(self._again, args, kwargs, occurrence))
        host = self._rebuild(frame, host, occurrence, top)
        base: Inner = _run_method
        for action in frame.inherited:
            host, base = action.inherit(host, base)
        frame.module_ty, frame.method, frame.function = host.module_ty, host.method, host.function
        frame.label, frame.line, frame.model, frame.top = host.name, line, host.model, top or frame
        frame.path, frame.rngs = (*host.model.prefix, *host.path), host.rngs()
        frame.fields = {name: self._detach(value) for name, value in host.fields().items()}
        caller = next((f for f in outer.frame.lineage() if f.kind in ("module", "function")), self.root)
        frame.helper = caller.model is host.model and caller.names[0].instance == frame.names[0].instance
        return self._call(frame, host, base, args, kwargs)

    def _note_nested_trace(self) -> None:
        """The transforms that cache a function's jaxpr start a new name stack, unlike `grad` and `vmap`."""
        if root := next(iter(self.frames), None):
            scopes = source_info_util.current_name_stack().stack
            self.entered_nested_trace |= all(scope.name not in (root, regions.WHOLE_PROGRAM) for scope in scopes)

    def _again(self, args: Args, kwargs: Kwargs, occurrence: Hashable, host: Host) -> Any:
        self.hook = None
        return self.module(host, args, kwargs, occurrence)

    def _set_floors(self, frame: Frame, host: Host) -> None:
        """Earlier edits miss the parts of a new module, but not a module from elsewhere that it is handed."""
        if frame.floors:
            path = (*host.model.prefix, *host.path)
            around = (f for f in self.open.frame.lineage() if f.kind == "module" and path[: len(f.path)] == f.path)
            frame.floors = next((f.floors for f in around if f.model is host.model or host.model.location is None), ())
        # The parts of an NNX module can be called past it.
        for depth, layer in enumerate(self.open.layers):
            for number, edit in enumerate(layer.edits):
                if edit.renewed:
                    family, path, _ = frame.names[depth].instance
                    if any((family, path[:length]) in edit.renewed for length in range(len(path))):
                        self._raise_floors(frame, host, depth, number)

    def _raise_floors(self, frame: Frame, host: Host, depth: int, number: int) -> None:
        """For a module that this edit has put in. Inner layers are earlier, unless it has brought them along."""
        own = {place.attachment for place in host.birthplaces}
        inner = [0 if layer.attachment in own else len(layer.edits) for layer in self.open.layers[depth + 1 :]]
        frame.floors = tuple(map(max, itertools.zip_longest(frame.floors, [*[0] * depth, number, *inner], fillvalue=0)))

    def _top(self, host: Host) -> Frame | None:
        return next((frame.top for frame in self.open.frame.lineage() if frame.model is host.model), None)

    def function(
        self, label: str, step: Hashable, fn: Callable[..., Any], args: Args, kwargs: Kwargs, **notes: Any
    ) -> Any:
        """A named function_call that an edit puts in. `notes` are fields of its frame."""
        exact_step = self.open.occurrence(step, None)
        frame = self._below("function", tuple(name.below(step, exact_step) for name in self.open.frame.names))
        frame.label = label
        for name, value in notes.items():
            setattr(frame, name, value)
        return self._call(frame, None, lambda _, args, kwargs: fn(*args, **kwargs), args, kwargs)

    def stand_in(self, entry: Entry, frame: Frame, host: Any, inner: Inner, args: Args, kwargs: Kwargs) -> Any:
        """Runs an action as a function_call of its own, where the call `frame` would have been."""

        def run(*args: Any, **kwargs: Any) -> Any:
            return entry.action.run(Visit(self, frame, host, args, kwargs, inner, entry))

        self.hits.add((entry.edit, entry.anchor))
        notes: dict[str, Any] = {
            "added": entry.edit,
            "function": entry.action.source,
            "hits": (entry,),
            "line": frame.line,
        }
        notes["kind"] = "edit" if entry.action.stands_alone else "function"
        return self.function(
            entry.action.label, (entry.edit, entry.anchor), run, *entry.action.fit(args, kwargs), **notes
        )

    def as_before(self, owner: Frame, step: Hashable | None, base: Inner) -> Inner:
        """`base`, run from inside an edit but credited to the code that `owner` had before it."""

        def run(host: Any, args: Args, kwargs: Kwargs) -> Any:
            names = owner.names if step is None else tuple(name.below(step) for name in self.open.frame.names)
            frame = self._below("original", names)
            frame.added, frame.path = owner.added, owner.path
            with self._enter(frame, host, self.open.layers[: len(names)]):
                return base(host, args, kwargs) if step is None else self._body(frame, base, host, args, kwargs)

        return run

    def adding(self, step: Hashable, action: Action | None = None) -> AbstractContextManager[None]:
        """Credits equations to the running edit, although they are spliced in among the original's."""
        frame = self._below("edit", tuple(name.below(step) for name in self.open.frame.names))
        frame.inherited += (action,) if action and action.descends else ()
        return self._enter(frame, self.open.host, self.open.layers)

    def entries(self, frame: Frame, equations: bool = False) -> list[Entry]:
        floors = itertools.chain(frame.floors, itertools.repeat(0))
        found = [
            entry
            for layer, name, floor in zip(self.open.layers, frame.names, floors)
            if (table := layer.equations if equations else layer.calls)
            for key in ((name.general, name.exact) if equations or frame.kind != "module" else name[:4])
            for entry in table.get(key, ())
            if entry.order[1] >= floor
        ]
        return sorted(found, key=lambda entry: entry.order)

    def after(self, entry: Entry) -> Iterator[tuple[int, Edit]]:
        """The edits in force that were made later, each with the depth of its layer."""
        own, number = -entry.order[0], entry.order[1]
        for depth, layer in enumerate(self.open.layers[: own + 1]):
            yield from ((depth, edit) for edit in layer.edits[number + 1 if depth == own else 0 :])

    def preview(self, host: Host) -> list[Entry]:
        """The instance edits that await a module which has not been called yet."""
        frame = self._below("module", self._names(host, None, self._top(host)))
        return [entry for entry in self.entries(frame) if entry not in frame.applied]

    def _below(self, kind: str, names: tuple[Name, ...]) -> Frame:
        parent = self.open.frame
        depth = parent.depth + (kind == "module")
        if depth > MAX_CALL_DEPTH or len(self.frames) >= MAX_CALLS:
            raise TraceError(
                f"The model is past what a tree can hold: {MAX_CALLS:,} module calls, nested {MAX_CALL_DEPTH} "
                "deep. Trace a part of it, or turn long Python loops and recursion into a scan."
            )
        inherited = parent.path, parent.added, parent.floors, parent.applied, parent.inherited
        return Frame(kind, parent, names, *inherited, depth)

    def _names(self, host: Host, occurrence: Hashable, top: Frame | None) -> tuple[Name, ...]:
        names = []
        for depth, (layer, outer) in enumerate(zip(self.open.layers, self.open.frame.names)):
            family, path = layer.home(host, outer)
            instance = (family, path, (host.module_ty.__name__, host.alias))
            exact = (outer.exact, path, host.method, occurrence)
            outermost = top.names[depth].top if top and depth < len(top.names) else (top and outer.top) or exact
            names.append(Name(instance, (outermost, instance), (instance, host.method), exact, outermost))
        return tuple(names)

    def _rebuild(self, frame: Frame, host: Host, occurrence: Hashable, top: Frame | None) -> Host:
        while pending := [e for e in self.entries(frame) if e.action.for_instance and e not in frame.applied]:
            # An NNX model holds only the last of the modules that were put here.
            renewals = [entry for entry in pending if entry.action.renews and host.model.framework == "nnx"]
            entry = renewals[-1] if renewals else pending[0]
            self.hits.add((entry.edit, entry.anchor))
            frame.applied += (entry,)
            frame.hits += (entry,)
            before = frame.names
            host = entry.action.rebuild(host)
            if entry.action.renews:
                frame.added = entry.edit
                self._raise_floors(frame, host, -entry.order[0], entry.order[1])
                renamed = self._names(host, occurrence, top)
                frame.names = tuple(n._replace(exact=o.exact, top=o.top) for n, o in zip(renamed, before))
        return host

    @contextmanager
    def _enter(self, frame: Frame, host: Any, layers: tuple[Layer, ...]) -> Iterator[None]:
        outer, tag = self.open, f"{markers.SCOPE_PREFIX}{next(_serial)}"
        self.frames[tag] = frame
        self.open = _Open(frame, host, layers)
        try:
            with jax.named_scope(tag):
                yield
        finally:
            self.open = outer

    def _call(self, frame: Frame, host: Any, base: Inner, args: Args, kwargs: Kwargs) -> Any:
        run: Inner = functools.partial(self._body, frame, base)
        leaves, treedef = flatten((args, kwargs))
        frame.takes = Outline(leaves, treedef)
        frame.statics = [None if is_array(leaf) else self._detach(leaf) for leaf in leaves]
        for entry in reversed(frame.hits):
            if entry.action.adapts:  # only the last new module is there
                run = functools.partial(self._edited, entry, frame, run)
                break
        for entry in self.entries(frame):
            if entry.action.replaces:
                frame.hits = (entry,)
                return self._checked(frame, self.stand_in(entry, frame, host, run, args, kwargs))
            if not entry.action.for_instance:
                frame.hits += (entry,)
                run = functools.partial(self._edited, entry, frame, run)
        with self._enter(frame, host, self.open.layers):
            if frame.kind == "edit":
                return run(host, args, kwargs)
            before = self._variables(frame, host) if frame.top is frame else []
            for index, array in enumerate(filter(is_array, leaves)):
                markers.mark(array, "in", index)
            out = self._checked(frame, run(host, args, kwargs))
            riders = self._carry(frame, host, before) if host is not None else []
            return self._mark_results(frame, out, riders, (*args, *kwargs.values()))

    def _edited(self, entry: Entry, frame: Frame, inner: Inner, host: Any, args: Args, kwargs: Kwargs) -> Any:
        self.hits.add((entry.edit, entry.anchor))
        inner = self.as_before(frame, None, inner)
        scope = self._below("edit", tuple(name.below(entry.edit) for name in frame.names))
        scope.added, scope.line = entry.edit, frame.line
        scope.inherited += (entry.action,) if entry.action.descends else ()

        def run(host: Any, args: Args, kwargs: Kwargs) -> Any:
            return entry.action.run(Visit(self, frame, host, args, kwargs, inner, entry))

        with self._enter(scope, host, self.open.layers):
            return self._body(scope, run, host, args, kwargs)

    def _body(self, frame: Frame, base: Inner, host: Any, args: Args, kwargs: Kwargs) -> Any:
        entries = self.entries(frame, equations=True)
        if entries:
            return regions.edit_equations(self, entries, base, host, args, kwargs)
        return base(host, args, kwargs)

    def _checked(self, frame: Frame, out: Any) -> Any:
        for entry in frame.hits:
            known = entry.edit.expected.get(frame.names[-entry.order[0]].exact)
            comparable = known and frame.takes and known[0].matches(frame.takes)
            is_resized = any(hit.edit.resize for hit in frame.hits) or any(e.resize for _, e in self.after(entry))
            if known and comparable and not is_resized:
                entry.action.check(known[2], known[1], Outline.of(out))
        return out

    def _variables(self, frame: Frame, host: Host) -> list[Held]:
        held, frame.initializes = host.all_variables(), host.is_initializing()
        self._shapes[frame] = {item[:2]: shape_of(item.value) for item in held}
        return held

    def _carry(self, frame: Frame, host: Host, before: list[Held]) -> list[Any]:
        """Notes the variables that the tree needs from this call. Returns those that must ride on markers."""
        assert frame.top is not None
        shapes = self._shapes[frame.top]
        held, made = before, []
        if frame.top is not frame:
            own = (item for item in host.own_variables() if item[:2] in shapes or item.collection == "params")
            held = [item for item in own if shapes.get(item[:2]) != shape_of(item.value)]
        elif host.model.framework == "linen":  # only Linen makes variables on the way
            made = [item for item in host.all_variables() if item[:2] not in shapes]
        places = [*(self.inputs.get(id(item.value)) for item in held), *(MADE for _ in made)]
        frame.carried = [(item._replace(value=jax.typeof(item.value)), at) for item, at in zip(held + made, places)]
        return [item.value for item in held if id(item.value) not in self.inputs]

    def _mark_results(self, frame: Frame, out: Any, riders: list[Any], given: Args) -> Any:
        leaves, treedef = flatten(out)
        frame.gives = Outline(leaves, treedef)
        arrays = list(filter(is_array, leaves))
        frame.results = len(arrays)
        if not arrays:
            markers.mark(0, "empty", 0, riders)
            return out
        marked: dict[int, Any] = {}
        for index, array in enumerate(arrays):
            result = markers.mark(array, "out", index, riders if index < _MARKERS_WITH_RIDERS else ())
            marked.setdefault(id(array), result)
        shared = set() if out is arrays[0] else {*map(id, given), *map(id, dicts_in(given))}
        return markers.hand_on(out, lambda array: marked.get(id(array), array), shared)
