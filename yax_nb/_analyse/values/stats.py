"""`stats`: a few numbers about each chosen value, computed on the device.

`summarise` reduces each array where it arises, so that no activation is kept. `_pool` then merges the summaries of a
node's arrays and devices on the host.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from yax_nb._analyse.calls import Grads, check_grads, devices_of, find_again, is_inexact, matches, prepare
from yax_nb._analyse.stepping import op_by_op
from yax_nb._analyse.values.taps import Tapped, TapPoint, Taps
from yax_nb._analyse.values.while_taps import Room
from yax_nb._query.selection import Selection
from yax_nb._query.tables.table import frame
from yax_nb._trace.recording import Recording
from yax_nb._trace.traces import CACHE_SIZE
from yax_nb._tree.nodes import Expr, Mox
from yax_nb._tree.results import takes_results

if TYPE_CHECKING:
    import pandas as pd

MOMENTS = ("mean", "std", "min", "max")
COUNTS = ("zeros", "nans", "infs", "size")
_ORDER = ("while", "scan", "shard_map")  # of the leading axes, as rows are made of them
_MANY = 200  # nodes. In one program XLA compiles the reductions of each anew, which takes far longer than they run.
_PART, _ROW = 2**12, 2**16  # the most elements that one loop adds up: of several axes, and of the last alone


class Summary(NamedTuple):
    """Holds what is kept of one array."""

    moments: Any  # in the order of `MOMENTS`
    counts: Any  # zeros, NaNs, infs and 1, for each of a few parts of the array. All 0 in an untaken branch.


@takes_results
def stats(
    selection: Selection, mox: Mox, *, grads: Grads = False, max_steps: int | None = None
) -> Callable[..., "pd.DataFrame"]:
    """As `DataFrame.describe`, but of the outputs of chosen nodes, or of their gradients (see `capture`).

    Returns a function that takes the model's arguments and gives a row for each node and scan iteration that
    ran: `mean`, `std`, `min`, `max`, and how many of its `size` elements are `zeros`, `nans` and `infs`.
    Inside `while` each `step` has a row, or the first `max_steps` do.
    No activation is kept, and a mutable model's state stays as it was.

    >>> table = yax.stats("//relu", mox)(variables, x)
    >>> table["size"].tolist(), table["nans"].tolist()
    ([24], [0])
    """
    nodes = matches(selection, mox)
    check_grads(grads)
    room = Room(max_steps, first_guess=256)

    @functools.lru_cache(CACHE_SIZE)
    def build(recording: Recording, steps: int, is_sharded: bool) -> tuple[Tapped, Any]:
        tapped = Tapped(recording, find_again(nodes, mox, recording), summarise, grads, steps)

        def run(consts: Any, arrays: Any) -> Taps:
            return tapped(consts, arrays)._replace(results=[])

        if len(nodes) <= _MANY or is_sharded:  # how to split the arrays between is XLA's choice, for a whole program
            return tapped, jax.jit(run)
        return tapped, op_by_op(
            recording.mox, summarise, run, recording.body.consts, [x.aval for x in recording.body.jaxpr.invars]
        )

    def described(*args: Any, **kwargs: Any) -> "pd.DataFrame":
        recording, arrays, _ = prepare(mox, args, kwargs)

        def attempt(steps: int) -> tuple[Tapped, Taps]:
            tapped, run = build(recording, steps, len(devices_of([*recording.body.consts, *arrays])) > 1)
            return tapped, run(recording.body.consts, arrays)

        tapped, taps = room.run(nodes, recording, attempt)
        return _table(nodes, tapped.sites, list(map(_pool, tapped.sites, jax.device_get(taps.values))), mox)

    return described


@jax.jit
def summarise(x: Any) -> Summary | None:
    """Returns the summary of an array in two passes over it, or None if it holds no numbers."""
    if not x.size or jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        return None
    flags = [flag.astype(jnp.int32) for flag in (x == 0, jnp.isnan(x), jnp.isinf(x))]
    x = jnp.abs(x) if jnp.iscomplexobj(x) else x
    x = x.astype(x.dtype if x.dtype == np.float64 else jnp.float32)
    # The first pass gives the range, the counts and a rough mean. The counts stay in parts that an int32 can hold.
    low, high, rough, *counts = _by_parts(
        (lax.min, x), (lax.max, x), *((lax.add, y) for y in (x / float(x.size), *flags))
    )
    low, high, rough = low.min(), high.max(), rough.sum()
    axes = tuple(axis for axis in range(counts[0].ndim) if math.prod(x.shape[axis:]) < 2**31)
    counts = [count.sum(axes, dtype=jnp.int32) for count in counts]
    is_finite = jnp.isfinite(low) & jnp.isfinite(high)
    # Exploding values are what one looks for here, and their squares would overflow.
    limit = 2.0 ** (jnp.finfo(x.dtype).maxexp - 28)
    scale = jnp.where(is_finite, jnp.clip(jnp.maximum(-low, high), 1 / limit, limit), 1)
    # The second pass corrects the mean, and gives the spread around it.
    offsets = (x / 2 - rough / 2) / scale
    shift, square = (y.sum() / float(x.size) for y in _by_parts((lax.add, offsets), (lax.add, offsets**2)))
    mean = jnp.where(is_finite, rough + shift * scale * 2, rough)
    std = jnp.sqrt(jnp.maximum(square - shift**2, 0)) * 2 * scale
    low, high = (jnp.where(counts[1].any(), jnp.nan, bound) for bound in (low, high))
    return Summary(jnp.stack([mean, std, low, high]), jnp.stack([*counts, jnp.ones_like(counts[0])]))


def figures(x: Any) -> dict[str, Any]:
    """Returns the columns of `stats` for one array, or an empty dict if it holds no numbers."""
    summary = jax.device_get(summarise(x))
    if summary is None:
        return {}
    counts = summary.counts.reshape(len(COUNTS), -1).sum(1, dtype=np.int64)
    return dict(zip((*MOMENTS, *COUNTS), (*summary.moments.tolist(), *counts[:-1].tolist(), x.size)))


def _by_parts(*pairs: tuple[Callable[..., Any], Any]) -> Sequence[Any]:
    """Reduces the last axes of each array with its operation, all in one loop.

    Separate reductions would each store a copy of their operand. One loop over all axes would lose digits.
    """
    operations, arrays = zip(*pairs)
    shape = arrays[0].shape
    axes = [axis for axis in range(len(shape)) if math.prod(shape[axis:]) <= (_PART if shape[axis + 1 :] else _ROW)]
    starts = [np.array({lax.min: np.inf, lax.max: -np.inf}.get(op, 0), x.dtype) for op, x in pairs]

    def combine(a: Any, b: Any) -> Any:
        return tuple(operation(x, y) for operation, x, y in zip(operations, a, b))

    return lax.reduce(arrays, tuple(starts), combine, axes) if axes else arrays


def _pool(site: TapPoint, found: Sequence[Summary | None]) -> dict[str, Any]:
    """Returns a node's columns by step and iteration, over all its arrays and devices.

    If it has floats, only they count.
    """
    pairs = [(atom.aval, summary) for atom, summary in zip(site.atoms, found) if summary is not None]
    pairs = [pair for pair in pairs if is_inexact(pair[0])] or pairs
    if not pairs:
        return {name: np.zeros(0, int if name in COUNTS else float) for name in (*MOMENTS, *COUNTS)}
    order = sorted(range(len(site.axes)), key=lambda at: _ORDER.index(site.axes[at].tag))
    iterations = math.prod(axis.size for axis in site.axes if axis.tag != "shard_map")
    devices = math.prod(axis.size for axis in site.axes if axis.tag == "shard_map")

    def arrange(values: Any) -> Any:
        """Reshapes four figures behind the site's leading axes to `(iterations, devices, 4)`."""
        return np.moveaxis(values, order, range(len(order))).reshape(iterations, devices, 4)

    # Add up each array's parts. Its last count tells only whether it ran, and becomes its size here.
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
        std = np.hypot.reduce(np.sqrt(shares) * np.hypot(stds, means - mean[:, None]), axis=1)
    low, high = lows.min(1, where=sizes > 0, initial=np.inf), highs.max(1, where=sizes > 0, initial=-np.inf)
    return dict(zip((*MOMENTS, *COUNTS), (mean, std, low, high, *counts.sum(1).T)))


