"""A function with example arguments as the pattern: all that computes what it does.

Where the model resembles it, the function is traced again for the arrays that are there. Only if the two then have
one normal form is that an occurrence. So a `mean` is found at any width, and never along another axis.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from yax_nb._edit.draft import Draft
from yax_nb._errors import EditError
from yax_nb._frameworks.interface import listening, set_to
from yax_nb._frameworks.pytrees import Template, take_arrays
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.compat import BodyAddress
from yax_nb._jaxpr.graph import Graph, Value, source, upstream
from yax_nb._jaxpr.markers import marker_p
from yax_nb._rewrites.grouping.normal_forms import Normaliser, Terms, TooLarge
from yax_nb._rewrites.grouping.patterns import Pattern
from yax_nb._rewrites.grouping.resemblance import Resemblance, Resembler
from yax_nb._rewrites.ops import frames_of, where
from yax_nb._trace.frames import Frame
from yax_nb._trace.groups.regrouping import Occurrence, Port
from yax_nb._trace.groups.units import RESULT, Units, innermost
from yax_nb._trace.running.regions import Region
from yax_nb._trace.running.rewriting import Miss
from yax_nb._tree.dataflow import reached

_MOST_CHOICES = 64  # of arguments, at one resemblance


class _Traced(NamedTuple):
    """The pattern's function, traced for one set of types."""

    graph: Graph
    arguments: list[Value]
    result: Template


