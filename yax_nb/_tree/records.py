"""Nodes as plain data: the layout that the JSON and YSON exports share.

Other programs read this layout, so docs/reference/exports.md fixes it and `FORMAT_VERSION` numbers it.
"""

import math
from typing import Any

from yax_nb._tree.node import Node
from yax_nb._tree.symbols import Symbol, dtype_of, shape_of

FORMAT_VERSION = 1


def to_dict(node: Node, recursively: bool) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **_record(node, recursively)}


def _record(node: Node, recursively: bool) -> dict[str, Any]:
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
    """Returns an attribute's value in a form that JSON can hold."""
    if isinstance(value, tuple):
        return [_portable(item) for item in value]
    # JSON has no inf or nan.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
