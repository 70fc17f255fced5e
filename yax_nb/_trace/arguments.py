"""Splits a call into its arrays, which are traced, and a `Signature`, which holds everything else.

Two calls can share a trace if their signatures have the same `key`. An "object" here is a mutable argument, such as a
stateful module. Its framework takes it apart, so that what its parts share stays shared.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from yax_nb._errors import TraceError
from yax_nb._frameworks.interface import Args, Kwargs, Objects
from yax_nb._frameworks.pytrees import Template, flatten, is_array, is_tracer, take_arrays
from yax_nb._frameworks.registry import is_object, objects_of
from yax_nb._frameworks.statics import static_key
from yax_nb._tree.symbols import KeyPath, path_text, plain_keys


@jax.tree_util.register_static
class _ContextToken:
    """A pytree with no leaves, which is equal only to itself."""


def _new_context() -> _ContextToken:
    return _ContextToken()


def jax_context() -> Hashable:
    """Returns an object that stands for the settings that `jit` traces again for: x64, the mesh, named axes.

    JAX caches the trace of `_new_context` under those settings, so the same token comes back until one changes.
    """
    return jax.eval_shape(_new_context)


@dataclass(frozen=True)
class Signature:
    """Everything about a call except the values of its arrays. The plain arrays come before those of the objects."""

    template: Template  # the pair `(args, kwargs)`, with a slot for each array and each object
    objects: Objects | None  # the structure of the objects among the leaves
    object_flags: Sequence[bool]  # for each of the template's slots, whether an object goes there
    avals: Sequence[Any]
    shardings: Sequence[Any]
    paths: Sequence[KeyPath]  # of the arrays: an argument's position or keyword, then keys
    orders: dict[KeyPath, tuple[Any, ...]]  # the keys of each unsorted dict, since JAX would sort them

    def key(self, unordered: frozenset[KeyPath]) -> Hashable:
        """Returns a cache key that is equal for calls which can share a trace.

        `unordered` has the paths of the dicts of weights. Their order is ignored, since it changes under `jit`.
        """
        statics = tuple(map(static_key, self.template.statics))
        orders = tuple(item for item in self.orders.items() if item[0] not in unordered)
        return self.template.treedef, statics, self.objects.key if self.objects else None, tuple(self.avals), orders

    def fill(self, arrays: Sequence[Any]) -> tuple[Args, Kwargs, list[Any]]:
        """Rebuilds the call around these arrays. Returns its arguments, and the new objects among them."""
        if self.objects is None:
            args, kwargs = self.template.fill(arrays)
            return args, kwargs, []
        objects = self.objects.build(arrays[self.object_flags.count(False) :])
        plain, stateful = iter(arrays), iter(objects)
        leaves = [next(stateful if flag else plain) for flag in self.object_flags]
        args, kwargs = self.template.fill(leaves)
        return args, kwargs, objects

    def abstract(self) -> tuple[Args, Kwargs]:
        """Returns the call's arguments, with a `ShapeDtypeStruct` for each array."""
        return self.fill(list(map(abstract_array, self.avals, self.shardings)))[:2]


def abstract_array(aval: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    """Returns a `ShapeDtypeStruct` for `aval`. It has `sharding` if that is named, and else the aval's own, if any."""
    if not isinstance(sharding, jax.NamedSharding):
        sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def take_call(args: Args, kwargs: Kwargs) -> tuple[Signature, list[Any], list[Any]]:
    """Returns the signature of a call, its arrays, and the objects among its arguments."""
    tree = (args, kwargs)
    orders: dict[KeyPath, tuple[Any, ...]] = {}

    def is_leaf(path: Any, value: Any) -> bool:
        """Stops at objects and at dicts that JAX cannot sort. Notes the order of unsorted dicts on the way."""
        if type(value) is dict and len(value) > 1:
            if len(set(map(type, value))) > 1:
                if any(map(is_array, flatten(list(value.values()))[0])):
                    raise TraceError(
                        f"Argument {path_text(plain_keys(path[1:]))} is a dict of arrays whose keys have "
                        "several types, and JAX cannot sort those. Use keys of one type."
                    )
                return True
            if list(value) != sorted(value):
                orders[plain_keys(path[1:])] = tuple(value)
        return is_object(value)

    def taken(leaf: Any) -> bool:
        return is_array(leaf) or is_object(leaf)

    # The first key of a path only says whether it is in `args` or in `kwargs`.
    keyed, _ = jax.tree.flatten_with_path(tree, is_leaf, is_leaf_takes_path=True)
    found = [(plain_keys(path[1:]), leaf) for path, leaf in keyed if taken(leaf)]
    leaves, template = take_arrays(tree, taken)
    # Replace the objects by the arrays in them.
    objects = [(path, leaf) for path, leaf in found if is_object(leaf)]
    graph = None
    if objects:
        found = [item for item in found if not is_object(item[1])]
        graph, state = objects_of(objects[0][1]).take(objects)
        found += state
    arrays = [leaf for _, leaf in found]
    signature = Signature(
        template=template,
        objects=graph,
        object_flags=list(map(is_object, leaves)),
        avals=list(map(jax.typeof, arrays)),
        shardings=[None if is_tracer(array) else getattr(array, "sharding", None) for array in arrays],
        paths=[path for path, _ in found],
        orders=orders,
    )
    return signature, arrays, [leaf for _, leaf in objects]
