"""Writes a tree as HTML that needs no kernel and no script. It still reads and folds with its styles stripped.

This is what a saved notebook shows. Every row must be in the text, so there is a budget of rows. Importing this module
gives nodes their `_repr_html_`.
"""

from collections import deque
from collections.abc import Collection, Iterator
from functools import cache
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from yax_nb._tree.nodes import Expr
from yax_nb._views import rows
from yax_nb._views.outline import Entry, Outline, OutlineIndex

if TYPE_CHECKING:
    from yax_nb._views.widget.heat import Heat

CELL_ROWS = 250  # a notebook keeps a copy for every output
PAGE_ROWS = 5000
_LIST = '<ul style="list-style:none">'  # an inline style outlives JupyterLab's sanitiser
_CUT = '<div class="yax-cut">Left out to keep this small. yax.show has it.</div>'


def to_html(node: Expr, highlighted: Collection[Expr] = (), heat: "Heat | None" = None) -> str:
    """Returns a fragment for a cell's output."""
    return _HtmlWriter(node, highlighted, CELL_ROWS, heat).html()


def to_page(node: Expr, highlighted: Collection[Expr] = ()) -> str:
    """Returns a whole document, which is light or dark as the browser prefers."""
    title = escape(rows.name_and_type(next(iter(OutlineIndex(node).modules), node))[0])
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta name="color-scheme" content="light dark"><title>{title}</title>'
        "<style>body{max-width:1100px;margin:16px auto;padding:0 16px}"
        "body .yax-plain{width:100%;max-height:calc(100vh - 32px)}</style></head>\n"
        f"<body>{_HtmlWriter(node, highlighted, PAGE_ROWS).html()}</body></html>\n"
    )


@cache
def asset(name: str) -> str:
    return (Path(__file__).parent / "static" / name).read_text(encoding="utf-8")


