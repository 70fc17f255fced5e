"""Follows params to the products that use them, and tells from those which axes are a kernel's inputs.

A kernel may be cast, transposed, reshaped or sliced before its product. One pass over the primitives gives each such
value a `Track`, which says what stored axes its own are made of. At the product, that turns the operand's contracted
axes into the stored array's.
"""

import itertools
import math
import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from yax_nb._edit.weights.contractions import Contraction, is_adapter
from yax_nb._edit.weights.storage import is_view
from yax_nb._jaxpr.axes import carried, gathered_axes
from yax_nb._trace.folding.spans import span_of
from yax_nb._trace.forms.matrices import Roles
from yax_nb._trace.frames import CallFrame
from yax_nb._tree.nodes import Expr
from yax_nb._tree.primitives import ELEMENTWISE, LOOKUPS, PLAIN_PRODUCTS, PRODUCTS, SAME_LAYOUT, VIEWS
from yax_nb._tree.symbols import KeyPath, Literal, Origin, Symbol, Var, origin_of, shape_of

# A part of a kernel has the kernel's axes too, however long they are.
_KEEP_AXES = ELEMENTWISE | SAME_LAYOUT | {"select_n", "dynamic_slice", "pad", "rev", "slice"}

Axes = tuple[frozenset[int], ...]  # for each axis of a value, the stored axes that it is made of


class Track(NamedTuple):
    """A value that is made of one stored array."""

    stored: Symbol
    axes: Axes | None  # None if it is computed from integers
    is_plain: bool = False  # at most transposed, cast, or one layer of a stack
    stops: int = 0  # the fewest `stop_gradient` on any way from the stored array


class Use(NamedTuple):
    """A product with a kernel, or a lookup in one."""

    node: Expr
    side: int
    track: Track
    roles: Roles  # by stored axes; for a kernel that the model computes from integers, by the operand's

    @property
    def is_lookup(self) -> bool:
        return self.node.tag in LOOKUPS

    @property
    def contraction(self) -> Contraction | None:
        """The product as a `Contraction`, if the operand is the kernel itself and not a part or a function of it."""
        if self.node.tag not in PLAIN_PRODUCTS:
            return None
        operand = self.node.arguments[self.side]
        if self.track.axes is None:
            assert isinstance(operand, Var)
            return Contraction(self.node, self.side, Origin(operand, tuple(range(operand.value.ndim))))
        origin = origin_of(operand)
        return Contraction(self.node, self.side, origin) if origin and self.track.is_plain else None


def uses_in(
    nodes: Iterable[Expr], params: Mapping[Symbol, KeyPath], constants: Container[Symbol], *, fused: bool = True
) -> dict[Symbol, list[Use]]:
    """Returns the products and lookups of each param among `nodes`, which are in document order.

    What the nodes take from outside counts as data, except for `params` and `constants`.

    With `fused`, matrices that are concatenated for one product count too.
    """
    follower = _Follower(params, constants)
    for node in nodes:
        if node._setting.phase == "forward":
            follower.visit(node)
    if fused:
        for stored, uses in follower.fused_uses.items():
            follower.uses.setdefault(stored, uses)
    for uses in follower.uses.values():  # experts are looked up to be multiplied
        if any(not use.is_lookup for use in uses):
            uses[:] = [use for use in uses if use.node not in follower.picks]
    # Under a spectral norm the other products only measure the kernel. A matrix that is always masked by data first
    # counts where its module has no other kernel. One that is added to data is a table of positions.
    owners = {params[stored][:-1] for stored in follower.uses}
    for stored, mixed in follower.mixed_uses.items():
        is_sole = params[stored][:-1] not in owners and stored not in follower.added_to_data
        if is_sole or any(not use.is_lookup for use in follower.uses.get(stored, ())):
            uses = [*mixed, *follower.uses.get(stored, ())]
            follower.uses[stored] = [use._replace(track=use.track._replace(is_plain=False)) for use in uses]
    return follower.uses


