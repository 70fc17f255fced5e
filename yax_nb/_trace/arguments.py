"""The arguments of a traced call: which leaves are arrays, and whether two calls need two traces."""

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
    pass


def _new_context() -> _ContextToken:
    return _ContextToken()


def jax_context() -> Hashable:
    """One object for each state of the settings that `jit` traces again for: x64, the mesh, named axes."""
    return jax.eval_shape(_new_context)


@dataclass(frozen=True)
class Signature:
    """All of a call but the values of its arrays."""

    template: Template
    objects: Objects | None  # the structure of the objects among the leaves
    object_flags: Sequence[bool]  # for each of the template's slots, whether an object goes there
    avals: Sequence[Any]
    shardings: Sequence[Any]
    paths: Sequence[KeyPath]  # of the arrays: an argument's position or keyword, then keys
    orders: dict[KeyPath, tuple[Any, ...]]  # of the dicts whose keys are not sorted

    def key(self, unordered: frozenset[KeyPath]) -> Hashable:
        """`unordered` are the dicts of weights, whose order says nothing and changes under `jit`."""
        statics = tuple(map(static_key, self.template.statics))
        orders = tuple(item for item in self.orders.items() if item[0] not in unordered)
        return self.template.treedef, statics, self.objects.key if self.objects else None, tuple(self.avals), orders

    def fill(self, arrays: Sequence[Any]) -> tuple[Args, Kwargs, list[Any]]:
        """The call with these arrays, and the fresh objects in it."""
        if self.objects is None:
            args, kwargs = self.template.fill(arrays)
            return args, kwargs, []
        objects = self.objects.build(arrays[self.object_flags.count(False) :])
        plain, stateful = iter(arrays), iter(objects)
        leaves = [next(stateful if flag else plain) for flag in self.object_flags]
        args, kwargs = self.template.fill(leaves)
        return args, kwargs, objects

    def abstract(self) -> tuple[Args, Kwargs]:
        """The call with a `ShapeDtypeStruct` for each array."""
        return self.fill(list(map(abstract_array, self.avals, self.shardings)))[:2]


def abstract_array(aval: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    if not isinstance(sharding, jax.NamedSharding):
        sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def take_call(args: Args, kwargs: Kwargs) -> tuple[Signature, list[Any], list[Any]]:
    """The signature of a call, its arrays, and the objects among its arguments."""
    tree = (args, kwargs)
    orders: dict[KeyPath, tuple[Any, ...]] = {}

    def is_leaf(path: Any, value: Any) -> bool:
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

    keyed, _ = jax.tree.flatten_with_path(tree, is_leaf, is_leaf_takes_path=True)
    found = [(plain_keys(path[1:]), leaf) for path, leaf in keyed if taken(leaf)]
    leaves, template = take_arrays(tree, taken)
    objects = [(path, leaf) for path, leaf in found if is_object(leaf)]
    graph = None
    if objects:
        found = [item for item in found if not is_object(item[1])]
        graph, state = objects_of(objects[0][1]).take(objects)
        found += state
    arrays = [leaf for _, leaf in found]
    shardings = [None if is_tracer(array) else getattr(array, "sharding", None) for array in arrays]
    paths = [path for path, _ in found]
    signature = Signature(
        template, graph, list(map(is_object, leaves)), list(map(jax.typeof, arrays)), shardings, paths, orders
    )
    return signature, arrays, [leaf for _, leaf in objects]