def _turn(site: TapPoint, row: int) -> tuple[Any, int | None]:
    """Returns a row's step, which is a tuple in nested `while` loops, and its scan iteration."""
    loops, scans = ([axis.size for axis in site.axes if axis.tag == tag] for tag in ("while", "scan"))
    *steps, iteration = map(int, np.unravel_index(row, (*loops, math.prod(scans))))
    step = tuple(steps) if len(steps) > 1 else next(iter(steps), None)
    return step, iteration if scans else None


def _table(
    nodes: Sequence[Expr], sites: Sequence[TapPoint], pooled: Sequence[dict[str, Any]], mox: Mox
) -> "pd.DataFrame":
    """Builds the result, with a row for each node, step and iteration that ran."""
    import pandas as pd

    ran = [np.flatnonzero(columns["size"]) for columns in pooled]
    has_phases = any(node._setting.phase == "backward" for node in nodes)
    labels = ("path", "primitive", "type", "name", *(["phase"] if has_phases else []))
    table = frame([node for node, rows in zip(nodes, ran) for _ in rows], mox, columns=labels)
    turns = [_turn(site, int(row)) for site, rows in zip(sites, ran) for row in rows]
    if depth := max(sum(axis.tag == "while" for axis in site.axes) for site in sites):
        table["step"] = pd.Series([step for step, _ in turns], dtype="Int64" if depth == 1 else object)
    table["iteration"] = pd.Series([iteration for _, iteration in turns], dtype="Int64")
    for name in (*MOMENTS, *COUNTS):
        table[name] = np.concatenate([columns[name][rows] for columns, rows in zip(pooled, ran)])
    table["xpath"] = table.pop("xpath")  # it comes last
    return table
