"""A tree as XML or YSON. docs/formats.md has the layouts."""

import io
from collections.abc import Sequence
from typing import IO, Any

from yax_nb._errors import YaxError
from yax_nb._query.texts import text_of, xml_attrs, xml_name
from yax_nb._tree.nodes import Expr, require_node, walk
from yax_nb._tree.records import FORMAT_VERSION
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import Symbol, describe

# What queries do not see has a namespace, so that no field of a module can collide with it.
NAMESPACE = "urn:yax_nb"


@takes_results
def dump_xml(expr: Expr, fileobj: IO[str], indent: int | None = 2) -> None:
    """As `json.dump`, but XML: the elements and attributes that queries see, with all shapes and dtypes.

    >>> with open("model.xml", "w") as file:
    ...     yax.dump_xml(mox, file)
    """
    from lxml import etree

    _check(expr, fileobj, indent)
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
    _check(expr, fileobj, indent)
    if isinstance(fileobj, io.TextIOBase):
        raise YaxError("YSON is written as bytes. Open the file with `open(path, 'wb')`.")
    try:
        from yt import yson
    except ImportError:
        raise YaxError("YSON needs the YTsaurus client: `pip install ytsaurus-client`.") from None
    layout = {"yson_format": "pretty", "indent": indent} if indent else {"yson_format": "text"}
    fileobj.write(yson.dumps(_storable(expr.to_dict()), **layout).rstrip() + b"\n")


def _check(expr: Any, fileobj: Any, indent: Any) -> None:
    require_node(expr)
    if not hasattr(fileobj, "write"):
        raise YaxError(f"Expected an open file, got {type(fileobj).__name__}. For a path use `export(mox, path)`.")
    if indent is not None and not (isinstance(indent, int) and 0 <= indent <= 16):
        raise YaxError(f"`indent` is a number of spaces from 0 to 16, or None, not {indent!r}.")


def _symbols(symbols: Sequence[Symbol]) -> str:
    return text_of(" ".join(describe(symbol.value) for symbol in symbols))


def _storable(value: Any) -> Any:
    """YSON has 64-bit integers and UTF-8 strings. The FLOPs of a large model overflow the first."""
    if isinstance(value, dict):
        return {_storable(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_storable, value))
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return float(value) if isinstance(value, int) and not -(2**63) <= value < 2**64 else value
