"""Remembers where the weights of a trace came from, so that they can later be told from trained ones.

Shapes cannot tell a new head from a trained one, nor a kernel that `migrate` has converted from one that it has not.
So a trace and all its edits share a note of the arrays that were traced, and of those that `migrate` and `load` gave.
The references are weak: the note keeps no array alive, and an array that it does not know counts as trained.
"""

import re
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from yax_nb._frameworks.pytrees import is_tracer, on_host
from yax_nb._tree.symbols import KeyPath, path_text

# The sources of an array, beside the token of the edit for which `migrate` made it. `migrate` hands on the last kind
# from weights that earlier edits have had, and that may have been trained with those.
ORIGINAL, LOADED, HANDED_ON = "original", "loaded", "handed on"
# The names under which `lora`, `dora`, and modules put before or after a call keep their weights.
_ADDED = re.compile(r"(?:^|/)(?:lora(?:_\w+)?/(?:a|b|magnitude)\b|(?:before|after)/)")
_SAMPLE = 4096  # at most so many values of a NumPy array are compared, to see whether it has changed


class _Sighting(NamedTuple):
    """A note that an array was at some path, and where it came from."""

    source: Hashable
    edit: Hashable  # the last edit of the Mox for which it was noted, or None for the unedited trace
    array: weakref.ref[Any]
    sample: bytes  # see `_sample`


@dataclass(frozen=True, eq=False)
class Provenance:
    """The arrays that one Mox starts from, by their paths among the arguments of the traced call.

    What is noted for a Mox holds for its later edits too, but not for its siblings: the weights that one edit was
    trained to may be those that another starts from.
    """

    _edits: tuple[Hashable, ...] = (None,)  # the tokens of its edits, after None for the unedited trace
    _seen: dict[KeyPath, list[_Sighting]] = field(default_factory=dict)
    _is_made: dict[KeyPath, bool] = field(default_factory=dict)  # whether only edits put arrays at a path
    # By the token of each edit that `load` made: the weights that it laid over the original's, if not all.
    loaded_edits: dict[Hashable, set[KeyPath]] = field(default_factory=dict)

    def after(self, token: Hashable) -> "Provenance":
        """Returns the provenance of the Mox that has this edit too. The two share all their notes."""
        return replace(self, _edits=(*self._edits, token))

    def note(self, source: Hashable, arrays: Iterable[tuple[KeyPath, Any]]) -> None:
        """Remembers that these arrays, each at its path, came from `source`."""
        for path, array in arrays:
            if source not in (LOADED, HANDED_ON):
                self._is_made[path] = source != ORIGINAL and self._is_made.get(path, True)
            if _has_values(array):
                new = _Sighting(source, self._edits[-1], weakref.ref(array), _sample(array))
                # Drop an older sighting of this array from the same source and edit.
                others = [each for each in self._alive(path) if each.array() is not array or each[:2] != new[:2]]
                self._seen[path] = [*others, new]

    def came_from(self, path: KeyPath, array: Any, source: Hashable = None) -> bool:
        """Whether the array, or one with its values, was noted at this path: from that source, or by default any."""
        return _is_among(array, [each.array() for each in self._own(path) if source in (None, each.source)])

    def has_moved(self, path: KeyPath, array: Any) -> bool:
        """Whether the array is known to differ from what `migrate` gives for the original model's weights."""
        starts = [each.array() for each in self._own(path) if each.source not in (LOADED, HANDED_ON)]
        return any(_are_comparable(each, array) for each in starts) and not _is_among(array, starts)

    def is_added(self, path: KeyPath) -> bool:
        """Whether an edit puts weights at this path. Most are known by their names, also from another process."""
        return self._is_made.get(path, False) or _ADDED.search(path_text(path)) is not None

    def _own(self, path: KeyPath) -> list[_Sighting]:
        """Returns the sightings at a path that were noted for this Mox or for one that it was edited from."""
        return [each for each in self._alive(path) if each.edit in self._edits]

    def _alive(self, path: KeyPath) -> list[_Sighting]:
        """Returns the sightings at a path whose arrays still exist, and have not been changed in place."""
        seen = self._seen.get(path, ())
        return [each for each in seen if _has_values(each.array()) and _sample(each.array()) == each.sample]


def _has_values(array: Any) -> bool:
    if isinstance(array, jax.Array):
        return not is_tracer(array) and not array.is_deleted()
    return isinstance(array, np.ndarray)


def _sample(array: Any) -> bytes:
    """Returns some values of a NumPy array, which show if it is trained in place. Other arrays cannot be."""
    if isinstance(array, np.ndarray) and array.flags.writeable:
        return array.flat[:: array.size // _SAMPLE + 1].tobytes()
    return b""


def _are_comparable(first: Any, second: Any) -> bool:
    return _has_values(first) and _has_values(second) and (first.shape, first.dtype) == (second.shape, second.dtype)


def _is_among(array: Any, known: list[Any]) -> bool:
    """Whether the array is one of `known`, or equals one. Identity is tried first, since it copies nothing."""
    if any(each is array for each in known):
        return True
    return any(_are_comparable(each, array) and np.array_equal(on_host(each), on_host(array)) for each in known)
