"""Finds the weights that `freeze` holds still, and the steps of an optimiser that would move them.

A gradient of zero is not enough: weight decay and old momentum move a weight all the same. So `split` leaves frozen
weights out, a migrated model hides them from its optimiser, and a traced training step returns them as they came.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from yax_nb._errors import EditError
from yax_nb._trace.folding.spans import holdings_of, is_in_model, span_of
from yax_nb._trace.folding.variables import Carried
from yax_nb._trace.frames import ModuleFrame
from yax_nb._trace.tables import grouped
from yax_nb._tree.dataflow import dependents, reached
from yax_nb._tree.nodes import Expr, Mox, walk
from yax_nb._tree.primitives import ELEMENTWISE
from yax_nb._tree.symbols import KeyPath, Symbol, Var, Weight, path_text, shape_of, starts_with_any, stored_of


def frozen_weights(nodes: Iterable[Expr]) -> dict[Symbol, Weight]:
    """Returns the params that `freeze` holds at these calls. A kernel stored as several arrays counts whole."""
    by_model: dict[Carried, set[KeyPath]] = defaultdict(set)
    for node in nodes:
        frame = span_of(node).frame
        if isinstance(node, Mox) and isinstance(frame, ModuleFrame) and frame.frozen:
            by_model[holdings_of(node).model] |= frame.frozen
    found = {}
    for model, paths in by_model.items():
        for weight, _ in model.views:
            if weight.collection == "params" and starts_with_any(weight.path, paths):
                found[weight.symbol] = weight
    return found


def frozen_updates(frozen: Mapping[Symbol, Weight], tops: Sequence[Expr], results: Sequence[Symbol]) -> dict[Expr, int]:
    """Finds the sums of a frozen weight and its update in a training step, with which operand is the weight.

    Such a sum is one that the step hands on as it is, so the search goes backward from `results`. `tops` are the step's
    top-level nodes. Raises if the step changes a frozen weight in any other way.
    """
    nodes = [node for top in tops for node in walk(top)]
    before_gradient = list(itertools.takewhile(lambda node: node._setting.phase == "forward", nodes))
    frozen, after_gradient = _with_ingredients(frozen, before_gradient), nodes[len(before_gradient) :]
    # Go backward through the optimiser's work. `handed_on` has the values that reach a result unchanged.
    handed_on, updates = _with_sources(results), dict[Expr, int]()
    for node in reversed(after_gradient):
        if not _is_outside_model(node) or handed_on.isdisjoint(node.outputs):
            continue
        if node.tag in ("select_n", "broadcast_in_dim"):  # as in a step that is skipped, or mapped
            handed_on |= _with_sources(node.arguments)
        # The weight may be either operand of a sum, but only the first of a difference.
        for side, operand in enumerate(node.arguments[: {"add": 2, "sub": 1}.get(node.tag, 0)]):
            if stored_of(operand) in frozen:
                updates[node] = side
                handed_on |= _with_sources([operand])
    # A frozen weight that is neither in such a sum nor returned as it came may be updated in some other way.
    held = {stored_of(node.arguments[side]) for node, side in updates.items()} | set(map(stored_of, results))
    reads = ((stored_of(symbol), node) for node in filter(_is_outside_model, nodes) for symbol in node.arguments)
    readers = grouped((stored, node) for stored, node in reads if stored in frozen and stored not in held)
    for symbol, own in readers.items():
        _require_unmoved(frozen[symbol], own, tops, results)
    return updates


def _with_ingredients(frozen: Mapping[Symbol, Weight], nodes: Sequence[Expr]) -> dict[Any, Weight]:
    """Adds what frozen values are made of, for a model that is handed a scaled, noisy or rounded weight."""
    found: dict[Any, Weight] = dict(frozen)
    for node in reversed(nodes):
        if (node.tag in ELEMENTWISE or node.tag == "select_n") and (weight := found.get(node.outputs[0])):
            shape = shape_of(node.outputs[0].value)
            alike = (each for each in node.arguments if isinstance(each, Var) and shape_of(each.value) == shape)
            found |= dict.fromkeys(map(stored_of, alike), weight)
    return found


def _with_sources(symbols: Iterable[Symbol]) -> set[Symbol]:
    """Returns these values and all that they are views of or are handed on from, also across loops and branches."""
    return reached(symbols, lambda symbol: (stored_of(symbol), *symbol._sources))


def _is_outside_model(node: Expr) -> bool:
    """Whether the node is a primitive outside every module and outside the loss."""
    return node._is_primitive and node._setting.phase == "forward" and not is_in_model(node)


def _require_unmoved(weight: Weight, readers: list[Expr], tops: Sequence[Expr], results: Sequence[Symbol]) -> None:
    """Refuses a step that makes an array like the weight from it, in some way other than a sum."""
    made = dependents(tops, {output for node in readers for output in node.outputs})
    if any(result in made and shape_of(result.value) == shape_of(weight.symbol.value) for result in results):
        raise EditError(
            f"{path_text(weight.path)} is frozen, but the traced step computes new values from it, as weight decay "
            "does, and they cannot be told from an update. Update it only by a sum, as `optax.apply_updates` does. "
            "Or freeze a trace of the model alone, and train only what `split` picks."
        )
