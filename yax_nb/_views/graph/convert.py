"""The dataflow of a tree as a Graphviz graph."""

from typing import TYPE_CHECKING, Any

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


def focus(mox: Expr, selection: Any, root: Any) -> tuple[Expr, tuple[Expr, ...]]:
    """The node to show, and the nodes to highlight."""
    require_node(mox)
    top = mox if root is None else _only(root, mox)
    if isinstance(selection, str | XPath) and not select(selection, mox):
        warn(f"`{selection}` matches nothing, so nothing is highlighted. {no_match_hint(selection, mox)}".strip())
        return top, ()
    return top, () if selection is None else chosen(selection, mox, error=None)


def _only(root: Any, mox: Expr) -> Expr:
    nodes = chosen(root, mox)
    if len(nodes) > 1:
        raise QueryError(f"`root` matches {len(nodes):,} nodes. Choose one, such as {nodes[0].xpath}")
    return nodes[0]
