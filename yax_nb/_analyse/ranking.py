"""The table that `sweep` returns."""

import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from yax_nb._analyse.heat_map import ACROSS, SWEEP, heat_maps
from yax_nb._analyse.metrics import Found
from yax_nb._errors import YaxError
from yax_nb._query.stamps import stamp
from yax_nb._query.table import NAMES, frame
from yax_nb._tree.naming import ATTENTION_AXES, is_attention
from yax_nb._tree.nodes import Expr, Mox

_ORDER = "yax_nb.order"
OVER = "yax_nb.over"  # among the table's `attrs`: the swept axes


class Row(NamedTuple):
    node: Expr
    iteration: int | None
    position: tuple[int, ...]


class Ranking(pd.DataFrame):
    """A DataFrame that shows as a heat map. Whatever is made from it is a plain one."""

    def _repr_html_(self) -> str | None:
        columns = _columns(self, 1)
        is_whole = {*NAMES, "iteration", "position", "xpath"} <= set(self) and _ORDER in self.attrs
        return (is_whole and heat_maps(self, columns, self.attrs[_ORDER])) or super()._repr_html_()


def _names(key: str | None) -> tuple[str, str]:
    return ("metric", "change") if key is None else (key, f"{key}_change")


def _columns(table: pd.DataFrame, side: int) -> list[str]:
    """Those with the metrics, or with their changes, if it is a sweep's table or is cut from one."""
    baseline = table.attrs.get("baseline")
    keys = () if baseline is None else baseline if isinstance(baseline, dict) else [None]
    return [name for key in keys if (name := _names(key)[side]) in table]


def as_numbers(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """A copy in which a sweep's arrays stand by their means, and its columns of changes."""
    copy, changes = table.copy(), _columns(table, 1)
    for name in (name for name in (*_columns(table, 0), *changes) if table[name].dtype == object):
        with np.errstate(invalid="ignore"):
            copy[name] = np.array(list(map(np.mean, table[name])), float)
    return copy, changes


def ranking(rows: Sequence[Row], found: Found, mox: Mox, over: Any, estimate: bool) -> pd.DataFrame:
    """`over` is an axis, or a tuple of them."""
    columns: dict[str, Any] = {"iteration": pd.Series([row.iteration for row in rows], dtype="Int64")}
    if over != ():
        positions = [row.position if isinstance(over, tuple) else row.position[0] for row in rows]
        columns["position"] = pd.Series(positions, dtype=object if isinstance(over, tuple) else "int64")
    for key, value in found.values.items():
        for name, cells in zip(_names(key), (value, found.changes[key])):
            if name in (*NAMES, "position", "xpath", *columns):
                raise YaxError(f"`metric` returns the key {key!r}, and the table has a column `{name}`. Rename it.")
            columns[name] = pd.Series(list(cells), dtype="float64" if cells.ndim == 1 else object)
    table = frame([row.node for row in rows], mox, columns=NAMES)
    for at, (name, column) in enumerate(columns.items(), len(NAMES)):
        table.insert(at, name, column)
    change = next(iter(found.changes.values()))  # the first key decides the order
    sizes = np.abs(change).max(tuple(range(1, change.ndim)))
    order = np.argsort(-np.nan_to_num(sizes, nan=np.inf), kind="stable")
    table = table.iloc[order].reset_index(drop=True)
    if over != ():
        table = Ranking(table)
        table.attrs[_ORDER] = list(dict.fromkeys(row.node.xpath for row in rows))
        axes = over if isinstance(over, tuple) else (over,)
        names = {axis % 4: name for name, axis in ATTENTION_AXES.items() if all(is_attention(row.node) for row in rows)}
        table.attrs |= {OVER: axes, ACROSS: names.get(axes[-1] % 4, "position"), SWEEP: uuid.uuid4().hex}
    plain = {key: value.tolist() for key, value in found.baseline.items()}
    table.attrs.update(baseline=plain.get(None, plain), estimate=estimate)
    return stamp(table, mox)
