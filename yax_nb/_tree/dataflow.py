"""Which nodes make a node's arguments, and which use its results."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from yax_nb._tree.nodes import Expr, kept_on_node, walk
from yax_nb._tree.symbols import Symbol, Var


def producers(node: Expr) -> tuple[Expr, ...]:
    """The nodes whose results `node` takes, at every level and in document order.

    A Dense and its last `add` both count. Nodes inside `node` and around it do not.
    """
    flow = _flow_of(node._root)
    return flow.neighbours(node, node.arguments, flow.sources, flow.makers)


def consumers(node: Expr) -> tuple[Expr, ...]:
    """As `producers`, but the nodes that take the results of `node`."""
    flow = _flow_of(node._root)
    return flow.neighbours(node, node.outputs, flow.targets, flow.users)


def differentiable(root: Expr) -> list[Expr]:
    """The primitives that reach a result of `root` with no `stop_gradient` on the way."""
    primitives = [node for node in walk(root) if node._is_primitive]
    makers = {symbol: node for node in primitives if node.tag != "stop_gradient" for symbol in node.outputs}
    seen: set[Symbol] = set()
    pending = list(root.outputs)
    while pending:
        if isinstance(symbol := pending.pop(), Var) and symbol not in seen:
            seen.add(symbol)
            pending += (*symbol._sources, *(makers[symbol].arguments if symbol in makers else ()))
    return [node for node in primitives if not seen.isdisjoint(node.outputs)]


def dependents(tops: Iterable[Expr], symbols: set[Symbol]) -> set[Symbol]:
    """The values below `tops` that are computed from any of `symbols`."""
    targets: dict[Symbol, list[Symbol]] = defaultdict(list)
    nodes = [node for top in tops for node in walk(top)]
    for node in nodes:
        for argument in () if not node._is_primitive else node.arguments:
            targets[argument] += node.outputs
    seen: set[Symbol] = set()
    pending = [symbol for node in nodes for symbol in (*node.arguments, *node.outputs)]
    while pending:
        if isinstance(symbol := pending.pop(), Var) and symbol not in seen:
            seen.add(symbol)
            pending += symbol._sources
            for source in symbol._sources:
                targets[source].append(symbol)
    found, pending = set[Symbol](), list(symbols)
    while pending:
        fresh = set(targets[pending.pop()]) - found
        found |= fresh
        pending += fresh
    return found


class _Flow:
    def __init__(self, root: Expr) -> None:
        self.order = {node: number for number, node in enumerate(walk(root))}
        self.makers: dict[Symbol, list[Expr]] = defaultdict(list)
        self.users: dict[Symbol, list[Expr]] = defaultdict(list)
        self.sources: dict[Symbol, list[Symbol]] = {}
        self.targets: dict[Symbol, list[Symbol]] = defaultdict(list)
        # A module that returns its argument is a stop on the way, unlike the edge of a loop or a branch.
        stops: set[tuple[Symbol, Symbol]] = set()
        for node in self.order:
            arguments: set[Symbol] = {symbol for symbol in node.arguments if isinstance(symbol, Var)}
            for symbol in arguments:
                self.users[symbol].append(node)
            for result in node.outputs:
                if isinstance(result, Var) and result not in arguments:
                    self.makers[result].append(node)
                    if node.tag in ("module_call", "function_call"):
                        stops.update((source, result) for source in result._sources if source in arguments)
        pending = [*self.users, *self.makers]
        while pending:
            symbol = pending.pop()
            if isinstance(symbol, Var) and symbol not in self.sources:
                self.sources[symbol] = [source for source in symbol._sources if (source, symbol) not in stops]
                for source in self.sources[symbol]:
                    self.targets[source].append(symbol)
                    pending.append(source)

    def neighbours(
        self,
        node: Expr,
        symbols: Iterable[Symbol],
        links: Mapping[Symbol, list[Symbol]],
        holders: Mapping[Symbol, list[Expr]],
    ) -> tuple[Expr, ...]:
        seen = set(symbols)
        pending = list(seen)
        found: set[Expr] = set()
        while pending:
            symbol = pending.pop()
            found.update(holders.get(symbol, ()))
            fresh = set(links.get(symbol, ())) - seen
            seen |= fresh
            pending += fresh
        found.difference_update((node, *node._ancestry))
        return tuple(sorted((other for other in found if node not in other._ancestry), key=self.order.__getitem__))


@kept_on_node
def _flow_of(root: Expr) -> _Flow:
    return _Flow(root)
