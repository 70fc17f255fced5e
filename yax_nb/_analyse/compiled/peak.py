"""Finds what is alive when a compiled program has most scratch.

XLA reports only the total. So we follow its schedule as its buffer assignment does: a buffer lives from the instruction
that makes it to the last that reads it, and scratch that fits in a result's place before that is written costs nothing.
"""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax.tree import leaves

from yax_nb._analyse.compiled.listing import Instruction, Listing, sizes_of
from yax_nb._analyse.compiled.program import Compiled
from yax_nb._tree.nodes import Expr

# Their result lies in their first operand's buffer.
_ALIASES = ("bitcast", "opt-barrier", "add-dependency", "dynamic-update-slice", "all-reduce-done")


@dataclass(eq=False)
class _Buffer:
    """Describes one array in memory. `start` and `stop` are times, which count the instructions of the schedule."""

    maker: str  # the name of an instruction
    size: int
    start: int
    stop: int  # the last instruction that needs it


class _Schedule:
    """Lists a program's buffers, with the bodies of its loops and branches put in line.

    What XLA calls a tuple of buffers is a list here.
    """

    def __init__(self, listing: Listing) -> None:
        self.listing, self.buffers, self.now = listing, list[_Buffer](), 0
        self.results = set(leaves(self._run(listing.entry, None)))

    def _run(self, computation: str, given: Sequence[Any] | None) -> Any:
        """Goes through a computation whose parameters are `given`, and returns the buffers of its result."""
        made: dict[str, Any] = {}
        for each in self.listing.members[computation]:
            operands = [made[name] for name in each.operands]
            if each.opcode == "parameter" and given is not None:
                made[each.name] = given[int(each.text.partition(")")[0])]
            elif each.opcode == "get-tuple-element":
                made[each.name] = operands[0][int(re.findall(r"index=(\d+)", each.text)[0])]
            elif each.opcode == "tuple":
                made[each.name] = operands
            else:
                self.now += 1
                made[each.name] = self._result(each, operands)
                for buffer in leaves([operands, made[each.name]]):
                    buffer.stop = self.now
        return made[self.listing.roots[computation].name]

    def _result(self, instruction: Instruction, operands: list[Any]) -> Any:
        """Returns the buffers of an instruction's result, which are new or are those of an operand."""
        if instruction.opcode == "call":
            return self._run(instruction.called[0], operands)
        if instruction.opcode in _ALIASES:
            return operands[0]
        if instruction.opcode.endswith("-done"):  # its start has made the result
            return operands[0][1 if instruction.opcode != "copy-done" else 0]
        result = operands[0] if instruction.opcode == "while" else self._new(instruction)
        if instruction.opcode not in ("while", "conditional"):
            return result
        for at, body in enumerate(instruction.called):
            first = self.now
            for buffer in leaves(self._run(body, operands if instruction.opcode == "while" else operands[at + 1 :])):
                if buffer.start > first:  # a body writes its result into the place of the whole instruction's
                    buffer.size = 0
        return result

    def _new(self, instruction: Instruction) -> Any:
        """Returns new buffers, nested as the instruction's type is. Parameters and constants take no scratch."""
        nested: list[list[Any]] = [[]]
        for token in re.findall(r"[()]|\w+\[[^]]*\]", re.sub(r"\{[^}]*\}|/\*.*?\*/", "", instruction.types)):
            if token == "(":
                nested[-1].append(inner := list[Any]())
                nested.append(inner)
            elif token == ")":
                nested.pop()
            else:
                size = 0 if instruction.opcode in ("parameter", "constant") else sum(sizes_of(token))
                self.buffers.append(_Buffer(instruction.name, size, self.now, self.now))
                nested[-1].append(self.buffers[-1])
        return nested[0][0]

    def scratch(self) -> list[_Buffer]:
        """Returns the buffers that need a place of their own, each ending before one that takes that place over."""
        # An elementwise kernel may write over a buffer of the same size that it is the last to read.
        ending = {(buffer.stop, buffer.size): buffer for buffer in self.buffers if buffer.start < buffer.stop}
        for buffer in self.buffers:
            maker, old = self.listing.instructions[buffer.maker], ending.get((buffer.start, buffer.size))
            if old and ("kind=kLoop" in maker.text or "output_to_operand_aliasing" in maker.text):
                del ending[old.stop, old.size]
                old.stop -= 1
        # The largest buffers choose first. Each takes the place of the smallest result that it fits in.
        places = [[result] for result in sorted(self.results, key=lambda result: result.size) if result.size]
        rest: list[_Buffer] = []
        for buffer in sorted(self.buffers, key=lambda buffer: -buffer.size):
            if buffer.size and buffer not in self.results:
                next((place for place in places if _fits(buffer, place)), rest).append(buffer)
        return rest


def _fits(buffer: _Buffer, place: Sequence[_Buffer]) -> bool:
    """Returns whether it can lie where a result will. `place` has the result, and then what lies there already."""
    if buffer.size > place[0].size or buffer.stop >= place[0].start:
        return False
    return all(buffer.stop < other.start or other.stop < buffer.start for other in place[1:])


def peak_by_module(program: Compiled) -> Counter[Expr]:
    """Returns the bytes of scratch that are alive at the peak, by the module that made them."""
    schedule = _Schedule(program.listing)
    scratch, changes = schedule.scratch(), [0] * (schedule.now + 2)
    for buffer in scratch:
        changes[buffer.start] += buffer.size
        changes[buffer.stop + 1] -= buffer.size
    totals = list(itertools.accumulate(changes))
    peak, found = totals.index(max(totals)), Counter[Expr]()
    for buffer in scratch:
        if buffer.start <= peak <= buffer.stop:
            found[program.origin(buffer.maker)[0]] += buffer.size
    return found
