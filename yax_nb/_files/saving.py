"""`save`."""

import os
import uuid
from pathlib import Path
from typing import Any, Literal

from yax_nb._edit.plan import plans_of
from yax_nb._errors import EditError, YaxError
from yax_nb._files import edits, folders, names, places, tensors
from yax_nb._files.peft import to_peft
from yax_nb._files.values import ARRAYS
from yax_nb._frameworks.pytrees import PyTree
from yax_nb._frameworks.registry import framework_of
from yax_nb._trace.arguments import take_call
from yax_nb._trace.recording import Recording, recording_of
from yax_nb._tree.nodes import Mox
from yax_nb._tree.symbols import KeyPath, path_text, starts_with
from yax_nb._weights.locating import prefix_of, shapes_at
from yax_nb._weights.migration import edited_places

VERSION = 1


def save(
    folder: str | os.PathLike[str], edited: Mox, weights: PyTree = None, *, format: Literal["yax", "peft"] = "yax"
) -> Path:
    """Writes the edits and `weights` into `folder`, for `load`, and returns its path.

    `weights` is all that `edited` takes, or the `picked` of a `split`. An earlier save is replaced whole or not at
    all, and other files stay. `format="peft"` writes LoRA for Hugging Face PEFT.

    >>> tuned = yax.sub("//Dense", yax.lora(2), mox)
    >>> adapters, _ = yax.split("//LoRA", tuned, yax.migrate(tuned, variables))
    >>> sorted(file.name for file in yax.save("tuned", tuned, adapters).iterdir())
    ['edits.json', 'weights.safetensors']
    """
    target, recording = folders.path_of(folder), recording_of(edited)
    if format not in ("yax", "peft"):
        raise YaxError(f"`format` is 'yax' or 'peft', not {format!r}.")
    if recording.foreign_plans and not edited.edits:
        raise EditError(
            "This is a trace of an edited model, and has no edits of its own. Save the Mox that `sub` gave."
        )
    prefix, arrays = ((), {}) if weights is None else _arrays(weights, recording)
    if format == "peft":
        config, adapters = to_peft(edited, {(*prefix, *path): array for path, array in arrays.items()})
        folders.write(target, format, config, adapters, {"format": "pt"})
        return target
    entries, held = edits.written(edited.edits)
    stored = {name: arrays[path] for name, path in places.named(recording, prefix, weights, arrays).items()}
    for name in (name for name in stored if name.startswith(ARRAYS) or name == "__metadata__"):
        raise EditError(f"The file keeps the name {name} for itself. Give that weight another key.")
    mark = {"id": uuid.uuid4().hex}  # in both files, to tell that they belong together
    model = {"inner_edits": inner_edits(recording), "models": places.models(recording)}
    folders.write(target, format, {"yax_format": VERSION, **mark, **entries, **model}, stored | held, mark)
    return target


def inner_edits(recording: Recording) -> list[str]:
    """Those of a Mox or a migrated model that the traced function calls. They are a part of that function."""
    return sorted(names.text_of(plan.edit, None) for plan in recording.foreign_plans)


def prefix_in(weights: Any, recording: Recording) -> KeyPath:
    touched = (path for plan in plans_of(recording) for path in plan.touched)
    return prefix_of(weights, recording.signature, recording, [*touched, *edited_places(recording)])


def _arrays(weights: Any, recording: Recording) -> tuple[KeyPath, dict[KeyPath, Any]]:
    signature, arrays, _ = take_call((weights,), {})
    given = {path[1:]: array for path, array in zip(signature.paths, arrays)}
    if not given:
        raise EditError("`weights` holds no array. To save the edits alone, leave it out.")
    prefix = prefix_in(weights, recording)
    if any(starts_with(mirror, prefix) for plan in plans_of(recording) for mirror in plan.mirrors):
        raise EditError(
            "These weights come with an optimiser's state, which `load` could not migrate. Pass the params alone, "
            "and keep that state with Orbax."
        )
    known = shapes_at(recording.signature, prefix)
    if unknown := [path_text(path) for path in given if path not in known]:
        raise EditError(
            f"This Mox does not take these weights, so they could not be loaded:{places.listed(unknown)}"
            "Pass the Mox that they were trained with, and what `migrate` or `split` returned for it."
        )
    if framework := framework_of(weights):
        tokens = {plan.edit.token for plan in (*recording.program.plans, *recording.foreign_plans)}
        if any(plan.edit.token not in tokens for home in framework.homes(weights) for plan in home.attachment.plans):
            raise EditError("This model carries edits that this Mox lacks. Pass the Mox that it was migrated to.")
    for path, array in given.items():
        tensors.require_values(array, path_text(path))
    return prefix, given
