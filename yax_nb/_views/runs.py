"""Finds runs of like consecutive siblings, which every view shows once: `block_0` ... `block_31` as "x32".

Each node gets a number that is equal for like nodes (`_likeness`), so a run is a periodic stretch in the numbers of
some siblings. It is folded only if its blocks are also wired alike, and read as repeats of one thing.
"""

import re
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from yax_nb._trace.tables import grouped
from yax_nb._tree.attributes import parts_of, plain
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, kept_on_node, walk
from yax_nb._tree.symbols import Symbol, Var, shape_of

MIN_BLOCKS = 3
MIN_PRIMITIVES = 8  # in a run of nothing else
MAX_PERIOD = 512  # siblings in one block
MAX_TRIES = 32  # periods tried at one start

# Fields that tell which layer this is, and not what it is.
_LAYER_INDEX = re.compile(
    r"((layer|block|stage|expert)_?)?(i|id|idx|index|no|num|number)|layer|block|(start|limit)_indices"
)
_NUMBER = re.compile(r"\d+")


class Repetition(NamedTuple):
    """Consecutive siblings, cut into like blocks. `[Dense, relu] x 8` has 8 blocks of 2 nodes."""

    blocks: tuple[tuple[Expr, ...], ...]

    @property
    def nodes(self) -> tuple[Expr, ...]:
        return tuple(node for block in self.blocks for node in block)


def fold_runs(siblings: Sequence[Expr]) -> list[Expr | Repetition]:
    """Returns `siblings` in order, with each run as one `Repetition`. They may be only some of a node's children."""
    if len(siblings) < MIN_BLOCKS:
        return list(siblings)
    numbers = _likeness(siblings[0]._root)
    finder = _Finder(siblings, [numbers[node] for node in siblings])
    items: list[Expr | Repetition] = []
    position = 0
    while position < len(siblings):
        start, run = finder.run_near(position)
        items.extend(siblings[position:start])
        items.append(run or siblings[start])
        position = start + (len(run.nodes) if run else 1)
    return items


