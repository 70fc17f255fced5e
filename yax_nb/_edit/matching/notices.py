"""Warnings about a query that selects less or more than its user is likely to think."""

import re
from collections.abc import Sequence
from typing import Any

from yax_nb._edit.weights.storage import stored_operands
from yax_nb._errors import warn
from yax_nb._query.xpath import XPath
from yax_nb._trace.callsites import NN_FUNCTIONS
from yax_nb._trace.recording import Recording
from yax_nb._trace.tables import grouped
from yax_nb._tree.naming import OTHER_NAMES, kind_of
from yax_nb._tree.nodes import Expr, is_module, kept_on_node, walk
from yax_nb._tree.symbols import KeyPath, Weight, path_text

# These functions of `jax.nn` are no activations.
_NN_PRODUCTS = ("dot_product_attention", "scaled_dot_general", "scaled_matmul")


@kept_on_node
def _uncalled(root: Expr) -> dict[KeyPath, list[Weight]]:
    """Returns by path the params of the layers that are never called, although the computation reads them."""
    if root._readings:  # a model with no modules has no layers to call
        return {}
    called = {node._setting.path for node in walk(root) if is_module(node)}
    params = (w for w in root.weights if w.collection == "params")
    layers = grouped((w.path[:-1], w) for w in params if w.path[:-1] not in called)
    used = {symbol for node in walk(root) for symbol in stored_operands(node)} if layers else set()
    return {path: weights for path, weights in layers.items() if any(each.symbol in used for each in weights)}


def of_uncalled(selection: Any, nodes: Sequence[Expr], root: Expr) -> None:
    """Warns of a layer that the query misses because it is never called, and so has no node.

    Such a layer's type is not known, so it counts if its params are named like those of a match.
    """
    if not isinstance(selection, str | XPath) or not any(map(is_module, nodes)) or not _uncalled(root):
        return
    held = [(node, weight) for node in nodes for weight in node.weights]
    names = {weight.path[-1] for node, weight in held if weight.path[:-1] == node._setting.path}
    selected = {weight.symbol for _, weight in held}
    for path, weights in _uncalled(root).items():
        if all(each.path[-1] in names and each.symbol not in selected for each in weights):
            warn(
                f"The model reads the weights of {path_text(path)} but never calls it, so it has no node and "
                f"`{selection}` leaves it out. To take it in, select the module that reads them."
            )
            return


def of_kept_kernels(old: Recording, edited: Recording) -> None:
    """Warns if a stored kernel saves no memory, because the model needs all of it for longer than one product."""
    if kept := [(form, primitive) for form, primitive in edited.kept_whole.items() if form not in old.kept_whole]:
        form, primitive = kept[0]
        more = f", and so are {len(kept) - 1} more" if len(kept) > 1 else ""
        warn(
            f"{form.kernel} is decoded whole for a `{primitive}` and kept{more}. The values are right, but while the "
            f"model runs, `{form.label}` saves no memory there."
        )


def of_activations(selection: Any, nodes: Sequence[Expr]) -> None:
    """Warns of a match inside an activation: `//tanh` also matches the tanh that `gelu` is made of."""
    if not isinstance(selection, str | XPath):
        return
    words, selected = set(re.findall(r"\w+", str(selection))), set(nodes)
    for node in (node for node in nodes if selected.isdisjoint(node._ancestry)):
        for outer in node._ancestry:
            name = kind_of(outer)
            is_activation = name in NN_FUNCTIONS and outer._function is NN_FUNCTIONS[name] and name not in _NN_PRODUCTS
            if is_activation and words.isdisjoint({name, OTHER_NAMES.get(name), "function_call", "jit", "pjit"}):
                warn(
                    f"`{selection}` also matches a `{kind_of(node)}` that `{name}` is made of, and so changes "
                    f"`{name}`. To leave that out, write `({selection})[not(ancestor::{name})]`."
                )
                return
