"""Writing a tree to a file, in the format that its suffix names."""

import io
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from yax_nb._errors import YaxError, warn
from yax_nb._files.folders import local_path
from yax_nb._query.selection import Selection
from yax_nb._tree.nodes import Expr
from yax_nb._tree.results import takes_results
from yax_nb._views.export.serial import dump_xml, dump_yson
from yax_nb._views.graph.convert import focus, to_graphviz
from yax_nb._views.html import to_page

GRAPH_FORMATS = ("svg", "png", "pdf", "dot")
FORMATS = (*GRAPH_FORMATS, "html", "xml", "json", "yson")


@takes_results
def export(
    mox: Expr,
    path: str | os.PathLike[str],
    selection: Selection | None = None,
    *,
    root: Selection | None = None,
    depth: int | None = None,
    fold: bool = True,
) -> Path:
    """As `to_graphviz`, but writes `path` and returns it. If it fails, an existing file stays as it was.

    The suffix picks the format: the graph as .svg, .png, .pdf or .dot; a collapsible tree as .html;
    every node and attribute as .xml, .json or .yson.

    >>> yax.export(mox, "model.svg", "//relu").name
    'model.svg'
    """
    target, format = _check(path)
    if format in GRAPH_FORMATS:
        graph = to_graphviz(mox, selection, root=root, depth=depth, fold=fold)
        data = graph.source.encode() if format == "dot" else graph.pipe(format=format)
    else:
        data = _document(*focus(mox, selection, root), format)
        given = {"a selection": selection is not None and format != "html", "`depth`": depth is not None}
        if ignored := [option for option in given if given[option]]:
            message = f"A .{format} file holds the whole tree, whatever {' and '.join(ignored)} may say."
            warn(f"{message} `root=` writes one part of it.")
    try:
        _replace(target, data)
    except OSError as error:
        raise YaxError(f"Cannot write {target}: {error.strerror}. Choose another place.") from None
    return target


def _check(path: Any) -> tuple[Path, str]:
    if not isinstance(path, str | os.PathLike):
        raise YaxError(f"Expected a file name, as in `export(mox, 'model.svg')`. Got {type(path).__name__}.")
    target = local_path(path)
    format = target.suffix[1:].lower()
    if format not in FORMATS:
        fault = f"Cannot write {target.suffix} files" if format else f"{os.fspath(path)!r} has no suffix"
        raise YaxError(f"{fault}. End the name in one of {', '.join(f'.{name}' for name in FORMATS)}.")
    if not os.path.isdir(target.parent):
        raise YaxError(f"The folder {target.parent} does not exist. Make it first, or choose another.")
    return target, format


def _document(node: Expr, matches: tuple[Expr, ...], format: str) -> bytes:

    if format == "html":
        return to_page(node, matches).encode()
    if format == "json":
        return json.dumps(node.to_dict(), indent=2, allow_nan=False).encode() + b"\n"
    if format == "xml":
        dump_xml(node, text := io.StringIO())
        return text.getvalue().encode()
    dump_yson(node, data := io.BytesIO())
    return data.getvalue()


def _replace(target: Path, data: bytes) -> None:
    """Writes beside the file and renames, so that a full disk or an interrupt leaves no half of one."""
    target = target.resolve()  # a link stays a link
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(data)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
