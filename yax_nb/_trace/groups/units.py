"""Cuts the code of one call into units that a group takes whole or not at all, and follows values between them.

A group must not take half of a submodule's call or half of a softmax. Units are known by their numbers, in the order of
their equations.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from jax.extend import core

from yax_nb._jaxpr import compat
from yax_nb._jaxpr.graph import Op
from yax_nb._jaxpr.markers import is_call_note
from yax_nb._trace.folding.grouping import CallEquations, differentiates, frames_in, group, is_transform, users_scopes
from yax_nb._trace.running.regions import Region
from yax_nb._trace.running.watching import CallNote
from yax_nb._tree.naming import IN_BLOCKS

RESULT = -1  # in place of a unit, as the reader of the body's results


class Unit(NamedTuple):
    """An equation, an inlined function of `jax.nn`, or a call."""

    eqns: range  # their indices in the body
    is_own: bool  # it is no call


class Units:
    """The units of one body of a region. `transforms` are those that the owner applies around that body."""

    def __init__(
        self, region: Region, jaxpr: core.Jaxpr, address: compat.BodyAddress, transforms: tuple[Any, ...]
    ) -> None:
        self.jaxpr, self.address, self._frames, self._transforms = jaxpr, address, region.frames, transforms
        inlined = (
            each for each in group(jaxpr, region.context, self._frames).members if isinstance(each, CallEquations)
        )
        starts = {at: each.start for each in inlined if each.inline for at in range(each.start, each.stop)}
        calls = [next(frames_in(eqn.source_info.name_stack.stack, self._frames), None) for eqn in jaxpr.eqns]
        # Neighbours are one unit if they are in the same call, or else in the same inlined function.
        runs = itertools.groupby(range(len(calls)), lambda at: calls[at] or starts.get(at, at))
        spans = [range(span[0], span[-1] + 1) for span in (list(run) for _, run in runs)]
        self.units = [Unit(span, calls[span[0]] is None) for span in spans]
        self.unit_at = [number for number, unit in enumerate(self.units) for _ in unit.eqns]  # for each equation

    def first(self, unit: int) -> core.JaxprEqn:
        """Returns the first equation of a unit."""
        return self.jaxpr.eqns[self.units[unit].eqns[0]]

    def eqns(self, units: Iterable[int]) -> Iterator[core.JaxprEqn]:
        return (self.jaxpr.eqns[index] for unit in sorted(units) for index in self.units[unit].eqns)

    def holding(self, ops: Iterable[Op]) -> set[int]:
        """Returns the units that hold these ops, which may lie in the bodies of their equations."""
        depth = len(self.address)
        return {self.unit_at[op.index if len(op.address) == depth else op.address[depth][0]] for op in ops}

    def scopes(self, unit: int) -> list[Any]:
        """Returns the user's named scopes around a unit."""
        return users_scopes(self.first(unit), self._frames)

    def transforms(self, unit: int) -> tuple[Any, ...]:
        """Returns the transforms that the owner applies to a unit, as entries of a name stack."""
        own = itertools.takewhile(lambda e: e.name not in self._frames, self.first(unit).source_info.name_stack.stack)
        return (*self._transforms, *filter(is_transform, own))

    def is_differentiated(self, units: Iterable[int]) -> bool:
        return any(differentiates(entry) for unit in units for entry in self.transforms(unit))

    @cached_property
    def makers(self) -> dict[core.Var, int]:
        """The unit that makes each variable."""
        return {var: unit for unit, eqn in zip(self.unit_at, self.jaxpr.eqns) for var in eqn.outvars}

    @cached_property
    def readers(self) -> Mapping[core.Var, set[int]]:
        """The units that read each variable. A call's note does not count: it is left out if its values are gone."""
        readers = defaultdict(set)
        for unit, eqn in zip(self.unit_at, self.jaxpr.eqns):
            if not is_call_note(eqn):
                for var in _variables(eqn.invars):
                    readers[var].add(unit)
        for var in _variables(self.jaxpr.outvars):
            readers[var].add(RESULT)
        return readers

    def reads(self, units: Collection[int]) -> list[Any]:
        """Returns the variables that these units take from outside."""
        read = (var for eqn in self.eqns(units) if not is_call_note(eqn) for var in _variables(eqn.invars))
        return list({var: None for var in read if self.makers.get(var) not in units})

    def gives(self, units: Collection[int]) -> list[Any]:
        """Returns the variables that these units make, and that another unit reads or the body returns."""
        made = (var for eqn in self.eqns(units) for var in eqn.outvars)
        return [var for var in made if any(reader not in units for reader in self.readers.get(var, ()))]

    def is_convex(self, units: Collection[int]) -> bool:
        """Whether these units can run in one go: nothing else that they need has to wait for one of them."""
        return self.schedule(range(min(units), max(units) + 1), [units]) is not None

    def schedule(self, units: Sequence[int], groups: Sequence[Collection[int]]) -> list[int] | None:
        """Returns the order, nearest to the old one, in which `units` can run if each of `groups` runs in one go.

        A group stands there as its last unit. The result is None if a group has to wait for itself.
        """
        # Build the graph of who needs whom, with each group as one vertex.
        leader = {unit: max(each) for each in groups for unit in each}
        needs: dict[int, set[int]] = {leader.get(unit, unit): set() for unit in units}
        followers = defaultdict(set)
        for unit in units:
            own = leader.get(unit, unit)
            for other in ({leader.get(each, each) for each in self.needs(unit)} - {own}) & needs.keys():
                needs[own].add(other)
                followers[other].add(own)
        # Sort it topologically, always taking the earliest unit that is ready.
        ready, order = sorted(unit for unit, others in needs.items() if not others), list[int]()
        while ready:
            order.append(unit := heapq.heappop(ready))
            for follower in followers[unit]:
                needs[follower].remove(unit)
                if not needs[follower]:
                    heapq.heappush(ready, follower)
        return order if len(order) == len(needs) else None

    def needs(self, unit: int) -> set[int]:
        """Returns the units that must run before this one: for its operands, or to keep effects in order."""
        read = (var for eqn in self.eqns([unit]) for var in _variables(eqn.invars))
        return {self.makers.get(var, unit) for var in read} - {unit} | self._effects_before.get(unit, set())

    @cached_property
    def _effects_before(self) -> dict[int, set[int]]:
        """For each unit with an effect, the last one before it that has one too."""
        ordered = {unit: None for unit, eqn in zip(self.unit_at, self.jaxpr.eqns) if eqn.effects}
        return {later: {earlier} for earlier, later in itertools.pairwise(ordered)}

    @cached_property
    def calls(self) -> list[tuple[range, Any]]:
        """The watched calls that are its owner's own: each one's units, notes included, and its last marker."""
        single = ((at, self.first(at)) for at, unit in enumerate(self.units) if unit.is_own and len(unit.eqns) == 1)
        notes = {eqn.params["index"]: at for at, eqn in single if is_call_note(eqn)}
        ends = ((note, at) for note, at in notes.items() if isinstance(note, CallNote) and note.start in notes)
        return [(range(notes[note.start], at + 1), self.first(at)) for note, at in ends]


