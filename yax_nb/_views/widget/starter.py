"""A `%%yax` cell for the selected rows that runs as it is and changes nothing yet."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from IPython.core.getipython import get_ipython

from yax_nb._errors import YaxError
from yax_nb._query.selection import select
from yax_nb._tree.naming import quote
from yax_nb._tree.nodes import Expr, is_module, walk
from yax_nb._views.widget.details import like

UNCHANGED = "wrap(lambda original, *args, **kwargs: original(*args, **kwargs))"


def starter_cell(nodes: Sequence[Expr]) -> dict[str, str]:
    """`nodes` are in document order."""
    shell, mox = get_ipython(), nodes[0]._root
    if shell is None:
        raise YaxError("`%%yax` needs IPython. Here, copy the XPath and pass it to `yax.sub`.")
    rules = "".join(f"{xpath} -> {UNCHANGED}\n" for xpath in _queries(_editable(nodes), mox))
    if shell.find_cell_magic("yax") is None:
        shell.run_line_magic("load_ext", "yax_nb")
    header, note = shell.magics_manager.registry["YaxMagics"].session.header_for(mox, shell)
    return {"text": f"{header}\n{rules}", "note": note}


def _editable(nodes: Sequence[Expr]) -> list[Expr]:
    """No rule can replace the traced function itself. Its outermost modules stand for it, or else its operations."""
    root, *others = nodes
    if root.parent is not None:
        return list(nodes)
    if not root.children:
        raise YaxError("This function computes nothing that could be edited.")
    outermost = [node for node in walk(root) if is_module(node) and not any(map(is_module, node._ancestry))]
    return list(dict.fromkeys([*(outermost or root.children), *others]))


def _queries(nodes: Sequence[Expr], mox: Expr) -> list[str]:
    """One for each kind of node. Inner ones come first, while no edit has moved them."""
    kinds: dict[str, list[Expr]] = defaultdict(list)
    for node in sorted(nodes, key=lambda node: -len(node._ancestry)):
        kinds[like(node)].append(node)
    return [_shortest(kind, alike, mox) for kind, alike in kinds.items()]


def _shortest(kind: str, nodes: Collection[Expr], mox: Expr) -> str:
    each = " | ".join(node.xpath for node in nodes)
    if len(nodes) == 1:
        return each
    chosen = set(nodes)
    places = [place for place, node in enumerate(select(kind, mox), 1) if node in chosen]
    candidates = [
        kind,
        f"{kind}[@name={quote(next(iter(nodes)).name or '')}]",
        f"({kind})[position() >= {places[0]} and position() <= {places[-1]}]",
    ]
    return next((xpath for xpath in candidates if set(select(xpath, mox)) == chosen), each)
