"""`%yax save` and `%yax load`: which Mox and which weights a line means.

The trap in a notebook is to save a result's initial weights while the trained ones lie in another variable. So a `save`
that names no weights is refused if the notebook seems to have such a variable.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from yax_nb._errors import YaxError
from yax_nb._files import places
from yax_nb._files.loading import load
from yax_nb._files.saving import save
from yax_nb._frameworks import paths
from yax_nb._magics.cell.result import Loaded
from yax_nb._magics.following import trained
from yax_nb._magics.following.core import CallArguments
from yax_nb._magics.following.subject import Look, Subject, listed
from yax_nb._magics.parsing.namespace import Namespace
from yax_nb._magics.script import new_name
from yax_nb._rewrites.grouping.group import has_only_groups
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Mox
from yax_nb._views.rows import counted
from yax_nb._weights.migration import is_weights, places_of_weights

Options = Mapping[str, str | None]


def save_folder(
    folder: str, mox: Mox, look: Look, weights: str, options: Options, namespace: Namespace
) -> tuple[Path, str]:
    """Saves `mox`, and returns the path with a sentence on what is in it. `weights` is the Python after the folder."""
    if not mox.edits:
        raise YaxError(f"{look.about} has no edits. Name a Mox or a `%%yax` result: `%yax save -m tuned {folder}`.")
    command = " ".join(["%yax save", *(f"{name} {value or ''}".strip() for name, value in options.items())])
    if weights:
        given, what = namespace.value_of(weights), f"`{weights}`"
    else:
        given, what = _default_weights(folder, mox, look.subject, command, namespace)
    format: Any = (options.get("--format") or "yax").lower()  # `save` checks it
    values = {name: namespace.value_of(text) for name in ("names", "rest") if (text := options.get(f"--{name}"))}
    path = save(folder, mox, given, format=format, overwrite="--overwrite" in options, **values)
    return path, f"Saved {counted(len(mox.edits), 'edit')} and {what}."


def _default_weights(folder: str, mox: Mox, subject: Subject, command: str, namespace: Namespace) -> tuple[Any, str]:
    """Returns the subject's own weights and what to call them. Raises if the user is likely to mean others."""
    if folder in namespace.names and is_weights(namespace.names[folder]):
        raise YaxError(
            f"`{folder}` holds weights, and the folder comes before them: `{command} FOLDER {folder}`. For a folder "
            f"of that name, write `./{folder}`."
        )
    own = _own_weights(subject)
    is_untrained = own is None or trained.is_untrained(own, mox)
    if is_untrained and (others := trained.names_in(namespace, mox)):
        raise YaxError(
            f"{listed(others)} may hold the weights that you trained, and this line would not save those. Name the "
            f"ones that you mean after the folder: `{command} {folder!r} {others[0]}`."
        )
    if own is None:
        return None, "no weights. To save some, name them after the folder"
    if is_untrained:
        return own, "its own weights, which have not been trained here. To save others, name them after the folder"
    return own, "its own weights"


def load_folder(folder: str, look: Look, weights: str, options: Options, namespace: Namespace) -> Loaded:
    """Loads a folder onto the look's Mox, over the weights that the Python in `weights` gives, or over its own."""
    subject = look.subject
    typed = {name: text for name in ("functions", "names") if (text := options.get(f"--{name}"))}
    if not has_only_groups(subject.mox):
        raise YaxError(
            f"{look.about} has edits already, and the saved ones would come on top. Load onto the original: "
            f"`%yax trace {subject.origin or 'model.apply(variables, x)'}`, and then `%yax load` with no `-m`."
        )
    given = namespace.value_of(weights) if weights else _own_weights(subject)
    edited, loaded = load(
        folder, subject.mox, given, **{name: namespace.value_of(text) for name, text in typed.items()}
    )
    what = "no weights" if loaded is None else "their weights"
    summary = f"Loaded {counted(len(edited.edits), 'edit')} and {what} from {folder}, onto {look.about}."
    return Loaded(edited, loaded, _with_loaded(subject, edited, loaded, folder, typed), folder, summary)


def _with_loaded(subject: Subject, edited: Mox, loaded: Any, folder: str, typed: Mapping[str, str]) -> Subject:
    """Returns the subject that runs `edited` on the loaded weights and the call's other arguments, if it can run."""
    recording = recording_of(edited)
    needs_more = any(plan.mirrors or plan.extra_inputs for plan in recording.program.plans)
    if subject.call is None or loaded is None or needs_more:
        return replace(subject, mox=edited, call=None)
    parts = dict(places.parts_of(loaded, recording))
    call = CallArguments(*paths.rewrite_call(subject.call.by_key, parts))
    # The script makes the same call of `load`. It can run the result only if the weights are one argument.
    (key, *below), mox, name = next(iter(parts)), new_name("loaded"), new_name("loaded_weights")
    texts = [
        repr(folder),
        subject.script.mox,
        subject.script.arguments.get(key),
        *(f"{keyword}={text}" for keyword, text in typed.items()),
    ]
    script = subject.script.then(f"{mox}, {name} = yax.load({', '.join(filter(None, texts))})")
    is_one_argument = len(parts) == 1 and not below
    script = replace(script, mox=mox, arguments={**script.arguments, key: name}, can_run=is_one_argument)
    original = subject.original_of(call)
    return replace(subject, mox=edited, call=call.in_own_containers(), script=script, original=original)


def _own_weights(subject: Subject) -> Any:
    """Returns the weights among its arguments, if they are real.

    Statistics that are passed apart join them in a tuple.
    """
    if subject.obstacle():
        return None
    arguments, recording = subject.arguments().by_key, recording_of(subject.mox)
    found = places_of_weights(arguments, recording)
    outermost = [place for place in found if not any(place[:length] in found for length in range(len(place)))]
    if len(outermost) > 1:
        raise YaxError("Several arguments of this call hold weights. Name the ones that you mean after the folder.")
    parts = tuple(paths.read(arguments, place) for place in (*outermost, *places.state_places(recording)))
    return parts if len(parts) > 1 else next(iter(parts), None)
