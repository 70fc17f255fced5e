"""What the recorder notes about a call."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from yax_nb._trace.actions import Action, Edit, Entry, Name
from yax_nb._trace.callsites import Line
from yax_nb._trace.hosts import Held, Model
from yax_nb._trace.pytrees import Outline
from yax_nb._tree.symbols import KeyPath

MADE = -1  # in place of an index: the call made this variable, as `init` and `sow` do


@dataclass(eq=False, slots=True)
class Frame:
    """One call, noted while tracing. It holds nothing of the running trace."""

    kind: str  # module, function, root; edit and original only say who wrote the equations in them
    parent: "Frame | None"
    names: tuple[Name, ...]  # one for each layer
    path: KeyPath = ()
    added: Edit | None = None
    floors: tuple[int, ...] = ()  # for each layer, how many of its edits concerned what this call has replaced
    applied: tuple[Entry, ...] = ()  # the instance edits at and above it
    inherited: tuple[Action, ...] = ()  # the actions above it that descend
    depth: int = 0
    label: str | None = None
    function: Any = None
    line: Line | None = None
    hits: tuple[Entry, ...] = ()
    is_view: bool = False  # returns its argument in another precision
    takes: Outline | None = None
    statics: Sequence[Any] = ()  # the leaves of its arguments, with None for an array
    gives: Outline | None = None
    results: int = 0
    # The rest concerns modules.
    module_ty: type | None = None
    method: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict)
    rngs: tuple[str, ...] = ()
    helper: bool = False
    initializes: bool = False
    model: Model | None = None
    top: "Frame | None" = None  # the outermost call of its model
    # Variables, each with its index among the traced call's arrays, or None if it rides on a marker.
    carried: Sequence[tuple[Held, int | None]] = ()

    def lineage(self) -> Iterator["Frame"]:
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent
