"""Finds where a graph has the steps of a pattern, whatever their shapes, axes and constants.

That tells what the pattern's arguments might be. Whether it computes the same there is for `normal_forms` to say.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from yax_nb._jaxpr.graph import Graph, Op, Value, source
from yax_nb._rewrites.grouping.normal_forms import COMMUTATIVE, POWERS
from yax_nb._tree.dataflow import reached
from yax_nb._tree.primitives import LAYOUT

_LONGEST_CHAIN = 32
_MOST_TRIES = 2_000  # for one result, since operands that may be in any order multiply

# An operand and its power; outside sums and products, a number for the places that it may take.
Factor = tuple[Value, float]


class Resemblance(NamedTuple):
    """A match, whole or in the making: the model's values that may be the arguments, and its ops that have matched."""

    options: Mapping[Value, Sequence[Value]] = {}  # for each argument of the pattern, the nearest first
    ops: tuple[Op, ...] = ()


class Failure(NamedTuple):
    """A partial match that ended where the pattern has the primitive `wanted`, and the model has the value `found`."""

    ops: tuple[Op, ...]  # those that did match
    wanted: str
    found: Value


class Resembler:
    """Matches a pattern against a graph by backtracking, from the results to the arguments."""

    def __init__(self, pattern: Graph, arguments: Sequence[Value]) -> None:
        self.pattern, self.arguments = pattern, set(arguments)
        # The pattern's values that depend on its arguments.
        self.varying = reached(arguments, lambda value: (each for op in value.users for each in op.results))
        self.furthest: Failure | None = None  # the failure that matched most ops, for the error
        self._tries = 0

    def find(self, graph: Graph) -> Iterator[tuple[list[Value], Resemblance]]:
        """Yields the matches, the last first, each with the values that stand for the pattern's results."""
        first, *others = self.pattern.results
        for op in (op for op in reversed(graph.ops) if not op.is_identity):
            for value in op.results:
                self._tries = 0
                for found in self._match(first, value, Resemblance()):
                    yield from self._further([value], others, found)

    def _further(
        self, results: list[Value], wanted: Sequence[Value], found: Resemblance
    ) -> Iterator[tuple[list[Value], Resemblance]]:
        """Yields the ways to extend a match to the pattern's other results, which are sought near its arguments."""
        if not wanted:
            yield results, found
            return
        near = [value for options in found.options.values() for value in options]
        seen = set(near)
        for value in itertools.islice(near, 16 * len(self.pattern.ops)):
            fresh = [each for op in value.users for each in op.results if each not in seen]
            seen.update(fresh)
            near += fresh
        made = (value for value in near if value.maker and not value.maker.is_identity and value not in results)
        for value in made:
            self._tries = 0
            for more in self._match(wanted[0], value, found):
                yield from self._further([*results, value], wanted[1:], more)

    def _match(self, wanted: Value, value: Value, found: Resemblance) -> Iterator[Resemblance]:
        """Yields the ways to extend `found` so that the model's `value` stands for the pattern's `wanted`."""
        self._tries += 1
        chain, wanted = self._chain(value), self._chain(wanted)[-1]
        ours, op = wanted.maker, chain[-1].maker
        if wanted not in self.varying:  # a constant of the pattern matches anything
            yield found
        elif ours is None:  # an argument, which must be the same value at each of its uses
            sources = list({source(each): None for each in chain})
            if options := [each for each in sources if each in found.options.get(wanted, sources)]:
                yield found._replace(options={**found.options, wanted: options})
        elif op is None or self._tries > _MOST_TRIES or _family(op) != _family(ours):
            if found.ops and len(found.ops) > len(self.furthest.ops if self.furthest else ()):
                self.furthest = Failure(found.ops, ours.name, chain[-1])
        elif _family(ours) in ("mul", "add"):  # these may be bracketed in any way
            parts = max(self._cuts((wanted, 1), _family(ours), 64, whole=True), key=len)
            for cut in self._cuts((chain[-1], 1), _family(ours), len(parts)):
                if len(cut) == len(parts):
                    yield from self._in_any_order(parts, cut, found._replace(ops=(*found.ops, op)))
        elif len(op.operands) == len(ours.operands):
            is_free = op.name in COMMUTATIVE or op.name == "dot_general"
            powers = [0] * len(op.operands) if is_free else range(len(op.operands))
            expected, present = ([*zip(each.operands, powers)] for each in (ours, op))
            yield from self._in_any_order(expected, present, found._replace(ops=(*found.ops, op)))

    def _in_any_order(
        self, wanted: Sequence[Factor], given: Sequence[Factor], found: Resemblance
    ) -> Iterator[Resemblance]:
        """Yields the matches for each way to pair `wanted` with those of `given` that have the same power."""
        if not wanted:
            yield found
            return
        for at, (value, power) in enumerate(given):
            if power == wanted[0][1] and given[at] not in given[:at]:
                for more in self._match(wanted[0][0], value, found):
                    yield from self._in_any_order(wanted[1:], [*given[:at], *given[at + 1 :]], more)

    def _cuts(self, factor: Factor, family: str, most: int, whole: bool = False) -> Iterator[list[Factor]]:
        """Yields the ways to see a value as at most `most` factors, or terms. With `whole`, only the finest."""
        op = self._chain(factor[0])[-1].maker
        parts = [] if op is None or _family(op) != family else self._parts(op, factor[1])
        if not parts or not whole:
            yield [factor]
        if 0 < len(parts) <= most and abs(factor[1]) > 1 / 16:
            options = (list(self._cuts(part, family, most - len(parts) + 1, whole)) for part in parts)
            cuts = ([*itertools.chain(*chosen)] for chosen in itertools.product(*options))
            yield from itertools.islice((cut for cut in cuts if len(cut) <= most), _MOST_TRIES)

    def _parts(self, op: Op, power: float) -> list[Factor]:
        """Returns the factors or terms of one op that is raised to `power`, without the constant ones."""
        if (own := _power(op)) is not None:
            count = max(1, int(abs(own)))
            return [(op.operands[0], power * own / count)] * count
        powers = (power, -power if op.name == "div" else power)
        return [part for part in zip(op.operands, powers) if not part[0].is_uniform]

    def _chain(self, value: Value) -> list[Value]:
        """Returns the value, and those that it is moved, converted, scaled or shifted from.

        It stops at `IDENTITIES`, since the normal forms take those for steps of the pattern.
        """
        chain = [value]
        while (op := chain[-1].maker) and len(chain) < _LONGEST_CHAIN:
            is_scaled = op.name in ("add", "sub", "mul", "div") and op.operands[1].is_uniform
            if is_scaled or op.is_identity or op.name in LAYOUT or op.name in ("convert_element_type", "neg"):
                chain.append(op.operands[0])
            elif op.name in ("add", "sub", "mul") and op.operands[0].is_uniform:
                chain.append(op.operands[1])
            else:
                break
        return chain


def _power(op: Op) -> float | None:
    """Returns the fixed power to which an op raises its operand, if that is a small integer or a square root."""
    power = op.params["y"] if op.name == "integer_pow" else POWERS.get(op.name)
    if op.name == "pow" and op.operands[1].is_literal and not op.operands[1].shape:
        power = float(op.operands[1].const)
    return power if power and abs(power) <= 8 and (power % 1 == 0 or abs(power) == 0.5) else None


def _family(op: Op) -> str:
    """Returns the op's name, except that a division or a power counts as `mul`, and a subtraction as `add`."""
    if op.name == "div" or _power(op):
        return "mul"
    return "add" if op.name == "sub" else op.name
