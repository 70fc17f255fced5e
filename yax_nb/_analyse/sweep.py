"""`sweep`: one edit at a time, and what each does to a metric."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from yax_nb._analyse.calls import find_again, matches, prepare, prepare_concrete, scan_lengths
from yax_nb._edit.records import Recipe
from yax_nb._edit.substitute import switchboard
from yax_nb._errors import YaxError
from yax_nb._frameworks.pytrees import Skeleton, is_array
from yax_nb._jaxpr import compat
from yax_nb._query.selection import Selection
from yax_nb._query.stamps import stamp
from yax_nb._query.table import frame
from yax_nb._trace.recording import Recording
from yax_nb._trace.traces import CACHE_SIZE
from yax_nb._tree.nodes import Expr, Mox

if TYPE_CHECKING:
    import pandas as pd


def sweep(
    selection: Selection, repl: Recipe | Expr | Callable[..., Any], mox: Mox, metric: Callable[[Any], Any]
) -> Callable[..., "pd.DataFrame"]:
    """As `sub` in a loop, on each match and each scanned layer alone, but with one compilation for all.

    Returns a function that takes the model's arguments and gives a row for each edit: `metric(output)`, and
    its `change` from the unedited model's, largest first. `attrs["baseline"]` holds that one. `metric` is any
    Python function that returns a number. A mutable model's state stays as it was.

    >>> ranking = yax.sweep("//Dense", yax.patch(0), mox, jnp.linalg.norm)(variables, x)
    >>> sorted(ranking.path)
    ['layers_0', 'layers_2']
    """
    nodes = matches(selection, mox)
    if not callable(metric):
        raise YaxError(f"`metric` is a function from the model's output to a number, not {metric!r}.")
    board = switchboard(nodes, repl, mox)

    @functools.lru_cache(CACHE_SIZE)
    def build(recording: Recording) -> Any:
        return compat.jitted(recording.plain)

    def swept(*args: Any, **kwargs: Any) -> "pd.DataFrame":
        import pandas as pd
        from tqdm.auto import tqdm

        # Scans may have other lengths in this call.
        lengths = map(scan_lengths, find_again(nodes, mox, prepare(mox, args, kwargs).recording))
        rows = [
            (match, iteration)
            for match, scans in enumerate(lengths)
            for iteration in (range(math.prod(scans)) if scans else [None])
        ]
        off = np.array([-1, 0], np.int32)
        recording, arrays, _ = prepare_concrete("sweep", board, (*args, off), kwargs)
        consts = jax.device_put(recording.body.consts)
        arrays = [array if array is off else jax.device_put(array) for array in arrays]

        def measure(switch: Any) -> float:
            given = (switch if array is off else array for array in arrays)
            return _number(metric(recording.finish(build(recording)(consts, *given))))

        with tqdm(rows, desc="sweep", unit="edit", leave=False) as progress:
            baseline = measure(off)
            values = [measure(np.array([match, iteration or 0], np.int32)) for match, iteration in progress]
        table = frame([nodes[match] for match, _ in rows], mox, columns=("path", "primitive", "type", "name"))
        table.insert(4, "iteration", pd.Series([iteration for _, iteration in rows], dtype="Int64"))
        table.insert(5, "metric", pd.Series(values, dtype="float64"))
        table.insert(6, "change", table["metric"] - baseline)
        table = table.sort_values("change", key=abs, ascending=False, na_position="first", kind="stable")
        table.attrs["baseline"] = baseline
        return stamp(table.reset_index(drop=True), mox)

    return swept


def _number(value: Any) -> float:
    if isinstance(value, int | float):
        return float(value)
    if is_array(value) and value.size == 1 and not np.iscomplexobj(value):
        return float(value.item())
    raise YaxError(
        f"`metric` must return one real number, but it returns {Skeleton.of(value)}. End it with `.mean()`, "
        "or pick one element."
    )