class Examples(Pattern):
    """A function with example arguments as the pattern. `types` are those of the arrays in `examples`."""

    def __init__(self, label: str, fn: Callable[..., Any], examples: Template, types: Sequence[Any]) -> None:
        super().__init__(label)
        self.fn, self.examples, self.types = fn, examples, types
        self._traced_for = functools.cache(self._try_trace)
        self._pattern = pattern = self._trace(types)
        used = reached(pattern.graph.results, upstream)
        if unused := [at for at, value in enumerate(pattern.arguments) if value not in used]:
            raise EditError(
                f"`{label}` does not use its array number {unused[0] + 1}, so nothing could stand for it. Drop it."
            )
        if not pattern.graph.results or any(not source(value).maker for value in pattern.graph.results):
            raise EditError(f"`{label}` must return arrays that it computes, and nothing that it was given.")
        if op := next((op for op in pattern.graph.ops if op.is_control or op.has_effects), None):
            raise EditError(
                f"`{label}` has a `{op.name}`, which cannot be compared. Leave out the examples, to group its calls."
            )

    def _trace(self, types: Sequence[Any]) -> _Traced:
        results = []

        def flat(*arrays: Any) -> list[Any]:
            made, template = take_arrays(self.fn(*self.examples.fill(arrays)))
            results.append(template)
            return made

        with set_to(listening, None):
            body = compat.body_of(jax.make_jaxpr(flat)(*types))
        # A derivative rule of the user's is a part of what a function computes, so such a function stays whole.
        graph = Graph(body, compat.is_jaxs)
        return _Traced(graph, [graph.values[()][var] for var in body.jaxpr.invars], results[0])

    def _try_trace(self, *types: Any) -> _Traced | None:
        """Returns the pattern traced for these types, or None if it fails on them. `_traced_for` caches it."""
        try:
            return self._trace(types)
        except Exception:  # whatever the user's function raises for arrays that it was not written for
            return None

    def owners(self, draft: Draft) -> set[Frame]:
        resembler, found = Resembler(self._pattern.graph, self._pattern.arguments), set[Frame]()
        for results, resemblance in resembler.find(Graph(draft.recording.body, compat.is_jaxs)):
            ops = (*resemblance.ops, *filter(None, (value.maker for value in results)))
            # Take the innermost call around the matched steps, and that around the makers of the results too.
            for last in (len(resemblance.ops), None):
                stacks = [frames_of(op, draft.recording.frames) for op in ops[:last]]
                shared = itertools.takewhile(lambda frames: len(set(frames)) == 1, zip(*stacks))
                found.update(frames[0] for frames in [*shared][-1:])
        if failure := resembler.furthest:
            place = where(failure.ops[0], draft.recording.frames)
            has = f"`{failure.found.maker.name}`" if failure.found.maker else "an argument"
            text = f"{place}, the last {len(failure.ops)} of its steps match, and before those the pattern has"
            self.misses.append(Miss(0.5, f"{text} `{failure.wanted}` where the model has {has}"))
        return found

    def occurrences(self, region: Region, bodies: Mapping[BodyAddress, Units]) -> Iterator[Occurrence | Miss]:
        graph, done = Graph(region.body, compat.is_jaxs), set[Value]()
        for results, resemblance in Resembler(self._pattern.graph, self._pattern.arguments).find(graph):
            if not done.isdisjoint(results):
                continue
            for arguments in self._choices(resemblance):
                found = self._compare(results, arguments, bodies, graph)
                if isinstance(found, Occurrence):
                    done.update(results)
                    yield found
                    break
                if found and results[0].maker:
                    place = where(results[0].maker, region.frames, region.frame.path)
                    yield Miss(found.closeness, f"{place}, {found.text}")

    def _choices(self, resemblance: Resemblance) -> Iterator[Sequence[Value]]:
        """Yields the ways to choose a value for each of the pattern's arguments.

        First come those that are most like the examples, and of these the ones that take in most.
        """
        options = [
            sorted(resemblance.options[value], key=lambda each: len(each.shape) == len(value.shape))[::-1]
            for value in self._pattern.arguments
        ]
        return itertools.islice(itertools.product(*options), _MOST_CHOICES)

    def _compare(
        self, results: Sequence[Value], arguments: Sequence[Value], bodies: Mapping[BodyAddress, Units], graph: Graph
    ) -> Occurrence | Miss | None:
        """Returns the occurrence if the model computes `results` from `arguments` as the pattern does, or else a miss.

        Returns None if it does, but this region has no units to make a node of, as when all lies in one inner call.
        """
        pattern = self._traced_for(*(value.aval for value in arguments))
        if pattern is None or len(pattern.graph.results) != len(results):
            return Miss(1, f"its steps are there, but `{self.label}` fails on arrays of those shapes")
        terms = Terms()
        ours, theirs = (
            Normaliser(terms, pattern.arguments),
            Normaliser(terms, arguments, 8 * len(pattern.graph.ops) + 32),
        )
        # One array of the model may stand for several of the pattern's arguments, which then share a number.
        ours.arguments = {own: arguments.index(value) for own, value in zip(pattern.arguments, arguments)}
        try:
            is_same = [*map(ours.whole, pattern.graph.results)] == [*map(theirs.whole, results)]
        except TooLarge:
            is_same = False
        if not is_same:
            return _difference(ours, theirs)
        # Only the ops that depend on the arguments go into the node. The constants that they use may be shared.
        aliases = reached(arguments, lambda x: (op.results[0] for op in x.users if op.is_identity and x in op.inputs))
        varying = reached(aliases, lambda value: (x for op in value.users if op in theirs.ops for x in op.results))
        ops = [op for op in theirs.ops if op.results[0] in varying]
        found = innermost(bodies, [op for op in ops if op.slot is None]) if ops else None
        return self._occurrence(*found, results, arguments, varying, pattern.result, graph) if found else None

    def _occurrence(
        self,
        body: Units,
        units: set[int],
        results: Sequence[Value],
        arguments: Sequence[Value],
        varying: set[Value],
        result: Template,
        graph: Graph,
    ) -> Occurrence | Miss:
        """Returns the occurrence for these units, or why they cannot become one call.

        `varying` are the values in it that depend on the arguments. Of those, only the results may be used outside.
        """
        values = graph.values[body.address]
        reads = body.reads(units)
        made = [var for eqn in body.eqns(units) for var in eqn.outvars]
        taken = [Port([var for var in reads if source(values[var]) is value]) for value in arguments]
        given = [
            Port([var for var in made[::-1] if var in values and source(values[var]) is value]) for value in results
        ]
        if not all(port.atoms for port in (*taken, *given)) or any(eqn.effects for eqn in body.eqns(units)):
            return Miss(2, "it is there, but begins or ends inside a function or a module")
        found = Occurrence(
            body, units, self.label, taken, lambda xs: (self.examples.fill(xs), {}), given, result, self.fn, self.fn
        )
        if leaked := [var for var in found.extras if values[var] in varying or source(values[var]) in varying]:
            reader = max(body.readers[leaked[0]] - units)
            user = "is returned" if reader == RESULT else f"also goes to a `{_name(body.first(reader))}`"
            maker = source(values[leaked[0]]).maker
            assert maker is not None
            return Miss(3, f"it is there, but the result of its `{_name(maker.eqn)}` {user}")
        if not body.is_convex(units):
            return Miss(2, "it is there, but one of its arguments is computed from one of its results")
        if not found.extras and all(body.units[unit].is_own for unit in units):
            found.anew = self.fn
        return found


def _name(eqn: core.JaxprEqn) -> str:
    return "module" if eqn.primitive is marker_p else eqn.params.get("name") or eqn.primitive.name


def _difference(ours: Normaliser, theirs: Normaliser) -> Miss:
    """Describes the constants and settings that only one side has. The fewer there are, the closer the miss."""
    only = [[note for note in one.notes if note not in other.notes] for one, other in ((ours, theirs), (theirs, ours))]
    wanted, found = (" and ".join(notes[:3]) or "nothing" for notes in only)
    if not any(only):
        return Miss(1, "its steps are there, but with other signs, factors or axes")
    return Miss(1 + 1 / (2 + sum(map(len, only))), f"the pattern has {wanted} where the model has {found}")