class _Finder:
    """Finds the runs in one list of siblings. It must be asked from left to right.

    It compares no pair twice, so its time is linear. A period is the number of siblings in a block.
    """

    def __init__(self, siblings: Sequence[Expr], keys: list[int]) -> None:
        self.siblings, self.keys = siblings, keys
        self.positions = grouped((key, at) for at, key in enumerate(keys))  # of the siblings with each key
        self.reach: dict[int, int] = {}  # for each period, where the repetition last broke
        self.refused_until = 0  # no run starts before this, since one was tried there and refused
        makers: dict[Symbol, int] = {}
        self.sources: list[list[int]] = []  # for each argument of each sibling, the sibling that made it, or -1
        for position, node in enumerate(siblings):
            self.sources.append([makers.setdefault(symbol, -1) for symbol in node.arguments])
            for symbol in node.outputs:
                makers.setdefault(symbol, position)

    def run_near(self, start: int) -> tuple[int, Repetition | None]:
        """Returns the longest run that begins at `start` and where it begins, or else `start` and None.

        A run is shifted to begin with a module, if that loses no block.
        """
        spans = [(period, self._span(start, period)) for period in self._periods(start)]
        spans = [(period, span) for period, span in spans if span >= MIN_BLOCKS * period]
        if not spans or start < self.refused_until:
            return start, None
        # Take the period whose whole blocks cover the most.
        period, span = max(spans, key=lambda pair: pair[1] - pair[1] % pair[0])
        count, slack = divmod(span, period)
        first = next((i for i in range(start, start + slack + 1) if self.siblings[i].tag == "module_call"), start)
        count = self._wired_alike(first, period, count)
        if count < MIN_BLOCKS:
            self.refused_until = first + period
            return start, None
        starts = range(first, first + count * period, period)
        run = Repetition(tuple(tuple(self.siblings[i : i + period]) for i in starts))
        if _reads_as_one(run):
            return first, run
        self.refused_until = first + (count - 1) * period
        return start, None

    def _wired_alike(self, first: int, period: int, count: int) -> int:
        """Returns how many blocks are wired as the one before: to a source as far back, or to one outside the run."""
        settled = 0
        for block in range(1, count):
            positions = range(first + block * period, first + (block + 1) * period)
            pairs = [pair for at in positions for pair in zip(self.sources[at - period], self.sources[at])]
            unlike = [(old, new) for old, new in pairs if max(old, new) >= first and new != old + period]
            # The first blocks read from outside what later ones get from their forerunners.
            if any(old >= first or new >= first + period for old, new in unlike):
                break
            settled = settled if unlike else block + 1
        return settled

    def _periods(self, start: int) -> list[int]:
        """Returns the distances from `start` to the next siblings that are like it."""
        longest = min(MAX_PERIOD, (len(self.keys) - start) // MIN_BLOCKS)
        alike = self.positions[self.keys[start]]
        later = bisect_right(alike, start)
        return [position - start for position in alike[later : later + MAX_TRIES] if position - start <= longest]

    def _span(self, start: int, period: int) -> int:
        """Returns the number of siblings from `start` on whose keys repeat with this period."""
        keys, end = self.keys, max(start, self.reach.get(period, 0))
        while end + period < len(keys) and keys[end] == keys[end + period]:
            end += 1
        self.reach[period] = end
        return end + period - start


def _reads_as_one(run: Repetition) -> bool:
    """Returns whether a reader would take the blocks for repeats of one thing.

    Layers are numbered or follow on from each other, whereas `query`, `key` and `value` are merely alike.
    """
    if all(node.tag != "module_call" and not node.children for node in run.blocks[0]):
        return len(run.nodes) >= MIN_PRIMITIVES
    stems = {tuple(_NUMBER.sub("", node.name or "") for node in block) for block in run.blocks}
    return len(stems) == 1 or all(_feeds(*pair) for pair in pairwise(run.blocks))


def _feeds(before: Sequence[Expr], after: Sequence[Expr]) -> bool:
    made = {symbol for node in before for symbol in node.outputs}
    return any(symbol in made for node in after for symbol in node.arguments)


@kept_on_node
def _likeness(root: Expr) -> dict[Expr, int]:
    """Returns a number for each node of the tree, which is equal for like nodes."""
    numbers: dict[Expr, int] = {}
    kinds: dict[Hashable, int] = {}
    values: dict[int, Any] = {}  # a config's repr is slow, and every layer holds the same one
    for node in reversed(list(walk(root))):  # children first
        children = tuple(numbers[child] for child in node.children)
        kind = (_outline(node), _fields(node, values), children, _wiring(node))
        numbers[node] = kinds.setdefault(kind, len(kinds))
    return numbers


def _outline(node: Expr) -> Hashable:
    """Returns what like nodes share apart from their fields and insides: their kind, setting and shapes."""
    setting = node._setting
    return (
        (node.tag, kind_of(node), node._entrypoint, node._helper),
        (setting.added, setting.phase, setting.branch, setting.edited_in, setting.repeat, setting.transforms),
        (_types(node.arguments), _types(node.outputs)),
    )


def _types(symbols: Sequence[Symbol]) -> Hashable:
    return tuple([(shape_of(symbol.value), getattr(symbol.value, "dtype", None)) for symbol in symbols])


def _fields(node: Expr, values: dict[int, Any]) -> Hashable:
    """Returns a node's fields, less those that only tell which layer it is. `values` caches them by `id`."""
    fields = []
    for name, value in node._params.items():
        if name == "name" or (isinstance(value, int | tuple) and _LAYER_INDEX.fullmatch(name)):
            continue
        if id(value) not in values:
            text = repr(plain(value))  # as text, NaN equals itself
            # A text that was cut short may hide a difference, so the value's parts are compared too.
            values[id(value)] = (text, *parts_of(value).items()) if "…" in text else text
        fields.append((name, values[id(value)]))
    return tuple(fields)


def _wiring(node: Expr) -> Hashable:
    """Returns which child feeds which, with values numbered as they first appear."""
    if not node.children:
        return None
    inner = (symbol for child in node.children for symbol in (*child.arguments, *child.outputs))
    symbols = (*node.arguments, *inner, *node.outputs)
    seen: dict[Symbol, int] = {}
    return tuple([seen.setdefault(each, len(seen)) if isinstance(each, Var) else None for each in symbols])