class _Follower:
    """Visits the primitives in order, and collects the uses of each param."""

    def __init__(self, params: Mapping[Symbol, KeyPath], constants: Container[Symbol]) -> None:
        self.params, self.constants = params, constants
        self.uses: dict[Symbol, list[Use]] = {}
        self.added_to_data: set[Symbol] = set()
        self.picks: set[Expr] = set()  # the lookups that give whole matrices
        self.mixed_uses: dict[Symbol, list[Use]] = {}  # of a matrix that data or other state have gone into
        self.fused_uses: dict[Symbol, list[Use]] = {}  # of a matrix that is concatenated with others
        self._fused: dict[Symbol, list[Track]] = {}  # for the result of a concatenation, the tracks of its parts
        self._tracks: dict[Symbol, Track] = {}
        self._mixed: dict[Symbol, Track] = {}  # the tracks of values that data has gone into
        self._fixed: set[Symbol] = set()  # made of params and constants alone
        self._updates: set[Symbol] = set()  # what adapters give

    def track(self, symbol: Symbol) -> Track | None:
        """Returns the track of a value, also across the edge of a loop or a call, or None if it has none."""
        origin = origin_of(symbol)
        if origin and origin.axes is not None and origin.stored in self.params:
            if origin.stored.value.ndim < 2:
                return None
            axes = tuple(frozenset([axis]) for axis in origin.axes)
            return Track(origin.stored, axes, is_plain=True, stops=origin.stops)
        if symbol in self._tracks or not symbol._sources:
            return self._tracks.get(symbol)
        outer, rank = self.track(symbol._sources[0]), len(shape_of(symbol.value))
        if outer is None or outer.axes is None:
            return outer
        return outer._replace(axes=outer.axes[len(outer.axes) - rank :]) if rank <= len(outer.axes) else None

    def is_fixed(self, symbol: Symbol) -> bool:
        """Whether a value is made of params and constants alone."""
        if isinstance(symbol, Literal) or symbol in self._fixed or symbol in self.params or symbol in self.constants:
            return True
        assert isinstance(symbol, Var)
        is_param = symbol._origin is not None and symbol._origin.stored in self.params
        return is_param or (len(symbol._sources) == 1 and self.is_fixed(symbol._sources[0]))

    def visit(self, node: Expr) -> None:
        """Notes a use if the node is a product or a lookup, and hands the tracks on to its results."""
        if is_adapter(node):
            self._updates.update(node.outputs)
            return
        if not node._is_primitive:
            return
        tracks = list(map(self.track, node.arguments))
        is_fixed = all(symbol in self._updates or self.is_fixed(symbol) for symbol in node.arguments)
        self._fixed.update(node.outputs if is_fixed else ())
        if not is_fixed and (self._mixed or any(tracks)):
            self._visit_mixed(node, tracks)
        if self._fused or node.tag == "concatenate":
            self._visit_fused(node, tracks if is_fixed else [])
        if not any(tracks):
            return
        use = self._product(node, tracks) if node.tag in PRODUCTS else self._lookup(node, tracks[0])
        if use:
            self.uses.setdefault(use.track.stored, []).append(use)
        if node.tag not in PRODUCTS and (track := _follow(node, tracks, is_fixed)):
            self._tracks.update(dict.fromkeys(node.outputs, track))

    def _visit_fused(self, node: Expr, tracks: list[Track | None]) -> None:
        """Follows matrices through a concatenation to a product, as when q, k and v are computed at once."""
        if node.tag == "concatenate":
            self._fused[node.outputs[0]] = [each._replace(is_plain=False) for each in tracks if each and each.axes]
        for side, symbol in enumerate(node.arguments[:2]):
            parts = self._fused.get(symbol, [])
            if parts and node.tag in SAME_LAYOUT:
                self._fused[node.outputs[0]] = parts
            if node.tag in PRODUCTS:
                for part in parts:
                    if use := self._product(node, [None, part] if side else [part, None]):
                        self.fused_uses.setdefault(part.stored, []).append(use)

    def _visit_mixed(self, node: Expr, tracks: list[Track | None]) -> None:
        """Follows a matrix that is combined with data or state before its product, as by a mask or a spectral norm."""
        either = [track or self._mixed.get(symbol) for track, symbol in zip(tracks, node.arguments)]
        if node.tag in PRODUCTS:
            if not any(tracks) and any(either) and (use := self._product(node, either)):
                self.mixed_uses.setdefault(use.track.stored, []).append(use)
        elif any(either) and node.tag not in LOOKUPS and (track := _follow(node, either, True)) and track.axes:
            self._mixed.update(dict.fromkeys(node.outputs, track))
            if node.tag in ("add", "sub"):
                self.added_to_data.add(track.stored)

    def _product(self, node: Expr, tracks: list[Track | None]) -> Use | None:
        """Returns the use in a product. Of two weights, the kernel is the module's own, or else the plain one."""

        def claim(side: int) -> tuple[bool, ...]:
            track = tracks[side]
            return (True, self.params[track.stored][:-1] == node._setting.path, track.is_plain) if track else ()

        side = int(claim(1) > claim(0))
        if claim(0) == claim(1) or (track := tracks[side]) is None or not (side or node.tag == "dot_general"):
            return None
        roles = _operand_roles(node, side)
        stored = roles if track.axes is None else _stored_roles(track, roles)
        return stored and Use(node, side, track, stored)

    def _lookup(self, node: Expr, track: Track | None) -> Use | None:
        """Returns the use in a lookup. The indexed axes count as the inputs, and the kept ones as the outputs."""
        if node.tag not in LOOKUPS or track is None or track.axes is None or is_view(node):
            return None
        sizes = list(enumerate(zip(node.params["slice_sizes"], node.arguments[0].value.shape)))
        kept = gathered_axes(node).values() if node.tag == "gather" else range(len(sizes))
        free = tuple(axis for axis, (size, whole) in sizes if axis in kept and (size > 1 or whole == 1))
        batch = node.params["dimension_numbers"].operand_batching_dims if node.tag == "gather" else ()
        roles = _stored_roles(track, Roles((), tuple(axis for axis, _ in sizes if axis not in (*free, *batch)), free))
        if len(free) > 1:
            self.picks.add(node)
        return roles and Use(node, 0, track, roles)


