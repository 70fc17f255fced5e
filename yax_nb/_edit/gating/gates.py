"""Edits that are on in some scan iterations only, or when a condition holds."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp

from yax_nb._edit.draft import Draft
from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.pytrees import flatten, is_array, is_tracer
from yax_nb._trace.folding.spans import span_of
from yax_nb._trace.frames import Action
from yax_nb._trace.running.actions import Around, Instead, ModuleInstead, Rebuild, Renew, Running, Visit
from yax_nb._trace.running.isolation import Inner, either
from yax_nb._trace.running.regions import iteration_p
from yax_nb._tree.nodes import Expr
from yax_nb._tree.reading import Function


def iteration(visit: Visit) -> Any:
    """Returns a placeholder for the index of the enclosing scan, which `root_pass` fills in at the end of the trace."""
    return iteration_p.bind(*filter(is_tracer, flatten((visit.args, visit.kwargs))[0]), edit=visit.hit.plan.token)


def is_scanned(node: Expr) -> bool:
    return "scan" in node._setting.transforms


def frozen(iterations: Any) -> Any:
    """Returns `iterations` as a record keeps them: any iterable becomes a tuple."""
    is_scalar = is_array(iterations) and not iterations.ndim
    return tuple(iterations) if isinstance(iterations, Iterable) and not is_scalar else iterations


def chosen_iterations(iterations: Any, node: Expr) -> tuple[int, ...]:
    """Returns the sorted indices that `iterations` means at a node, and refuses what does not fit its scan."""
    count = span_of(node).context.setting.repeat
    if node._module_ty is Function:
        raise EditError(
            "In a model with no modules, a recipe on weights holds for all layers of a stack. Leave out `iterations`. "
            "To train only some, multiply the other layers' gradients by zero."
        )
    if not is_scanned(node) or count is None:
        raise EditError(
            f"`iterations` picks layers of a scan, and {node.xpath} is not under one (or is under a `while`). "
            "Select layers by their path."
        )
    try:
        if isinstance(iterations, slice):
            chosen = list(range(count)[iterations])
        else:
            given = iterations if isinstance(iterations, tuple) else [iterations]
            chosen = [range(count)[operator.index(index)] for index in given]
    except (TypeError, IndexError):
        chosen = []
    if not chosen:
        raise EditError(
            f"`iterations={iterations!r}` does not fit {node.xpath}, which runs {count} times. "
            f"Pass an int, a slice or a list of ints from 0 to {count - 1}."
        )
    return tuple(sorted(set(chosen)))


def _counts_from_the_end(iterations: Any) -> bool:
    """Whether these iterations would mean other layers in a scan of another length."""
    if isinstance(iterations, slice):
        return iterations.stop is None or min(iterations.start or 0, iterations.stop) < 0
    return any(index < 0 for index in (iterations if isinstance(iterations, tuple) else [iterations]))


class Gated(Around):
    """A `cond` between an action and the original, so that the one not taken can leave no NaN and no state."""

    def __init__(
        self, action: Action, is_on: Callable[[Visit], Any], node: Expr, iterations: tuple[int, ...] | None = None
    ) -> None:
        if isinstance(action, Renew | ModuleInstead):
            raise EditError(
                f"A new {action.label} at {node.xpath} would take the old one's place in the weights, so it cannot "
                "be on for some iterations or runs only. Use `call`, `wrap`, `configure` or `lora`."
            )
        self.action, self.is_on, self.label, self.iterations = action, is_on, action.label, iterations
        self._running = action if isinstance(action, Running) else Around()
        self.watched = self._running.watched

    @property
    def ungated(self) -> Action:
        return self.action

    def takes_call(self, args: Args, kwargs: Kwargs, operands: int) -> bool:
        return self._running.takes_call(args, kwargs, operands)

    def takes_scalars(self, arrays: int) -> bool:
        return self._running.takes_scalars(arrays)

    def run(self, visit: Visit) -> Any:
        if visit.host is not None and visit.host.is_initializing():
            return visit.original(*visit.args, **visit.kwargs)
        return self.choose(visit)

    def choose(self, visit: Visit) -> Any:
        """Runs the edited call where the gate is on, and the original elsewhere."""
        return either(
            self.is_on(visit), self.edited(visit), visit.inner, visit.host, visit.args, visit.kwargs, self.label
        )

    def edited(self, visit: Visit) -> Inner:
        """Returns the call with the action in force."""
        action, recorder = self.action, visit.recorder
        hit = visit.hit._replace(action=action)

        def edited(host: Any, args: Args, kwargs: Kwargs) -> Any:
            if isinstance(action, Rebuild):
                return visit.inner(action.rebuild(host), args, kwargs)
            if isinstance(action, Instead) and hit.anchor.position is None:
                return recorder.stand_in(hit, visit.frame, host, visit.inner, args, kwargs)
            args, kwargs = self._running.fit(args, kwargs)
            with recorder.adding("on", action):
                return self._running.run(visit._replace(host=host, args=args, kwargs=kwargs, hit=hit))

        return edited


def in_iterations(action: Action, node: Expr, draft: Draft) -> Gated:
    """Gates an action to the edit's `iterations`."""
    chosen = chosen_iterations(draft.plan.edit.iterations, node)
    draft.add(needs_root_pass=True, needs_same_trips=_counts_from_the_end(draft.plan.edit.iterations))
    return draft.once(
        (action, chosen),
        lambda: Gated(action, lambda visit: jnp.isin(iteration(visit), jnp.array(chosen)), node, chosen),
    )
