"""What the widget's query box finds."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from yax_nb._query.hints import no_match_hint
from yax_nb._query.xpath import XPath, query
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import path_text
from yax_nb._views.outline import Index
from yax_nb._views.rows import legible

_WORD = re.compile(r"\w[\w.-]*(/[\w.-]*)*")
_QUOTED = re.compile(r"(['\"])([/(].*)\1", re.DOTALL)  # as pasted from Python


class Found(NamedTuple):
    nodes: tuple[Expr, ...] | None = None  # None if nothing was asked, or the answer is a value
    note: str = ""


def search(text: str, index: Index, variables: Mapping[str, Any]) -> Found:
    """A plain word is looked for in names and types. Anything else is XPath."""
    text = text.strip()
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[2]
    if not text:
        return Found()
    if _WORD.fullmatch(text):
        nodes = _containing(text.casefold(), index)
        if nodes or "/" not in text:
            return Found(nodes, "" if nodes else f"No name or type contains “{text}”. XPath starts with //.")
    xpath = XPath(text, **variables)
    result = query(xpath, index.root)
    if result == ():
        return Found((), no_match_hint(xpath, index.root))
    if isinstance(result, tuple) and all(isinstance(item, Expr) for item in result):
        return Found(result)
    return Found(None, "= " + legible(repr(result), 400))


def _containing(word: str, index: Index) -> tuple[Expr, ...]:
    if "/" in word:
        paths = ((path_text(node._setting.path).casefold(), node) for node in index.modules)
        return tuple(node for path, node in paths if word in path)
    hits = [node for node in index.nodes if word in f"{node.name or ''} {kind_of(node)}".casefold()]
    # Half a word is in many primitives, which would bury the modules.
    wanted = [node for node in hits if node.tag in ("module_call", "function_call") or node.tag == word]
    return tuple(node for node in wanted or hits if not node._helper and node.parent is not None)
