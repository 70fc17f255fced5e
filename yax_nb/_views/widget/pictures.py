"""Reduces an array for the page, to a picture of all or a part of it, and a histogram and figures of the whole.

Where a picture has fewer cells than the array has elements, a cell shows the element of its block that is largest in
size. So an outlier or a NaN is never lost.
"""

import base64
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from yax_nb._analyse.values.stats import figures

MAX_CELLS = 2**15  # in a picture, which keeps a message far below 1 MB
_MAX_SIDE, _MAX_TILES = 256, 64
_BINS = 40
# What an axis is in the picture, in the order of the values that the page gets. Of any other axis one index shows.
ROLES = ("tiles", "down", "across", "colour")


class PictureAxis(NamedTuple):
    """How one axis of the array is shown. Its role is one of `ROLES`, or "one" for a single index."""

    role: str
    span: range  # its step is how many elements share a cell


def summary(array: jax.Array) -> dict[str, Any]:
    """Returns the figures and the histogram of the whole array."""
    found = figures(array)
    shown = [(f"{found[name]:.4g}", name) for name in ("mean", "std", "min", "max")]
    shown += [(f"{found[name]:,}", name) for name in ("zeros", "nans", "infs") if found[name]]
    low, high, below = jax.device_get(_cumulative(array))
    counts = np.diff(below, prepend=0).astype(int).tolist()
    histogram = {"low": f"{low:.3g}", "high": f"{high:.3g}", "counts": counts} if low <= high else None
    return {"figures": shown, "histogram": histogram}


