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
    if isinstance(node_or_callable, Expr):
        return _of_node(node_or_callable)
    if not callable(node_or_callable) and not isinstance(
        node_or_callable, property | classmethod | functools.partialmethod
    ):
        raise YaxError(
            f"`source` takes one node, function or class, but this is a {type(node_or_callable).__name__}. "
            "For a query, pick one of its results: `source(query(xpath, mox)[0])`."
        )
    return of_callable(node_or_callable)


def _of_node(node: Expr) -> Source:
    """Returns the function behind a node. If it has none, or one without source, returns the code that called it."""
    if node._function is not None:
        try:
            return source(node._function)
        except YaxError:
            if node.tag == "module_call":
                raise
    if node._location is None:
        raise YaxError(f"No line of your code made {node.xpath}. Try `source(node.parent)`.")
    return around_line(*node._location, node.xpath)
