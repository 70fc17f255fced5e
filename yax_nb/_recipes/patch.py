"""`patch`: replaces a node's result, or a part of it, with a given value.

`_Patch` picks the value for each match, and `_Patching` fits it to the result in each trace. `PatchIndex` is for `at`:
under `vmap` the user indexes the shape that the tree shows, while the edit sees one without the mapped axes.
"""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._edit.draft import Draft
from yax_nb._edit.gating import gates, parts
from yax_nb._edit.records import Recipe
from yax_nb._errors import EditError, warn
from yax_nb._frameworks.pytrees import Skeleton, flatten, is_array, is_tracer, take_arrays
from yax_nb._query.engine.document import document_of
from yax_nb._rewrites.roll.rolling import LABEL as ROLL
from yax_nb._trace.folding.spans import hits_at
from yax_nb._trace.frames import Action
from yax_nb._trace.running.actions import Around, Visit
from yax_nb._tree.nodes import Expr, require_root
from yax_nb._tree.symbols import shape_of


def _own_index(at: Any) -> Any:
    """Checks `at`, and returns it in a copy that the caller cannot change. The empty index becomes `...`."""
    return (tuple(map(_own_entry, at)) or ...) if isinstance(at, tuple) else _own_entry(at)


def _own_entry(entry: Any) -> Any:
    """Checks one entry of an index, and copies a sequence into an array."""
    if entry is None or entry is ... or isinstance(entry, slice) or type(entry) is int:
        return entry
    index = np.array(entry) if isinstance(entry, list | tuple | range | np.ndarray | np.generic) else entry
    if not is_array(index) or not (jnp.issubdtype(index.dtype, jnp.integer) or (index.dtype == bool and index.ndim)):
        raise EditError(f"`at` is an index, as in `at=np.s_[:, -1]`, and {entry!r} cannot be part of one.")
    return index


class PatchedPart(NamedTuple):
    """The part that `at` picks of a result, as an edit sees that result."""

    at: tuple[Any, ...]
    shape: tuple[int, ...]
    most_axes: int | None  # under `vmap`: how many a value may have, and surely no mapped one


class PatchIndex:
    """The `at` of `patch` for one node: an index as NumPy reads it, into the axes that its `out_shape` shows."""

    def __init__(self, at: Any, node: Expr) -> None:
        self._entries, self._unmapped = at if isinstance(at, tuple) else (at,), None
        self.kind: Any = None  # equal for nodes at which it means the same
        if parts.is_mapped(node):
            self._unmapped = parts.Unmapped(node, "at", self._without)
            self._rank = len(shape := shape_of(node.outputs[0].value))
            self.kind = shape, node._is_call, getattr(node.outputs[0], "_mapped", ())
            _part_shape(self._entries, shape, node.xpath)  # only to refuse an index that does not fit

    def part(self, shape: tuple[int, ...], where: str) -> PatchedPart:
        """Returns the part of a result of this shape, which may lack the mapped axes. `where` is for errors."""
        if self._unmapped is None or len(shape) == self._rank:
            return PatchedPart(self._entries, _part_shape(self._entries, shape, where), None)
        places, are_leading = self._unmapped.for_shape(shape)
        at = tuple(slice(None) if place is None else self._entries[place] for place in places)
        part = _part_shape(at, shape, where)
        return PatchedPart(at, part, len(part) if are_leading else 0)

    def _without(self, mapped: parts.Axes) -> list[int | None] | None:
        """Returns the places of the entries that stay without the mapped axes, with None for a whole axis.

        Returns None if the index picks from a mapped axis.
        """

        def width_of(entry: Any) -> int:
            """Returns how many axes of the result an entry takes up. `...` is spelled out below."""
            if entry is None or entry is ...:
                return 0
            return entry.ndim if is_array(entry) and entry.dtype == bool else 1

        widths = [width_of(entry) for entry in self._entries]
        spelled: list[int | None] = []
        for place, entry in enumerate(self._entries):
            is_whole = isinstance(entry, slice) and entry == slice(None)
            if entry is ...:
                spelled += [None] * (self._rank - sum(widths))
            else:
                spelled.append(None if is_whole else place)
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
    """Returns the shape of what `at` picks. NumPy checks the index, since JAX would drop what is out of bounds."""
    known = tuple(np.zeros(each.shape, each.dtype) if is_tracer(each) else each for each in at)
    try:
        part = np.broadcast_to(False, shape)[known].shape
    except (IndexError, TypeError, ValueError) as error:
        raise EditError(f"At {where}, `at` does not fit the result of shape {shape}: {error}.") from None
    if 0 in part and 0 not in shape:
        raise EditError(f"At {where}, `at` picks nothing of the result of shape {shape}. Pass indices that it has.")
    return part