def _variables(atoms: Sequence[Any]) -> Iterator[core.Var]:
    return (atom for atom in atoms if isinstance(atom, core.Var))


def own_bodies(region: Region) -> dict[compat.BodyAddress, Units]:
    """Returns the units of the region's body, and of the loops, branches and `jit`s that its own code makes."""
    found = [Units(region, region.body.jaxpr, (), ())]
    for units in found:  # the list grows meanwhile
        for number, unit in enumerate(units.units):
            eqn = units.first(number)
            if unit.is_own and len(unit.eqns) == 1 and compat.bodies(eqn) and _can_hold_groups(eqn):
                for branch, body in enumerate(compat.bodies(eqn)):
                    address = (*units.address, (unit.eqns[0], branch))
                    found.append(Units(region, body.jaxpr, address, units.transforms(number)))
    return {units.address: units for units in found}


def _can_hold_groups(eqn: core.JaxprEqn) -> bool:
    """Whether an equation's bodies are the user's own code, with no rule or rewrite that depends on them."""
    is_closed = compat.is_jaxs(eqn) or compat.has_custom_rule(eqn) or compat.is_opaque(eqn)
    return not is_closed and eqn.params.get("name") not in IN_BLOCKS


def innermost(bodies: Mapping[compat.BodyAddress, Units], ops: Collection[Op]) -> tuple[Units, set[int]] | None:
    """Returns the innermost body that holds all these ops, and their units there. None if they are in one call."""
    addresses = {op.address for op in ops}
    address = min(addresses, key=len)
    while address not in bodies or any(each[: len(address)] != address for each in addresses):
        address = address[:-1]
    units = bodies[address].holding(ops)
    return None if len(units) == 1 and not bodies[address].units[min(units)].is_own else (bodies[address], units)
