"""Names nodes: the kind that a query asks for, and a short query that selects just one node.

A node's `xpath` is made of its kind and its module's path, as in `//Dense[@path="layers_0"]`. It does not spell out the
way from the root, so it still holds in another trace, and after an edit elsewhere.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from yax_nb._tree.node import Node
from yax_nb._tree.symbols import path_text

N = TypeVar("N", bound=Node)
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*\Z")
ALIASES = {"jit", "pjit"}  # these name tests mean every function_call
IN_BLOCKS = ("flash_attention", "chunk_loss")  # these recipes put their blocks into a `jit` of their own name
ATTENTION_AXES = {"batch": -4, "query": -3, "head": -2, "size": -1}  # of the result of a grouped attention
OTHER_NAMES = {"silu": "swish", "hard_silu": "hard_swish"}  # `jax.nn` has two for these functions


def quote(text: str) -> str:
    """Returns `text` as an XPath string. XPath has no escapes, so a text with both kinds of quotes needs `concat`."""
    if '"' not in text:
        return f'"{text}"'
    if "'" not in text:
        return f"'{text}'"
    return "concat(" + ", '\"', ".join(f'"{part}"' for part in text.split('"')) + ")"


def kind_of(node: Node) -> str:
    """Returns the name of a module's type, a function's name, or else the tag."""
    if node._module_ty is not None:
        return node._module_ty.__name__
    return node.name if node.tag == "function_call" and node.name else node.tag


def is_attention(node: Node) -> bool:
    """Returns whether `group("attention")` has made this node."""
    return (node.tag, node.name) == ("function_call", "attention")


def is_named_part(node: Node) -> bool:
    """Returns whether it is a function that the user asked for, which the views show as they do a module."""
    return node._is_group or (node.tag == "function_call" and node.name in IN_BLOCKS)


def xpaths(nodes: Sequence[N]) -> dict[N, str]:
    """Returns the query of each node, given a whole tree in document order.

    Nodes that one query would match are told apart by position.
    """
    root, *rest = nodes
    taken = {node.tag for node in nodes} | ALIASES
    groups: dict[str, list[N]] = defaultdict(list)
    for node in rest:
        groups[f"//{_test(node, taken)}[@path={quote(path_text(node._setting.path))}]"].append(node)
    result = {root: f"/{root.tag}"}
    for query, group in groups.items():
        if len(group) == 1:
            result[group[0]] = query
        else:
            result.update((node, f"({query})[{position}]") for position, node in enumerate(group, 1))
    return result


def _test(node: Node, taken: set[str]) -> str:
    """Returns the XPath step for nodes of this one's kind. The names in `taken` already mean a tag in a query."""
    kind = kind_of(node)
    if node.tag not in ("module_call", "function_call"):
        return kind if _PLAIN_NAME.match(kind) else f"*[@primitive={quote(kind)}]"
    if node._helper:
        return f"module_call[@helper][@entrypoint={quote(node._entrypoint)}]"
    if _PLAIN_NAME.match(kind) and kind not in taken:
        return kind
    if node.tag == "function_call":
        return f"function_call[@name={quote(kind)}]"
    return f"module_call[@type={quote(kind)}][not(@helper)]"
