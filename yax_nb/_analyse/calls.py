"""What every analysis does with a call: find its recording, and the user's nodes in that.

The user selects nodes in one Mox, but may then pass arguments of other shapes. Those get a recording of their own, with
another tree. So an analysis calls `prepare` for the recording, and `find_again` for the nodes' twins in it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from yax_nb._errors import YaxError
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.pytrees import Skeleton, is_array, is_tracer
from yax_nb._query.selection import chosen
from yax_nb._trace.folding.spans import counterparts
from yax_nb._trace.recording import Recording, recording_of
from yax_nb._trace.traces import require_values, traces_of
from yax_nb._tree.nodes import Expr, Mox

Grads = bool | Callable[[Any], Any]  # True for a scalar output, or a function from the output to a scalar


class PreparedCall(NamedTuple):
    """Holds the recording that fits a call's arguments, and those arguments taken apart."""

    recording: Recording
    arrays: list[Any]  # one for each input of the jaxpr
    objects: list[Any]  # what `Recording.finish` updates with the new state


def prepare(mox: Mox, args: Args, kwargs: Kwargs) -> PreparedCall:
    """Returns the recording for these arguments, which it traces if need be."""
    call = PreparedCall(*traces_of(mox).prepare(args, kwargs))
    require_values(call.arrays, call.recording.signature)
    return call


def prepare_concrete(name: str, mox: Mox, args: Args, kwargs: Kwargs) -> PreparedCall:
    """As `prepare`, but refuses tracers. `name` is that of the analysis, for the error."""
    call = prepare(mox, args, kwargs)
    if any(map(is_tracer, [*call.arrays, *call.recording.body.consts])):
        raise YaxError(f"`{name}` runs the model itself, on real values. Call it outside `jit`, `grad` and `vmap`.")
    return call


def matches(selection: Any, mox: Mox) -> tuple[Expr, ...]:
    """Returns the selected nodes, after checking that `mox` is a whole trace."""
    recording_of(mox)
    return chosen(selection, mox)


def find_again(nodes: Sequence[Expr], mox: Mox, recording: Recording) -> list[Expr]:
    """Returns the twin in `recording` of each of these nodes of `mox`, and raises if one has none."""
    twins = list(map(counterparts(mox, recording.mox), nodes))
    for node, twin in zip(nodes, twins):
        if twin is None:
            raise YaxError(
                f"With these arguments the model runs other code, where {node.xpath} is missing or occurs "
                "another number of times. Trace this call with `make_mox`, and select in that Mox."
            )
    return [twin for twin in twins if twin]


def devices_of(arrays: Sequence[Any]) -> frozenset[Any]:
    """Returns the devices that these arrays lie on, or else the first local one."""
    placed = (array for array in arrays if isinstance(array, jax.Array) and not is_tracer(array))
    return frozenset(device for array in placed for device in array.devices()) or frozenset(jax.local_devices()[:1])


def free_bytes(devices: frozenset[Any]) -> int:
    """Estimates the free memory of these devices together, as if each had as little as the fullest."""
    import psutil

    local = [device.memory_stats() for device in devices if device.process_index == jax.process_index()]
    if not local or not all(usage and "bytes_limit" in usage for usage in local):  # as on the CPU
        return psutil.virtual_memory().available * len({device.process_index for device in devices})
    return min(usage["bytes_limit"] - usage["bytes_in_use"] for usage in local) * len(devices)


def is_inexact(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jnp.inexact)


def is_ref(value: Any) -> bool:
    return isinstance(value, jax.Ref)


def with_new_refs(arrays: Sequence[Any]) -> list[Any]:
    """Returns the arrays with each `jax.Ref` copied, so that a run leaves the user's refs as they are."""
    return [jax.new_ref(array[...]) if is_ref(array) else array for array in arrays]


def check_grads(grads: Any) -> None:
    if not isinstance(grads, bool) and not callable(grads):
        raise YaxError(
            f"`grads` is False, True or a function from the output to a scalar, not {type(grads).__name__}. "
            "For example: `grads=lambda logits: logits.mean()`."
        )


def objective(grads: Grads, output: Any) -> Any:
    """Returns the scalar to differentiate, and raises if `grads` does not lead to one."""
    value = output if isinstance(grads, bool) else grads(output)
    if is_array(value) and not value.shape and jax.dtypes.issubdtype(value.dtype, jnp.floating):
        return value
    if grads is True:
        raise YaxError(
            f"`grads=True` needs a real scalar output, but the model returns {Skeleton.of(value)}. Pass a "
            "function from the output to a scalar, such as `grads=lambda out: out.sum()`, or trace the loss."
        )
    raise YaxError(
        f"The function given as `grads` must return one real scalar, but it returns {Skeleton.of(value)}. "
        "End it with `.sum()` or `.mean()`."
    )
