"""`skip` and `patch`, which take a node's work out of the result."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._edit import gates
from yax_nb._edit.contractions import is_adapter
from yax_nb._edit.draft import Draft, Replacement
from yax_nb._edit.modules import place_text
from yax_nb._errors import EditError
from yax_nb._query.document import document_of
from yax_nb._trace.actions import Action, Visit
from yax_nb._trace.hosts import Args, Kwargs
from yax_nb._trace.pytrees import Outline, flatten, is_array, take_arrays
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import describe


def _by_parameter(function: Any, args: Args, kwargs: Kwargs) -> dict[tuple[Any, int], Any]:
    """The leaves of a call in the order of the method's parameters, by parameter and index within it."""
    names = list(inspect.signature(function).parameters)[1:] if inspect.isfunction(function) else []
    given: dict[Any, Any] = dict(enumerate(args))
    given.update((names.index(name), kwargs[name]) for name in names if name in kwargs)
    given.update((name, value) for name, value in kwargs.items() if name not in names)
    return {(name, i): leaf for name, value in given.items() for i, leaf in enumerate(flatten(value)[0])}


class _Skip(Replacement):
    label = "skip"

    def plan(self, node: Expr, draft: Draft) -> Action:
        frame, function = node._place.frame, node._function if node.tag == "module_call" else None
        if is_adapter(node) and node.tag == "module_call":
            raise EditError(f"{node.xpath} is a term that is added to a result. Switch it off with `patch(0)`.")
        if frame:
            values = frame.takes.values
            slots = _by_parameter(function, *frame.takes.treedef.unflatten(range(len(values))))
            takes = {slot: values[index] for slot, index in slots.items() if values[index]}
            gives, treedef = frame.gives.values, frame.gives.treedef
        else:
            takes = {(index, 0): symbol.value for index, symbol in enumerate(node.arguments)}
            gives = [symbol.value for symbol in node.outputs]
            treedef = jax.tree.structure(0 if len(gives) == 1 else (0,) * len(gives))
        picks: list[Any] = []
        for value in gives:
            free = [slot for slot in takes if value and slot not in picks]
            fitting = [slot for slot in free if describe(takes[slot]) == describe(value)]
            if not fitting and not (free and draft.edit.resize):
                taken = ", ".join(map(describe, takes.values())) or "no array"
                raise EditError(
                    f"{node.xpath} cannot be skipped: it takes {taken} "
                    f"and returns {', '.join(describe(v) if v else 'a static value' for v in gives)}. Use "
                    "`patch(0)` to ablate it, or `resize=True` to let the rest of the model follow."
                )
            picks.append((fitting or free)[0])
        return draft.once((self, function, treedef, tuple(picks)), lambda: _Skipping(function, treedef, picks))


class _Skipping(Action):
    label, replaces, takes_scalars = "skip", True, True

    def __init__(self, function: Any, treedef: Any, picks: list[Any]) -> None:
        self.function, self.treedef, self.picks = function, treedef, picks

    def run(self, visit: Visit) -> Any:
        leaves = _by_parameter(self.function, visit.args, visit.kwargs)
        if not all(is_array(leaves.get(slot)) for slot in self.picks):
            raise EditError(
                f"In this call {place_text(visit)} does not get the argument that `skip` returns. "
                "Trace this call with `make_mox`, and edit that Mox."
            )
        return self.treedef.unflatten(leaves[slot] for slot in self.picks)


def skip() -> Replacement:
    """Returns the node's input: for each result, the first argument of that shape and dtype."""
    return _Skip()


class _Patch(Replacement):
    label = "patch"

    def __init__(self, value: Any) -> None:
        self.value = value

    def plan(self, node: Expr, draft: Draft) -> Action:
        keys = list(self.value) if isinstance(self.value, Mapping) else []
        if not keys or not all(isinstance(key, str) and key.startswith(("/", "(")) for key in keys):
            return draft.once(self, lambda: _Patching(self.value, ()))
        if node.xpath not in self.value:
            raise EditError(
                f"The values given to `patch` have no entry for {node.xpath}. Capture that node too, "
                "or select only what was captured."
            )
        group = node.xpath.rpartition("[")[0] if node.xpath.startswith("(") else None
        for key in draft.once((self, "gone"), lambda: set(keys) - document_of(node._root).by_xpath.keys()):
            if key.rpartition("[")[0] == group:
                raise EditError(
                    f"The values given to `patch` have {key}, which this Mox lacks, so {node.xpath} may have stood "
                    "for another node there. Capture from this Mox, or pass the one value itself."
                )
        trips = tuple(outer.params["length"] for outer in node._ancestry if outer.tag == "scan")
        draft.edit.needs_root_pass |= bool(trips)
        draft.edit.needs_same_trips |= bool(trips)
        return _Patching(self.value[node.xpath], trips, "vmap" in node._setting.transforms)


class _Patching(Action):
    label = "patch"

    def __init__(self, value: Any, trips: tuple[int, ...], is_mapped: bool = False) -> None:
        self.value, self.trips, self.is_mapped = value, trips, is_mapped

    def run(self, visit: Visit) -> Any:
        # The original tells the shapes of this call. Under `jit` nothing of it is left but its state updates.
        out = visit.original(*visit.args, **visit.kwargs)
        results, template = take_arrays(out)
        values = [leaf for leaf in flatten(self.value)[0] if is_array(leaf) or isinstance(leaf, int | float | complex)]
        if isinstance(self.value, list) and len(results) == 1:
            values = [jnp.asarray(self.value)]
        try:
            pairs = zip(values * len(results) if len(values) == 1 else values, results, strict=True)
            return template.fill([self._fit(value, result, visit) for value, result in pairs])
        except (TypeError, ValueError) as error:
            fix = "Pass a scalar, or values captured at this batch size."
            if self.is_mapped:
                fix = "Under `vmap` a capture has the mapped axis, and the node does not. Patch a node around the map."
            raise EditError(
                f"At {place_text(visit)}, `patch` has {Outline.of(self.value)}, which does not broadcast to the "
                f"result {Outline.of(out)}. {fix}"
            ) from error

    def _fit(self, value: Any, result: Any, visit: Visit) -> Any:
        value = jnp.asarray(value)
        if self.trips:
            if value.shape[: len(self.trips)] != self.trips:
                raise ValueError(f"expected leading axes {self.trips}")
            value = value.reshape(math.prod(self.trips), *value.shape[len(self.trips) :])[gates.iteration(visit)]
        sharding = jax.typeof(result).sharding
        value = jnp.broadcast_to(value.astype(result.dtype), result.shape)
        return jax.sharding.reshard(value, sharding) if any(sharding.spec) else value


def patch(value: Any) -> Replacement:
    """Returns `value`, broadcast, so `patch(0)` ablates. Given the values of a `capture`, the node's entry."""
    if value is None or isinstance(value, str) or callable(value):
        raise EditError(f"`patch` takes a number, an array or the values of a `capture`, not {type(value).__name__}.")
    return _Patch(jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, value))
