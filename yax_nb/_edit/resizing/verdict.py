"""Decides whether a resize is refused.

A doubt counts only if it reaches a kept weight, or floats that the model returns in their old shape. So a wider head
is fine before a softmax, and before a loss outside the model. A doubt that leaves the old entries in place does not
count after a replacement or a narrowing, where the function changes anyway.
"""

from collections.abc import Container, Iterator

from yax_nb._edit.resizing.pairing import Pairing, is_initialising
from yax_nb._edit.resizing.primitives import Doubt
from yax_nb._edit.weights.storage import is_update
from yax_nb._errors import EditError
from yax_nb._tree.dataflow import dependents
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.symbols import Symbol, path_text, shape_of

_WAY_ROUND = 'Pass `resize="force"` to make the edit all the same, and train the model afterwards.'


def require_kept_meaning(pairing: Pairing, resized: Container[Symbol], renewed: set[Symbol]) -> None:
    """Refuses a resize after which a kept weight or a result would mean something else.

    `resized` are the kept weights that get a new shape, and `renewed` are the weights of new modules.
    """
    root = pairing.after.mox

    # Find the primitives that compute with kept weights, or with what is made of those alone.
    weights = {weight.symbol for weight in root.weights if weight.symbol in pairing.twins or weight.argument is None}
    kept = _reach(root, weights - renewed) - pairing.data
    readers = [node for node in walk(root) if _computes_with(node, kept, pairing.data) and not is_initialising(node)]
    altered = _reach(root, pairing.altered | renewed)
    # The values that no doubt may reach, each with what would be lost.
    losses = {
        symbol: f"The kept weights of {path_text(node._setting.path) or 'the model'} would lose their meaning"
        for node in readers
        for symbol in node.outputs
    }
    for symbol in {*pairing.results, *_conditions(root)} - altered:
        losses.setdefault(symbol, "The model would no longer compute what it did")

    cause = "is not in the old trace, or has other settings there"
    strangers = [Doubt(node.outputs, node, cause, is_scrambled=True) for node in readers if node in pairing.unpaired]
    scrambled = [*strangers, *(doubt for doubt in pairing.doubts if doubt.is_scrambled)]
    _require_harmless(root, scrambled, losses)
    in_place = [doubt for doubt in pairing.doubts if not doubt.is_scrambled]
    _require_harmless(root, in_place, {symbol: loss for symbol, loss in losses.items() if symbol not in altered})
    for weight in root.weights:
        if weight.symbol in resized and pairing.known_widths(weight.symbol) is None:
            raise EditError(
                f"{path_text(weight.path)} gets a new shape, but this call does not use it, so it is not known where "
                f"its entries go. Edit a trace of a call that uses it. {_WAY_ROUND}"
            )


def _require_harmless(root: Expr, doubts: list[Doubt], losses: dict[Symbol, str]) -> None:
    """Refuses a doubt that reaches a value in `losses`.

    It searches from all doubts at once, and from each alone only to name the cause of a refusal.
    """

    def first_loss(some: list[Doubt]) -> str | None:
        reached = dependents([root], {symbol for doubt in some for symbol in doubt.values})
        reached.update(symbol for doubt in some for symbol in doubt.node.outputs)
        return next((loss for symbol, loss in losses.items() if symbol in reached), None)

    if first_loss(doubts):
        doubt = next(doubt for doubt in doubts if first_loss([doubt]))
        raise EditError(f"{first_loss([doubt])}: after the resize, {doubt.node.xpath} {doubt.cause}. {_WAY_ROUND}")


def _reach(root: Expr, values: set[Symbol]) -> set[Symbol]:
    """Returns these values and all that depend on them."""
    return values | dependents([root], values)


def _conditions(root: Expr) -> Iterator[Symbol]:
    """Yields the values that choose a branch or end a loop. They reach what follows, although no dataflow shows it."""
    for node in (node for node in walk(root) if node._setting.phase == "forward" and not is_update(node)):
        if node.tag == "cond":
            yield node.arguments[0]
        elif node.parent and node.parent.tag == "while" and node._setting.branch == 0:
            yield from node.outputs


def _computes_with(node: Expr, weights: set[Symbol], data: set[Symbol]) -> bool:
    """Whether it is a primitive of the forward pass with an array among `weights` as an operand.

    Scalars that are made of weights alone do not count, so that a loss may have a penalty on the weights.
    """
    if not node._is_primitive or node._setting.phase != "forward" or is_update(node):
        return False
    if data.isdisjoint(node.arguments) and not any(shape_of(symbol.value) for symbol in node.outputs):
        return False
    return any(symbol in weights and shape_of(symbol.value) for symbol in node.arguments)
