"""`capture`: the values of chosen nodes, or their gradients."""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax

from yax_nb._analyse.calls import Grads, check_grads, find_again, matches, prepare
from yax_nb._analyse.taps import Tapped
from yax_nb._errors import YaxError
from yax_nb._frameworks.pytrees import is_tracer
from yax_nb._query.selection import Selection
from yax_nb._trace.recording import Recording
from yax_nb._trace.traces import CACHE_SIZE
from yax_nb._tree.nodes import Expr, Mox


def capture(
    selection: Selection, mox: Mox, *, reduce: Callable[[Any], Any] | None = None, grads: Grads = False
) -> Callable[..., tuple[Any, "OrderedDict[str, Any]"]]:
    """As `jax.debug.print`, but returns the outputs of any nodes, also inside `scan`, `remat` and `cond`.

    Returns a function that takes the model's arguments and gives `(output, values)`. `values` maps each
    node's `xpath` to its output, with a leading axis for each enclosing scan, and zeros in an untaken branch.

    `reduce` is applied to each array where it arises, in each iteration, and only its result is kept.
    With `grads` the values are gradients with respect to those outputs: of the model's scalar output if
    True, else of `grads(output)`.

    >>> output, values = yax.capture("//relu", mox)(variables, x)
    >>> [value.shape for value in values.values()]
    [(3, 8)]
    """
    nodes = matches(selection, mox)
    check_grads(grads)
    if reduce is not None and not callable(reduce):
        raise YaxError(f"`reduce` is a function of one array, such as `jnp.mean`, not {reduce!r}.")

    @functools.lru_cache(CACHE_SIZE)
    def build(recording: Recording) -> tuple[Tapped, Any]:
        tapped = Tapped(recording, find_again(nodes, mox, recording), reduce or _whole, grads)
        return tapped, jax.jit(tapped)

    def captured(*args: Any, **kwargs: Any) -> tuple[Any, "OrderedDict[str, Any]"]:
        recording, arrays, objects = prepare(mox, args, kwargs)
        tapped, run = build(recording)
        _require_room(nodes, run.eval_shape(recording.body.consts, arrays)[1], arrays)
        results, values = run(recording.body.consts, arrays)
        assembled = (site.assemble(found) for site, found in zip(tapped.sites, values))
        keyed = OrderedDict(zip((node.xpath for node in nodes), assembled))
        return recording.finish(results, objects), keyed

    return captured


def _whole(value: Any) -> Any:
    return value


def _require_room(nodes: Sequence[Expr], shapes: Sequence[Any], arrays: Sequence[Any]) -> None:
    sizes = [sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shape)) for shape in shapes]
    free = _free_bytes(arrays)
    if sum(sizes) > free:
        largest = max(range(len(sizes)), key=sizes.__getitem__)
        raise YaxError(
            f"These values take {sum(sizes) / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB of memory is "
            f"free. The largest is {nodes[largest].xpath}, with {sizes[largest] / 2**30:,.1f} GiB. Keep less "
            "of each with `reduce`, as in `reduce=lambda x: x.mean(axis=0)`, select fewer nodes, or use "
            "`stats`."
        )


def _free_bytes(arrays: Sequence[Any]) -> int:
    import psutil

    placed = (array for array in arrays if isinstance(array, jax.Array) and not is_tracer(array))
    devices = {device for array in placed for device in array.devices()} or set(jax.local_devices()[:1])
    local = [device.memory_stats() for device in devices if device.process_index == jax.process_index()]
    if not local or not all(usage and "bytes_limit" in usage for usage in local):  # as on the CPU
        return psutil.virtual_memory().available * len({device.process_index for device in devices})
    return min(usage["bytes_limit"] - usage["bytes_in_use"] for usage in local) * len(devices)
