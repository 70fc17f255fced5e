"""A folder with a JSON file and its arrays, which are replaced together while other files stay.

Renaming the JSON file is the one step that commits. While it is replaced, the old arrays and the new ones each wait
under a name that is made from their JSON, where `load` finds them. So whenever a save is killed, `load` gets one whole
save, and another reader gets one too or finds no arrays. A lock lets only one process save at a time.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from yax_nb._errors import YaxError
from yax_nb._files import documents, tensors

_OURS, _LOCK = ".yax-saving-", ".yax-lock"  # how the names of our temporary files begin; the lock file
_ATTEMPTS = 5  # to open a folder that another process is saving to
_URL = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]+:/")  # `Path` keeps only one of the slashes


class FileNames(NamedTuple):
    """The two files of a format."""

    document: str
    arrays: str
    mark: str  # a key that tells such a document from another file of that name


FORMATS = {
    "yax": FileNames("edits.json", "weights.safetensors", "yax_format"),
    "peft": FileNames("adapter_config.json", "adapter_model.safetensors", "peft_type"),
}


class Opened(NamedTuple):
    """A save that is open for reading."""

    format: str
    document: dict[str, Any]
    arrays: tensors.TensorFile


def path_of(folder: Any) -> Path:
    """Returns the `folder` argument of `save` or `load` as a path, after checking it."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise YaxError(f"The name of a folder comes first, such as 'tuned'. Got {type(folder).__name__}.")
    return local_path(folder)


def local_path(name: str | os.PathLike[str]) -> Path:
    """Returns the path with `~` expanded. Refuses a URL, which would otherwise become a local folder such as `gs:`."""
    if _URL.match(text := os.fspath(name)):
        raise YaxError(
            f"{text} is a URL, and only local paths work here. Use a local one and copy it, as with "
            "`gcloud storage cp -r`, or mount the bucket."
        )
    return Path(os.path.expanduser(text))


def formats_in(folder: Path) -> list[str]:
    return [name for name, files in FORMATS.items() if (folder / files.document).is_file()]


def _waiting(folder: Path, document: Mapping[str, Any]) -> Path:
    """Returns the name under which the arrays of this document wait while a save is replaced."""
    return folder / (_OURS + hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:32])


@contextmanager
def opened(folder: Path) -> Iterator[Opened]:
    """Opens the save in a folder. If another process replaces it meanwhile, this opens the new one."""
    try:
        if not (formats := formats_in(folder)):
            fault = "has no edits.json or adapter_config.json" if folder.is_dir() else "is no folder"
            raise YaxError(f"{folder} {fault}. Pass a folder that `save` or PEFT wrote.")
        if len(formats) > 1:
            raise YaxError(f"{folder} has both edits.json and adapter_config.json. Move one of them away.")
        files = FORMATS[formats[0]]
        failure = YaxError(f"Another process keeps replacing the save in {folder}. Load it again.")
        # A reader takes no lock. The two files belong together if the document is the same before and after.
        for _ in range(_ATTEMPTS):
            document = documents.read(folder / files.document)
            with ExitStack() as stack:
                try:
                    arrays = stack.enter_context(tensors.opened(_arrays_file(folder, files, document)))
                except YaxError as error:
                    failure = error
                    continue
                if documents.read(folder / files.document) == document:
                    yield Opened(formats[0], document, arrays)
                    return
        raise failure
    except OSError as error:
        raise YaxError(f"Cannot read {folder}: {error}.") from error


def _arrays_file(folder: Path, files: FileNames, document: Mapping[str, Any]) -> Path:
    """Returns the file with this document's arrays: the usual one, or the one that an unfinished save has left."""
    file, waiting = folder / files.arrays, _waiting(folder, document)
    if not waiting.is_file():
        pickled = file.with_suffix(".bin")
        if pickled.exists() and not file.exists():
            raise YaxError(
                f"{pickled} is a pickle, which could run code, so it is not read. Load the adapter with PEFT, and "
                "write it with `save_pretrained(folder, safe_serialization=True)`."
            )
        return file
    if file.exists() and "id" not in document:  # with an id, only one save can have left that name
        raise YaxError(
            f"A save that was killed left {waiting}, and {file.name} may be older or newer. If you have put that file "
            "there since, delete the first. If not, rename the first to take its place."
        )
    return waiting


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and waits until no other save runs in it. After a failure it removes what it made."""
    from filelock import FileLock

    made = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / _LOCK):
            try:
                yield
            finally:
                with suppress(OSError):
                    (folder / _LOCK).unlink()  # whoever waits for the lock sees that, and makes a new file
    except BaseException as error:
        for each in made:
            with suppress(OSError):
                each.rmdir()
        if isinstance(error, OSError):
            raise YaxError(f"Cannot write {folder}: {error.strerror or error}. Choose another place.") from error
        raise


def write(
    folder: Path, format: str, document: dict[str, Any], arrays: Mapping[str, Any], metadata: Mapping[str, str]
) -> None:
    """Replaces the save in a folder that is `locked`."""
    files, draft = FORMATS[format], folder / f"{_OURS}draft"
    try:
        draft.mkdir(exist_ok=True)
        (draft / files.document).write_bytes(documents.dumped(document))
        tensors.write(draft / files.arrays, arrays, metadata)
        for name in (files.arrays, files.document):
            _finish(draft / name, folder / name)
        _commit(draft, folder, files)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    for left in folder.glob(f"{_OURS}*"):  # the old arrays, and what killed saves have left
        shutil.rmtree(left, ignore_errors=True) if left.is_dir() else left.unlink()


def _commit(draft: Path, folder: Path, files: FileNames) -> None:
    """Moves the two files from `draft` into `folder`, in the order that the top of this module explains."""
    arrays = folder / files.arrays
    new, old = _waiting(folder, documents.read(draft / files.document)), None  # where the arrays of each save wait
    with suppress(YaxError, FileNotFoundError):
        old = _waiting(folder, documents.read(folder / files.document))
    if new == old:  # as in a training loop that saves for PEFT
        (draft / files.arrays).replace(arrays)
        return
    try:
        # Both sets of arrays go to their waiting names, so that either document finds its own.
        (draft / files.arrays).replace(new)
        if old and arrays.exists() and not old.exists():
            arrays.replace(old)
        arrays.unlink(missing_ok=True)
        (draft / files.document).replace(folder / files.document)  # this commits
    finally:
        # Whatever has happened, the arrays of the document that is in place get the proper name.
        is_committed = not (draft / files.document).exists()
        if is_committed:
            new.replace(arrays)
        else:
            new.unlink(missing_ok=True)
            if old and old.exists() and not arrays.exists():
                old.replace(arrays)


def _finish(file: Path, old: Path) -> None:
    """Flushes a file to disk, and gives it the permissions of the `old` one that it will replace.

    That must come before it gets its name, or a power cut could leave that name to an empty file.
    """
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())
    if old.exists():
        shutil.copymode(old, file)
