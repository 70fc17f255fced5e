"""`compare`: how far each node's output is from a reference, and how much of that is the node's own doing.

The model runs twice. In the free run errors add up, which gives `error`. In the forced run each chosen node hands on
the reference's value in place of its own, so what is left at the next one is `own`.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from yax_nb._analyse.calls import find_again, is_inexact, matches, prepare, with_new_refs
from yax_nb._analyse.values.references import Reference
from yax_nb._analyse.values.taps import TapPoint, watch_sites
from yax_nb._errors import YaxError, warn
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.walker import BodyRun, Channel, last_uses
from yax_nb._query.engine.document import document_of
from yax_nb._query.selection import Selection
from yax_nb._query.tables.table import frame
from yax_nb._trace.recording import Recording
from yax_nb._tree.nodes import Expr, Mox
from yax_nb._tree.results import takes_results

if TYPE_CHECKING:
    import pandas as pd


@takes_results
def compare(selection: Selection, mox: Mox, reference: Mapping[str, Any]) -> Callable[..., "pd.DataFrame"]:
    """As `numpy.testing.assert_allclose`, but of every chosen node's output, to find where accuracy is lost.

    `reference` is the values of a `capture` of another Mox, or a dict of arrays by path, such as PyTorch's hooks fill.
    Returns a function that takes the model's arguments and gives a row for each node and scan iteration, in the order
    in which they finish. `error` is the norm of the difference over that of the reference, and `largest` is the
    largest difference. `own` is the error when every earlier chosen node hands on its reference value: what this adds.

    >>> _, reference = yax.capture("Dense", mox)(variables, x)
    >>> small = yax.sub("layers_0", yax.quantize(4), mox)
    >>> rows = yax.compare("Dense", small, reference)(yax.migrate(small, variables), x)
    >>> (rows.error > 1e-4).tolist(), (rows.own > 1e-4).tolist()
    ([True, True], [True, False])
    """
    nodes = matches(selection, mox)
    known = Reference(reference, nodes)
    if node := next((node for node in nodes if "while" in node._setting.transforms), None):
        raise YaxError(
            f"{node.xpath} is inside a `while` loop, whose steps two models need not share. Leave out what is inside "
            "it with `[not(ancestor::while)]`, or trace one step."
        )

    def compared(*args: Any, **kwargs: Any) -> "pd.DataFrame":
        recording, arrays, _ = prepare(mox, args, kwargs)
        sites = {
            node: TapPoint(twin, recording, 1, False) for node, twin in zip(nodes, find_again(nodes, mox, recording))
        }
        found = _with_values({node: known.arrays_for(site) for node, site in sites.items()})
        kept = [sites[node] for node in found]
        feeds = {(site.span.address, at): values for at, (site, values) in enumerate(zip(kept, found.values()))}
        run = jax.jit(functools.partial(_gaps, recording, kept))
        # One program for both passes, which compiles once.
        free, forced = (run(recording.body.consts, with_new_refs(arrays), feeds, flag) for flag in (False, True))
        return _table(list(found), kept, jax.device_get(free), jax.device_get(forced), mox)

    return compared


def _with_values(found: Mapping[Expr, dict[int, Any] | str]) -> dict[Expr, dict[int, Any]]:
    """Returns the nodes that can be compared. Of the others, only those that an edit has added go without a word."""
    kept = {node: arrays for node, arrays in found.items() if isinstance(arrays, dict)}
    left = [node for node in found if node not in kept and not (kept and node._setting.added)]
    left = [node for node in left if not kept or any(is_inexact(symbol.value) for symbol in node.outputs)]
    if left:
        worst = next((node for node in left if "gives" in found[node]), left[0])
        message = f"{len(left)} of the {len(found)} nodes cannot be compared, such as {worst.xpath}: {found[worst]}."
        if "gives" in found[worst]:
            message += " If it has its channels first, pass `numpy.moveaxis(array, 1, -1)`."
        if not kept:
            raise YaxError(f"{message} Its keys are paths such as `layers.0.mlp`, or those that `capture` gives.")
        warn(message)
    return kept


def _gaps(
    recording: Recording, sites: Sequence[TapPoint], consts: Any, arrays: Any, feeds: Channel, is_forced: Any
) -> list[Any]:
    """Returns each site's figures. If `is_forced`, what follows a site reads the reference's value in its place."""
    uses = functools.cache(last_uses)

    def watch(number: int, run: BodyRun) -> None:
        site, key = sites[number], (run.address, number)
        pairs = {index: (jnp.asarray(run.read(site.atoms[index])), theirs) for index, theirs in run.feeds[key].items()}
        run.taps[key] = jnp.stack([_figures(*pair) for pair in pairs.values()])
        for index, (ours, theirs) in pairs.items():
            handed = jnp.where(is_forced, theirs.astype(ours.dtype), ours)
            aliases = site.aliases(index, uses(site.jaxpr), warns=False)
            run.env.update((atom, handed) for atom in aliases if isinstance(atom, core.Var))

    run = BodyRun((), feeds=feeds)
    watch_sites(sites, compat.Body(recording.body.jaxpr, consts), arrays, run, watch)
    return [run.taps[site.span.address, number] for number, site in enumerate(sites)]


def _figures(ours: Any, theirs: Any) -> Any:
    """Returns the largest difference, its norm, the reference's norm, and 1 to show that the node has run."""
    wide = jnp.result_type(ours.dtype if ours.itemsize >= 4 else jnp.float32)
    ours, theirs = ours.astype(wide), theirs.astype(wide)
    # Masks hold equal infinities.
    gap, size = jnp.where(ours == theirs, 0, jnp.abs(ours - theirs)), jnp.where(jnp.isinf(theirs), 0, jnp.abs(theirs))
    return jnp.stack([gap.max(initial=0), _norm(gap), _norm(size), jnp.ones((), gap.dtype)])


