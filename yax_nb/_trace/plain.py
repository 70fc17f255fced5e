"""A model with no modules: a function, and the argument that holds its weights. It is what `weights=` traces.

The whole function is one call of a module, `Function`, which holds all those weights. So the recipes on weights need to
know nothing more, and Haiku and Keras need no adapter. Inside that call each `jax.named_scope` becomes a group.
`_tree/reading.py` tells which nodes read which weights.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend import core

from yax_nb._errors import TraceError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Args, Held, Host, Kwargs, Model
from yax_nb._frameworks.plain import FRAMEWORK
from yax_nb._frameworks.pytrees import is_array, is_atomic, is_tracer
from yax_nb._jaxpr import compat
from yax_nb._trace.frames import ModuleFrame
from yax_nb._trace.groups.regrouping import Regrouper, scopes_in
from yax_nb._trace.groups.units import own_bodies
from yax_nb._trace.running.isolation import Isolated
from yax_nb._trace.running.recorder import running_recorder
from yax_nb._trace.running.regions import Region
from yax_nb._tree.reading import Function
from yax_nb._tree.symbols import KeyPath, plain_keys


class WithWeights:
    """Wraps `fn` so that a trace sees it as one module. The argument at `where` holds its weights."""

    def __init__(self, fn: Callable[..., Any], where: int | str) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.where = fn, where

    def __reduce__(self) -> tuple[Any, ...]:
        return WithWeights, (self.fn, self.where)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (recorder := running_recorder()) is None:
            return self.fn(*args, **kwargs)
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        weights = given.pop(self.where, None)
        if is_array(weights) or not any(map(is_array, jax.tree.leaves(weights))):
            raise TraceError(
                f"`weights={self.where!r}` names an argument that this call lacks, or that is no container of arrays. "
                "Pass the arrays in a dict, a list or another pytree, at that position or by that keyword."
            )
        model = Model(FRAMEWORK, Function.__name__, recorder.path)
        return recorder.module(_Whole(self, weights, model), *paths.rewrite_call(given, {}))


@dataclass
class _Whole(Host):
    """Hosts the call of the whole function as if it were a module's. Its arguments are all but the weights."""

    traced: WithWeights
    weights: Any
    model: Model

    def __post_init__(self) -> None:
        self.module, self.module_ty, self.name, self.path = None, Function, None, ()
        self.method, self.function = "__call__", self.traced.fn

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        """Traces the function in a region, and evaluates that with each named scope as a group."""
        recorder, where = running_recorder(), self.traced.where
        assert recorder is not None

        def call(_: None, args: Args, kwargs: Kwargs) -> Any:
            weights = jax.tree.map(lambda leaf: leaf, self.weights)  # the function may change its containers
            if isinstance(where, str):
                return self.traced.fn(*args, **{where: weights, **kwargs})
            return self.traced.fn(*args[:where], weights, *args[where:], **kwargs)

        # No Python runs in a scope's call, so what edits need to see there is noted now.
        stack, known = recorder.stack, len(recorder.stack.frames)
        actions = (each for program in stack.open.programs for plan in program.plans for each in plan.actions.values())
        region = Region(stack, Isolated(call, None, args, kwargs), [getattr(each, "watched", None) for each in actions])
        if any(isinstance(frame, ModuleFrame) for frame in list(stack.frames.values())[known:]):
            raise TraceError("This function calls modules, which know their own weights. Leave out `weights=`.")
        # A scope owns the weights that it reads, and what is made of those alone. All else is its arguments.
        own = set(map(id, jax.tree.leaves(self.weights)))
        kinds = [_WEIGHT if id(x) in own else _DATA if is_tracer(x) else _CONSTANT for x in region.body.consts]
        weights = _made_of_weights(region.body.jaxpr, dict(zip(region.body.jaxpr.constvars, kinds)))
        found = (
            each for body in own_bodies(region).values() for each in scopes_in(body, range(len(body.units)), weights)
        )
        scopes = [each for each in found if not each.body.is_differentiated(each.units)]
        return region.evaluate(Regrouper(recorder, None, scopes))

    def fields(self) -> dict[str, Any]:
        return {}

    def all_variables(self) -> list[Held]:
        keyed = jax.tree.leaves_with_path(self.weights, is_leaf=is_atomic)
        return [Held("params", plain_keys(keys), leaf) for keys, leaf in keyed if is_array(leaf)]

    own_variables = all_variables

    def read(self, path: KeyPath) -> Any:
        return paths.read(self.weights, path)

    def with_weights(self, changes: Mapping[KeyPath, Any], then: Callable[[Host], Any]) -> Any:
        return then(replace(self, weights=paths.rewrite(self.weights, changes)))


_CONSTANT, _WEIGHT, _DATA = range(3)  # a result is of the highest kind among its operands


def _made_of_weights(jaxpr: core.Jaxpr, kinds: dict[core.Var, int]) -> set[core.Var]:
    """Returns the variables that depend on weights and on no data, also in bodies. `kinds` has those of the inputs."""
    found = set()
    for eqn in jaxpr.eqns:
        given: Sequence[int] = [kinds.get(x, _CONSTANT) if isinstance(x, core.Var) else _CONSTANT for x in eqn.invars]
        kinds.update(dict.fromkeys(eqn.outvars, max(given, default=_CONSTANT)))
        if not compat.bodies(eqn):
            continue
        for body, slots in zip(compat.bodies(eqn), compat.body_operands(eqn)):
            inner = [_DATA] * len(body.jaxpr.invars) if slots is None else [given[slot] for slot in slots]
            found |= _made_of_weights(body.jaxpr, dict(zip(body.jaxpr.invars, inner)))
    return found | {var for var, kind in kinds.items() if kind == _WEIGHT}
