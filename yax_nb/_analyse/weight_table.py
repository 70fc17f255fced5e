"""`weight_table`: a row for each array that a model stores.

Without weights the rows come from the trace alone. With them, each array is also summarised on its device.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax

from yax_nb._analyse.values.stats import figures
from yax_nb._errors import YaxError
from yax_nb._frameworks.pytrees import PyTree, is_tracer
from yax_nb._query.selection import Selection
from yax_nb._query.tables.stamps import stamp
from yax_nb._trace.recording import recording_of
from yax_nb._tree.nodes import Expr, Mox
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import KeyPath, Weight, dtype_of, path_text, shape_of
from yax_nb._weights.choosing import ROWS_ARE_WEIGHTS, Leaf, chosen_weights, home_of, modules_by_path
from yax_nb._weights.locating import arrays_in, prefix_of

if TYPE_CHECKING:
    import pandas as pd

# The columns that need real values, with their dtypes.
_MEASURED = dict.fromkeys(("norm", "mean", "std", "min", "max"), "float64") | dict.fromkeys(
    ("zeros", "nans", "infs"), "Int64"
)


@takes_results
def weight_table(selection: Selection, mox: Mox, weights: PyTree = None, *, leaf: Leaf = None) -> "pd.DataFrame":
    """As `table`, but with a row for each array that the selected nodes hold, or for those named `leaf`.

    It has the `path`, `collection`, `shape`, `dtype`, `size`, `bytes` and `sharding`. With real `weights` it also has
    the `norm`, `mean`, `std`, `min` and `max`, and counts of `zeros`, `nans` and `infs`, computed on the device.
    In `mask` and `split`, its rows stand for just their arrays.

    >>> table = yax.weight_table("(//Dense)[1]", mox, variables)
    >>> table[["path", "shape", "zeros"]].values.tolist()
    [['layers_0/bias', (8,), 8], ['layers_0/kernel', (4, 8), 0]]
    """
    chosen = chosen_weights(selection, mox, leaf)
    if weights is None:
        return tabulate(chosen, mox, None)
    recording = recording_of(mox)
    prefix = prefix_of(weights, recording.signature, recording, [w.argument for w in chosen if w.argument])
    return tabulate(chosen, mox, arrays_in(weights, prefix))


def stored_array(weight: Weight, mox: Mox, given: Mapping[KeyPath, Any]) -> Any:
    """Returns a weight's array from among the arguments `given`, or from the function's constants, or else None."""
    return given.get(weight.argument) if weight.argument else recording_of(mox).consts.get(weight.symbol)  # type: ignore[call-overload]


def tabulate(chosen: list[Weight], mox: Mox, given: Mapping[KeyPath, Any] | None) -> "pd.DataFrame":
    """Returns the table of these weights. `given` has the real arrays by their paths in the traced call."""
    import pandas as pd

    modules, rows = modules_by_path(mox), {}
    for weight in chosen:
        if weight.identity not in rows:
            array = None if given is None else stored_array(weight, mox, given)
            rows[weight.identity] = _row(weight, array) | {"xpath": _holder(weight, modules, mox).xpath}
    is_measured = any("norm" in row for row in rows.values())
    columns = {
        "path": "str",
        "collection": "str",
        "shape": object,
        "dtype": "str",
        "size": "int64",
        "bytes": "int64",
        "sharding": object,
        **(_MEASURED if is_measured else {}),
        "xpath": "str",
    }
    data = {name: pd.Series([row.get(name) for row in rows.values()], dtype=kind) for name, kind in columns.items()}
    table = pd.DataFrame(data)
    table.attrs[ROWS_ARE_WEIGHTS] = True
    return stamp(table, mox)


def _holder(weight: Weight, modules: Mapping[KeyPath, list[Expr]], mox: Mox) -> Expr:
    """Returns the first call of the weight's own module that holds it, or else the root."""
    calls = modules[home_of(weight, modules)]
    return next((node for node in calls if any(each.identity == weight.identity for each in node.weights)), mox)


def _row(weight: Weight, array: Any) -> dict[str, Any]:
    """Returns a weight's columns. `array` is None where only the trace is known."""
    if is_tracer(array):
        raise YaxError("`weight_table` reads real values. Call it outside `jit`, `grad` and `vmap`.")
    value = weight.symbol.value if array is None else array
    size, sharding = math.prod(shape_of(value)), weight.sharding
    actual = getattr(array, "sharding", None)
    # A tuple has the axis names from the weight's box. Those say more than a real sharding that names none.
    if array is not None and (isinstance(actual, jax.NamedSharding) or not isinstance(sharding, tuple)):
        sharding = actual
    row: dict[str, Any] = {
        "path": path_text(weight.path),
        "collection": weight.collection,
        "shape": shape_of(value),
        "dtype": dtype_of(value),
        "size": size,
        "bytes": size * value.dtype.itemsize,
        "sharding": None if sharding is None else placement(sharding),
    }
    if array is not None and not isinstance(array, jax.ShapeDtypeStruct) and (found := figures(array[...])):
        row |= found | {"norm": math.sqrt(size) * math.hypot(found["mean"], found["std"])}
        if found["infs"] and not found["nans"]:
            row["norm"] = math.inf
    return row


def placement(sharding: Any) -> str:
    """Returns where an array lies: on a device, as in `cpu:0`, or split over axes, as in `P('data', None)`."""
    spec = getattr(sharding, "spec", sharding)
    if isinstance(spec, tuple | jax.P):
        return f"P({', '.join(map(repr, spec))})"
    if isinstance(sharding, jax.sharding.Sharding) and sharding.num_devices == 1:
        device: Any = next(iter(sharding.device_set))
        return f"{device.platform}:{device.id}"
    return str(sharding)
