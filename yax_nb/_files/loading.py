"""`load`: makes the edits of a folder on a trace, and lays its arrays over the migrated weights.

Either format is first turned into an edited Mox and `_SavedWeights`. From there on the steps are the same. A file may
hold only a part of the weights, such as the adapters, and `migrate` gives the rest.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from yax_nb._edit.replaying import replay
from yax_nb._errors import EditError, YaxError, warn
from yax_nb._files import edits, folders, places, tensors
from yax_nb._files.documents import damaged
from yax_nb._files.peft.naming import Names
from yax_nb._files.peft.reading import from_peft
from yax_nb._files.saving import VERSION, inner_edits
from yax_nb._files.values import ARRAYS
from yax_nb._frameworks import paths
from yax_nb._frameworks.pytrees import PyTree
from yax_nb._frameworks.registry import is_state
from yax_nb._rewrites.grouping.group import has_only_groups
from yax_nb._trace.arguments import take_call
from yax_nb._trace.provenance import LOADED
from yax_nb._trace.recording import Recording, recording_of
from yax_nb._tree.nodes import Mox
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import KeyPath, path_text
from yax_nb._weights.locating import shapes_at, weight_places
from yax_nb._weights.migration import migrate


class _SavedWeights(NamedTuple):
    """The weights of a folder, in either format."""

    shapes: Mapping[str, tuple[int, ...]]  # of each saved weight, by its name
    read: Callable[[str], Any]  # gives an array by its name, and may do so only once
    named: Callable[[KeyPath, Any, Any], dict[str, KeyPath]]  # as `places.named`


@takes_results
def load(
    folder: str | os.PathLike[str],
    mox: Mox,
    weights: PyTree = None,
    *,
    functions: Mapping[str, Any] | None = None,
    names: Names = None,
) -> tuple[Mox, Any]:
    """Makes the saved edits on `mox`, migrates its `weights`, and lays the saved arrays over them. Returns both.

    `weights` may be left out if the folder has all of them, or none. Your own functions and classes are saved as
    names, and looked up in `functions` alone.

    A folder that Hugging Face PEFT wrote loads too. `names` is then as for `save`. Without it, a layer's name may
    differ from PyTorch's by a prefix.

    `mox` has no edits but for groups. Where the call takes statistics as an argument of their own, `weights` is a
    tuple of both arguments, and a tuple comes back.

    >>> def double(f, x):
    ...     return 2 * f(x)
    >>> folder = yax.save("doubled", yax.sub("(//Dense)[last()]", yax.wrap(double), mox), variables)
    >>> edited, weights = yax.load(folder, mox, functions={"double": double})
    >>> bool(jnp.allclose(edited(weights, x), 2 * mox(variables, x)))
    True
    """
    source = folders.path_of(folder)
    if not has_only_groups(mox):
        raise EditError("This Mox has edits already, and the saved ones would come on top. Pass the unedited trace.")
    if not isinstance(functions, Mapping | None):
        raise YaxError(f"`functions` is a dict such as `{{'double': double}}`, not {type(functions).__name__}.")
    with folders.opened(source) as (format, document, arrays):
        if format == "yax" and names is not None:
            raise YaxError(f"`names` is for a folder of PEFT's, and {source} is in our own format. Leave it out.")
        if format == "yax":
            edited, stored = _from_yax(source, document, arrays, mox, {} if functions is None else functions)
        else:
            edited, stored = _from_peft(document, arrays, mox, names)
        if weights is None and not stored.shapes:
            return edited, None
        if weights is None:
            weights = _blank(source, stored, edited, mox)
        return edited, _overlaid(source, stored, edited, mox, weights)


def _require_version(file: Path, document: Mapping[str, Any]) -> None:
    version = document.get("yax_format")
    if type(version) is not int or version < 1:
        raise YaxError(f"{file} has no format version, so `save` did not write it. Pass a folder that it did.")
    if version > VERSION:
        raise YaxError(f"{file} has format version {version}, and this release reads up to {VERSION}. {edits.UPGRADE}")


def _from_yax(
    folder: Path, document: Mapping[str, Any], arrays: tensors.TensorFile, mox: Mox, functions: Mapping[str, Any]
) -> tuple[Mox, _SavedWeights]:
    """Checks a save in our own format, and replays its edits on `mox`."""
    file, recording = folder / "edits.json", recording_of(mox)
    _require_version(file, document)
    if arrays.metadata.get("id", "") != document.get("id"):
        raise YaxError(f"The two files in {folder} come from different saves. Copy or save the folder again.")
    _require_same_model(file, document, recording)
    meshes = (each.mesh for each in recording.signature.shardings if isinstance(each, jax.NamedSharding))
    records = edits.read(file, document, arrays, {**edits.functions_in(mox.edits), **functions}, next(meshes, None))
    groups = {repr(edit.recipe) for edit in mox.edits}
    records = [record for record in records if repr(record.recipe) not in groups]  # those are made already
    try:
        edited = replay(records, mox)
    except (Warning, MemoryError):
        raise
    except Exception as error:
        raise EditError(
            f"The edits in {folder} cannot be made on this trace. Load them on a trace like the one that was saved, "
            f"and `replay` them from there. The cause: {error}"
        ) from error
    shapes = {name: arrays.shape(name) for name in arrays if not name.startswith(ARRAYS)}
    return edited, _SavedWeights(shapes, arrays.__getitem__, lambda *part: places.named(recording_of(edited), *part))


def _from_peft(config: dict[str, Any], arrays: tensors.TensorFile, mox: Mox, names: Names) -> tuple[Mox, _SavedWeights]:
    edited, found = from_peft(config, arrays, mox, names)
    adapters = {path_text(path): array for path, array in found.items()}

    def named(prefix: KeyPath, _: Any, below: Any) -> dict[str, KeyPath]:
        return {path_text((*prefix, *path)): path for path in below}

    return edited, _SavedWeights({name: array.shape for name, array in adapters.items()}, adapters.pop, named)


def _require_same_model(file: Path, document: Mapping[str, Any], recording: Recording) -> None:
    """Raises unless the trace has the weights and the inner edits of the model that was saved.

    A call may have several models, as a teacher and its student. One must be the same.
    """
    # All that was saved must be here, in any collection. Of what is here, only the params must be in the file.
    here = list(zip(places.models(recording), places.models(recording, only_params=False))) or [({}, {})]
    try:
        inner = list(map(str, document["inner_edits"]))
        faults = [
            places.differences(saved, everything)
            + [f"{name} is not in the file" for name in params if name not in saved]
            for saved in document["models"]
            for params, everything in here
        ]
    except (AttributeError, KeyError, TypeError) as error:
        raise damaged(file, f"it does not describe a model ({error})") from None
    if inner != inner_edits(recording):
        raise EditError(
            f"The function that was saved called a model with the edits {inner}, and this one calls one with "
            f"{inner_edits(recording)}. Trace the same model as then."
        )
    if closest := min(faults, key=len, default=None):
        raise _other_model(file.parent, closest)


def _other_model(folder: Path, faults: list[str]) -> EditError:
    return EditError(
        f"{folder} was saved from another model:{places.listed(faults)}"
        "Pass a trace of the model that was saved, and all of its weights: several arguments in a tuple."
    )


def _blank(folder: Path, stored: _SavedWeights, edited: Mox, mox: Mox) -> Any:
    """Returns abstract weights to load into, for a caller who gave none. Raises unless the file can fill them all.

    They have the shapes and shardings that `mox` was traced with.
    """
    recording = recording_of(edited)
    before, after = (places.arguments_of(recording_of(each).signature) for each in (mox, edited))
    # Collect places, outermost first, whose weights are all in the file, until they account for the whole file.
    found: dict[KeyPath, set[str]] = {}
    for place in sorted([*weight_places(recording), *places.state_places(recording)], key=len) or [(0,)]:
        wanted = set(stored.named(place, paths.read(after, place), shapes_at(recording.signature, place)))
        if wanted <= stored.shapes.keys() and all(map(wanted.isdisjoint, found.values())):
            found[place] = wanted
        if found and set[str]().union(*found.values()) == stored.shapes.keys():
            parts = tuple(paths.read(before, place) for place in found)
            return parts if len(parts) > 1 else parts[0]
    raise EditError(
        f"{folder} holds only a part of the weights. Pass the model's own for the rest: `load(folder, mox, weights)`."
    )


def _overlaid(folder: Path, stored: _SavedWeights, edited: Mox, mox: Mox, weights: Any) -> Any:
    """Returns `weights` migrated to `edited`, with the saved arrays in their places."""
    recording, provenance = recording_of(edited), recording_of(edited).program.provenance
    # Migrate the given weights, and check that each saved array has a place of its shape among them.
    is_several = type(weights) is tuple and len(places.parts_of(weights, recording_of(mox))) > 1
    parts = [
        part if is_state(part) else migrate(edited, part, since=mox) for part in (weights if is_several else (weights,))
    ]
    signature, arrays, _ = take_call(tuple(parts), {})
    slots = _slots(stored, parts, signature.paths, recording)
    del parts, _  # so that each new weight is freed as the saved one takes its place
    if faults := places.differences(stored.shapes, {name: arrays[slot].shape for name, (slot, _) in slots.items()}):
        raise _other_model(folder, faults)
    # Warn of the weights that the edits have added, and that neither the file nor the caller gave values.
    new = places.initialised(recording)
    unsaved = ((slot, path) for name, (slot, path) in slots.items() if name not in stored.shapes and path in new)
    if fresh := [path_text(path[1:]) for slot, path in unsaved if provenance.came_from(path, arrays[slot])]:
        warn(
            f"{folder} does not hold these weights of the edits, so they are untrained:{places.listed(fresh)}"
            "Pass them to `save`. For new ones with no warning: `edited, _ = load(folder, mox)`, and then `migrate`."
        )
    # Swap in the saved arrays one at a time, each sharded like the one that it replaces.
    for name in stored.shapes:
        slot, path = slots[name]
        sharding = signature.shardings[slot] if getattr(arrays[slot], "committed", True) else None
        arrays[slot] = None
        arrays[slot] = tensors.placed(stored.read(name), sharding)
        provenance.note(LOADED, [(path, arrays[slot])])
    # If the file held only a part, a later `save` must hold that part too: see `places.irreplaceable`.
    passing = places.passing(recording)
    is_part = any(name not in stored.shapes and path not in passing for name, (_, path) in slots.items())
    laid_over = {slots[name][1] for name in stored.shapes if is_part}
    provenance.loaded_edits.update({edit.token: laid_over for edit in edited.edits[len(mox.edits) :] if stored.shapes})
    loaded = signature.fill(arrays)[0]
    return tuple(loaded) if is_several else loaded[0]


def _slots(
    stored: _SavedWeights, parts: Sequence[Any], flat: Sequence[KeyPath], recording: Recording
) -> dict[str, tuple[int, KeyPath]]:
    """Returns, by its name in a file, each array's index in `flat` and its path among the arguments of the traced call.

    `flat` has the paths of all arrays in `parts`, each beginning with the index of its part.
    """
    slots: dict[str, tuple[int, KeyPath]] = {}
    for index, part in enumerate(parts):
        ((prefix, _),) = places.parts_of(part, recording)
        own = {path[1:]: slot for slot, path in enumerate(flat) if path[0] == index}
        slots |= {name: (own[path], (*prefix, *path)) for name, path in stored.named(prefix, part, own).items()}
    return slots
