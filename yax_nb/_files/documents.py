"""JSON files, read within limits.

A folder may come from anyone, so the size and depth of a document are bounded before other code walks it.
"""

import json
import os
from pathlib import Path
from typing import Any

from yax_nb._errors import YaxError

MAX_BYTES, MAX_DEPTH = 16 * 2**20, 100


def read(file: Path) -> dict[str, Any]:
    """Returns the JSON object in a file. Raises if that is damaged or over a limit."""
    with file.open("rb") as stream:
        # One byte more than the limit is enough to tell that a file is over it.
        data = stream.read(min(os.fstat(stream.fileno()).st_size, MAX_BYTES) + 1)
    try:
        return _parsed(data)
    except ValueError as error:
        raise damaged(file, error) from None


def dumped(document: dict[str, Any]) -> bytes:
    """Returns the document as the bytes of a file. Raises if `read` would refuse those."""
    data = json.dumps(document, indent=2).encode() + b"\n"
    try:
        _parsed(data)
    except ValueError as error:
        raise YaxError(f"These edits cannot be saved as JSON: {error}. Pass large data as an array.") from None
    return data


def damaged(file: Path, cause: object) -> YaxError:
    """Returns the error for a file that cannot be read."""
    return YaxError(f"Cannot read {file}: {cause}. It is cut or damaged, so copy or save the folder again.")


def _parsed(data: bytes) -> dict[str, Any]:
    if not data.strip():
        raise ValueError("it is empty")
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
    too_deep = ValueError(f"it is nested beyond the limit of {MAX_DEPTH} levels")
    try:
        document = json.loads(data, object_pairs_hook=_object)  # given bytes, it understands a BOM
    except RecursionError:
        raise too_deep from None
    if not isinstance(document, dict):
        raise ValueError("it is no JSON object")
    # Go down one level of containers at a time. Whatever is left in the end lies too deep.
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return document


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Makes the dict for a JSON object. By itself, `json` would quietly keep the last of two equal keys."""
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("an object has one key twice")
    return found
