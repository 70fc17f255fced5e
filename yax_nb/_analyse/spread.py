"""How blame passes through one primitive, element by element.

Each NaN or inf has a code, which numbers the place where it began. An element of a result takes the least
key among the elements that it was computed from: NaNs sort before infs, and then early before late.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from yax_nb._analyse.calls import is_inexact
from yax_nb._tree import costs

DELIBERATE = 2**29  # the code of a mask's -inf
INF = 2**30  # added to a code, gives the key of an inf
CLEAN = 2**31 - 1  # the key of a finite element

FINITE, ONLY_MINUS_INF, BROKEN = range(3)
_SMALL = 2**16  # up to this many elements, a copy to the host is quicker than compiling a check
# A -inf that comes out of these is no mask: a sum is spoiled by it, and `segment_max` had an empty segment.
_UNMASKING = ("reduce_sum", "dot_general", "conv_general_dilated", "scatter-max", "scatter_max")

# Given the primitive, its params, its operands with keys in place of floats, and one result.
Rule = Callable[[Any, dict[str, Any], list[Any], Any], Any]


def _state(xp: Any, x: Any) -> Any:
    return ((~xp.isfinite(x)).astype("int8") * (1 + (x != -xp.inf).astype("int8"))).max()


_state_on_device = jax.jit(functools.partial(_state, jnp))


def state_of(x: Any) -> int:
    if not is_inexact(x) or not x.size:
        return FINITE
    if x.size <= _SMALL and getattr(x, "is_fully_addressable", True):
        return int(_state(np, np.asarray(x)))
    return int(_state_on_device(x))


def keys_of(x: Any, codes: Any) -> Any:
    return jnp.where(jnp.isfinite(x), CLEAN, jnp.where(jnp.isnan(x), codes, codes + INF)).astype(jnp.int32)


def signature(eqn: Any) -> Hashable:
    """What `spread` needs of an equation. Many share one, and so a compilation."""
    rule = _RULES.get(eqn.primitive.name, _everything)
    if rule in (_elementwise, _choose, _everything):
        return rule, None, ()
    params = {**eqn.params, "fill_value": CLEAN} if "fill_value" in eqn.params else eqn.params
    return rule, eqn.primitive, tuple(params.items())


@functools.partial(jax.jit, static_argnums=(0, 1))
def spread(how: Any, position: int, args: Sequence[Any], codes: Sequence[Any], out: Any, fresh: Any) -> Any:
    """A code for each element of the result at `position`. `fresh` for those that nothing explains."""
    rule, primitive, params = how
    operands = [
        _Operand(x, keys_of(x, code) if code is not None else jnp.full_like(x, CLEAN, jnp.int32))
        for x, code in zip(args, codes)
    ]
    keys = rule(primitive, dict(params), operands, out)
    keys = keys[position] if isinstance(keys, list | tuple) else keys
    inherited = keys % INF
    stays_a_mask = primitive is None or primitive.name not in _UNMASKING
    is_explained = (keys != CLEAN) & ((inherited != DELIBERATE) | ((out == -jnp.inf) & stays_a_mask))
    return jnp.where(is_explained, inherited, fresh)


@functools.partial(jax.jit, static_argnums=(0, 1))
def extremes(how: Any, position: int, args: Sequence[Any], codes: Sequence[Any], out: Any, fresh: Any) -> Any:
    """The least and the greatest code of `spread`. If they are equal, no array of codes is needed."""
    found, is_finite = spread(how, position, args, codes, out, fresh), jnp.isfinite(out)
    # In one loop: two reductions would each store a copy of their operand.
    return lax.reduce(
        (jnp.where(is_finite, CLEAN, found), jnp.where(is_finite, -1, found)),
        (np.int32(CLEAN), np.int32(-1)),
        lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])),
        range(out.ndim),
    )


class _Operand:
    def __init__(self, value: Any, keys: Any) -> None:
        self.value, self.keys = value, keys
        self.moved = keys if is_inexact(value) else value  # an index or a predicate stays itself

    def keys_where_equal(self, out: Any) -> Any:
        """A maximum or minimum forgets an inf that it did not choose."""
        return jnp.where(jnp.isnan(self.value) | (self.value == out), self.keys, CLEAN)


def _choose(_: Any, __: Any, operands: list[Any], out: Any) -> Any:
    return jnp.minimum(*(operand.keys_where_equal(out) for operand in operands))


def _choose_along(_: Any, params: dict[str, Any], operands: list[Any], out: Any) -> Any:
    return operands[0].keys_where_equal(jnp.expand_dims(out, params["axes"])).min(params["axes"], initial=CLEAN)


def _elementwise(_: Any, __: Any, operands: list[Any], ___: Any) -> Any:
    return functools.reduce(jnp.minimum, [operand.keys for operand in operands])


def _everything(_: Any, __: Any, operands: list[Any], ___: Any) -> Any:
    least = (operand.keys.min(initial=CLEAN) for operand in operands)
    return functools.reduce(jnp.minimum, least, jnp.int32(CLEAN))


def _move(primitive: Any, params: dict[str, Any], operands: list[Any], _: Any) -> Any:
    return primitive.bind(*(operand.moved for operand in operands), **params)


def _scatter(_: Any, params: dict[str, Any], operands: list[Any], __: Any) -> Any:
    target, indices, updates = (operand.moved for operand in operands)
    return lax.scatter_min(target, indices, updates, params["dimension_numbers"], mode=params["mode"])


def _reduce(_: Any, params: dict[str, Any], operands: list[Any], __: Any) -> Any:
    return operands[0].keys.min(params["axes"], initial=CLEAN)


def _accumulate(_: Any, params: dict[str, Any], operands: list[Any], __: Any) -> Any:
    return lax.cummin(operands[0].keys, params["axis"], params["reverse"])


def _window(_: Any, params: dict[str, Any], operands: list[Any], __: Any) -> Any:
    names = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    return lax.reduce_window(operands[0].keys, CLEAN, lax.min, *(params[name] for name in names))


def _dot(_: Any, params: dict[str, Any], operands: list[Any], out: Any) -> Any:
    sides, start = [], len(params["dimension_numbers"][1][0])
    for operand, contracted, batch in zip(operands, *params["dimension_numbers"]):
        free = [axis for axis in range(operand.keys.ndim) if axis not in (*contracted, *batch)]
        keys = operand.keys.transpose(*batch, *free, *contracted)
        keys = keys.min(tuple(range(len(batch) + len(free), keys.ndim)), initial=CLEAN)
        sides.append(_like(out, keys, (*range(len(batch)), *range(start, start + len(free)))))
        start += len(free)
    return jnp.minimum(*sides)


def _conv(_: Any, params: dict[str, Any], operands: list[Any], out: Any) -> Any:
    """By example and by output channel, not by position."""
    numbers, sides = params["dimension_numbers"], []
    for operand, spec, target in zip(operands, (numbers.lhs_spec, numbers.rhs_spec), numbers.out_spec):
        keys = operand.keys.min(tuple(spec[1:]), initial=CLEAN)
        sides.append(_like(out, keys, (target,)) if keys.shape == (out.shape[target],) else keys.min())
    return jnp.minimum(*sides)


def _like(out: Any, keys: Any, axes: tuple[int, ...]) -> Any:
    sharding = jax.typeof(out).sharding
    return lax.broadcast_in_dim(keys, out.shape, axes, out_sharding=sharding if any(sharding.spec) else None)


def _for(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(costs.ELEMENTWISE, _elementwise),
    **_for(_elementwise, "complex convert_element_type copy imag name real sharding_constraint stop_gradient"),
    **_for(_move, "broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather optimization_barrier"),
    **_for(_move, "pad reshape reshard rev scatter select_n slice split squeeze stack tile transpose unstack"),
    **_for(_scatter, "scatter-add scatter-sub scatter-mul scatter-min scatter-max"),
    **_for(_scatter, "scatter_add scatter_sub scatter_mul scatter_min scatter_max"),
    **_for(_reduce, "reduce_prod reduce_sum"),
    **_for(_choose, "max min"),
    **_for(_choose_along, "reduce_max reduce_min"),
    **_for(_accumulate, "cumlogsumexp cummax cummin cumprod cumsum"),
    **_for(_window, "reduce_window_max reduce_window_min reduce_window_sum"),
    "dot_general": _dot,
    "conv_general_dilated": _conv,
}
