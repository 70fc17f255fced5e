"""`sweep`: one edit at a time, and what each does to a metric.

A `sub` for each row would trace and compile each time. So `switchboard` makes one edit that puts every match behind a
dial, an extra argument with an element for each iteration and position. A row is a run with one element on. For an
estimate the dials are floats that stay 0, and the gradient by them gives all rows at once.
"""

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from yax_nb._analyse.calls import (
    devices_of,
    find_again,
    free_bytes,
    is_ref,
    matches,
    prepare,
    prepare_concrete,
    with_new_refs,
)
from yax_nb._analyse.sweep.metrics import Measured, SweepValues, measured, parts_of
from yax_nb._analyse.sweep.resuming import Resumable
from yax_nb._edit.gating import gates
from yax_nb._edit.gating.switchboard import dial_shape, switchboard
from yax_nb._edit.records import Recipe
from yax_nb._errors import YaxError, warn
from yax_nb._query.selection import Selection
from yax_nb._trace.folding.spans import span_of
from yax_nb._trace.recording import Recording
from yax_nb._trace.traces import CACHE_SIZE
from yax_nb._tree.naming import ATTENTION_AXES, is_attention
from yax_nb._tree.nodes import Expr, Mox, has_backward_pass
from yax_nb._tree.results import takes_results

if TYPE_CHECKING:
    import pandas as pd

_KEPT_SHARE = 16  # what is kept so as to skip earlier layers may take one part in so many of the free memory
_MOST_PASSES = 256  # of an estimate, unless it has more rows than that
_NOT_TRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class _SwitchboardCall(NamedTuple):
    """Holds a call of the switchboard, with all dials off."""

    recording: Recording
    consts: list[Any]
    arrays: list[Any]
    slots: tuple[int, ...]  # where the dials are among the arrays

    @property
    def edits(self) -> list[tuple[int, tuple[int, ...]]]:
        """Lists the edits, one for each row. Each is the number of a match, and an index into its dial."""
        return [(match, at) for match, slot in enumerate(self.slots) for at in np.ndindex(self.arrays[slot].shape)]


@takes_results
def sweep(
    selection: Selection,
    repl: Recipe | Expr | Callable[..., Any],
    mox: Mox,
    metric: Callable[[Any], Any],
    *,
    over: int | str | Sequence[int | str] | None = None,
    estimate: bool = False,
) -> Callable[..., "pd.DataFrame"]:
    """As `sub` in a loop, on each match and each scanned layer alone, but with one compilation for all.

    Returns a function that takes the model's arguments and gives a row for each edit: `metric(output)`, and
    its `change` from the unedited model's, largest first. `attrs["baseline"]` holds that one. `metric` is any
    Python function that returns a number, an array, or a dict of those. A mutable model's state stays as it was.

    `over` is an axis of the node's output, or several: each index along it is edited alone, and has a row with
    its `position`. A grouped attention's axes have names too, such as "head". With `estimate`, each change is the
    first-order one, and a backward pass gives them all.

    >>> ranking = yax.sweep("//Dense", yax.patch(0), mox, jnp.linalg.norm)(variables, x)
    >>> sorted(ranking.path)
    ['layers_0', 'layers_2']
    >>> neurons = yax.sweep("//relu", yax.patch(0), mox, jnp.sum, over=-1, estimate=True)(variables, x)
    >>> sorted(neurons.position)
    [0, 1, 2, 3, 4, 5, 6, 7]
    """
    nodes = matches(selection, mox)
    axes = _axes(over, nodes)
    if not callable(metric):
        raise YaxError(f"`metric` is a function from the model's output to a number, not {metric!r}.")
    if not isinstance(estimate, bool):
        raise YaxError(f"`estimate` is True or False, not {estimate!r}.")
    if estimate:
        _require_differentiable(nodes, mox)
    dtype = np.float32 if estimate else np.bool_
    board = switchboard(nodes, repl, mox, axes, dtype)
    resumable = functools.lru_cache(CACHE_SIZE)(_resumable)
    first_order = functools.lru_cache(CACHE_SIZE)(lambda *key: jax.jit(functools.partial(_first_order, metric, *key)))

    def swept(*args: Any, **kwargs: Any) -> "pd.DataFrame":
        from yax_nb._analyse.sweep.ranking import SweepRow, ranking

        # Scans and swept axes may have other lengths in this call.
        twins = find_again(nodes, mox, prepare(mox, args, kwargs).recording)
        dials: list[Any] = [np.zeros(dial_shape(twin, axes), dtype) for twin in twins]
        recording, arrays, _ = prepare_concrete("sweep", board, (*args, dials), kwargs)
        places = {id(array): slot for slot, array in enumerate(arrays)}
        slots = tuple(places[id(dial)] for dial in dials)
        call = _SwitchboardCall(recording, _placed(recording.body.consts), _placed(arrays), slots)
        if estimate:
            found = _estimate(call, first_order(recording, slots))
        else:
            found = _run_each(call, metric, resumable(recording, slots, devices_of([*call.consts, *call.arrays])))
        rows = [
            SweepRow(nodes[match], iteration if gates.is_scanned(nodes[match]) else None, tuple(position))
            for match, (iteration, *position) in call.edits
        ]
        return ranking(rows, found, mox, axes if isinstance(over, tuple | list | None) else axes[0], estimate)

    return swept


def _placed(arrays: Sequence[Any]) -> list[Any]:
    """Puts the arrays on a device once, so that no run has to copy them again."""
    return [array if is_ref(array) else jax.device_put(array) for array in arrays]


