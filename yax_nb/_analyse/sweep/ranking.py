"""The table that `sweep` returns, and its heat map.

This file imports pandas, so it is itself imported only on first use. What the map needs beside the columns is kept in
the table's `attrs`.
"""

import json
import math
import uuid
from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from yax_nb._analyse.sweep.metrics import SweepValues
from yax_nb._errors import YaxError
from yax_nb._query.tables.stamps import stamp
from yax_nb._query.tables.table import NAMES, frame
from yax_nb._tree.naming import ATTENTION_AXES, is_attention
from yax_nb._tree.nodes import Expr, Mox

_ORDER = "yax_nb.order"  # among the table's `attrs`: the nodes' xpaths, in the order of the selection
OVER = "yax_nb.over"  # among the table's `attrs`: the swept axes


class SweepRow(NamedTuple):
    """Tells what one edit changes: a node, in one iteration of its scans, at one index of the swept axes."""

    node: Expr
    iteration: int | None
    position: tuple[int, ...]


class Ranking(pd.DataFrame):
    """A DataFrame that shows as a heat map. Whatever is made from it is a plain one."""

    def _repr_html_(self) -> str | None:
        is_whole = {*NAMES, "iteration", "position", "xpath"} <= set(self) and _ORDER in self.attrs
        maps = heat_maps(self, _columns(self, 1), self.attrs[_ORDER]) if is_whole else None
        return maps or super()._repr_html_()


def _names(key: str | None) -> tuple[str, str]:
    """Returns the names of a metric's two columns: its value, and its change."""
    return ("metric", "change") if key is None else (key, f"{key}_change")


def _columns(table: pd.DataFrame, side: int) -> list[str]:
    """Returns the columns of metrics (`side` 0) or of changes (1), if it is a sweep's table or is cut from one."""
    baseline = table.attrs.get("baseline")
    if baseline is None:
        return []
    keys = baseline if isinstance(baseline, dict) else [None]
    return [name for key in keys if (name := _names(key)[side]) in table]


