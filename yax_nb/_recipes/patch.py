"""`patch`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._edit import gates
from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Recipe
from yax_nb._errors import EditError
from yax_nb._frameworks.pytrees import Skeleton, flatten, is_array, take_arrays
from yax_nb._query.document import document_of
from yax_nb._trace.frames import Action
from yax_nb._trace.running.actions import Around, Visit
from yax_nb._tree.nodes import Expr


class _Patch(Recipe):
    label = "patch"
    value: Any

    def action(self, node: Expr, draft: Draft) -> Action:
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
        draft.plan.needs_root_pass |= bool(trips)
        draft.plan.needs_same_trips |= bool(trips)
        return _Patching(self.value[node.xpath], trips, "vmap" in node._setting.transforms)


class _Patching(Around):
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
                f"At {visit.where}, `patch` has {Skeleton.of(self.value)}, which does not broadcast to the "
                f"result {Skeleton.of(out)}. {fix}"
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


def patch(value: jax.typing.ArrayLike | Mapping[str, Any] | Sequence[Any]) -> Recipe:
    """Returns `value`, broadcast, so `patch(0)` ablates. Given the values of a `capture`, the node's entry.

    >>> _, values = yax.capture("//relu", mox)(variables, x)
    >>> patched = yax.sub("//relu", yax.patch(values), mox)
    >>> bool(jnp.allclose(patched(variables, -x), mox(variables, x)))
    True
    """
    if value is None or isinstance(value, str) or callable(value):
        raise EditError(f"`patch` takes a number, an array or the values of a `capture`, not {type(value).__name__}.")
    return _Patch(jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, value))
