"""What the widget's query box finds."""

import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython

from yax_nb._query.hints import no_match_hint
from yax_nb._query.xpath import XPath, query
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import path_text
from yax_nb._views.outline import Index
from yax_nb._views.rows import legible

_WORDS = re.compile(r"\w(?:[\w. -]|/(?!/)|(?<=\w)\[\d+\](?=\.|$))*")
_SEPARATORS = re.compile(r"[\s_-]")
_WEIGHT = re.compile(r"/(kernel|weight|bias|scale|embedding)$")
_QUOTED = re.compile(r"(['\"])([/(].*)\1", re.DOTALL)  # as pasted from Python


class Found(NamedTuple):
    nodes: tuple[Expr, ...] | None = None  # None if nothing was asked, or the answer is a value
    note: str = ""


def search(text: str, index: Index, variables: Mapping[str, Any]) -> Found:
    """Plain words are looked for in names, types and paths. Anything else is XPath."""
    text = text.strip()
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[2]
    if _WORDS.fullmatch(text):
        if nodes := _named(text.casefold(), index):
            return Found(nodes)
        if "/" not in text:
            return Found((), f"No name, type or path contains “{text}”. XPath starts with //.")
    xpath = XPath(text, **{**_notebook_variables(), **variables})
    result = query(xpath, index.root)
    if result == ():
        return Found((), no_match_hint(xpath, index.root))
    if isinstance(result, tuple) and all(isinstance(item, Expr) for item in result):
        return Found(result)
    return Found(None, "= " + legible(repr(result), 400))


def _notebook_variables() -> dict[str, Any]:
    shell = get_ipython()
    names = dict(shell.user_ns if shell else vars(sys.modules["__main__"]))  # a copy: a cell may be running
    return {name: value for name, value in names.items() if isinstance(name, str)}


def _named(text: str, index: Index) -> tuple[Expr, ...]:
    """Several words are one name, as `layer norm` is, or else the steps of a path."""
    if "/" in text or "." in text:
        return _on_path(text, index) or _containing(text, index)
    return _containing(text, index) or _on_path(text, index)


def _containing(text: str, index: Index) -> tuple[Expr, ...]:
    word = _SEPARATORS.sub("", text) or text
    labels = {(node.name or "", kind_of(node)) for node in index.nodes}
    fitting = {label for label in labels if any(word in _SEPARATORS.sub("", part.casefold()) for part in label)}
    hits = [node for node in index.nodes if (node.name or "", kind_of(node)) in fitting]
    # Half a word is in many primitives, which would bury the modules.
    wanted = [node for node in hits if node.tag in ("module_call", "function_call") or node.tag == text]
    return tuple(node for node in wanted or hits if not node._helper and node.parent is not None)


def _on_path(text: str, index: Index) -> tuple[Expr, ...]:
    """`h.3` is `h/3` and `h_3`, and never `h/30`. A pasted name of a weight finds its module."""

    def steps(path: str) -> str:
        return re.sub(r"[\s./_\[\]]+", "/", path.casefold()).strip("/")

    wanted = steps(text)
    ending = "/" if text.endswith(("/", ".")) else r"(?!\d)" if wanted[-1:].isdigit() else ""
    pattern = re.compile(re.escape(wanted) + ending)
    paths = {node: steps(path_text(node._setting.path)) for node in index.modules}
    if nodes := tuple(node for node, path in paths.items() if wanted and pattern.search(path)):
        return nodes
    owner = _WEIGHT.sub("", wanted.removeprefix("params/"))
    return tuple(node for node, path in paths.items() if path and path == owner)
