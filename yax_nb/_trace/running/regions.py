"""Rewrites the equations of one call while the trace runs.

The call is traced on its own, rewritten, and evaluated in the enclosing trace. So a replacement sees what
the module's own code sees, and enclosing transforms, differentiation included, apply to the new code.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from types import CodeType
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching

from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.walker import BodyRun, Splice, Walker
from yax_nb._trace.folding.fold import TreeBuilder
from yax_nb._trace.folding.grouping import EquationContext
from yax_nb._trace.folding.spans import plans_at, span_of
from yax_nb._trace.folding.variables import Inputs
from yax_nb._trace.frozen import frozen_updates, frozen_weights
from yax_nb._trace.running.isolation import Inner, Isolated
from yax_nb._trace.running.stack import WHOLE_PROGRAM, CallStack
from yax_nb._trace.running.watching import noting
from yax_nb._tree.naming import kind_of
from yax_nb._tree.node import Setting
from yax_nb._tree.nodes import Expr, preorder
from yax_nb._tree.symbols import Symbol, Var


class Region:
    """One call, traced on its own as `body`, and not evaluated yet. `finish` or `evaluate` does that.

    `watched` has the code of the functions whose Python arguments are to be noted. Entries that are None are ignored.
    """

    def __init__(self, stack: CallStack, isolated: Isolated, watched: Iterable[CodeType | None] = ()) -> None:
        self.frame, self.isolated = stack.open.frame, isolated

        def run() -> list[Any]:
            stack.open.restart()
            with jax.named_scope(WHOLE_PROGRAM) if self.frame.kind == "root" else nullcontext():
                return isolated.run()

        with noting(frozenset(filter(None, watched))):
            self.body = compat.body_of(jax.make_jaxpr(run)())
        self.context, self.frames = EquationContext(self.frame, Setting(path=self.frame.path), ()), stack.frames

    @cached_property
    def _folded(self) -> tuple[list[Expr], list[Symbol], dict[Var, Any]]:
        """The region's top-level nodes, its results and its constants."""
        builder = TreeBuilder(self.body, self.frames, Inputs((), (), ()))
        return *builder.fold(self.context), builder.consts

    @property
    def consts(self) -> dict[Var, Any]:
        """The values that the call has closed over, by their symbols. Its arguments and weights are among them."""
        return self._folded[2]

    def hold_frozen(self) -> dict[Expr, Splice]:
        """Keeps a training step from moving its frozen weights. Returns the splices that drop their updates."""
        tops, results, consts = self._folded
        frozen = frozen_weights(self.nodes())
        for symbol, array in consts.items():  # a variable that is changed in place simply keeps its array
            if symbol in frozen and self.isolated.keep(array, results):
                del frozen[symbol]
        updates = frozen_updates(frozen, tops, results) if frozen else {}
        return {node: in_place_of(node, functools.partial(_unmoved, side)) for node, side in updates.items()}

    def nodes(self) -> Iterator[Expr]:
        """Yields all the region's nodes in document order."""
        return preorder(self._folded[0], lambda node: node.children)

    def finish(self, splices: Mapping[Expr, Splice], rewritten: Sequence[compat.BodyAddress] = ()) -> Any:
        """Evaluates the call with these nodes replaced. The bodies `rewritten` are issued anew in any case."""
        placed: dict[tuple[compat.BodyAddress, int], Splice] = {}
        for node, splice in splices.items():
            span = span_of(node)
            if placed.setdefault((span.address, span.start), splice) is not splice:
                raise EditError(
                    f"`{kind_of(node)}` is the first step of a function that is edited too. "
                    "Edit the function or its steps, not both."
                )
        return self.evaluate(Walker(placed, rewritten=rewritten))

    def evaluate(self, walker: Walker) -> Any:
        """Evaluates the call with this walker in the enclosing trace, and commits the state that it changes."""
        return self.isolated.finish(walker.run(self.body, (), BodyRun(())))


def in_place_of(node: Expr, fn: Callable[[BodyRun, Callable[..., list[Any]], list[Any]], Sequence[Any]]) -> Splice:
    """Returns a splice that calls `fn(run, original, operands)` in place of a node's equations."""
    span = span_of(node)
    return Splice(span.stop, span.operands, span.results, fn)


# The index of the running iteration of the enclosing scans. Its operand only keeps it inside the loop.
# Its parameter `edit` is the token of the plan that asks.
iteration_p = core.Primitive("yax_iteration")
iteration_p.def_abstract_eval(lambda *_, edit: jax.core.ShapedArray((), jnp.int32))
batching.primitive_batchers[iteration_p] = lambda args, _, edit: (iteration_p.bind(*args, edit=edit), None)


def _iteration_jvp(primals: Any, _: Any, edit: Any) -> tuple[Any, Any]:
    index = iteration_p.bind(*primals, edit=edit)
    return index, ad.Zero(jax.typeof(index).to_tangent_aval())


ad.primitive_jvps[iteration_p] = _iteration_jvp


def root_pass(stack: CallStack, run: Inner, args: Args, kwargs: Kwargs) -> Any:
    """Runs a whole program in a region, for the edits that need to see all of it.

    It puts the scans' indices in place of `iteration_p`, guards the custom derivative rules that have an edit inside,
    and drops the updates of frozen weights.
    """
    plans = stack.open.programs[-1].plans
    region = Region(stack, Isolated(run, None, args, kwargs))
    splices, rewritten = {}, []
    for node in region.nodes():
        if node.tag == iteration_p.name:
            splices[node] = in_place_of(node, _iteration)
        elif span_of(node).context.custom_rule and any(plan in plans for plan in plans_at(node)):
            rewritten.append(span_of(node).address)
    return region.finish(splices | region.hold_frozen(), rewritten)


def _unmoved(side: int, _: BodyRun, original: Callable[..., list[Any]], operands: list[Any]) -> list[Any]:
    """Adds zero to the weight in place of its update, so that the result has the type that the step expects."""
    return original(*(x if at == side else jnp.zeros_like(x) for at, x in enumerate(operands)))


def _iteration(run: BodyRun, *_: Any) -> list[Any]:
    """Returns the index that the walker has given the enclosing scans, in place of an `iteration_p`."""
    if run.iteration is None:
        raise EditError(
            "An edit that goes by iteration met its match outside any scan, or with arguments that are the "
            "same in every iteration. Edit all iterations, or select a node that the loop's carry reaches. "
            "On a model from `migrate`, call a method that was traced."
        )
    return [run.iteration]