def as_numbers(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Returns a copy in which a sweep's arrays stand by their means, and the names of its columns of changes."""
    copy, changes = table.copy(), _columns(table, 1)
    for name in (name for name in (*_columns(table, 0), *changes) if table[name].dtype == object):
        with np.errstate(invalid="ignore"):
            copy[name] = np.array(list(map(np.mean, table[name])), float)
    return copy, changes


def ranking(rows: Sequence[SweepRow], found: SweepValues, mox: Mox, over: Any, estimate: bool) -> pd.DataFrame:
    """Builds the table, with the largest change first. `over` is an axis, or a tuple of them."""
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


# A sweep by node and position as HTML: red where the metric falls, and blue where it rises.

MAX_CELLS = 20_000
# Among a table's `attrs`: the name of the last swept axis, and a token by which a widget knows the map of its table.
ACROSS, SWEEP = "yax_nb.across", "yax_nb.sweep"
_MAX_WITH_TEXT = 20  # columns; more are too narrow for a number
# Inline and translucent, so that they suit any theme and outlive a sanitiser.
_TABLE = "margin:0 0 8px;border:0;border-collapse:separate;border-spacing:1px;table-layout:auto;font-size:11px"
_LABEL = "padding:2px 6px 2px 0;font-weight:400;opacity:.7;white-space:nowrap;max-width:none"


def heat_maps(table: pd.DataFrame, columns: Sequence[str], order: Sequence[str]) -> str | None:
    """Returns a map for each of `columns`, or None if that would be too large. `order` has the nodes' xpaths."""
    if not 0 < len(table) * len(columns) <= MAX_CELLS:
        return None
    ranks = {xpath: rank for rank, xpath in enumerate(order)}
    labels = _labels(table)
    # The last swept axis runs across. The others run down, within each node and iteration.
    places = []
    for xpath, iteration, position in zip(table["xpath"], table["iteration"].fillna(-1), table["position"]):
        *leading, last = position if isinstance(position, tuple) else (position,)
        label = labels[xpath] + (f" #{iteration}" if iteration >= 0 else "") + (f" {leading}" if leading else "")
        places.append(((ranks.get(xpath, -1), iteration, tuple(leading), xpath, label), last))
    kind = "estimated " if table.attrs.get("estimate") else ""
    maps = "".join(_map(f"{kind}{name}", places, list(table[name]), table.attrs[ACROSS]) for name in columns)
    return (
        f'<div class="yax-heat-map" data-sweep="{table.attrs[SWEEP]}">{maps}'
        '<div style="font-size:11px;opacity:.7">'
        f"A DataFrame of {len(table):,} rows. <code>.head()</code> lists the largest changes."
        "</div></div>"
    )


def _labels(table: pd.DataFrame) -> dict[str, str]:
    """Returns a label for each xpath: the node's path, and as much more as tells it from the others."""
    nodes = table.drop_duplicates("xpath").fillna({"path": "", "name": ""})
    choices = {
        xpath: (path, f"{path} {name or primitive}".strip(), xpath)
        for xpath, path, name, primitive in zip(nodes["xpath"], nodes["path"], nodes["name"], nodes["primitive"])
    }
    counts = Counter(choice for each in choices.values() for choice in set(each))
    return {xpath: next(text for text in each if text and counts[text] == 1) for xpath, each in choices.items()}


def _map(title: str, places: Sequence[tuple[Any, int]], cells: Sequence[Any], axis: str) -> str:
    """Returns one heat map as HTML. `places` has the row and the position of each of `cells`."""
    if np.ndim(cells[0]):
        title += f", mean of {np.size(cells[0]):,}"
    with np.errstate(invalid="ignore"):
        values = [float(np.mean(cell)) for cell in cells]
    scale = max((abs(value) for value in values if math.isfinite(value)), default=0) or 1
    by_place = dict(zip(places, values))
    across = sorted({position for _, position in places})
    has_text = len(across) <= _MAX_WITH_TEXT
    every = 1 if has_text else 8
    ticks = "".join(
        f'<th colspan="{every}" style="{_LABEL};padding:2px 0;text-align:{"center" if has_text else "left"}">{at}</th>'
        for at in across[::every]
    )
    lines = [("", f'<th style="{_LABEL}">{axis}</th>{ticks}')]
    for row in sorted({row for row, _ in places}):
        drawn = "".join(_cell(by_place.get((row, at)), at, scale, has_text) for at in across)
        _, iteration, leading, xpath, label = row
        place = json.dumps({"xpath": xpath, "iteration": int(iteration), "leading": list(map(int, leading))})
        lines.append((f' data-place="{escape(place)}"', f'<th style="{_LABEL}">{escape(label)}</th>{drawn}'))
    body = "".join(f'<tr{place} style="background:none">{line}</tr>' for place, line in lines)
    key = " ".join(f'<span style="padding:0 6px;{_tint(end, scale)}">{end:+.3g}</span>' for end in (-scale, scale))
    return (
        f'<div style="margin:4px 0;font-size:12px"><b>{escape(title)}</b> &nbsp;{key}</div>'
        f'<div style="max-height:640px;overflow:auto"><table style="{_TABLE}">{body}</table></div>'
    )


def _cell(value: float | None, position: int, scale: float, has_text: bool) -> str:
    if value is None:
        return "<td></td>"
    size = "padding:3px 4px;min-width:30px;text-align:center" if has_text else "padding:0;min-width:7px"
    faint = ";color:rgba(128,128,128,.7)" if abs(value) < scale / 20 else ""
    digits = 2 - math.floor(math.log10(scale))
    text = f"{value:z.{digits}f}" if 0 <= digits <= 4 else f"{value:z.1e}"
    style = f"{size};{_tint(value, scale)}{faint}"
    return f'<td title="{position}: {value:+.4g}" style="{style}">{text if has_text else ""}</td>'


def _tint(value: float, scale: float) -> str:
    """Returns the CSS for a cell's colour, which is strongest at `scale`, and amber for a NaN or inf."""
    if not math.isfinite(value):
        return "background-color:rgba(245,169,11,.8)"
    return f"background-color:rgba({'240,80,60' if value < 0 else '59,130,246'},{0.85 * abs(value) / scale:.2f})"
