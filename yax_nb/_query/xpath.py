"""`XPath` and `query`."""

import re
import sys
from collections.abc import Iterator, KeysView, Mapping, ValuesView
from typing import Any

from yax_nb._errors import QueryError, warn
from yax_nb._query import syntax
from yax_nb._query.document import Document, document_of
from yax_nb._query.parser import parse
from yax_nb._query.planning import plan
from yax_nb._query.rewriting import find, is_outside_brackets, spliced
from yax_nb._query.stamps import are_rows, nodes_of_rows
from yax_nb._query.tokens import did_you_mean, mistake, nearest
from yax_nb._tree.attributes import plain
from yax_nb._tree.nodes import Expr, require_node


class XPath:
    """As `re.compile`, but for a query: checked at once, and reusable on any Mox.

    Keyword arguments give `$name` its value wherever the query is used: `XPath("//*[@features=$n]", n=10)`.

    >>> wide = yax.XPath("//Dense[@features > $n]/@name", n=4)
    >>> yax.query(wide, mox)
    ('layers_0',)
    """

    text: str
    variable_names: tuple[str, ...]  # every `$name` in the text
    variables: dict[str, Any]  # those that have a value

    def __init__(self, text: "str | XPath", /, **variables: Any) -> None:
        if isinstance(text, XPath):
            variables = {**text.variables, **variables}
            text = text.text
        if not isinstance(text, str):
            raise QueryError(
                f"A query is a string such as '//Dense', but this is a {type(text).__name__}. "
                "The query comes first, and then the Mox."
            )
        self.text = text
        self._term, self._node_variables = parse(text)
        self._uses = [part for part in syntax.parts(self._term) if isinstance(part, syntax.Variable)]
        self.variable_names = tuple(dict.fromkeys(use.name for use in self._uses))
        self._offered = tuple(variables)
        self.variables = {name: variables[name] for name in self.variable_names if name in variables}

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        bound = "".join(f", {name}={value!r}" for name, value in self.variables.items())
        return f"XPath({self.text!r}{bound})"


def query(xpath: str | XPath, mox: Expr, /, **variables: Any) -> Any:
    """As lxml's `xpath`, but on a Mox, or on any node as if it were the root.

    Returns a tuple of nodes in document order; a tuple of Python values for `.../@attr`; or a number,
    string or bool for `count(...)` and the like. `$name` in the query is the keyword argument `name`.

    >>> yax.query("//Dense/@features", mox)
    (8, 2)
    >>> yax.query("count(//Dense[@features > $n])", mox, n=4) == 1
    True
    """
    if isinstance(xpath, str) and (node := _look_up(xpath, require_node(mox))):
        return (node,)
    result = answer(xpath := checked(xpath, variables), mox)
    if hint := value_hint(xpath):
        warn(hint)
    return result


def value_hint(xpath: XPath) -> str:
    """For a query that gives True or False, and looks as if it were to give nodes."""
    text = xpath.text.strip()
    match xpath._term:
        case syntax.Chain(("or" | "and", *_), paths) if all(map(_is_path_to_nodes, paths)):
            joints, new = r"\s*(?<![\w@$/:.-])(?:or|and)(?![\w.-])\s*", " | "
        case syntax.Compare(">", left, right) if _is_path_to_nodes(left) and _is_path_to_nodes(right):
            joints, new = r"\s*>\s*/*", "/"
        case _:
            return ""
    for found in reversed(list(find(joints, text))):
        if is_outside_brackets(text, found.start()):
            is_relative = new != "/" and not text.startswith(("/", "(", "$"), found.end())
            text = spliced(text, found, new + "//" * is_relative)
    return f"`{xpath}` only gives True or False. For the nodes, write `{text}`."


def _is_path_to_nodes(term: syntax.Term) -> bool:
    return syntax.type_of(term) == "nodes" and not syntax.gives_attributes(term)


def answer(xpath: XPath, mox: Expr) -> Any:
    """As `query`, with no warning."""
    document, result = run(xpath, mox)
    if isinstance(result, list):
        return tuple(map(document.value, result))
    is_whole = isinstance(result, float) and result.is_integer() and abs(result) <= 2**53
    return int(result) if is_whole else result


