"""Reading and rebuilding the equations that hold bodies. All that differs between JAX versions is here."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})

# Primitive -> its tag in the tree, and the params that hold its bodies.
_NESTED = {
    "jit": ("function_call", ("jaxpr",)),
    "closed_call": ("function_call", ("call_jaxpr",)),
    "eval_jaxpr": ("function_call", ("call_jaxpr", "jaxpr")),
    "custom_jvp_call": ("function_call", ("call_jaxpr",)),
    "custom_vjp_call": ("function_call", ("call_jaxpr",)),
    "scan": ("scan", ("jaxpr",)),
    "while": ("while", ("cond_jaxpr", "body_jaxpr")),
    "cond": ("cond", ("branches",)),
    "remat2": ("remat", ("jaxpr",)),
    "shard_map": ("shard_map", ("jaxpr",)),
}


class Body(NamedTuple):
    jaxpr: Any
    consts: Sequence[Any]


def body_of(jaxpr: Any) -> Body:
    """From a `ClosedJaxpr` or a `Jaxpr`, which are one class since JAX 0.12."""
    return Body(jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else Body(jaxpr, ())


def jitted(jaxpr: Any) -> Any:
    """A function of `(consts, *arrays)`. As constants, closed-over weights would be copied into the program."""
    return jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr))


def tag_of(eqn: Any) -> str:
    name = eqn.primitive.name
    return _NESTED[name][0] if name in _NESTED else name


def bodies(eqn: Any) -> list[Body]:
    if eqn.primitive.name not in _NESTED:
        return []
    held = [eqn.params[key] for key in _NESTED[eqn.primitive.name][1] if key in eqn.params]
    return [body_of(jaxpr) for item in held for jaxpr in (item if isinstance(item, tuple) else (item,))]


def map_bodies(fn: Callable[[Any], Any], eqn: Any, done: dict[Any, Any] | None = None) -> dict[str, Any]:
    """The params of `eqn` with `fn` applied to each open jaxpr. The same dict if `fn` changes none.

    Equations that are mapped with the same `done` go on sharing their bodies, which are then lowered once.
    """
    if eqn.primitive.name not in _NESTED:
        return eqn.params
    known = {} if done is None else done

    def apply(item: Any) -> Any:
        if isinstance(item, tuple):
            mapped = tuple(map(apply, item))
            return item if all(new is old for new, old in zip(mapped, item)) else mapped
        if item not in known:
            jaxpr, consts = body_of(item)
            if (new := fn(jaxpr)) is jaxpr:
                known[item] = item
            else:
                known[item] = core.ClosedJaxpr(new, consts) if isinstance(item, core.ClosedJaxpr) else new
        return known[item]

    mapped = {key: apply(eqn.params[key]) for key in _NESTED[eqn.primitive.name][1] if key in eqn.params}
    return eqn.params if all(new is eqn.params[key] for key, new in mapped.items()) else eqn.params | mapped


def scan_layout(eqn: Any) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def function_name(eqn: Any) -> str:
    body = bodies(eqn)[0].jaxpr
    name = eqn.params.get("name") or body.debug_info.func_name
    if name == "<unknown>" and len(body.eqns) == 1 and tag_of(body.eqns[0]) == "function_call":
        return function_name(body.eqns[0])  # a deep copy of `relu` keeps its name on the inside only
    return name


def shown_params(eqn: Any) -> dict[str, Any]:
    """The params that mean something to a reader: no bodies, thunks or compiler settings."""
    name = eqn.primitive.name
    if name == "scan":
        consts, carry = scan_layout(eqn)
        kept = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        return {**kept, "num_consts": consts, "num_carry": carry}
    if name in _NESTED:
        keys = ("policy", "prevent_cse", "mesh", "in_specs", "out_specs")
        return {key: eqn.params[key] for key in keys if key in eqn.params}
    return eqn.params


def identity_of(const: Any) -> Hashable:
    """JAX wraps a NumPy array anew for each use, so those are told apart by their memory."""
    if isinstance(const, np.ndarray) and const.size:
        return const.ctypes.data, const.shape, const.strides, jax.typeof(const)
    return id(const)
