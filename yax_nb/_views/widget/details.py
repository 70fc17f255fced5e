"""Collects all that the widget's panel says about one node."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from yax_nb._analyse.weight_table import placement
from yax_nb._errors import YaxError
from yax_nb._tree import attributes, naming, text
from yax_nb._tree.dataflow import consumers, producers
from yax_nb._tree.nodes import Expr, is_module
from yax_nb._tree.snippets import place
from yax_nb._tree.source import source
from yax_nb._tree.symbols import Weight, path_text
from yax_nb._views.outline import OutlineIndex
from yax_nb._views.rows import flops_text, flops_unit, legible, name_and_type, short_shape

Item = TypeVar("Item")

MAX_ITEMS = 200  # in one list
MAX_VALUE = 400  # characters
MAX_SOURCE = 20_000  # characters
# The page's style for each kind of token that Pygments gives.
_TOKENS = {
    "Keyword": "keyword",
    "Operator.Word": "keyword",
    "Name.Builtin": "builtin",
    "Name.Function": "definition",
    "Name.Class": "definition",
    "Name.Decorator": "definition",
    "Literal.String": "string",
    "Literal.Number": "number",
    "Comment": "comment",
}


def details(node: Expr, index: OutlineIndex) -> dict[str, Any]:
    """Returns the panel's contents as JSON. `ViewerSession.details` adds what needs a row, a table or arguments."""
    name, type_name = name_and_type(node)
    costs = node._costs
    figures = [(f"{costs.num_params:,}", "params"), text.size(costs.param_bytes).split()] if costs.num_params else []
    figures.append((flops_text(costs.work), flops_unit(costs.work)))
    shown = [(legible(key), legible(value, MAX_VALUE)) for key, value in node.attrs.items()][:MAX_ITEMS]

    def link(other: Expr) -> dict[str, str]:
        return {"key": str(index.numbers[other]), "label": legible(text.label(other))}

    return {
        "name": name,
        "type": type_name,
        "hue": index.hues.get(naming.kind_of(node)) if node.tag == "module_call" else None,
        "xpath": node.xpath,
        "like": like(node),
        "figures": figures,
        "fields": [pair for pair in shown if pair[0] not in attributes.RESERVED],
        "attrs": [pair for pair in shown if pair[0] in attributes.RESERVED],
        "inputs": _some(node.arguments, short_shape),
        "outputs": _some(node.outputs, short_shape),
        "weights": _some(node.weights, lambda weight: _weight(weight, node, index), 24),
        "producers": _some(_outermost(producers(node), index), link),
        "consumers": _some(_outermost(consumers(node), index), link),
        "source": _source(node),
    }


def like(node: Expr) -> str:
    """Returns a query for every module of the same type, or every call of the same function, helper or primitive."""
    return node.xpath.removeprefix("(").partition("[@path=")[0]


def _some(items: Sequence[Item], show: Callable[[Item], Any], limit: int = MAX_ITEMS) -> tuple[list[Any], int]:
    """Returns the first `limit` items as `show` gives them, and how many are left out."""
    return [show(item) for item in items[:limit]], max(0, len(items) - limit)


def _outermost(nodes: Sequence[Expr], index: OutlineIndex) -> list[Expr]:
    """Drops the neighbours that lie inside another, unless they are modules. Dataflow gives them at every level."""
    modules = {node for node in nodes if node.tag in ("module_call", "function_call")}
    inside = [node for node in nodes if node in index.numbers]
    return [node for node in inside if is_module(node) or modules.isdisjoint(node._ancestry)]


def _weight(weight: Weight, node: Expr, index: OutlineIndex) -> dict[str, Any]:
    prefix = node._setting.path
    path = weight.path[len(prefix) :] if weight.path[: len(prefix)] == prefix else weight.path
    notes = [] if weight.collection == "params" else [weight.collection]
    if weight.identity in index.shared.get(node, ()):
        notes.append("shared")
    if weight.sharding is not None:
        notes.append(placement(weight.sharding))
    return {
        "name": legible(path_text(path), MAX_VALUE),
        "shape": short_shape(weight.symbol),
        "notes": list(map(legible, notes)),
    }


def _source(node: Expr) -> dict[str, Any] | None:
    """Returns a node's source as lines of (style, text) pieces, or None if it has none."""
    try:
        code = source(node)
    except YaxError:
        return None
    lines: list[list[tuple[str, str]]] = [[]]
    for kind, start, length in code.tokens:
        if start > MAX_SOURCE:
            lines.append([("comment", "…")])
            break
        style = next((style for prefix, style in _TOKENS.items() if kind.startswith(prefix)), "")
        first, *rest = code.text[start : start + min(length, MAX_SOURCE)].split("\n")
        if lines[-1] and lines[-1][-1][0] == style:  # join pieces of one style
            first = lines[-1].pop()[1] + first
        lines[-1].append((style, first))
        lines += ([(style, piece)] for piece in rest)
    return {
        "place": legible(place(code.file, code.marked or code.line, is_short=True)),
        "lines": lines,
        "marked": None if code.marked is None else code.marked - code.line,
    }
