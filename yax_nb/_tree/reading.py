"""Works out which weights the equations of a model with no modules read. The scopes around those own the weights.

A module says which variables it holds, but a function that is traced with `weights=` does not. So we go through its
equations once, and sort each value into data, which depends on an argument, and what is made of weights alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from yax_nb._tree.node import Node
from yax_nb._tree.primitives import CONTROL_FLOW
from yax_nb._tree.symbols import KeyPath, Symbol, Weight, starts_with, stored_of


class Function:
    """Serves as the type of the one module of a function that is traced with `weights=`. It holds them all."""


class Reading(NamedTuple):
    """Tells which weight a primitive reads."""

    weights: tuple[Weight, ...]  # the stored arrays
    path: KeyPath  # of the weight that they stand for


def plain_model_of(node: Node) -> Node | None:
    """Returns the `Function` at or around a node."""
    return next((each for each in (*node._ancestry, node) if each._module_ty is Function), None)


def is_scope(node: Node) -> bool:
    """Returns whether it is a group in a model with no modules, where it takes the place of one."""
    return node._is_group and plain_model_of(node) is not None


def is_module_or_scope(node: Node) -> bool:
    """Returns whether `memory` and `profile` give it a row. The root and helper methods have one too."""
    return node.tag == "module_call" or is_scope(node)


def readings(model: Node, kernels: Sequence[KeyPath]) -> Mapping[Node, Reading]:
    """Returns the primitives that take a weight, or a value that is made of weights alone, as a decoded kernel is.

    `kernels` are the paths of the weights that have a form, and so may be stored as several arrays.
    """
    # `made` has the values that no argument feeds, each with the weights behind it. `data` has the others.
    made: dict[Symbol, tuple[Weight, ...]] = {weight.symbol: (weight,) for weight in model._held()}
    data = {stored_of(symbol) for symbol in model.arguments}
    found = {}

    def outside(symbol: Symbol) -> Symbol | None:
        """Follows a value out of the loops and branches that it is handed into. A carry has no one source."""
        while (symbol := stored_of(symbol)) not in made and symbol not in data and symbol._sources:
            if len(symbol._sources) > 1:
                return None
            symbol = symbol._sources[0]
        return None if symbol in data else symbol

    def weights_behind(symbols: Sequence[Symbol | None]) -> tuple[Weight, ...]:
        return tuple(dict.fromkeys(weight for symbol in symbols if symbol for weight in made.get(symbol, ())))

    for node in _steps(model):
        operands = list(map(outside, node.arguments))
        weights = weights_behind(operands)
        if weights and node._is_primitive:
            largest = max(weights, key=lambda weight: weight.size).path
            own = (path for weight in weights for path in kernels if starts_with(weight.path, path))
            found[node] = Reading(weights, min(own, key=len, default=largest))
        # Sort the results. A barrier hands on each operand by itself, and None stands for data.
        for at, result in enumerate(node.outputs):
            sources = operands[at : at + 1] if node.tag == "optimization_barrier" else operands
            if None not in sources:
                made[result] = weights_behind(sources)
            elif stored_of(result) is result:
                data.add(result)
    return found


def _steps(node: Node) -> Iterator[Node]:
    """Yields the primitives in order, and each loop or branch after its body."""
    for child in node.children:
        yield from _steps(child)
        if child._is_primitive or child.tag in CONTROL_FLOW:
            yield child
