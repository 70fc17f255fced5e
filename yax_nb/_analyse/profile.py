"""`profile`: measured kernel time, by module and phase.

Each call of a module is traced under a named scope of ours, which XLA keeps in the `op_name` of its instructions. The
profiler gives a time for each instruction, and `Listing` leads from there to the scope, and so to the node.
"""

import bisect
import tempfile
import uuid
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from yax_nb._analyse.calls import prepare_concrete
from yax_nb._analyse.compiled.listing import Listing, origin_of
from yax_nb._analyse.compiled.program import Owners
from yax_nb._errors import YaxError
from yax_nb._query.tables.stamps import stamp
from yax_nb._trace.folding.spans import counterparts
from yax_nb._trace.recording import Recording, recording_of
from yax_nb._tree.costs import is_container
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, preorder
from yax_nb._tree.reading import is_module_or_scope
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import path_text

if TYPE_CHECKING:
    import pandas as pd

UNATTRIBUTED = "(unattributed)"
_KEEP_KERNELS_APART: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": "",  # kernels that are launched as one CUDA graph lose their names
    "xla_gpu_dot_merger_threshold_mb": 0,  # one product for query, key and value would count for one of them
}

Row = tuple[Expr, str]  # a module or the root, and a phase


@takes_results
def profile(mox: Mox, *, repeats: int = 3) -> Callable[..., "pd.DataFrame"]:
    """As `jax.profiler.trace`, but a table: where the compiled, fused program spends its time.

    Returns a function that takes the model's arguments and gives a row for each module call and phase,
    slowest first. `time` is in seconds, the mean of `repeats` runs. Like `flops` it leaves out the modules
    inside, so with the last row, of unattributed kernels, it adds up to the whole. For a training step, trace
    the step.

    >>> times = yax.profile(mox)(variables, x)
    >>> sorted(times[times.type == "Dense"].path)
    ['layers_0', 'layers_2']
    """
    recording_of(mox)
    if not isinstance(repeats, int) or repeats < 1:
        raise YaxError(f"`repeats` is the number of measured runs, 1 or more, not {repeats!r}.")

    def profiled(*args: Any, **kwargs: Any) -> "pd.DataFrame":
        recording, arrays, _ = prepare_concrete("profile", mox, args, kwargs)
        compiled = _compile(recording, arrays)
        listing = Listing(compiled.as_text())
        measured = measure(lambda: compiled(recording.body.consts, *arrays), repeats, listing)
        if listing.computes and measured.keys().isdisjoint(listing.instructions):
            raise YaxError(
                "The profiler's trace holds no kernel of this program, so there are no times to give. Either it "
                f"cannot reach the {jax.default_backend().upper()} (on a GPU it needs CUPTI), or its trace has a "
                "layout that `profile` does not know. To see the trace itself, run the model inside "
                "`with jax.profiler.trace('trace'):` and open that folder in XProf."
            )
        owners = {phase: Owners(recording.mox, phase) for phase in ("forward", "backward")}
        times: dict[Row | None, float] = defaultdict(float)
        for kernel, nanoseconds in measured.items():
            frames, phase = origin_of(listing.scopes(kernel), recording.frames)
            times[(owners[phase].of(frames), phase) if frames else None] += nanoseconds / repeats / 1e9
        return _table(times, recording, mox)

    return profiled


def _compile(recording: Recording, arrays: Sequence[Any]) -> Any:
    """Compiles the recording with its scopes, and with options that keep each kernel's origin known."""

    def program(consts: Any, *arrays: Any) -> Any:
        return jax.core.eval_jaxpr(recording.body.jaxpr, consts, *arrays)

    # JAX's cache on disk ignores scopes, and would hand back a program with those of another trace.
    program.__name__ = f"yax_{uuid.uuid4().hex}"
    return jax.jit(program).lower(recording.body.consts, *arrays).compile(_KEEP_KERNELS_APART)