def is_rounding(node: Expr) -> bool:
    """Whether the node lies in a call that only returns its argument in another precision."""
    return any(isinstance(frame, CallFrame) and frame.is_view for frame in span_of(node).context.frames)


def _operand_roles(node: Expr, side: int) -> Roles:
    """Returns the batch, contracted and free axes of a product's operand."""
    if node.tag == "ragged_dot_general":
        numbers = node.params["ragged_dot_dimension_numbers"]
        (_, contracted), (_, batch) = numbers.dot_dimension_numbers
        batch = (*batch, *numbers.rhs_group_dimensions)
        rest = (axis for axis in range(node.arguments[1].value.ndim) if axis not in (*batch, *contracted))
        return Roles(batch, tuple(contracted), tuple(rest))
    return Roles.of_operand(node.tag, node.params, side, len(node.arguments[side].value.shape))


def _stored_roles(track: Track, roles: Roles) -> Roles | None:
    """Translates an operand's roles to the stored array's axes. Returns None if those make no matrix.

    An axis that was indexed away has a matrix for each index, as a batch axis has.
    """
    axes = track.axes or ()
    contracted, free = (sorted({a for axis in group for a in axes[axis]}) for group in (roles.contracted, roles.free))
    if not contracted or set(contracted) & set(free) or (not free and not track.is_plain):
        return None
    batch = (axis for axis in range(track.stored.value.ndim) if axis not in (*contracted, *free))
    return Roles(tuple(batch), tuple(contracted), tuple(free))


def _follow(node: Expr, tracks: list[Track | None], is_fixed: bool) -> Track | None:
    """Returns the track of an equation's result. Data may pick from a kernel, but not be mixed into it."""
    integers = [track for track in tracks if track and not jnp.issubdtype(track.stored.value.dtype, jnp.inexact)]
    if integers:
        is_mask = integers[0].stored.value.dtype == bool
        return Track(integers[0].stored, None) if is_fixed and not is_mask and node.tag not in VIEWS else _kept(tracks)
    shape = shape_of(node.outputs[0].value) if node.outputs else ()
    if node.tag in LOOKUPS or node.tag not in _KEEP_AXES:
        track = (
            tracks[0] if node.tag not in LOOKUPS or sum(size > 1 for size in node.params["slice_sizes"]) > 1 else None
        )
    else:
        whole = {track for track, symbol in zip(tracks, node.arguments) if track and symbol.value.shape == shape}
        whole = whole if node.tag not in ("slice", "pad") else set(filter(None, tracks[:1]))
        track = next(iter(whole)) if is_fixed and len({each[:2] for each in whole}) == 1 else None
    axes = track and track.axes is not None and axes_after(node, track.axes, shape)
    if not (track and axes):
        return None
    stops = min(each.stops for each in tracks if each and each.stored is track.stored)
    return Track(track.stored, axes, stops=stops + (node.tag == "stop_gradient"))


def _kept(tracks: list[Track | None]) -> Track | None:
    """Returns the first operand's track, if that was computed from integers and no other operand has one."""
    return tracks[0] if tracks[0] and tracks[0].axes is None and not any(tracks[1:]) else None


def _spans(shape: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the products of the sizes before and through each axis. A reshape mixes the axes whose spans overlap."""
    return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))


def axes_after(node: Expr, axes: Axes, shape: tuple[int, ...]) -> Axes | None:
    """Returns the stored axes that each axis of the result is made of, given those of the operand, or None.

    It is like `carried`, but it goes forward, and also through a reshape that merges or splits axes.
    """
    before, params, nothing = shape_of(node.arguments[0].value), node.params, frozenset[int]()
    match node.tag:
        case "transpose" | "squeeze" | "split":
            return tuple(axes[at] for axis in range(len(shape)) for at in carried(node, axis) or () if at is not None)
        case "unstack":
            return tuple(each for axis, each in enumerate(axes) if axis != params["axis"])
        case "reshape" | "broadcast_in_dim" if math.prod(before) == math.prod(shape):
            order = params.get("dimensions") or range(len(before))
            axes, spans = tuple(axes[axis] for axis in order), (_spans([before[axis] for axis in order]), _spans(shape))
            return tuple(
                nothing.union(*(each for each, old in zip(axes, spans[0]) if max(old[0], new[0]) < min(old[1], new[1])))
                for new in spans[1]
            )
        case "gather" if len(places := gathered_axes(node)) > 1:
            return tuple(axes[places[axis]] if axis in places else nothing for axis in range(len(shape)))
    return axes if node.tag in _KEEP_AXES else None
