"""The primitives that turn a NaN into an ordinary value, and a compiled run that notices when one does.

`argmax` of NaNs is an index, and `nan < 0` is False. The result then looks sound, and is wrong. So finite results alone
do not clear a body, and `blame.py` runs it with `watched`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from yax_nb._analyse.calls import is_inexact, is_ref
from yax_nb._analyse.stepping import OPENED
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.compat import BodyAddress
from yax_nb._jaxpr.walker import BodyRun, Walker, keep_finished

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to")
_ORDERINGS = ("sort", "top_k", "approx_top_k")
# These keep their operands apart, or ask on purpose.
_HARMLESS = ("is_finite", "optimization_barrier", "device_put", "new_ref")
# They compare or sort NaNs so as to leave them out.
SKIP_NANS = ("fmax", "fmin", "nanmedian", "nanpercentile", "nanquantile")


class Hider(NamedTuple):
    """Describes a primitive that hides NaNs. It is hashable, so that it can be a static argument."""

    name: str
    axes: tuple[int, ...]  # of an `argmax` or `argmin`

    def elements(self, xp: ModuleType, arrays: Sequence[Any], at: int) -> Any:
        """Returns which elements of operand `at` spoil the result: NaNs, and infs whose lost size would matter."""
        x = arrays[at]
        if self.name in _COMPARISONS:  # one with inf asks whether it is finite
            return xp.isnan(x) & ~xp.isinf(arrays[1 - at]).all()
        if self.name in ("argmax", "argmin"):
            chosen = (x.max if self.name == "argmax" else x.min)(self.axes, keepdims=True)
            return xp.isnan(x) | (xp.isinf(x) & (x == chosen))
        if self.name == "top_k":
            return xp.isnan(x) | (x == xp.inf)
        return ~xp.isfinite(x) if self.name == "convert_element_type" else xp.isnan(x)


def hider_of(eqn: core.JaxprEqn, position: int, arrays: Sequence[Any]) -> Hider | None:
    """Returns the `Hider` of one result, or None if a NaN among the operands shows there or has no bearing on it."""
    name = eqn.primitive.name
    if name in _HARMLESS or position >= len(eqn.outvars) or not any(is_inexact(atom.aval) for atom in eqn.invars):
        return None
    if name in _COMPARISONS and arrays[0] is arrays[1]:  # `isnan`
        return None
    if is_inexact(eqn.outvars[position].aval) and name not in _ORDERINGS:
        return None
    return Hider(name, tuple(eqn.params["axes"]) if name in ("argmax", "argmin") else ())


class _HidingWalker(Walker):
    """Walks a jaxpr, and taps a flag at each hider: whether it hid anything."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        super().__init__(watchers={(address, 0): () for address in _addresses(jaxpr, ())})

    def flagged(self, body: compat.Body, args: Sequence[Any], address: BodyAddress) -> tuple[list[Any], Any]:
        """Runs a body. Returns its results, and whether any flag in it was set."""
        results = self.run(body, args, run := BodyRun(address))
        return results, functools.reduce(jnp.logical_or, map(jnp.any, run.taps.values()), _unset())

    def bind(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        if (run.address, index) in self.opened:
            if compat.tag_of(eqn) == "while":
                with eqn.ctx.manager:
                    results, run.taps[run.address, (index, 0)] = self._while(eqn, index, args, run.address)
                return results
        elif hider := _any_hider(eqn, args):
            floats = [at for at, atom in enumerate(eqn.invars) if is_inexact(atom.aval) and not is_ref(args[at])]
            arrays = [jnp.asarray(arg) if at in floats else arg for at, arg in enumerate(args)]
            run.taps.update(((run.address, (index, at)), hider.elements(jnp, arrays, at).any()) for at in floats)
        return super().bind(eqn, index, args, run)

    def _while(self, eqn: core.JaxprEqn, index: int, args: list[Any], address: BodyAddress) -> tuple[list[Any], Any]:
        """Runs a loop with the flag in its carry, since taps would keep only the first steps."""
        tested, used = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]

        def call(branch: int, operands: list[Any]) -> tuple[list[Any], Any]:
            return self.flagged(compat.bodies(eqn)[branch], operands, (*address, (index, branch)))

        def test(carry: list[Any], flag: Any) -> Any:
            (live,), hid = call(0, [*args[:tested], *carry])
            return live, carry, flag | hid

        def step(state: Any) -> Any:
            live, carry, flag = state
            stepped, hid = call(1, [*args[tested : tested + used], *carry])
            return test(keep_finished(live, stepped, carry), flag | hid)

        return lax.while_loop(lambda state: jnp.any(state[0]), step, test(args[tested + used :], _unset()))[1:]


def _unset() -> Any:
    """Returns a flag that is False. Inside `shard_map` its type says that it may differ between devices."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return lax.pcast(jnp.asarray(False), axes, to="varying") if axes else jnp.asarray(False)


def _any_hider(eqn: core.JaxprEqn, arrays: Sequence[Any]) -> Hider | None:
    return next(filter(None, (hider_of(eqn, at, arrays) for at in range(len(eqn.outvars)))), None)


def _addresses(jaxpr: core.Jaxpr, address: BodyAddress) -> Iterator[BodyAddress]:
    """Yields the bodies that hold a hider. The walker opens those around them too."""
    for index, eqn in enumerate(jaxpr.eqns):
        if compat.tag_of(eqn) in (*OPENED, "shard_map"):
            for branch, body in enumerate(compat.bodies(eqn)):
                yield from _addresses(body.jaxpr, (*address, (index, branch)))
        elif _any_hider(eqn, eqn.invars):
            yield address


def watched(jaxpr: core.Jaxpr) -> Callable[..., tuple[list[Any], Any]]:
    """As `compat.jitted`, but it also tells whether a NaN or inf was hidden on the way."""
    watch = _HidingWalker(jaxpr)
    return jax.jit(lambda consts, *args: watch.flagged(compat.Body(jaxpr, consts), args, ()))
