"""NNX objects as a structure and a list of arrays.

`nnx.split` and `nnx.merge` do the work. This file adds what they lose or do slowly: the order of a dict's keys, a key
by which a trace can be cached, and a quick walk over the graph.
"""

import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
from flax import nnx
from flax.nnx import merge  # as Flax has it: `building.py` wraps `nnx.merge`, for the user's calls

from yax_nb._errors import TraceError
from yax_nb._frameworks.interface import DROP, Held, homes_below, listening
from yax_nb._frameworks.pytrees import children_of, flatten, is_array
from yax_nb._frameworks.registry import is_object
from yax_nb._frameworks.statics import captured_by, contents, static_key
from yax_nb._jaxpr.compat import identity_of
from yax_nb._tree.symbols import KeyPath, path_text, plain_keys

# Where a followed module keeps its path. NNX leaves attributes with this prefix out of reprs and bridges.
TAG = "_pytree__yax_tag"


_SETTINGS = frozenset({type(None), bool, int, float, str, type, types.FunctionType})  # a walk need not look into these
Orders = dict[KeyPath, tuple[Any, ...]]  # of the dicts whose keys NNX would sort


@dataclass(frozen=True)
class _Structure:
    """Compared but not hashed, since a module may have a list among its settings."""

    graphdef: Any = field(hash=False)


@dataclass(frozen=True)
class ObjectGraph:
    """The NNX objects of a call, split together so that what they share stays shared."""

    graphdef: Any
    treedef: jax.tree_util.PyTreeDef
    statics: Sequence[Any]  # the leaves of the state, with `...` for an array
    locations: Sequence[KeyPath]  # of each object among the call's arguments
    orders: Orders
    closures: Sequence[tuple[str, Any]]  # see `_closures`

    @classmethod
    def of(cls, objects: Sequence[tuple[KeyPath, Any]]) -> tuple[Self, list[tuple[KeyPath, Any]]]:
        """Returns the structure of these objects and their arrays. Both come with their paths among the arguments."""
        locations = [path for path, _ in objects]
        roots = [item for _, item in objects]
        graphdef, state = nnx.split(roots, graph=True)
        _require_plain_variables(state)
        keyed, treedef = jax.tree.flatten_with_path(state)
        arrays = []
        for keys, leaf in keyed:
            if is_array(leaf):
                index, *path = plain_keys(key for key in keys if not isinstance(key, jax.tree_util.GetAttrKey))
                arrays.append(((*locations[int(index)], *path), leaf))
        statics = [... if is_array(leaf) else leaf for _, leaf in keyed]
        return cls(graphdef, treedef, statics, locations, _orders(roots, graphdef), _closures(roots, graphdef)), arrays

    @property
    def key(self) -> Hashable:
        settings = (item for name, item in self.graphdef.attributes if not str(name).startswith("_pytree__"))
        return (
            (_Structure(self.graphdef), self.treedef, tuple(self.orders.items())),
            tuple([contents(getattr(item, "value", None)) for item in settings]),
            tuple(map(static_key, self.statics)),
        )

    def build(self, arrays: Sequence[Any]) -> list[Any]:
        given = iter(arrays)
        state = self.treedef.unflatten(next(given) if leaf is ... else leaf for leaf in self.statics)
        return _reordered(merge(self.graphdef, state, copy=True), self.orders)

    @staticmethod
    def swap(objects: Any, news: Mapping[int, Any]) -> Callable[[], None]:
        """Replaces modules and variables by their ids, under all their paths. Returns what undoes that."""
        if not news:  # spares a walk
            return lambda: None
        before = []
        for _, holder in nodes(objects, nnx.Pytree):
            for name, item in parts_of(holder):
                leaves, treedef = flatten(item)
                if any(id(leaf) in news for leaf in leaves):
                    before.append((vars(holder), str(name), item))
                    vars(holder)[str(name)] = treedef.unflatten(news.get(id(leaf), leaf) for leaf in leaves)
                    if news.get(id(item)) is DROP:
                        del vars(holder)[str(name)]

        def undo() -> None:
            for members, name, item in before:
                members[name] = item

        return undo

    def check(self, consts: Iterable[Any]) -> None:
        """Refuses a function among the attributes that reads the weights of the user's object, and not of our copy."""
        read = set(map(identity_of, consts)) if self.closures else set()
        for name, part in self.closures:
            arrays = [leaf for leaf in jax.tree.leaves(nnx.state(part, nnx.Not(nnx.RngState))) if is_array(leaf)]
            if any(identity_of(array) in read or not array.ndim for array in arrays):  # a scalar leaves no trace
                raise TraceError(
                    f"The attribute `{name}` is a function that holds the model's own {type(part).__name__}, so the "
                    "weights that it reads would be frozen into the trace and get no gradient, as under `nnx.jit`. "
                    f"Make `{name}` a method, or pass the module to it as an argument."
                )


def _require_plain_variables(state: Any) -> None:
    """Refuses a variable that is a reference. Its copy gets memory of its own, whose changes we would not see."""
    for path, variable in nnx.to_flat_state(state):
        if isinstance(variable, nnx.Variable) and (variable.ref or variable.hijax):
            raise TraceError(
                f"The variable {path_text(path[1:])} was made with `ref=True` or `hijax=True`, and its updates "
                "cannot be followed. Use `nnx.with_vars(model, ref=False, hijax=False)` in place of the model."
            )


