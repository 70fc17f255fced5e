"""Whether the equations of several blocks compute the same, in their values and in their derivative rules.

Each block is a row. The rows may differ in the numbers that they fold into random keys, which the loop then stacks.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from yax_nb._jaxpr import compat
from yax_nb._jaxpr.likeness import IN_ONE_TRACE, name_of
from yax_nb._jaxpr.wiring import Constant, Wiring, differences, is_seed

# Each equation that folds another number into a key in each row, with those numbers. By its body and its index there.
Seeds = dict[tuple[compat.BodyAddress, int], tuple[Any, Any]]


class Unlike(Exception):
    """Says what the first row does at `eqn`, and what row number `row` does in its place.

    `around` are the equations that hold `eqn`, outermost first. `rolling.py` makes the user's error of this.
    """

    def __init__(self, eqn: core.JaxprEqn | None, row: int, first: str, other: str, around: Sequence[Any] = ()) -> None:
        self.eqns = [each for each in (eqn, *reversed(around)) if each]  # innermost first
        self.row, self.first, self.other = row, first, other


def require_alike(eqns: Sequence[Any], index: int, seeds: Seeds) -> None:
    """Raises `Unlike` unless these equations, one from each row, do the same. Their operands are compared elsewhere.

    A row that has ended gives None. The first row's equation is at `index` in its jaxpr.
    """
    first = eqns[0]
    for row, eqn in enumerate(eqns[1:], 1):
        if texts := IN_ONE_TRACE.contrast(first, eqn):
            raise Unlike(first or eqn, row, *texts)
    for branch, bodies in enumerate(zip(*map(compat.bodies, eqns), strict=True)):
        if any(body.jaxpr is not bodies[0].jaxpr or body.consts for body in bodies):
            rows = _require_same_bodies(bodies, first, seeds, (index, branch))
            for steps in zip(*(row.steps for row in rows)):
                _require_same_rules([step.eqn for step in steps])
    _require_same_rules(eqns)


def _require_same_bodies(
    bodies: Sequence[compat.Body], holder: Any, seeds: Seeds, where: tuple[int, int] = (0, 0), note: str = ""
) -> list[Wiring]:
    """Raises `Unlike` unless these bodies, one from each row, differ only in seeds. Returns their wirings.

    The seeds are added to `seeds`. The first row's body is at `where` in the equation `holder`, and `note` goes into
    the error.
    """
    rows = [Wiring(body, {var: at for at, var in enumerate(body.jaxpr.invars)}) for body in bodies]
    for row, wiring in enumerate(rows[1:], 1):
        for found in differences(rows[0], wiring, IN_ONE_TRACE):
            ours, theirs = found.steps
            around = (holder, *ours.around)
            # A constant seed may differ, but not in a body that the loop cannot issue anew to pass it in.
            if not (
                is_seed(ours.eqn, found.operand)
                and all(isinstance(step.operands[1], Constant) for step in found.steps)
                and not any(compat.has_custom_rule(eqn) or compat.is_opaque(eqn) for eqn in around)
            ):
                raise Unlike(ours.eqn or theirs.eqn, row, found.first + note, found.other, around)
            place = (where, *ours.place[0]), ours.place[1]
            numbers = seeds.setdefault(place, (ours.eqn, np.full(len(rows), ours.operands[1].value)))[1]
            numbers[row] = theirs.operands[1].value
    return rows


def _require_same_rules(eqns: Sequence[Any]) -> None:
    """Raises `Unlike` if these equations have derivative rules whose backward passes differ.

    A rule may close over what the function never shows, as the factor of a gradient reversal.
    """

    def derivative(eqn: core.JaxprEqn) -> compat.Body:
        def call(*operands: Any) -> list[Any]:
            return [x for x in compat.bind(eqn, operands) if jax.dtypes.issubdtype(x.dtype, np.inexact)]

        def pulled(*operands: Any) -> Any:
            results, pull = jax.vjp(lambda *own: call(*operands[:fixed], *own), *operands[fixed:])
            return pull(results)

        fixed = eqn.params.get("num_consts", 0)
        return compat.body_of(jax.make_jaxpr(pulled)(*(atom.aval for atom in eqn.invars)))

    if eqns[0] and compat.has_custom_rule(eqns[0]):
        note = f", in the derivative rule of `{name_of(eqns[0])}`"
        _require_same_bodies(list(map(derivative, eqns)), eqns[0], {}, note=note)
