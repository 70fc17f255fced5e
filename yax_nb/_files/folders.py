"""A folder with a JSON file and its arrays, which are replaced together while other files stay.

Renaming the JSON file is the one step that commits. The new arrays wait beside it under a name that is made from
its content, and a reader looks there first. So whenever a save is killed, the folder holds one whole save.
"""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from yax_nb._errors import YaxError
from yax_nb._files import documents, tensors

_OURS = ".yax-saving-"


class Layout(NamedTuple):
    document: str
    arrays: str
    mark: str  # a key that tells such a document from another file of that name


LAYOUTS = {
    "yax": Layout("edits.json", "weights.safetensors", "yax_format"),
    "peft": Layout("adapter_config.json", "adapter_model.safetensors", "peft_type"),
}


def path_of(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise YaxError(f"The name of a folder comes first, such as 'tuned'. Got {type(folder).__name__}.")
    return Path(os.path.expanduser(folder))


def _formats_in(folder: Path) -> list[str]:
    return [name for name, layout in LAYOUTS.items() if (folder / layout.document).is_file()]


def _waiting(folder: Path, document: Mapping[str, Any]) -> Path:
    return folder / (_OURS + hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:32])


@contextmanager
def opened(folder: Path) -> Iterator[tuple[str, dict[str, Any], Path]]:
    """Its format, its document, and the file of its arrays."""
    try:
        if not (formats := _formats_in(folder)):
            fault = "has no edits.json or adapter_config.json" if folder.is_dir() else "is no folder"
            raise YaxError(f"{folder} {fault}. Pass a folder that `save` or PEFT wrote.")
        if formats[1:]:
            raise YaxError(f"{folder} has both edits.json and adapter_config.json. Move one of them away.")
        layout = LAYOUTS[formats[0]]
        document = documents.read(folder / layout.document)
        waiting = _waiting(folder, document)
        yield formats[0], document, waiting if waiting.is_file() else folder / layout.arrays
    except OSError as error:
        raise YaxError(f"Cannot read {folder}: {error}.") from error


def write(
    folder: Path, format: str, document: dict[str, Any], arrays: Mapping[str, Any], metadata: Mapping[str, str]
) -> None:
    layout, data = LAYOUTS[format], documents.dumped(document)
    draft, waiting = folder / f"{_OURS}{uuid.uuid4().hex}.tmp", _waiting(folder, json.loads(data))
    made: list[Path] = []
    try:
        _require_replaceable(folder, format)
        made = [each for each in (folder, *folder.parents) if not each.exists()]
        draft.mkdir(parents=True)
        tensors.write(draft / layout.arrays, arrays, metadata)
        (draft / layout.document).write_bytes(data)
        for file in draft.iterdir():
            _finish(file, folder / file.name)
        (draft / layout.arrays).replace(waiting)
        (draft / layout.document).replace(folder / layout.document)
        waiting.replace(folder / layout.arrays)
        for left in folder.glob(f"{_OURS}*"):  # by this save, and by any that was killed
            shutil.rmtree(left, ignore_errors=True) if left.is_dir() else left.unlink(missing_ok=True)
    except BaseException as error:
        with suppress(OSError):
            if (draft / layout.document).exists() and not (draft / layout.arrays).exists():
                waiting.unlink()  # not committed
        shutil.rmtree(draft, ignore_errors=True)
        for each in made:
            with suppress(OSError):
                each.rmdir()
        if isinstance(error, OSError):
            raise YaxError(f"Cannot write {folder}: {error.strerror or error}. Choose another place.") from error
        raise


def _finish(file: Path, old: Path) -> None:
    """On disk before it gets its name, or a power cut could leave that name to an empty file."""
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())
    if old.exists():
        shutil.copymode(old, file)


def _require_replaceable(folder: Path, format: str) -> None:
    layout = LAYOUTS[format]
    for other in set(_formats_in(folder)) - {format}:
        raise YaxError(f"{folder} holds a save in the format {other!r}. Give each format a folder of its own.")
    with suppress(YaxError, FileNotFoundError, NotADirectoryError):
        if layout.mark in documents.read(folder / layout.document):
            return
    for file in filter(Path.exists, (folder / layout.document, folder / layout.arrays)):
        raise YaxError(f"{file} is not part of an earlier save, and would be lost. Move it, or choose another folder.")
