"""Traces a call with stand-ins in the places of some weights, and makes sure that it leaves those as they are.

A write to a stand-in could not be stored: it would be lost, or a decoded or lowered copy would replace the weight.
But a lifted transform hands every param back, so a new array is no proof of a write. The one test is whether the
array that the call leaves behind is, in its jaxpr, the very input that it was given.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP, Args, Host, Kwargs
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.markers import marker_p
from yax_nb._jaxpr.walker import BodyRun, Walker
from yax_nb._trace.running.isolation import Inner, Isolated
from yax_nb._tree.symbols import KeyPath, path_text


class StandIns:
    """`changes` has an abstract array in its box or variable for each stand-in, and `DROP` for what is to be hidden.

    Its paths are those of the host's model. With no host they are places among the arguments.
    """

    def __init__(self, changes: Mapping[KeyPath, Any], inner: Inner, host: Any, args: Args, kwargs: Kwargs) -> None:
        self._changes, self._inner = changes, inner
        self.isolated = Isolated(self._swapped, host, args, kwargs)
        self.paths = [path for path, holder in changes.items() if holder is not DROP]
        self._left: dict[KeyPath, Any] = {}

    def trace(self) -> compat.Body:
        """Returns the call as a function of the stand-ins. Its last results are what the call left in their places."""

        def run(*arrays: Any) -> list[Any]:
            self.arrays = dict(zip(self.paths, arrays))
            return [*self.isolated.run(), *self._left.values()]

        self._body = compat.body_of(jax.make_jaxpr(run)(*(paths.contents(self._changes[at]) for at in self.paths)))
        return self._body

    def written(self) -> list[KeyPath]:
        """Returns the paths of the stand-ins that the call has changed."""
        jaxpr = self._body.jaxpr
        given = dict(zip(self.paths, jaxpr.invars))
        makers = _makers(jaxpr) if self._left else {}
        results = zip(reversed(self._left), reversed(jaxpr.outvars))
        return [path for path, result in results if _passed_on(makers, result) != (given[path], ())]

    def finish(self, walker: Walker, values: Sequence[Any], then: Any = lambda value, run: value) -> Any:
        """Evaluates the call with these values for the stand-ins. `then` makes an array of each result."""
        for path in self.written():
            raise EditError(
                f"The model writes to a param in its call, {path_text(path)}, as some weight norms and spectral "
                "norms do. This edit hands it a changed copy, so the write would be lost or spoil the "
                "stored weight. Leave that module out of the selection, or edit it with `wrap`."
            )
        results = walker.run(self._body, values, run := BodyRun(()))
        return self.isolated.finish([then(result, run) for result in results[: len(results) - len(self._left)]])

    def _swapped(self, host: Host | None, args: Args, kwargs: Kwargs) -> Any:
        changes = {**self._changes, **{at: paths.refilled(self._changes[at], x) for at, x in self.arrays.items()}}
        if host is not None:
            return host.with_weights(changes, lambda twin: self._call(twin.read, twin, args, kwargs))
        with paths.swapped({**dict(enumerate(args)), **kwargs}, changes) as arguments:
            return self._call(functools.partial(paths.read, arguments), None, *paths.rewrite_call(arguments, {}))

    def _call(self, read: Any, host: Host | None, args: Args, kwargs: Kwargs) -> Any:
        out = self._inner(host, args, kwargs)
        left = {path: paths.contents(read(path)) for path in self.arrays}
        self._left = {path: 0 if x is None else x for path, x in left.items() if x is not self.arrays[path]}
        return out


def _makers(jaxpr: Any) -> dict[int, tuple[Any, int]]:
    return {id(var): (eqn, at) for eqn in jaxpr.eqns for at, var in enumerate(eqn.outvars)}


def _passed_on(makers: Mapping[int, tuple[Any, int]], atom: Any) -> tuple[Any, tuple[int, ...]]:
    """Follows a value back for as long as it is only handed on. Returns its source, and how that is transposed."""
    if id(atom) not in makers:
        return atom, ()
    eqn, at = makers[id(atom)]
    operand, order = None, eqn.params.get("permutation", ())
    if eqn.primitive is marker_p or eqn.primitive.name in ("transpose", "sharding_constraint", "reshard", "copy"):
        operand = eqn.invars[0]
    elif compat.tag_of(eqn) in ("function_call", "remat", "shard_map", "scan"):
        jaxpr = compat.bodies(eqn)[0].jaxpr
        source, inside = _passed_on(_makers(jaxpr), jaxpr.outvars[at])
        position = next((index for index, var in enumerate(jaxpr.invars) if var is source), None)
        if position is not None and not inside and eqn.invars[position].aval.shape == atom.aval.shape:
            operand = eqn.invars[position]
    if operand is None:
        return atom, ()
    source, before = _passed_on(makers, operand)
    order = tuple(before[axis] for axis in order) if before and order else before or order
    return source, () if list(order) == sorted(order) else order
