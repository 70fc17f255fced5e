"""`source`: the code behind a node or a callable."""

import functools
from collections.abc import Callable
from typing import Any

from yax_nb._errors import YaxError
from yax_nb._tree.definitions import around_line, of_callable
from yax_nb._tree.nodes import Expr
from yax_nb._tree.results import takes_results
from yax_nb._tree.snippets import Source


@takes_results
def source(node_or_callable: Expr | Callable[..., Any] | property) -> Source:
    """As `inspect.getsource`, but also for a node, a partial, a lambda among others and a notebook's class.

    A module's node gives its method, and a primitive gives the function that used it, with that line marked.

    >>> "def relu" in yax.source(yax.query("//relu", mox)[0]).text
    True
    """
    target: Any = node_or_callable
    if isinstance(target, Expr):
        return _of_node(target)
    if not callable(target) and not isinstance(target, property | classmethod | functools.partialmethod):
        raise YaxError(
            f"`source` takes one node, function or class, but this is a {type(target).__name__}. "
            "For a query, pick one of its results: `source(query(xpath, mox)[0])`."
        )
    return of_callable(target)


def _of_node(node: Expr) -> Source:
    if node._function is not None:
        try:
            return source(node._function)
        except YaxError:
            if node.tag == "module_call":
                raise
    if node._location is None:
        raise YaxError(f"No line of your code made {node.xpath}. Try `source(node.parent)`.")
    return around_line(*node._location, node.xpath)
