"""Reads and rebuilds the equations that hold bodies. All that differs between JAX versions is here.

A body is a jaxpr among an equation's params, as that of a `jit` or a `scan`. JAX renames such primitives and their
params between releases, so other code asks `tag_of` and `bodies`, and does not look for itself.
"""

import functools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
MARKER = "yax_marker"
_CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call", "CustomJVPTraced", "CustomVJPTraced"})
_CARRIERS = (core.Jaxpr, core.ClosedJaxpr, jax.stages.Traced)
_plain: set[Any] = set()  # the primitives that have been seen to have no place for a jaxpr

# The primitives whose meaning we know, with their tags in the tree. Any other that carries a jaxpr is opaque.
_TAGS = {
    **dict.fromkeys(("jit", "closed_call", "eval_jaxpr", *_CUSTOM_RULES), "function_call"),
    **dict.fromkeys(("remat2", "RematTraced"), "remat"),
    **{name: name for name in ("scan", "while", "cond", "shard_map")},
}


# Locates a body in a jaxpr. For each level it has the index of the equation, and that of the body among that
# equation's. The jaxpr itself is at `()`.
BodyAddress = tuple[tuple[int, int], ...]


class Body(NamedTuple):
    """An open jaxpr with the values of its constants."""

    jaxpr: Any
    consts: Sequence[Any]


def body_of(jaxpr: Any) -> Body:
    """Returns the body of a `ClosedJaxpr` or a `Jaxpr`, which are one class since JAX 0.12."""
    return Body(jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else Body(jaxpr, ())


def jitted(jaxpr: Any) -> Any:
    """Returns a jitted function of `(consts, *arrays)`. Closed-over weights would be copied into the program."""
    return jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr))


def bind(eqn: core.JaxprEqn, args: Sequence[Any], params: dict[str, Any] | None = None) -> Sequence[Any]:
    """Applies an equation's primitive to `args`, with its own params or with these. Returns all its results."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params if params is None else params))
    return result if eqn.primitive.multiple_results else [result]


def in_jax(filename: str) -> bool:
    return filename.startswith(JAX_FOLDER)


def _kind(eqn: core.JaxprEqn) -> str:
    """Returns the primitive's name. Under `jax_remat3` and its kin one primitive stands for many, and `_prim` tells."""
    return type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else eqn.primitive.name


def params_of(eqn: core.JaxprEqn) -> dict[str, Any]:
    """Returns an equation's params, or those of the primitive that it stands for (see `_kind`)."""
    return eqn.params["_prim"].params if "_prim" in eqn.params else eqn.params


def tag_of(eqn: core.JaxprEqn) -> str:
    """Returns the tag of an equation's node, which does not depend on the version of JAX."""
    return _TAGS.get(_kind(eqn), eqn.primitive.name)


def has_custom_rule(eqn: core.JaxprEqn) -> bool:
    return _kind(eqn) in _CUSTOM_RULES


def is_jaxs(eqn: core.JaxprEqn) -> bool:
    """Whether an equation calls a function of JAX's own, and with no derivative rule of the user's."""
    if tag_of(eqn) != "function_call":
        return False
    file = bodies(eqn)[0].jaxpr.debug_info.func_filename or ""
    if not has_custom_rule(eqn) or not in_jax(file):
        return in_jax(file)
    if "jvp_jaxpr_fun" not in eqn.params:
        return _kind(eqn) == "CustomJVPTraced"
    # JAX keeps each rule beside its function, but for these two, whose rules go through `defjvps`.
    rule = eqn.params["jvp_jaxpr_fun"].debug_info.func_filename or ""
    return rule == file or (in_jax(rule) and function_name(eqn) in ("relu", "relu6"))


def is_opaque(eqn: core.JaxprEqn) -> bool:
    """Whether it has bodies, but what it does with them is not known here: `custom_vmap`, a linear solve."""
    return bool(bodies(eqn)) and _kind(eqn) not in _TAGS


def holds_jaxpr(value: Any) -> bool:
    """Whether a param of an equation is a jaxpr, or a tuple of them."""
    return isinstance(value[0] if isinstance(value, tuple) and value else value, _CARRIERS)


def _carried(value: Any) -> Iterator[Body]:
    """Yields the bodies in a param for which `holds_jaxpr` is true."""
    for item in value if isinstance(value, tuple) else (value,):
        if item is not None:
            yield body_of(item.jaxpr if isinstance(item, jax.stages.Traced) else item)


def bodies(eqn: core.JaxprEqn) -> list[Body]:
    """Returns the jaxprs that an equation carries. Of a `while`, the test comes first.

    Those that are only JAX's own detail are left out, as the sum of a scatter is.
    """
    if eqn.primitive in _plain:
        return []
    params = params_of(eqn)
    if params is eqn.params and not any("jaxpr" in key or holds_jaxpr(value) for key, value in params.items()):
        _plain.add(eqn.primitive)
    values = (params["cond_jaxpr"], params["body_jaxpr"]) if "cond_jaxpr" in params else params.values()
    found = [body for value in values if holds_jaxpr(value) for body in _carried(value)]
    return found if not found or _kind(eqn) in _TAGS or any(map(_runs_user_code, found)) else []


