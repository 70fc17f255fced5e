"""Tells how the variables of one body of a jaxpr are used.

The tree should show a function as its user wrote it, but differentiation gives it further results, the residuals, and
may split it in two. Both are recognised here.
"""

from collections.abc import Container, Hashable, Sequence
from functools import cached_property
from typing import Any

from jax.extend import core

from yax_nb._jaxpr import compat
from yax_nb._jaxpr.markers import marker_p
from yax_nb._trace.folding.grouping import CallEquations, is_backward
from yax_nb._trace.tables import grouped
from yax_nb._tree.nodes import preorder
from yax_nb._tree.symbols import Literal, Symbol


class BodyInstance:
    """One occurrence of a jaxpr, with the symbols of its variables."""

    def __init__(
        self, jaxpr: core.Jaxpr, address: compat.BodyAddress, env: dict[Any, Symbol], outer: "BodyInstance | None"
    ) -> None:
        self.jaxpr, self.address, self.env, self._outer = jaxpr, address, env, outer

    def read(self, atom: Any) -> Symbol:
        return Literal(atom.aval, atom.val) if isinstance(atom, core.Literal) else self.env[atom]

    @cached_property
    def uses(self) -> dict[Any, list[int]]:
        """The positions of the equations that read each variable. The body's results are numbered after those."""
        reads = enumerate([*(eqn.invars for eqn in self.jaxpr.eqns), *zip(self.jaxpr.outvars)])
        return grouped((atom, index) for index, atoms in reads for atom in atoms if isinstance(atom, core.Var))

    def boundary(self, group: CallEquations) -> tuple[list[Any], list[Any]]:
        """Returns the variables that a run of equations reads from outside, and those that it gives out."""
        items, indices = list(group.items()), set(range(group.start, group.stop))
        made = {var: None for item in items for var in item.eqn.outvars}
        # A marker's further operands are variables of the call, which it does not really read.
        read = (atom for item in items for atom in item.eqn.invars[: 1 if item.eqn.primitive is marker_p else None])
        operands = {atom: None for atom in read if isinstance(atom, core.Var) and atom not in made}
        results = [var for var in made if not indices.issuperset(self.uses.get(var, ()))]
        return list(operands), results or list(items[-1].eqn.outvars)

    def is_hoisted(self, eqn: core.JaxprEqn) -> bool:
        """Whether this `jit` holds the constants of a jitted function, which differentiation moved out of a scan.

        It has the same name and traceback as the `jit` that stays in the loop.
        """
        return eqn.primitive.name == "jit" and bool(self._looped) and _call_site(eqn) in self._looped

    @cached_property
    def _looped(self) -> set[Hashable]:
        """The call sites of the `jit`s inside this body's scans."""
        looped = preorder([inner for eqn in self.jaxpr.eqns for inner in _in_scan(eqn)], _in_scan)
        sites = {_call_site(eqn) for eqn in looped if eqn.primitive.name == "jit"} - {None}
        return sites if sites and self._spare else set()  # without a backward pass nothing was moved

    def primal(self, results: Sequence[Any], inside: Container[int] = ()) -> list[int]:
        """Returns the indices of the results that a function itself returned, without the residuals.

        Uses by the equations `inside` do not count.
        """
        if len(results) == 1:
            return [0]
        kept = [index for index, var in enumerate(results) if not self._is_residual(var, self._spare, inside)]
        return kept or list(range(len(results)))

    def _is_residual(self, var: Any, spare: Container[int], inside: Container[int] = ()) -> bool:
        """Whether the variable is used, but only at positions in `spare`. Uses `inside` do not count."""
        uses = [index for index in self.uses.get(var, ()) if index not in inside]
        return bool(uses) and all(index in spare for index in uses)

    @cached_property
    def _spare(self) -> set[int]:
        """The positions, as in `uses`, of the equations and results that lead only to the backward pass."""
        eqns, spare = self.jaxpr.eqns, set()
        if (outer := self._outer) is not None:
            outside = outer.jaxpr.eqns[self.address[-1][0]].outvars
            spare = {index for index, var in enumerate(outside, len(eqns)) if outer._is_residual(var, outer._spare)}
        for index, eqn in reversed(list(enumerate(eqns))):
            if is_backward(eqn) or (eqn.outvars and all(self._is_residual(var, spare) for var in eqn.outvars)):
                spare.add(index)
        return spare


def _in_scan(eqn: core.JaxprEqn) -> Sequence[Any]:
    """Returns the equations in the body of a scan, and none for any other equation."""
    return compat.bodies(eqn)[0].jaxpr.eqns if eqn.primitive.name == "scan" else ()


def _call_site(eqn: core.JaxprEqn) -> Hashable:
    """Returns a key for the name and the whole traceback of a `jit`, or None if it has no traceback."""
    traceback = eqn.source_info.traceback
    return (eqn.params["name"], *map(tuple, traceback.raw_frames())) if traceback else None
