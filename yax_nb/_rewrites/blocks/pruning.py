"""Evaluates a jaxpr with some results computed in another way, and without what only the old way needed."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from yax_nb._jaxpr import compat
from yax_nb._jaxpr.compat import Address
from yax_nb._jaxpr.graph import Graph, Op, Value, upstream
from yax_nb._jaxpr.markers import is_call_note, mark
from yax_nb._jaxpr.walker import BodyRun, Walker, enclosing
from yax_nb._tree.dataflow import reached


class Shortcut(NamedTuple):
    """Gives the results of some ops from values of one body or of those around it."""

    results: Collection[Value]
    before: tuple[Address, int]  # it runs before this equation
    reads: Collection[Value]
    bypasses: Iterable[Value]
    fn: Callable[[Callable[[Value], Any]], Sequence[Any]]


class Pruner(Walker):
    """A value that is left out is None, which `jit` and its kin pass on like any other pytree."""

    def __init__(self, graph: Graph, given: Sequence[Shortcut], emptied: Collection[Op]) -> None:
        """`emptied` are the markers of calls that stay in the tree, with their weights, if their result is left out."""
        shortcuts = {value.maker: each for each in given for value in each.results if value.maker}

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
        self._shortcuts: dict[tuple[Address, int], list[Shortcut]] = {}
        for each in given:
            self._shortcuts.setdefault(each.before, []).append(each)
        self._results: dict[tuple[Address, int], Any] = {}
        self._emptied = {(op.address, op.index) for op in emptied}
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
        here = run.address, index
        for shortcut in self._shortcuts.get(here, ()):
            results = shortcut.fn(lambda value: self._runs[value.address].read(value.atom))
            makers = (value.maker for value in shortcut.results)
            self._results.update(((op.address, op.index), x) for op, x in zip(makers, results) if op)
        if here in self._results:
            return [self._results[here]]
        if here in self._emptied and args[0] is None:
            mark(0, "empty", 0, args[1:])
        if here in self._skipped or (is_call_note(eqn) and any(arg is None for arg in args)):
            return [None] * len(eqn.outvars)
        return super().bind(eqn, index, args, run)
