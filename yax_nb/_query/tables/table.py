"""Builds a DataFrame with a row for each node: `table` for users, and `frame` for the analyses."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from yax_nb._query.advice.hints import review
from yax_nb._query.engine.texts import xml_name
from yax_nb._query.language import syntax
from yax_nb._query.selection import Selection, chosen
from yax_nb._query.tables.stamps import stamp
from yax_nb._query.xpath import XPath, checked, run
from yax_nb._tree.attributes import RESERVED
from yax_nb._tree.nodes import Expr
from yax_nb._tree.results import takes_results

if TYPE_CHECKING:
    import pandas as pd

NAMES = ("path", "primitive", "type", "name")
SIZES = ("in_shape", "out_shape", "num_params", "flops", "out_dtype", "in_dtype")
# A standard column has its usual dtype even when it holds nothing.
_USUAL_KINDS = {"num_params": int, "flops": int, **dict.fromkeys((*NAMES, "in_dtype", "out_dtype", "xpath"), str)}


@takes_results
def table(xpath: Selection, mox: Expr, /, *, missing_ok: bool = False, **variables: Any) -> "pd.DataFrame":
    """As `query`, but a DataFrame with a row a node. Its rows can be passed wherever a selection is taken.

    Beside the columns that every table has come the attributes that the query names, and those that
    all matches share. For `.../@attr` the rows are the nodes that have that attribute.

    >>> yax.table("//Dense", mox)[["path", "num_params"]].values.tolist()
    [['layers_0', 40], ['layers_2', 18]]
    """
    from yax_nb._query.tables.rows import Rows

    nodes, named = _nodes_and_names(xpath, mox, missing_ok, variables)
    rows = frame(nodes, mox, named)
    return Rows.of(rows, (name for name in rows if xml_name(name) in named))


def _nodes_and_names(
    xpath: Selection, mox: Expr, missing_ok: bool, variables: dict[str, Any]
) -> tuple[Sequence[Expr], list[str]]:
    """Returns the nodes that get a row, and the names of the attributes that the query mentions."""
    if not isinstance(xpath, str | XPath):
        return chosen(xpath, mox, missing_ok=missing_ok, error=None, variables=variables), []
    xpath = checked(xpath, variables)
    steps = (part for part in syntax.parts(xpath._term) if isinstance(part, syntax.PathStep))
    named = [step.test for step in steps if step.axis == "attribute"]
    if not syntax.gives_attributes(xpath._term):
        return chosen(xpath, mox, missing_ok=missing_ok, error=None), named
    # The query ends in `/@name`. The whole part of an attribute's number is the number of its node.
    document, items = run(xpath, mox)
    review(xpath, mox, missing_ok=missing_ok)
    owners = [document.nodes[number] for number in dict.fromkeys(map(int, items))]
    return owners, list(dict.fromkeys([*named, *map(document.name, items)]))


def frame(
    nodes: Sequence[Expr], mox: Expr, named: Iterable[str] = (), *, columns: Sequence[str] | None = None
) -> "pd.DataFrame":
    """Returns a stamped table of `nodes`, which may repeat. It has the columns of `table`, or else just `columns`.

    `named` adds attributes that some of the nodes have. `xpath` always comes last.
    """
    import pandas as pd

    records = [node.attrs for node in nodes]
    if columns is None:
        present = dict.fromkeys(name for record in records for name in record)
        asked = [name for wanted in dict.fromkeys(named) for name in present if xml_name(name) == wanted]
        shared = [name for name in present if all(name in record for record in records)]
        # pandas hides the middle of a wide table, so the fields go after the attributes of every node.
        shared.sort(key=lambda name: name not in RESERVED)
        bounds = ("flops_at_least", "uncounted") if any("uncounted" in record for record in records) else ()
        columns = list(dict.fromkeys([*NAMES, *asked, *SIZES, *bounds, *shared]))
    data = {name: _column([record.get(name) for record in records], name) for name in columns}
    data["xpath"] = _column([node.xpath for node in nodes], "xpath")
    return stamp(pd.DataFrame(data), mox)


def _column(values: list[Any], name: str) -> "pd.Series":
    """Returns a Series in which integers and bools stay so when some are missing, and huge counts stay exact."""
    import pandas as pd

    kinds = {type(value) for value in values if value is not None} or {_USUAL_KINDS.get(name, object)}
    has_gaps = any(value is None for value in values)
    dtype: Any = object
    if kinds == {int} and sum(abs(value or 0) for value in values) < 2**63:
        dtype = "Int64" if has_gaps else "int64"
    elif kinds == {bool}:
        dtype = "boolean" if has_gaps else "bool"
    elif kinds in ({float}, {int, float}):
        dtype = "float64"
    elif kinds == {str} and all(value is None or value.isprintable() for value in values):
        dtype = "str"
    return pd.Series(values, dtype=dtype)
