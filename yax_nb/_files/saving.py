"""`save`: collects the edits and the weights that `load` will need, and writes them in one of two formats.

Much of this file guards against losing trained weights quietly. A save is refused if it leaves out what `load` could
not make again (`_indispensable`), or if it would replace anything but an earlier state of itself (`_loss`).
"""

import json
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax

from yax_nb._errors import EditError, YaxError
from yax_nb._files import documents, edits, folders, places, tensors
from yax_nb._files.names import text_of
from yax_nb._files.peft.config import kept_fields
from yax_nb._files.peft.naming import Names
from yax_nb._files.peft.writing import to_peft
from yax_nb._files.values import ARRAYS
from yax_nb._frameworks.objects import carried_plans
from yax_nb._frameworks.pytrees import PyTree, on_host
from yax_nb._trace.recording import Recording, recording_of
from yax_nb._tree.nodes import Mox
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import KeyPath, path_text, starts_with
from yax_nb._weights.locating import arrays_in
from yax_nb._weights.partition import join

VERSION = 1


class Contents(NamedTuple):
    """What a save is about to write."""

    format: str
    document: dict[str, Any]
    arrays: Mapping[str, Any]
    metadata: Mapping[str, str]
    is_untrained: Callable[[str], bool]  # by the name of an array


@takes_results
def save(
    folder: str | os.PathLike[str],
    edited: Mox,
    weights: PyTree = None,
    *,
    format: Literal["yax", "peft"] = "yax",
    names: Names = None,
    rest: PyTree = None,
    overwrite: bool = False,
) -> Path:
    """Writes the edits and `weights` into `folder`, for `load`, and returns its path.

    `weights` is all that `edited` takes, or the `picked` of a `split`. If that leaves out running statistics or
    weights that the edits have initialised, they are taken from `rest`, with any others there that have been trained.

    `format="peft"` writes adapters for Hugging Face PEFT. `names` takes the dotted path of a layer to its name in
    PyTorch: a dict of regular expressions and their replacements, or a function.

    An earlier save is replaced whole or not at all, and other files stay. Unless `overwrite` is set, its weights are
    replaced only by a later state of themselves.

    >>> tuned = yax.sub("//Dense", yax.lora(2), mox)
    >>> adapters, _ = yax.split("//LoRA", tuned, yax.migrate(tuned, variables))
    >>> sorted(file.name for file in yax.save("tuned", tuned, adapters).iterdir())
    ['edits.json', 'weights.safetensors']
    """
    target, recording = folders.path_of(folder), recording_of(edited)
    if format not in folders.FORMATS:
        raise YaxError(f"`format` is 'yax' or 'peft', not {format!r}.")
    if names is not None and format != "peft":
        raise YaxError('`names` gives PyTorch\'s names of the layers, so it goes with `format="peft"`.')
    if recording.foreign_plans and not edited.edits:
        raise EditError(
            "This is a trace of an edited model, and has no edits of its own. Save the Mox that `sub` gave."
        )
    if weights is None and rest is not None:
        raise EditError("`rest` goes with the weights that were picked: `save(folder, edited, picked, rest=rest)`.")
    # All is collected and checked before the folder is touched.
    arrays, labels = _located(weights, recording)
    spare, spare_labels = _located(_joined(weights, rest), recording)
    arrays |= _indispensable(arrays, spare, recording)
    for path, array in arrays.items():
        tensors.require_values(array, path_text(path[1:]))
    if format == "peft":
        contents = _for_peft(edited, arrays, spare, names)
    else:
        contents = _for_yax(recording, arrays, spare_labels | labels)
    with folders.locked(target):
        if others := [other for other in folders.formats_in(target) if other != format]:
            raise YaxError(f"{target} holds a save in the format {others[0]!r}. Give each format a folder of its own.")
        if not overwrite and (cause := _loss(target, contents)):
            raise YaxError(f"{target} {cause}. Choose another folder, or pass `overwrite=True` to replace it.")
        if format == "peft":
            contents.document.update(kept_fields(target, contents.arrays))
        folders.write(target, format, contents.document, contents.arrays, contents.metadata)
    return target