class _HtmlWriter:
    """Chooses at most `budget` rows when it is made, and writes them in `html`."""

    def __init__(self, node: Expr, highlighted: Collection[Expr], budget: int, heat: "Heat | None" = None) -> None:
        self.index, self.heat = OutlineIndex(node), heat
        self.highlighted = self.index.numbers.keys() & highlighted
        pinned = [*self.highlighted, *(each for each in (heat.nodes if heat else ()) if not each._helper)]
        self.outline = Outline(self.index, primitives=not self.index.modules, pinned=pinned)
        self.insides = Outline(self.index, primitives=True)  # for what is inside a leaf of `outline`
        self.budget = budget
        self.lists: dict[str, tuple[Entry, ...]] = {}  # the rows that are written below each row, by its key
        self.open = {entry.key for entry in self._opening() if self._include(entry, self.outline)}
        self._include_more()
        self.widths = {"type": 6, "in": 6, "out": 8}  # of the columns, in characters; they grow as rows are written
        self.marked = 0  # the highlighted rows written so far

    def html(self) -> str:
        tree = self._item(self.outline.root, self.index.root)
        widths = ";".join(f"--yax-{name}:{width}ch" for name, width in self.widths.items())
        notes = [rows.summary(self.index)]
        if self.heat and self.heat.note:
            notes.append(escape(self.heat.note))
        if len(self.highlighted) > (1 if self.heat else 0):  # the hottest node is marked, but is no match
            notes.append(f"{self.marked:,} of {len(self.highlighted):,} matches shown")
        heading = "<span></span><span></span><samp></samp><samp></samp><span></span><span></span>"
        if self.heat:
            heading += f'<span class="yax-warmth">{escape(rows.legible(self.heat.column))}</span>'
        return (
            f'<div class="yax-plain" style="{widths}"><style>{asset("plain.css")}</style>'
            f'<div class="yax-tree"><div class="yax-entry yax-heading">{heading}</div>{_LIST}{tree}</ul>'
            f'</div><div class="yax-total">{" · ".join(notes)}</div></div>'
        )

    def _opening(self) -> Iterator[Entry]:
        """Yields the rows that start open: the usual ones, and those above each highlighted node."""
        yield from self.outline.opening()
        for number in sorted(map(self.index.numbers.__getitem__, self.highlighted))[: self.budget]:
            yield from self.outline.path(number)[:-1]

    def _include(self, entry: Entry, outline: Outline) -> bool:
        """Lists the children of `entry` if the budget allows, and returns whether they are listed."""
        if entry.key not in self.lists and 0 < len(children := outline.children(entry)) <= self.budget:
            self.lists[entry.key] = children
            self.budget -= len(children)
        return entry.key in self.lists

    def _include_more(self) -> None:
        """Spends the rest of the budget on modules, level by level, then on what is inside the leaves."""
        queue, leaves = deque([self.outline.root]), deque[Entry]()
        for outline, waiting in ((self.outline, queue), (self.insides, leaves)):
            while waiting and self.budget:
                entry = waiting.popleft()
                if self._include(entry, outline):
                    waiting.extend(self.lists[entry.key])
                elif outline is self.outline and not outline.opens(entry):
                    leaves.append(entry)

    def _item(self, entry: Entry, holder: Expr) -> str:
        """Returns a row with all that is listed below it. `holder` is as for `rows.describe`."""
        row = rows.describe(entry, holder, self.index)
        content = f' class="yax-entry yax-n-{row["kind"]}">{self._cells(entry, row)}'
        if entry.key in self.lists:
            items = "".join(
                [self._item(child, holder if entry.inner else entry.nodes[0]) for child in self.lists[entry.key]]
            )
            heading = f"<details{' open' if entry.key in self.open else ''}><summary{content}</summary>"
            return f"<li>{heading}{_LIST}{items}</ul></details></li>"
        if self.outline.opens(entry):
            return f"<li><details><summary{content}</summary>{_CUT}</details></li>"
        return f"<li><div{content}</div></li>"

    def _cells(self, entry: Entry, row: rows.OutlineRow) -> str:
        name = f"<b>{escape(row['name'])}</b>"
        if entry.kind == "node" and entry.nodes[0] in self.highlighted:
            name = f"<mark>{name}</mark>"
            self.marked += 1
        for kind, label in row["badges"]:
            name += f' <small class="yax-badge yax-badge-{kind}">{escape(label)}</small>'
        swatch = "" if row["hue"] is None else f'<i class="yax-swatch" style="--yax-hue:{row["hue"]}"></i>'
        ins, outs = _shapes(*row["ins"]), _shapes(*row["outs"])
        outs = f"→ {outs}" if outs else ""
        for column, width in (("type", min(len(row["type"]), 36) + 2), ("in", len(ins)), ("out", len(outs))):
            self.widths[column] = max(self.widths[column], width)
        cells = [
            f"<span>{name}</span>",
            f"<span>{swatch}{escape(row['type'])}</span>",
            *(f"<samp>{escape(shapes)}</samp>" for shapes in (ins, outs)),
            _amount(*row["params"], "params"),
            _amount(*row["flops"], "FLOPs"),
        ]
        return " ".join([*cells, _warmth(self.heat, entry)] if self.heat else cells)


def _shapes(shapes: list[tuple[str, str]], count: int) -> str:
    if not shapes:
        return ""
    dtype, dims = shapes[0]
    return f"{dtype}[{dims}]" + (f" +{count - 1}" if count > 1 else "")


def _amount(number: str, share: float, unit: str) -> str:
    """Returns a cell with a number and a bar for its share. A small share is widened so that it can be seen."""
    if not number:
        return "<span></span>"
    bar = max(share, 0.02) if share else 0
    return f'<span class="yax-sum" style="--yax-share:{bar:.0%}">{number}<small> {unit}</small></span>'


def _warmth(heat: "Heat", entry: Entry) -> str:
    """Returns a row's cell in the heat column."""
    if (cell := heat.cell(entry)) is None:
        return '<span class="yax-warmth"></span>'
    value, strength, is_own = cell
    look = f'class="yax-warmth yax-{"own" if is_own else "inner"}" style="--yax-share:{strength}"'
    return f"<span {look}><small>{escape(rows.legible(heat.column))} </small>{escape(value)}</span>"


# IPython looks for this on the object, and the tree knows nothing of its views.
Expr._repr_html_ = lambda node: to_html(node)  # type: ignore[attr-defined]
