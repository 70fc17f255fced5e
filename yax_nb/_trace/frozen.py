"""Finds the weights that `freeze` holds still, and the steps of an optimiser that would move them.

A gradient of zero is not enough: weight decay and old momentum move a weight all the same. So `split` leaves frozen
weights out, a migrated model hides them from its optimiser, and a traced training step returns them as they came.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from yax_nb._errors import EditError
from yax_nb._trace.folding.places import holdings_of, place_of
from yax_nb._trace.frames import ModuleFrame
from yax_nb._tree.dataflow import dependents
from yax_nb._tree.nodes import Expr, Mox, walk
from yax_nb._tree.symbols import Symbol, Weight, origin_of, path_text, shape_of


def frozen_weights(nodes: Iterable[Expr]) -> dict[Symbol, Weight]:
    """The params that `freeze` holds at these calls. A kernel that is stored as several arrays counts whole."""
    found = {}
    for node in nodes:
        frame = place_of(node).frame
        if isinstance(node, Mox) and isinstance(frame, ModuleFrame) and frame.frozen:
            for weight, _ in holdings_of(node).model.views:
                is_held = any(weight.path[:length] in frame.frozen for length in range(len(weight.path) + 1))
                if is_held and weight.collection == "params":
                    found[weight.symbol] = weight
    return found


def frozen_updates(frozen: Mapping[Symbol, Weight], tops: Sequence[Expr], results: Sequence[Symbol]) -> dict[Expr, int]:
    """In a training step, the equations that add an update to a frozen weight, each with the weight's operand."""
    nodes, returned = (node for top in tops for node in walk(top)), set(map(_stored, results))
    after_gradient = itertools.dropwhile(lambda node: node._setting.phase == "forward", nodes)
    updates: dict[Expr, int] = {}
    readers: dict[Symbol | None, list[Expr]] = {}
    for node in filter(_is_optimisers, after_gradient):
        operands = list(map(_stored, node.arguments))
        for side, operand in enumerate(operands):
            if operand in frozen:
                readers.setdefault(operand, []).append(node)
                is_sum = node.tag == "add" or (node.tag == "sub" and side == 0)
                if is_sum and node.outputs[0] in returned:
                    updates[node] = side
    held = {_stored(node.arguments[side]) for node, side in updates.items()} | returned
    for symbol, weight in frozen.items():
        if symbol in readers and symbol not in held:
            _require_unmoved(weight, readers[symbol], tops, results)
    return updates


def _stored(symbol: Symbol) -> Symbol | None:
    origin = origin_of(symbol)
    return origin and origin.stored


def _is_optimisers(node: Expr) -> bool:
    """Whether it is a primitive outside every module and outside the loss."""
    context = place_of(node).context
    is_in_model = context.is_differentiated or any(frame.kind == "module" for frame in context.frames)
    return node._is_primitive and node._setting.phase == "forward" and not is_in_model


def _require_unmoved(weight: Weight, readers: list[Expr], tops: Sequence[Expr], results: Sequence[Symbol]) -> None:
    """Refuses a step that makes an array like the weight from it, in some way other than a sum."""
    made = dependents(tops, {output for node in readers for output in node.outputs})
    if any(result in made and shape_of(result.value) == shape_of(weight.symbol.value) for result in results):
        raise EditError(
            f"{path_text(weight.path)} is frozen, but the traced step computes new values from it, as weight decay "
            "does, and they cannot be told from an update. Return `optax.apply_updates(params, updates)` as it is. "
            "Or freeze a trace of the model alone, and train only what `split` picks."
        )
