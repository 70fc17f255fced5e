"""Finding the matrix products and convolutions that a module makes with its own weights."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from yax_nb._frameworks.interface import Held
from yax_nb._trace.running.regions import Region
from yax_nb._tree.dataflow import dependents
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.symbols import Origin, Weight, origin_of

_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


class Roles(NamedTuple):
    """The axes of a kernel."""

    batch: tuple[int, ...]  # one kernel for each, as with experts
    contracted: tuple[int, ...]
    free: tuple[int, ...]  # the output channels


class Contraction(NamedTuple):
    node: Expr
    side: int  # which operand the kernel is
    origin: Origin

    @property
    def roles(self) -> Roles:
        """By the axes of the operand, as the equation has it."""
        numbers, rank = self.node.params["dimension_numbers"], len(self.node.arguments[self.side].value.shape)
        if self.node.tag == "dot_general":
            contracted, batch = (tuple(pair[self.side]) for pair in numbers)
        else:
            contracted, batch = tuple(numbers.rhs_spec[1:]), ()
        return Roles(batch, contracted, tuple(a for a in range(rank) if a not in (*batch, *contracted)))


def is_adapter(node: Expr) -> bool:
    return node._setting.added and node._setting.path[-1:] == ("lora",)


def contractions(nodes: Iterable[Expr], kernels: Container[Any]) -> Iterator[Contraction]:
    """Those with one of the stored arrays `kernels` on exactly one side. Adapters are not kernels."""
    for node in nodes:
        if node.tag in ("dot_general", "conv_general_dilated") and node._setting.phase == "forward":
            origins = [origin_of(symbol) for symbol in node.arguments]
            sides = [(side, o) for side, o in enumerate(origins) if o and o.stored in kernels]
            if len(sides) == 1 and (node.tag == "dot_general" or sides[0][0] == 1) and not is_adapter(node):
                yield Contraction(node, *sides[0])


def in_region(region: Region, params: Iterable[Held]) -> list[Contraction]:
    """Those that use these live arrays."""
    wanted = {id(held.value) for held in params}
    kernels = {symbol for symbol, value in region.consts.items() if id(value) in wanted}
    return list(contractions(region.nodes(), kernels))


def unreached(node: Expr, found: Iterable[Contraction]) -> list[Weight]:
    """The params of a module that reach one of its products by another way: sliced, scaled or as experts."""
    params, plain = params_of(node), {each.origin.stored for each in found}
    if not any(w.symbol.value.ndim > 1 for symbol, w in params.items() if symbol not in plain):
        return []
    data = dependents([node], set(node.arguments)) | set(node.arguments)
    sources: dict[Any, set[Any]] = {}  # for a value that is made of matrices and no data but indices, those

    def made_of(symbol: Any) -> set[Any]:
        stored = origin.stored if (origin := origin_of(symbol)) else None
        return {stored} if stored in params and params[stored].symbol.value.ndim > 1 else sources.get(stored, set())

    missed: set[Any] = set()
    for each in (each for each in walk(node) if each._is_primitive and not is_adapter(each)):
        operands = list(map(made_of, each.arguments))
        picks_experts = each.tag in ("gather", "dynamic_slice") and each.arguments[0].value.ndim > 2
        if each.tag in _PRODUCTS:
            missed.update(*operands)
        elif picks_experts or data.isdisjoint(each.arguments):
            sources.update(dict.fromkeys(each.outputs, set().union(*operands)))
    return [weight for symbol, weight in params.items() if symbol in missed - plain]


def params_of(node: Expr) -> dict[Any, Any]:
    return {weight.symbol: weight for weight in node.weights if weight.collection == "params"}
