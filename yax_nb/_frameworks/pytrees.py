"""Taking users' values apart and putting them together as they were: same key order, same static leaves.

`jax.tree.flatten` alone will not do: it sorts the keys of dicts, and takes apart NNX objects, whose identity matters.
The usual way is:

    arrays, template = take_arrays(tree)
    same_tree = template.fill(arrays)
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from yax_nb._frameworks.registry import is_object
from yax_nb._tree.symbols import describe, dtype_of, plain_keys, shape_of

PyTree = Any  # weights, for one: variables, bare params, or a model that holds them

_NUMPY = (np.ndarray, np.generic)
_ARRAYS = (jax.core.Tracer, jax.ShapeDtypeStruct, jax.Array, jax.Ref)


def is_array(leaf: Any) -> bool:
    """Whether JAX can take it as an array. Python's scalars are not counted, nor NumPy's objects, text and dates."""
    if isinstance(leaf, _NUMPY):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, _ARRAYS)


def is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def on_host(array: Any) -> np.ndarray:
    """Returns the values as a NumPy array. `np.asarray` would leave a host copy with the array while that lives."""
    if not isinstance(array, jax.Array):
        return np.asarray(array, array.dtype.newbyteorder("="), order="C")
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    whole = np.empty(array.shape, array.dtype)
    for shard in {str(shard.index): shard for shard in array.addressable_shards}.values():  # one replica of each part
        is_here = shard.device.platform == "cpu"
        whole[shard.index] = np.asarray(shard.data if is_here else jax.device_put(shard.data, may_alias=False))
    return whole


def is_atomic(value: Any) -> bool:
    """Whether we treat it as a leaf, although JAX might look into it."""
    # JAX sorts keys, so a dict with keys of mixed types is opaque to it.
    return is_object(value) or (type(value) is dict and len(set(map(type, value))) > 1)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """Returns the leaves and the structure of a tree, without looking into what `is_atomic`."""
    return jax.tree.flatten(tree, is_leaf=is_atomic)


def children_of(tree: Any) -> list[tuple[Any, Any]] | None:
    """Returns what JAX finds one level down in a pytree, each part after its key. Returns None for a leaf."""
    if jax.tree_util.all_leaves([tree]):
        return None
    keyed = jax.tree.leaves_with_path(tree, is_leaf=lambda part: part is not tree)
    return [(plain_keys(keys)[0], part) for keys, part in keyed]


def dicts_in(tree: Any) -> list[dict[Any, Any]]:
    """Returns the dicts in a tree, in the order in which JAX visits them."""
    found = []

    def note(value: Any) -> bool:
        if type(value) is dict:
            found.append(value)
        return is_atomic(value)

    jax.tree.leaves(tree, is_leaf=note)
    return found


class Template:
    """A pytree with its arrays taken out. `slots` are their indices among its leaves, and `statics` has the rest."""

    def __init__(self, tree: Any, leaves: list[Any], treedef: jax.tree_util.PyTreeDef, slots: list[int]) -> None:
        self.treedef, self.slots = treedef, slots
        self.orders = [tuple(mapping) for mapping in dicts_in(tree)]  # the keys of each dict, in the user's order
        self.statics = list(leaves)
        for slot in slots:
            self.statics[slot] = None

    def fill(self, arrays: Iterable[Any]) -> Any:
        """Returns the tree with these arrays in it, and with the keys of its dicts in their old order."""
        leaves = list(self.statics)
        for slot, array in zip(self.slots, arrays, strict=True):
            leaves[slot] = array
        tree = self.treedef.unflatten(leaves)
        if self.orders:  # spares a walk
            for mapping, keys in zip(dicts_in(tree), self.orders):
                for key in keys:
                    mapping[key] = mapping.pop(key)
        return tree


def take_arrays(tree: Any, taken: Callable[[Any], bool] = is_array) -> tuple[list[Any], Template]:
    """Returns the leaves that `taken` picks, and the template that puts them, or others, back."""
    leaves, treedef = flatten(tree)
    slots = [index for index, leaf in enumerate(leaves) if taken(leaf)]
    return [leaves[slot] for slot in slots], Template(tree, leaves, treedef, slots)


@jax.tree_util.register_dataclass
@dataclass
class Flattened:
    """An object that a call has made, such as a new variable, as a pytree whose arrays can leave a transform."""

    leaves: list[Any]
    treedef: jax.tree_util.PyTreeDef = field(metadata={"static": True})


class Skeleton:
    """The structure, shapes and dtypes of a pytree. `values` has the type of each leaf, or None for a static one."""

    __slots__ = ("treedef", "values")

    def __init__(self, leaves: Sequence[Any], treedef: jax.tree_util.PyTreeDef) -> None:
        self.treedef = treedef
        self.values = [jax.typeof(leaf) if is_array(leaf) else None for leaf in leaves]

    @classmethod
    def of(cls, tree: Any) -> "Skeleton":
        return cls(*flatten(tree))

    def matches(self, other: "Skeleton") -> bool:
        """Whether both have the same structure, shapes and dtypes. Shardings and weak types may differ."""
        return self.treedef == other.treedef and self._types() == other._types()

    def _types(self) -> list[Any]:
        return [(shape_of(value), dtype_of(value)) if value else None for value in self.values]

    def __str__(self) -> str:
        texts = [Verbatim(describe(value) if value else "a static value") for value in self.values]
        try:
            return repr(self.treedef.unflatten(texts))
        except (TypeError, ValueError, AttributeError):  # a custom node that checks its leaves
            return f"{self.treedef} of {texts}"


class Verbatim(str):
    """Text that a `repr` shows without quotes."""

    __repr__ = str.__str__
