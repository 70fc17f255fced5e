"""`XPath`, a parsed query with its variables, and the functions that run one on a tree.

Nothing here gives advice, because `advice/` itself runs queries to try out its suggestions.
"""

import re
import sys
from collections.abc import Iterator, KeysView, Mapping, ValuesView
from typing import Any

from yax_nb._errors import QueryError
from yax_nb._query.engine.document import Document, document_of
from yax_nb._query.engine.planning import plan
from yax_nb._query.language import syntax
from yax_nb._query.language.parser import parse
from yax_nb._query.language.tokens import did_you_mean, mistake, nearest
from yax_nb._query.tables.stamps import are_rows, nodes_of_rows
from yax_nb._tree.attributes import plain
from yax_nb._tree.nodes import Expr, require_node


class XPath:
    """As `re.compile`, but for a query: checked at once, and reusable on any Mox.

    Keyword arguments give `$name` its value wherever the query is used: `XPath("//*[@features=$n]", n=10)`.
    With `missing_ok`, a name that nothing in the tree has gets no warning.

    >>> wide = yax.XPath("//Dense[@features > $n]/@name", n=4)
    >>> yax.query(wide, mox)
    ('layers_0',)
    """

    text: str
    missing_ok: bool
    variable_names: tuple[str, ...]  # every `$name` in the text
    variables: dict[str, Any]  # those that have a value

    def __init__(self, text: "str | XPath", /, *, missing_ok: bool = False, **variables: Any) -> None:
        if isinstance(text, XPath):
            variables, missing_ok = {**text.variables, **variables}, missing_ok or text.missing_ok
            text = text.text
        if not isinstance(text, str):
            raise QueryError(
                f"A query is a string such as '//Dense', but this is a {type(text).__name__}. "
                "The query comes first, and then the Mox."
            )
        self.text, self.missing_ok = text, missing_ok
        # The syntax tree, and those uses of a variable that must hold nodes, as in `$block/Dense`.
        self._term, self._node_variables = parse(text)
        self._uses = [part for part in syntax.parts(self._term) if isinstance(part, syntax.Variable)]
        self.variable_names = tuple(dict.fromkeys(use.name for use in self._uses))
        # Advice may suggest `$n` for a bare `n`, so keep the value of each word in the text. Keep no other value:
        # a magic offers all variables of the notebook.
        self._offered = {name: variables[name] for name in re.findall(r"\w+", text) if name in variables}
        self._other_names = tuple(variables)  # for "Did you mean"
        self.variables = {name: variables[name] for name in self.variable_names if name in variables}

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        bound = "".join(f", {name}={value!r}" for name, value in self.variables.items())
        return f"XPath({self.text!r}{bound})"


def answer(xpath: XPath, mox: Expr) -> Any:
    """Returns what `query` does, but gives no advice."""
    document, result = run(xpath, mox)
    if isinstance(result, list):
        return tuple(map(document.value, result))
    is_whole = isinstance(result, float) and result.is_integer() and abs(result) <= 2**53
    return int(result) if is_whole else result


def checked(xpath: str | XPath, variables: Mapping[str, Any]) -> XPath:
    """Returns a query as an `XPath` with these variables. One that is parsed already is reused if possible."""
    return xpath if isinstance(xpath, XPath) and not variables else XPath(xpath, **variables)


def run(xpath: XPath, mox: Expr) -> tuple[Document, Any]:
    """Returns the document of `mox` and the raw result: a list of items of that document, or a single value."""
    from yax_nb._query.engine.evaluation import evaluate  # loads lxml

    document = document_of(require_node(mox))
    if node := look_up(xpath.text, mox):
        return document, [document.numbers[node]]
    if isinstance(term := xpath._term, syntax.Names):
        return document, document.as_path(term) or document.listed(term)
    result = evaluate(plan(xpath._term, _bind(xpath, document)), document)
    if isinstance(result, list) and result and result[0] == 0:
        # XPath's document node (0) is no node of the tree, so the root (1) stands for it.
        result = [1, *(item for item in result if item not in (0, 1))]
    return document, result


def look_up(text: str, mox: Expr) -> Expr | None:
    """Returns the node whose `xpath` is `text`, if any.

    Some callers look up every node of a tree by its `xpath`. To run each as a query would take quadratic time.
    """
    return document_of(mox).by_xpath.get(text) if mox.parent is None and "[@path=" in text else None


def _bind(xpath: XPath, document: Document) -> dict[str, syntax.Term]:
    """Returns a term for each `$name`, or raises an error with a caret under the one that cannot be used."""
    bound: dict[str, syntax.Term] = {}
    for use in xpath._uses:
        if use.name not in xpath.variables:
            fix = did_you_mean(f"${name}" for name in nearest(use.name, xpath._other_names))
            fix = fix or f" Pass `{use.name}=...` with the query; in a magic, define `{use.name}` first."
            if "-" in use.name:
                fix = " To subtract, put spaces around the `-`."
            elif "." in use.name:
                fix = f" A variable has no attributes here: set `n = {use.name}` first, and write `$n`."
            raise mistake(xpath.text, use.at, f"`${use.name}` has no value.{fix}")
        try:
            bound[use.name] = _term_for(xpath.variables[use.name], document, use in xpath._node_variables)
        except QueryError as error:
            # The messages of `_term_for` start in lower case and continue the sentence. Others are whole.
            told = str(error) if str(error)[0].islower() else f"cannot be used. {error}"
            raise mistake(xpath.text, use.at, f"`${use.name}` {told}") from None
    return bound


def nodes_in(value: Any, mox: Expr) -> list[Expr]:
    """Returns the nodes that a variable holds: one, several, or rows of a table. Any other value holds none."""
    if are_rows(value):
        return nodes_of_rows(value, mox)
    members = value if isinstance(value, tuple | list | set | frozenset) else [value]
    return list(members) if all(isinstance(member, Expr) for member in members) else []


def _term_for(value: Any, document: Document, needs_nodes: bool) -> syntax.Term:
    """Converts a variable's Python value to a term. `_bind` puts the variable's name before each error's text."""
    nodes = nodes_in(value, document.nodes[1])
    if nodes or are_rows(value) or (needs_nodes and isinstance(value, tuple | list | set | frozenset) and not value):
        if not all(node in document.numbers for node in nodes):
            raise QueryError("holds a node of another Mox. Query this one for it by its `xpath`.")
        return syntax.Fixed(tuple(sorted({document.numbers[node] for node in nodes})))
    if needs_nodes:
        raise QueryError(f"must hold nodes here, but is a {type(value).__name__}. Pass what `query` returned.")
    # Anything else becomes a constant.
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
