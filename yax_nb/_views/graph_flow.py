"""The arrows of a graph: which box hands which values to which."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from yax_nb._tree.nodes import walk
from yax_nb._tree.symbols import Symbol, Var
from yax_nb._views.graph_plan import Copy, Part, walk_parts

MAX_ENDS = 4  # inputs, or outputs, that get a box each


class Edge(NamedTuple):
    tail: Part
    head: Part
    carried: bool  # to the next iteration of a loop


class _Maker(NamedTuple):
    part: Part
    copy: Copy


class Flow:
    """Follows every value under `top`, so that closures and tied weights count like arguments."""

    def __init__(self, top: Part) -> None:
        root = top.nodes[0]
        weights = {weight.symbol for weight in root._root.weights}
        self.inputs = _ends("input", [s for s in root.arguments if isinstance(s, Var) and s not in weights])
        self.outputs = _ends("output", root.outputs)
        self.edges: dict[Edge, dict[Symbol, None]] = {}  # ordered sets of what each arrow carries
        self.chained: set[Part] = set()  # runs in which a block feeds a later one

        boxes = [part for part in walk_parts(top) if part.parts is None]
        self._order = {part: index for index, part in enumerate([*self.inputs, *boxes, *self.outputs])}
        self._makers = {symbol: _Maker(end, Copy(())) for end in self.inputs for symbol in end.symbols}
        uses = [(box, copy, self._register(box, copy)) for box in boxes for copy in box.copies]
        uses += [(end, Copy(()), end.symbols) for end in self.outputs]
        for part, copy, symbols in uses:
            for symbol in symbols:
                self._connect(symbol, part, copy)

    def _register(self, box: Part, copy: Copy) -> Sequence[Symbol]:
        """Notes what the box makes, and returns what it takes from elsewhere."""
        maker = _Maker(box, copy)
        used: dict[Symbol, None] = {}
        for top in copy.nodes:
            for node in walk(top):
                used.update(dict.fromkeys(node.arguments))
                for symbol in node.outputs:
                    # A function that returns its argument has not made it.
                    if isinstance(symbol, Var) and symbol not in used:
                        self._makers.setdefault(symbol, maker)
                        used.update(dict.fromkeys(symbol._sources if not node.children else ()))
        return [symbol for symbol in used if self._makers.get(symbol) is not maker]

    def _connect(self, symbol: Symbol, head: Part, copy: Copy) -> None:
        for tail, made_in in self._sources(symbol):
            crossed = [a for (a, i), (b, j) in zip(made_in.blocks, copy.blocks) if a is b and i != j]
            if crossed:
                self.chained.add(crossed[0])
            elif tail is not head:
                edge = Edge(tail, head, carried=self._order[tail] > self._order[head])
                carries = self.edges.setdefault(edge, {})
                carries[symbol] = None

    def _sources(self, symbol: Symbol) -> Iterator[_Maker]:
        stack, seen = [symbol], {symbol}
        while stack:
            symbol = stack.pop()
            if symbol in self._makers:
                yield self._makers[symbol]
            elif isinstance(symbol, Var):
                stack += (source for source in symbol._sources if source not in seen)
                seen.update(symbol._sources)


def _ends(kind: Literal["input", "output"], symbols: Sequence[Symbol]) -> list[Part]:
    symbols = list(dict.fromkeys(symbols))
    if len(symbols) > MAX_ENDS:
        return [Part(kind, symbols=symbols)]
    return [Part(kind, symbols=[symbol]) for symbol in symbols]
