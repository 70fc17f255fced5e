"""The report of a `%%yax` cell: its figures, and the words for them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from yax_nb._magics.cell.comparison import OutputDifference
from yax_nb._magics.cell.grid import Cell, Grid, as_html, as_text
from yax_nb._magics.following.subject import WeightChanges
from yax_nb._tree.text import count, size
from yax_nb._views.rows import counted, legible

if TYPE_CHECKING:
    import pandas as pd

MAX_CHANGES = 8  # rows of the diff
MAX_MISMATCHES = 3
NOTABLE = 0.02  # a smaller share of a cost gets no colour
# A program is compiled once, so its noise is not measured: so many seconds, and this share of the shorter time.
COMPILE_NOISE, COMPILE_SPREAD = 0.1, 0.25
PACKED = "Two weights of 4 bits share a byte, and count as one parameter."


class Applied(NamedTuple):
    """What one rule did."""

    line: int
    xpath: str
    replacement: str
    matches: int
    left: int  # matches for which the rule gave `node`


class Figures(NamedTuple):
    """The costs of one model. A figure is None where it is not known."""

    num_params: int
    flops: int | None
    time: float | None = None  # seconds, of the fastest run
    time_noise: float = 0.0  # how much longer the median run took
    peak_memory: int | None = None  # bytes on each device
    out_of_memory: bool = False
    flops_at_least: int | None = None  # where `flops` is not known
    compile_time: float | None = None  # seconds, to lower and compile
    weight_bytes: int = 0  # of all its variables as they are stored, each array once
    gradient: "Figures | None" = None  # with `--grads`: its time, peak memory and compile time


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """How an edited model compares with its original. It shows as tables, and has the figures as attributes."""

    rules: tuple[Applied, ...]
    before: Figures
    after: Figures
    weights: WeightChanges
    diff: "pd.DataFrame"
    device: str | None = None
    difference: OutputDifference | None = None
    gradient_difference: OutputDifference | None = None  # with `--grads`: over the weights that both models have
    why_not_run: str | None = None
    about: str = ""  # the call or the Mox that was edited
    name: str | None = None  # of the variable that holds the result

    def __repr__(self) -> str:
        return as_text(self._title(), self._grids())

    def _repr_html_(self) -> str:
        return as_html(self._title(), self._grids())

    def _title(self) -> str:
        return f"Not run: {self.why_not_run}." if self.why_not_run else f"Ran on {self.device}"

    def _grids(self) -> list[Grid]:
        about = Grid(None, "<", [[Cell(f"About {self.about}")]])
        return [about, self._rules(), self._comparison(), self._summary(), *self._changes()]

    def _rules(self) -> Grid:
        rows = [
            [
                Cell(str(rule.line), "muted"),
                Cell(f"{_one_line(rule.xpath)} -> {_one_line(rule.replacement)}", "code"),
                Cell(f"{rule.matches - rule.left:,} of {rule.matches:,}" if rule.left else f"{rule.matches:,}"),
            ]
            for rule in self.rules
        ]
        return Grid(("line", "rule", "matches"), "><>", rows)

    def _comparison(self) -> Grid:
        """Returns the table with the costs of both models side by side."""
        old, new = self.before, self.after
        rows = [
            _compared("parameters", old.num_params, new.num_params, "{:,}".format, is_cost=False),
            _compared("weight bytes", old.weight_bytes, new.weight_bytes, size),
            _compared("FLOPs", old.flops, new.flops, count),
        ]
        for column, figures in enumerate((old, new), 1):
            if figures.flops_at_least:
                rows[-1][column] = Cell(f"≥{count(figures.flops_at_least)}")
        if not self.why_not_run:
            rows += _measured("", old, new)
        if old.gradient and new.gradient:
            rows += _measured("gradient's ", old.gradient, new.gradient)
        # Without the note, the fall in parameters looks like pruning.
        has_codes = any(weight.symbol.value.dtype in ("int8", "uint8") for weight in self.weights.added)
        note = PACKED if has_codes and new.num_params < old.num_params else ""
        return Grid(("", "original", "edited", "change"), "<>>>", rows, note)

    def _summary(self) -> Grid:
        """Returns the table on what became of the weights, the output and the gradient."""
        parts = [
            f"{len(group):,} {fate}" + (f" ({count(sum(w.size for w in group))} values)" if group else "")
            for fate, group in self.weights._asdict().items()
        ]
        rows = [[Cell("weights"), Cell(", ".join(parts))]]
        rows += [[Cell("" if index else "output"), cell] for index, cell in enumerate(self._output())]
        if self.gradient_difference:
            rows.append([Cell("gradient"), _gradient(self.gradient_difference)])
        if self.after.out_of_memory or (self.after.gradient and self.after.gradient.out_of_memory):
            offer = f"`%yax fit -m {self.name or '_'}` looks for edits that make its gradient fit"
            rows.append([Cell("memory"), Cell(offer, "bad")])
        return Grid(None, "<<", rows)

    def _output(self) -> list[Cell]:
        """Returns a cell for each thing to say about how the outputs differ."""
        if self.difference is None:
            return [] if self.why_not_run else [self._not_compared()]
        largest, scale, place, _, mismatches, finite_gap, not_finite, relative = self.difference
        cells = self._not_finite(self.difference)
        cells += [Cell(legible(text, 120), "code") for text in mismatches[:MAX_MISMATCHES]]
        if len(mismatches) > MAX_MISMATCHES:
            cells.append(Cell(f"and {len(mismatches) - MAX_MISMATCHES:,} more such changes", "muted"))
        where = f" in {legible(place, 60)}" if place else ""
        if largest is None:
            return cells if mismatches else [Cell("not compared: the function returns no array")]
        if finite_gap:
            cells.append(Cell(f"differs by up to {finite_gap:.3g}{where}, where values reach {scale:.3g}"))
            if relative:
                cells.append(Cell(f"relative error {relative:.2g}"))
        elif any(not_finite):
            cells.append(Cell("equal where both are finite" if finite_gap == 0 else "no value is finite in both"))
        else:
            cells.append(Cell("otherwise equal" if mismatches else "identical"))
        return cells

    def _not_compared(self) -> Cell:
        if self.after.out_of_memory and self.after.time is None:
            fix = "Give `%%yax` a call with a smaller batch, or add `--no-run`"
            return Cell(f"not compared: the edited model ran out of memory. {fix}", "bad")
        return Cell(f"not compared: the {'original' if self.before.out_of_memory else 'comparison'} ran out of memory")

    def _not_finite(self, difference: OutputDifference) -> list[Cell]:
        """Returns a cell on NaNs and infinities, if either output has any."""
        was, now = difference.not_finite
        hint = f"`%yax nan -m {self.name or '_'}` finds where"
        if difference.spoiled:
            also = f", and the original had {was:,}" if was else ""
            return [Cell(f"{counted(difference.spoiled, 'value')} became NaN or inf{also}. {hint}", "bad")]
        if now:
            return [Cell(f"NaN or inf in {counted(now, 'value')}, and in {was:,} of the original. {hint}", "bad")]
        return [Cell(f"is now finite: the original had NaN or inf in {counted(was, 'value')}", "good")] if was else []

    def _changes(self) -> list[Grid]:
        """Returns the diff as a table, if it has rows. Like rows are merged, and only the largest changes are shown."""
        groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for row in self.diff.astype(object).where(self.diff.notna(), None).to_dict("records"):
            is_root = row["primitive"] == "module_call" and not row["type"]
            kind = "the function" if is_root else row["type"] or row["name"] or row["primitive"]
            groups.setdefault((row["status"], kind), []).append(row)
        largest = sorted(groups, key=lambda key: _impact(groups[key]), reverse=True)[:MAX_CHANGES]
        rows = [_change(*key, members) for key, members in groups.items() if key in largest]
        hidden = len(self.diff) - sum(len(groups[key]) for key in largest)
        note = f"and {hidden:,} more in .report.diff" if hidden else ""
        heading = ("diff", "node", "path", "parameters", "FLOPs", "detail")
        return [Grid(heading, "<<<>><", rows, note)] if rows else []


def _gradient(difference: OutputDifference) -> Cell:
    if difference.largest is None:
        return Cell("not compared: the models train no weight in common")
    if difference.spoiled:
        return Cell(f"{counted(difference.spoiled, 'value')} became NaN or inf", "bad")
    if not difference.largest_finite:
        return Cell("identical where finite" if any(difference.not_finite) else "identical")
    error = f"relative error {difference.relative:.2g}, and " if difference.relative else ""
    # The place is a key of a dict, as in `['a/b']`, and is shown without the brackets and quotes.
    return Cell(f"{error}up to {difference.largest_finite:.3g} in {legible(difference.place[2:-2], 60)}")


def _one_line(text: str) -> str:
    return legible(" ".join(line.strip() for line in text.split("\n")), 90)


def _measured(what: str, old: Figures, new: Figures) -> list[list[Cell]]:
    """Returns the rows for time, peak memory and compile time, with `what` before their names."""
    times = _compared(f"{what}time", old.time, new.time, _duration, noise=max(old.time_noise, new.time_noise))
    for column, figures in enumerate((old, new), 1):
        if figures.out_of_memory:
            times[column] = Cell("out of memory", "bad")
    noise = COMPILE_NOISE + COMPILE_SPREAD * min(old.compile_time or 0, new.compile_time or 0)
    return [
        times,
        _compared(f"{what}peak memory", old.peak_memory, new.peak_memory, size),
        _compared(f"{what}compile time", old.compile_time, new.compile_time, _duration, noise=noise),
    ]


def _compared(
    name: str, old: Any, new: Any, show: Callable[[Any], str], *, is_cost: bool = True, noise: float = 0.0
) -> list[Cell]:
    """Returns the row for one figure: its name, both values as `show` writes them, and the change.

    Only a cost is coloured, since fewer parameters are neither good nor bad.
    """
    cells = [Cell(name), *(Cell("unknown", "muted") if x is None else Cell(show(x)) for x in (old, new))]
    if old is None or new is None:
        return [*cells, Cell("")]
    if old == new:
        return [*cells, Cell("same", "muted")]
    if abs(new - old) <= noise:
        return [*cells, Cell("within noise", "muted")]
    tone = ("good" if new < old else "bad") if abs(new - old) > NOTABLE * old else ""
    share = _share(old, new)
    if is_cost:
        return [*cells, Cell(share or f"+{show(new)}", tone)]
    return [*cells, Cell(f"{new - old:+,}" + (f" ({share})" if share else ""))]


def _share(old: float, new: float) -> str:
    """Returns a relative change in percent, or as a factor from twice on. Returns '' if `old` is zero."""
    if not old:
        return ""
    if new >= 2 * old:
        return f"×{new / old:,.1f}"
    percent = 100 * (new - old) / old
    if abs(percent) < 0.01:
        return "<0.01%"
    return f"{percent:+.2g}%" if -99.5 < percent < 99.5 else f"{math.trunc(percent * 10) / 10:+g}%"


def _duration(seconds: float) -> str:
    for unit, length in (("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * length:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds:,.2f} s"


def _impact(rows: Sequence[dict[str, Any]]) -> list[int]:
    """Returns the key by which changes are ranked: parameters first, then FLOPs."""
    return [sum(abs(row[column] or 0) for row in rows) for column in ("params_change", "flops_change")]


def _change(status: str, kind: str, rows: Sequence[dict[str, Any]]) -> list[Cell]:
    """Returns one line for all rows of the diff that did the same to the same kind of node."""
    flops = [row["flops_change"] for row in rows]
    details = {row["detail"] or "" for row in rows}
    return [
        Cell(status, {"added": "good", "removed": "bad"}.get(status, "")),
        Cell(legible(kind) + (f" ×{len(rows):,}" if len(rows) > 1 else "")),
        Cell(legible(_pattern([row["path"] or "" for row in rows]), 60), "code"),
        Cell(_signed(sum(row["params_change"] for row in rows))),
        Cell("unknown", "muted") if None in flops else Cell(_signed(sum(flops))),
        Cell(legible((rows[0]["detail"] or "") + (" …" if len(details) > 1 else ""), 60), "muted"),
    ]


def _signed(number: int) -> str:
    return f"{'+' if number > 0 else '-'}{count(abs(number))}" if number else ""


def _pattern(paths: Sequence[str]) -> str:
    """Returns one text for several paths, such as `block_*/mlp` for `block_0/mlp` and `block_1/mlp`."""
    parts = [path.split("/") for path in paths]
    if len(set(map(len, parts))) == 1:
        return "/".join(map(_step, zip(*parts)))
    # Paths of several lengths keep the steps that all begin and end with, around a `**`.
    shortest = min(map(len, parts))
    start = list(takewhile(lambda step: "*" not in step, map(_step, zip(*parts))))
    end = list(takewhile(lambda step: "*" not in step, map(_step, zip(*map(reversed, parts)))))
    return "/".join([*start, "**", *reversed(end[: shortest - len(start)])])


def _step(names: Sequence[str]) -> str:
    """Returns one text for the names that several paths have at one step: that name, `block_*` or `*`."""
    if len(set(names)) == 1:
        return names[0]
    stems = {name.rstrip("0123456789") for name in names}
    return f"{stems.pop()}*" if len(stems) == 1 else "*"
