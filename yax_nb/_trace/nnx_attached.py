"""Edits that travel with an NNX model, so that calling the model is calling the edited computation."""

from collections.abc import Sequence
from typing import Any

from flax import nnx

from yax_nb._errors import EditError
from yax_nb._trace import nnx_graph
from yax_nb._trace.actions import Edit
from yax_nb._trace.hosts import Birthplace
from yax_nb._trace.nnx import Tag, method_caller, retag, tag_of
from yax_nb._trace.program import Program
from yax_nb._trace.recorder import Recorder
from yax_nb._trace.recording import Recording
from yax_nb._tree.symbols import KeyPath


class Attachment:
    def __init__(self, recording: Recording, methods: set[tuple[KeyPath, str | None]], entry: str | None) -> None:
        """`methods` were traced (None: any of that module). If `entry` is given, the edits fit no other call."""
        self.recording, self.edits, self.methods, self.entry = recording, recording.program.edits, methods, entry
        self._programs: dict[Any, Program] = {}

    def __deepcopy__(self, memo: Any) -> "Attachment":
        return self

    def program(self, path: KeyPath, method: str, active: Recorder | None) -> Program | None:
        """What to run in place of the method. None if the method itself is right."""
        in_force = [edit for layer in active.open.layers for edit in layer.edits] if active else []
        pending = tuple(edit for edit in self.edits if edit not in in_force)
        # Other methods stay plain Python, which may branch on values. The modules that they call come here.
        if not pending or not (method == "__call__" or {(path, method), (path, None)} & self.methods):
            return None
        if self.entry is not None and (path, method) != ((), self.entry):
            raise EditError(
                f"This model's edits single out some calls of a module, or take extra inputs, so they fit "
                f"`model.{self.entry}` alone. Trace the call that you need, and edit that."
            )
        program = Program(method_caller(method), pending, self)
        if (path, method) == ((), getattr(self.recording.program.fn, "method", None)):
            program.like = self.recording
        return self._programs.setdefault((method, pending, program.like), program)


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
