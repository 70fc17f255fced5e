"""Turns whatever a user offers as a selection into nodes."""

import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from yax_nb._errors import QueryError
from yax_nb._query import syntax
from yax_nb._query.document import document_of
from yax_nb._query.xpath import XPath, checked, run
from yax_nb._tree.nodes import Expr, kept_on_node, require_node

Rows = TypeVar("Rows")
_STAMP = "yax_nb.mox"


def select(selection: Any, mox: Expr, /, **variables: Any) -> tuple[Expr, ...]:
    """The nodes of a query, a node, rows of a table or a list of those: in document order, each once."""

    numbers = document_of(require_node(mox)).numbers
    nodes = set(_nodes(selection, mox, variables))
    for node in nodes - numbers.keys():
        where = "is outside this subtree" if node._root is mox._root else "belongs to another Mox"
        raise QueryError(
            f"The node {node.xpath} {where}. Every trace and edit makes new nodes: pass `node.xpath` to "
            "pick the same place in this one."
        )
    return tuple(sorted(nodes, key=numbers.__getitem__))


def stamp(rows: Rows, mox: Expr) -> Rows:
    """Marks a DataFrame with an `xpath` column as describing `mox`, and returns it."""
    # pandas hands `attrs` on to whatever is cut from a frame, by deep copy: so a token, not the tree.
    rows.attrs[_STAMP] = _token(mox._root)  # type: ignore[attr-defined]
    return rows


@kept_on_node
def _token(root: Expr) -> str:
    return uuid.uuid4().hex


def _nodes(selection: Any, mox: Expr, variables: Mapping[str, Any]) -> Iterator[Expr]:
    pandas = sys.modules.get("pandas")
    if isinstance(selection, Expr):
        yield selection
    elif isinstance(selection, str | XPath):
        yield from _matches(checked(selection, variables), mox)
    elif pandas and isinstance(selection, pandas.DataFrame | pandas.Series):
        yield from _rows(selection, mox)
    elif isinstance(selection, Iterable) and not _is_opaque(selection):
        for member in selection:
            yield from _nodes(member, mox, variables)
    else:
        fix = f" For a module class write '//{selection.__name__}'." if isinstance(selection, type) else ""
        raise QueryError(
            "A selection is a query such as '//Dense', a node, rows of a `table`, or a list of those, "
            f"but this is a {type(selection).__name__}.{fix}"
        )


def _is_opaque(value: Any) -> bool:
    """Iterable, but not a list of selections. A named tuple is a row that has lost its stamp."""
    return isinstance(value, bytes | Mapping) or hasattr(value, "_fields") or hasattr(value, "dtype")


def _matches(xpath: XPath, mox: Expr) -> list[Expr]:
    document, result = run(xpath, mox)
    if not isinstance(result, list):
        raise QueryError(
            f"`{xpath}` gives the value {result!r}, and nodes are needed here. "
            "Write a path, with any condition in brackets: `//Dense[@features=10]`."
        )
    if syntax.gives_attributes(xpath._term) or any(isinstance(item, float) for item in result):
        raise QueryError(
            f"`{xpath}` gives the values of attributes, and nodes are needed here. "
            "Put the attribute in brackets: `//Dense[@features]`."
        )
    return [document.nodes[item] for item in result]


def _rows(rows: Any, mox: Expr) -> list[Expr]:

    if rows.ndim == 1 and rows.name == "xpath":
        xpaths = list(rows)
    elif "xpath" in rows:
        xpaths = [rows["xpath"]] if rows.ndim == 1 else list(rows["xpath"])
    else:
        raise QueryError("These rows have no `xpath` column. Keep it when you choose columns: it names the nodes.")
    if rows.attrs.get(_STAMP) != _token(mox._root):
        cause = "come from another Mox" if _STAMP in rows.attrs else "do not say which Mox they come from"
        raise QueryError(
            f"These rows {cause}. Make the table from this one, or pass `list(rows.xpath)` to pick the "
            "same places in it."
        )
    known = document_of(mox._root).by_xpath
    named = [xpath for xpath in xpaths if isinstance(xpath, str) and xpath]  # a row of totals has none
    for xpath in named:
        if xpath not in known:
            raise QueryError(f"No node of this Mox has the xpath `{xpath}`. Leave that column as it was made.")
    return [known[xpath] for xpath in named]