class _Patch(Recipe):
    label = "patch"
    value: Any
    at: Any = None

    def action(self, node: Expr, draft: Draft) -> Action:
        outer = node.parent
        if outer and any(isinstance(hit.action, _Patching) and not hit.action.index for hit in hits_at(outer)):
            message = (
                f"{node.xpath} lies inside {outer.xpath}, whose result an earlier `patch` replaces, so this one does "
                "not change that. Patch each node once, or select the outer one and pass the value itself."
            )
            draft.once((self, "overruled"), lambda: warn(message))
        index = None if self.at is None else PatchIndex(self.at, node)
        # Anything but a mapping from xpaths, as `capture` gives, is one value for all matches.
        keys = list(self.value) if isinstance(self.value, Mapping) else []
        if not keys or not all(isinstance(key, str) and key.startswith(("/", "(")) for key in keys):
            return draft.once((self, index.kind if index else None), lambda: _Patching(self.value, index))
        if node.xpath not in self.value:
            raise EditError(
                f"The values given to `patch` have no entry for {node.xpath}. Capture that node too, "
                "or select only what was captured."
            )
        if "while" in node._setting.transforms:
            raise EditError(
                f"{node.xpath} is inside a `while` loop, and `patch` cannot hand out captured values by step. "
                "Pass one array for all steps, such as `values[xpath][0]`."
            )
        # An xpath such as `(//relu)[2]` counts nodes, so it may mean another one if some of its group are gone.
        group = node.xpath.rpartition("[")[0] if node.xpath.startswith("(") else None
        for key in draft.once((self, "gone"), lambda: set(keys) - document_of(node._root).by_xpath.keys()):
            if key.rpartition("[")[0] == group:
                raise EditError(
                    f"The values given to `patch` have {key}, which this Mox lacks, so {node.xpath} may have stood "
                    "for another node there. Capture from this Mox, or pass the one value itself."
                )
        # In a scan, a capture has a value for each iteration.
        trips = tuple(outer.params["length"] for outer in node._ancestry if outer.tag == "scan")
        if trips:
            draft.add(needs_root_pass=True, needs_same_trips=True)
            _require_each_iteration(self.value[node.xpath], node, trips)
        return _Patching(self.value[node.xpath], index, trips, parts.is_mapped(node))


def _require_each_iteration(value: Any, node: Expr, trips: tuple[int, ...]) -> None:
    """Refuses a value that lacks a leading axis for each scan around the node.

    A rolled block has the xpaths of the first one, whose batch may by chance be as long as the loop.
    """
    is_rolled = any(edit.recipe.label == ROLL for edit in require_root(node._root).edits)
    of_one = {shape_of(output.value) for output in node.outputs} if is_rolled else set()
    for shape in map(np.shape, jax.tree.leaves(value)):
        if shape[: len(trips)] != trips or shape in of_one:
            raise EditError(
                f"{node.xpath} is in a scan, so its value needs the leading axes {trips} and then those of its "
                f"result, but has the shape {shape}. Capture from this Mox (and `reduce` with `keepdims=True`), or "
                "pass the one value for all iterations itself."
            )


