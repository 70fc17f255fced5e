"""Turns whatever a user offers as a selection into nodes.

Use `chosen` where a user has just typed the selection, since it warns of mistakes. Use `select` to resolve one again,
or one that we wrote ourselves.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from yax_nb._errors import QueryError, YaxError
from yax_nb._query.advice.hints import no_match_hint, review, value_hint
from yax_nb._query.engine.document import document_of
from yax_nb._query.language import syntax
from yax_nb._query.tables.stamps import is_frame, nodes_of_rows
from yax_nb._query.xpath import XPath, checked, run
from yax_nb._tree.nodes import Expr, require_node

# Names, a query, a node, rows of a table, or a list of those.
Selection = str | XPath | Expr | Iterable[Any]


def select(selection: Any, mox: Expr) -> tuple[Expr, ...]:
    """Returns the nodes of a query, a node, rows of a table or a list of those, in document order and each once."""
    numbers = document_of(require_node(mox)).numbers
    nodes = set(_nodes(selection, mox))
    if node := next(iter(nodes - numbers.keys()), None):
        where = "is outside this subtree" if node._root is mox._root else "belongs to another Mox"
        raise QueryError(
            f"The node {node.xpath} {where}. Every trace and edit makes new nodes: pass `node.xpath` to "
            "pick the same place in this one."
        )
    return tuple(sorted(nodes, key=numbers.__getitem__))


def chosen(
    selection: Any,
    mox: Expr,
    *,
    missing_ok: bool = False,
    error: type[YaxError] | None = QueryError,
    variables: Mapping[str, Any] = {},
) -> tuple[Expr, ...]:
    """As `select`, but warns of likely mistakes, and raises `error` (unless that is None) if nothing matches."""
    members = list(_members(selection, variables))
    nodes = select(members, mox)
    queries = [member for member in members if isinstance(member, XPath)]
    is_refused = error is not None and not nodes and not missing_ok
    # A refusal carries the advice itself, so it is not given as a warning too.
    for xpath in queries:
        review(xpath, mox, missing_ok=missing_ok or is_refused, is_arm=len(members) > 1)
    if error and is_refused:
        subject = f"`{', '.join(map(str, queries))}` matches nothing" if queries else "The selection is empty"
        hints = " ".join(no_match_hint(xpath, mox) for xpath in queries[:2])
        raise error(f"{subject}. {hints}".rstrip())
    return nodes


def _nodes(selection: Any, mox: Expr) -> Iterator[Expr]:
    for member in _members(selection, {}):
        if isinstance(member, Expr):
            yield member
        else:
            yield from _matches(member, mox) if isinstance(member, XPath) else nodes_of_rows(member, mox)


def _members(selection: Any, variables: Mapping[str, Any]) -> Iterator[Any]:
    """Yields the nodes, queries and tables that a selection is made of."""
    if isinstance(selection, Expr) or is_frame(selection):
        yield selection
    elif isinstance(selection, str | XPath):
        yield checked(selection, variables)
    elif isinstance(selection, Iterable) and not _is_opaque(selection):
        for member in selection:
            yield from _members(member, variables)
    else:
        fix = f" For a module class write '//{selection.__name__}'." if isinstance(selection, type) else ""
        raise QueryError(
            "A selection is a name such as 'q_proj', a query such as '//Dense', a node, rows of a `table`, or a "
            f"list of those, but this is a {type(selection).__name__}.{fix}"
        )


def _is_opaque(value: Any) -> bool:
    """Returns whether an iterable is no list of selections. A named tuple is a row that has lost its stamp."""
    return isinstance(value, bytes | Mapping) or hasattr(value, "_fields") or hasattr(value, "dtype")


def _matches(xpath: XPath, mox: Expr) -> list[Expr]:
    """Returns the nodes that a query matches, and refuses one that gives values."""
    document, result = run(xpath, mox)
    if not isinstance(result, list):
        raise QueryError(
            value_hint(xpath)
            or f"`{xpath}` gives the value {result!r}, and nodes are needed here. "
            "Write a path, with any condition in brackets: `//Dense[@features=10]`."
        )
    if syntax.gives_attributes(xpath._term) or any(isinstance(item, float) for item in result):
        raise QueryError(
            f"`{xpath}` gives the values of attributes, and nodes are needed here. "
            "Put the attribute in brackets: `//Dense[@features]`."
        )
    return [document.nodes[item] for item in result]
