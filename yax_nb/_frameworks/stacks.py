"""Like modules whose weights are stacked in the first of them. The others keep their settings, and no weight.

This is how `roll` stores a run of blocks. To run one of them, `stacked_parts` finds what the first holds for all, and
`layers_of` cuts that into a layer for each.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Framework
from yax_nb._frameworks.pytrees import is_array
from yax_nb._tree.symbols import KeyPath


def holders(framework: Framework, tree: Any, other: Any = None) -> Iterator[tuple[KeyPath, Any]]:
    """Yields the arrays in `tree`, or their boxes or variables, under each of their paths.

    It leaves out the objects that `other` has in the same place.
    """

    def below(tree: Any, other: Any, path: KeyPath, around: tuple[int, ...]) -> Iterator[tuple[KeyPath, Any]]:
        is_shared = tree is other and not is_array(tree) and not isinstance(tree, (dict, *framework.box_types))
        if is_shared or id(tree) in around:  # an object may hold its own parent
            return
        parts = framework.children(tree)
        if parts is None and any(map(is_array, jax.tree.leaves(tree))):
            yield path, tree
        for key, part in parts or ():
            yield from below(part, paths.read(other, (key,)), (*path, key), (*around, id(tree)))

    return below(tree, other, (), ())


def stacked_parts(framework: Framework, first: Any, other: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    """Returns, by path, what `first` holds for both: the weights that `other` lacks, and modules that edits added."""
    parts = framework.children(first)
    if first is other:
        return {}
    if framework.is_added(first) and not (framework.is_added(other) and type(first).__name__ == type(other).__name__):
        return {path: first}
    if other is None and (parts is None or not isinstance(first, dict)):
        return {path: first} if any(holders(framework, first)) else {}
    below = (stacked_parts(framework, part, paths.read(other, (key,)), (*path, key)) for key, part in parts or ())
    return {at: part for each in below for at, part in each.items()}


def layers_of(
    framework: Framework, parts: dict[KeyPath, Any], count: int, unstack: Callable[[Any], Sequence[Any]], axis: int = 0
) -> list[dict[KeyPath, Any]]:
    """Returns, for each of `count` blocks, its own layer of each stacked part."""
    slices: dict[int, Sequence[Any]] = {}  # by id, so that each array is unstacked once for all blocks

    def take(index: int, array: Any) -> Any:
        if is_array(array) and id(array) not in slices:
            slices[id(array)] = unstack(array)
        return slices[id(array)][index] if is_array(array) else array

    values = list(parts.values())
    layers = (framework.one_layer(values, functools.partial(take, index), axis) for index in range(count))
    return [dict(zip(parts, layer)) for layer in layers]
