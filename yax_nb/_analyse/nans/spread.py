"""How blame passes through one primitive, element by element.

Each NaN or inf has a code, which numbers the place where it began. An element of a result takes the least
key among the elements that it was computed from: NaNs sort before infs, and then early before late.
An element that a NaN or inf has decided without showing in it, such as an `argmax`, keeps that key as `hidden`.

A function that takes `xp` runs on NumPy for small arrays, and on `jnp` under `jit` for large ones. `_run` chooses.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from yax_nb._analyse.calls import is_inexact, is_ref
from yax_nb._analyse.nans import hiding, routes
from yax_nb._analyse.nans.routes import CLEAN, Operand, Route, RouteStep, named
from yax_nb._tree.primitives import PLAIN_PRODUCTS

WRITTEN = 1  # the low bit of a code: the NaN or inf stands in the source, and no arithmetic made it
DELIBERATE = 2**29 + WRITTEN  # the code of a mask's -inf
INF = 2**30  # added to a code, gives the key of an inf

FINITE, ONLY_MINUS_INF = 0, 1  # the states of an array; with any other NaN or inf it is 2
_SMALL = 2**19  # up to this many elements, NumPy is quicker than compiling, and its temporaries are slight
# A -inf that comes out of these is no mask: a sum is spoiled by it, and `segment_max` had an empty segment.
_UNMASKING = ("reduce_sum", *PLAIN_PRODUCTS, "scatter-max", "scatter_max")


class Blamed(NamedTuple):
    """Holds an array with its blame. `codes` and `hidden` are each None, one number for all, or one per element."""

    array: Any
    codes: Any = None  # those of finite elements mean nothing
    hidden: Any = None


def _state(xp: ModuleType, x: Any) -> Any:
    return ((~xp.isfinite(x)).astype("int8") * (1 + (x != -xp.inf).astype("int8"))).max()


_state_on_device = jax.jit(functools.partial(_state, jnp))


def _is_small(x: Any) -> bool:
    return np.size(x) <= _SMALL and getattr(x, "is_fully_addressable", True)


def _is_on_host(x: Any) -> bool:
    return not isinstance(x, jax.Array) or [device.platform for device in x.devices()] == ["cpu"]


def state_of(x: Any) -> int:
    """Returns `FINITE`, `ONLY_MINUS_INF`, or 2 for an array with any other NaN or inf."""
    if not is_inexact(x) or is_ref(x) or not x.size:
        return FINITE
    if not _is_small(x) and not _is_on_host(x):
        return int(_state_on_device(x))
    flat = np.asarray(x).ravel("K")
    pieces = (flat[start : start + _SMALL] for start in range(0, flat.size, _SMALL))
    return max((int(_state(np, piece)) for piece in pieces if not np.isfinite(piece).all()), default=FINITE)


def _keys(xp: ModuleType, value: Blamed) -> Any:
    """Returns each element's key: `CLEAN` if it is finite, its code if it is a NaN, and `INF` more if it is an inf."""
    x, codes, _ = value
    return CLEAN if codes is None else xp.where(xp.isfinite(x), CLEAN, xp.where(xp.isnan(x), codes, codes + INF))


def _filled(xp: ModuleType, x: Any, keys: Any) -> Any:
    """Broadcasts `keys` to the shape of `x`, and under `jit` to its sharding too."""
    return np.broadcast_to(keys, np.shape(x)) if xp is np else jnp.zeros_like(x, jnp.int32) + keys


def least_keys(value: Blamed) -> tuple[int, int]:
    """Returns the least key of the NaNs and infs that show, and the least of those that are hidden."""
    shown = CLEAN if value.codes is None else _least_key(value._replace(hidden=None))
    return int(shown), int(CLEAN if value.hidden is None else value.hidden.min())


def _least_key(value: Blamed) -> Any:
    return _keys(np, jax.device_get(value)).min() if _is_small(value.array) else _least_key_on_device(value)


_least_key_on_device = jax.jit(lambda value: _keys(jnp, value).min())


def _extreme(step: RouteStep) -> Any:
    """Routes a maximum or minimum, which forgets an inf that it did not choose."""
    out = step.xp.expand_dims(step.out, tuple(step.params.get("axes", ())))
    kept = [Operand(x, step.only(step.xp.isnan(x) | (x == out), keys)) for x, keys in step.operands]
    return routes.ROUTES[step.primitive.name](step._replace(operands=kept))


def _select(step: RouteStep) -> Any:
    """Routes a `select_n`. A NaN written over a NaN, as in `median` and `searchsorted`, is still the old one."""
    keys = routes.select(step)
    return step.xp.where(
        step.xp.isnan(step.out) & ((keys == CLEAN) | (keys & WRITTEN > 0)), step.least(step.keys), keys
    )


def _absorbing(step: RouteStep) -> Any:
    """Routes a primitive that one sure operand can settle: a 0 in a product or an `and`, or a True in an `or`."""
    name = step.primitive.name
    settling = step.xp.invert(np.zeros((), step.out.dtype)) if name.endswith("or") else 0
    sure = functools.reduce(step.xp.logical_or, [(x == settling) & (keys == CLEAN) for x, keys in step.operands])
    return step.only(~sure.any(tuple(step.params.get("axes", ()))), routes.ROUTES[name](step))


# The routes for the NaNs and infs that show, and for the hidden ones.
_SHOWN = routes.ROUTES | named(_extreme, "max min reduce_max reduce_min") | {"select_n": _select}
_HIDDEN = routes.ROUTES | named(_absorbing, "and mul or reduce_and reduce_or")


