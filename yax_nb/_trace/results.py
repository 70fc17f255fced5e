"""What a traced call returns, with its arrays taken out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from yax_nb._errors import TraceError
from yax_nb._frameworks.interface import Objects
from yax_nb._frameworks.pytrees import Template, is_tracer, take_arrays
from yax_nb._frameworks.registry import is_object, objects_of
from yax_nb._tree.symbols import KeyPath, plain_keys


@dataclass(frozen=True)
class _Object:
    """Stands for an object."""

    argument: int | None  # which of the call's own it is


class Results:
    """The arrays come in three parts: the result's own, those of the objects in it, and changed state."""

    def __init__(self, template: Template, returned: Objects | None, given: Objects | None, keys: list[Any]) -> None:
        self._template, self._returned, self._given, self._keys = template, returned, given, keys
        self.treedef, inside, _ = template.treedef.children()
        self.count = sum(slot < self.treedef.num_leaves + inside.num_leaves for slot in template.slots)

    @classmethod
    def take(
        cls, out: Any, changes: dict[Any, Any], structure: Objects | None, given: Sequence[Any]
    ) -> tuple["Results", list[Any]]:
        """The call had the objects `given`, of that structure, and made these changes to them."""
        objects, around = take_arrays(out, is_object)
        graph, inside = None, list[Any]()
        if objects:
            graph, keyed = objects_of(objects[0]).take([((), each) for each in objects])
            inside = [array for _, array in keyed]
            indices = {id(each): index for index, each in enumerate(given)}
            out = around.fill(_Object(indices.get(id(each))) for each in objects)
        arrays, template = take_arrays((out, inside, list(changes.values())))
        for leaf in template.statics:
            if hasattr(leaf, "__dict__") and any(map(is_tracer, jax.tree.leaves(list(vars(leaf).values())))):
                raise TraceError(
                    f"The function returns arrays inside a {type(leaf).__name__}, which is no pytree. Return a "
                    "dict or a NamedTuple, or use `jax.tree_util.register_dataclass`."
                )
        return cls(template, graph, structure, list(changes)), arrays

    def paths(self) -> list[KeyPath]:
        """Of the result's own arrays."""
        count = self.treedef.num_leaves
        keyed = jax.tree.leaves_with_path(self.treedef.unflatten([_Object(None)] * count))
        return [plain_keys(keyed[slot][0]) for slot in self._template.slots if slot < count]

    def fill(self, arrays: Sequence[Any], given: Sequence[Any]) -> Any:
        """The result. Updates the objects that the call was given."""
        out, inside, state = self._template.fill(arrays)
        if self._given and self._keys and given:
            self._given.update(given, dict(zip(self._keys, state)))
        if self._returned is None:
            return out
        slots, around = take_arrays(out, lambda leaf: isinstance(leaf, _Object))
        pairs = zip(slots, self._returned.build(inside))
        return around.fill(given[slot.argument] if given and slot.argument is not None else new for slot, new in pairs)
