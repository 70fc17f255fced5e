"""Finds the arrows of a graph: which box hands which values to which.

An edge joins two boxes. The edges that carry the same values from one box are bundled into one `Arrow` that forks.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from yax_nb._tree.dataflow import nearest_first
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.symbols import Symbol, Var, describe
from yax_nb._views.graph.plan import Copy, DrawnPart, walk_parts

MAX_ENDS = 4  # inputs, or outputs, that get a box each


class Arrow(NamedTuple):
    """Values of these shapes, from one box to all that read them."""

    tail: DrawnPart
    heads: list[DrawnPart]
    shapes: tuple[str, ...]
    home: DrawnPart | None  # the cluster in which it forks


class DrawnFlow:
    """The arrows between the boxes of a plan.

    It follows every value under `top`, so that closures and tied weights count like arguments.
    """

    def __init__(self, top: DrawnPart, only: Sequence[Expr] = ()) -> None:
        """`only` are the children of `top` that are drawn, if not all are."""
        root = top.nodes[0]
        arguments, outputs = _boundary(only) if only else (root.arguments, root.outputs)
        weights = {weight.symbol for weight in root._root.weights}
        self.inputs = _ends("input", [s for s in arguments if isinstance(s, Var) and s not in weights])
        self.outputs = _ends("output", outputs)
        self._edges: dict[tuple[DrawnPart, DrawnPart], dict[Symbol, None]] = {}  # with an ordered set of values each
        self.chained: set[DrawnPart] = set()  # runs in which a block feeds a later one

        boxes = [part for part in walk_parts(top) if part.parts is None]
        self._order = {part: index for index, part in enumerate([*self.inputs, *boxes, *self.outputs])}
        self._makers = {symbol: (end, Copy(())) for end in self.inputs for symbol in end.symbols}
        # A box of nothing but `copy` is not drawn. Its readers are joined to what it copied.
        self.omitted = {box for box in boxes if box.kind == "glue" and all(node.tag == "copy" for node in box.nodes)}
        self._originals = {
            node.outputs[0]: node.arguments for box in self.omitted for copy in box.copies for node in copy.nodes
        }
        boxes = [box for box in boxes if box not in self.omitted]
        # All makers are noted before any use is connected, since in a loop a box may read from a later one.
        uses = [(box, copy, self._register(box, copy)) for box in boxes for copy in box.copies]
        uses += [(end, Copy(()), end.symbols) for end in self.outputs]
        for part, copy, symbols in uses:
            for symbol in symbols:
                self._connect(symbol, part, copy)
        self._omit_constants(boxes)
        self.arrows: list[Arrow] = []
        self.carries: dict[DrawnPart, list[DrawnPart]] = {}  # to the next iteration of a loop
        self._bundle(top)

    def _omit_constants(self, boxes: Sequence[DrawnPart]) -> None:
        """Omits glue that reads only constants and weights. A causal mask, for one, says nothing about the flow."""
        fed = {head for _, head in self._edges}
        results = {tail for tail, head in self._edges if head.kind == "output"}
        self.omitted |= {box for box in boxes if box.kind == "glue"} - fed - results

    def _bundle(self, top: DrawnPart) -> None:
        """Sorts the edges into `arrows` and, if they point backwards, `carries`."""
        forks: dict[tuple[DrawnPart, tuple[Symbol, ...]], list[DrawnPart]] = {}
        for (tail, head), symbols in self._edges.items():
            if tail in self.omitted:
                continue
            if self._order[tail] > self._order[head]:
                self.carries.setdefault(tail, []).append(head)
            else:
                forks.setdefault((tail, tuple(symbols)), []).append(head)
        around: dict[DrawnPart, tuple[DrawnPart, ...]] = {}  # the clusters around each part, from the outermost
        for part in walk_parts(top):
            around.update(dict.fromkeys(part.parts or (), (*around.get(part, ()), part)))
        for (tail, values), heads in forks.items():
            # As deep as possible: a residual forks inside the block that it goes around.
            groups = [(tail, head) for head in heads] + ([tuple(heads)] if len(heads) > 1 else [])
            shared = max((_common([around.get(end, ()) for end in group]) for group in groups), key=len)
            shapes = tuple(dict.fromkeys(describe(symbol.value) for symbol in values))
            self.arrows.append(Arrow(tail, heads, shapes, shared[-1] if shared else None))

    def length(self) -> int:
        """Returns roughly how many rows all arrows cross together, which is what the layout's time depends on."""
        pairs = sorted(((a.tail, head) for a in self.arrows for head in a.heads), key=lambda p: self._order[p[0]])
        rows: dict[DrawnPart, int] = defaultdict(int)
        for tail, head in pairs:
            rows[head] = max(rows[head], rows[tail] + 1)
        # As in the layout, a box such as a reshaped bias sinks to just above its readers.
        entering = Counter(head for _, head in pairs)
        for tail, leaving in groupby(reversed(pairs), key=lambda pair: pair[0]):
            below = [rows[head] for _, head in leaving]
            if entering[tail] <= len(below):
                rows[tail] = min(below) - 1
        return sum(rows[head] - rows[tail] for tail, head in pairs)

    def _register(self, box: DrawnPart, copy: Copy) -> Sequence[Symbol]:
        """Notes what the box makes, and returns what it takes from elsewhere."""
        maker = (box, copy)
        used: dict[Symbol, None] = {}
        for top in copy.nodes:
            for node in walk(top):
                used.update(dict.fromkeys(node.arguments))
                for symbol in node.outputs:
                    # A function that returns its argument has not made it.
                    if isinstance(symbol, Var) and symbol not in used:
                        self._makers.setdefault(symbol, maker)
        return [symbol for symbol in used if self._makers.get(symbol) is not maker]

    def _connect(self, symbol: Symbol, head: DrawnPart, copy: Copy) -> None:
        """Adds an edge to `head` from each maker of `symbol`. A value that passes between blocks of a run gets none."""
        for made, tail, made_in in self._sources(symbol):
            pairs = zip(made_in.blocks, copy.blocks)
            crossed = [run for (run, block), (other, other_block) in pairs if run is other and block != other_block]
            if crossed:
                self.chained.add(crossed[0])
            elif tail is not head:
                self._edges.setdefault((tail, head), {})[made] = None

    def _sources(self, symbol: Symbol) -> Iterator[tuple[Symbol, DrawnPart, Copy]]:
        """Yields the nearest values behind `symbol` that a box makes, each with that box and its copy."""

        def earlier(each: Symbol) -> Sequence[Symbol]:
            return () if each in self._makers else self._originals.get(each, each._sources)

        return ((each, *self._makers[each]) for each in nearest_first([symbol], earlier) if each in self._makers)


def _boundary(siblings: Sequence[Expr]) -> tuple[list[Symbol], list[Symbol]]:
    """Returns the values that the siblings take from elsewhere, and those that they make for elsewhere."""
    parent, inside = siblings[0].parent, set(siblings)
    assert parent is not None
    made = dict.fromkeys(symbol for node in siblings for symbol in node.outputs)
    taken = dict.fromkeys(symbol for node in siblings for symbol in node.arguments)
    wanted = {*parent.outputs, *(s for node in parent.children if node not in inside for s in node.arguments)}
    return [s for s in taken if s not in made], [s for s in made if s in wanted or s not in taken]


def _common(paths: Sequence[Sequence[DrawnPart]]) -> list[DrawnPart]:
    """Returns the clusters that all these paths from the top have in common."""
    return [row[0] for row in zip(*paths) if len(set(row)) == 1]


def _ends(kind: Literal["input", "output"], symbols: Sequence[Symbol]) -> list[DrawnPart]:
    """Returns a box for each input or output, or one for all if there are many."""
    symbols = list(dict.fromkeys(symbols))
    if len(symbols) > MAX_ENDS:
        return [DrawnPart(kind, symbols=symbols)]
    return [DrawnPart(kind, symbols=[symbol]) for symbol in symbols]
