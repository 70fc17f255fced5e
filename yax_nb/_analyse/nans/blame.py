"""Runs a jaxpr and follows each NaN and inf from where it began. Values that none has touched carry nothing.

A value is a bare array, or a `Blamed` with codes that index `_Tracker.origins` (see `spread.py`). Stepping is slow, so
a body with clean operands is first run compiled, and stepped through only if that shows or hides a NaN or inf.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from yax_nb._analyse.calls import is_inexact, is_ref
from yax_nb._analyse.nans import hiding, spread
from yax_nb._analyse.nans.routes import CLEAN
from yax_nb._analyse.nans.spread import DELIBERATE, FINITE, ONLY_MINUS_INF, WRITTEN, Blamed, state_of
from yax_nb._analyse.stepping import Label, Stepper, Steps, with_own_refs
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.compat import BodyAddress
from yax_nb._jaxpr.walker import BodyRun
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import dtype_of, is_key


class Onset(NamedTuple):
    """Tells where a NaN or inf began: at which node, and in which iteration of the loops around it."""

    node: Expr
    steps: Steps
    given: Any = None  # the array, if it came in with one
    traceback: Any = None  # of the equation, if one made it
    is_hidden: bool = False  # it decides a part of the result, but does not show there


def _opened(value: Any) -> Blamed:
    """Returns any value as a `Blamed`."""
    return value if isinstance(value, Blamed) else Blamed(value)


def _closed(array: Any, codes: Any, hidden: Any) -> Any:
    """Undoes `_opened`: returns the bare array if it has nothing to answer for."""
    return array if codes is None and hidden is None else Blamed(array, codes, hidden)


class _Tracker(Stepper):
    """Steps through a jaxpr, and keeps with each value the origins of its NaNs and infs."""

    def __init__(self, root: Expr, label: Label) -> None:
        super().__init__(root, label)
        self.origins: dict[int, Onset] = {}  # by code
        self._stored: dict[int, tuple[Any, Any]] = {}  # by id, each ref and its contents

    def begin(self, origin: Onset, is_written: bool = False) -> np.int32:
        """Notes a new origin, and returns its code."""
        code = 2 * len(self.origins) + (WRITTEN if is_written else 0)
        self.origins[code] = origin
        return np.int32(code)

    def given(self, array: Any, is_constant: bool, source: Any = None) -> Any:
        """Returns an argument or constant, blamed for any NaN or inf in it. The -inf of a mask or constant is meant.

        `source` is the user's own ref, if `array` is our copy of it or the contents of that.
        """
        if is_ref(array):
            self._stored[id(array)] = array, self.given(array[...], False, source)
            return array
        state = state_of(array)
        if state == ONLY_MINUS_INF and (is_constant or _is_mask(array)):
            return Blamed(array, np.int32(DELIBERATE))
        if state == FINITE:
            return array
        return Blamed(array, self.begin(Onset(self.node, {}, array if source is None else source)))

    def contents(self, value: Any) -> Any:
        """Returns what a ref holds, with its blame. Any other value is returned as it is."""
        if not is_ref(value):
            return value
        return self._stored[id(value)][1] if id(value) in self._stored else value[...]

    def step_through(self, body: compat.Body, args: list[Any], address: BodyAddress) -> list[Any]:
        consts = [const if is_ref(const) else self.given(const, is_constant=True) for const in body.consts]
        results = super().step_through(compat.Body(body.jaxpr, consts), args, address)
        return list(map(_written, body.jaxpr.outvars, results))

    def equation(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        """Tries a loop with clean operands compiled, before it is run step by step."""
        args = list(map(_written, eqn.invars, args))
        if compat.tag_of(eqn) in ("scan", "while") and not eqn.effects and not _any_blamed(args):
            results, hid = self._alone(eqn, args)
            if not hid and not any(map(state_of, results)):
                return results
            del results
        return super().equation(eqn, index, args, run)

    def _alone(self, eqn: core.JaxprEqn, arrays: list[Any]) -> tuple[list[Any], Any]:
        """Runs an equation with bodies compiled. Returns its results, and whether it hid anything."""
        return self.cached(hiding.watched, self.cached(_jaxpr_of, eqn))((), *arrays)

    def call(self, body: compat.Body, args: list[Any], address: BodyAddress) -> list[Any]:
        """Runs a body compiled if that gives finite results and hides nothing, for then nothing inside it matters."""
        if body.jaxpr.effects or _any_blamed(args):
            return self.step_through(body, args, address)
        run = functools.partial(self.cached(hiding.watched, body.jaxpr), body.consts, *args)
        results, hid = run()
        states = list(map(state_of, results))
        if not any(states) and not hid:
            return results
        del results
        results = self.step_through(body, args, address)
        if self.earliest(results) or _accounts_for(_masked(results), states):
            return results
        # Fused code rounds in its own way. Where that alone breaks a result, the whole call is to blame.
        code = self.begin(Onset(self.node, self.steps))
        return [Blamed(x, code) if state else x for x, state in zip(run()[0], states)]

    def earliest(self, results: Sequence[Any]) -> Onset | None:
        """Returns where the first of the NaNs began, or else the first of the infs that are not meant."""
        keys = [spread.least_keys(value) for value in results if isinstance(value, Blamed)]
        code = min(map(min, keys), default=int(CLEAN)) % spread.INF
        if code >= DELIBERATE:
            return None
        return self.origins[code]._replace(is_hidden=all(shown % spread.INF >= DELIBERATE for shown, _ in keys))

    def primitive(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        """Runs a primitive on the bare arrays, and then blames its results and the refs that it writes."""
        name, arrays = eqn.primitive.name, [_opened(arg).array for arg in args]
        operands = [_opened(self.contents(arg)) for arg in args]
        if compat.tag_of(eqn) == "shard_map" and not eqn.effects:
            results, hid = self._alone(eqn, arrays)
        else:
            results, hid = list(super().primitive(eqn, index, arrays, run)), False
        # A ref cannot carry blame itself, so `_stored` keeps its blamed contents.
        if name == "new_ref":
            self._stored[id(results[0])] = results[0], args[0]
            return results
        if name in ("freeze", "free_ref"):
            self._stored.pop(id(args[0]), None)
            return [_closed(out, *operands[0][1:]) for out in results]
        if hiding.hider_of(eqn, 0, arrays):  # no result would show a literal NaN
            origin = Onset(self.node, self.steps, traceback=eqn.source_info.traceback)
            operands = [x._replace(codes=self.begin(origin, True)) if _is_bad_literal(x) else x for x in operands]
        changed = [] if name == "get" else list(filter(is_ref, args))
        outs = [*results, *(ref[...] for ref in changed)]
        blamed = [self._blame(eqn, at, operands, out, bool(hid)) for at, out in enumerate(outs)]
        self._stored.update((id(ref), (ref, value)) for ref, value in zip(changed, blamed[len(results) :]))
        return blamed[: len(results)]

    def _blame(self, eqn: core.JaxprEqn, position: int, operands: list[Blamed], out: Any, hid: bool) -> Any:
        """Returns the result `out` with its codes and hidden keys. `hid` says that a body of `eqn` hid something."""
        is_broken = state_of(out) != FINITE
        is_touched = is_broken or hid or any(x.codes is not None or x.hidden is not None for x in operands)
        if not is_touched or not _is_array(out):
            return out
        origin = Onset(self.node, self.steps, traceback=eqn.source_info.traceback)
        args = [x._replace(array=_as_numbers(x.array)) for x in operands if _is_array(x.array)]
        codes = hider = None
        with eqn.ctx.manager:
            if is_broken:
                fresh = self.begin(origin, is_written=any(map(_is_bad_literal, args)))
                codes = spread.codes_of(eqn, position, args, out, fresh)
            if compat.tag_of(eqn) != "shard_map" and not _skips_nans(self.node):
                hider = hiding.hider_of(eqn, position, [x.array for x in operands])
            hidden = spread.hidden_in(eqn, position, args, _as_numbers(out), hider)
        if hid:  # somewhere in a body that cannot be followed
            least = min((key for x in args for key in spread.least_keys(x)), default=int(CLEAN))
            hidden = np.int32(least) if least % spread.INF < DELIBERATE else self.begin(origin)
        return _closed(out, codes, hidden)

    def plain(self, value: Any) -> Any:
        return _opened(value).array

    def decided(self, values: list[Any], predicate: Any, operands: list[Any]) -> list[Any]:
        """If a hidden NaN decided the predicate, marks all that the branch or step gives or writes as decided by it."""
        doubt = _opened(predicate).hidden
        if doubt is None:
            return values

        def doubted(value: Any) -> Any:
            if not _is_array(self.plain(value)):
                return value
            array, codes, hidden = _opened(value)
            keys = doubt
            if doubt.ndim:  # under `vmap`: one for each element, on the leading axes
                keys = jnp.broadcast_to(jnp.expand_dims(doubt, tuple(range(doubt.ndim, array.ndim))), array.shape)
            return Blamed(array, codes, keys if hidden is None else jnp.minimum(hidden, keys))

        self._stored.update([(id(ref), (ref, doubted(self.contents(ref)))) for ref in filter(is_ref, operands)])
        return list(map(doubted, values))

    def layer(self, value: Any, index: int) -> Any:
        take = super().layer
        array, codes, hidden = (take(x, index) if np.ndim(x) else x for x in _opened(value))
        if codes is None or state_of(array) == FINITE:
            codes = None
        elif not value.codes.ndim and codes != DELIBERATE and self.origins[int(codes)].given is not None:
            codes = self.begin(self.origins[int(codes)]._replace(steps=self.steps))  # one layer of a stacked weight
        return _closed(array, codes, None if hidden is None or hidden.min() == CLEAN else hidden)

    def stack(self, values: list[Any]) -> Any:
        arrays, codes, hidden = zip(*map(_opened, values))

        def stacked(numbers: Sequence[Any], absent: Any) -> Any:
            if all(each is None for each in numbers):
                return None
            numbers = [absent if each is None else each for each in numbers]
            if (one := spread.shared(numbers)) is not None:
                return one
            return jnp.stack([jnp.zeros_like(_as_numbers(x), jnp.int32) + each for x, each in zip(arrays, numbers)])

        any_code = next((code for code in codes if code is not None), None)
        return _closed(jnp.stack(arrays), stacked(codes, any_code), stacked(hidden, CLEAN))


def _jaxpr_of(eqn: core.JaxprEqn) -> Any:
    """Returns a jaxpr of just this equation."""
    operands = [core.Var(atom.aval) for atom in eqn.invars]
    results = [core.Var(var.aval) for var in eqn.outvars]
    debug_info = compat.bodies(eqn)[0].jaxpr.debug_info.with_unknown_names()
    return core.Jaxpr([], operands, results, [eqn.replace(invars=[*operands], outvars=results)], debug_info=debug_info)


def _any_blamed(values: Sequence[Any]) -> bool:
    return any(isinstance(value, Blamed) for value in values)


def _is_array(value: Any) -> bool:
    """Returns False for refs and tokens."""
    return not is_ref(value) and isinstance(jax.typeof(value), jax.core.ShapedArray)


def _as_numbers(array: Any) -> Any:
    """Returns an array of the same shape that can be computed with. A random key becomes one number."""
    return jax.random.key_data(array).sum(-1) if is_key(jax.typeof(array)) else array


def _skips_nans(node: Expr) -> bool:
    return any(each.tag == "function_call" and each.name in hiding.SKIP_NANS for each in node._ancestry)


def _is_bad_literal(value: Blamed) -> bool:
    """Returns whether it is a NaN or inf that stands in the code. Any other has been checked, and has a code."""
    x = value.array
    is_unchecked = value.codes is None and (not isinstance(x, jax.Array) or (is_inexact(x) and not x.ndim))
    return is_unchecked and state_of(np.asarray(x)) != FINITE


def _written(atom: Any, value: Any) -> Any:
    """Marks a literal -inf as meant. For any other literal NaN or inf, its first reader answers."""
    if not isinstance(atom, core.Literal) or not is_inexact(atom.aval):
        return value
    array = np.asarray(value, dtype_of(atom.aval))
    return Blamed(array, np.int32(DELIBERATE)) if (array == -np.inf).all() else value


def _is_mask(array: Any) -> bool:
    return bool((array == 0).any() and ((array == 0) | (array == -np.inf)).all())


def _masked(results: Sequence[Any]) -> list[int]:
    """Returns the states of results that are known to hold at most a mask's -inf."""
    return [FINITE if _opened(value).codes is None else ONLY_MINUS_INF for value in results]


def _accounts_for(allowed: Sequence[int], states: Sequence[int]) -> bool:
    """Returns whether no result of the compiled run, with these `states`, is worse than stepping has `allowed`."""
    return all(state <= limit for state, limit in zip(states, allowed))


def first_origin(root: Expr, label: Label, body: compat.Body, arrays: list[Any]) -> Onset | None:
    """Returns where the NaN or inf in the results began, or None if both stepped and compiled runs are sound."""
    tracker = _Tracker(root, label)
    own_body, own_arrays = with_own_refs(body, arrays)
    refs = [
        tracker.given(own, False, source)
        for own, source in zip([*own_body.consts, *own_arrays], [*body.consts, *arrays])
        if is_ref(own)
    ]
    args = [array if is_ref(array) else tracker.given(array, is_constant=False) for array in own_arrays]
    results = tracker.step_through(own_body, args, ())
    if origin := tracker.earliest([*results, *map(tracker.contents, refs)]):
        return origin
    # Stepping found nothing, but the fused program may still overflow.
    allowed = _masked(results)
    del results
    states = list(map(state_of, tracker.at_once(*with_own_refs(body, arrays))))
    return None if _accounts_for(allowed, states) else Onset(root, {})
