"""Decides whether a save may replace the one in its folder: only a later state of the same weights may."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from yax_nb._errors import YaxError
from yax_nb._files import documents, folders, tensors


class Contents(NamedTuple):
    """What a save is about to write."""

    format: str
    document: dict[str, Any]
    arrays: Mapping[str, Any]
    metadata: Mapping[str, str]
    is_untrained: Callable[[str], bool]  # by the name of an array


def require_nothing_lost(folder: Path, new: Contents) -> None:
    if cause := _loss(folder, new):
        raise YaxError(f"{folder} {cause}. Choose another folder, or pass `overwrite=True` to replace it.")


def _loss(folder: Path, new: Contents) -> str | None:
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
    if new.format == "yax" and (other := _other_subject(old.document, json.loads(json.dumps(new.document)))):
        return f"holds the weights of {other}"
    for name in old.arrays:
        if name not in new.arrays:
            return f"holds {name}, which this save lacks and would lose"
        if old.arrays.shape(name) != new.arrays[name].shape:
            return f"holds {name} in the shape {old.arrays.shape(name)}, so it is a save of other edits"
    for name in old.arrays:
        if new.is_untrained(name) and old.arrays.checksum(name) != tensors.checksum(new.arrays[name]):
            return (
                f"holds other values of {name}, and the given ones have not been trained since they were traced, "
                "migrated or loaded"
            )
    return None


def _other_subject(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """Compares two `edits.json`. The queries may differ, since the matches say what they selected."""

    def edits(document: Mapping[str, Any]) -> Any:
        entries = document.get("edits")
        return [{**entry, "query": None, "every_use": None} for entry in entries] if isinstance(entries, list) else None

    if old.get("models") != new["models"]:
        return "another model"
    if (edits(old), old.get("inner_edits")) != (edits(new), new["inner_edits"]):
        return "other edits"
    return None
