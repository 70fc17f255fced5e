"""Lets a model carry its edits, so that calling the model runs the edited computation.

Some frameworks' models hold their own weights, and `migrate` returns such a model. `attach` gives each of its modules a
`ModuleHome`, which points to an `AttachedEdits`. When a method of the module is called, the framework asks
`AttachedEdits.program` what to run in its place.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property
from typing import Any, Self

import jax

from yax_nb._errors import EditError, warn
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Framework, Model, ModuleHome
from yax_nb._frameworks.objects import MethodCaller, ObjectFramework, carried_plans
from yax_nb._frameworks.pytrees import flatten, is_array, is_tracer
from yax_nb._trace.frames import Plan, tokens
from yax_nb._trace.frozen import frozen_weights
from yax_nb._trace.program import Program
from yax_nb._trace.recording import Recording, recording_of
from yax_nb._trace.running.recorder import running_recorder
from yax_nb._trace.traces import Traces
from yax_nb._tree.nodes import Expr, Mox, has_backward_pass, kept_on_node, walk
from yax_nb._tree.symbols import KeyPath, path_text, starts_with


class AttachedEdits:
    """The edits of one recording, as one of its models carries them. It implements `Attachment`."""

    def __init__(self, recording: Recording, model: Model) -> None:
        self._recording, self._model, self.plans = recording, model, recording.program.plans
        self._method = getattr(recording.program.fn, "method", None)  # if the model itself was traced
        self._fits_only_that = any(plan.by_call or plan.extra_inputs for plan in self.plans)
        if self._fits_only_that and self._method is None:
            raise EditError(
                "These edits single out some calls of a module, or take extra inputs, and that holds only within "
                "the traced function. To get a model that carries them, trace the model: `make_mox(model)(x)`."
            )
        frames = [frame for frame in recording.module_frames if frame.model is model]
        anchors = {anchor.name for plan in self.plans for anchor in plan.actions}
        # Modules are known by their paths here. One is edited whole if an action rebuilds it for every method.
        self._traced = {(frame.path, frame.method) for frame in frames}
        self._edited_whole = {frame.path for frame in frames if frame.in_force.rebuilt}
        self._edited_methods = {frame.path: frame.method for frame in frames if frame.names[0].general in anchors}
        self._programs: dict[Hashable, Traces] = {}

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _attachment_at, (self._recording.mox, models_in(self._recording).index(self._model))

    def program(self, path: KeyPath, method: str, module: Any, given: Any) -> Traces | None:
        """Returns what runs this method with the edits, taking the module first. None if plain Python is right.

        `path` is where the module lies in the model, and `given` holds the arguments of the call.
        """
        # A caller may have put these edits in force already, and they must not apply twice.
        recorder = running_recorder()
        in_force = (
            tokens(plan for program in recorder.stack.open.programs for plan in program.plans) if recorder else ()
        )
        pending = tuple(plan for plan in self.plans if plan.token not in in_force)
        if not pending:
            return None
        is_traced, arrays = (path, method) in self._traced, list(filter(is_array, flatten(given)[0]))
        if not is_traced and path in self._edited_methods and arrays:
            warn(
                f"`{self._edited_methods[path]}` of {path_text(path) or 'this model'} is edited, but `{method}` was "
                "not traced, and runs without those edits. Trace a function that calls both, and edit that."
            )
        # Other methods stay plain Python, which may branch on values. The modules that they call come here. Under a
        # transform they are traced too, since a derivative rule may read a kernel after they have returned.
        needs_boundary = any(plan.forms for plan in pending) and (
            recorder is not None or (arrays and any(map(is_tracer, arrays + jax.tree.leaves(module))))
        )
        if not (is_traced or method == "__call__" or path in self._edited_whole or needs_boundary):
            return None
        is_entry = (path, method) == ((), self._method)
        if self._fits_only_that and not is_entry:
            raise EditError(
                f"This model's edits single out some calls of a module, or take extra inputs, so they fit "
                f"`model.{self._method}` alone. Trace the call that you need, and edit that."
            )
        if (key := (method, pending, not path)) not in self._programs:
            like = None if path else self._recording.mox
            self._programs[key] = Traces(Program(MethodCaller(method), pending, self), like)
        return self._programs[key]

    def owner_of(self, path: KeyPath, key: Any) -> KeyPath | None:
        """If this attribute of the module at `path` holds a kernel with a form, returns the kernel's owner."""
        return self._owners.get((*path, key))

    def kernels_below(self, path: KeyPath) -> list[KeyPath]:
        """Returns the attributes at and below `path` that hold such kernels, by their paths from there."""
        return [each[len(path) :] for each in self._owners if starts_with(each, path)]

    @cached_property
    def _owners(self) -> dict[KeyPath, KeyPath]:
        """Maps each attribute that holds a kernel with a form to the innermost module that has all its arrays.

        A kernel may lie in a list or a dict, so its attribute is the key after its innermost module's path.
        """
        framework, arguments = self._model.framework, self._recording.signature.abstract()
        root = paths.read({**dict(enumerate(arguments[0])), **arguments[1]}, self._model.location or ())
        family, owners, places = ((), self._model.title), dict[KeyPath, KeyPath](), _places(framework, root)
        forms = (form for plan in self.plans for form in plan.forms if not form.scopes)
        for form in (form for form in forms if any(each == family for each, _ in form.kernel.calls)):
            first, *known = form.kernel.paths
            for path in places.get(id(paths.read(root, first)), ()):
                length = max(n for n in range(len(path)) if framework.is_module(paths.read(root, path[:n])))
                owner, home = owners.get(path[: length + 1], path[:length]), form.home(path if path in known else first)
                # Several forms may have their arrays in several modules, so take the longest common prefix.
                owners[path[: length + 1]] = max(owner[:n] for n in range(len(owner) + 1) if owner[:n] == home[:n])
        return owners

    def running(self, fn: Callable[..., Any]) -> Traces:
        """Returns `fn`, which takes a module first, with the edits in force."""
        return self._programs.setdefault(fn, Traces(Program(fn, self.plans, self)))


