"""Runs the program that `jit` would compile, one primitive at a time.

For tiny models nearly all of the time goes into compiling. Eager JAX still compiles each `scan` and inner `jit` anew,
whereas single primitives are compiled once for all tests.
"""

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

CALLS = {"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call"}


def bound(eqn, args):
    results = eqn.primitive.bind(*args, **eqn.params)
    return results if eqn.primitive.multiple_results else [results]


def uncompiled(fn, *args, bind=bound):
    """As `jax.jit(fn)(*args)`."""
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return jax.tree.structure(shapes).unflatten(evaluated(program, jax.tree.leaves(args), bind))


def evaluated(program, args, bind):
    jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atoms):
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, applied(eqn, read(eqn.invars), bind), strict=True))
    return read(jaxpr.outvars)


def applied(eqn, args, bind):
    primitive, params = eqn.primitive, eqn.params
    if primitive.name in CALLS:
        return evaluated(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], args, bind)
    if primitive.name == "cond":
        return evaluated(params["branches"][int(args[0])], args[1:], bind)
    if primitive.name == "scan":
        return scanned(eqn, args, bind)
    return bind(eqn, args)


def scanned(eqn, args, bind):
    """What is scanned over is told by its extra axis, since the parameters for it differ between versions of JAX."""
    body, order = eqn.params["jaxpr"], -1 if eqn.params["reverse"] else 1
    whole = sum(outer.aval.ndim == inner.ndim for outer, inner in zip(eqn.invars, body.in_avals))
    carried = sum(outer.aval.ndim == inner.ndim for outer, inner in zip(eqn.outvars, body.out_avals))
    consts, carry, rows = args[: whole - carried], args[whole - carried : whole], []
    for xs in [[row(x, index) for x in args[whole:]] for index in range(eqn.params["length"])][::order]:
        results = evaluated(body, [*consts, *carry, *xs], bind)
        carry = results[:carried]
        rows.append(results[carried:])
    return [*carry, *map(stacked, zip(*rows[::order]))]


row = jax.jit(lambda x, index: x[index])
stacked = jax.jit(jnp.stack)
