"""Measures the kernels of a compiled program with JAX's profiler."""

import bisect
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from yax_nb._analyse.compiled.listing import Listing


def measure(run: Callable[[], Any], repeats: int, listing: Listing) -> Counter[str]:
    """Nanoseconds by instruction, summed over the repeats and over this process's devices."""
    results = jax.tree.leaves(jax.block_until_ready(run()))
    is_accelerated = any(device.platform != "cpu" for result in results for device in result.devices())
    del results
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(repeats):
                jax.block_until_ready(run())
        (file,) = Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_serialized_xspace(file.read_bytes())
    # With an accelerator, the host's plane only shows the launches.
    by_plane: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
    with warnings.catch_warnings():
        # jaxlib's iterators raise this, and abort the process if warnings are errors.
        warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
        for plane in data.planes:
            read = _by_line if plane.name.startswith("/device:TPU") else _by_notes
            for name, nanoseconds in read(plane, listing.name):
                if not listing.is_container(name):
                    by_plane[plane.name.startswith("/device:")][name] += nanoseconds
    return by_plane[True] if by_plane[True] or is_accelerated else by_plane[False]


def _by_notes(plane: Any, module: str) -> Iterator[tuple[str, int]]:
    """On a CPU or GPU, a kernel's event notes its instruction and its module."""
    for event in (event for line in plane.lines for event in line.events):
        notes = dict(event.stats)
        if notes.get("hlo_op") and notes.get("hlo_module") == module:
            yield notes["hlo_op"], event.duration_ns


def _by_line(plane: Any, module: str) -> Iterator[tuple[str, int]]:
    """On a TPU, an event's name is its HLO text, and its module is the one that runs then on another line."""
    lines = {line.name: line.events for line in plane.lines}
    runs = sorted(
        (run.start_ns, run.end_ns) for run in lines.get("XLA Modules", ()) if run.name.split("(")[0] == module
    )
    # What is on "Async XLA Ops" overlaps these, and the wait for it is among them.
    for event in lines.get("XLA Ops", ()):
        at = bisect.bisect_right(runs, event.start_ns, key=lambda run: run[0])
        if at and event.start_ns < runs[at - 1][1]:
            yield event.name.partition(" = ")[0].removeprefix("ROOT ").lstrip("%"), event.duration_ns
