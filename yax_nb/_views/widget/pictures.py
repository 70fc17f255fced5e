"""One array for the page: a window of it drawn by Treescope, and a histogram and figures of the whole."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from yax_nb._analyse.stats import figures

MAX_ELEMENTS = 2**14  # in a window, which keeps a message far below 1 MB
_MAX_COLUMNS, _MAX_ROWS, _MAX_FACETS = 128, 64, 16
_BINS = 40
_WIDTH, _HEIGHT = 440, 320  # pixels that a picture may take, if its cells can be small enough
# In a frame with no origin of its own, the page can tell its height only by a message.
_PAGE = """<!doctype html><body style="margin:0"><div id="all" style="width:max-content;padding:4px">{}</div><script>
new ResizeObserver(() => parent.postMessage({{height: all.offsetHeight}}, "*")).observe(all)</script>"""


def summary(array: Any) -> dict[str, Any]:
    found = figures(array)
    shown = [(f"{found[name]:.4g}", name) for name in ("mean", "std", "min", "max")]
    shown += [(f"{found[name]:,}", name) for name in ("zeros", "nans", "infs") if found[name]]
    low, high, below = jax.device_get(_cumulative(array))
    counts = np.diff(below, prepend=0).astype(int).tolist()
    histogram = {"low": f"{low:.3g}", "high": f"{high:.3g}", "counts": counts} if low <= high else None
    return {"figures": shown, "histogram": histogram}


@jax.jit
def _cumulative(x: Any) -> tuple[Any, Any, Any]:
    """The range of the finite elements, and how many lie up to the end of each bin. It makes no copy of `x`."""
    x = (jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(jnp.promote_types(jnp.float32, x.real.dtype))
    is_finite = jnp.isfinite(x)
    low, high = jnp.where(is_finite, x, jnp.inf).min(), jnp.where(is_finite, x, -jnp.inf).max()
    shares = np.linspace(0, 1, _BINS + 1, dtype=x.dtype)[1:]
    ends = lax.cummax(jnp.clip(low * (1 - shares) + high * shares, low, high))
    return low, high, lax.map(lambda end: (is_finite & (x <= end)).sum(dtype=jnp.uint32), ends)


def window(shape: Sequence[int], starts: Sequence[int] | None) -> list[range]:
    """The last two axes that are longer than 1 are drawn, and a few along the one before. Of others one index is."""
    limits, lengths = iter((_MAX_COLUMNS, _MAX_ROWS, _MAX_FACETS)), list[int]()
    for size in reversed(shape):
        lengths.insert(0, 1 if size == 1 else min(size, next(limits, 1), MAX_ELEMENTS // math.prod(lengths)))
    starts = starts if starts is not None and len(starts) == len(shape) else [0] * len(shape)
    firsts = (max(0, min(int(start), size - length)) for start, size, length in zip(starts, shape, lengths))
    return [range(first, first + length) for first, length in zip(firsts, lengths)]


def fetched(array: jax.Array, spans: Sequence[range]) -> np.ndarray:
    """Each device cuts its own share of the window, so no more than that reaches the host."""
    part = np.full([len(span) for span in spans], 0, array.dtype)
    for shard in (shard for shard in array.addressable_shards if shard.replica_id == 0):
        held = [range(*at.indices(size)) for at, size in zip(shard.index, array.shape)]
        both = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held, spans)]
        if all(both):
            starts = [each.start - own.start for each, own in zip(both, held)]
            target = tuple(slice(each.start - span.start, each.stop - span.start) for each, span in zip(both, spans))
            with jax.set_mesh(None):
                part[target] = lax.dynamic_slice(shard.data, starts, list(map(len, both)))
    return part


def page(part: np.ndarray, spans: Sequence[range], names: Sequence[str]) -> str:
    import treescope

    drawn = [at for at, span in enumerate(spans) if len(span) > 1]
    part = part.reshape([len(spans[at]) for at in drawn])
    part = np.abs(part) if np.iscomplexobj(part) else part
    is_discrete = part.dtype == bool or np.issubdtype(part.dtype, np.integer)
    axes = list(range(part.ndim))
    # A third axis goes across or down, whichever leaves the cells larger.
    layouts = [(axes[-1:] + axes[-3:-2], axes[-2:-1]), (axes[-1:], axes[-2:-1] + axes[-3:-2])]

    def cell_size(layout: tuple[list[int], list[int]]) -> float:
        return min(room / math.prod(part.shape[at] for at in each) for room, each in zip((_WIDTH, _HEIGHT), layout))

    columns, rows = max(layouts, key=cell_size)
    figure = treescope.render_array(
        part if is_discrete else part.astype(np.float32),
        rows=rows,
        columns=columns,
        trim_outliers=not ((part >= 0) & (part <= 1)).all(),  # among probabilities, those are what one looks for
        axis_labels={axis: f"{names[at]} [{spans[at].start}:{spans[at].stop}]" for axis, at in enumerate(drawn)},
        axis_item_labels={axis: list(map(str, spans[at])) for axis, at in enumerate(drawn)},
        pixels_per_cell=max(3, min(14, int(cell_size((columns, rows))))),
    )
    with treescope.theme.set_scoped("light"):  # the page darkens it, and so follows a change of theme
        return _PAGE.format(figure._repr_html_())
