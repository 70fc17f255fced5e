"""The public `to_graphviz`, and how its `selection` and `root` are read."""

from typing import TYPE_CHECKING

from yax_nb._errors import QueryError, warn
from yax_nb._query.advice.hints import no_match_hint
from yax_nb._query.selection import Selection, chosen, select
from yax_nb._query.xpath import XPath
from yax_nb._tree.nodes import Expr, require_node
from yax_nb._tree.results import takes_results
from yax_nb._views.graph.plan import DrawingPlan

if TYPE_CHECKING:
    import graphviz


@takes_results
def to_graphviz(
    mox: Expr,
    selection: Selection | None = None,
    *,
    root: Selection | None = None,
    depth: int | None = None,
    fold: bool = True,
) -> "graphviz.Digraph":
    """As `repr(mox)`, but a picture: modules as boxes and clusters, values as arrows with their shapes.

    `selection` is highlighted, and `root` selects the one node to draw. `depth` is how many levels
    below it are opened; by default, as many as fit on a page. `fold` draws runs of like blocks once.

    >>> "layers_0" in yax.to_graphviz(mox, "//relu").source
    True
    """
    from yax_nb._views.graph.drawing import draw

    top, matches = focus(mox, selection, root)
    return draw(DrawingPlan(top, matches, depth, fold), fit_page=depth is None)


def focus(mox: Expr, selection: Selection | None, root: Selection | None) -> tuple[Expr, tuple[Expr, ...]]:
    """Returns the node to show, and the nodes to highlight."""
    require_node(mox)
    top, *others = (mox,) if root is None else chosen(root, mox)
    if others:
        raise QueryError(f"`root` matches {len(others) + 1:,} nodes. Choose one, such as {top.xpath}")
    if isinstance(selection, str | XPath) and not select(selection, mox):
        warn(f"`{selection}` matches nothing, so nothing is highlighted. {no_match_hint(selection, mox)}".strip())
        return top, ()
    return top, () if selection is None else chosen(selection, mox, error=None)
