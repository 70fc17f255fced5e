"""`stats`: a few numbers about each chosen value, computed on the device."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._analyse.calls import Grads, check_grads, find_again, is_inexact, matches, prepare
from yax_nb._analyse.taps import Site, Tapped
from yax_nb._query.selection import stamp
from yax_nb._query.table import frame
from yax_nb._trace.program import CACHE_SIZE, Recording
from yax_nb._tree.nodes import Expr, Mox

if TYPE_CHECKING:
    import pandas as pd

MOMENTS = ("mean", "std", "min", "max")
COUNTS = ("zeros", "nans", "infs", "size")


class Summary(NamedTuple):
    moments: Any
    counts: Any  # zeros, NaNs, infs and 1, for each of a few parts of the array. All 0 in an untaken branch.


def stats(selection: Any, mox: Mox, *, grads: Grads = False) -> Callable[..., "pd.DataFrame"]:
    """As `DataFrame.describe`, but of the outputs of chosen nodes, or of their gradients (see `capture`).

    Returns a function that takes the model's arguments and gives a row for each node and scan iteration that
    ran: `mean`, `std`, `min`, `max`, and how many of its `size` elements are `zeros`, `nans` and `infs`.
    No activation is kept, and an NNX model's state stays as it was.
    """
    nodes = matches(selection, mox)
    check_grads(grads)

    @functools.lru_cache(CACHE_SIZE)
    def build(recording: Recording) -> tuple[Tapped, Any]:
        tapped = Tapped(recording, find_again(nodes, mox, recording), summarise, grads)
        return tapped, jax.jit(lambda consts, arrays: tapped(consts, arrays)[1])

    def described(*args: Any, **kwargs: Any) -> "pd.DataFrame":
        recording, arrays, _ = prepare(mox, args, kwargs)
        tapped, run = build(recording)
        found = jax.device_get(run(recording.body.consts, arrays))
        return _table(nodes, tapped.sites, list(map(_pool, tapped.sites, found)), mox)

    return described


def summarise(x: Any) -> Summary | None:
    if not x.size or jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        return None
    nans, infs = jnp.isnan(x), jnp.isinf(x)
    x = jnp.abs(x) if jnp.iscomplexobj(x) else x
    x = x.astype(x.dtype if x.dtype == np.float64 else jnp.float32)
    low, high = x.min(), x.max()
    # Exploding values are what one looks for here, and their sums and squares would overflow.
    largest = jnp.maximum(-low, high)
    scale = jnp.where(jnp.isfinite(largest) & (largest > 0), jnp.clip(largest, 2.0**-100, 2.0**100), 1)
    scale = jnp.ldexp(jnp.ones_like(scale), jnp.frexp(scale)[1])
    mean = (x / scale).mean()
    std = jnp.sqrt(jnp.square(x / scale - mean).mean())
    axes = tuple(axis for axis in range(x.ndim) if math.prod(x.shape[axis:]) < 2**31)
    counts = [flags.sum(axes, dtype=jnp.int32) for flags in (x == 0, nans, infs)]
    moments = jnp.stack([mean * scale, std * scale, low, high])
    return Summary(moments, jnp.stack([*counts, jnp.ones_like(counts[0])]))


def _pool(site: Site, found: Sequence[Summary | None]) -> dict[str, Any]:
    """The columns, by iteration, over all of a node's arrays and devices. Floats, if any, count alone."""
    pairs = [(atom.aval, summary) for atom, summary in zip(site.atoms, found) if summary is not None]
    pairs = [pair for pair in pairs if is_inexact(pair[0])] or pairs
    if not pairs:
        return {name: np.zeros(0, int if name in COUNTS else float) for name in (*MOMENTS, *COUNTS)}
    order = sorted(range(len(site.axes)), key=lambda at: not site.axes[at].is_scan)
    iterations = math.prod(axis.size for axis in site.axes if axis.is_scan)
    devices = math.prod(axis.size for axis in site.axes if not axis.is_scan)

    def arrange(values: Any) -> Any:
        return np.moveaxis(values, order, range(len(order))).reshape(iterations, devices, 4)

    tallies = []
    for aval, summary in pairs:
        parts = tuple(range(len(order) + 1, summary.counts.ndim))
        tallies.append(arrange(summary.counts.sum(parts, dtype=np.int64)))
        tallies[-1][..., 3] = (tallies[-1][..., 3] > 0) * math.prod(aval.shape)
    counts = np.concatenate(tallies, axis=1)
    moments = np.concatenate([arrange(summary.moments.astype(float)) for _, summary in pairs], axis=1)
    (means, stds, lows, highs), sizes = np.moveaxis(moments, -1, 0), counts[..., 3]
    with np.errstate(all="ignore"):
        shares = sizes / sizes.sum(1, keepdims=True)
        mean = (shares * means).sum(1)
        std = np.sqrt((shares * (stds**2 + (means - mean[:, None]) ** 2)).sum(1))
    low, high = lows.min(1, where=sizes > 0, initial=np.inf), highs.max(1, where=sizes > 0, initial=-np.inf)
    return dict(zip((*MOMENTS, *COUNTS), (mean, std, low, high, *counts.sum(1).T)))


def _table(
    nodes: Sequence[Expr], sites: Sequence[Site], pooled: Sequence[dict[str, Any]], mox: Mox
) -> "pd.DataFrame":
    import pandas as pd

    ran = [np.flatnonzero(columns["size"]) for columns in pooled]
    is_scanned = [any(axis.is_scan for axis in site.axes) for site in sites]
    has_phases = any(node._setting.phase == "backward" for node in nodes)
    labels = ("path", "primitive", "type", "name", *(["phase"] if has_phases else []))
    table = frame([node for node, rows in zip(nodes, ran) for _ in rows], mox, columns=labels)
    xpaths = table.pop("xpath")
    iterations = [int(row) if scanned else None for rows, scanned in zip(ran, is_scanned) for row in rows]
    table["iteration"] = pd.Series(iterations, dtype="Int64")
    for name in (*MOMENTS, *COUNTS):
        table[name] = np.concatenate([columns[name][rows] for columns, rows in zip(pooled, ran)])
    table["xpath"] = xpaths
    return stamp(table, mox)
