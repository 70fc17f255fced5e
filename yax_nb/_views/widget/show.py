"""The public `show`. The widget's libraries are loaded only when it is called."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from yax_nb._errors import YaxError
from yax_nb._query.selection import Selection
from yax_nb._tree.nodes import Expr, require_node
from yax_nb._tree.results import takes_results

if TYPE_CHECKING:
    from yax_nb._views.widget.viewer import Viewer


@takes_results
def show(
    mox: Expr,
    selection: Selection | None = None,
    *,
    column: str | None = None,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    tokens: Sequence[str] | None = None,
) -> "Viewer":
    """As `repr(mox)`, but a live tree of calls with shapes, costs, a query box and a graph.

    Args:
        mox: a trace, or one node of it.
        selection: a query or a plain word, to put in the query box; a node, to reveal and select; nodes
            or rows of a `table`, to highlight; or the DataFrame of `stats`, `compare` or `sweep`, to draw
            as a heat column that opens at the hottest node.
        column: the column to draw. By default `time`, `change`, `own` or `std`, whichever is there.
        args, kwargs: arguments to call the Mox with. The details then have buttons that compute and draw a node's
            output or weights.
        tokens: labels for the positions of the sequence in those pictures.

    Returns:
        A widget whose `query` and `selected` follow the page and can be set. `matches` is what it found.

    >>> [node.name for node in yax.show(mox, "//Dense").matches]
    ['layers_0', 'layers_2']
    """
    from yax_nb._views.widget.viewer import Viewer

    if not isinstance(args, tuple | None) or not isinstance(kwargs, Mapping | None):
        raise YaxError("`args` is a tuple and `kwargs` a dict, as in `show(mox, args=(variables, x))`.")
    call = args or (), dict(kwargs or {}), ""  # see `tensors.Arguments`
    return Viewer(
        require_node(mox), selection, column, None if args is None and kwargs is None else lambda: call, tokens
    )
