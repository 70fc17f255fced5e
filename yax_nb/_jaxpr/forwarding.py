"""Tells which results of a jaxpr are its own arguments, handed on unchanged.

Lifted transforms return every param that they were given, often with an axis moved there and back.
"""

from typing import Any

from yax_nb._jaxpr import compat
from yax_nb._tree.primitives import IDENTITIES


def forwarded(jaxpr: Any) -> dict[int, int]:
    """Maps the index of each result that is an argument, with its axes in their old order, to that argument's index."""
    # For each value that is an argument: its index, and the order of its axes.
    known = {id(var): (at, tuple(range(getattr(var.aval, "ndim", 0)))) for at, var in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        if any(id(atom) in known for atom in eqn.invars):
            for result, operand in forwarded_by(eqn).items():
                if id(eqn.invars[operand]) in known:
                    at, order = known[id(eqn.invars[operand])]
                    order = tuple(order[axis] for axis in eqn.params.get("permutation", range(len(order))))
                    known[id(eqn.outvars[result])] = at, order
    found = ((result, known[id(atom)]) for result, atom in enumerate(jaxpr.outvars) if id(atom) in known)
    return {result: at for result, (at, order) in found if list(order) == sorted(order)}


def forwarded_by(eqn: Any) -> dict[int, int]:
    """Maps the index of each result that an equation only hands on to that of its operand. A transpose counts too."""
    if eqn.primitive.name in (*IDENTITIES, compat.MARKER, "transpose", "reshard"):
        return {0: 0}
    if compat.tag_of(eqn) not in ("function_call", "remat", "shard_map", "scan"):
        return {}
    pairs = forwarded(compat.bodies(eqn)[0].jaxpr).items()
    if compat.tag_of(eqn) == "scan":  # a carry must keep its place, and a stack of results must be one of layers
        consts, carries = compat.scan_layout(eqn)
        return {out: at for out, at in pairs if (at == consts + out if out < carries else at >= consts + carries)}
    return {out: at for out, at in pairs if eqn.invars[at].aval.shape == eqn.outvars[out].aval.shape}
