"""Writes a tree to a file: `export` in the format that the suffix names, and `dump_xml` and `dump_yson`."""

import io
import json
import os
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from yax_nb._errors import YaxError, warn
from yax_nb._files.folders import local_path
from yax_nb._query.engine.texts import text_of, xml_attrs, xml_name
from yax_nb._query.selection import Selection
from yax_nb._tree.nodes import Expr, require_node, walk
from yax_nb._tree.records import FORMAT_VERSION
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import Symbol, describe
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
        if ignored := " and ".join(option for option in given if given[option]):
            warn(f"A .{format} file holds the whole tree, whatever {ignored} may say. `root=` writes one part of it.")
    try:
        _replace(target, data)
    except OSError as error:
        raise YaxError(f"Cannot write {target}: {error.strerror}. Choose another place.") from None
    return target


def _check(path: Any) -> tuple[Path, str]:
    """Returns the path and its format, or refuses it before any work is done."""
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
    """Returns the contents of a file in one of the formats that hold the whole tree."""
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


# A tree as XML or YSON. docs/reference/exports.md has the layouts.

# What queries do not see has a namespace, so that no field of a module can collide with it.
NAMESPACE = "urn:yax_nb"


@takes_results
def dump_xml(expr: Expr, fileobj: IO[str], indent: int | None = 2) -> None:
    """As `json.dump`, but XML: the elements and attributes that queries see, with all shapes and dtypes.

    >>> with open("model.xml", "w") as file:
    ...     yax.dump_xml(mox, file)
    """
    from lxml import etree

    _check_dump(expr, fileobj, indent)
    if isinstance(fileobj, io.RawIOBase | io.BufferedIOBase):
        raise YaxError("XML is written as text. Open the file with `open(path, 'w', encoding='utf-8')`.")
    root = etree.Element(xml_name(expr.tag), nsmap={"yax": NAMESPACE})
    root.set(f"{{{NAMESPACE}}}format_version", str(FORMAT_VERSION))
    elements: dict[Expr | None, Any] = {}
    for node in walk(expr):
        element = root if node is expr else etree.SubElement(elements[node.parent], xml_name(node.tag))
        element.attrib.update([(name, text_of(value)) for name, value in xml_attrs(node).items()])
        element.set(f"{{{NAMESPACE}}}inputs", _symbols(node.inputs))
        element.set(f"{{{NAMESPACE}}}outputs", _symbols(node.outputs))
        elements[node] = element
    if indent:
        etree.indent(root, " " * indent)
    # ASCII with character references reads back right whatever the file's encoding is.
    fileobj.write(etree.tostring(root, encoding="us-ascii").decode() + "\n")


@takes_results
def dump_yson(expr: Expr, fileobj: IO[bytes], indent: int | None = 2) -> None:
    """As `dump_xml`, but `expr.to_dict()` as the bytes of text YSON. Needs the `yson` extra.

    >>> with open("model.yson", "wb") as file:
    ...     yax.dump_yson(mox, file)
    """
    _check_dump(expr, fileobj, indent)
    if isinstance(fileobj, io.TextIOBase):
        raise YaxError("YSON is written as bytes. Open the file with `open(path, 'wb')`.")
    try:
        from yt import yson
    except ImportError:
        raise YaxError("YSON needs the YTsaurus client: `pip install ytsaurus-client`.") from None
    layout = {"yson_format": "pretty", "indent": indent} if indent else {"yson_format": "text"}
    fileobj.write(yson.dumps(_storable(expr.to_dict()), **layout).rstrip() + b"\n")


def _check_dump(expr: Any, fileobj: Any, indent: Any) -> None:
    require_node(expr)
    if not hasattr(fileobj, "write"):
        raise YaxError(f"Expected an open file, got {type(fileobj).__name__}. For a path use `export(mox, path)`.")
    if indent is not None and not (isinstance(indent, int) and 0 <= indent <= 16):
        raise YaxError(f"`indent` is a number of spaces from 0 to 16, or None, not {indent!r}.")


def _symbols(symbols: Sequence[Symbol]) -> str:
    return text_of(" ".join(describe(symbol.value) for symbol in symbols))


def _storable(value: Any) -> Any:
    """Fits a value to YSON's 64-bit integers and UTF-8 strings. The FLOPs of a large model become a float."""
    if isinstance(value, dict):
        return {_storable(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_storable, value))
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return float(value) if isinstance(value, int) and not -(2**63) <= value < 2**64 else value
