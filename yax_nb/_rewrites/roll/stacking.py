"""Stacks the weights of a run of blocks, and takes them apart again.

`migrate` uses `Stacked`, and `merge` uses `Unstacked`. `TracedStacks` does both within a trace, around the holder's
call.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._errors import EditError
from yax_nb._frameworks.interface import DROP, Framework
from yax_nb._frameworks.placement import abstract_stack, named_sharding, padded, through_device
from yax_nb._frameworks.pytrees import is_array
from yax_nb._frameworks.stacks import holders, layers_of, stacked_parts
from yax_nb._rewrites.roll.loops import yax_stack, yax_unstack
from yax_nb._tree.symbols import KeyPath, describe, path_text, starts_with


@dataclass
class Stacked:
    """The `Fresh` that stacks one collection of the blocks' weights, and puts it in the first block's place."""

    framework: Framework
    axis: int  # after those of the scans and vmaps around the blocks
    below: list[KeyPath]  # the path within a block of each array, or of its box or variable
    blocks: list[KeyPath] = field(default_factory=list)  # the path of each block among the arguments

    @property
    def paths(self) -> list[KeyPath]:
        return [(*self.blocks[0], *path) for path in self.below]

    def make(self, read: Callable[[KeyPath], Any], key: Any) -> list[Any]:
        return [self.stack_at(read, path, is_abstract=key is None) for path in self.below]

    def stack_at(self, read: Callable[[KeyPath], Any], below: KeyPath, is_abstract: bool = False) -> Any:
        """Returns the stack of what each block has at the path `below`."""
        layers = [read((*block, *below)) for block in self.blocks]
        stacked = jax.tree.map(lambda *xs: _stack(self.axis, is_abstract, xs) if is_array(xs[0]) else xs[0], *layers)
        return self.framework.with_axis(stacked, self.axis)


class Unstacked:
    """The `Move` that puts each layer of a stack back in its own block, with all that later edits have added to it."""

    def __init__(self, stack: Stacked, read: Callable[[KeyPath], Any]) -> None:
        self._stack, self._unstack = stack, functools.partial(_unstack, stack.axis)
        first, second = map(read, stack.blocks[:2])
        parts = stacked_parts(stack.framework, first, second)
        self.back = self._spread(parts)
        held = (path for path, _ in holders(stack.framework, first))
        self._shared = [path for path in held if not any(starts_with(path, part) for part in parts)]

    def read(self, read: Callable[[KeyPath], Any], path: KeyPath) -> Any:
        below = self._below(path)
        return read(path) if below is None or read(path) is None else self._stack.stack_at(read, below)

    def carried(self, changes: dict[KeyPath, Any]) -> dict[KeyPath, Any]:
        ours = {below: value for path, value in changes.items() if (below := self._below(path)) is not None}
        dropped = {(*block, *below): DROP for below in ours if ours[below] is DROP for block in self._stack.blocks}
        return changes | dropped | self._spread({below: x for below, x in ours.items() if x is not DROP})

    def _spread(self, parts: dict[KeyPath, Any]) -> dict[KeyPath, Any]:
        """Takes apart stacks that are given by their paths within a block. Returns the layers by their whole paths."""
        stack = self._stack
        layers = layers_of(stack.framework, parts, len(stack.blocks), self._unstack, stack.axis)
        return {(*block, *path): x for block, layer in zip(stack.blocks, layers) for path, x in layer.items()}

    def _below(self, path: KeyPath) -> KeyPath | None:
        """Returns a path relative to the first block, or None if it is outside that or is shared by all blocks."""
        first = self._stack.blocks[0]
        below = path[len(first) :]
        is_shared = any(starts_with(shared, below) for shared in self._shared)
        return below if starts_with(path, first) and not is_shared else None


def _stack(axis: int, is_abstract: bool, layers: Sequence[Any]) -> Any:
    """Stacks arrays along `axis`. Host arrays stay on the host, and sharded ones on their devices."""
    stack = abstract_stack(layers[0], axis, len(layers))
    if is_abstract or isinstance(layers[0], jax.ShapeDtypeStruct):
        return stack
    if all(isinstance(layer, np.ndarray) for layer in layers):
        return np.stack(layers, axis)
    return through_device(_stacker(axis, stack.sharding), layers)


@functools.lru_cache(maxsize=64)
def _stacker(axis: int, sharding: Any) -> Callable[[Sequence[Any]], Any]:
    return jax.jit(lambda layers: jnp.stack(layers, axis), out_shardings=sharding)


def _unstack(axis: int, stack: Any) -> Sequence[Any]:
    """Returns the layers of a stack along `axis`, each where the stack is and sharded as it is."""
    if isinstance(stack, np.ndarray):
        return list(np.moveaxis(stack, axis, 0))
    if sharding := named_sharding(stack):
        spec = padded(sharding.spec, stack.ndim)
        sharding = sharding.update(spec=jax.P(*spec[:axis], *spec[axis + 1 :]))
    if isinstance(stack, jax.ShapeDtypeStruct):
        shape = (*stack.shape[:axis], *stack.shape[axis + 1 :])
        return [jax.ShapeDtypeStruct(shape, stack.dtype, sharding=sharding)] * stack.shape[axis]
    layer_of = _slicer(axis, sharding)
    return through_device(lambda stack: [layer_of(stack, index) for index in range(stack.shape[axis])], stack)


@functools.lru_cache(maxsize=64)
def _slicer(axis: int, sharding: Any) -> Callable[[Any, int], Any]:
    return jax.jit(functools.partial(jax.lax.dynamic_index_in_dim, axis=axis, keepdims=False), out_shardings=sharding)


class TracedStacks:
    """The `Stacker` of one call. Layers that it has not changed go back as the stack that they came from."""

    def __init__(self, count: int, first: KeyPath) -> None:
        self._count, self._first = count, first
        # Each stack by the ids of its layers. The layers are kept too, so that no id is used again.
        self._taken: dict[tuple[int, ...], tuple[Any, Sequence[Any]]] = {}

    def unstack(self, stack: Any) -> Sequence[Any]:
        if stack.shape[:1] != (self._count,):
            raise EditError(
                f"{path_text(self._first)} has a {describe(stack)} that the next block lacks, and that is no stack of "
                f"{self._count} layers. Pass `migrate(edited, weights)`, and give all blocks the same variables."
            )
        layers = yax_unstack(stack)
        self._taken[tuple(map(id, layers))] = stack, layers
        return layers

    def stack(self, layers: Sequence[Any]) -> Any:
        known = self._taken.get(tuple(map(id, layers)))
        return yax_stack(list(layers)) if known is None else known[0]
