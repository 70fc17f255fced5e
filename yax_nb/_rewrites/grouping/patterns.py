"""Holds the base of all patterns, and the two simple kinds: scopes, and the calls of a function.

A pattern is searched twice. `owners` looks at the whole trace once, to choose the calls that are worth tracing on their
own. `occurrences` then searches such a call in every trace.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend import core

from yax_nb._edit.draft import Draft
from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._jaxpr.compat import BodyAddress
from yax_nb._trace.callsites import NN_FUNCTIONS
from yax_nb._trace.folding.spans import first_equation, span_of
from yax_nb._trace.frames import Frame, Plan
from yax_nb._trace.groups.regrouping import Occurrence, Port, Regrouper, refuse_functions, scopes_in
from yax_nb._trace.groups.units import Units, own_bodies
from yax_nb._trace.running.actions import Runner
from yax_nb._trace.running.named_calls import NamedCall, as_written
from yax_nb._trace.running.regions import Region
from yax_nb._trace.running.rewriting import Miss, Outcome, Rewrite
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import path_text


class Pattern(Rewrite):
    """The action of `group`. `label` is the tag of the new nodes."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.misses: list[Miss] = []  # those that `owners` has seen

    def owners(self, draft: Draft) -> Iterable[Frame]:
        """Returns the calls whose own code may have an occurrence."""
        raise NotImplementedError

    def occurrences(self, region: Region, bodies: Mapping[BodyAddress, Units]) -> Iterator[Occurrence | Miss]:
        """Yields the occurrences and near misses in one call. Of those that overlap, the first is taken."""
        raise NotImplementedError

    def rewrite(self, recorder: Runner, plan: Plan, region: Region) -> tuple[Any, Outcome]:
        groups, misses = list[Occurrence](), list[Miss]()
        taken: set[tuple[BodyAddress, int]] = set()
        for found in self.occurrences(region, own_bodies(region)):
            if isinstance(found, Miss):
                misses.append(found)
            elif found.body.is_differentiated(found.units):
                text = (
                    f"the `{found.label}` in {path_text(region.frame.path) or 'the top level'} has been differentiated "
                    "already. Group the model, and take `jax.grad` of the grouped Mox"
                )
                misses.append(Miss(2, text))
            elif taken.isdisjoint(units := {(found.body.address, unit) for unit in found.units}):
                # A watched call that lies in it brings its two notes along, for a later `group`.
                for span, _ in found.body.calls:
                    if len(span) > 2 and found.units.issuperset(span[1:-1]):
                        found.units.update(span)
                taken |= units
                groups.append(found)
        return region.evaluate(Regrouper(recorder, plan, groups)), Outcome(len(groups), misses)


def callers(node: Expr) -> Iterator[Frame]:
    """Yields the frames of edits around a node, the innermost first, and then the call whose code made it."""
    for frame in reversed(span_of(node).context.frames):
        if frame is not span_of(node).frame:
            yield frame
            if frame.kind not in ("edit", "original"):
                return


class ScopePattern(Pattern):
    """The pattern `"scopes"`, which finds each `jax.named_scope`."""

    def owners(self, draft: Draft) -> set[Frame]:
        opening = (node for node in draft.nodes if node.parent and node._setting.scope != node.parent._setting.scope)
        return {frame for node in opening for frame in callers(node)}

    def occurrences(self, region: Region, bodies: Mapping[BodyAddress, Units]) -> Iterator[Occurrence]:
        for body in bodies.values():
            yield from scopes_in(body, range(len(body.units)))


class CallPattern(Pattern):
    """A function without examples as the pattern. It finds the calls of that function, by watching its code."""

    def __init__(self, label: str, fn: Callable[..., Any]) -> None:
        super().__init__(label)
        self.fn = inspect.unwrap(getattr(fn, "__func__", fn))
        if hasattr(fn, "lower") or hasattr(fn, "defjvp") or hasattr(fn, "defvjp") or fn in NN_FUNCTIONS.values():
            raise EditError(
                f"The calls of `{fn.__name__}` are nodes already, or else JAX leaves no trace of them. Select "
                f"`//{fn.__name__}`, or pass example arguments to group all that computes the same."
            )
        if not inspect.isfunction(self.fn):
            raise EditError(
                f"Without example arguments `group` looks for the calls of a Python function, and got "
                f"{type(fn).__name__}. Pass the function itself, or pass example arguments."
            )
        self.watched = self.fn.__code__

    def owners(self, draft: Draft) -> set[Frame]:
        def is_in_it(node: Expr) -> bool:
            traceback = first_equation(node, draft.recording.body).source_info.traceback
            return bool(traceback) and any(code is self.watched for code in traceback.raw_frames()[0])

        return {frame for node in filter(is_in_it, draft.nodes[1:]) for frame in callers(node)}

    def occurrences(self, region: Region, bodies: Mapping[BodyAddress, Units]) -> Iterator[Occurrence]:
        for body in bodies.values():
            for span, marker in sorted(body.calls, key=lambda call: call[0].start):
                if marker.params["index"].code is self.watched and len(span) > 2:  # it has more than its two notes
                    yield self._occurrence(body, set(span), NamedCall.of(marker))

    def _occurrence(self, body: Units, units: set[int], named: NamedCall) -> Occurrence:
        """Returns the occurrence for one call, with a refusal if an edit of its node could not be right."""
        note, parameters = named.note, inspect.signature(self.fn).parameters

        def call(arrays: Sequence[Any]) -> tuple[Args, Kwargs]:
            return as_written(note.arguments.fill(arrays), parameters, ())

        taken, given = ([Port([atom]) for atom in atoms] for atoms in (named.atoms, named.results))
        found = Occurrence(body, units, self.label, taken, call, given, note.result, self.fn, self.fn)
        # The function can be called anew only if it needs nothing but its arguments, and calls no module.
        is_closed = {*map(id, body.reads(units))} <= {*map(id, named.atoms)} and not self.fn.__closure__
        if is_closed and not found.extras and all(body.units[unit].is_own for unit in units):
            found.anew = self.fn
        made = {atom for atom in named.results if isinstance(atom, core.Var) and body.makers.get(atom) in units}
        if any(named.mapped) and found.anew and named.is_mapped_whole(len(body.transforms(max(units)))):
            found.mapped = named
        elif any(named.mapped):
            found.refusal = refuse_functions
        if len(made) < len(named.results):
            reason = (
                "it returns an argument, or one array twice, and later code cannot tell them apart. Edit its caller"
            )
            found.refusal = lambda _: reason
        return found
