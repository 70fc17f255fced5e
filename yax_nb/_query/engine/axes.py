"""XPath's axes over numbered nodes.

libxml2 merges node sets in quadratic time and cannot be interrupted, so it never walks an axis for us.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from yax_nb._query.engine.document import Document, Item
from yax_nb._tree import dataflow

# From one node, these "wide" axes can reach most of the tree.
WIDE = frozenset(
    {"descendant", "descendant-or-self", "following", "following-sibling", "preceding", "preceding-sibling"}
)
# Along these, positions count backwards from the context node.
REVERSE = frozenset({"ancestor", "ancestor-or-self", "preceding", "preceding-sibling"})


def narrow(document: Document, axis: str, item: Item) -> list[Item]:
    """Returns what an axis that is not wide reaches from `item`, in document order."""
    if axis == "self":
        return [item]
    if axis == "parent":
        return [_parent(document, item)] if item else []
    if axis in ("ancestor", "ancestor-or-self"):
        found = [item]
        while found[-1]:
            found.append(_parent(document, found[-1]))
        return found[:0:-1] if axis == "ancestor" else found[::-1]
    if isinstance(item, float) or axis == "namespace":
        return []
    numbers, node = document.numbers, document.nodes[item]
    if axis == "child":
        return [numbers[child] for child in node.children] if item else [1]
    neighbours = dataflow.producers(node) if axis == "producers" else dataflow.consumers(node)
    return [numbers[other] for other in neighbours if item and other in numbers]


def _parent(document: Document, item: Item) -> int:
    return int(item) if isinstance(item, float) else document.parents[item]


def covering(document: Document, axis: str, items: Sequence[Item]) -> Iterable[Item]:
    """Returns a few of `items` from which a wide axis reaches all that it does from them all, and nothing twice."""
    if axis == "preceding":
        return items[-1:]
    if axis == "following":
        return sorted(items, key=lambda item: _after(document, item))[:1]
    elements = [item for item in items if isinstance(item, int)]
    if axis.endswith("sibling"):
        ordered = elements if axis == "preceding-sibling" else elements[::-1]
        return {document.parents[item]: item for item in ordered if item}.values()
    outermost: list[int] = []
    for item in elements:
        if not outermost or item >= document.ends[outermost[-1]]:
            outermost.append(item)
    return outermost


def _after(document: Document, item: Item) -> int:
    """Returns the number at which the `following` axis of `item` starts."""
    return int(item) + 1 if isinstance(item, float) else document.ends[item]


class Pool:
    """The nodes of the whole tree that pass a step's tests. A wide axis is a slice of them, never a copy."""

    def __init__(self, document: Document, numbers: Iterable[Any]) -> None:
        self.document = document
        self.numbers = memoryview(array("q", numbers))

    @cached_property
    def families(self) -> dict[int, memoryview]:
        """Maps the number of each parent to its children in the pool."""
        groups: dict[int, array] = defaultdict(lambda: array("q"))
        for number in filter(None, self.numbers):
            groups[self.document.parents[number]].append(number)
        return {parent: memoryview(group) for parent, group in groups.items()}

    def along(self, axis: str, item: Item) -> Sequence[Item]:
        """Returns the nodes of the pool that a wide axis reaches from `item`, in document order."""
        document, numbers = self.document, self.numbers
        if axis == "following":
            return numbers[bisect_left(numbers, _after(document, item)) :]
        if axis == "preceding":
            return _Preceding(numbers[: bisect_left(numbers, item)], narrow(document, "ancestor", item))
        if isinstance(item, float):
            return ()
        if axis.startswith("descendant"):
            first = bisect_left(numbers, item + 1 if axis == "descendant" else item)
            return numbers[first : bisect_left(numbers, document.ends[item])]
        family = self.families.get(document.parents[item], ()) if item else ()
        if axis == "following-sibling":
            return family[bisect_right(family, item) :]
        return family[: bisect_left(family, item)]


class _Preceding(Sequence[Item]):
    """A view of the numbers before a node that skips its ancestors, as the `preceding` axis does."""

    def __init__(self, before: memoryview, ancestors: list[Item]) -> None:
        self.before = before
        # The gaps are the indices in `before` at which an ancestor stands.
        places = ((bisect_left(before, ancestor), ancestor) for ancestor in ancestors)
        self.gaps = [place for place, ancestor in places if place < len(before) and before[place] == ancestor]

    def __len__(self) -> int:
        return len(self.before) - len(self.gaps)

    def __iter__(self) -> Iterator[Item]:
        for first, stop in zip([-1, *self.gaps], [*self.gaps, len(self.before)]):
            yield from self.before[first + 1 : stop]

    def __getitem__(self, index: Any) -> Any:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[each] for each in place]
        for gap in self.gaps:
            place += gap <= place
        return self.before[place]