def equations_in(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """Yields the equations in an equation's bodies, at any depth."""
    for body in bodies(eqn):
        for inner in body.jaxpr.eqns:
            yield inner
            yield from equations_in(inner)


def locate(body: Body, address: BodyAddress) -> tuple[list[Any], Any]:
    """Returns the equations around the body at `address`, outermost first, and its jaxpr."""
    around, jaxpr = [], body.jaxpr
    for index, branch in address:
        around.append(jaxpr.eqns[index])
        jaxpr = bodies(around[-1])[branch].jaxpr
    return around, jaxpr


def _runs_user_code(body: Body) -> bool:
    """Whether a body, or one inside it, was written outside JAX or holds a marker of ours."""
    file = body.jaxpr.debug_info.func_filename
    if file and not in_jax(file):
        return True
    inner = (each for eqn in body.jaxpr.eqns for each in bodies(eqn))
    return any(eqn.primitive.name == MARKER for eqn in body.jaxpr.eqns) or any(map(_runs_user_code, inner))


def body_operands(eqn: core.JaxprEqn) -> list[Sequence[int] | None]:
    """Returns, for each body, the indices of the equation's operands that it is given, or None if that is not known."""
    every, params = range(len(eqn.invars)), eqn.params
    if eqn.primitive.name == "while":
        tested, used = params["cond_nconsts"], params["body_nconsts"]
        return [[*every[:tested], *every[tested + used :]], every[tested:]]
    if eqn.primitive.name == "cond":
        return [every[1:]] * len(params["branches"])
    if eqn.primitive.name == "custom_linear_solve":
        starts = np.cumsum([0, *params["const_lengths"]])
        own = (every[start:stop] for start, stop, body in zip(starts, starts[1:], params["jaxprs"]) if body is not None)
        return [[*consts, *every[starts[-1] :]] for consts in own]
    types = [atom.aval for atom in eqn.invars]
    is_known = _kind(eqn) in _TAGS
    return [
        every[: len(invars)] if is_known or [var.aval for var in invars] == types else None
        for invars in (body.jaxpr.invars for body in bodies(eqn))
    ]


def map_bodies(fn: Callable[[Any], Any], eqn: core.JaxprEqn, done: dict[Any, Any] | None = None) -> dict[str, Any]:
    """Returns the params of `eqn` with `fn` applied to each open jaxpr. That is the same dict if `fn` changes none.

    Equations that are mapped with the same `done` go on sharing their bodies, which are then lowered once.
    """
    known = {} if done is None else done

    def apply(item: Any) -> Any:
        if isinstance(item, tuple):
            mapped = [apply(each) if each else each for each in item]  # a linear solve has None for a missing body
            if all(new is old for new, old in zip(mapped, item)):
                return item
            return item._make(mapped) if hasattr(item, "_make") else tuple(mapped)
        if item not in known:
            jaxpr, consts = body_of(item)
            if (new := fn(jaxpr)) is jaxpr:
                known[item] = item
            else:
                known[item] = core.ClosedJaxpr(new, consts) if isinstance(item, core.ClosedJaxpr) else new
        return known[item]

    mapped = {key: apply(value) for key, value in eqn.params.items() if holds_jaxpr(value) and bodies(eqn)}
    return eqn.params if all(new is eqn.params[key] for key, new in mapped.items()) else eqn.params | mapped


def scan_layout(eqn: core.JaxprEqn) -> tuple[int, int]:
    """Returns how many operands of a scan are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def function_name(eqn: core.JaxprEqn) -> str:
    """Returns the name of the function that an equation with a body calls."""
    body = bodies(eqn)[0].jaxpr
    name = eqn.params.get("name") or body.debug_info.func_name
    if name == "<unknown>" and len(body.eqns) == 1 and tag_of(body.eqns[0]) == "function_call":
        return function_name(body.eqns[0])  # a deep copy of `relu` keeps its name on the inside only
    return name


def shown_params(eqn: core.JaxprEqn) -> dict[str, Any]:
    """Returns the params that mean something to a reader: no bodies, thunks or compiler settings."""
    if eqn.primitive.name == "scan":
        consts, carry = scan_layout(eqn)
        kept = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        return {**kept, "num_consts": consts, "num_carry": carry}
    if _kind(eqn) in _TAGS:
        keys = ("policy", "prevent_cse", "mesh", "in_specs", "out_specs")
        return {key: value for key, value in params_of(eqn).items() if key in keys}
    return eqn.params


def identity_of(const: Any) -> Hashable:
    """Returns a key for a constant. JAX wraps a NumPy array anew for each use, so such a one goes by its memory."""
    if isinstance(const, np.ndarray) and const.size:
        return const.ctypes.data, const.shape, const.strides, jax.typeof(const)
    return id(const)
