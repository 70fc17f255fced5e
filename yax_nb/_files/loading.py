"""`load`."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from yax_nb._edit.plan import plans_of
from yax_nb._edit.replaying import replay
from yax_nb._errors import EditError, YaxError, warn
from yax_nb._files import edits, folders, places, tensors
from yax_nb._files.documents import damaged
from yax_nb._files.peft import from_peft
from yax_nb._files.saving import VERSION, inner_edits, prefix_in
from yax_nb._files.values import ARRAYS
from yax_nb._frameworks import paths
from yax_nb._frameworks.pytrees import PyTree
from yax_nb._trace.arguments import take_call
from yax_nb._trace.recording import Recording, recording_of
from yax_nb._tree.nodes import Mox
from yax_nb._tree.symbols import KeyPath, path_text, starts_with
from yax_nb._weights.locating import shapes_at, weight_places
from yax_nb._weights.migration import migrate


class _Stored(NamedTuple):
    shapes: Mapping[str, tuple[int, ...]]
    read: Callable[[str], Any]
    named: Callable[[KeyPath, Any, Any], dict[str, KeyPath]]  # as `places.named`


def load(
    folder: str | os.PathLike[str], mox: Mox, weights: PyTree = None, *, functions: Mapping[str, Any] | None = None
) -> tuple[Mox, Any]:
    """Makes the saved edits on `mox`, migrates its `weights`, and lays the saved arrays over them. Returns both.

    `weights` may be left out if the folder has all of them, or none. Your own functions and classes are saved as
    names, and looked up in `functions` alone. A folder that Hugging Face PEFT wrote loads too.

    >>> def double(f, x):
    ...     return 2 * f(x)
    >>> folder = yax.save("doubled", yax.sub("(//Dense)[last()]", yax.wrap(double), mox), variables)
    >>> edited, weights = yax.load(folder, mox, functions={"double": double})
    >>> bool(jnp.allclose(edited(weights, x), 2 * mox(variables, x)))
    True
    """
    source = folders.path_of(folder)
    if plans_of(recording_of(mox)):
        raise EditError("This Mox has edits already, and the saved ones would come on top. Pass the unedited trace.")
    if not isinstance(functions, Mapping | None):
        raise YaxError(f"`functions` is a dict such as `{{'double': double}}`, not {type(functions).__name__}.")
    with folders.opened(source) as (format, document, file):
        if format == "yax":
            _require_version(source / "edits.json", document)
        with tensors.opened(file) as arrays:
            if format == "yax":
                edited, stored = _from_yax(source, document, arrays, mox, {} if functions is None else functions)
            else:
                edited, stored = _from_peft(document, arrays, mox)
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
        raise YaxError(
            f"{file} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade: `pip install -U yax_nb`."
        )


def _from_yax(
    folder: Path, document: Mapping[str, Any], arrays: tensors.Tensors, mox: Mox, functions: Mapping[str, Any]
) -> tuple[Mox, _Stored]:
    file, recording = folder / "edits.json", recording_of(mox)
    if arrays.metadata.get("id", "") != document.get("id"):
        raise YaxError(f"The two files in {folder} come from different saves. Copy or save the folder again.")
    _require_same_model(file, document, recording)
    meshes = (each.mesh for each in recording.signature.shardings if isinstance(each, jax.NamedSharding))
    records = edits.read(file, document, arrays, functions, next(meshes, None))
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
    return edited, _Stored(shapes, arrays.__getitem__, lambda *part: places.named(recording_of(edited), *part))


def _from_peft(config: dict[str, Any], arrays: tensors.Tensors, mox: Mox) -> tuple[Mox, _Stored]:
    edited, found = from_peft(config, arrays, mox)
    adapters = {path_text(path): array for path, array in found.items()}

    def named(prefix: KeyPath, _: Any, below: Any) -> dict[str, KeyPath]:
        return {path_text((*prefix, *path)): path for path in below}

    return edited, _Stored({name: array.shape for name, array in adapters.items()}, adapters.pop, named)


def _require_same_model(file: Path, document: Mapping[str, Any], recording: Recording) -> None:
    """A call may have several models, as a teacher and its student. One must be the same."""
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
        "Pass a trace of the model that was saved, and all of its weights."
    )


def _blank(folder: Path, stored: _Stored, edited: Mox, mox: Mox) -> Any:
    """The shapes and shardings that `mox` was traced with, of the argument that the file has all of."""
    recording = recording_of(edited)
    before, after = (places.arguments_of(recording_of(each).signature) for each in (mox, edited))
    for place in sorted(weight_places(recording), key=len) or [(0,)]:
        wanted = stored.named(place, paths.read(after, place), shapes_at(recording.signature, place))
        if wanted.keys() == stored.shapes.keys():
            return paths.read(before, place)
    raise EditError(
        f"{folder} holds only a part of the weights. Pass the model's own for the rest: `load(folder, mox, weights)`."
    )


def _overlaid(folder: Path, stored: _Stored, edited: Mox, mox: Mox, weights: Any) -> Any:
    recording = recording_of(edited)
    migrated = migrate(edited, weights, since=mox)
    prefix = prefix_in(migrated, recording)
    signature, arrays, _ = take_call((migrated,), {})
    slots = {path[1:]: slot for slot, path in enumerate(signature.paths)}
    names = stored.named(prefix, migrated, slots)
    del migrated, _  # so that each new weight is freed as the saved one takes its place
    if faults := places.differences(stored.shapes, {name: arrays[slots[path]].shape for name, path in names.items()}):
        raise _other_model(folder, faults)
    new = _new_weights(recording)
    unsaved = (path for name, path in names.items() if name not in stored.shapes and (*prefix, *path) in new)
    if fresh := [path_text(path) for path in unsaved if not isinstance(arrays[slots[path]], jax.ShapeDtypeStruct)]:
        warn(
            f"{folder} does not hold these weights of the edits, so they are untrained:{places.listed(fresh)}"
            "Pass them to `save`. For new ones with no warning: `edited, _ = load(folder, mox)`, and then `migrate`."
        )
    for name in stored.shapes:
        slot = slots[names[name]]
        sharding = signature.shardings[slot] if getattr(arrays[slot], "committed", True) else None
        arrays[slot] = None
        arrays[slot] = tensors.placed(stored.read(name), sharding)
    return signature.fill(arrays)[0][0]


def _new_weights(recording: Recording) -> set[KeyPath]:
    """Those that `migrate` initialises, and that training would have changed."""
    added = {path for plan in plans_of(recording) for fresh in plan.fresh for path in fresh.paths}
    passing = [
        each.argument for each in recording.mox._held() if each.argument and each.collection in ("rngs", "cache")
    ]
    return {
        path
        for path in recording.signature.paths
        if any(path[:length] in added for length in range(len(path) + 1))
        and not any(starts_with(path, each) for each in passing)
    }