def inner_edits(recording: Recording) -> list[str]:
    """Returns as text the edits of a Mox or migrated model that the traced function calls. They are a part of it."""
    return sorted(text_of(plan.edit, None) for plan in recording.foreign_plans)


def _for_yax(recording: Recording, arrays: Mapping[KeyPath, Any], labels: Mapping[KeyPath, str]) -> Contents:
    """Returns the contents in our own format. `labels` has the name in the file for each path in `arrays`."""
    entries, held = edits.written(recording.program.plans)
    if entries["functions"]:
        recording.require_unchanged()  # a closure is named by its variables, which may have moved on
    paths = {labels[path]: path for path in arrays}
    if reserved := [name for name in paths if name.startswith(ARRAYS) or name == "__metadata__"]:
        raise EditError(f"The file keeps the name {reserved[0]} for itself. Give that weight another key.")
    if len(paths) < len(arrays):
        raise EditError("Two of these arguments have weights of the same names. Save each in a folder of its own.")
    mark = {"id": uuid.uuid4().hex}  # in both files, to tell that they belong together
    document = {
        "yax_format": VERSION,
        **mark,
        **entries,
        "inner_edits": inner_edits(recording),
        "models": places.models(recording),
    }
    stored = {name: arrays[path] for name, path in paths.items()} | held
    return Contents("yax", document, stored, mark, _untrained(recording, arrays, paths))


def _for_peft(edited: Mox, arrays: Mapping[KeyPath, Any], spare: Mapping[KeyPath, Any], names: Names) -> Contents:
    config, stored, paths = to_peft(edited, arrays, spare, names)
    is_untrained = _untrained(recording_of(edited), {**spare, **arrays}, paths)
    return Contents("peft", config, stored, {"format": "pt"}, is_untrained)


def _untrained(
    recording: Recording, arrays: Mapping[KeyPath, Any], paths: Mapping[str, KeyPath]
) -> Callable[[str], bool]:
    """Returns a test, by its name in the file, of whether a weight is still as it was traced, migrated or loaded."""
    provenance = recording.program.provenance
    passing, initialised = places.passing(recording), places.initialised(recording)

    def is_untrained(name: str) -> bool:
        path = paths.get(name)
        if path is None or path in passing:
            return False
        # An adapter starts with zeros, which show in any copy of it.
        return provenance.came_from(path, arrays[path]) or (path in initialised and not on_host(arrays[path]).any())

    return is_untrained


def _joined(weights: Any, rest: Any) -> Any:
    """Returns `rest` as weights. For some frameworks `split` leaves a record, which only `join` makes a model of."""
    if isinstance(rest, tuple) and type(rest) is not tuple:  # such a record is a named tuple
        return join(weights, rest)
    return rest if jax.tree.leaves(rest) else None


def _located(weights: Any, recording: Recording) -> tuple[dict[KeyPath, Any], dict[KeyPath, str]]:
    """Returns the arrays in `weights` and their names in a file, both by path among the arguments."""
    arrays: dict[KeyPath, Any] = {}
    labels: dict[KeyPath, str] = {}
    if weights is None:
        return arrays, labels
    if not arrays_in(weights, ()):
        raise EditError("`weights` holds no array. To save the edits alone, leave it out.")
    for prefix, part in places.parts_of(weights, recording):
        own = arrays_in(part, prefix)
        _require_taken(part, prefix, own, recording)
        arrays |= own
        named = places.named(recording, prefix, part, [path[len(prefix) :] for path in own])
        labels |= {(*prefix, *path): name for name, path in named.items()}
    return arrays, labels


def _require_taken(part: Any, prefix: KeyPath, arrays: Mapping[KeyPath, Any], recording: Recording) -> None:
    """Raises unless `load` could give this Mox the weights `part`, which has these `arrays` and lies at `prefix`."""
    if any(starts_with(mirror, prefix) for plan in recording.program.plans for mirror in plan.mirrors):
        raise EditError(
            "These weights come with an optimiser's state, which `load` could not migrate. Pass the params alone, "
            "and keep that state with Orbax."
        )
    known = set(recording.signature.paths)
    if unknown := [path_text(path[len(prefix) :]) for path in arrays if path not in known]:
        raise EditError(
            f"This Mox does not take these weights, so they could not be loaded:{places.listed(unknown)}"
            "Pass the Mox that they were trained with, and what `migrate` or `split` returned for it."
        )
    if carried := carried_plans(part):
        # By their text, since a cell that is run again makes the same edits as other objects.
        ours = {text_of(plan.edit, None) for plan in (*recording.program.plans, *recording.foreign_plans)}
        if any(text_of(plan.edit, None) not in ours for plan in carried):
            raise EditError("This model carries edits that this Mox lacks. Pass the Mox that it was migrated to.")