def _norm(sizes: Any) -> Any:
    unit = sizes.max(initial=0)  # or the squares might overflow
    return jnp.where(jnp.isfinite(unit) & (unit > 0), unit * jnp.sqrt(jnp.square(sizes / unit).sum()), unit)


def _pooled(site: TapPoint, figures: Any) -> tuple[Any, Any, Any]:
    """Returns the error, the largest difference and whether it ran, by iteration, over all arrays and devices."""
    scans = [at for at, axis in enumerate(site.axes) if axis.tag == "scan"]
    length = math.prod(site.axes[at].size for at in scans)
    largest, gaps, norms, ran = np.moveaxis(figures, scans, range(len(scans))).astype(float).reshape(length, -1, 4).T
    gap, norm = (np.hypot.reduce(each, axis=0) for each in (gaps, norms))
    with np.errstate(all="ignore"):
        return np.where(gap == 0, 0, gap / norm), largest.max(0), ran.any(0)


def _moment(node: Expr, iteration: int) -> list[float]:
    """Returns a key that sorts by when a node finishes in that iteration of the scans around it."""
    numbers, key = document_of(node._root).numbers, [math.inf]
    for outer in reversed((*node._ancestry, node)):
        if outer.tag == "scan" and outer is not node:
            iteration, step = divmod(iteration, outer.params["length"])
            key.append(-step if outer.params["reverse"] else step)
        key.append(numbers[outer])
    return key[::-1]


def _table(nodes: Sequence[Expr], sites: Sequence[TapPoint], free: Any, forced: Any, mox: Mox) -> "pd.DataFrame":
    """Builds the result from the figures of both runs, with the rows in the order in which the nodes finish."""
    import pandas as pd

    from yax_nb._query.tables.rows import Rows

    rows = []
    for node, site, *figures in zip(nodes, sites, free, forced):
        (errors, largest, ran), (own, _, _) = (_pooled(site, each) for each in figures)
        is_scanned = any(axis.tag == "scan" for axis in site.axes)
        for at in map(int, np.flatnonzero(ran)):
            rows.append((_moment(site.node, at), node, at if is_scanned else None, errors[at], own[at], largest[at]))
    rows.sort(key=lambda row: row[0])
    labels = ["path", "type", "name", *(["weight"] if any(node._reading for node in nodes) else [])]
    table = frame([row[1] for row in rows], mox, columns=labels)
    for at, name in enumerate(("iteration", "error", "own", "largest"), 2):
        column = pd.Series([row[at] for row in rows], dtype="Int64" if name == "iteration" else float)
        table.insert(len(table.columns) - 1, name, column)
    return Rows(table).__finalize__(table)
