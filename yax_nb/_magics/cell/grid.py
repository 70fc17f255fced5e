"""Small tables, as aligned text and as HTML.

A report is a title and a few grids, so that its words are chosen once for terminals and notebooks alike.
"""

import re
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

# Inline and relative to the page's own colours, so that they suit any theme and outlive a sanitiser.
_TONES = {
    "": "",
    "muted": "opacity:.65;",
    "code": "font-family:ui-monospace,Menlo,Consolas,monospace;font-size:.92em;",
    "good": "color:#22994f;font-weight:600;",
    "bad": "color:#e0523f;font-weight:600;",
}
_RULE = "1px solid rgba(128,128,128,.3)"


class Cell(NamedTuple):
    """The text of one cell, and how to style it."""

    text: str
    tone: str = ""  # a key of `_TONES`; only HTML shows it


class Grid(NamedTuple):
    """One table. A column with no text in any row is not shown."""

    heading: Sequence[str] | None
    alignment: str  # `<` or `>` for each column
    rows: Sequence[Sequence[Cell]]
    note: str = ""  # a line below the table

    def without_empty_columns(self) -> "Grid":
        kept = [index for index in range(len(self.alignment)) if any(row[index].text for row in self.rows)]
        return self._replace(
            heading=[self.heading[index] for index in kept] if self.heading else self.heading,
            alignment="".join(self.alignment[index] for index in kept),
            rows=[[row[index] for index in kept] for row in self.rows],
        )


def as_text(title: str, grids: Sequence[Grid]) -> str:
    return "\n\n".join([title, *(_text(grid.without_empty_columns()) for grid in grids)])


def _text(grid: Grid) -> str:
    rows = [*([grid.heading] if grid.heading else []), *([cell.text for cell in row] for row in grid.rows)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "   ".join(f"{text:{side}{width}}" for text, side, width in zip(row, grid.alignment, widths)).rstrip()
        for row in rows
    ]
    return "\n".join([*lines, grid.note]).rstrip("\n")


def as_html(title: str, grids: Sequence[Grid]) -> str:
    tables = "".join(_html(grid.without_empty_columns()) for grid in grids)
    frame = f"display:inline-block;max-width:100%;box-sizing:border-box;border:{_RULE};border-radius:8px"
    return (
        f'<div class="yax-report" style="{frame};font-size:13px;font-variant-numeric:tabular-nums">'
        '<div style="padding:7px 14px;font-weight:600;background:rgba(128,128,128,.08)">'
        f"{escape(title)}</div>"
        f"{tables}</div>"
    )


def _marked_up(cell: Cell) -> str:
    """Returns the cell's text as HTML, with what stands in backticks set as code."""
    text = escape(cell.text)
    return text if cell.tone == "code" else re.sub("`([^`]+)`", rf'<span style="{_TONES["code"]}">\1</span>', text)


def _html(grid: Grid) -> str:
    def row(tag: str, cells: Sequence[Cell]) -> str:
        styled = (
            f'<{tag} style="padding:2px 12px;border:0;max-width:none;font-weight:400;vertical-align:top;'
            f"text-align:{'left' if side == '<' else 'right;white-space:nowrap'};{_TONES[cell.tone]}"
            f'">{_marked_up(cell)}</{tag}>'
            for cell, side in zip(cells, grid.alignment)
        )
        return f'<tr style="background:none">{"".join(styled)}</tr>'

    heading = row("th", [Cell(text, "muted") for text in grid.heading]) if grid.heading else ""
    body = "".join(row("td", cells) for cells in grid.rows)
    note = f'<div style="padding:2px 12px;{_TONES["muted"]}">{escape(grid.note)}</div>' if grid.note else ""
    table = "margin:0;border:0;border-collapse:collapse;table-layout:auto;font-size:inherit;color:inherit"
    return (
        f'<div style="padding:6px 2px;border-top:{_RULE};overflow-x:auto">'
        f'<table style="{table}">{heading}{body}</table>{note}</div>'
    )
