"""`capture`: the values of chosen nodes, or their gradients.

`taps.py` does the work. This file checks the arguments, compiles once for each recording, and names the results.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax

from yax_nb._analyse.calls import Grads, check_grads, devices_of, find_again, free_bytes, matches, prepare
from yax_nb._analyse.values.taps import Tapped, Taps
from yax_nb._analyse.values.while_taps import Room, Stepped, cut_to_steps
from yax_nb._errors import YaxError
from yax_nb._query.selection import Selection
from yax_nb._trace.recording import Recording
from yax_nb._trace.traces import CACHE_SIZE
from yax_nb._tree.nodes import Expr, Mox
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import bytes_of


@takes_results
def capture(
    selection: Selection,
    mox: Mox,
    *,
    reduce: Callable[[Any], Any] | None = None,
    grads: Grads = False,
    inputs: bool = False,
    max_steps: int | None = None,
) -> Callable[..., tuple[Any, "OrderedDict[str, Any]"]]:
    """As `jax.debug.print`, but returns the outputs of any nodes, also inside `scan`, `while` and `cond`.

    Returns a function that takes the model's arguments and gives `(output, values)`. `values` maps each
    node's `xpath` to its output, with a leading axis for each enclosing scan, and zeros in an untaken branch.

    `reduce` is applied to each array where it arises, in each iteration, and only its result is kept.
    With `grads` the values are gradients with respect to those outputs: of the model's scalar output if
    True, else of `grads(output)`. With `inputs` each is a tuple of the node's arguments.

    Inside `while` a value has a leading axis over the steps that ran, or the first `max_steps` of them, and
    `values.steps` is how many ran. Under `jit`, `max_steps` is needed, and steps that did not run are NaN.

    >>> output, values = yax.capture("//relu", mox)(variables, x)
    >>> [value.shape for value in values.values()]
    [(3, 8)]
    """
    nodes = matches(selection, mox)
    check_grads(grads)
    if reduce is not None and not callable(reduce):
        raise YaxError(f"`reduce` is a function of one array, such as `jnp.mean`, not {reduce!r}.")
    if not isinstance(inputs, bool):
        raise YaxError(f"`inputs` is True or False, not {inputs!r}.")
    if inputs and grads:
        raise YaxError(
            "`inputs` does not go with `grads`. For the gradient of an argument, select the node that makes it."
        )
    room = Room(max_steps, first_guess=1)

    @functools.lru_cache(CACHE_SIZE)
    def build(recording: Recording, steps: int) -> tuple[Tapped, Any]:
        tapped = Tapped(recording, find_again(nodes, mox, recording), reduce or (lambda x: x), grads, steps, inputs)
        return tapped, jax.jit(tapped)

    def captured(*args: Any, **kwargs: Any) -> tuple[Any, "OrderedDict[str, Any]"]:
        recording, arrays, objects = prepare(mox, args, kwargs)

        def attempt(steps: int) -> tuple[Tapped, Taps]:
            tapped, run = build(recording, steps)
            _require_room(nodes, run.eval_shape(recording.body.consts, arrays).values, arrays)
            return tapped, run(recording.body.consts, arrays)

        tapped, taps = room.run(nodes, recording, attempt)
        assembled = (site.assemble(cut_to_steps(site, x, taps.steps)) for site, x in zip(tapped.sites, taps.values))
        keyed = OrderedDict(zip((node.xpath for node in nodes), assembled))
        output = recording.finish(taps.results, objects)
        return output, Stepped.of(keyed, tapped.sites, taps.steps) if taps.steps else keyed

    return captured


def _require_room(nodes: Sequence[Expr], shapes: Sequence[Any], arrays: Sequence[Any]) -> None:
    """Raises if values of these shapes would not fit in memory, before anything is run."""
    sizes = [sum(map(bytes_of, jax.tree.leaves(shape))) for shape in shapes]
    free = free_bytes(devices_of(arrays))
    if sum(sizes) > free:
        largest = max(range(len(sizes)), key=sizes.__getitem__)
        raise YaxError(
            f"These values take {sum(sizes) / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB of memory is "
            f"free. The largest is {nodes[largest].xpath}, with {sizes[largest] / 2**30:,.1f} GiB. Keep less "
            "of each with `reduce`, as in `reduce=lambda x: x.mean(axis=0)`, select fewer nodes or steps, or use "
            "`stats`."
        )
