"""Runs a jaxpr and follows each NaN and inf from where it began. Finite values carry nothing extra."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from yax_nb._analyse import spread
from yax_nb._analyse.calls import is_inexact
from yax_nb._analyse.spread import DELIBERATE, FINITE, ONLY_MINUS_INF, state_of
from yax_nb._analyse.stepping import Label, Stepper, Steps
from yax_nb._trace import compat
from yax_nb._trace.bodies import Address
from yax_nb._trace.walker import Run
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import dtype_of


class Origin(NamedTuple):
    node: Expr
    steps: Steps
    given: Any = None  # the array, if it came in with one
    traceback: Any = None  # of the equation, if one made it


@dataclass(frozen=True, slots=True)
class _Tainted:
    array: Any
    codes: Any  # one for the whole array, or one for each element. Those of finite elements mean nothing.


def _array(value: Any) -> Any:
    return value.array if isinstance(value, _Tainted) else value


def _codes(value: Any) -> Any:
    return value.codes if isinstance(value, _Tainted) else None


class _Tracker(Stepper):
    def __init__(self, root: Expr, label: Label) -> None:
        super().__init__(root, label)
        self.origins: list[Origin] = []

    def begin(self, array: Any, origin: Origin) -> _Tainted:
        self.origins.append(origin)
        return _Tainted(array, np.int32(len(self.origins) - 1))

    def given(self, array: Any, is_constant: bool) -> Any:
        state = state_of(array)
        if state == ONLY_MINUS_INF and (is_constant or _is_mask(array)):
            return _Tainted(array, np.int32(DELIBERATE))
        return array if state == FINITE else self.begin(array, Origin(self.node, {}, array))

    def step_through(self, body: compat.Body, args: list[Any], address: Address) -> list[Any]:
        consts = [self.given(const, is_constant=True) for const in body.consts]
        results = super().step_through(compat.Body(body.jaxpr, consts), args, address)
        return list(map(_written, body.jaxpr.outvars, results))

    def equation(self, eqn: Any, index: int, args: list[Any], run: Run) -> Sequence[Any]:
        args = list(map(_written, eqn.invars, args))
        if compat.tag_of(eqn) in ("scan", "while") and not eqn.effects and not _any_tainted(args):
            results = super().primitive(eqn, index, args, run)
            if not any(map(state_of, results)):
                return results
            del results
        return super().equation(eqn, index, args, run)

    def call(self, body: compat.Body, args: list[Any], address: Address) -> list[Any]:
        """Compiled if that gives finite results, for then nothing inside it matters."""
        if body.jaxpr.effects or _any_tainted(args):
            return self.step_through(body, args, address)
        results = self.at_once(body, args)
        states = list(map(state_of, results))
        if not any(states):
            return results
        del results
        results = self.step_through(body, args, address)
        if self.earliest(results) or _accounts_for(_masked(results), states):
            return results
        # Fused code rounds in its own way. Where that alone breaks a result, the whole call is to blame.
        origin = Origin(self.node, self.steps)
        return [self.begin(x, origin) if state else x for x, state in zip(self.at_once(body, args), states)]

    def earliest(self, results: Sequence[Any]) -> Origin | None:
        """Where the first of the NaNs began, or else the first of the infs that are not meant."""
        keys = [int(_least_key(value.array, value.codes)) for value in results if isinstance(value, _Tainted)]
        code = min(keys, default=spread.CLEAN) % spread.INF
        return self.origins[code] if code < DELIBERATE else None

    def primitive(self, eqn: Any, index: int, args: list[Any], run: Run) -> Sequence[Any]:
        arrays = list(map(_array, args))
        results = list(super().primitive(eqn, index, arrays, run))
        origin = Origin(self.node, self.steps, traceback=eqn.source_info.traceback)
        for position, out in enumerate(results):
            if state_of(out) == FINITE:
                continue
            results[position] = fresh = self.begin(out, origin)
            if _any_tainted(args):
                # Keys, references and tokens hold no NaN, and no rule moves them.
                kept = [arg for arg in args if _is_numeric(_array(arg))]
                question = (spread.signature(eqn), position, [*map(_array, kept)], [*map(_codes, kept)], out)
                with eqn.ctx.manager:
                    least, greatest = map(np.int32, spread.extremes(*question, fresh.codes))
                    codes = least if least == greatest else spread.spread(*question, fresh.codes)
                results[position] = _Tainted(out, codes)
        return results

    def layer(self, value: Any, index: int) -> Any:
        array, codes = super().layer(_array(value), index), _codes(value)
        if codes is None or state_of(array) == FINITE:
            return array
        if codes.ndim:
            return _Tainted(array, super().layer(codes, index))
        if codes != DELIBERATE and self.origins[codes].given is not None:  # one layer of a stacked weight
            return self.begin(array, self.origins[codes]._replace(steps=self.steps))
        return _Tainted(array, codes)

    def stack(self, values: list[Any]) -> Any:
        array = jnp.stack(list(map(_array, values)))
        codes = [value.codes for value in values if isinstance(value, _Tainted)]
        if not codes:
            return array
        if all(not code.ndim and code == codes[0] for code in codes):
            return _Tainted(array, codes[0])
        layers = [jnp.zeros_like(_array(value), jnp.int32) + getattr(value, "codes", 0) for value in values]
        return _Tainted(array, jnp.stack(layers))


def _any_tainted(values: Sequence[Any]) -> bool:
    return any(isinstance(value, _Tainted) for value in values)


def _is_numeric(value: Any) -> bool:
    aval: Any = jax.typeof(value)
    is_array = isinstance(aval, jax.core.ShapedArray)
    return is_array and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)


def _written(atom: Any, value: Any) -> Any:
    """A -inf that stands in the code is meant. For any other such literal its first reader answers."""
    if not isinstance(atom, core.Literal) or not is_inexact(atom.aval):
        return value
    array = np.asarray(value, dtype_of(atom.aval))
    return _Tainted(array, np.int32(DELIBERATE)) if (array == -np.inf).all() else value


def _is_mask(array: Any) -> bool:
    return bool((array == 0).any() and ((array == 0) | (array == -np.inf)).all())


def _masked(results: Sequence[Any]) -> list[int]:
    """The states of results that hold at most a mask's -inf."""
    return [ONLY_MINUS_INF if isinstance(value, _Tainted) else FINITE for value in results]


def _accounts_for(allowed: Sequence[int], states: Sequence[int]) -> bool:
    return all(state <= limit for state, limit in zip(states, allowed))


def first_origin(root: Expr, label: Label, body: compat.Body, arrays: list[Any]) -> Origin | None:
    """Where the NaN or inf in the results began, whether the program runs step by step or compiled."""
    tracker = _Tracker(root, label)
    results = tracker.step_through(body, [tracker.given(array, is_constant=False) for array in arrays], ())
    if origin := tracker.earliest(results):
        return origin
    allowed = _masked(results)
    del results
    states = list(map(state_of, tracker.at_once(body, arrays)))
    return None if _accounts_for(allowed, states) else Origin(root, {})


@jax.jit
def _least_key(array: Any, codes: Any) -> Any:
    return spread.keys_of(array, codes).min()
