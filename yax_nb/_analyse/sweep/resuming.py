"""A jaxpr that is run again and again with a change in one of its inputs, without redoing what comes before that.

An edit in layer 20 leaves layers 0 to 19 as they were. So its run takes their values from the unedited one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from yax_nb._analyse.calls import with_new_refs
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.markers import renamed
from yax_nb._jaxpr.walker import BodyRun, Walker, last_uses

Resume = Callable[[Sequence[Any], Any], list[Any]]  # of the arguments and a stage


class Resumable:
    """Cuts a jaxpr into stages, each beginning where one of the inputs `changing` is first read.

    It stays one program. Each stage stands in a `cond`, whose other branch hands on what the first run kept of it. Cuts
    are left out until that takes no more than `budget` bytes.
    """

    def __init__(self, jaxpr: core.Jaxpr, changing: Sequence[int], budget: int) -> None:
        watched = [jaxpr.invars[index] for index in changing]
        self._jaxpr = jaxpr = _opened(jaxpr, set(watched))
        self._last_use = last_uses(jaxpr)
        readers = reversed(list(enumerate(jaxpr.eqns)))
        first_use = {atom: at for at, eqn in readers for atom in eqn.invars if isinstance(atom, core.Var)}
        firsts = [first_use.get(var, len(jaxpr.eqns)) for var in watched]
        # A stage with an effect cannot be skipped.
        cuts = [] if jaxpr.effects else sorted(set(firsts) - {0, len(jaxpr.eqns)})
        while cuts and sum(_bytes(var.aval) for kept in self._kept(cuts) for var in kept) > budget:
            cuts = cuts[1::2]
        self._cuts, self._outputs = cuts, self._kept(cuts)
        self.stages = np.searchsorted(cuts, firsts, side="right").astype(np.int32)  # for each of `changing`
        self._compiled: dict[Any, Any] = {}

    def start(self, consts: Sequence[Any], args: Sequence[Any]) -> tuple[list[Any], Resume]:
        """Runs all stages. Returns the results, and a function that runs again from a later stage."""
        blank = [[np.zeros(var.aval.shape, var.aval.dtype) for var in kept] for kept in self._outputs]
        # Ahead of time, since `jit` would compile again once what is kept lies on a device.
        key = tuple(getattr(array, "sharding", None) for array in (*consts, *args))
        if key not in self._compiled:
            self._compiled = {key: jax.jit(self._run).lower(list(consts), list(args), blank, np.int32(0)).compile()}
        compiled = self._compiled[key]

        def run(args: Sequence[Any], kept: Any, stage: Any) -> Any:
            return compiled(with_new_refs(consts), with_new_refs(args), kept, stage)

        results, kept = run(args, blank, np.int32(0))
        return results, lambda args, stage: run(args, kept, stage)[0]

    def _kept(self, cuts: Sequence[int]) -> list[list[Any]]:
        """Returns, for each stage but the last, the variables that it makes for later ones."""
        made = ((self._jaxpr.eqns[start:stop], stop) for start, stop in zip([0, *cuts], cuts))
        return [[v for eqn in eqns for v in eqn.outvars if self._last_use.get(v, -1) >= stop] for eqns, stop in made]

    def _run(self, consts: Sequence[Any], args: Sequence[Any], kept: Any, stage: Any) -> tuple[list[Any], Any]:
        """Runs from `stage` on, with the earlier stages' values from `kept`. Returns the results and what to keep."""
        jaxpr = self._jaxpr
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        for number, (start, stop, outputs) in enumerate(zip([0, *self._cuts], self._cuts, self._outputs)):
            made = lax.cond(
                number >= stage,
                lambda: _evaluate(jaxpr.eqns[start:stop], env, outputs),  # noqa: B023
                lambda: kept[number],  # noqa: B023
            )
            env.update(zip(outputs, made))
        results = _evaluate(jaxpr.eqns[max(self._cuts, default=0) :], env, jaxpr.outvars)
        return results, [[lax.convert_element_type(env[v], v.aval.dtype) for v in each] for each in self._outputs]


def _bytes(aval: Any) -> float:
    """Returns the cost of keeping a value. It is infinite for what NumPy cannot hold, such as a random key."""
    is_plain = isinstance(aval, jax.core.ShapedArray) and isinstance(aval.dtype, np.dtype) and aval.dtype.itemsize
    return math.prod(aval.shape) * aval.dtype.itemsize if is_plain else math.inf


def _evaluate(eqns: Sequence[core.JaxprEqn], known: dict[Any, Any], wanted: Sequence[Any]) -> list[Any]:
    run = BodyRun((), env=dict(known))
    Walker().evaluate(eqns, run)
    return list(map(run.read, wanted))


def _opened(jaxpr: core.Jaxpr, watched: set[Any]) -> Any:
    """Inlines the `jit`s that take a watched variable, so that there can be a cut inside them."""

    def walk(eqns: Sequence[core.JaxprEqn], names: dict[Any, Any], is_copy: bool) -> Iterator[Any]:
        for eqn in eqns:
            operands = renamed(eqn.invars, names)
            is_watched = any(isinstance(atom, core.Var) and atom in watched for atom in operands)
            if is_watched and eqn.primitive.name == "jit" and not (body := compat.bodies(eqn)[0]).consts:
                inner = dict(zip(body.jaxpr.invars, operands, strict=True))
                yield from walk(body.jaxpr.eqns, inner, True)
                names.update(zip(eqn.outvars, renamed(body.jaxpr.outvars, inner)))
            else:
                if is_copy:  # several calls may share one body
                    names.update((var, core.Var(var.aval)) for var in eqn.outvars)
                yield eqn.replace(invars=operands, outvars=renamed(eqn.outvars, names))

    names: dict[Any, Any] = {}
    eqns = list(walk(jaxpr.eqns, names, False))
    return jaxpr.replace(eqns=eqns, outvars=renamed(jaxpr.outvars, names))