def _indispensable(
    given: Mapping[KeyPath, Any], spare: Mapping[KeyPath, Any], recording: Recording
) -> dict[KeyPath, Any]:
    """Returns the arrays of `spare` that `given` lacks, and that `load` could not make from the original weights."""
    wanted = [path for path in places.irreplaceable(recording, given) if path not in given]
    if missing := [path_text(path[1:]) or f"argument {path[0]}" for path in wanted if path not in spare]:
        raise EditError(
            "These weights leave out running statistics, or weights that were initialised or loaded with the edits, so "
            f"`load` would give another model:{places.listed(missing)}Pass what holds them too, such as the other "
            "half of `split`: `rest=rest`. Several arguments go in a tuple."
        )
    lasting = spare.keys() - given.keys() - places.passing(recording)
    trained = [path for path in spare if path in lasting and recording.program.provenance.has_moved(path, spare[path])]
    return {path: spare[path] for path in (*wanted, *trained)}


# Decides whether a save may replace the one in its folder: only a later state of the same weights may.


def _loss(folder: Path, new: Contents) -> str | None:
    """Says what writing `new` would destroy, as words that follow the folder's name. Returns None if it is safe."""
    files = folders.FORMATS[new.format]
    there = [name for name in (files.arrays, files.document) if (folder / name).exists()]
    try:
        with folders.opened(folder) as old:
            return _difference(old, new)
    except YaxError:
        if there == [files.document] and _is_lone_document(folder, files):
            return None
        return f"has {there[0]}, which is not part of a readable save and would be lost" if there else None


def _is_lone_document(folder: Path, files: folders.FileNames) -> bool:
    """Whether the folder has just the JSON of a save, with no weights under any name."""
    try:
        has_weights = (folder / files.arrays).with_suffix(".bin").exists() or any(folder.glob(".yax-saving-*"))
        return files.mark in documents.read(folder / files.document) and not has_weights
    except YaxError:
        return False


def _difference(old: folders.Opened, new: Contents) -> str | None:
    """Says why `new` is no later state of `old`, if it is not."""
    if new.format == "yax" and old.arrays.metadata.get("id", "") != old.document.get("id"):
        return "has a weights.safetensors that is not part of its save, and would be lost"
    if not old.arrays:
        return None
    if new.format == "peft" and not old.arrays.has_checksums:
        return "holds an adapter that PEFT, another program or an earlier release wrote"
    # The new document goes through JSON, so that its tuples compare as the lists that the old one has.
    if new.format == "yax" and (other := _other_subject(old.document, json.loads(json.dumps(new.document)))):
        return f"holds the weights of {other}"
    for name in old.arrays:
        if name not in new.arrays:
            return f"holds {name}, which this save lacks and would lose"
        if old.arrays.shape(name) != new.arrays[name].shape:
            return f"holds {name} in the shape {old.arrays.shape(name)}, so it is a save of other edits"
    for name in old.arrays:
        # Running a notebook again from the top must not put fresh weights over trained ones.
        if new.is_untrained(name) and old.arrays.checksum(name) != tensors.checksum(new.arrays[name]):
            return (
                f"holds other values of {name}, and the given ones have not been trained since they were traced, "
                "migrated or loaded"
            )
    return None


def _other_subject(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """Says whether two `edits.json` are of "another model" or "other edits". Returns None if of neither.

    The queries may differ, since the matches say what they selected.
    """

    def edits(document: Mapping[str, Any]) -> Any:
        entries = document.get("edits")
        return [{**entry, "query": None, "every_use": None} for entry in entries] if isinstance(entries, list) else None

    if old.get("models") != new["models"]:
        return "another model"
    if (edits(old), old.get("inner_edits")) != (edits(new), new["inner_edits"]):
        return "other edits"
    return None
