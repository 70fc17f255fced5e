"""Measures the kernels of a compiled program, and finds the named scopes that each one came from."""

import bisect
import re
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from yax_nb._tree.dataflow import nearest_first

_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = .*? ([a-z][\w-]*)\((.*)")
_OP_NAME = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')
_CALLED = re.compile(r"(?:calls|body|condition|to_apply|\w+_computation)=%?([\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")
_CONTAINERS = ("while", "conditional", "call")  # their events span those of their bodies
_IDLE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "copy")  # these may run no kernel
_HEAVY = ("dot", "convolution", "ragged-dot")


class _Instruction(NamedTuple):
    opcode: str
    scopes: str
    operands: list[str]
    called: list[str]
    computation: str


class Listing:
    """The instructions of an optimised HLO module. `is_known` tells whether an `op_name` is of any use."""

    def __init__(self, text: str, is_known: Callable[[str], bool]) -> None:
        self.name = text.split(maxsplit=2)[1].rstrip(",")
        self._instructions: dict[str, _Instruction] = {}
        self._members: dict[str, list[str]] = defaultdict(list)
        self._users: dict[str, list[str]] = defaultdict(list)
        self._callers: dict[str, str] = {}
        computation = ""
        for line in text.splitlines():
            if found := _INSTRUCTION.match(line):
                name, opcode, rest = found.groups()
                scopes = "".join(filter(is_known, _OP_NAME.findall(rest)[:1]))
                operands, called = _NAME.findall(rest.partition(")")[0]), _CALLED.findall(rest)
                self._instructions[name] = _Instruction(opcode, scopes, operands, called, computation)
                self._members[computation].append(name)
                self._callers.update(dict.fromkeys(called, name))
                for operand in operands:
                    self._users[operand].append(name)
            elif found := _COMPUTATION.match(line):
                computation = found[1]

    @property
    def computes(self) -> bool:
        return any(instruction.opcode not in _IDLE for instruction in self._instructions.values())

    def has(self, name: str) -> bool:
        return name in self._instructions

    def is_container(self, name: str) -> bool:
        return name in self._instructions and self._instructions[name].opcode in _CONTAINERS

    def scopes(self, name: str) -> str:
        """The `op_name` that answers for a kernel, or "". One that XLA added goes to its nearest user."""
        if name not in self._instructions:
            return ""
        for each in nearest_first([name], self._users.__getitem__):
            if scopes := self._own_scopes(each):
                return scopes
        instruction = self._instructions[name]
        made = filter(None, (self._own_scopes(each) for each in instruction.operands))
        return next(made, "") or self.scopes(self._callers.get(instruction.computation, ""))

    def _own_scopes(self, name: str) -> str:
        """A fusion counts as its matmul or convolution if it has one, and otherwise as its result."""
        instruction = self._instructions[name]
        fused = [each for each in self._fused(instruction) if each.scopes][::-1]
        heavy = (each.scopes for each in fused if each.opcode in _HEAVY)
        return next(heavy, "") or instruction.scopes or next((each.scopes for each in fused), "")

    def _fused(self, instruction: _Instruction) -> Iterator[_Instruction]:
        for computation in instruction.called if instruction.opcode == "fusion" else ():
            for name in self._members[computation]:
                yield from self._fused(self._instructions[name])
                yield self._instructions[name]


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
