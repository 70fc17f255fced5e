"""Words one row of an outline: its name, shapes, costs and badges. The widget and the static HTML both draw that."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import TypedDict

from yax_nb._tree import text
from yax_nb._tree.costs import together
from yax_nb._tree.naming import kind_of
from yax_nb._tree.node import Work
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import Symbol, dtype_of, shape_of
from yax_nb._views.forms import form_names
from yax_nb._views.outline import Entry, OutlineIndex

MAX_NAME = 80
_DTYPE = re.compile(r"^(b?f)loat|^(u)int|^(i)nt|^(c)omplex")


class OutlineRow(TypedDict):
    """All that is displayed for one `Entry`. It goes to the widget's page as JSON."""

    key: str
    kind: str
    name: str
    type: str
    hue: int | None
    ins: tuple[list[tuple[str, str]], int]  # the first few shapes, and how many there are
    outs: tuple[list[tuple[str, str]], int]
    params: tuple[str, float]  # and its share of the whole
    flops: tuple[str, float]
    badges: list[tuple[str, str]]  # the style and the text of each


def legible(value: object, limit: int = MAX_NAME) -> str:
    """Returns `value` as one line of at most `limit` characters, with control characters escaped as in Python."""
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value)[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 1] + "…"


def short_shape(symbol: Symbol) -> tuple[str, str]:
    """Returns a dtype and a shape as a jaxpr prints them: `("f32", "2,10")`."""
    dtype = _DTYPE.sub(lambda match: match[match.lastindex or 0], dtype_of(symbol.value))
    return dtype, ",".join(map(str, shape_of(symbol.value)))


def name_and_type(node: Expr) -> tuple[str, str]:
    if node.tag != "module_call":
        return legible(kind_of(node)), "function" if node.tag == "function_call" else ""
    entrypoint = node._entrypoint
    if node._module_ty is None:
        return legible(entrypoint), "Mox"
    method = "" if entrypoint == "__call__" else f".{entrypoint}"
    name = method if node._helper and method else node.name or kind_of(node)
    return legible(name), legible(kind_of(node) + method)


def totals(nodes: Sequence[Expr]) -> tuple[int, Work]:
    """Returns the parameters and FLOPs of siblings together. A weight that they share counts once."""
    sizes = {w.identity: w.size for node in nodes for w in node.weights if w.is_counted}
    return sum(sizes.values()), together(nodes)


def flops_text(work: Work) -> str:
    """Returns `1.2K`, or `≥1.2K` for a lower bound, or `?` if no part of the work could be counted."""
    if work.uncounted:
        return f"≥{text.count(work.counted)}" if work.counted else "?"
    return text.count(work.counted)


def flops_unit(work: Work) -> str:
    return f"FLOPs (uncounted: {', '.join(sorted(work.uncounted))})" if work.uncounted else "FLOPs"


def summary(index: OutlineIndex) -> str:
    """Returns the line of totals for a whole tree."""
    costs = index.root._costs
    parts = [
        f"{costs.num_params:,} parameters ({text.size(costs.param_bytes)})" if costs.num_params else "",
        f"{flops_text(costs.work)} {flops_unit(costs.work)}",
        counted(len(index.modules), "module call") if index.modules else "",
        counted(len(index.nodes), "node"),
    ]
    return " · ".join(filter(None, parts))


def counted(number: int, noun: str) -> str:
    """Returns `1 node` or `1,024 nodes`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe(entry: Entry, holder: Expr, index: OutlineIndex) -> OutlineRow:
    """Returns what the row for `entry` displays. `holder` is the nearest node above with a row, or the root."""
    first, last = entry.nodes[0], entry.nodes[-1]
    name, type_name = name_and_type(first) if entry.kind == "node" else _group_name_and_type(entry)
    params, work = totals(entry.nodes)
    whole = index.root._costs
    has_shapes = entry.kind in ("node", "run")
    return OutlineRow(
        key=entry.key,
        kind=_kind(first) if entry.kind == "node" else entry.kind,
        name=name,
        type=type_name,
        hue=index.hues.get(kind_of(first)) if type_name and first.tag == "module_call" else None,
        ins=_shapes(first.arguments if has_shapes else ()),
        outs=_shapes(last.outputs if has_shapes else ()),
        params=(text.count(params) if params else "", _share(params, whole.num_params)),
        flops=(flops_text(work) if any(work) else "", _share(work.counted, whole.work.counted)),
        badges=_badges(entry, holder, index),
    )


def _kind(node: Expr) -> str:
    if node.tag == "module_call":
        return "root" if node._module_ty is None else "module"
    if node.tag == "function_call":
        return "function"
    return "flow" if node.children else "primitive"


def _group_name_and_type(entry: Entry) -> tuple[str, str]:
    period = len(entry.nodes) // entry.blocks
    if entry.kind == "more":
        return f"{entry.blocks:,} more like {'it' if period == 1 else 'these'}", ""
    last = entry.nodes[-period if entry.kind == "run" else -1]  # a run is named by the first node of each block
    name = " … ".join(dict.fromkeys(name_and_type(node)[0] for node in (entry.nodes[0], last)))
    if entry.kind == "range":
        return name, ""
    block = entry.nodes[:period]
    return name, name_and_type(block[0])[1] if period == 1 else legible(", ".join(map(kind_of, block)), 32)


def _shapes(symbols: Sequence[Symbol]) -> tuple[list[tuple[str, str]], int]:
    return [short_shape(symbol) for symbol in symbols[: text.MAX_SYMBOLS]], len(symbols)


def _share(number: int, whole: int) -> float:
    return float(f"{min(1, number / whole):.3g}") if whole else 0


def _badges(entry: Entry, holder: Expr, index: OutlineIndex) -> list[tuple[str, str]]:
    """Returns a style and a text for each badge. What the row of `holder` says already is not repeated."""
    if entry.kind == "range":
        return [("plain", counted(len(entry.nodes), "node"))]
    if entry.kind == "more":
        return []
    node = entry.nodes[0]
    setting, outer = node._setting, holder._setting
    badges = [("run", f"×{entry.blocks:,}")] if entry.kind == "run" else []
    if node.tag == "scan":
        badges.append(("transform", f"×{node._params['length']:,}"))
    badges += (("transform", name) for name in _transforms(node, holder))
    badges += (("plain", f"branch {number}") for number in _branches(node, holder))
    badges += (("added", name) for name in form_names(node))
    if node in index.shared:
        badges.append(("shared", "shared"))
    if setting.phase == "backward" and outer.phase != "backward":
        badges.append(("backward", "backward"))
    if setting.added and not outer.added:
        badges.append(("added", "added"))
    if setting.edited_in:
        badges.append(("added", text.only_in(setting.edited_in)))
    return badges


def _branches(node: Expr, holder: Expr) -> list[int | None]:
    """Returns the branch that leads to `node` in each `cond` from `holder` down."""
    chain = (*node._ancestry[len(holder._ancestry) :], node)
    return [inner._setting.branch for outer, inner in pairwise(chain) if outer.tag == "cond"]


def _transforms(node: Expr, holder: Expr) -> list[str]:
    """Returns the transforms that begin between `holder` and `node`, and so have no row of their own."""
    between = node._ancestry[len(holder._ancestry) + 1 :]
    lengths = iter([each._params["length"] for each in between if each.tag == "scan"])
    names = list(node._setting.transforms[len(holder._setting.transforms) :])
    if holder.tag in names:
        names.remove(holder.tag)
    shown = (f"scan ×{length:,}" if name == "scan" and (length := next(lengths, 0)) else name for name in names)
    return list(dict.fromkeys(shown))
