"""Edits that travel with an NNX model, so that calling the model is calling the edited computation."""

from collections.abc import Sequence
from typing import Any

from flax import nnx

from yax_nb._errors import EditError, warn
from yax_nb._trace import nnx_graph
from yax_nb._trace.actions import Edit
from yax_nb._trace.frames import Frame
from yax_nb._trace.hosts import Birthplace
from yax_nb._trace.nnx import Tag, method_caller, retag, tag_of
from yax_nb._trace.program import Program
from yax_nb._trace.pytrees import flatten, is_array
from yax_nb._trace.recorder import Recorder
from yax_nb._trace.recording import Recording
from yax_nb._tree.symbols import KeyPath, path_text


class Attachment:
    """The edits of `recording`, for the model that made the calls `frames`."""

    def __init__(self, recording: Recording, frames: Sequence[Frame], entry: str | None) -> None:
        """If `entry` is given, the edits fit no other call than that method of the whole model."""
        self.recording, self.edits, self.entry = recording, recording.program.edits, entry
        anchors = {anchor.name for edit in self.edits for anchor in edit.actions}
        self._traced = {(frame.path, frame.method) for frame in frames}
        self._edited_whole = {frame.path for frame in frames if frame.applied}
        self._edited_methods = {frame.path: frame.method for frame in frames if frame.names[0].general in anchors}
        self._programs: dict[Any, Program] = {}

    def __deepcopy__(self, memo: Any) -> "Attachment":
        return self

    def program(self, path: KeyPath, method: str, active: Recorder | None, given: Any) -> Program | None:
        """What to run in place of the method, which is `given` some arguments. None if the method is right."""
        in_force = [edit for layer in active.open.layers for edit in layer.edits] if active else []
        pending = tuple(edit for edit in self.edits if edit not in in_force)
        if not pending:
            return None
        is_traced = (path, method) in self._traced
        if not is_traced and path in self._edited_methods and any(map(is_array, flatten(given)[0])):
            warn(
                f"`{self._edited_methods[path]}` of {path_text(path) or 'this model'} is edited, but `{method}` was "
                "not traced, and runs without those edits. Trace a function that calls both, and edit that."
            )
        # Other methods stay plain Python, which may branch on values. The modules that they call come here.
        if not (is_traced or method == "__call__" or path in self._edited_whole):
            return None
        if self.entry is not None and (path, method) != ((), self.entry):
            raise EditError(
                f"This model's edits single out some calls of a module, or take extra inputs, so they fit "
                f"`model.{self.entry}` alone. Trace the call that you need, and edit that."
            )
        if (key := (method, pending, not path)) not in self._programs:
            program = Program(method_caller(method), pending, self)
            if not path and method == getattr(self.recording.program.fn, "method", None):
                program.like = self.recording
            self._programs[key] = program
        return self._programs[key]


def attach(model: Any, attachment: Attachment, family: Any) -> None:
    """Changes `model`, which must be a copy of ours. The edits that its parts carry already stay."""
    for path, module in list(nnx_graph.nodes(model, nnx.Module)):
        places = (Birthplace(attachment, family, path), *_others(module, attachment.edits))
        retag(module, Tag(None, path, places))


def detach(model: Any, edits: Sequence[Edit]) -> None:
    """Undoes `attach`."""
    for path, module in list(nnx_graph.nodes(model, nnx.Module)):
        places = _others(module, edits)
        retag(module, Tag(None, path, places) if places else None)


def carried_edits(model: Any) -> set[Edit]:
    places = (place for _, module in nnx_graph.nodes(model, nnx.Module) for place in _others(module, ()))
    return {edit for place in places for edit in place.attachment.edits}


def _others(module: Any, edits: Sequence[Edit]) -> tuple[Birthplace, ...]:
    places = tag.birthplaces if (tag := tag_of(module)) else ()
    return tuple(place for place in places if not set(place.attachment.edits) <= set(edits))
