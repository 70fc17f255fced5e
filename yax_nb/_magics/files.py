"""`%yax save` and `%yax load`: which weights a line means."""

from pathlib import Path
from typing import Any

from yax_nb._errors import YaxError
from yax_nb._files.loading import load
from yax_nb._files.saving import save
from yax_nb._frameworks import paths
from yax_nb._magics.scope import Scope
from yax_nb._magics.subject import Look, Subject
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Mox
from yax_nb._weights.locating import weight_places
from yax_nb._weights.migration import is_weights


def save_folder(folder: str, look: Look, weights: str, scope: Scope) -> tuple[Path, str]:
    """The path, and a sentence on what is in it: a result's own weights are not those that were trained apart."""
    mox = look.subject.mox
    if not mox.edits:
        raise YaxError(f"{look.about} has no edits. Name a Mox or a `%%yax` result: `%yax save -m tuned {folder}`.")
    given = scope.value_of(weights) if weights else _own_weights(look.subject)
    path, edits = save(folder, mox, given), f"{len(mox.edits)} edit{'s' * (len(mox.edits) > 1)}"
    if weights:
        return path, f"Saved {edits} and `{weights}`."
    what = "no weights" if given is None else "its own weights"
    return path, f"Saved {edits} and {what}. To save weights that you trained, name them after the folder."


def load_folder(folder: str, look: Look, weights: str, functions: str | None, scope: Scope) -> tuple[Mox, Any]:
    given = scope.value_of(weights) if weights else _own_weights(look.subject)
    return load(folder, look.subject.mox, given, functions=scope.value_of(functions) if functions else None)


def _own_weights(subject: Subject) -> Any:
    """Those among its arguments, if it has real ones."""
    if subject.obstacle():
        return None
    arguments = subject.arguments().by_key
    places = [place for place in weight_places(recording_of(subject.mox)) if is_weights(paths.read(arguments, place))]
    outermost = [place for place in places if not any(place[:length] in places for length in range(len(place)))]
    if outermost[1:]:
        raise YaxError("Several arguments of this call hold weights. Name the ones that you mean after the folder.")
    return paths.read(arguments, outermost[0]) if outermost else None
