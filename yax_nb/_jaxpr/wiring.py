"""Whether two jaxprs are wired alike: the same primitives in the same order, each on the same values.

The values of each jaxpr are numbered by the step that makes them. So two jaxprs compute the same if their steps are
alike and read equal numbers. Our markers compute nothing, and hand on the number of their operand.

A value's number is `(step, result)`, or `(step, body, argument)` for an argument of one of that step's bodies. In its
place may stand `("input", name)`, a `Constant` or `UNKNOWN`.
"""

import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from yax_nb._jaxpr import compat
from yax_nb._jaxpr.likeness import ACROSS_TRACES, Likeness, are_equal, name_of
from yax_nb._tree.dataflow import reached
from yax_nb._tree.symbols import describe

UNKNOWN = object()  # in place of the number of a value that comes out of a black box. It matches any other


class Constant(NamedTuple):
    """Stands in place of a number for a literal or a constant, which is compared by its value."""

    value: Any


class WiredEquation(NamedTuple):
    """An equation and the values that it reads. A step without an equation holds values that are handed on."""

    eqn: Any
    operands: list[Any]
    place: tuple[compat.BodyAddress, int] = ((), -1)  # its body, and its index there
    around: tuple[Any, ...] = ()  # the equations that hold that body, outermost first


class Wiring:
    """The steps of a jaxpr and of all its bodies. The last step holds its results.

    `names` has a name for each of the jaxpr's arguments, and for any constant that is not to be compared by value.

    If `kept` is given, only the equations at those places are steps. Of the others, a change of dtype hands on its
    operand, one with a body is looked through as if that ran once, and any other makes unknown values. `renamed` has
    other numbers for some variables, each with the address of its body: for the results of a black box.
    """

    @np.errstate(over="ignore")
    def __init__(
        self,
        body: compat.Body,
        names: Mapping[Any, Hashable],
        kept: Container[tuple[compat.BodyAddress, int]] | None = None,
        renamed: Mapping[tuple[compat.BodyAddress, Any], Hashable] = {},
    ) -> None:
        self.steps: list[WiredEquation] = []
        self._kept, self._renamed = kept, renamed
        self.values: dict[tuple[compat.BodyAddress, Any], Any] = {}
        self.steps.append(
            WiredEquation(None, self._body(body, {var: ("input", name) for var, name in names.items()}, (), ()))
        )

    def read(self, address: compat.BodyAddress, atom: Any) -> Any:
        """Returns the number of a variable of the body at `address`, or a `Constant` for a literal."""
        if isinstance(atom, core.Literal):
            return Constant(np.asarray(atom.val).astype(getattr(atom.aval, "dtype", None)))
        return self._renamed.get((address, atom), self.values[address, atom])

    def follows_unknown(self, value: Any) -> bool:
        """Whether a value that a step makes is computed from what comes out of a black box."""
        before = reached([value[0]], lambda at: [x[0] for x in self.steps[at].operands if _is_made(x)])
        return any(x is UNKNOWN for at in before for x in self.steps[at].operands)

    def _body(self, body: compat.Body, given: dict[Any, Any], address: compat.BodyAddress, around: Any) -> list[Any]:
        """Adds the steps of a body whose arguments have the numbers in `given`. Returns the numbers of its results."""
        constants = {var: Constant(value) for var, value in zip(body.jaxpr.constvars, body.consts)}
        self.values.update(((address, var), value) for var, value in (constants | given).items())
        for index, eqn in enumerate(body.jaxpr.eqns):
            step = WiredEquation(eqn, [self.read(address, atom) for atom in eqn.invars], (address, index), around)
            self.values.update(((address, var), value) for var, value in zip(eqn.outvars, self._results(step)))
        return [self.read(address, atom) for atom in body.jaxpr.outvars]

    def _results(self, step: WiredEquation) -> Sequence[Any]:
        """Adds an equation's step, if it is kept, and those of its bodies. Returns the numbers of its results."""
        eqn, number, (address, index) = step.eqn, len(self.steps), step.place
        is_kept = self._kept is None or step.place in self._kept
        if eqn.primitive.name == compat.MARKER or (eqn.primitive.name == "convert_element_type" and not is_kept):
            return step.operands[:1]
        if is_kept:
            self.steps.append(step)
        results: list[Any] = []
        for branch, body in enumerate(compat.bodies(eqn)):
            given: dict[Any, Any] = {var: (number, branch, at) for at, var in enumerate(body.jaxpr.invars)}
            if not is_kept:
                given.update(zip(given, (step.operands[at] for at in compat.body_operands(eqn)[branch] or ())))
            results = self._body(body, given, (*address, (index, branch)), (*step.around, eqn))
            if is_kept:
                self.steps.append(WiredEquation(None, results, step.place, (*step.around, eqn)))
        # The list may be too long: the caller takes only as many as the equation has results.
        return [(number, at) for at in range(len(eqn.outvars))] if is_kept else results + [UNKNOWN] * len(eqn.outvars)


