"""The walker on real arrays: one equation at a time, with loops as Python loops.

`find_nan` has to look at values between equations, and to decide from them what to do next, which no traced program
can. `Stepper` is the interpreter for that. `op_by_op` uses it to avoid compiling one huge program, and `operands_of` to
stop at one equation.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from yax_nb._analyse.calls import is_ref, with_new_refs
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.compat import BodyAddress
from yax_nb._jaxpr.markers import marker_p
from yax_nb._jaxpr.walker import BodyRun, Walker, keep_finished, last_uses
from yax_nb._trace.folding.spans import span_of
from yax_nb._tree.nodes import Expr, kept_on_node, walk
from yax_nb._tree.primitives import CONTROL_FLOW

# The node that an equation, at an index of a body, stands for. None leaves it to the enclosing equation.
Label = Callable[[Any, BodyAddress, int], Expr | None]
Steps = Mapping[Expr, int]  # the running iteration of each enclosing loop
# Any other equation runs as one primitive. In a `shard_map`, each device has its own values.
OPENED = ("function_call", "remat", *CONTROL_FLOW)


def by_place(root: Expr) -> Label:
    """Returns a `Label` for the jaxpr that `root` was folded from. It knows the nodes that are a single equation."""
    places = ((span_of(node), node) for node in walk(root) if node.parent and not span_of(node).frame)
    nodes = {(place.address, place.start): node for place, node in places if place.stop == place.start + 1}
    return lambda _, address, index: nodes.get((address, index))


def can_open(eqn: core.JaxprEqn) -> bool:
    """Returns whether a `Stepper` can go into this equation's bodies."""
    return compat.tag_of(eqn) in OPENED


def with_own_refs(body: compat.Body, arrays: Sequence[Any]) -> tuple[compat.Body, list[Any]]:
    """Returns the body and arrays with each ref copied, so that repeated runs leave the caller's as they were."""
    return compat.Body(body.jaxpr, with_new_refs(body.consts)), with_new_refs(arrays)


@kept_on_node
def _cache_of(root: Expr) -> Callable[..., Any]:
    """Returns a function that calls `make(key)` only once, so that all runs of one tree share their compilations."""
    return functools.lru_cache(768)(operator.call)


