"""An axis before and after a resize, and which old entry each of its new entries is.

Axes that run along each other are joined, and then share one answer. An axis that is made of others, as a flattened or
a concatenated one is, takes its answer from those. Any other axis keeps its old entries in front. No direction is
involved, so the columns of a kernel follow a later `split` just as the rows of a kernel follow an earlier flatten.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

NEW = -1  # in place of an old index: the entry did not exist
_OPEN = -2  # nothing has decided the entry yet


class Inlay(NamedTuple):
    """How some axes lie within a longer one. Each table has an axis for each part, and holds indices of the whole."""

    parts: Sequence["Width"]
    old: np.ndarray
    new: np.ndarray
    on_conflict: Callable[[], None]

    def sources(self) -> np.ndarray:
        """Returns the old index in the whole for each entry of the table `new`."""
        padded = np.pad(self.old, (0, 1), constant_values=NEW)  # so that the index `NEW` finds `NEW`
        return padded[np.ix_(*(part.sources for part in self.parts))]


@dataclass(eq=False)
class Width:
    """One axis of one value, by its length in the old trace and in the new."""

    old: int
    new: int
    # If the new entries along these axes of stored weights are zero, the new entries along this axis are zero too.
    rows: tuple["Width", ...] = ()
    starts_at_zero: bool = False  # it is an axis of a stored weight, and a product sums over it
    _joined_to: "Width | None" = None
    _inlays: list[Inlay] = field(default_factory=list)

    @property
    def sizes(self) -> tuple[int, int]:
        return self.old, self.new

    @property
    def is_resized(self) -> bool:
        return self.old != self.new

    @property
    def _leader(self) -> "Width":
        """The one among the joined axes that holds their inlays and their answer."""
        width = self
        while width._joined_to is not None:
            width = width._joined_to
        return width

    def join(self, other: "Width") -> None:
        """Makes an axis of the same sizes share the answer of this one."""
        ours, theirs = self._leader, other._leader
        if self.is_resized and ours is not theirs:
            theirs._joined_to = ours
            ours._inlays += theirs._inlays

    def contain(self, inlay: Inlay) -> None:
        """Notes that other axes lie within this one."""
        self._leader._inlays.append(inlay)

    @cached_property
    def sources(self) -> np.ndarray:
        """For each new index the old one, or `NEW`. Read it only when all joins and inlays are made.

        An inlay that contradicts the earlier ones is left out, and told so.
        """
        if self._joined_to is not None:
            return self._leader.sources
        # A weight that keeps its shape is not rewritten, so nothing may move along an axis that keeps its length.
        sources = np.full(self.new, _OPEN) if self.is_resized else np.arange(self.new)
        unplaced = np.arange(self.old)
        for inlay in self._inlays:
            # Take the inlay only if it agrees with the earlier ones, repeats no entry, and leaves room for the rest.
            tried = sources.copy()
            tried[inlay.new] = inlay.sources()
            rest = np.setdiff1d(unplaced, inlay.old)
            has_room = self.new <= self.old or len(rest) <= np.sum(tried == _OPEN)
            is_repeated = np.any(np.bincount(tried[tried >= 0]) > 1)
            if has_room and not is_repeated and np.all((tried == sources) | (sources == _OPEN)):
                sources, unplaced = tried, rest
            else:
                inlay.on_conflict()
        # The old entries that no inlay has placed fill the first open places.
        free = np.flatnonzero(sources == _OPEN)
        sources[free] = NEW
        sources[free[: len(unplaced)]] = unplaced[: len(free)]
        return sources


def rows_of_all(widths: Sequence[Width]) -> tuple[Width, ...]:
    """Returns the `rows` of an axis that is zero only where each of these is."""
    if all(width.rows for width in widths):
        return tuple(dict.fromkeys(row for width in widths for row in width.rows))
    return ()
