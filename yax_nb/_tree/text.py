"""A tree as indented text, and the short forms of numbers and signatures that all views share."""

import re
from collections.abc import Sequence

from yax_nb._tree.attributes import data_arguments
from yax_nb._tree.naming import is_named_part, kind_of
from yax_nb._tree.node import Node
from yax_nb._tree.symbols import Symbol, describe

MAX_LINES = 60
MAX_SYMBOLS = 3


def count(number: float) -> str:
    """Returns a text such as `81.9M`."""
    for unit in ("", "K", "M", "G", "T", "P"):
        if abs(number) < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:.3g}E"


def label(node: Node) -> str:
    """Returns a text such as `query: Dense`, `Embed_0: Embed.attend`, `relu` or `add`."""
    kind = kind_of(node)
    if node.tag != "module_call":
        return kind
    if node._module_ty is None:
        return f"Mox {node._entrypoint}"
    method = "" if node._entrypoint == "__call__" else f".{node._entrypoint}"
    return f"{node.name}: {kind}{method}" if node.name else f"{kind}{method}"


def symbols(values: Sequence[Symbol]) -> str:
    """Returns the types of the first few values, as in `float32[2,10], int32[2]`."""
    shown = [describe(symbol.value) for symbol in values[:MAX_SYMBOLS]]
    if len(values) > MAX_SYMBOLS:
        shown.append(f"+{len(values) - MAX_SYMBOLS} more")
    return ", ".join(shown) or "()"


def render(node: Node) -> str:
    """Returns a node's repr: as many whole levels as fit in `MAX_LINES`. Function bodies stay closed."""
    # Choose the depth. Two levels are always opened, even if they must be cut short.
    depth, lines, level = 0, 1, _shown_children(node, top=True)
    while level and (depth < 2 or lines + len(level) <= MAX_LINES):
        depth, lines = depth + 1, lines + len(level)
        level = [child for parent in level for child in _shown_children(parent)]
    # Write the lines, depth first.
    out: list[str] = []
    stack = [(node, 0)]
    while stack and len(out) < MAX_LINES:
        current, indent = stack.pop()
        children = _shown_children(current, top=current is node)
        closed = " …" if children and indent == depth else ""
        out.append("  " * indent + _line(current) + closed)
        if not closed:
            stack.extend((child, indent + 1) for child in reversed(children))
    if stack:
        out.append(f"… and {len(stack):,} more")
    return "\n".join(out)


def _shown_children(node: Node, top: bool = False) -> Sequence[Node]:
    """Returns the children to list. A function shows its own only if it is the `top` node, or holds a part."""
    is_leaf_function = node.tag == "function_call" and not top and not _holds_parts(node)
    return () if is_leaf_function else node.children


def _holds_parts(node: Node) -> bool:
    """Returns whether a module or a named part is anywhere below the node."""
    return any(child.tag == "module_call" or is_named_part(child) or _holds_parts(child) for child in node.children)


def _line(node: Node) -> str:
    """Returns one node's line of the repr: its label, its signature, and any notes."""
    name = label(node)
    parts = [name if name.isprintable() else repr(name), f"{symbols(data_arguments(node))} -> {symbols(node.outputs)}"]
    if node.tag == "scan":
        parts.append(f"x{node._params['length']}")
    if node._costs.num_params:
        parts.append(f"{count(node._costs.num_params)} params")
    if node._setting.phase == "backward":
        parts.append("[backward]")
    if node._setting.added:
        parts.append("[added]")
    if node._setting.edited_in:
        parts.append(f"[{only_in(node._setting.edited_in)}]")
    return "  ".join(parts)


def only_in(iterations: Sequence[int]) -> str:
    """Returns a text such as `edited in iterations 0, 2`."""
    listed = ", ".join(map(str, iterations[:4])) + (f", … {iterations[-1]}" if len(iterations) > 4 else "")
    return f"edited in iteration{'s' if len(iterations) > 1 else ''} {listed}"


def size(num_bytes: int) -> str:
    """Returns a text such as `1.2 MB`."""
    return re.sub(r"[A-Z]?$", r" \g<0>B", count(num_bytes), count=1)
