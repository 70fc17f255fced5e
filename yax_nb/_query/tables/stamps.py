"""Leads from the rows of a DataFrame back to nodes.

A row names its node in the `xpath` column. The same text may name a different node after an edit, so each table also
carries a stamp that tells which Mox it describes.
"""

import sys
import uuid
from typing import Any, TypeVar

from yax_nb._errors import QueryError
from yax_nb._query.engine.document import document_of
from yax_nb._tree.nodes import Expr, kept_on_node

Rows = TypeVar("Rows")
_STAMP = "yax_nb.mox"


def stamp(rows: Rows, mox: Expr) -> Rows:
    """Marks a DataFrame with an `xpath` column as describing `mox`, and returns it."""
    # pandas hands `attrs` on to whatever is cut from a frame, by deep copy: so a token, not the tree.
    rows.attrs[_STAMP] = _token(mox._root)  # type: ignore[attr-defined]
    return rows


@kept_on_node
def _token(root: Expr) -> str:
    return uuid.uuid4().hex


def is_frame(value: Any) -> bool:
    """Returns whether `value` is a DataFrame or a Series, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def are_rows(value: Any) -> bool:
    """Returns whether `value` is a DataFrame, one row of a table, or a table's `xpath` column."""
    return is_frame(value) and (value.ndim == 2 or "xpath" in value or value.name == "xpath")


def nodes_of_rows(rows: Any, mox: Expr) -> list[Expr]:
    """Returns the nodes that the rows name, and refuses rows that were not made from this Mox."""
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
