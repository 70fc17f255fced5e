"""Edits that are on in some scan iterations only, or behind a switch."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp

from yax_nb._errors import EditError
from yax_nb._trace import isolation, regions
from yax_nb._trace.actions import Action, Visit
from yax_nb._trace.hosts import Args, Kwargs
from yax_nb._trace.pytrees import flatten, is_tracer
from yax_nb._tree.nodes import Expr


def iteration(visit: Visit) -> Any:
    return regions.iteration_p.bind(*filter(is_tracer, flatten((visit.args, visit.kwargs))[0]))


def is_scanned(node: Expr) -> bool:
    return "scan" in node._setting.transforms


def chosen_iterations(iterations: Any, node: Expr) -> tuple[int, ...]:
    count = node._place.context.setting.repeat
    if not is_scanned(node) or count is None:
        raise EditError(
            f"`iterations` picks layers of a scan, and {node.xpath} is not under one (or is under a `while`). "
            "Select layers by their path."
        )
    try:
        if isinstance(iterations, slice):
            chosen = list(range(count)[iterations])
        else:
            given = iterations if isinstance(iterations, Iterable) else [iterations]
            chosen = [range(count)[operator.index(index)] for index in given]
    except (TypeError, IndexError):
        chosen = []
    if not chosen:
        raise EditError(
            f"`iterations={iterations!r}` does not fit {node.xpath}, which runs {count} times. "
            f"Pass an int, a slice or a list of ints from 0 to {count - 1}."
        )
    return tuple(sorted(set(chosen)))


def counts_from_the_end(iterations: Any) -> bool:
    if isinstance(iterations, slice):
        return iterations.stop is None or min(iterations.start or 0, iterations.stop) < 0
    return any(index < 0 for index in (iterations if isinstance(iterations, Iterable) else [iterations]))


class Gated(Action):
    """A `cond` between an action and the original, so that the one not taken can leave no NaN and no state."""

    def __init__(self, action: Action, is_on: Callable[[Visit], Any], node: Expr) -> None:
        if action.renews or action.stands_alone:
            raise EditError(
                f"A new {action.label} at {node.xpath} would take the old one's place in the weights, so it cannot "
                "be on for some iterations or runs only. Use `call`, `wrap`, `configure` or `lora`."
            )
        self.action, self.is_on = action, is_on
        self.label, self.takes_scalars, self.watched = action.label, action.takes_scalars, action.watched

    def takes(self, args: Args, kwargs: Kwargs, operands: int) -> bool:
        return self.action.takes(args, kwargs, operands)

    def run(self, visit: Visit) -> Any:
        action, recorder = self.action, visit.recorder
        entry = visit.entry._replace(action=action)
        if visit.host is not None and visit.host.is_initializing():
            return visit.original(*visit.args, **visit.kwargs)

        def edited(host: Any, args: Args, kwargs: Kwargs) -> Any:
            if action.for_instance:
                return visit.inner(action.rebuild(host), args, kwargs)
            if action.replaces and entry.anchor.position is None:
                return recorder.stand_in(entry, visit.frame, host, visit.inner, args, kwargs)
            args, kwargs = action.fit(args, kwargs)
            with recorder.adding("on", action):
                return action.run(visit._replace(host=host, args=args, kwargs=kwargs, entry=entry))

        return isolation.either(
            self.is_on(visit), edited, visit.inner, visit.host, visit.args, visit.kwargs, self.label
        )


def in_iterations(action: Action, iterations: tuple[int, ...], node: Expr) -> Gated:
    gated = Gated(action, lambda visit: jnp.isin(iteration(visit), jnp.array(iterations)), node)
    gated.iterations = iterations
    return gated


def behind_switch(action: Action, index: int, node: Expr) -> Gated:
    scanned = is_scanned(node)

    def is_on(visit: Visit) -> Any:
        switch = visit.recorder.extra_inputs[visit.entry.edit][-1]
        return (switch[0] == index) & (switch[1] == iteration(visit) if scanned else True)

    return Gated(action, is_on, node)
