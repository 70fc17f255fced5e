"""What feeds a value of the tree, and what depends on it.

A value has several symbols. It gets a new one at the edge of a loop or a branch, and where a module returns its
argument, and `_sources` links the new symbol to the old. Every walk has to cross those links as well as the primitives,
so the walks are all here. `_jaxpr/graph.py` does the same for a jaxpr that has no tree.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from yax_nb._tree.nodes import Expr, kept_on_node, walk
from yax_nb._tree.symbols import Symbol, Var

T = TypeVar("T")


def nearest_first(starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yields `starts`, and then all that steps with `following` lead to, each once and breadth first."""
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for item in queue:
        yield item
        for other in following(item):
            if other not in seen:
                seen.add(other)
                queue.append(other)


def reached(starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> set[T]:
    """Returns `starts` and all that steps with `following` lead to."""
    return set(nearest_first(starts, following))


def makers_in(nodes: Iterable[Expr]) -> dict[Symbol, Expr]:
    """Returns the primitives among `nodes`, by their results."""
    return {symbol: node for node in nodes if node._is_primitive for symbol in node.outputs}


def aliases(symbols: Iterable[Symbol]) -> set[Symbol]:
    """Returns `symbols`, and all that they may be handed on from with no primitive between."""
    return reached(symbols, lambda symbol: symbol._sources)


def first_alias(symbol: Symbol, known: Container[Symbol]) -> Symbol:
    """Goes back to a symbol of the same value that is `known`, or else as far as the value has only one source."""
    while symbol not in known and len(symbol._sources) == 1:
        symbol = symbol._sources[0]
    return symbol


def feeding(ends: Iterable[Symbol], makers: Mapping[Symbol, Expr], is_stop: Callable[[Symbol], bool]) -> set[Symbol]:
    """Returns `ends` and the values that `makers` compute them from. It takes in a stop, but nothing behind it."""

    def operands(symbol: Symbol) -> Sequence[Symbol]:
        if (maker := makers.get(symbol)) is None:
            return ()
        if maker.tag == "optimization_barrier":  # it hands on each operand by itself
            return [maker.arguments[maker.outputs.index(symbol)]]
        return maker.arguments

    return reached(ends, lambda symbol: () if is_stop(symbol) else (*symbol._sources, *operands(symbol)))


def differentiable(root: Expr) -> list[Expr]:
    """Returns the primitives that reach a result of `root` with no `stop_gradient` on the way."""
    makers = makers_in(walk(root))
    found = feeding(root.outputs, makers, lambda symbol: symbol in makers and makers[symbol].tag == "stop_gradient")
    return [node for node in walk(root) if node._is_primitive and not found.isdisjoint(node.outputs)]


def dependents(tops: Iterable[Expr], symbols: Iterable[Symbol]) -> set[Symbol]:
    """Returns the values below `tops` that are computed from any of `symbols`."""
    nodes = [node for top in tops for node in walk(top)]
    targets = _handed_to(nodes)
    for node in nodes:
        if node._is_primitive:
            for argument in node.arguments:
                targets[argument] += node.outputs
    return reached((target for symbol in symbols for target in targets[symbol]), targets.__getitem__)


def _handed_to(nodes: Iterable[Expr]) -> dict[Symbol, list[Symbol]]:
    """Returns the links of `_sources` the other way round, for all values that `nodes` take or give."""
    targets: dict[Symbol, list[Symbol]] = defaultdict(list)
    for symbol in aliases(symbol for node in nodes for symbol in (*node.arguments, *node.outputs)):
        for source in symbol._sources:
            targets[source].append(symbol)
    return targets


def producers(node: Expr) -> tuple[Expr, ...]:
    """Returns the nodes whose results `node` takes, at every level and in document order.

    A Dense and its last `add` both count. Nodes inside `node` and around it do not.
    """
    flow = _flow_of(node._root)
    return flow.holders(node, reached(node.arguments, flow.sources), flow.makers)


def consumers(node: Expr) -> tuple[Expr, ...]:
    """As `producers`, but returns the nodes that take the results of `node`."""
    flow = _flow_of(node._root)
    return flow.holders(node, reached(node.outputs, flow.targets), flow.users)


class _Dataflow:
    """Indexes the nodes of all levels that make and use each value of a tree."""

    def __init__(self, root: Expr) -> None:
        self.order = {node: number for number, node in enumerate(walk(root))}
        self.makers: dict[Symbol, list[Expr]] = defaultdict(list)
        self.users: dict[Symbol, list[Expr]] = defaultdict(list)
        self._targets = _handed_to(self.order)
        # A module that returns its argument is a stop on the way, unlike the edge of a loop or a branch.
        self._stops: set[tuple[Symbol, Symbol]] = set()
        for node in self.order:
            arguments: set[Symbol] = {symbol for symbol in node.arguments if isinstance(symbol, Var)}
            for symbol in arguments:
                self.users[symbol].append(node)
            for result in node.outputs:
                if isinstance(result, Var) and result not in arguments:
                    self.makers[result].append(node)
                    if node.tag in ("module_call", "function_call"):
                        self._stops.update((source, result) for source in result._sources if source in arguments)

    def sources(self, symbol: Symbol) -> list[Symbol]:
        """Returns the symbols that this one is handed on from, unless a call that returns its argument lies between."""
        return [source for source in symbol._sources if (source, symbol) not in self._stops]

    def targets(self, symbol: Symbol) -> list[Symbol]:
        """As `sources`, but forward."""
        return [target for target in self._targets.get(symbol, ()) if (symbol, target) not in self._stops]

    def holders(self, node: Expr, symbols: set[Symbol], table: Mapping[Symbol, list[Expr]]) -> tuple[Expr, ...]:
        """Returns the nodes that `table` has for `symbols`, but for `node` and those inside and around it."""
        found = {other for symbol in symbols for other in table.get(symbol, ())} - {node, *node._ancestry}
        return tuple(sorted((other for other in found if node not in other._ancestry), key=self.order.__getitem__))


@kept_on_node
def _flow_of(root: Expr) -> _Dataflow:
    return _Dataflow(root)
