"""The public classes of nodes, and the plain ways to walk a tree.

A node never changes, so all that is derived from it is a cached property. What concerns a whole tree, such as
`_xpaths`, is worked out once on the root, and the other nodes look themselves up there.
"""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, Protocol, Self, TypeVar

from yax_nb._errors import YaxError
from yax_nb._tree import attributes, costs, naming, reading, records, text
from yax_nb._tree.node import Costs, Node
from yax_nb._tree.results import takes_results
from yax_nb._tree.symbols import KeyPath, Weight

T = TypeVar("T")


class Expr(Node):
    """A node of the tree: a `Mox` or an `Equation`. Immutable, and hashed by identity.

    >>> node = yax.query("//Dense", mox)[0]
    >>> node.attrs["features"], node.xpath, [child.tag for child in node.children][0]
    (8, '//Dense[@path="layers_0"]', 'dot_general')
    """

    parent: "Expr | None"
    children: tuple["Expr", ...]

    def __init__(self, **fields: Any) -> None:
        # `__setattr__` refuses every write. A tree is built from its leaves up, so the parent sets `parent`.
        vars(self).update(fields, parent=None)
        for child in self.children:
            vars(child)["parent"] = self

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Nodes are immutable, so `{name}` cannot be set. `sub` returns an edited Mox.")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    @property
    def params(self) -> Mapping[str, Any]:
        """A module's fields or a primitive's parameters, as Python objects."""
        return MappingProxyType(self._params)

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        """What queries see: numbers, bools, strings, None and tuples of those."""
        return MappingProxyType(attributes.collect(self))

    @property
    def weights(self) -> tuple[Weight, ...]:
        """The variables that the subtree holds, of every collection, each array once."""
        return self._costs.weights

    @property
    def xpath(self) -> str:
        """A short query that selects just this node, and the same node in another trace."""
        return self._root._xpaths[self]

    def to_dict(self, recursively: bool = True) -> dict[str, Any]:
        """The node as plain data, in the layout of the JSON export."""
        return records.to_dict(self, recursively)

    def __repr__(self) -> str:
        return text.render(self)

    @property
    def _root(self) -> "Expr":
        return self if self.parent is None else self._ancestry[0]

    @cached_property
    def _ancestry(self) -> tuple["Expr", ...]:
        return () if self.parent is None else (*self.parent._ancestry, self.parent)

    @cached_property
    def _xpaths(self) -> dict["Expr", str]:
        return naming.xpaths(list(walk(self)))

    @cached_property
    def _costs(self) -> Costs:
        return costs.total(self)

    @cached_property
    def _modules(self) -> list["Mox"]:
        """Lists the calls of modules in the subtree."""
        return [node for node in walk(self) if isinstance(node, Mox) and node._module_ty]

    @cached_property
    def _readings(self) -> dict[Node, reading.Reading]:
        """Maps each primitive that reads a weight of a model with no modules to what it reads."""
        models = (node for node in self._modules if node._module_ty is reading.Function)
        return {at: each for model in models for at, each in reading.readings(model, model._variables.kernels).items()}

    @property
    def _reading(self) -> reading.Reading | None:
        return self._root._readings.get(self)

    @property
    def _is_counted(self) -> bool:
        return bool(self._root._modules)


class Equation(Expr):
    """A primitive, a named function or a piece of control flow.

    >>> product = yax.query("//dot_general", mox)[0]
    >>> product.prim.name, product.attrs["flops"]
    ('dot_general', 192)
    """

    prim: Any  # None for a function that JAX inlined


class Variables(Protocol):
    """Describes the variables of one call. `_trace` implements it, since that takes knowledge of the frameworks."""

    @property
    def weights(self) -> tuple[Weight, ...]: ...

    @property
    def kernels(self) -> Sequence[KeyPath]:
        """Lists the paths of its model's weights that have a form."""

    def structure(self) -> Any: ...


