"""Which arrays a selection of nodes, and `leaf=`, stand for.

`split`, `mask` and `weight_table` share this. A node stands for all its weights, with two exceptions: a row of a
`weight_table` stands for its own array, and a node that is selected for being `@added` stands for its new weights.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from yax_nb._edit.matching import notices
from yax_nb._errors import EditError, warn
from yax_nb._query.language.tokens import did_you_mean, nearest
from yax_nb._query.selection import chosen, select
from yax_nb._query.tables.stamps import is_frame
from yax_nb._query.xpath import XPath
from yax_nb._trace.frozen import frozen_weights
from yax_nb._trace.tables import grouped
from yax_nb._tree.nodes import Expr, Mox, walk
from yax_nb._tree.reading import plain_model_of
from yax_nb._tree.symbols import KeyPath, Weight, path_text

Leaf = str | Iterable[str] | None
ROWS_ARE_WEIGHTS = "yax_nb.weights"  # in the `attrs` of a `weight_table`
_ADDED = re.compile(r"(@|attribute::)\s*added\b")


def chosen_weights(selection: Any, mox: Mox, leaf: Leaf) -> list[Weight]:
    """Returns the selected weights in document order. One that several of the nodes hold is there several times."""
    names = _names(leaf)
    nodes = chosen(selection, mox, error=EditError)
    held = _held(selection, nodes, mox)
    if not held:
        warn(f"What is selected, such as {nodes[0].xpath}, holds no weights, so nothing is picked.")
    notices.of_uncalled(selection, nodes, mox)
    if names is None or not held:
        return held
    # A weight goes by each key of its path below its module, so "kernel" takes in `kernel/q` too.
    holders = modules_by_path(mox)
    known = [set(map(str, weight.path[len(home_of(weight, holders)) :])) for weight in held]
    there = sorted(set[str]().union(*known))
    if unknown := [name for name in names if name not in there]:
        raise EditError(
            f"The selected nodes hold no array named {unknown[0]!r}.{did_you_mean(nearest(unknown[0], there))} "
            f"Their names are: {', '.join(there[:20])}."
        )
    return [weight for weight, own in zip(held, known) if not own.isdisjoint(names)]


def trainable_weights(selection: Any, mox: Mox, leaf: Leaf) -> list[Weight]:
    """As `chosen_weights`, less what cannot train, unless `leaf` or the rows of a `weight_table` name it."""
    members = list(selection) if isinstance(selection, list | tuple) else [selection]
    held = chosen_weights(selection, mox, leaf)
    rows = [each for each in members if _are_weights(each)]
    if not rows and not any(isinstance(each, str | XPath) for each in members):
        _require_all_new(select(selection, mox))
    if leaf is not None:
        return held
    named = {weight.symbol for each in rows for weight in _held(each, select(each, mox), mox)}
    frozen = frozen_weights(walk(mox))

    def can_train(weight: Weight) -> bool:
        is_float = jnp.issubdtype(weight.symbol.value.dtype, jnp.inexact)
        return is_float and weight.collection == "params" and weight.symbol not in frozen

    picked = [weight for weight in held if weight.symbol in named or can_train(weight)]
    if held and not picked:
        warn(
            f"What is selected holds only weights that do not train, such as {path_text(held[0].path)}, so nothing is "
            "picked. To pick frozen weights, statistics or integers, name them with `leaf=`."
        )
    return picked


def _names(leaf: Leaf) -> list[str] | None:
    """Returns `leaf` as a list of names, or None if it was not given."""
    if leaf is None:
        return None
    names = list(leaf) if isinstance(leaf, Iterable) and not isinstance(leaf, str) else [leaf]
    if not names or not all(isinstance(name, str) for name in names):
        raise EditError(f'`leaf` is the name of an array, or several, as in `leaf="bias"`. Got {leaf!r}.')
    return names


def _held(selection: Any, nodes: Sequence[Expr], mox: Mox) -> list[Weight]:
    """Returns the weights of the nodes. Rows of a `weight_table` stand only for their own arrays."""
    if isinstance(selection, list | tuple) and any(map(_are_weights, selection)):
        return [weight for each in selection for weight in _held(each, select(each, mox), mox)]
    if not _are_weights(selection):
        as_added = _only_for_being_added(selection, nodes, mox)
        return [weight for node in nodes for weight in (_added(node) if node in as_added else node.weights)]
    if "path" not in selection or "collection" not in selection:
        raise EditError("Keep the columns `path` and `collection` in these rows: they name the arrays.")
    columns = selection["collection"], selection["path"]
    wanted = set(zip(*columns)) if selection.ndim == 2 else {columns}
    held = (weight for node in nodes for weight in node.weights)
    return [weight for weight in held if (weight.collection, path_text(weight.path)) in wanted]


def _only_for_being_added(selection: Any, nodes: Sequence[Expr], mox: Mox) -> set[Expr]:
    """Returns the nodes that the selection would miss if nothing were `@added`.

    These stand only for their new weights, so that an added `remat` does not bring in the old ones inside it.
    """
    members = list(selection) if isinstance(selection, list | tuple) else [selection]
    queries = {at: XPath(each) for at, each in enumerate(members) if isinstance(each, str | XPath)}
    if not any(_ADDED.search(query.text) for query in queries.values()):
        return set()
    for at, query in queries.items():
        members[at] = XPath(_ADDED.sub("@name[false()]", query.text), **query.variables)
    return {node for node in nodes if node._setting.added or node._setting.resized}.difference(select(members, mox))


def _added(node: Expr) -> list[Weight]:
    """Returns the weights that edits have put in or reshaped, at and below a node."""
    if not node.weights:
        return []
    if not node._module_ty and plain_model_of(node):  # it only reads weights, as the steps that decode a kernel do
        return [weight for child in node.children for weight in _added(child)]
    old = {weight.identity for each in walk(node) if not each._setting.added for weight in each.weights}
    resized = {(*node._setting.path, name) for name in node._setting.resized}
    own = [weight for weight in node.weights if weight.identity not in old or weight.path in resized]
    return own + [weight for child in node.children if old for weight in _added(child)]


def _require_all_new(nodes: Sequence[Expr]) -> None:
    """Refuses a list of added nodes that hold old weights, since only a query can tell whether those are meant."""
    if all(node._setting.added for node in nodes):
        for node in nodes:
            if len({weight.identity for weight in _added(node)}) < len(node.weights):
                raise EditError(
                    f"{node.xpath} is new, but holds old weights, which would train too. Pass the query itself: "
                    '"//*[@added]" picks only new weights.'
                )


def _are_weights(selection: Any) -> bool:
    """Whether the selection is rows of a `weight_table`."""
    return is_frame(selection) and ROWS_ARE_WEIGHTS in selection.attrs


def modules_by_path(mox: Mox) -> dict[KeyPath, list[Expr]]:
    """Returns the calls of the module at each path. The empty path is always there."""
    return {(): [], **grouped((node._setting.path, node) for node in walk(mox) if node._module_ty)}


def home_of(weight: Weight, modules: Mapping[KeyPath, Any]) -> KeyPath:
    """Returns the path of the innermost module that is called and holds the weight."""
    return next(path for length in reversed(range(len(weight.path))) if (path := weight.path[:length]) in modules)
