"""A function alone as the pattern: its calls."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend import core

from yax_nb._edit.draft import Draft
from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._jaxpr.compat import Address
from yax_nb._rewrites.grouping.patterns import Pattern, callers
from yax_nb._trace.callsites import NN_FUNCTIONS
from yax_nb._trace.folding.places import first_equation
from yax_nb._trace.frames import Frame
from yax_nb._trace.groups.regrouping import Occurrence, Port
from yax_nb._trace.groups.scopes import refuse_functions
from yax_nb._trace.groups.units import Units
from yax_nb._trace.running.named_calls import NamedCall, as_written
from yax_nb._trace.running.regions import Region
from yax_nb._tree.nodes import Expr


class Calls(Pattern):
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

    def occurrences(self, region: Region, bodies: Mapping[Address, Units]) -> Iterator[Occurrence]:
        for body in bodies.values():
            for span, marker in sorted(body.calls, key=lambda call: call[0].start):
                if marker.params["index"].code is self.watched and span[2:]:
                    yield self._occurrence(body, set(span), NamedCall.of(marker))

    def _occurrence(self, body: Units, units: set[int], named: NamedCall) -> Occurrence:
        note, parameters = named.note, inspect.signature(self.fn).parameters

        def call(arrays: Sequence[Any]) -> tuple[Args, Kwargs]:
            return as_written(note.arguments.fill(arrays), parameters, ())

        taken, given = ([Port([atom]) for atom in atoms] for atoms in (named.atoms, named.results))
        found = Occurrence(body, units, self.label, taken, call, given, note.result, self.fn, self.fn)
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
