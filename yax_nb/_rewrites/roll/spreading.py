"""After blocks are rolled the tree shows only the first. An edit that is made of that one is due in each."""

from collections.abc import Hashable, Sequence
from typing import Any

from yax_nb._frameworks.interface import Held
from yax_nb._trace.frames import Anchor, Hit, Name, Plan
from yax_nb._trace.running.stack import CallStack, Layer
from yax_nb._tree.symbols import KeyPath, starts_with


def spread_layers(stack: CallStack, hit: Hit, names: Sequence[Name], run: Sequence[KeyPath]) -> tuple[Layer, ...]:
    """The open layers, for a call of these `names` whose blocks, at these paths below it, `hit` has rolled."""
    later = {plan for _, plan in stack.after(hit)}
    places = (name.place for name in names)
    spread = (
        _Spread(layer, later, family, [(*path, *block) for block in run])
        for layer, (family, path) in zip(stack.open.layers[: hit.depth + 1], places)
    )
    return (*spread, *stack.open.layers[hit.depth + 1 :])


class _Spread(Layer):
    def __init__(self, layer: Layer, later: set[Plan], family: Hashable, blocks: Sequence[KeyPath]) -> None:
        vars(self).update(vars(layer))
        self._layer, self._later, self._family, self._blocks = layer, later, family, blocks
        self.calls, self.equations = self._spread(layer.calls), self._spread(layer.equations)

    def path_of(self, held: Held) -> KeyPath:
        path = self._layer.path_of(held)
        block = next((block for block in self._blocks if starts_with(path, block)), None)
        return path if block is None else (*self._blocks[0], *path[len(block) :])

    def _spread(self, table: dict[Hashable, list[Hit]]) -> dict[Hashable, list[Hit]]:
        spread = dict(table)
        for name, hits in table.items():
            later = [hit for hit in hits if hit.plan in self._later]
            if later and self._moved(name, self._blocks[1]) != name:
                for moved in (self._moved(name, block) for block in self._blocks[1:]):
                    spread[moved] = [*table.get(moved, ()), *later]
        return spread

    def _moved(self, name: Any, block: KeyPath) -> Any:
        """A field of a `Name` in the first block, or a part of one, as it is in this block."""
        if isinstance(name, Anchor):
            return name._replace(name=self._moved(name.name, block))
        if type(name) is not tuple or (name and isinstance(name[0], Plan) and name[0] in self._later):
            return name  # what a later edit puts in is named after its one anchor
        parts, first = [self._moved(part, block) for part in name], self._blocks[0]
        # An instance is its family, path and type. A call is its caller, path, method and occurrence.
        has_path = len(name) == 4 or (len(name) == 3 and name[0] == self._family)
        if has_path and type(name[1]) is tuple and starts_with(name[1], first):
            parts[1] = (*block, *name[1][len(first) :])
        return tuple(parts)
