"""Nodes as plain data: the layout that the JSON and YSON exports share."""

import math
from typing import TYPE_CHECKING, Any

from yax_nb._interpreter import deep_and_allocating
from yax_nb._tree.symbols import Symbol, dtype_of, shape_of

if TYPE_CHECKING:
    from yax_nb._tree.nodes import Expr

FORMAT_VERSION = 1


@deep_and_allocating
def to_dict(node: "Expr", recursively: bool) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **_record(node, recursively)}


def _record(node: "Expr", recursively: bool) -> dict[str, Any]:
    record = {
        "primitive": node.tag,
        "attrs": {name: _portable(value) for name, value in node.attrs.items()},
        "inputs": [_symbol(symbol) for symbol in node.inputs],
        "outputs": [_symbol(symbol) for symbol in node.outputs],
    }
    if recursively:
        record["children"] = [_record(child, True) for child in node.children]
    return record


def _symbol(symbol: Symbol) -> dict[str, Any]:
    return {"shape": list(shape_of(symbol.value)), "dtype": dtype_of(symbol.value)}


def _portable(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_portable(item) for item in value]
    # JSON has no inf or nan.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
