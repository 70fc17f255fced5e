"""Remembers where the weights of a trace came from, so that they can later be told from trained ones.

Shapes cannot tell a new head from a trained one, nor a kernel that `migrate` has converted from one that it has not.
So a trace and all its edits share a note of the arrays that were traced, and of those that `migrate` and `load` gave.
The references are weak: the note keeps no array alive, and an array that it does not know counts as trained.
"""

import itertools
import re
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from yax_nb._frameworks.pytrees import is_tracer, on_host
from yax_nb._tree.symbols import KeyPath

# The sources of an array, beside the token of the edit for which `migrate` made it.
ORIGINAL, LOADED = "original", "loaded"
_ADAPTER = re.compile(r"lora(_\w+)?")
_SAMPLE = 4096


class _Sighting(NamedTuple):
    source: Hashable
    array: weakref.ref[Any]
    sample: bytes


class Provenance:
    """The arrays that are known to be untrained, by their paths among the arguments of the traced call."""

    def __init__(self) -> None:
        self._seen: dict[KeyPath, list[_Sighting]] = defaultdict(list)
        self._is_added: dict[KeyPath, bool] = {}  # for each path that was noted: whether only edits put arrays there
        # By the token of each edit that `load` made: the weights that it laid over the original's, if not all.
        self.loaded_edits: dict[Hashable, set[KeyPath]] = {}

    def note(self, source: Hashable, arrays: Iterable[tuple[KeyPath, Any]]) -> None:
        for path, array in arrays:
            self._is_added[path] = source != ORIGINAL and self._is_added.get(path, True)
            if _has_values(array):
                others = [each for each in self._alive(path) if each.array() is not array or each.source != source]
                self._seen[path] = [*others, _Sighting(source, weakref.ref(array), _sample(array))]

    def came_from(self, path: KeyPath, array: Any, source: Hashable = None) -> bool:
        """Whether the array, or one with its values, was noted at this path: from that source, or by default any."""
        known = [each.array() for each in self._alive(path) if source in (None, each.source)]
        return any(each is array for each in known) or any(_have_same_values(each, array) for each in known)

    def is_added(self, path: KeyPath) -> bool:
        """Whether an edit puts weights at this path. An adapter is known by its name, also from another process."""
        pairs = itertools.pairwise(map(str, path))
        is_adapter = any(_ADAPTER.fullmatch(module) and name in ("a", "b", "magnitude") for module, name in pairs)
        return is_adapter or self._is_added.get(path, False)

    def _alive(self, path: KeyPath) -> list[_Sighting]:
        seen = self._seen.get(path, ())
        return [each for each in seen if _has_values(each.array()) and _sample(each.array()) == each.sample]


def _has_values(array: Any) -> bool:
    if isinstance(array, jax.Array):
        return not is_tracer(array) and not array.is_deleted()
    return isinstance(array, np.ndarray)


def _sample(array: Any) -> bytes:
    """A NumPy array can be trained in place. Some of its values show that, without a pass over a whole model."""
    if isinstance(array, np.ndarray) and array.flags.writeable:
        return array.flat[:: array.size // _SAMPLE + 1].tobytes()
    return b""


def _have_same_values(first: Any, second: Any) -> bool:
    if not (_has_values(first) and _has_values(second)) or (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return np.array_equal(on_host(first), on_host(second))