class _How(NamedTuple):
    """Holds what a route needs of an equation. It is a static argument, so like equations share a compilation."""

    route: Route
    primitive: Any
    params: tuple[tuple[str, Any], ...]
    position: int  # which of the results
    hides: hiding.Hider | None = None

    @classmethod
    def of(
        cls, table: dict[str, Route], eqn: core.JaxprEqn, position: int, hides: hiding.Hider | None = None
    ) -> "_How":
        route = table.get(eqn.primitive.name, routes.everything)
        if route in (routes.elementwise, routes.everything):
            return cls(route, None, (), 0, hides)
        return cls(route, eqn.primitive, tuple(eqn.params.items()), position, hides)

    def follow(self, xp: ModuleType, args: Sequence[Blamed], keys: Sequence[Any], out: Any) -> Any:
        """Returns the keys of the result `out`, given those of each operand."""
        operands = [Operand(arg.array, _filled(xp, arg.array, each)) for arg, each in zip(args, keys)]
        return self.route(RouteStep(xp, self.primitive, dict(self.params), operands, self.position, out))


def _codes(xp: ModuleType, how: _How, args: Sequence[Blamed], out: Any, fresh: Any) -> Any:
    """Returns a code for each element of `out`: the one that it inherits, or else `fresh`."""
    keys = how.follow(xp, args, [_keys(xp, arg) for arg in args], out)
    inherited = keys & (INF - 1)
    stays_a_mask = how.primitive is None or how.primitive.name not in _UNMASKING
    is_explained = (keys != CLEAN) & ((inherited != DELIBERATE) | ((out == -xp.inf) & stays_a_mask))
    return xp.where(is_explained, inherited, fresh)


def _code_range(xp: ModuleType, how: _How, args: Sequence[Blamed], out: Any, fresh: Any) -> Any:
    """Returns the least and greatest code of the bad elements. If they agree, no array of codes has to be stored."""
    found, is_finite = _codes(xp, how, args, out, fresh), xp.isfinite(out)
    if xp is np:
        return found[~is_finite].min(), found[~is_finite].max()
    # In one loop: two reductions would each store a copy of their operand.
    return lax.reduce(
        (jnp.where(is_finite, CLEAN, found), jnp.where(is_finite, -1, found)),
        (CLEAN, np.int32(-1)),
        lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])),
        range(out.ndim),
    )


def _hidden(xp: ModuleType, how: _How, args: Sequence[Blamed], out: Any) -> Any:
    """Returns the hidden keys of `out`, with their least and greatest: those of its operands, and any new ones."""
    keys = [CLEAN if arg.hidden is None else arg.hidden for arg in args]
    for at, arg in enumerate(args):
        if how.hides and arg.codes is not None:
            is_hidden = how.hides.elements(xp, [each.array for each in args], at)
            is_meant = ~xp.isnan(arg.array) & (arg.codes & WRITTEN > 0)
            keys[at] = xp.minimum(keys[at], xp.where(is_hidden & ~is_meant, _keys(xp, arg), CLEAN))
    found = _filled(xp, out, how.follow(xp, args, keys, out))
    return found, found.min(), found.max()


_compiled = functools.cache(lambda fn: jax.jit(functools.partial(fn, jnp), static_argnums=0))


def _run(fn: Callable[..., Any], how: _How, args: Sequence[Blamed], out: Any, *rest: Any) -> Any:
    """Calls `fn` with NumPy if the route and the sizes allow it, and otherwise compiled."""
    # Of a weight with nothing to answer for, a product reads only the shape.
    read = (arg.array for arg in args if arg.codes is not None or arg.hidden is not None or not _is_on_host(arg.array))
    if how.route in routes.NEED_JAX or not all(map(_is_small, [out, *read])):
        return _compiled(fn)(how, args, out, *rest)
    with np.errstate(invalid="ignore"):
        return fn(np, how, jax.tree.map(np.asarray, args), np.asarray(out), *rest)


def shared(values: Sequence[Any]) -> Any:
    """Returns the one number that all of the values are, or None."""
    return values[0] if all(value is not None and not value.ndim and value == values[0] for value in values) else None


def codes_of(eqn: core.JaxprEqn, position: int, args: Sequence[Blamed], out: Any, fresh: Any) -> Any:
    """Returns the codes of a result that is not finite. The elements that no operand explains get `fresh`."""
    how, known = _How.of(_SHOWN, eqn, position), [arg.codes for arg in args if arg.codes is not None]
    if not known:
        return fresh
    only_moves = how.route in (routes.move, _select) and not fresh & WRITTEN
    if only_moves and (code := shared(known)) is not None:
        return code
    args = [arg._replace(hidden=None) for arg in args]
    least, greatest = map(np.int32, _run(_code_range, how, args, out, fresh))
    return least if least == greatest else _run(_codes, how, args, out, fresh)


def hidden_in(eqn: core.JaxprEqn, position: int, args: Sequence[Blamed], out: Any, hides: hiding.Hider | None) -> Any:
    """Returns the keys that a result hides, or None."""
    if not np.size(out) or not any(arg.hidden is not None or (hides and arg.codes is not None) for arg in args):
        return None
    how = _How.of(_HIDDEN, eqn, position, hides)
    if how.route is routes.move and (key := shared([arg.hidden for arg in args])) is not None:
        return key
    found, least, greatest = _run(_hidden, how, [arg if hides else arg._replace(codes=None) for arg in args], out)
    if least == CLEAN:
        return None
    return np.int32(least) if least == greatest else found
