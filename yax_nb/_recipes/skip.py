"""`skip`: returns a node's arguments in place of its results.

The argument for each result is chosen once, from the traced call. It is known by a slot, which is its parameter and its
index among that one's leaves, so that it is found whether a call passes it by position or by keyword.
"""

import inspect
from typing import Any

import jax

from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Recipe
from yax_nb._edit.weights.contractions import is_adapter
from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.pytrees import flatten, is_array
from yax_nb._trace.folding.spans import span_of
from yax_nb._trace.frames import Action
from yax_nb._trace.running.actions import Instead, Visit
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import describe


def _by_parameter(function: Any, args: Args, kwargs: Kwargs) -> dict[tuple[Any, int], Any]:
    """Returns the leaves of a call by their slots, in the order of the method's parameters."""
    names = list(inspect.signature(function).parameters)[1:] if inspect.isfunction(function) else []
    given: dict[Any, Any] = dict(enumerate(args))
    given.update((names.index(name), kwargs[name]) for name in names if name in kwargs)
    given.update((name, value) for name, value in kwargs.items() if name not in names)
    return {(name, i): leaf for name, value in given.items() for i, leaf in enumerate(flatten(value)[0])}


class _Skip(Recipe):
    label = "skip"

    def action(self, node: Expr, draft: Draft) -> Action:
        frame, function = span_of(node).frame, node._function if node.tag == "module_call" else None
        if is_adapter(node) and node.tag == "module_call":
            raise EditError(f"{node.xpath} is a term that is added to a result. Switch it off with `patch(0)`.")
        # Get the types of the arguments and results: from the frame if the node has one, or else from its symbols.
        takes: dict[Any, Any]
        if frame:
            values = frame.takes.values
            slots = _by_parameter(function, *frame.takes.treedef.unflatten(range(len(values))))
            takes = {slot: values[index] for slot, index in slots.items() if values[index]}
            gives, treedef = frame.gives.values, frame.gives.treedef
        else:
            takes = {(index, 0): symbol.value for index, symbol in enumerate(node.arguments)}
            gives = [symbol.value for symbol in node.outputs]
            treedef = jax.tree.structure(0 if len(gives) == 1 else (0,) * len(gives))
        # Each result gets the first unused argument of its type. With `resize`, any unused one will do.
        picks: list[Any] = []
        for value in gives:
            free = [slot for slot in takes if value and slot not in picks]
            fitting = [slot for slot in free if describe(takes[slot]) == describe(value)]
            if not fitting and not (free and draft.plan.resize):
                taken = ", ".join(map(describe, takes.values())) or "no array"
                raise EditError(
                    f"{node.xpath} cannot be skipped: it takes {taken} "
                    f"and returns {', '.join(describe(v) if v else 'a static value' for v in gives)}. Use "
                    "`patch(0)` to ablate it, or `resize=True` to let the rest of the model follow."
                )
            picks.append((fitting or free)[0])
        return draft.once((self, function, treedef, tuple(picks)), lambda: _Skipping(function, treedef, picks))


class _Skipping(Instead):
    """Returns the arguments in the slots `picks`, in the structure `treedef` of the original result."""

    label = "skip"

    def __init__(self, function: Any, treedef: jax.tree_util.PyTreeDef, picks: list[Any]) -> None:
        self.function, self.treedef, self.picks = function, treedef, picks

    def takes_scalars(self, arrays: int) -> bool:
        return True

    def run(self, visit: Visit) -> Any:
        leaves = _by_parameter(self.function, visit.args, visit.kwargs)
        if not all(is_array(leaves.get(slot)) for slot in self.picks):
            raise EditError(
                f"In this call {visit.where} does not get the argument that `skip` returns. "
                "Trace this call with `make_mox`, and edit that Mox."
            )
        return self.treedef.unflatten(leaves[slot] for slot in self.picks)


def skip() -> Recipe:
    """Returns the node's input: for each result, the first argument of that shape and dtype.

    >>> yax.query("//relu", yax.sub("//relu", yax.skip(), mox), missing_ok=True)
    ()
    """
    return _Skip()
