"""The matrix products and convolutions that take one of a module's weights as it is."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from yax_nb._tree.nodes import Expr
from yax_nb._tree.primitives import PLAIN_PRODUCTS
from yax_nb._tree.symbols import Origin, origin_of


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


class Adapter:
    """The base of the types of adapters' nodes."""


def is_adapter(node: Expr) -> bool:
    """Whether it is the call of an adapter, or lies in one."""
    calls = (node, *node._ancestry) if node._setting.added else ()
    return any(call._module_ty and issubclass(call._module_ty, Adapter) for call in calls)


def contractions(nodes: Iterable[Expr], kernels: Container[Any]) -> Iterator[Contraction]:
    """Those with one of the stored arrays `kernels` on exactly one side. Adapters are not kernels."""
    for node in nodes:
        if node.tag in PLAIN_PRODUCTS and node._setting.phase == "forward":
            origins = [origin_of(symbol) for symbol in node.arguments]
            sides = [(side, o) for side, o in enumerate(origins) if o and o.stored in kernels]
            if len(sides) == 1 and (node.tag == "dot_general" or sides[0][0] == 1) and not is_adapter(node):
                yield Contraction(node, *sides[0])


def params_of(node: Expr) -> dict[Any, Any]:
    return {weight.symbol: weight for weight in node.weights if weight.collection == "params"}