def _places(framework: Framework, root: Any) -> dict[int, list[KeyPath]]:
    """Returns all paths to each part of a model, by its id. A tied variable has several."""
    places, pending = defaultdict(list), list[tuple[KeyPath, Any]]([((), root)])
    for path, part in pending:
        places[id(part)].append(path)
        if len(places[id(part)]) == 1:
            pending += [((*path, key), child) for key, child in framework.children(part) or ()]
    return places


@kept_on_node
def _attachments(mox: Expr) -> Callable[[int], AttachedEdits]:
    """Returns a cache of a Mox's attachments. All results of `migrate` share them, and so one pytree structure."""
    recording = recording_of(mox)
    return cache(lambda index: AttachedEdits(recording, models_in(recording)[index]))


def _attachment_at(mox: Mox, index: int) -> AttachedEdits:
    """Returns the attachment of the model that has this index among those of the trace."""
    return _attachments(mox)(index)


def models_in(recording: Recording) -> list[Model]:
    """Returns the models that the recording calls, in the order of their first calls."""
    return list({frame.model: None for frame in recording.module_frames})


def attach(root: Any, framework: ObjectFramework, model: Model, recording: Recording) -> Any:
    """Returns a copy of `root` that computes what `model` does in the recording. Edits that its parts carry stay."""
    plans = recording.program.plans
    recording.require_known(carried_plans(root))
    if not plans:
        return root
    attachment, family = _attachment_at(recording.mox, models_in(recording).index(model)), ((), model.title)
    root = framework.rehome(root, lambda path, old: (ModuleHome(attachment, family, path), *_others(old, plans)))
    if not has_backward_pass(recording.mox):  # or an optimiser among the arguments expects the params as they are
        location = model.location or ()
        places = (weight.argument or () for weight in frozen_weights(walk(recording.mox)).values())
        framework.set_frozen(root, {place[len(location) :] for place in places if starts_with(place, location)})
    return root


def detach(root: Any, framework: ObjectFramework, recording: Recording) -> Any:
    """Undoes `attach`."""
    recording.require_known(carried_plans(root))
    root = framework.rehome(root, lambda _, old: _others(old, recording.program.plans))
    framework.set_frozen(root, set())
    return root


def _others(homes: tuple[ModuleHome, ...], plans: Sequence[Plan]) -> tuple[ModuleHome, ...]:
    """Returns the homes whose attachments have some edit that is not among `plans`."""
    return tuple(home for home in homes if not tokens(home.attachment.plans) <= tokens(plans))
