"""The DataFrame that `table` returns."""

import textwrap
from collections.abc import Iterable
from html import escape
from typing import Any, ClassVar

import pandas as pd

from yax_nb._tree.attributes import RESERVED

_ALWAYS = ("path", "type", "name", "out_shape", "num_params", "flops", "flops_at_least", "uncounted", "xpath")
_MOST_FIELDS = 2


class Rows(pd.DataFrame):
    """A DataFrame that shows the columns that tell its nodes apart. Whatever is made from it is a plain one."""

    _metadata: ClassVar[list[str]] = ["_hidden"]
    _hidden: tuple[str, ...] = ()

    @classmethod
    def of(cls, table: pd.DataFrame, named: Iterable[str]) -> "Rows":
        """Those that the query has `named` are shown, and the first fields that are sizes."""
        sizes = [name for name in table if name not in RESERVED and table[name].dtype == "int64"]
        shown = {name for name in _ALWAYS if name in table and table[name].notna().any()}
        shown |= {*named, *sizes[:_MOST_FIELDS], *["primitive"] * bool(table["type"].isna().any())}
        rows = cls(table)
        rows.attrs = table.attrs
        rows._hidden = tuple(name for name in table if name not in shown) if len(table) else ()
        return rows

    def _shown(self) -> tuple[Any, str]:
        hidden = [name for name in self._hidden if name in self]
        return self.drop(columns=hidden), f"More columns: {', '.join(hidden)}" if hidden else ""

    def __repr__(self) -> str:
        shown, note = self._shown()
        return f"{shown!r}\n{textwrap.fill(note, 100)}".rstrip("\n")

    def _repr_html_(self) -> str | None:
        shown, note = self._shown()
        page = shown._repr_html_()
        return page and page + (note and f'<div style="opacity:.65;font-size:.85em">{escape(note)}</div>')