def _axes(over: Any, nodes: Sequence[Expr]) -> tuple[int, ...]:
    """Checks `over`, and returns it as a tuple of axis numbers."""
    given = () if over is None else over if isinstance(over, tuple | list) else (over,)
    for name in (axis for axis in given if isinstance(axis, str)):
        if name.lower() not in ATTENTION_AXES or not all(map(is_attention, nodes)):
            raise YaxError(
                f"Only an attention's axes have names: {', '.join(ATTENTION_AXES)}. Select `//attention` after "
                f'`yax.group("attention", mox)`, or give the axis by its number in place of {name!r}.'
            )
    given = [ATTENTION_AXES[axis.lower()] if isinstance(axis, str) else axis for axis in given]
    if not all(isinstance(axis, int | np.integer) and not isinstance(axis, bool) for axis in given):
        raise YaxError(f"`over` is an axis of the node's output, or a tuple of axes, as in `over=2`. Got {over!r}.")
    return tuple(map(operator.index, given))


def _require_differentiable(nodes: Sequence[Expr], mox: Mox) -> None:
    if has_backward_pass(mox):
        raise YaxError(
            "This Mox holds a backward pass, and an estimate would miss what an edit does to that. Leave "
            "out `estimate`, or trace the function that is differentiated."
        )
    if node := next((node for node in nodes if span_of(node).context.is_differentiated), None):
        raise YaxError(
            f"The model differentiates {node.xpath}, and an estimate would miss what an edit does to that. Leave out "
            "`estimate`."
        )
    if node := next((node for node in nodes if "while" in node._setting.transforms), None):
        raise YaxError(f"{node.xpath} is inside a `while` loop, which has no backward pass. Leave out `estimate`.")


def _resumable(recording: Recording, slots: tuple[int, ...], devices: frozenset[Any]) -> Resumable:
    # On several devices, what is kept would be sharded as the compiler sees fit, which is not known beforehand.
    return Resumable(recording.plain, slots, -1 if len(devices) > 1 else free_bytes(devices) // _KEPT_SHARE)


def _run_each(call: _SwitchboardCall, metric: Callable[[Any], Any], program: Resumable) -> SweepValues:
    """Measures the unedited model, and then each edit with only its element of a dial on."""
    from tqdm.auto import tqdm

    values = []
    with tqdm(call.edits, desc="sweep", unit="edit", leave=False) as progress:
        results, resume = program.start(call.consts, call.arrays)
        baseline = measured(metric(call.recording.finish(results)))
        for match, at in progress:
            arrays, slot = list(call.arrays), call.slots[match]
            arrays[slot] = np.zeros(arrays[slot].shape, bool)
            arrays[slot][at] = True
            results = resume(arrays, program.stages[match])
            values.append(measured(metric(call.recording.finish(results)), like=baseline))
    shapes = {key: (len(values), *value.shape) for key, value in baseline.items()}
    rows = {key: np.reshape([each[key] for each in values], shape) for key, shape in shapes.items()}
    with np.errstate(invalid="ignore"):
        return SweepValues(baseline, rows, {key: rows[key] - baseline[key] for key in rows})


def _estimate(call: _SwitchboardCall, first_order: Callable[..., Any]) -> SweepValues:
    """Returns first-order values for all edits, from the compiled `_first_order`."""
    found = jax.device_get(first_order(*map(with_new_refs, (call.consts, call.arrays))))
    baseline, changes = ({key: np.array(part, np.float64) for key, part in each.items()} for each in found)
    if not any(change.any() for change in changes.values()):
        warn(
            "Every estimate is 0. Unless the edits change nothing, no gradient leads from `metric` to these "
            "nodes, as after `argmax` or at a minimum. Leave out `estimate`."
        )
    return SweepValues(baseline, {key: baseline[key] + change for key, change in changes.items()}, changes)


def _first_order(
    metric: Callable[[Any], Any], recording: Recording, slots: Sequence[int], consts: Any, arrays: Any
) -> tuple[Measured, Measured]:
    """Returns the baseline, and the metric's derivative by each element of each dial."""

    def measure(dials: Sequence[Any]) -> Measured:
        """Returns the metric as a differentiable function of the dials."""
        given = dict(enumerate(arrays)) | dict(zip(slots, dials))
        results = jax.core.eval_jaxpr(recording.plain, consts, *given.values())
        output = recording.finish(list(map(jnp.asarray, results)))
        try:
            parts = parts_of(metric(output))
        except _NOT_TRACEABLE as error:
            raise YaxError(
                "An estimate differentiates `metric`, so write that with `jax.numpy` and no `float`, or leave out "
                "`estimate`."
            ) from error
        if not all(jnp.issubdtype(jnp.result_type(part), jnp.floating) for part in parts.values()):
            raise YaxError("An estimate differentiates `metric`, so that must return floats. Leave out `estimate`.")
        return jax.tree.map(jnp.asarray, parts)

    dials = [arrays[slot] for slot in slots]
    baseline, pull_back = jax.vjp(measure, dials)
    flat, unravel = ravel_pytree(baseline)
    if flat.size > max(_MOST_PASSES, sum(dial.size for dial in dials)):
        raise YaxError(
            f"`metric` returns {flat.size:,} numbers, and an estimate takes a backward pass for each. Return fewer, "
            "or leave out `estimate`."
        )

    def effects(cotangent: Any) -> Any:
        return jnp.concatenate([each.ravel() for each in pull_back(unravel(cotangent))[0]])

    # Each number of the metric takes one backward pass.
    basis = jnp.eye(flat.size, dtype=flat.dtype)
    changes = effects(basis[0])[None] if flat.size == 1 else lax.map(effects, basis)
    pieces = jnp.split(changes, np.cumsum([part.size for part in baseline.values()])[:-1])
    return baseline, OrderedDict(
        (key, piece.T.reshape(-1, *part.shape)) for (key, part), piece in zip(baseline.items(), pieces)
    )