@jax.jit
def _cumulative(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the range of the finite elements, and how many lie up to the end of each bin. It does not copy `x`."""
    x = (jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(jnp.promote_types(jnp.float32, x.real.dtype))
    is_finite = jnp.isfinite(x)
    low, high = jnp.where(is_finite, x, jnp.inf).min(), jnp.where(is_finite, x, -jnp.inf).max()
    shares = np.linspace(0, 1, _BINS + 1, dtype=x.dtype)[1:]
    ends = lax.cummax(jnp.clip(low * (1 - shares) + high * shares, low, high))
    return low, high, lax.map(lambda end: (is_finite & (x <= end)).sum(dtype=jnp.uint32), ends)


def usual_roles(shape: Sequence[int], names: Sequence[str]) -> list[str]:
    """Returns a role for each axis. The last two that are longer than 1 make a tile, unless they look like images."""
    if list(names[-3:]) == ["head", "query", "key"]:
        return [*["one"] * (len(shape) - 3), *ROLES[:3]]
    if len(shape) >= 4 and not names and min(shape[-3:-1]) >= 8 and (shape[-1] == 3 or shape[-3] == shape[-2]):
        last = ROLES if shape[-1] == 3 else ("one", "down", "across", "tiles")
        return [*["one"] * (len(shape) - 4), *last]
    left = list(ROLES[:3])
    return [left.pop() if size > 1 and left else "one" for size in reversed(shape)][::-1]


def arranged(shape: Sequence[int], wishes: Sequence[tuple[str, int, int]]) -> list[PictureAxis]:
    """Returns the axes for a role, a start and a stop each, within the array and the limits of a picture."""
    axes = []
    for size, (role, start, stop) in zip(shape, wishes, strict=True):
        start = max(0, min(int(start), size - 1))
        most = {"one": 1, "tiles": _MAX_TILES, "colour": 3}.get(role, size)
        axes.append(PictureAxis(role, range(start, max(start + 1, min(int(stop), size, start + most)))))
    # Then give the two sides a step, so that all cells fit.
    room = MAX_CELLS // math.prod(len(span) for role, span in axes if role not in ("down", "across"))
    sides = sorted(
        (at for at, axis in enumerate(axes) if axis.role in ("down", "across")), key=lambda at: len(axes[at].span)
    )
    for at in sides:  # the shorter one leaves to the longer what it does not need
        role, span = axes[at]
        cells = min(_MAX_SIDE, room if at == sides[-1] else math.isqrt(room))
        axes[at] = PictureAxis(role, span[:: math.ceil(len(span) / cells)])
        room //= len(axes[at].span)
    return axes


def cells_of(array: jax.Array, axes: Sequence[PictureAxis]) -> np.ndarray:
    """Returns a value for each cell. Each device reduces its own share, so no more than that reaches the host."""
    spans = [axis.span for axis in axes]
    low, high = (np.full(list(map(len, spans)), end) for end in (np.inf, -np.inf))
    for shard in array.addressable_shards:
        # For each axis: the indices that this shard holds, and those of them that are in the picture.
        held = [range(*at.indices(size)) for at, size in zip(shard.index, array.shape)]
        shown = [range(max(own.start, span.start), min(own.stop, span.stop)) for own, span in zip(held, spans)]
        if shard.replica_id == 0 and all(shown):
            starts = [each.start - own.start for each, own in zip(shown, held)]
            # A shard may begin inside a cell: `firsts` is that cell, and `gaps` how far inside.
            firsts, gaps = np.divmod(
                [each.start - span.start for each, span in zip(shown, spans)], [span.step for span in spans]
            )
            blocks = tuple((len(each), span.step, int(gap)) for each, span, gap in zip(shown, spans, gaps))
            with jax.set_mesh(None):
                least, most = jax.device_get(_extremes(shard.data, starts, blocks))
            target: Any = (*(slice(int(first), int(first) + size) for first, size in zip(firsts, least.shape)), ...)
            low[target], high[target] = np.minimum(low[target], least), np.maximum(high[target], most)
    return np.where(-low > high, low, high)


@functools.partial(jax.jit, static_argnums=2)
def _extremes(
    x: jax.Array, starts: Sequence[int], blocks: Sequence[tuple[int, int, int]]
) -> tuple[jax.Array, jax.Array]:
    """Returns the least and the greatest element of each block of `x`, from `starts` on.

    For each axis, `blocks` has the length to read, the size of a block, and how much of the first block lies before the
    start.
    """
    x = lax.dynamic_slice(x, starts, [length for length, _, _ in blocks])
    x = jnp.abs(x) if jnp.iscomplexobj(x) else x
    x = x.astype(jnp.float32) if x.itemsize < 4 else x
    steps = [step for _, step, _ in blocks]
    padding = [(gap, -(gap + length) % step) for length, step, gap in blocks]
    is_whole = jnp.issubdtype(x.dtype, jnp.integer)
    ends = np.array([jnp.iinfo(x.dtype).max, jnp.iinfo(x.dtype).min] if is_whole else [np.inf, -np.inf], x.dtype)
    least, most = (lax.reduce_window(x, end, op, steps, steps, padding) for end, op in zip(ends, (lax.min, lax.max)))
    if is_whole:
        return least, most
    has_nan = lax.reduce_window(jnp.isnan(x), False, lax.bitwise_or, steps, steps, padding)  # `max` may drop one
    return least, jnp.where(has_nan, jnp.nan, most)


def picture(cells: np.ndarray, axes: Sequence[PictureAxis]) -> dict[str, Any]:
    """Returns the values as the page reads them, and the ends of the colour scale."""
    order = sorted(range(len(axes)), key=lambda at: ("one", *ROLES).index(axes[at].role))
    finite = cells[np.isfinite(cells)]
    low, high = finite.min(initial=np.inf), finite.max(initial=-np.inf)
    if not any(axis.role == "colour" for axis in axes):
        # A few outliers would leave all else pale. Among probabilities, they are what one looks for.
        is_probability = low >= 0 and high <= 1
        high = (np.quantile(np.abs(finite), 1 if is_probability else 0.995) or max(-low, high)) if finite.size else 0
        low = -high if low < 0 else 0
    return {
        "values": base64.b64encode(cells.transpose(order).astype("<f8").tobytes()).decode(),
        "scale": [float(low), float(high)] if low < high else [0, max(1, float(high))],
    }
