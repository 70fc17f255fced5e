"""Evaluates a jaxpr with some results computed in another way, and without what only the old way needed."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from yax_nb._jaxpr import compat
from yax_nb._jaxpr.compat import Address
from yax_nb._jaxpr.graph import Graph, Op, Value, upstream
from yax_nb._jaxpr.markers import is_call_note
from yax_nb._jaxpr.walker import BodyRun, Walker, enclosing
from yax_nb._tree.dataflow import reached


class Shortcut(NamedTuple):
    """Gives the result of an op from values of its body or of those around it."""

    reads: Collection[Value]
    bypasses: Iterable[Value]
    fn: Callable[[Callable[[Value], Any]], Any]


class Pruner(Walker):
    """A value that is left out is None, which `jit` and its kin pass on like any other pytree."""

    def __init__(self, graph: Graph, shortcuts: Mapping[Op, Shortcut]) -> None:
        def needs(value: Value) -> Iterable[Value]:
            return shortcuts[value.maker].reads if value.maker and value.maker in shortcuts else upstream(value)

        def feeds(value: Value) -> Iterable[Value]:
            return (result for op in value.users if op not in shortcuts for result in op.results)

        roots = [*graph.results, *(value for op in graph.ops if op.has_effects for value in op.operands)]
        self.live = reached([*roots, *(op.results[0] for op in shortcuts)], needs)
        bypassed = (value for each in shortcuts.values() for value in each.bypasses)
        gone = reached((v for v in bypassed if v.maker and self.live.isdisjoint(v.maker.results)), feeds)
        self.gone = {value.maker for value in gone if value.maker} | {
            op for value in gone for op in value.users if op not in shortcuts
        }
        for op in reversed(graph.ops):  # what only served those
            users = {user for value in op.results for user in value.users}
            is_idle = users and all(user in self.gone or user in shortcuts for user in users)
            if is_idle and self.live.isdisjoint(op.results) and not op.has_effects:
                self.gone.add(op)
        self._shortcuts = {(op.address, op.index): each for op, each in shortcuts.items()}
        changed, kept = set[tuple[Address, int]](), set[tuple[Address, int]]()
        for op in graph.ops:
            own = (*op.address, (op.index, 0))
            if op in self.gone:
                changed |= enclosing([own])
            elif op.slot is None:
                kept |= enclosing([own]) if op.has_effects else {(op.address, op.index)}
        self._skipped = changed - kept
        opened = [(*address, (index, 0)) for address, index in changed & kept]
        super().__init__(rewritten=[*opened, *(op.address for op in shortcuts)])
        self._handed_on = graph.handed_on
        self._runs: dict[Address, BodyRun] = {}

    def run(self, body: compat.Body, args: Sequence[Any], run: BodyRun) -> list[Any]:
        self._runs[run.address] = run
        results, handed = super().run(body, args, run), self._handed_on.get(run.address, {})
        return [args[handed[at]] if at in handed else result for at, result in enumerate(results)]

    def bind(self, eqn: Any, index: int, args: list[Any], run: BodyRun) -> Sequence[Any]:
        if shortcut := self._shortcuts.get((run.address, index)):
            return [shortcut.fn(lambda value: self._runs[value.address].read(value.atom))]
        if (run.address, index) in self._skipped or (is_call_note(eqn) and any(arg is None for arg in args)):
            return [None] * len(eqn.outvars)
        return super().bind(eqn, index, args, run)
