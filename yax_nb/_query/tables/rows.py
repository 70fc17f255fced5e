"""The DataFrame that `table`, `memory` and `compare` return. It displays few columns, and sizes with their units.

This module imports pandas, so import it only inside functions.
"""

from collections.abc import Iterable
from html import escape
from typing import ClassVar

import pandas as pd

from yax_nb._tree.attributes import RESERVED
from yax_nb._tree.text import size

_ALWAYS = ("path", "type", "name", "out_shape", "num_params", "flops", "flops_at_least", "uncounted", "xpath")
_MOST_FIELDS = 2
BYTES = ("param_bytes", "saved_bytes", "peak_bytes", "bytes")


class Rows(pd.DataFrame):
    """A DataFrame that shows the columns that tell its nodes apart. Whatever is made from it is a plain one."""

    _metadata: ClassVar[list[str]] = ["_hidden"]  # tells pandas that this attribute is no column
    _hidden: tuple[str, ...] = ()

    @classmethod
    def of(cls, table: pd.DataFrame, named: Iterable[str]) -> "Rows":
        """Wraps `table`. It displays the usual columns, those that the query `named`, and the first integer fields."""
        sizes = [name for name in table if name not in RESERVED and table[name].dtype == "int64"]
        shown = {name for name in _ALWAYS if name in table and table[name].notna().any()}
        shown |= {*named, *sizes[:_MOST_FIELDS], *(["primitive"] if table["type"].isna().any() else [])}
        rows = cls(table)
        rows.attrs = table.attrs
        rows._hidden = tuple(name for name in table if name not in shown) if len(table) else ()
        return rows

    def _shown(self) -> tuple[pd.DataFrame, str]:
        """Returns the plain DataFrame to display, and a note on the columns that it leaves out."""
        hidden = [name for name in self._hidden if name in self]
        shown = self.drop(columns=hidden).dropna(axis=1, how="all")
        texts = [name for name in shown if shown[name].dtype == "str"]
        shown = shown.fillna(dict.fromkeys(texts, ""))  # pandas would print NaN, as for the root's type
        shown = shown.assign(**{name: shown[name].map(size, na_action="ignore") for name in BYTES if name in shown})
        return shown, f"{len(hidden)} more in .columns" if hidden and len(self) else ""

    def __repr__(self) -> str:
        shown, note = self._shown()
        return f"{shown!r}\n{note}".rstrip("\n") if len(self) else "No rows"

    def _repr_html_(self) -> str | None:
        shown, note = self._shown()
        page = shown._repr_html_() if len(self) else None
        return f'{page}<div style="opacity:.65;font-size:.85em">{escape(note)}</div>' if page and note else page
