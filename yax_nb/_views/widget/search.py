"""Finds what is typed into the widget's query box.

The box is more forgiving than `query`: it also takes a part of a name, the name of a weight, or a shape.
"""

import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython

from yax_nb._query.advice.hints import concerns, no_match_hint, value_hint
from yax_nb._query.language.names import names_in
from yax_nb._query.selection import select
from yax_nb._query.xpath import XPath, answer
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import path_text, shape_of
from yax_nb._views.outline import OutlineIndex
from yax_nb._views.rows import legible

# Plain words, such as `layer norm` or `h[3].mlp`.
_WORDS = re.compile(r"\w(?:[\w. -]|/(?!/)|(?<=\w)\[\d+\](?=\.|$))*")
# A shape, such as `(2, 8)`, `f32[2,8]` or `2x8`.
_SHAPE = re.compile(r"(?:\w*\[|\()?(\d+(?:\s*[,x×]\s*\d+)+|(?<=[\[(])\d+(?=,)),?[\])]?")
_SEPARATORS = re.compile(r"[\s_-]")
_WEIGHT = re.compile(r"/(kernel|weight|bias|scale|embedding)$")
_QUOTED = re.compile(r"(['\"])([/(].*)\1", re.DOTALL)  # as pasted from Python


class SearchResult(NamedTuple):
    """The nodes that were found, and a note to display with them."""

    nodes: tuple[Expr, ...] | None = None  # None if nothing was asked, or the answer is a value
    note: str = ""


def search(text: str, index: OutlineIndex, variables: Mapping[str, Any]) -> SearchResult:
    """Returns what `text` finds.

    A shape is looked for among outputs and weights. Words that select nothing as names are looked for inside names,
    types and paths. Anything else is a query.
    """
    text = text.strip()
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[2]
    if shape := _SHAPE.fullmatch(text):
        return _of_shape(tuple(map(int, re.findall(r"\d+", shape[1]))), index)
    is_named = bool(names_in(text) and select(text, index.root))  # then the box shows what a rule would edit
    if _WORDS.fullmatch(text) and not is_named:
        if nodes := _named(text.casefold(), index) or _holding(text, index):
            return SearchResult(nodes)
        if "/" not in text:
            hint = no_match_hint(text, index.root) if names_in(text) else "XPath starts with //."
            return SearchResult(
                (), f"No name, type or path contains “{text}”. {hint.removeprefix(f'Nothing is called `{text}`. ')}"
            )
    xpath = XPath(text, **{**_notebook_variables(), **variables})
    result, notes = answer(xpath, index.root), " ".join(concerns(xpath, index.root))
    if result == ():
        return SearchResult((), no_match_hint(xpath, index.root))
    if isinstance(result, tuple) and all(isinstance(item, Expr) for item in result):
        return SearchResult(result, notes)
    return SearchResult(None, f"= {legible(repr(result), 400)} {notes or value_hint(xpath)}".strip())


def _of_shape(shape: tuple[int, ...], index: OutlineIndex) -> SearchResult:
    """Returns the modules that give that shape or hold a weight of it, or else the primitives that give it."""

    def fits(node: Expr) -> bool:
        own = (weight.symbol for weight in node._held() if weight.path[:-1] == node._setting.path)
        return any(shape_of(symbol.value) == shape for symbol in (*node.outputs, *own))

    nodes = tuple(filter(fits, index.modules)) or tuple(filter(fits, index.nodes[1:]))
    return SearchResult(nodes, "" if nodes else f"No output or weight has the shape {shape}.")


def _holding(name: str, index: OutlineIndex) -> tuple[Expr, ...]:
    """Returns the modules with a weight of that name, such as `kernel`."""
    return tuple(node for node in index.modules if any(w.path == (*node._setting.path, name) for w in node._held()))


def _notebook_variables() -> dict[str, Any]:
    shell = get_ipython()
    names = dict(shell.user_ns if shell else vars(sys.modules["__main__"]))  # a copy: a cell may be running
    return {name: value for name, value in names.items() if isinstance(name, str)}


def _named(text: str, index: OutlineIndex) -> tuple[Expr, ...]:
    """Returns the nodes for plain words. Several are one name, as `layer norm` is, or else the steps of a path."""
    if "/" in text or "." in text:
        return _on_path(text, index) or _containing(text, index)
    return _containing(text, index) or _on_path(text, index)


def _containing(text: str, index: OutlineIndex) -> tuple[Expr, ...]:
    """Returns the nodes whose name or type contains `text`, whatever the letter case and the separators."""
    word = _SEPARATORS.sub("", text) or text
    labels = {(node.name or "", kind_of(node)) for node in index.nodes}
    fitting = {label for label in labels if any(word in _SEPARATORS.sub("", part.casefold()) for part in label)}
    hits = [node for node in index.nodes if (node.name or "", kind_of(node)) in fitting]
    # Half a word is in many primitives, which would bury the modules.
    wanted = [node for node in hits if node.tag in ("module_call", "function_call") or node.tag == text]
    return tuple(node for node in wanted or hits if not node._helper and node.parent is not None)


def _on_path(text: str, index: OutlineIndex) -> tuple[Expr, ...]:
    """Returns the modules whose path contains `text`. A pasted name of a weight finds its module.

    `h.3` finds `h/3` and `h_3`, but never `h/30`.
    """

    def steps(path: str) -> str:
        return re.sub(r"[\s./_\[\]]+", "/", path.casefold()).strip("/")

    wanted = steps(text)
    after_number = r"(?!\d)" if wanted[-1:].isdigit() else ""
    pattern = re.compile(re.escape(wanted) + ("/" if text.endswith(("/", ".")) else after_number))
    paths = {node: steps(path_text(node._setting.path)) for node in index.modules}
    if nodes := tuple(node for node, path in paths.items() if wanted and pattern.search(path)):
        return nodes
    owner = _WEIGHT.sub("", wanted.removeprefix("params/"))
    return tuple(node for node, path in paths.items() if path and path == owner)
