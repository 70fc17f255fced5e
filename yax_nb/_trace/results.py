"""What a traced call returns, with its arrays taken out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from yax_nb._errors import TraceError
from yax_nb._trace.pytrees import Template, is_stateful, is_tracer, take_arrays


@dataclass(frozen=True)
class _Object:
    """Stands for an NNX object."""

    argument: int | None  # which of the call's own it is


class Results:
    """The arrays come in three parts: the result's own, those of the NNX objects in it, and changed state."""

    def __init__(self, template: Template, graph: Any, update: Callable[..., None] | None) -> None:
        self._template, self._graph, self._update = template, graph, update
        self.treedef, inside, _ = template.treedef.children()
        self.count = sum(slot < self.treedef.num_leaves + inside.num_leaves for slot in template.slots)

    @classmethod
    def take(cls, out: Any, state: Any, update: Any, given: Sequence[Any]) -> tuple["Results", list[Any]]:
        """`given` are the NNX objects that the call had, and `update` writes `state` to such."""
        objects, around = take_arrays(out, is_stateful)
        graph, inside = None, list[Any]()
        if objects:
            from yax_nb._trace import nnx

            graph, inside = nnx.returned(objects)
            indices = {id(each): index for index, each in enumerate(given)}
            out = around.fill(_Object(indices.get(id(each))) for each in objects)
        arrays, template = take_arrays((out, inside, state))
        for leaf in template.statics:
            if hasattr(leaf, "__dict__") and any(map(is_tracer, jax.tree.leaves(list(vars(leaf).values())))):
                raise TraceError(
                    f"The function returns arrays inside a {type(leaf).__name__}, which is no pytree. Return a "
                    "dict or a NamedTuple, or make the class a `flax.struct.dataclass`."
                )
        return cls(template, graph, update), arrays

    def fill(self, arrays: Sequence[Any], given: Sequence[Any]) -> Any:
        """The result. Updates the NNX objects that the call was given."""
        out, inside, state = self._template.fill(arrays)
        if self._update is not None and given:
            self._update(given, state)
        if self._graph is None:
            return out
        slots, around = take_arrays(out, lambda leaf: isinstance(leaf, _Object))
        pairs = zip(slots, self._graph.build(inside))
        return around.fill(given[slot.argument] if given and slot.argument is not None else new for slot, new in pairs)