def _own_flops(root: Expr) -> dict[Row, int | None]:
    """Returns each row's FLOPs, less those of the modules inside it. None stands for an unknown number."""
    flops: dict[Row, int | None] = {}
    for node in preorder([root], lambda each: each.children if is_container(each) else ()):
        owner = next(each for each in (node, *node._ancestry[::-1]) if is_module_or_scope(each))
        row = owner, node._setting.phase
        own, before = 0 if is_container(node) else node._costs.flops, flops.get(row, 0)
        # Which branch of a cond ran is not known here.
        is_unknown = own is None or before is None or (own and "cond" in node._setting.transforms)
        flops[row] = None if is_unknown else (before or 0) + (own or 0)
    return flops


def _table(times: dict[Row | None, float], recording: Recording, mox: Mox) -> "pd.DataFrame":
    """Builds the result. In `times`, the key None has the kernels that belong to no row."""
    import pandas as pd

    flops, twin_of = _own_flops(recording.mox), counterparts(recording.mox, mox)
    records: list[tuple[Any, ...]] = []
    for row in sorted(dict.fromkeys([*flops, *filter(None, times)]), key=lambda row: -times.get(row, 0)):
        node, phase = row
        path, twin = path_text(node._setting.path), twin_of(node)
        kind = kind_of(node) if node.parent else None
        records.append((path, kind, node.name, phase, times.get(row, 0.0), flops.get(row), twin.xpath if twin else ""))
    records.append((UNATTRIBUTED, None, None, None, times.get(None, 0.0), None, ""))
    table = pd.DataFrame(records, columns=["path", "type", "name", "phase", "time", "flops", "xpath"])
    table["flops"] = table["flops"].astype("float64")
    table.insert(5, "share", table["time"] / (table["time"].sum() or 1))
    table.insert(7, "flops_per_s", table["flops"] / table["time"].where(table["time"] > 0))
    return stamp(table, mox)


def measure(run: Callable[[], Any], repeats: int, listing: Listing) -> Counter[str]:
    """Returns nanoseconds by instruction, summed over the repeats and over this process's devices."""
    # The first run warms up, and is not measured.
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
    by_device: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}  # True for an accelerator
    with warnings.catch_warnings():
        # jaxlib's iterators raise this, and abort the process if warnings are errors.
        warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
        for plane in data.planes:
            read = _by_line if plane.name.startswith("/device:TPU") else _by_notes
            for name, nanoseconds in read(plane, listing.name):
                if not listing.is_container(name):
                    by_device[plane.name.startswith("/device:")][name] += nanoseconds
    return by_device[True] if by_device[True] or is_accelerated else by_device[False]


def _by_notes(plane: Any, module: str) -> Iterator[tuple[str, int]]:
    """Yields each kernel's instruction and nanoseconds on a CPU or GPU, where its event notes the instruction."""
    for event in (event for line in plane.lines for event in line.events):
        notes = dict(event.stats)
        if notes.get("hlo_op") and notes.get("hlo_module") == module:
            yield notes["hlo_op"], event.duration_ns


def _by_line(plane: Any, module: str) -> Iterator[tuple[str, int]]:
    """Yields each kernel's instruction and nanoseconds on a TPU.

    There an event's name is its HLO text, and its module is the one that runs at that time on another line.
    """
    lines = {line.name: line.events for line in plane.lines}
    runs = sorted(
        (run.start_ns, run.end_ns) for run in lines.get("XLA Modules", ()) if run.name.split("(")[0] == module
    )
    # What is on "Async XLA Ops" overlaps these, and the wait for it is among them.
    for event in lines.get("XLA Ops", ()):
        at = bisect.bisect_right(runs, event.start_ns, key=lambda run: run[0])
        if at and event.start_ns < runs[at - 1][1]:
            yield event.name.partition(" = ")[0].removeprefix("ROOT ").lstrip("%"), event.duration_ns
