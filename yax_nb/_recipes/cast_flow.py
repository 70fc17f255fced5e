"""Tells `cast` which floats are activations, from where they go in the traced tree.

A layer that is given `dtype=` by hand lowers the operands of its product and nothing else. A mask of
`finfo(float32).min` would become infinite in bfloat16, and the timestep 981 would become 980. So a float is lowered
only if it is seen to reach a product, and does not first go into something that magnifies its rounding.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from yax_nb._edit.contractions import is_adapter
from yax_nb._edit.draft import Draft
from yax_nb._frameworks.pytrees import Skeleton, is_array, is_atomic
from yax_nb._jaxpr import compat
from yax_nb._kernels.finding import stored_in, uses_of
from yax_nb._kernels.uses import PRODUCTS, is_rounding
from yax_nb._trace.folding.places import module_frame, place_of
from yax_nb._tree.nodes import Expr, Mox, walk
from yax_nb._tree.symbols import KeyPath, Symbol, Var, plain_keys

_EXPONENTIALS = ("exp", "exp2")
_PERIODIC = ("sin", "cos", "tan", "sinpi", "cospi", "tanpi", "floor", "ceil", "round", "rem")
_CACHE_WRITES = ("dynamic_update_slice", "scatter")


class ModuleMethod(NamedTuple):
    """What the calls of one method of one module have in common, in every trace."""

    path: KeyPath
    type_name: str
    method: str


@dataclass
class CastChoices:
    """What a cast does with the arguments, results and variables of its modules, in any trace.

    An argument is known by its position or keyword and then its keys, and a variable by its path in its model.
    """

    is_activation: dict[tuple[ModuleMethod, KeyPath], bool] = field(default_factory=dict)
    precise_results: set[tuple[ModuleMethod, KeyPath]] = field(default_factory=set)
    kernels: set[KeyPath] = field(default_factory=set)
    kernel_owners: set[KeyPath] = field(default_factory=set)
    precise_variables: set[KeyPath] = field(default_factory=set)

    def lowers(self, method: ModuleMethod, path: KeyPath) -> bool:
        """Whether this argument is an activation. One that the traced call did not have is none."""
        return self.is_activation.get((method, path), False)


class CastFlow:
    """Follows the floats of one trace, and fills in `choices` for the nodes that `add` is given."""

    def __init__(self, draft: Draft) -> None:
        self.choices, self._body = CastChoices(), draft.recording.body
        by_kernel = uses_of(draft.recording.mox, draft).by_kernel
        products = {use.node: symbol for symbol, uses in by_kernel.items() for use in uses if not use.is_lookup}
        self._kernel_products = {*products, *(n for n in draft.nodes if n.tag in PRODUCTS and is_adapter(n))}
        stored = set(products.values())
        kernels = {weight.path for node in draft.nodes for weight in node._held() if weight.symbol in stored}
        self._kernel_paths = kernels | {found.kernel.path for found in stored_in(draft.modules, draft)}
        self._owner_paths = {path[:-1] for path in self._kernel_paths}

        whole = _Equations(draft.nodes, self._kernel_products)
        self._to_kernel = whole.feeding(_operands(self._kernel_products), whole.of_products)
        self._to_exp, self._to_periodic = whole.feeding_exp(), whole.feeding_periodic()
        # The bias of a last layer goes into a softmax too, but only as a part of that layer's result.
        of_layers = {out for node in draft.modules if node._setting.path in self._owner_paths for out in node.outputs}
        self._tables = whole.feeding_exp(stops=of_layers) | whole.feeding_periodic(stops=of_layers)

    def add(self, selected: Expr) -> None:
        """Notes a selected node, and the modules in it."""
        for node in walk(selected):
            if isinstance(node, Mox) and node._setting.phase == "forward":
                self._add_variables(node)
                if node is selected or node._setting.path in self._owner_paths:
                    self._add_call(node)

    def _add_variables(self, node: Mox) -> None:
        start = len(module_frame(node).model.prefix)
        for weight in node._held():
            # A stored kernel is a dict of arrays, in the place where the module sees the kernel.
            if kernel := next((path for path in (weight.path, weight.path[:-1]) if path in self._kernel_paths), None):
                self.choices.kernels.add(kernel[start:])
                self.choices.kernel_owners.add(kernel[start:-1])
            elif weight.symbol in self._tables:
                self.choices.precise_variables.add(weight.path[start:])

    def _add_call(self, node: Mox) -> None:
        frame, activations = module_frame(node), self._activations(node)
        method = ModuleMethod(frame.names[0].place[1], frame.module_ty.__name__, frame.method)
        for path, symbols in self._arguments(node):
            key = method, path[1:]  # whether it is in `args` or `kwargs` shows in the next key
            is_shown = bool(symbols) and activations.issuperset(symbols)
            self.choices.is_activation[key] = is_shown and self.choices.is_activation.get(key, True)
        for path, value in _typed_leaves(frame.gives):
            outputs = _of_type(value, node.outputs, node)
            if any(symbol in self._to_exp or symbol in self._to_periodic for symbol in outputs):
                self.choices.precise_results.add((method, path))

    def _activations(self, node: Mox) -> set[Symbol]:
        """Returns the values that the module may be given in a lower dtype."""
        own, results = _Equations(walk(node), self._kernel_products), set(node.outputs)
        to_kernel = own.feeding(_operands(own.kernel_products), own.of_products)
        to_kernel -= own.feeding_exp() | own.feeding_periodic()

        # Queries, keys, values and caches. What joins the scores on the way to the next product may be a mask.
        others = own.feeding(own.operands_of((*PRODUCTS, *_CACHE_WRITES)), own.scores())
        # A residual meets its kernel in a later module, and a norm has none.
        others |= own.feeding(results & self._to_kernel if own.of_products else results, own.of_products)
        others -= own.feeding_exp(results & self._to_exp) | own.feeding_periodic(results & self._to_periodic)
        return to_kernel | others

    def _arguments(self, node: Mox) -> Iterator[tuple[KeyPath, Sequence[Symbol]]]:
        """Yields the path of each array among the arguments, with the symbols that it may be."""
        leaves, place = _typed_leaves(module_frame(node).takes), place_of(node)
        first = compat.locate(self._body, place.address)[1].eqns[place.start]
        if first.params.get("role") == "in" and len(leaves) == len(node.arguments):
            yield from ((path, [symbol]) for (path, _), symbol in zip(leaves, node.arguments))
            return
        # Differentiation has dropped the markers of the arguments, so any value from outside may be one.
        inside = [each for each in walk(node) if each is not node]
        known = {*(out for each in inside for out in each.outputs), *(weight.symbol for weight in node.weights)}
        given = {symbol for symbol in _operands(inside) if _is_from_outside(symbol, known)}
        for path, value in leaves:
            symbols = _of_type(value, given, node)
            # If there are too few, it has moved the uses of one argument out of the loop.
            yield path, symbols if len(symbols) >= sum(other == value for _, other in leaves) else []


class _Equations:
    """The primitives of a part of the tree, to be followed backward."""

    def __init__(self, nodes: Iterable[Expr], kernel_products: Set[Expr]) -> None:
        self.nodes = [node for node in nodes if node._is_primitive]
        self.makers = {out: node for node in self.nodes for out in node.outputs}
        self.kernel_products = [node for node in self.nodes if node in kernel_products]
        self.of_kernels = {node.outputs[0] for node in self.kernel_products}
        self.of_products = {node.outputs[0] for node in self.nodes if node.tag in PRODUCTS}

    def operands_of(self, tags: Collection[str]) -> list[Symbol]:
        return _operands(node for node in self.nodes if node.tag in tags)

    def scores(self) -> set[Symbol]:
        """Returns the results of products without a kernel, and what is computed from those."""
        found = self.of_products - self.of_kernels
        for node in self.nodes:
            if node.tag not in PRODUCTS and not found.isdisjoint(node.arguments):
                found.update(node.outputs)
        return found

    def feeding(self, ends: Iterable[Symbol], stops: Set[Symbol] = frozenset()) -> set[Symbol]:
        """Returns `ends` and the floats that they are computed from, without looking behind `stops`."""
        found, pending = set[Symbol](), list(ends)
        while pending:
            symbol = pending.pop()
            if isinstance(symbol, Var) and symbol not in found and _has_dtype(symbol, jnp.inexact):
                found.add(symbol)
                if symbol not in stops:
                    pending += symbol._sources
                    pending += self.makers[symbol].arguments if symbol in self.makers else ()
        return found

    def feeding_exp(self, ends: Iterable[Symbol] = (), stops: Set[Symbol] = frozenset()) -> set[Symbol]:
        """Returns masks and the like. Queries and keys are none, since a product lies between."""
        # The `exp` in `softplus` and `mish` is a part of an activation function.
        nodes = (node for node in self.nodes if node.tag in _EXPONENTIALS)
        nodes = (node for node in nodes if all(outer.name != "softplus" for outer in node._ancestry))
        return self.feeding([*ends, *_operands(nodes)], stops | self.of_products)

    def feeding_periodic(self, ends: Iterable[Symbol] = (), stops: Set[Symbol] = frozenset()) -> set[Symbol]:
        """Returns timesteps, positions and frequencies, which may meet each other in an outer product."""
        nodes = (node for node in self.nodes if _is_periodic(node) and not is_rounding(node))
        return self.feeding([*ends, *_operands(nodes)], stops | self.of_kernels)


def _is_periodic(node: Expr) -> bool:
    """A conversion to integers counts, since it rounds as `floor` does."""
    return node.tag in _PERIODIC or (node.tag == "convert_element_type" and _has_dtype(node.outputs[0], jnp.integer))


def _has_dtype(symbol: Symbol, kind: Any) -> bool:
    return hasattr(symbol.value, "dtype") and jnp.issubdtype(symbol.value.dtype, kind)


def _operands(nodes: Iterable[Expr]) -> list[Symbol]:
    return [symbol for node in nodes for symbol in node.arguments]


def _is_from_outside(symbol: Symbol, known: Set[Symbol]) -> bool:
    """`known` are a module's weights, and the values that it makes."""
    if not isinstance(symbol, Var) or symbol in known:
        return False
    return symbol._origin is None or symbol._origin.stored not in known


def _of_type(value: Any, symbols: Iterable[Symbol], node: Expr) -> list[Symbol]:
    """Under `vmap` a symbol has more axes than the module sees."""
    typed = [symbol for symbol in symbols if getattr(symbol.value, "dtype", None) == value.dtype]
    if "vmap" in node._setting.transforms:
        return typed
    return [symbol for symbol in typed if symbol.value.shape == value.shape]


def _typed_leaves(skeleton: Skeleton) -> list[tuple[KeyPath, Any]]:
    leaves = [jax.ShapeDtypeStruct(value.shape, value.dtype) if value else 0 for value in skeleton.values]
    return arrays_by_path(skeleton.treedef.unflatten(leaves))


def arrays_by_path(tree: Any) -> list[tuple[KeyPath, Any]]:
    return [(plain_keys(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(tree, is_atomic) if is_array(leaf)]
