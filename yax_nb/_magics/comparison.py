"""Compiles and runs the edited and the original model, and measures both."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from yax_nb._errors import YaxError
from yax_nb._magics.subject import Call
from yax_nb._trace import compat
from yax_nb._trace.pytrees import is_array
from yax_nb._tree.nodes import Mox, program_of
from yax_nb._tree.symbols import describe

STAGES = 3
TIME_BUDGET = 0.5  # seconds of repeated runs, after the least number
MIN_ROUNDS, MAX_ROUNDS = 3, 100
SLOW = 2.0  # seconds; runs this long vary little, and one round is enough


class Run:
    """One model, compiled over its arrays alone: static arguments stay static and nothing is written back."""

    def __init__(self, mox: Mox, call: Call) -> None:
        recording, arrays, _ = program_of(mox).program.prepare(*call)
        self.recording = recording
        # Moved once, so that no time goes to transfers. What is on a device stays where it is.
        self.inputs = jax.tree.map(_on_device, (list(recording.body.consts), *arrays))
        self.output: Any = None
        self.peak_memory: int | None = None
        self.devices: set[Any] = set()
        self.times: list[float] = []
        self.has_run = self.is_out_of_memory = False

    def start(self) -> None:
        try:
            self.compiled = compat.jitted(self.recording.plain).lower(*self.inputs).compile()
            if (sizes := self.compiled.memory_analysis()) is not None:
                held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
                self.peak_memory = held - sizes.alias_size_in_bytes
            results = jax.block_until_ready(self.compiled(*self.inputs))
        except jax.errors.JaxRuntimeError as error:
            self._note_out_of_memory(error)
        else:
            self.has_run = True
            self.devices = {d for result in results if isinstance(result, jax.Array) for d in result.devices()}
            self.output = self.recording.finish(results)

    def time_once(self) -> None:
        try:
            start = perf_counter()
            jax.block_until_ready(self.compiled(*self.inputs))
            self.times.append(perf_counter() - start)
        except jax.errors.JaxRuntimeError as error:
            self._note_out_of_memory(error)

    def _note_out_of_memory(self, error: Exception) -> None:
        if "RESOURCE_EXHAUSTED" not in str(error) and "out of memory" not in str(error).lower():
            raise error
        self.is_out_of_memory = True

    @property
    def time(self) -> float | None:
        # As `timeit` advises: whatever else the machine does can only add to it.
        return min(self.times, default=None)

    @property
    def time_noise(self) -> float:
        return statistics.median(self.times) - min(self.times) if self.times else 0.0


def _on_device(array: Any) -> Any:
    if isinstance(array, jax.Ref):  # the function may close over one of the user's
        return jax.new_ref(array[...])
    return array if isinstance(array, jax.Array) else jnp.asarray(array)


def run_both(before: Run, after: Run, begin: Callable[[str], None]) -> None:
    begin("compiling the edited model")
    after.start()
    if after.is_out_of_memory:
        raise YaxError(
            "The edited model ran out of memory. Give `%%yax` a call with a smaller batch, or add `--no-run`."
        )
    begin("compiling the original")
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


def describe_devices(devices: Iterable[Any]) -> str:
    """`cpu`, `gpu (NVIDIA H100)` or `8 x cpu`."""
    kinds = Counter(
        device.platform + ("" if device.device_kind == device.platform else f" ({device.device_kind})")
        for device in devices or jnp.zeros(()).devices()
    )
    return ", ".join(kind if number == 1 else f"{number} × {kind}" for kind, number in kinds.items())


class Difference(NamedTuple):
    """How two outputs differ, over the arrays that both have in the same place and shape."""

    largest: float | None  # None if there are no such arrays
    scale: float  # the largest finite magnitude in the original's array where `largest` is
    place: str
    spoiled: int  # elements that were finite and no longer are
    mismatches: tuple[str, ...]  # what changed shape or dtype, came or went


def compare(baseline: Any, output: Any) -> Difference:
    old, new = _by_place(baseline), _by_place(output)
    worst, spoiled, mismatches = Difference(None, 0.0, "", 0, ()), 0, []
    for place in {**old, **new}:
        one, other = old.get(place, _ABSENT), new.get(place, _ABSENT)
        if _describe(one) != _describe(other):
            mismatches.append(f"{place} {_describe(one)} → {_describe(other)}".strip())
        if _has_values(one) and _has_values(other) and one.shape == other.shape and _is_key(one) == _is_key(other):
            gap, scale, count = jax.device_get(_gap(one, other))
            spoiled += int(count)
            if worst.largest is None or gap > worst.largest:
                worst = worst._replace(largest=float(gap), scale=float(scale), place=place)
        elif not _count_not_finite(one):
            spoiled += _count_not_finite(other)
    return worst._replace(spoiled=spoiled, mismatches=tuple(mismatches))


_ABSENT = object()


def _by_place(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _describe(leaf: Any) -> str:
    if is_array(leaf):
        return describe(leaf)
    if leaf is _ABSENT:
        return "absent"
    return repr(leaf)[:40] if isinstance(leaf, int | float | str) else type(leaf).__name__


def _has_values(leaf: Any) -> bool:
    return is_array(leaf) and leaf.dtype != jax.dtypes.float0


def _count_not_finite(leaf: Any) -> int:
    return int(jnp.sum(~jnp.isfinite(leaf))) if _has_values(leaf) and not _is_key(leaf) else 0


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


@jax.jit
def _gap(one: jax.Array, other: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Reduced on the device, so that a sharded output is never gathered."""
    if _is_key(one):
        one, other = jax.random.key_data(one), jax.random.key_data(other)
    with jax.numpy_dtype_promotion("standard"):
        a, b = (x.astype(jnp.float32 if x.itemsize < 4 else jnp.result_type(x, 1.0)) for x in (one, other))
        gap = jnp.where((a == b) | (jnp.isnan(a) & jnp.isnan(b)), 0, jnp.abs(a - b))
        if not any(jnp.issubdtype(x.dtype, jnp.inexact) for x in (one, other)):
            gap = jnp.maximum(gap, one != other)  # large integers that round to the same float
    finite = jnp.isfinite(a)
    largest = jnp.max(jnp.where(jnp.isnan(gap), jnp.inf, gap), initial=0)
    return largest, jnp.max(jnp.where(finite, jnp.abs(a), 0), initial=0), jnp.sum(finite & ~jnp.isfinite(b))