def checked(xpath: str | XPath, variables: Mapping[str, Any]) -> XPath:
    return xpath if isinstance(xpath, XPath) and not variables else XPath(xpath, **variables)


def run(xpath: XPath, mox: Expr) -> tuple[Document, Any]:
    """The document of `mox`, and a list of items in it or a single value."""
    from yax_nb._query.evaluation import evaluate

    document = document_of(require_node(mox))
    if node := _look_up(xpath.text, mox):
        return document, [document.numbers[node]]
    result = evaluate(plan(xpath._term, _bind(xpath, document)), document)
    if isinstance(result, list) and result[:1] == [0]:
        result = result[1:] if result[1:2] == [1] else [1, *result[1:]]
    return document, result


def _look_up(text: str, mox: Expr) -> Expr | None:
    """The node whose `xpath` is `text`. Searching for each node of a tree would take quadratic time."""

    return document_of(mox).by_xpath.get(text) if mox.parent is None and "[@path=" in text else None


def _bind(xpath: XPath, document: Document) -> dict[str, syntax.Term]:
    bound: dict[str, syntax.Term] = {}
    for use in xpath._uses:
        if use.name not in xpath.variables:
            fix = did_you_mean(f"${name}" for name in nearest(use.name, xpath._offered))
            fix = fix or f" Pass `{use.name}=...` with the query; in a magic, define `{use.name}` first."
            if "-" in use.name:
                fix = " To subtract, put spaces around the `-`."
            elif "." in use.name:
                fix = f" A variable has no attributes here: set `n = {use.name}` first, and write `$n`."
            raise mistake(xpath.text, use.at, f"`${use.name}` has no value.{fix}")
        try:
            bound[use.name] = _term_for(xpath.variables[use.name], document, use in xpath._node_variables)
        except QueryError as error:
            told = str(error) if str(error)[0].islower() else f"cannot be used. {error}"
            raise mistake(xpath.text, use.at, f"`${use.name}` {told}") from None
    return bound


def nodes_in(value: Any, mox: Expr) -> list[Expr]:
    """The nodes that a variable holds: one, several, or as rows of a table. Empty for any other value."""
    if are_rows(value):
        return nodes_of_rows(value, mox)
    members = value if isinstance(value, tuple | list | set | frozenset) else [value]
    return list(members) if all(isinstance(member, Expr) for member in members) else []


def _term_for(value: Any, document: Document, needs_nodes: bool) -> syntax.Term:
    nodes = nodes_in(value, document.nodes[1])
    if nodes or are_rows(value) or (needs_nodes and isinstance(value, tuple | list | set | frozenset) and not value):
        if not all(node in document.numbers for node in nodes):
            raise QueryError("holds a node of another Mox. Query this one for it by its `xpath`.")
        return syntax.Fixed(tuple(sorted({document.numbers[node] for node in nodes})))
    if needs_nodes:
        raise QueryError(f"must hold nodes here, but is a {type(value).__name__}. Pass what `query` returned.")
    if isinstance(value, Iterator):
        raise QueryError("is an iterator, which one query would use up. Make a list of it.")
    if isinstance(value, re.Pattern):
        flags = "".join(letter for letter in "aimsx" if value.flags & getattr(re, letter.upper()))
        value = f"(?{flags}){value.pattern}" if flags else value.pattern
    elif isinstance(value, dict | KeysView | ValuesView):
        value = list(value)
    elif hasattr(value, "tolist") and not isinstance(value, type):  # NumPy, JAX and pandas
        value = value.tolist()
    if isinstance(value, range):
        value = list(value[: 10**6 + 1])
        if len(value) > 10**6:
            raise QueryError("is a range of over a million numbers. Compare with `>=` and `<`.")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise QueryError("is too large for XPath, whose numbers are floats.")
    # Classes stay as they are for `is-a`, and collections so that a member can match.
    keeps_type = isinstance(value, type | tuple | list | set | frozenset)
    return syntax.Const(value if keeps_type else plain(value))