def clone(tree: Any) -> Any:
    """Returns new objects and variables around the very same arrays."""
    return mapped(lambda leaf: leaf, tree)  # a variable may hold a dict, which is copied too


def mapped(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Maps the leaves as `jax.tree.map` does, but what is shared stays shared."""
    graphdef, state = nnx.split(tree, graph=True)
    return _reordered(merge(graphdef, jax.tree.map(fn, state), copy=True), _orders(tree, graphdef))


def _orders(tree: Any, graphdef: Any) -> Orders:
    """Returns the keys of each dict that is not in sorted order, by its path."""
    kinds = {getattr(node, "type", None) for node in graphdef.nodes}
    if not any(isinstance(kind, type) and issubclass(kind, dict | nnx.Dict) for kind in kinds):
        return {}  # spares a slow walk
    found = ((path, tuple(node)) for path, node in nodes(tree, dict | nnx.Dict))
    return {path: keys for path, keys in found if list(map(str, keys)) != sorted(map(str, keys))}


def _reordered(tree: Any, orders: Orders) -> Any:
    """Gives the dicts of a freshly merged tree their old order, in place, and returns the tree."""
    if orders:  # the walk is slow, and seldom needed
        for path, node in nodes(tree, dict | nnx.Dict):
            mapping = node if isinstance(node, dict) else vars(node)
            for key in orders.get(path, ()):
                mapping[key] = mapping.pop(key)
    return tree


def nodes(tree: Any, kind: Any) -> list[tuple[Any, Any]]:
    """Returns the nodes of this kind, each under its first path and after its parts.

    `nnx.iter_graph` gives the same, but is several times slower.
    """
    found, seen = [], set()

    def visit(path: KeyPath, node: Any) -> None:
        seen.add(id(node))
        for key, part in parts_of(node):
            if type(part) not in _SETTINGS and id(part) not in seen:
                visit((*path, key), part)
        if isinstance(node, kind):
            found.append((path, node))

    visit((), tree)
    return found


def parts_of(node: Any) -> list[tuple[Any, Any]]:
    """Returns the children of an object or a container with their keys, sorted as NNX sorts them."""
    if is_object(node):
        members = attributes(node) if isinstance(node, nnx.Pytree) else {}  # a variable has none
        parts = [(name, value) for name, value in members.items() if type(value) not in _SETTINGS]
        if isinstance(node, nnx.List):  # its items are attributes with names such as "0"
            return sorted(
                ((int(name) if name.isdigit() else name, x) for name, x in parts),
                key=lambda item: (type(item[0]) is str, item[0]),
            )
        return sorted(parts)
    return sorted(children_of(node) or (), key=lambda item: item[0])


def attributes(node: Any) -> dict[str, Any]:
    """Returns an object's attributes, without NNX's own and our tag."""
    return {name: value for name, value in vars(node).items() if not name.startswith("_pytree__")}


def _closures(roots: Sequence[Any], graphdef: Any) -> list[tuple[str, Any]]:
    """Returns the names of the attributes that are functions and hold a part of their own model, with that part."""
    values = ((name, getattr(item, "value", None)) for name, item in graphdef.attributes)
    found = [(str(name), part) for name, value in values if callable(value) for part in _captured(value)]
    own = {id(node) for _, node in nodes(list(roots), nnx.Pytree | nnx.Variable)} if found else set()
    return [item for item in found if id(item[1]) in own]


def _captured(value: Any, depth: int = 3) -> Iterator[Any]:
    """Yields the NNX objects that a function is bound to or closes over, through at most `depth` functions."""
    if is_object(value):
        yield value
    elif depth:
        for item in captured_by(value):
            yield from _captured(item, depth - 1)


class FrozenParam(nnx.Variable):
    """A param that `freeze` holds. It is no `nnx.Param`, so `nnx.grad` and `nnx.Optimizer` pass it by.

    The model's own code may sort its variables by type, as `nnx.StateAxes` does. So while a module runs, `isinstance`
    takes it for what it was.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        running = listening.get()
        is_in_module = running is not None and any(running.callers())
        return self.get_metadata().get("unfrozen", nnx.Param) if is_in_module else FrozenParam


def collection(variable: Any) -> str:
    """Returns the name that Linen would give to this variable's collection, or else that of its type."""
    known = {
        FrozenParam: "params",
        nnx.Param: "params",
        nnx.BatchStat: "batch_stats",
        nnx.Cache: "cache",
        nnx.RngState: "rngs",
    }
    return next((name for kind, name in known.items() if isinstance(variable, kind)), type(variable).__name__)


def held_by(module: Any, below: KeyPath, collection: str, value: Any) -> Held:
    """Returns a `Held` under the module's own path, whichever way a shared module was reached."""
    if module is None or TAG not in vars(module):
        return Held(collection, below, value)
    tag = vars(module)[TAG].tag
    return Held(collection, (*tag.path, *below), value, homes=homes_below(tag.homes, below))