class Mox(Expr):
    """One call of a module's method, or the root of a trace. The root can be called like the function.

    >>> mox(variables, x).shape, mox.attrs["num_params"]
    ((3, 2), 58)
    >>> yax.sub("//Dense", yax.lora(2), mox).edits
    (yax.sub('//Dense', yax.lora(2), mox),)
    """

    in_tree: Any
    out_tree: Any
    rngs: tuple[str, ...]
    _variables: Variables
    # These concern the root.
    _edits: tuple[Any, ...] = ()
    _recording: object = None  # `recording_of` reads it
    _runner: Callable[..., Any] | None = None

    @property
    def edits(self) -> tuple[Any, ...]:
        """The edits that made this Mox, oldest first: immutable records whose `repr` is the Python for them."""
        return self._edits

    @property
    def module_ty(self) -> type | None:
        return self._module_ty

    @property
    def entrypoint(self) -> str:
        """The method's name; for the root, the function's."""
        return self._entrypoint

    @property
    def is_ephemeral(self) -> bool:
        """True for the root, which stands for the traced function and not for a module."""
        return self.module_ty is None

    @property
    def var_tree(self) -> Any:
        """The structure of the variables at the front of `inputs`."""
        return self._variables.structure()

    def to_json(self, indent: int | None = None) -> str:
        return json.dumps(self.to_dict(), indent=indent, allow_nan=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run = require_root(self)._runner
        assert run is not None
        return run(*args, **kwargs)

    def _held(self) -> tuple[Weight, ...]:
        return self._variables.weights


def require_node(mox: Any) -> Expr:
    if not isinstance(mox, Expr):
        raise YaxError(f"Expected a Mox, got {type(mox).__name__}. Make one with `make_mox(fn)(*args)`.")
    return mox


def is_module(node: Expr) -> bool:
    """Returns whether it is a call into a module: not the root, and no helper method."""
    return node._module_ty is not None and not node._helper


def kept_on_node(make: Callable[[Expr], T]) -> Callable[[Expr], T]:
    """As `functools.cache`, but the result dies with the node's tree."""
    key = f"_{make.__module__}.{make.__name__}"

    @functools.wraps(make)
    def get(node: Expr) -> T:
        fields = vars(node)
        return fields[key] if key in fields else fields.setdefault(key, make(node))

    return get


def require_root(mox: Any) -> Mox:
    """Returns `mox` if it is the root of a trace, and raises otherwise."""
    require_node(mox)
    if not isinstance(mox, Mox) or mox._recording is None:
        raise YaxError(
            f"{mox.xpath} is a node inside a trace, and only a whole trace can be run or edited. "
            "Pass the Mox that `make_mox` returned, or trace this module alone: `make_mox(module)(x)`."
        )
    return mox


def preorder(tops: Sequence[T], children: Callable[[T], Sequence[T]]) -> Iterator[T]:
    """Yields each of `tops` and then all below it. To leave out a subtree, `children` returns nothing for its top."""
    stack = list(reversed(tops))
    while stack:
        item = stack.pop()
        yield item
        stack.extend(reversed(children(item)))


def walk(node: Expr) -> Iterator[Expr]:
    """Yields `node` and all below it, in document order."""
    return preorder([node], lambda each: each.children)


def ancestors_of(nodes: Iterable[Expr]) -> set[Expr]:
    return {ancestor for node in nodes for ancestor in node._ancestry}


def has_backward_pass(root: Expr) -> bool:
    return any(node._setting.phase == "backward" for node in walk(root))


@takes_results
def map_mox(fn: Callable[[Expr], Expr | None], tree: Expr) -> None:
    """Calls `fn` on each node, parents first. Descends into the node that it returns, not at all on None.

    >>> names = []
    >>> yax.map_mox(lambda node: names.append(node.name) or (node if node.name is None else None), mox)
    >>> list(filter(None, names))
    ['layers_0', 'relu', 'layers_2']
    """
    stack = [tree]
    while stack:
        result = fn(stack.pop())
        if result is not None:
            stack.extend(reversed(result.children))
