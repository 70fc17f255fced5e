"""Reads the text of a compiled program: its instructions in the order of their schedule, and where each came from.

JAX has no stable API for this, so a new XLA may break these patterns. An instruction looks like this:

    ROOT %add.1 = f32[3,8]{1,0} add(%dot.2, %broadcast.3), metadata={op_name="jit(f)/<our scopes>/add"}
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from yax_nb._jaxpr.markers import SCOPE_PREFIX
from yax_nb._trace.frames import Frame
from yax_nb._trace.tables import grouped
from yax_nb._tree.dataflow import nearest_first

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")
_OP_NAME = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')
_CALLED = re.compile(r"(?:calls|body|condition|to_apply|\w+_computations?)=(%[\w.-]+|\{[^}]*\})")
_NAME = re.compile(r"%([\w.-]+)")
_ARRAY = re.compile(r"(?:pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")
_TAG = re.compile(re.escape(SCOPE_PREFIX) + r"\d+")
CONTAINERS = ("while", "conditional", "call")  # they run the instructions of their bodies
_IDLE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "copy")  # these may run no kernel
_HEAVY = ("dot", "convolution", "ragged-dot")


class Instruction(NamedTuple):
    """Holds the parts of one line of HLO."""

    name: str
    opcode: str
    types: str  # of its result, as XLA writes them
    scopes: str  # its `op_name`, if that has a scope of ours
    operands: list[str]
    called: list[str]  # the computations that it runs
    computation: str  # the one that it is in
    text: str  # all that follows the opcode's bracket


class Listing:
    """Indexes the instructions of an optimised HLO module."""

    def __init__(self, text: str) -> None:
        self.name = text.split(maxsplit=2)[1].rstrip(",")
        self.instructions: dict[str, Instruction] = {}
        self.members: dict[str, list[Instruction]] = defaultdict(list)  # by computation
        self.roots: dict[str, Instruction] = {}  # by computation, the instruction that is its result
        self._callers: dict[str, str] = {}  # by computation, the instruction that runs it
        computation = self.entry = ""
        for line in text.splitlines():
            if found := _INSTRUCTION.match(line):
                is_root, name, types, opcode, rest = found.groups()
                scopes = "".join(filter(_TAG.search, _OP_NAME.findall(rest)[:1]))
                operands, called = _NAME.findall(rest.partition(")")[0]), _NAME.findall(" ".join(_CALLED.findall(rest)))
                self.instructions[name] = each = Instruction(
                    name, opcode, types, scopes, operands, called, computation, rest
                )
                self.members[computation].append(each)
                self._callers.update(dict.fromkeys(called, name))
                if is_root:
                    self.roots[computation] = each
            elif found := _COMPUTATION.match(line):
                computation = found[2]
                self.entry = computation if found[1] else self.entry
        self._users = grouped((operand, each.name) for each in self.instructions.values() for operand in each.operands)

    @property
    def computes(self) -> bool:
        """Tells whether the program must run any kernel."""
        return any(instruction.opcode not in _IDLE for instruction in self.instructions.values())

    def is_container(self, name: str) -> bool:
        return name in self.instructions and self.instructions[name].opcode in CONTAINERS

    def around(self, instruction: Instruction) -> Iterator[Instruction]:
        """Yields the loops and calls that it is in, the innermost first."""
        while instruction.computation in self._callers:
            yield (instruction := self.instructions[self._callers[instruction.computation]])

    def scopes(self, name: str) -> str:
        """Returns an instruction's `op_name`, which tells the module that it belongs to, or "".

        An instruction that XLA added has none. It takes its nearest user's, or an operand's, or its caller's.
        """
        if name not in self.instructions:
            return ""
        for each in nearest_first([name], self._users.__getitem__):
            if scopes := self._own_scopes(each):
                return scopes
        instruction = self.instructions[name]
        made = filter(None, (self._own_scopes(each) for each in instruction.operands))
        return next(made, "") or self.scopes(self._callers.get(instruction.computation, ""))

    def _own_scopes(self, name: str) -> str:
        """Returns an instruction's scopes. A fusion counts as its matmul or convolution, or else as its result."""
        instruction = self.instructions[name]
        fused = [each for each in self._fused(instruction) if each.scopes][::-1]
        heavy = (each.scopes for each in fused if each.opcode in _HEAVY)
        return next(heavy, "") or instruction.scopes or next((each.scopes for each in fused), "")

    def _fused(self, instruction: Instruction) -> Iterator[Instruction]:
        """Yields the instructions inside a fusion, at any depth."""
        if instruction.opcode == "fusion":
            for computation in instruction.called:
                for member in self.members[computation]:
                    yield from self._fused(member)
                    yield member


def origin_of(scopes: str, frames: Mapping[str, Frame]) -> tuple[list[Frame], str]:
    """Returns the frames around an instruction with these scopes, the innermost first, and its phase."""
    scopes = scopes.partition(";")[0]  # XLA joins the names of instructions that it has merged
    known = [frames[tag] for tag in _TAG.findall(scopes) if tag in frames]
    return list(known[-1].lineage()) if known else [], "backward" if "transpose(" in scopes else "forward"


def sizes_of(types: str) -> list[int]:
    """Returns the bytes of each array in a type as XLA writes it."""
    arrays = _ARRAY.findall(types)
    return [int(bits or 8) * math.prod(int(n) for n in shape.split(",") if n) // 8 for bits, shape in arrays]
