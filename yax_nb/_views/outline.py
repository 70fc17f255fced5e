"""Arranges a tree into the rows that a reader wants: modules first, like blocks folded, long lists cut into ranges.

A tree can have a hundred thousand nodes, so the rows below a node are worked out only when they are asked for.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import jax

from yax_nb._tree.naming import is_named_part, kind_of
from yax_nb._tree.nodes import Expr, ancestors_of, is_module, preorder, walk
from yax_nb._tree.symbols import Weight
from yax_nb._views.runs import Repetition, fold_runs

FANOUT = 100  # entries in one list
SCREENFUL = 27  # rows
_ACTIVATIONS = frozenset(name for name in dir(jax.nn) if not name.startswith("_"))


class Entry(NamedTuple):
    """One row of an outline. Its `kind` is one of these:

    - `node`: a single node.
    - `run`: like blocks in a row. It opens to the first block and a `more`.
    - `more`: the blocks of a run after the first.
    - `range`: a stretch of a list that is longer than `FANOUT`.
    """

    kind: str
    key: str  # starts with the numbers of its first and last node, so it is the same in every outline
    nodes: tuple[Expr, ...]
    inner: tuple["Entry", ...] = ()  # what a group opens to
    blocks: int = 1  # how many like blocks a `run` or a `more` holds


class OutlineIndex:
    """Numbers the nodes of one tree in preorder, and holds what all its outlines share."""

    def __init__(self, root: Expr) -> None:
        self.root = root
        self.nodes = list(walk(root))
        self.numbers = {node: number for number, node in enumerate(self.nodes)}
        self.modules = [node for node in self.nodes if is_module(node)]

    def span(self, nodes: Sequence[Expr]) -> range:
        """Returns the numbers from the first of the siblings `nodes` to the end of the last one's subtree."""
        last = nodes[-1]
        while last.children:
            last = last.children[-1]
        return range(self.numbers[nodes[0]], self.numbers[last] + 1)

    @cached_property
    def hues(self) -> dict[str, int]:
        """A hue for each module type. Steps of the golden angle keep neighbours apart."""
        types = dict.fromkeys(map(kind_of, self.modules))
        return {name: round(255 + 137.5 * position) % 360 for position, name in enumerate(types)}

    @cached_property
    def shared(self) -> dict[Expr, set[Hashable]]:
        """For each call that uses a weight that another call uses too, the identities of those weights."""
        own = {node: _own_weights(node) for node in self.modules}
        # A backward pass comes back to every weight, which does not make it shared.
        forward = (node for node in own if node._setting.phase == "forward")
        uses = Counter(weight.identity for node in forward for weight in own[node])
        found = {node: {w.identity for w in weights if uses[w.identity] > 1} for node, weights in own.items()}
        return {node: identities for node, identities in found.items() if identities}


def _is_activation(node: Expr) -> bool:
    return node.tag == "function_call" and node.name in _ACTIVATIONS


def _own_weights(module: Expr) -> list[Weight]:
    """Returns the weights of a module that belong to no module inside it."""
    below = preorder(module.children, lambda node: node.children if node.weights and not is_module(node) else ())
    inner = {weight.identity for node in below if is_module(node) for weight in node.weights}
    return [weight for weight in module.weights if weight.identity not in inner]


