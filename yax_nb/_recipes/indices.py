"""The `at` of `patch`: an index as NumPy reads it, into the axes that a node's `out_shape` shows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from yax_nb._edit import parts
from yax_nb._errors import EditError
from yax_nb._frameworks.pytrees import is_array, is_tracer
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import shape_of


def own_index(at: Any) -> Any:
    """Checked, and in a copy that the caller cannot change."""
    return (tuple(map(_own_entry, at)) or ...) if isinstance(at, tuple) else _own_entry(at)


def _own_entry(entry: Any) -> Any:
    if entry is None or entry is ... or isinstance(entry, slice) or type(entry) is int:
        return entry
    index = np.array(entry) if isinstance(entry, list | tuple | range | np.ndarray | np.generic) else entry
    if not is_array(index) or not (jnp.issubdtype(index.dtype, jnp.integer) or (index.dtype == bool and index.ndim)):
        raise EditError(f"`at` is an index, as in `at=np.s_[:, -1]`, and {entry!r} cannot be part of one.")
    return index


class Part(NamedTuple):
    """Of the result as an edit sees it."""

    at: tuple[Any, ...]
    shape: tuple[int, ...]
    most_axes: int | None  # under `vmap`: how many a value may have, and surely no mapped one


class Index:
    def __init__(self, at: Any, node: Expr) -> None:
        self._entries, self._unmapped = at if isinstance(at, tuple) else (at,), None
        self.kind: Any = None  # equal for nodes at which it means the same
        if parts.is_mapped(node):
            self._unmapped = parts.Unmapped(node, "at", self._without)
            self._rank = len(shape := shape_of(node.outputs[0].value))
            self.kind = shape, node._is_call, getattr(node.outputs[0], "_mapped", ())
            _part_shape(self._entries, shape, node.xpath)

    def part(self, shape: tuple[int, ...], where: str) -> Part:
        if self._unmapped is None or len(shape) == self._rank:
            return Part(self._entries, _part_shape(self._entries, shape, where), None)
        places, are_leading = self._unmapped.for_shape(shape)
        at = tuple(slice(None) if place is None else self._entries[place] for place in places)
        part = _part_shape(at, shape, where)
        return Part(at, part, len(part) if are_leading else 0)

    def _without(self, mapped: parts.Axes) -> list[int | None] | None:
        """The places of the entries that stay, with None for a whole axis."""
        widths = [
            0 if e is None or e is ... else e.ndim if is_array(e) and e.dtype == bool else 1 for e in self._entries
        ]
        spelled: list[int | None] = []
        for place, entry in enumerate(self._entries):
            is_whole = isinstance(entry, slice) and entry == slice(None)
            spelled += [None] * (self._rank - sum(widths)) if entry is ... else [None if is_whole else place]
        kept, axis = [], 0
        for each in spelled:
            width = 1 if each is None else widths[each]
            if set(range(axis, axis + width)).isdisjoint(mapped):
                kept.append(each)
            elif each is not None:
                return None
            axis += width
        return kept


def _part_shape(at: tuple[Any, ...], shape: tuple[int, ...], where: str) -> tuple[int, ...]:
    """NumPy checks the index, since JAX would drop what is out of bounds."""
    known = tuple(np.zeros(each.shape, each.dtype) if is_tracer(each) else each for each in at)
    try:
        part = np.broadcast_to(False, shape)[known].shape
    except (IndexError, TypeError, ValueError) as error:
        raise EditError(f"At {where}, `at` does not fit the result of shape {shape}: {error}.") from None
    if 0 in part and 0 not in shape:
        raise EditError(f"At {where}, `at` picks nothing of the result of shape {shape}. Pass indices that it has.")
    return part