class _Patching(Around):
    """Returns the value in place of the result. `trips` are the lengths of the scans that it has axes for."""

    label = "patch"

    def __init__(
        self, value: Any, index: PatchIndex | None, trips: tuple[int, ...] = (), is_mapped: bool = False
    ) -> None:
        self.value, self.index, self.trips, self.is_mapped = value, index, trips, is_mapped

    def run(self, visit: Visit) -> Any:
        # The original tells the shapes of this call. Under `jit` nothing of it is left but its state updates.
        out = visit.original(*visit.args, **visit.kwargs)
        results, template = take_arrays(out)
        values = [leaf for leaf in flatten(self.value)[0] if is_array(leaf) or isinstance(leaf, int | float | complex)]
        if isinstance(self.value, list) and len(results) == 1:
            values = [jnp.asarray(self.value)]
        target = f"the result {Skeleton.of(out)}"
        part = None
        if self.index:
            part = self.index.part(parts.common_shape(results, "at", visit.where), visit.where)
            target = f"the part {part.shape} of {target}, nor, with all its axes, to the whole"
        try:
            pairs = zip(values * len(results) if len(values) == 1 else values, results, strict=True)
            return template.fill([self._fit(value, result, part, visit) for value, result in pairs])
        except (TypeError, ValueError) as error:
            fix = "Pass a scalar, or values captured at this batch size."
            if self.is_mapped or (part and part.most_axes is not None):
                fix = "Under `vmap` a capture has the mapped axis, and the node does not. Patch a node around the map."
            raise EditError(
                f"At {visit.where}, `patch` has {Skeleton.of(self.value)}, which does not broadcast to {target}. {fix}"
            ) from error

    def _fit(self, value: Any, result: Any, part: PatchedPart | None, visit: Visit) -> Any:
        """Returns one array of the result, patched. If the value does not fit, `run` explains the error."""
        value = jnp.asarray(value)
        if self.trips:
            if value.shape[: len(self.trips)] != self.trips:
                raise ValueError(f"expected leading axes {self.trips}")
            value = value.reshape(math.prod(self.trips), *value.shape[len(self.trips) :])[gates.iteration(visit)]
        value = value.astype(result.dtype)
        if part is None:
            return parts.broadcast_like(value, result)
        if part.most_axes is not None and value.ndim > part.most_axes:
            raise ValueError("it may have a mapped axis")
        is_whole = value.ndim == result.ndim and all(size in (1, full) for size, full in zip(value.shape, result.shape))
        if part.most_axes is not None or not is_whole:
            # Apart from the result, whose explicit sharding a scatter could not follow.
            value = jnp.zeros(result.shape, result.dtype).at[part.at].set(parts.replicated(value))
        return parts.where(jnp.zeros(result.shape, bool).at[part.at].set(True), value, result)


def patch(value: jax.typing.ArrayLike | Mapping[str, Any] | Sequence[Any], *, at: Any = None) -> Recipe:
    """Returns `value`, broadcast, so `patch(0)` ablates. Given the values of a `capture`, the node's entry.

    With `at`, as `output.at[at].set(value)`: only that part changes. A `value` that has all the axes of the output
    and broadcasts to it stands for the whole, of which that part is taken.

    >>> _, values = yax.capture("//relu", mox)(variables, x)
    >>> patched = yax.sub("//relu", yax.patch(values), mox)
    >>> bool(jnp.allclose(patched(variables, -x), mox(variables, x)))
    True
    >>> first_row = yax.sub("//relu", yax.patch(values, at=jnp.s_[0, :]), mox)
    >>> bool(jnp.allclose(first_row(variables, -x)[0], mox(variables, x)[0]))
    True
    """
    if value is None or isinstance(value, str) or callable(value):
        raise EditError(f"`patch` takes a number, an array or the values of a `capture`, not {type(value).__name__}.")
    value = OrderedDict(value) if isinstance(value, OrderedDict) else value  # without a capture's `steps`
    return _Patch(
        jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, value),
        _own_index(at),
    )
