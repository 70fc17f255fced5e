"""Compiles and runs the edited and the original model, and measures both.

Running out of memory is a finding here and no error: an edit is often made because the original does not fit.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from yax_nb._analyse.calls import Grads
from yax_nb._analyse.compiled.program import bytes_needed
from yax_nb._analyse.gradients import gradient_of, trained
from yax_nb._errors import YaxError
from yax_nb._frameworks.pytrees import is_array
from yax_nb._jaxpr import compat
from yax_nb._magics.following.core import CallArguments
from yax_nb._trace.traces import traces_of
from yax_nb._tree.nodes import Mox, has_backward_pass
from yax_nb._tree.symbols import describe, is_key, path_text

STAGES = 3  # how often `run_both` calls `begin`
TIME_BUDGET = 0.5  # seconds of repeated runs, after the least number
MIN_ROUNDS, MAX_ROUNDS = 3, 100
SLOW = 2.0  # seconds; runs this long vary little, and one round is enough


def is_out_of_memory(error: Exception) -> bool:
    """XLA has no class for it. Which one it raises depends on where the allocation failed."""
    text = str(error) if isinstance(error, RuntimeError | ValueError) else ""
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in text or "out of memory" in text.lower()


class Measured:
    """Compiles and times a Mox, or with `grads` its gradient. It writes nothing back to the arguments."""

    def __init__(self, mox: Mox, call: CallArguments, grads: Grads) -> None:
        self.recording, self.arrays, _ = traces_of(mox).prepare(*call)
        self.grads = grads
        if grads and has_backward_pass(mox):
            raise YaxError("This call has a backward pass of its own, which the report measures. Leave out `--grads`.")
        plain = self.recording.plain
        self.jitted = jax.jit(gradient_of(self.recording, plain, grads)) if grads else compat.jitted(plain)
        self.compile_time: float | None = None
        self.output: Any = None  # with `grads`: the gradients, by the path of their weight
        self.peak_memory: int | None = None
        self.devices: set[jax.Device] = set()
        self.times: list[float] = []
        self.has_run = self.is_out_of_memory = False

    def start(self) -> None:
        """Compiles the program and runs it once, for its output, its compile time and its memory."""
        with self._noting_out_of_memory():
            # Moved once, so that no time goes to transfers. What is on a device stays where it is.
            self.inputs = jax.tree.map(_on_device, (list(self.recording.body.consts), *self.arrays))
            start = perf_counter()
            self.compiled = self.jitted.lower(*self.inputs).compile()
            self.compile_time = perf_counter() - start
            if (sizes := self.compiled.memory_analysis()) is not None:
                self.peak_memory = bytes_needed(sizes)
            results = jax.block_until_ready(self.compiled(*self.inputs))
            self.devices = {
                d for result in jax.tree.leaves(results) if isinstance(result, jax.Array) for d in result.devices()
            }
            self.output = self._by_weight(results[1][0]) if self.grads else self.recording.finish(results)
            self.has_run = True

    def _by_weight(self, gradients: list[jax.Array]) -> dict[str, Any]:
        """Returns the gradients by their weights' paths, in the host's memory: the other model needs the device's."""
        # The program's inputs are its constants, which have no path, and then the arrays of the arguments.
        paths = [*[None] * len(self.recording.body.consts), *self.recording.signature.paths]
        own = {
            path_text(path[1:] or path): x for at, x in zip(trained(self.recording), gradients) if (path := paths[at])
        }
        return jax.device_get({path: x for path, x in own.items() if x.is_fully_addressable})

    def time_once(self) -> None:
        with self._noting_out_of_memory():
            start = perf_counter()
            jax.block_until_ready(self.compiled(*self.inputs))
            self.times.append(perf_counter() - start)

    @contextlib.contextmanager
    def _noting_out_of_memory(self) -> Iterator[None]:
        """Turns running out of memory into a flag, and frees the inputs for the other model."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.is_out_of_memory, self.inputs = True, ()


def _on_device(array: Any) -> Any:
    if isinstance(array, jax.Ref):  # the function may close over one of the user's
        return jax.new_ref(array[...])
    return array if isinstance(array, jax.Array) else jnp.asarray(array)


def run_both(before: Measured, after: Measured, begin: Callable[[str], None]) -> None:
    """Compiles both, and then times them until the budget is spent."""
    what = "gradient" if after.grads else "model"
    begin(f"compiling the edited {what}")
    after.start()
    begin(f"compiling the original {what}")
    before.start()
    begin("timing")
    start = perf_counter()
    has_effects = before.recording.plain.effects or after.recording.plain.effects  # it may print
    for rounds in range(1, (MIN_ROUNDS if has_effects else MAX_ROUNDS) + 1):
        # In turns, so that a busy or warming machine slows both alike.
        for run in (before, after):
            if not run.is_out_of_memory:
                run.time_once()
        spent = perf_counter() - start
        if spent > (TIME_BUDGET if rounds >= MIN_ROUNDS else 2 * SLOW):
            break


def describe_devices(devices: Iterable[jax.Device]) -> str:
    """Returns a text such as `cpu`, `gpu (NVIDIA H100)` or `8 x cpu`."""
    kinds = Counter(
        device.platform + ("" if device.device_kind == device.platform else f" ({device.device_kind})")
        for device in devices or jnp.zeros(()).devices()
    )
    return ", ".join(kind if number == 1 else f"{number} × {kind}" for kind, number in kinds.items())


class OutputDifference(NamedTuple):
    """How two outputs differ, over the arrays that both have in the same place and shape."""

    largest: float | None  # None if there are no such arrays; NaN if they agree only in having no finite value
    scale: float  # the largest finite magnitude in the original's array at `place`
    place: str  # where finite values differ most
    spoiled: int  # elements that were finite and no longer are
    mismatches: tuple[str, ...]  # what changed shape or dtype, came or went
    largest_finite: float | None = None  # as `largest`, over the elements that are finite in both
    not_finite: tuple[int, int] = (0, 0)  # elements of the whole original output, and of the edited one
    relative: float | None = None  # the norm of the difference over the original's, of the floats finite in both


def difference_of(before: Measured, after: Measured) -> OutputDifference | None:
    """Compares the outputs of two runs. Returns None if memory did not last for both and their comparison."""
    try:
        return compare(before.output, after.output) if before.has_run and after.has_run else None
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None


def gradient_difference(before: Measured, after: Measured) -> OutputDifference | None:
    """Compares the gradients by the weights that both models have in the same place and shape."""
    if not (before.has_run and after.has_run):
        return None
    both = [path for path, x in before.output.items() if path in after.output and after.output[path].shape == x.shape]
    before.output, after.output = ({path: run.output[path] for path in both} for run in (before, after))
    return difference_of(before, after)


def compare(baseline: Any, output: Any) -> OutputDifference:
    """Compares two pytrees leaf by leaf. They may differ in structure, shapes and dtypes."""
    old, new = _by_place(baseline), _by_place(output)
    worst, gaps, spoiled, mismatches = OutputDifference(None, 0.0, "", 0, ()), [], 0, []
    errors, norms = [], []  # for each float array, the norm of the difference and that of the original
    for place in {**old, **new}:
        one, other = old.get(place, _ABSENT), new.get(place, _ABSENT)
        if _describe(one) != _describe(other):
            mismatches.append(f"{place} {_describe(one)} → {_describe(other)}".strip())
        if _has_values(one) and _has_values(other) and one.shape == other.shape and is_key(one) == is_key(other):
            gap, finite_gap, scale, count, error, norm = jax.device_get(_gap(one, other))
            if not is_key(one) and jnp.issubdtype(one.dtype, jnp.inexact):
                errors.append(float(error) * float(max(finite_gap, 0)))
                norms.append(float(norm) * float(scale))
            gaps.append(float(gap))
            spoiled += int(count)
            if finite_gap >= 0 and (worst.largest_finite is None or finite_gap > worst.largest_finite):
                worst = worst._replace(largest_finite=float(finite_gap), scale=float(scale), place=place)
        # Arrays that cannot be compared by element still show whether NaNs are new.
        elif not _count_not_finite(one):
            spoiled += _count_not_finite(other)
    was, now = (sum(map(_count_not_finite, tree.values())) for tree in (old, new))
    largest = max(gaps, default=None)
    if largest == 0 and now and worst.largest_finite is None:
        largest = math.nan
    return worst._replace(
        largest=largest,
        spoiled=spoiled,
        mismatches=tuple(mismatches),
        not_finite=(was, now),
        relative=math.hypot(*errors) / math.hypot(*norms) if any(norms) else None,
    )


_ABSENT = object()  # stands for a leaf that only the other output has


def _by_place(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _describe(leaf: Any) -> str:
    """Returns a leaf as a mismatch shows it: an array by its type, and a number or a string by its value."""
    if is_array(leaf):
        return describe(leaf)
    if leaf is _ABSENT:
        return "absent"
    return repr(leaf)[:40] if isinstance(leaf, int | float | str) else type(leaf).__name__


def _has_values(leaf: Any) -> bool:
    return is_array(leaf) and leaf.dtype != jax.dtypes.float0


def _count_not_finite(leaf: Any) -> int:
    return int(jnp.sum(~jnp.isfinite(leaf))) if _has_values(leaf) and not is_key(leaf) else 0


@jax.jit
def _gap(one: jax.Array, other: jax.Array) -> tuple[jax.Array, ...]:
    """Compares two arrays of one shape on the device, so that a sharded output is never gathered.

    Returns six scalars:
    - the largest difference, which is infinite where only one has a NaN;
    - the largest difference where both are finite;
    - the largest finite magnitude in `one`;
    - the number of elements that are finite only in `one`;
    - the norm of the difference, in units of the second;
    - the norm of `one`, in units of the third. Both norms are over the elements that are finite in both.
    """
    if is_key(one):
        one, other = jax.random.key_data(one), jax.random.key_data(other)
    with jax.numpy_dtype_promotion("standard"):
        # Both become floats of at least 32 bits, so that the difference of small types is exact enough.
        a, b = (x.astype(jnp.float32 if x.itemsize < 4 else jnp.result_type(x, 1.0)) for x in (one, other))
        gap = jnp.where((a == b) | (jnp.isnan(a) & jnp.isnan(b)), 0, jnp.abs(a - b))
        if not any(jnp.issubdtype(x.dtype, jnp.inexact) for x in (one, other)):
            gap = jnp.maximum(gap, one != other)  # large integers that round to the same float
    finite = jnp.isfinite(a)
    largest = jnp.max(jnp.where(jnp.isnan(gap), jnp.inf, gap), initial=0)
    both = finite & jnp.isfinite(b)
    finite_gap = jnp.max(jnp.where(both, gap, -1), initial=-1)  # -1 if there is no such pair
    scale = jnp.max(jnp.where(finite, jnp.abs(a), 0), initial=0)
    # Each in units of its largest element, or the squares might overflow.
    error, norm = (
        jnp.sqrt(jnp.sum(jnp.where(both & (x > 0), x / unit, 0) ** 2))
        for x, unit in ((gap, finite_gap), (jnp.abs(a), scale))
    )
    return largest, finite_gap, scale, jnp.sum(finite & ~jnp.isfinite(b)), error, norm
