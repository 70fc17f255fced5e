"""The matrix products and convolutions that take one of a module's weights as it is."""

from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from yax_nb._trace.forms.matrices import Roles
from yax_nb._tree.nodes import Expr
from yax_nb._tree.primitives import PLAIN_PRODUCTS
from yax_nb._tree.symbols import Origin, Symbol, Weight, origin_of


class Contraction(NamedTuple):
    """A product or a convolution with a kernel as one operand."""

    node: Expr
    side: int  # which operand the kernel is
    origin: Origin  # the stored array that this operand is a view of

    @property
    def roles(self) -> Roles:
        """The batch, contracted and free axes of the kernel, numbered as the equation's operand has them."""
        rank = len(self.node.arguments[self.side].value.shape)
        return Roles.of_operand(self.node.tag, self.node.params, self.side, rank)


class Adapter:
    """The base of the types of adapters' nodes."""


def is_adapter(node: Expr) -> bool:
    """Whether it is the call of an adapter, or lies in one."""
    calls = (node, *node._ancestry) if node._setting.added else ()
    return any(call._module_ty and issubclass(call._module_ty, Adapter) for call in calls)


def contractions(nodes: Iterable[Expr], kernels: Container[Symbol]) -> Iterator[Contraction]:
    """Yields the products with one of the stored arrays `kernels` on exactly one side, except those of adapters."""
    for node in nodes:
        if node.tag in PLAIN_PRODUCTS and node._setting.phase == "forward":
            origins = [origin_of(symbol) for symbol in node.arguments]
            sides = [(side, o) for side, o in enumerate(origins) if o and o.stored in kernels]
            if len(sides) == 1 and (node.tag == "dot_general" or sides[0][0] == 1) and not is_adapter(node):
                yield Contraction(node, *sides[0])


def params_of(node: Expr) -> dict[Symbol, Weight]:
    """Returns the params at and below a node, by symbol."""
    return {weight.symbol: weight for weight in node.weights if weight.collection == "params"}
