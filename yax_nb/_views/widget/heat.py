"""Spreads a column of a table, such as `stats` or `memory` gives, over the rows of the tree as colours."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from yax_nb._analyse.memory import OWN_PARAM_BYTES
from yax_nb._errors import YaxError
from yax_nb._query.engine.document import document_of
from yax_nb._tree import text
from yax_nb._tree.nodes import Expr
from yax_nb._views.outline import Entry, OutlineIndex
from yax_nb._views.rows import legible

DEFAULT_COLUMNS = ("time", "peak_bytes", "saved_bytes", "bytes", "change", "own", "std")
_SIZES = ("saved_bytes", "peak_bytes", "bytes")
# A row of `profile`, `memory` or `collectives` leaves out the modules inside.
_ADDITIVE = frozenset({"time", "share", *_SIZES})
_LABELS = (
    "step",
    "iteration",
    "position",
    "phase",
    "kind",
    "axes",
)  # these tell a node's rows apart, and are no measurements


def heat_columns(frame: pd.DataFrame) -> list[str]:
    """Returns the columns that can be drawn."""
    numeric = frame.infer_objects().select_dtypes(["number", "bool"], exclude=["complex", "timedelta"])
    return [name for name in numeric if isinstance(name, str) and name not in _LABELS]


def choose_column(frame: pd.DataFrame, column: str | None) -> str | None:
    """Checks `column`, or else picks a usual one. Returns None for a frame that only selects nodes."""
    columns = heat_columns(frame)
    if column is None:
        return next((name for name in DEFAULT_COLUMNS if name in columns), None)
    if column not in columns:
        cause = "does not hold numbers" if column in list(frame) else "is not in this DataFrame"
        raise YaxError(f"The column {column!r} {cause}. Those that can be drawn: {', '.join(columns) or 'none'}.")
    return column


def format_value(value: Any, column: str) -> str:
    """Returns a short text for a value, in the unit that its column has."""
    if value is None or value is pd.NA:
        return ""
    if column in (*_SIZES, "param_bytes") and isinstance(value, int | float) and 0 <= value < math.inf:
        return text.size(round(value))
    if not isinstance(value, float) or not math.isfinite(value):
        return legible(value, 24)
    if column == "time":
        scale, unit = next((pair for pair in ((1, "s"), (1e3, "ms")) if abs(value) * pair[0] >= 0.9995), (1e6, "µs"))
        return f"{value * scale:.{3 if abs(value) < 999 else 6}g} {unit}"
    if column == "share":
        return f"{value:.1%}"
    sign = "+" if column == "change" and value > 0 else ""
    return sign + (text.count(value) if 999.5 <= abs(value) < 1e18 else f"{value:.3g}")


def _severity(value: float) -> float:
    """Returns a key by which the value that is largest in size comes last, and NaN after all."""
    return math.inf if math.isnan(value) else abs(value)


class Heat:
    """One column's value for each row of the tree.

    Times and bytes add up, over a node's phases and over a subtree. Of other values, the largest in size is shown.
    """

    def __init__(self, frame: pd.DataFrame, column: str, index: OutlineIndex) -> None:
        self._frame, self.column, self._index = frame, column, index
        # In a `table`, a module's `param_bytes` has those of the modules inside already.
        self._adds = column in _ADDITIVE or (column == "param_bytes" and frame.attrs.get(OWN_PARAM_BYTES, False))
        # The rows of the frame for each node. Those of no node are under None.
        self._positions: dict[Expr | None, list[int]] = defaultdict(list)
        known = document_of(index.root._root).by_xpath
        for position, xpath in enumerate(frame["xpath"]):
            self._positions[known.get(xpath)].append(position)
        cells = frame[column].tolist()
        # Only a statistic of the model's own values is NaN for a reason. Elsewhere NaN is pandas' "missing".
        keeps_nan = column in ("mean", "std", "min", "max", "metric", "change", "error", "own", "largest")
        own: dict[Expr | None, float] = {}
        for node, positions in self._positions.items():
            values = [cells[at] for at in positions if cells[at] is not None and cells[at] is not pd.NA]
            if values := [float(value) for value in values if keeps_nan or not math.isnan(value)]:
                own[node] = self._combine(values)
        rest = own.pop(None, None)
        self.note = "" if rest is None else f"unattributed {column}: {format_value(rest, column)}"
        self._own = {index.numbers[node]: value for node, value in own.items() if node is not None}  # by number
        self._numbers = sorted(self._own)
        sizes = [abs(value) for value in self._own.values() if math.isfinite(value)]
        self._scale = (sum(sizes) if self._adds else max(sizes, default=0)) or 1

    @property
    def nodes(self) -> list[Expr]:
        return [self._index.nodes[number] for number in self._numbers]

    @cached_property
    def hottest(self) -> Expr | None:
        number = max(self._numbers, key=lambda number: _severity(self._own[number]), default=None)
        return None if number is None else self._index.nodes[number]

    def cell(self, entry: Entry) -> tuple[str, float, bool] | None:
        """Returns a row's text, its strength from 0 to 1, and whether the value is its own and not from inside it."""
        return self.of([entry.nodes], is_one=entry.kind == "node")

    def of(self, rows: Sequence[Sequence[Expr]], is_one: bool = False) -> tuple[str, float, bool] | None:
        """As `cell`, for rows of siblings together, such as a box of the graph stands for."""
        first = self._index.numbers[rows[0][0]]
        is_own = is_one and first in self._own and not self._adds
        inside = [value for nodes in rows for value in self._values_in(nodes)]
        if not inside:
            return None
        # A module adds little to an error once its parts are set right, and that figure would hide theirs.
        is_own = is_own and (self.column != "own" or len(inside) == 1)
        value = self._own[first] if is_own else self._combine(inside)
        strength = min(1, _severity(value) / self._scale)
        # Shares of a whole are mostly small, and would all look cold.
        strength = math.sqrt(strength) if self._adds else strength
        return format_value(value, self.column), round(strength, 3), is_own or self._adds

    def table(self, node: Expr, limit: int) -> dict[str, Any] | None:
        """Returns the frame's rows about `node` for the panel, or None if there are none."""
        positions = self._positions.get(node)
        if not positions:
            return None
        part = self._frame.iloc[positions[:limit]]
        labels = [name for name in _LABELS if name in part and part[name].notna().any()]
        labels = [name for name in labels if (part[name] != node.attrs.get(name)).any()]  # shown already
        others = [name for name in heat_columns(self._frame) if name not in (self.column, *node.attrs)]
        columns = [*labels, self.column, *others]
        cells = [[format_value(value, name) for value in part[name].tolist()] for name in columns]
        note = ""
        if self._adds and len(self._values_in([node])) > 1:
            total = format_value(self._combine(self._values_in([node])), self.column)
            note = f"These are its own. With the modules inside, {self.column} is {total}, as its row shows."
        return {"columns": columns, "rows": (list(zip(*cells)), len(positions) - len(part)), "note": note}

    def _values_in(self, nodes: Sequence[Expr]) -> list[float]:
        """Returns the values of these siblings and of all nodes inside them."""
        span = self._index.span(nodes)
        inside = self._numbers[bisect_left(self._numbers, span.start) : bisect_left(self._numbers, span.stop)]
        return [self._own[number] for number in inside]

    def _combine(self, values: list[float]) -> float:
        return sum(values) if self._adds else max(values, key=_severity)
