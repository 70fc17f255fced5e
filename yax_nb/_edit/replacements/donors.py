"""A node of another trace, the donor, as the replacement.

A module is built again from its settings, a root is called, and an equation is cut out of its jaxpr. If the donor
takes more arrays than the match has, the edited Mox takes the rest as extra arguments.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax

from yax_nb._edit.draft import Draft
from yax_nb._edit.literals import python
from yax_nb._edit.records import Recipe
from yax_nb._edit.replacements.modules import MODE_KEYWORDS, NewModule
from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.pytrees import flatten, is_array
from yax_nb._jaxpr import compat, markers
from yax_nb._jaxpr.walker import BodyRun, Walker
from yax_nb._trace.folding.spans import hits_at, module_frame, span_of
from yax_nb._trace.frames import Action
from yax_nb._trace.recording import recording_of
from yax_nb._trace.running.actions import Instead, Visit
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Mox, walk
from yax_nb._tree.primitives import ELEMENTWISE
from yax_nb._tree.symbols import Literal, describe


class Donor(Recipe):
    """The recipe for a `repl` that is a node."""

    node: Expr

    def __repr__(self) -> str:
        return python(self.node)

    @cached_property
    def donor(self) -> Expr:
        """The node that is really used.

        A root with weights stands for its only child, and an equation that is all of its trace stands for the root.
        """
        donor, root = self.node, self.node._root
        is_whole = root.children == (donor,) and donor.arguments == root.arguments and donor.outputs == root.outputs
        if donor is root and donor.weights and len(donor.children) == 1:
            return donor.children[0]
        # A function can be traced again for other shapes, and an equation cannot.
        return root if is_whole and not isinstance(donor, Mox) and not donor.weights else donor

    def action(self, node: Expr, draft: Draft) -> Action:
        count = sum(not isinstance(symbol, Literal) for symbol in node.arguments)
        found = draft.once((self.donor, count), lambda: self._replacement(count, draft))
        return found.action(node, draft) if isinstance(found, Recipe) else found

    def _replacement(self, count: int, draft: Draft) -> Recipe | Action:
        """Returns what stands in for the matches that have `count` arrays as arguments."""
        donor = self.donor
        if isinstance(donor, Mox) and not donor.is_ephemeral:
            return self._module(donor, count, draft)
        if donor.weights:
            raise EditError(
                f"The replacement {donor.xpath} holds weights but is not one module, so they would have no path. "
                "Wrap that code in a module, and pass the module."
            )
        recording = recording_of(donor._root)
        if isinstance(donor, Mox):
            signature = recording.signature
            arrays = _DonorArrays(signature.avals, count, draft)

            def run(visit: Visit) -> Any:
                args, kwargs, _ = signature.fill(arrays(visit))
                return donor(*args, **kwargs)

            return _DonorCall(donor.entrypoint, run)
        free = [s for s in donor.arguments if not isinstance(s, Literal) and s not in recording.consts]
        arrays = _DonorArrays([symbol.value for symbol in free], count, draft)
        return _DonorCall(kind_of(donor), lambda visit: _evaluate(donor, free, arrays(visit), visit))

    def _module(self, donor: Mox, count: int, draft: Draft) -> Recipe:
        """Builds the donor's module anew. If its arguments differ from the match's, `adapt` supplies them."""
        frame = module_frame(donor)
        module = frame.model.framework.revive(frame.module_ty, donor.params)
        if any(node._setting.added or hits_at(node) for node in walk(donor)):
            raise EditError(
                f"The replacement {donor.xpath} has edits of its own. Put the unedited module in, and edit it there."
            )
        name = donor.name or f"{kind_of(donor)}_0"
        values = frame.takes.values
        if all(values) and len(values) <= count:
            return NewModule(module, name, donor.entrypoint)
        arrays = _DonorArrays(list(filter(None, values)), count, draft)

        def adapt(visit: Visit) -> tuple[Args, Kwargs]:
            has_mode = visit.kwargs.keys() & MODE_KEYWORDS and arrays.start == arrays.stop
            if has_mode or flatten((visit.args, visit.kwargs))[1] == frame.takes.treedef:
                return visit.args, visit.kwargs
            given = iter(arrays(visit))
            return frame.takes.treedef.unflatten(next(given) if v else s for v, s in zip(values, frame.statics))

        return NewModule(module, name, donor.entrypoint, adapt)


class _DonorArrays:
    """Gives the donor its arrays at a visit: first the match's own, and then the root's new trailing arguments."""

    def __init__(self, avals: Any, count: int, draft: Draft) -> None:
        self.count, self.start = min(count, len(avals)), len(draft.extra_inputs)
        draft.extra_inputs += [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals[count:]]
        self.stop = len(draft.extra_inputs)

    def __call__(self, visit: Visit) -> list[Any]:
        own = list(filter(is_array, flatten((visit.args, visit.kwargs))[0]))
        extra = visit.recorder.extra_inputs.get(visit.hit.plan, ())
        return [*own[: self.count], *extra[self.start : self.stop]]


class _DonorCall(Instead):
    """Runs a donor that is no module."""

    def __init__(self, label: str, run: Callable[[Visit], Any]) -> None:
        self.label, self._run = label, run

    def run(self, visit: Visit) -> Any:
        return self._run(visit)


def _evaluate(donor: Expr, free: list[Any], arrays: list[Any], visit: Visit) -> Any:
    """Runs the donor's equations with `arrays` in place of its operands `free`."""
    place, recording = span_of(donor), recording_of(donor._root)
    same_types = all(describe(symbol.value) == describe(array) for symbol, array in zip(free, arrays))
    if not same_types and donor.tag not in ELEMENTWISE:
        raise EditError(
            f"At {visit.where}, the replacement `{kind_of(donor)}` gets "
            f"{', '.join(map(describe, arrays))} but was traced for "
            f"{', '.join(describe(symbol.value) for symbol in free)}. Use `call(fn)`, which fits any shape."
        )
    _, jaxpr = compat.locate(recording.body, place.address)
    values = {**recording.consts, **dict(zip(free, arrays))}
    given = {atom: values[s] for atom, s in zip(place.operands, donor.arguments) if not isinstance(s, Literal)}
    piece = jaxpr.replace(
        constvars=[],
        invars=list(given),
        outvars=list(place.results),
        eqns=jaxpr.eqns[place.start : place.stop],
    )
    results = Walker().run(compat.Body(markers.strip(piece), ()), list(given.values()), BodyRun(()))
    return results[0] if len(results) == 1 else tuple(results)
