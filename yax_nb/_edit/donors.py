"""A node of another trace as the replacement."""

from collections.abc import Callable
from typing import Any

import jax

from yax_nb._edit.draft import Draft, Replacement
from yax_nb._edit.modules import MODE_KEYWORDS, NewModule, place_text
from yax_nb._errors import EditError
from yax_nb._trace import compat, markers
from yax_nb._trace.actions import Action, Visit
from yax_nb._trace.bodies import locate
from yax_nb._trace.fields import Blueprint, revive
from yax_nb._trace.hosts import Args, Kwargs
from yax_nb._trace.pytrees import flatten, is_array
from yax_nb._trace.walker import Run, Walker
from yax_nb._tree import costs
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, program_of, walk
from yax_nb._tree.symbols import Literal, describe


class Donor(Replacement):
    def __init__(self, donor: Expr) -> None:
        root = donor._root
        is_whole = root.children == (donor,) and donor.arguments == root.arguments and donor.outputs == root.outputs
        if donor is root and donor.weights and len(donor.children) == 1:
            donor = donor.children[0]
        elif is_whole and not isinstance(donor, Mox) and not donor.weights:
            donor = root  # a function can be traced again for other shapes, and an equation cannot
        self.donor, self.label = donor, kind_of(donor)

    def plan(self, node: Expr, draft: Draft) -> Action:
        count = sum(not isinstance(symbol, Literal) for symbol in node.arguments)
        return draft.once((self.donor, count), lambda: self._replacement(count, draft)).plan(node, draft)

    def _replacement(self, count: int, draft: Draft) -> Replacement:
        donor = self.donor
        if isinstance(donor, Mox) and not donor.is_ephemeral:
            return self._module(donor, count, draft)
        if donor.weights:
            raise EditError(
                f"The replacement {donor.xpath} holds weights but is not one module, so they would have no path. "
                "Wrap that code in a module, and pass the module."
            )
        recording = program_of(donor._root)
        if isinstance(donor, Mox):
            signature = recording.signature
            arrays = _Arrays(signature.avals, count, draft)

            def run(visit: Visit) -> Any:
                args, kwargs, _ = signature.fill(arrays(visit))
                return donor(*args, **kwargs)

            return _Function(donor.entrypoint, run)
        free = [s for s in donor.arguments if not isinstance(s, Literal) and s not in recording.consts]
        arrays = _Arrays([symbol.value for symbol in free], count, draft)
        return _Function(self.label, lambda visit: _evaluate(donor, free, arrays(visit), visit))

    def _module(self, donor: Mox, count: int, draft: Draft) -> Replacement:
        frame = donor._place.frame
        if frame.model.framework != "linen":
            raise EditError(f"A trace keeps no NNX module. Pass the {self.label} itself as the replacement.")
        if any(node._setting.added or getattr(node._place.frame, "hits", ()) for node in walk(donor)):
            raise EditError(
                f"The replacement {donor.xpath} has edits of its own. Put the unedited module in, and edit it there."
            )
        assert donor.module_ty is not None
        try:
            module = revive(Blueprint(donor.module_ty, dict(donor.params)), {})
        except LookupError as error:
            raise EditError(
                f"A field of the replacement {donor.xpath} ({error}) was a value of its own trace. "
                "Pass the module itself as the replacement."
            ) from None
        name = donor.name or f"{self.label}_0"
        values = frame.takes.values
        if all(values) and len(values) <= count:
            return NewModule(module, name, donor.entrypoint)
        arrays = _Arrays(list(filter(None, values)), count, draft)

        def adapt(visit: Visit) -> tuple[Args, Kwargs]:
            has_mode = visit.kwargs.keys() & MODE_KEYWORDS and arrays.start == arrays.stop
            if has_mode or flatten((visit.args, visit.kwargs))[1] == frame.takes.treedef:
                return visit.args, visit.kwargs
            given = iter(arrays(visit))
            return frame.takes.treedef.unflatten(next(given) if v else s for v, s in zip(values, frame.statics))

        return NewModule(module, name, donor.entrypoint, adapt)


class _Arrays:
    """The donor's arrays: the match's own, and then the root's new trailing arguments."""

    def __init__(self, avals: Any, count: int, draft: Draft) -> None:
        self.count, self.start = min(count, len(avals)), len(draft.extra_inputs)
        draft.extra_inputs += [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals[count:]]
        self.stop = len(draft.extra_inputs)

    def __call__(self, visit: Visit) -> list[Any]:
        own = list(filter(is_array, flatten((visit.args, visit.kwargs))[0]))
        extra = visit.recorder.extra_inputs.get(visit.entry.edit, ())
        return [*own[: self.count], *extra[self.start : self.stop]]


class _Function(Replacement, Action):
    replaces = True

    def __init__(self, label: str, run: Callable[[Visit], Any]) -> None:
        self.label, self._run = label, run

    def plan(self, node: Expr, draft: Draft) -> Action:
        return self

    def run(self, visit: Visit) -> Any:
        return self._run(visit)


def _evaluate(donor: Expr, free: list[Any], arrays: list[Any], visit: Visit) -> Any:
    place, recording = donor._place, program_of(donor._root)
    same_types = all(describe(symbol.value) == describe(array) for symbol, array in zip(free, arrays))
    if not same_types and donor.tag not in costs.ELEMENTWISE:
        raise EditError(
            f"At {place_text(visit)}, the replacement `{kind_of(donor)}` gets "
            f"{', '.join(map(describe, arrays))} but was traced for "
            f"{', '.join(describe(symbol.value) for symbol in free)}. Use `call(fn)`, which fits any shape."
        )
    _, jaxpr = locate(recording.body, place.address)
    values = {**recording.consts, **dict(zip(free, arrays))}
    given = {atom: values[s] for atom, s in zip(place.operands, donor.arguments) if not isinstance(s, Literal)}
    piece = jaxpr.replace(
        constvars=[],
        invars=list(given),
        outvars=list(place.results),
        eqns=jaxpr.eqns[place.start : place.stop],
    )
    results = Walker().run(compat.Body(markers.strip(piece), ()), list(given.values()), Run(()))
    return results[0] if len(results) == 1 else tuple(results)