class Stepper(Walker):
    """Runs a jaxpr eagerly, and frees each value after its last use.

    Subclasses override `primitive` to run an equation, and `call` to choose between stepping through a body and
    compiling it. One that wraps its values also overrides `plain`, `decided`, `layer` and `stack`, through which
    control flow handles them. `node` and `steps` always tell where the run is.
    """

    def __init__(self, root: Expr, label: Label) -> None:
        super().__init__()
        self.label, self.node = label, root
        self.steps: Steps = {}
        self._last_uses = functools.cache(last_uses)
        self.cached = _cache_of(root)
        self._jaxprs: dict[BodyAddress, core.Jaxpr] = {}

    def primitive(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        """Runs an equation that is not opened."""
        return super().bind(eqn, index, args, run)

    def call(self, body: compat.Body, args: list[Any], address: BodyAddress) -> list[Any]:
        """Runs a body: a function, a branch, or one step of a loop."""
        return self.step_through(body, args, address)

    def step_through(self, body: compat.Body, args: list[Any], address: BodyAddress) -> list[Any]:
        """Runs a body one equation at a time."""
        self._jaxprs[address] = body.jaxpr
        return self.run(body, args, BodyRun(address))

    def at_once(self, body: compat.Body, args: list[Any]) -> list[Any]:
        """Runs a body compiled."""
        return self.cached(compat.jitted, body.jaxpr)(body.consts, *args)

    def plain(self, value: Any) -> Any:
        """Returns the bare array of a value."""
        return value

    def decided(self, values: list[Any], predicate: Any, operands: list[Any]) -> list[Any]:
        """Returns the results of a branch or of a loop's step, which `predicate` chose."""
        return values

    def layer(self, value: Any, index: int) -> Any:
        """Returns what one step of a scan gets of a scanned operand."""
        return lax.dynamic_index_in_dim(value, index, keepdims=False)

    def stack(self, values: list[Any]) -> Any:
        """Returns one result of a scan, from what each step gave."""
        return jnp.stack(values)

    def bind(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        """Runs `equation` with `node` set, and drops the operands and results that nothing reads later."""
        last_use = self._last_uses(self._jaxprs[run.address])
        for atom in eqn.invars:
            if isinstance(atom, core.Var) and last_use[atom] == index:
                run.env.pop(atom, None)
        if eqn.primitive is marker_p:
            results: Sequence[Any] = args[:1]
        else:
            outer = self.node, self.steps
            self.node = self.label(eqn, run.address, index) or self.node
            results = self.equation(eqn, index, args, run)
            self.node, self.steps = outer
        return [value if var in last_use else None for var, value in zip(eqn.outvars, results)]

    def equation(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        """Runs control flow in Python, with `call` for each body, and hands anything else to `primitive`."""
        tag, bodies = compat.tag_of(eqn), compat.bodies(eqn)
        if not can_open(eqn) or (tag == "scan" and not eqn.params["length"]):
            return self.primitive(eqn, index, args, run)

        # Under `vmap` we add `keep_finished` as a third body, so that a subclass sees its equations too.
        if tag == "while" and (live := bodies[0].jaxpr.outvars[0].aval).shape:
            carry = [var.aval for var in eqn.outvars]
            bodies = [*bodies, compat.body_of(jax.make_jaxpr(keep_finished)(live, carry, carry))]

        def call(args: list[Any], branch: int = 0) -> list[Any]:
            return self.call(bodies[branch], args, (*run.address, (index, branch)))

        with eqn.ctx.manager:
            if tag == "cond":
                branch = min(max(int(self.plain(args[0])), 0), len(bodies) - 1)
                return self.decided(call(args[1:], branch), args[0], args)
            if tag == "scan":
                return self._scan(eqn, args, call)
            return self._while(eqn, args, call) if tag == "while" else call(args)

    def _scan(self, eqn: core.JaxprEqn, args: list[Any], call: Callable[..., list[Any]]) -> list[Any]:
        consts, carries = compat.scan_layout(eqn)
        carry, length = args[consts : consts + carries], eqn.params["length"]
        columns: list[list[Any]] = [[None] * length for _ in eqn.outvars[carries:]]
        for step in reversed(range(length)) if eqn.params["reverse"] else range(length):
            self.steps = {**self.steps, self.node: step}
            carry = call([*args[:consts], *carry, *(self.layer(xs, step) for xs in args[consts + carries :])])
            for column in reversed(columns):
                column[step] = carry.pop()
        # Each column is popped, so that its pieces are freed before the next is stacked.
        return [*carry, *(self.stack(columns.pop(0)) for _ in range(len(columns)))]

    def _while(self, eqn: core.JaxprEqn, args: list[Any], call: Callable[..., list[Any]]) -> list[Any]:
        tested, used = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        carry, step = args[tested + used :], 0
        while True:
            (live,) = call([*args[:tested], *carry], 0)
            carry = self.decided(carry, live, args)
            if not np.any(self.plain(live)):
                return carry
            self.steps = {**self.steps, self.node: step}
            stepped, step = call([*args[tested : tested + used], *carry], 1), step + 1
            carry = call([live, *stepped, *carry], 2) if np.ndim(self.plain(live)) else stepped


class _Dispatcher(Stepper):
    """Opens only the calls that lead to the function named `shared`, and runs every other equation whole."""

    def __init__(self, root: Expr, shared: str) -> None:
        super().__init__(root, lambda *_: None)
        self._shared = shared

    def _holds_shared(self, eqn: core.JaxprEqn) -> bool:
        calls = (each for body in compat.bodies(eqn) for each in body.jaxpr.eqns if compat.bodies(each))
        return any(each.params.get("name") == self._shared or self._holds_shared(each) for each in calls)

    def equation(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        is_open = compat.tag_of(eqn) in ("function_call", "remat") and self._holds_shared(eqn)
        return super().equation(eqn, index, args, run) if is_open else self.primitive(eqn, index, args, run)


def op_by_op(root: Expr, shared: Callable[..., Any], fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """As `jax.jit(fn)` for arguments like these, but like equations share one compilation, and nothing is fused.

    Inner calls are compiled whole, unless they call the jitted function `shared`. Loops always are.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    jaxpr, consts = compat.body_of(traced)
    needed, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    dispatcher = _Dispatcher(root, shared.__name__)
    body, structure = compat.Body(needed, consts), jax.tree.structure(shapes)
    return lambda *args: jax.tree.unflatten(structure, dispatcher.step_through(body, jax.tree.leaves(args), ()))


class _Reached(Exception):
    """Ends the run at the wanted equation, and carries its operands."""


class _Fetcher(Stepper):
    """Steps only through the bodies on the way to one equation, and raises `_Reached` there."""

    def __init__(self, target: Expr, steps: Steps) -> None:
        super().__init__(target._root, by_place(target._root))
        self.span, self.wanted = span_of(target), steps

    def equation(self, eqn: core.JaxprEqn, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        if (run.address, index) == (self.span.address, self.span.start):
            raise _Reached(*(arg[...] if is_ref(arg) else jnp.asarray(arg) for arg in args))
        return super().equation(eqn, index, args, run)

    def call(self, body: compat.Body, args: list[Any], address: BodyAddress) -> list[Any]:
        is_due = all(self.wanted.get(loop, step) == step for loop, step in self.steps.items())
        if is_due and self.span.address[: len(address)] == address:
            return self.step_through(body, args, address)
        return self.at_once(body, args)


def operands_of(node: Expr, steps: Steps, body: compat.Body, arrays: list[Any]) -> tuple[Any, ...]:
    """Runs up to an equation in one iteration of its loops, and gives what it is about to read."""
    try:
        _Fetcher(node, steps).step_through(*with_own_refs(body, arrays), ())
    except _Reached as reached:
        return reached.args
    return ()
