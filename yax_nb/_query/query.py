"""The public `query`: it answers a query with nodes or values, and warns of likely mistakes in it."""

from typing import Any

from yax_nb._errors import warn
from yax_nb._query.advice.hints import review, value_hint
from yax_nb._query.xpath import XPath, answer, checked, look_up
from yax_nb._tree.nodes import Expr, require_node
from yax_nb._tree.results import takes_results


@takes_results
def query(xpath: str | XPath, mox: Expr, /, *, missing_ok: bool = False, **variables: Any) -> Any:
    """As lxml's `xpath`, but on a Mox, or on any node as if it were the root. Names such as `q_proj` will do too.

    Returns a tuple of nodes in document order; a tuple of Python values for `.../@attr`; or a number,
    string or bool for `count(...)` and the like. `$name` in the query is the keyword argument `name`.
    A name that nothing in the tree has gets a warning, unless `missing_ok` is set.

    >>> yax.query("//Dense/@features", mox)
    (8, 2)
    >>> yax.query("count(//Dense[@features > $n])", mox, n=4) == 1
    True
    >>> [node.name for node in yax.query("layers_*", mox)]
    ['layers_0', 'layers_2']
    """
    # A node's own `xpath` needs neither parsing nor review.
    if isinstance(xpath, str) and (node := look_up(xpath, require_node(mox))):
        return (node,)
    result = answer(xpath := checked(xpath, variables), mox)
    review(xpath, mox, missing_ok=missing_ok)
    if hint := value_hint(xpath):
        warn(hint)
    return result