class WiringDifference(NamedTuple):
    """Two steps that stand in the same place, and a description of what each has there."""

    steps: tuple[WiredEquation, WiredEquation]
    first: str
    other: str
    operand: int | None = None  # which of their operands differs, if the steps are otherwise alike


def differences(a: Wiring, b: Wiring, likeness: Likeness = ACROSS_TRACES) -> Iterator[WiringDifference]:
    """Yields the differences in order. After one that is not about an operand, the steps may be out of line."""
    for steps in itertools.zip_longest(a.steps, b.steps, fillvalue=WiredEquation(None, [])):
        yield from _contrasts(*steps, likeness, _same)


def needed_differences(a: Wiring, b: Wiring, likeness: Likeness) -> list[WiringDifference]:
    """As `differences`, but only in what the handed-on values need, whatever its order and however often it is made.

    An edit may set a module up again or not at all, which repeats or drops what the module computes in advance.
    """
    # Start from the steps that hand values on. Comparing two operands adds the pair of steps that make them.
    pending = list(zip(*([at for at, step in enumerate(each.steps) if step.eqn is None] for each in (a, b))))
    found: dict[tuple[int, int], list[WiringDifference]] = {}

    def may_be_same(x: Any, y: Any) -> bool:
        if _is_made(x) and _is_made(y):
            pending.append((x[0], y[0]))
            return x[1:] == y[1:]
        # One trace may not work on a black box's result where the other takes it as it is. Step -1 has no equation.
        if y is UNKNOWN and _is_made(x) and a.follows_unknown(x):
            pending.append((x[0], -1))
        if x is UNKNOWN and _is_made(y) and b.follows_unknown(y):
            pending.append((-1, y[0]))
        return _same(x, y)

    while pending:
        if (pair := pending.pop()) not in found:
            found[pair] = list(_contrasts(a.steps[pair[0]], b.steps[pair[1]], likeness, may_be_same))
    return [difference for pair in sorted(found) for difference in found[pair]]


def _is_made(value: Any) -> bool:
    """Whether this number is that of a step's value, and so starts with the index of that step."""
    return type(value) is tuple and isinstance(value[0], int)


def _contrasts(
    ours: WiredEquation, theirs: WiredEquation, likeness: Likeness, same: Callable[[Any, Any], bool]
) -> Iterator[WiringDifference]:
    """Yields the differences between two steps. `same` compares a pair of their operands."""
    if texts := likeness.contrast(ours.eqn, theirs.eqn):
        yield WiringDifference((ours, theirs), *texts)
    elif len(ours.operands) != len(theirs.operands):
        yield WiringDifference((ours, theirs), f"{len(ours.operands)} values to hand on", str(len(theirs.operands)))
    else:
        for at, (x, y) in enumerate(zip(ours.operands, theirs.operands)):
            if not same(x, y):
                yield WiringDifference((ours, theirs), *operand_texts(ours.eqn, x, y), at)


def _same(x: Any, y: Any) -> bool:
    """Whether two numbers may stand for the same value."""
    if isinstance(x, Constant) and isinstance(y, Constant):
        # What an enclosing transform hands in may be new in each trace, and has no value to compare.
        return any(isinstance(each.value, jax.core.Tracer) for each in (x, y)) or are_equal(x.value, y.value)
    return x is UNKNOWN or y is UNKNOWN or (type(x) is type(y) and x == y)


def operand_texts(eqn: Any, x: Any, y: Any) -> tuple[str, str]:
    """Describes two values that differ, and that equations like `eqn` read."""
    if not (isinstance(x, Constant) and isinstance(y, Constant)):
        return f"one operand of `{name_of(eqn)}`" if eqn else "one result", "another"
    first, other = (f"a {describe(value)}" if np.shape(value) else str(value) for value in (x.value, y.value))
    where = f" in `{name_of(eqn)}`" if eqn else ""
    return f"the constant {first}{where}", "other values in it" if first == other else other


def is_seed(eqn: Any, operand: int | None) -> bool:
    """Whether this operand is folded into a key, as a module's path is into the key of its random stream."""
    return eqn is not None and eqn.primitive.name == "random_fold_in" and operand == 1