class Outline:
    """The rows of one view of a tree. A node that is hidden has no row, and its children take its place."""

    def __init__(
        self, index: OutlineIndex, *, primitives: bool = False, pinned: Collection[Expr] = (), only: bool = False
    ) -> None:
        """`pinned` nodes show even if they are primitives. With `only`, just they and their ancestors do."""
        self.index, self._primitives, self._pinned = index, primitives, set(pinned)
        self._kept = self._pinned | ancestors_of(pinned) if only else None  # None keeps all
        self._lists: dict[Expr, tuple[Entry, ...]] = {}
        self.root = self._entry(index.root)

    def opens(self, entry: Entry) -> bool:
        """Returns whether there are rows below `entry`, without making them."""
        return bool(entry.inner) or next(self._visible(entry.nodes[0]), None) is not None

    def children(self, entry: Entry) -> tuple[Entry, ...]:
        if entry.inner:
            return entry.inner
        (node,) = entry.nodes
        if node not in self._lists:
            visible = list(self._visible(node))
            items = fold_runs(visible) if self._kept is None else visible
            entries = [self._run(item) if isinstance(item, Repetition) else self._entry(item) for item in items]
            self._lists[node] = self._ranges(entries)
        return self._lists[node]

    def path(self, first: int, key: str | None = None) -> list[Entry]:
        """Returns the rows from the root down to the node numbered `first`, or to the row `key`.

        If this view has no such row, the path ends at the nearest one above it.
        """
        path = [self.root]
        while path[-1].key != (key or str(first)):
            children = self.children(path[-1])
            at = bisect_left(children, first + 1, key=lambda entry: self.index.span(entry.nodes).stop)
            if at == len(children) or first not in self.index.span(children[at].nodes):
                break
            path.append(children[at])
        return path

    def find(self, key: str) -> list[Entry]:
        """Returns the rows from the root down to the row `key`."""
        return self.path(int(key.partition("-")[0]), key)

    def opening(self) -> list[Entry]:
        """Returns the rows to open at first: whole levels while they fit on a screen. A run shows its first block."""
        opened: list[Entry] = []
        level, rows = [self.root], 1
        while level := [entry for entry in level if self._unfolds(entry)]:
            if rows + sum(len(self.children(entry)) for entry in level) > SCREENFUL:
                level = self._fitting(level, rows)
            opened += level
            level = [child for entry in level for child in self.children(entry)]
            rows += len(level)
        # Whoever looks at an edited tree is looking for the edit.
        added = next((number for number, node in enumerate(self.index.nodes) if node._setting.added), 0)
        return list({entry.key: entry for entry in (*opened, *self.path(added)[:-1])}.values())

    def breadth_first(self, opened: Iterable[Entry], budget: int) -> list[Entry]:
        """Returns more rows to have ready below `opened`, with at most `budget` children in all."""
        found = {entry.key: entry for entry in opened}
        queue = deque(child for entry in found.values() for child in self.children(entry))
        more = []
        while queue and budget > 0:
            entry = queue.popleft()
            if entry.key not in found and 0 < len(children := self.children(entry)) <= budget:
                more.append(entry)
                budget -= len(children)
                queue.extend(children)
        return more

    def _fitting(self, level: list[Entry], rows: int) -> list[Entry]:
        """Returns the rows of `level` that can open on a screen with `rows` rows, those with most parameters first.

        A nearly empty screen takes one however long it is.
        """
        chosen = []
        for entry in sorted(level, key=lambda entry: -sum(node._costs.num_params for node in entry.nodes)):
            size = len(self.children(entry))
            if rows + size <= SCREENFUL or rows <= 3:
                chosen.append(entry)
                rows += size
        return chosen

    def _unfolds(self, entry: Entry) -> bool:
        """Returns whether a row may be open at first."""
        if entry.kind != "node":
            return entry.kind == "run"
        is_leaf_function = _is_activation(entry.nodes[0]) and entry != self.root
        return not is_leaf_function and self.opens(entry)

    def _visible(self, parent: Expr) -> Iterator[Expr]:
        """Yields the nearest nodes below `parent` that have a row."""
        kept = self._kept_children
        return filter(self._shows, preorder(kept(parent), lambda node: () if self._shows(node) else kept(node)))

    def _kept_children(self, node: Expr) -> Sequence[Expr]:
        return node.children if self._kept is None else [child for child in node.children if child in self._kept]

    def _shows(self, node: Expr) -> bool:
        """Returns whether a node has a row. Of what an edit added, and of nested activations, the outermost has."""
        if self._primitives or node in self._pinned or is_module(node) or is_named_part(node):
            return True
        parent = node.parent or node
        if node._setting.added and not parent._setting.added:
            return True
        return _is_activation(node) and not _is_activation(parent)

    def _entry(self, node: Expr) -> Entry:
        return Entry("node", str(self.index.numbers[node]), (node,))

    def _group(self, kind: str, inner: Sequence[Entry], blocks: int = 1) -> Entry:
        nodes = tuple(node for entry in inner for node in entry.nodes)
        key = f"{self.index.numbers[nodes[0]]}-{self.index.numbers[nodes[-1]]}-{kind}"
        return Entry(kind, key, nodes, tuple(inner), blocks)

    def _run(self, run: Repetition) -> Entry:
        entries, period = [self._entry(node) for node in run.nodes], len(run.blocks[0])
        more = self._group("more", self._ranges(entries[period:]), len(run.blocks) - 1)
        return self._group("run", [*self._ranges(entries[:period]), more], len(run.blocks))

    def _ranges(self, entries: Sequence[Entry]) -> tuple[Entry, ...]:
        """Groups entries into ranges, and those again, until at most `FANOUT` are left."""
        while len(entries) > FANOUT:
            parts = (entries[start : start + FANOUT] for start in range(0, len(entries), FANOUT))
            entries = [self._group("range", part) if len(part) > 1 else part[0] for part in parts]
        return tuple(entries)
