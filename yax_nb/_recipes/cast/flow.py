"""Tells `cast` what it may lower before a product, from where the floats go in the traced tree.

A layer that is given `dtype=` by hand lowers the operands of its product and nothing else. So an argument is lowered at
a module's entry only if nothing is computed from it on the way. A variable that holds a mask or frequencies never is.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from yax_nb._edit.draft import Draft
from yax_nb._frameworks.interface import Host
from yax_nb._frameworks.pytrees import Skeleton, is_array, is_atomic
from yax_nb._kernels.finding import uses_of
from yax_nb._kernels.uses import is_rounding
from yax_nb._trace.folding.spans import first_equation, module_frame, span_of
from yax_nb._trace.forms.form import FormOrder
from yax_nb._trace.frames import ModuleFrame
from yax_nb._tree.dataflow import aliases, feeding, makers_in
from yax_nb._tree.nodes import Expr, Mox, walk
from yax_nb._tree.primitives import CONTROL_FLOW, MOVES, PRODUCTS
from yax_nb._tree.symbols import KeyPath, Symbol, Var, plain_keys

# These magnify a rounding error, so what feeds them stays precise.
_EXPONENTIALS = ("exp", "exp2")
_PERIODIC = ("sin", "cos", "tan", "sinpi", "cospi", "tanpi", "floor", "ceil", "round", "rem")
_CACHE_WRITES = ("dynamic_update_slice", "scatter")
_UNPROMOTING = ("dynamic_update_slice", "conv_general_dilated")  # these refuse operands of two dtypes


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

    # Whether an argument is lowered on entry.
    is_operand: dict[tuple[ModuleMethod, KeyPath], bool] = field(default_factory=dict)
    # The dtypes as they were traced.
    argument_dtypes: dict[tuple[ModuleMethod, KeyPath], Any] = field(default_factory=dict)
    result_dtypes: dict[tuple[ModuleMethod, KeyPath], Any] = field(default_factory=dict)
    carries: dict[tuple[ModuleMethod, KeyPath], KeyPath] = field(default_factory=dict)  # a result's argument
    precise_results: set[tuple[ModuleMethod, KeyPath]] = field(default_factory=set)  # they feed an `exp` or an angle
    kernels: set[KeyPath] = field(default_factory=set)
    kernel_owners: set[KeyPath] = field(default_factory=set)  # the modules that hold those
    precise_variables: set[KeyPath] = field(default_factory=set)  # masks, positions and frequencies
    strict_modules: set[KeyPath] = field(default_factory=set)  # their own code has values that must agree in dtype


class CastFlow:
    """Follows the floats of one trace, and fills in `choices` for the nodes that `add` is given."""

    def __init__(self, draft: Draft) -> None:
        self.choices, self._body = CastChoices(), draft.recording.body
        by_kernel = uses_of(draft.recording.mox, draft)
        products = {use.node: symbol for symbol, uses in by_kernel.items() for use in uses if not use.is_lookup}
        whole = Equations(draft.nodes)
        self._carries = _carries(draft.modules)
        self._to_exp, self._to_periodic = whole.feeding_exp(), whole.feeding_periodic(_results(products))

        # The matrix of Fourier features is a table of frequencies. A library's layer lowers its kernel in any case.
        angles = [node for node in products if node.outputs[0] in self._to_periodic and not _is_in_library(node)]
        self._kernel_products = products.keys() - angles
        stored = {products[node] for node in self._kernel_products}
        kernels = {weight.path for node in draft.nodes for weight in node._held() if weight.symbol in stored}
        tops = (frame for frame in draft.recording.module_frames if frame.forms)
        self._kernel_paths = kernels | {
            (*top.model.prefix, *path) for top in tops for path, form in top.forms if form.order is FormOrder.STORED
        }

        # The bias of a last layer goes into a softmax too, but only as a part of that layer's result.
        owners = {path[:-1] for path in self._kernel_paths}
        of_layers = _results(node for node in draft.modules if node._setting.path in owners)
        self._tables = whole.feeding_exp(of_layers) | whole.feeding_periodic(
            of_layers | _results(self._kernel_products)
        )

    def add(self, selected: Expr) -> None:
        """Notes a selected node, and the modules in it."""
        for node in walk(selected):
            if isinstance(node, Mox) and node._setting.phase == "forward":
                self._add_variables(node)
                self._add_call(node)

    def _add_variables(self, node: Mox) -> None:
        """Notes which of a module's variables are kernels, and which must stay precise."""
        start = len(module_frame(node).model.prefix)
        for weight in node._held():
            # A stored kernel is a dict of arrays, in the place where the module sees the kernel.
            if kernel := next((path for path in (weight.path[:-1], weight.path) if path in self._kernel_paths), None):
                self.choices.kernels.add(kernel[start:])
                self.choices.kernel_owners.add(kernel[start:-1])
            elif weight.symbol in self._tables:
                self.choices.precise_variables.add(weight.path[start:])

    def _add_call(self, node: Mox) -> None:
        """Notes which arguments of a call may be lowered, and what must become of its results."""
        frame, choices = module_frame(node), self.choices
        method = ModuleMethod(frame.names[0].place[1], frame.module_ty.__name__, frame.method)
        own = [each for each in walk(node) if each._setting.path == node._setting.path]
        strict = CONTROL_FLOW if lowers_itself(frame, frame.fields) else (*CONTROL_FLOW, *_UNPROMOTING)
        if any(each.tag in strict for each in own):
            choices.strict_modules.add(method.path)

        leaves = _typed_leaves(frame.takes)
        first = first_equation(node, self._body)
        # Differentiation may drop the markers of the arguments. Those are then lowered at their products.
        is_marked = first.params.get("role") == "in" and len(leaves) == len(node.arguments)
        operands = self._operands(node, own) if is_marked else set()
        for index, (path, value) in enumerate(leaves):
            key = method, path[1:]  # whether it is in `args` or `kwargs` shows in the next key
            is_operand = is_marked and node.arguments[index] in operands
            choices.is_operand[key] = is_operand and choices.is_operand.get(key, True)
            choices.argument_dtypes[key] = value.dtype

        choices.carries.update(((method, result), argument) for result, argument in self._carries[node].items())
        for path, value in _typed_leaves(frame.gives):
            choices.result_dtypes[method, path] = value.dtype
            if any(symbol in self._to_exp or symbol in self._to_periodic for symbol in _results_like(value, node)):
                choices.precise_results.add((method, path))

    def _operands(self, node: Mox, own: list[Expr]) -> set[Symbol]:
        """Returns the values that are only moved until they reach a product, or a cache that a product reads."""
        frame = module_frame(node)
        if lowers_itself(frame, frame.fields) or not any(each.tag in (*PRODUCTS, *_CACHE_WRITES) for each in own):
            return set()
        inside = Equations(walk(node))
        products = {each for each in inside.nodes if each.tag in PRODUCTS}
        # A product that gives angles, as that of positions and frequencies does, stays precise.
        products -= {each for each in products - self._kernel_products if each.outputs[0] in self._to_periodic}
        # A module with a `dtype` field decides for itself about its products without a kernel.
        due = products & self._kernel_products if "dtype" in frame.fields else products
        # Take what is moved to a product or into a cache for one, unless other arithmetic reads it too.
        direct = inside.moved_to(_arguments(due.intersection(own))) - inside.moved_to(node.outputs)
        cached = inside.moved_to(_arguments(each for each in own if each.tag in _CACHE_WRITES))
        cached &= inside.moved_to(_arguments(products))
        readers = (each for each in inside.nodes if each not in products and not _is_move(each))
        return (direct | cached) - inside.moved_to(_arguments(readers))


class Equations:
    """The primitives of a part of the tree, through which floats are followed backward."""

    def __init__(self, nodes: Iterable[Expr]) -> None:
        self.nodes = [node for node in nodes if node._is_primitive]
        self._makers = makers_in(self.nodes)
        self._computed = _results(node for node in self.nodes if not _is_move(node))

    def feeding(self, ends: Iterable[Symbol], stops: Set[Symbol] = frozenset()) -> set[Symbol]:
        """Returns `ends` and the floats that they are computed from, without looking behind `stops`."""
        found = feeding(ends, self._makers, lambda symbol: symbol in stops or not _is_float(symbol))
        return set(filter(_is_float, found))

    def moved_to(self, ends: Iterable[Symbol]) -> set[Symbol]:
        """Returns the floats that get to `ends` with no arithmetic on the way."""
        return self.feeding(ends, self._computed)

    def feeding_exp(self, stops: Set[Symbol] = frozenset()) -> set[Symbol]:
        """Returns what feeds an `exp`, such as masks. Queries and keys do not count, since a product lies between."""
        # The `exp` in `softplus` and `mish` is a part of an activation function.
        nodes = (node for node in self.nodes if node.tag in _EXPONENTIALS)
        nodes = (node for node in nodes if all(outer.name != "softplus" for outer in node._ancestry))
        return self.feeding(_arguments(nodes), stops | _results(node for node in self.nodes if node.tag in PRODUCTS))

    def feeding_periodic(self, stops: Set[Symbol]) -> set[Symbol]:
        """Returns timesteps, positions and frequencies, which may meet each other in an outer product."""
        return self.feeding(
            _arguments(node for node in self.nodes if _is_periodic(node) and not is_rounding(node)), stops
        )


def _carries(modules: Iterable[Expr]) -> dict[Expr, dict[KeyPath, KeyPath]]:
    """Returns which result of a block becomes which argument of the next like block, or of its own next iteration.

    Blocks are alike if they have the same class and the same parent.
    """
    blocks = [node for node in modules if node._setting.phase == "forward"]
    makers = {
        (node._module_ty, node._setting.path[:-1], symbol): (node, path)
        for node in blocks
        for path, symbol in _by_path(module_frame(node).gives, node.outputs)
    }
    found: dict[Expr, dict[KeyPath, KeyPath]] = defaultdict(dict)
    for node in blocks:
        for argument, symbol in _by_path(module_frame(node).takes, node.arguments):
            keys = [
                (node._module_ty, node._setting.path[:-1], source) for source in filter(_is_float, aliases([symbol]))
            ]
            for previous, result in (makers[key] for key in keys if key in makers):
                if previous is node or not _is_librarys(module_frame(node)):
                    found[previous][result] = found[node][result] = argument[1:]
    return found


def _by_path(skeleton: Skeleton, symbols: Sequence[Symbol]) -> list[tuple[KeyPath, Symbol]]:
    """Returns a call's arguments or results with their paths, or nothing if differentiation has changed them."""
    leaves = _typed_leaves(skeleton)
    return [(path, symbol) for (path, _), symbol in zip(leaves, symbols)] if len(leaves) == len(symbols) else []


def lowers_itself(call: Host | ModuleFrame, fields: Collection[str]) -> bool:
    """Whether the module is a library's layer, which needs nothing but its `dtype` field set."""
    return "dtype" in fields and _is_librarys(call)


def _is_librarys(call: Host | ModuleFrame) -> bool:
    """Whether the module's class is the framework's own, and not the user's."""
    return call.module_ty.__module__.startswith(f"{call.model.framework.library.__name__}.")


def _is_in_library(node: Expr) -> bool:
    """Whether the innermost module around an equation is the framework's own."""
    frame = next(span_of(node).context.owner.modules(), None)
    return frame is not None and _is_librarys(frame)


def _is_move(node: Expr) -> bool:
    """Whether an equation only moves floats, and computes nothing from them."""
    is_move = node.tag in MOVES or node.tag in _CACHE_WRITES
    return node.tag == "optimization_barrier" or (is_move and _has_dtype(node.outputs[0], jnp.floating))


def _is_periodic(node: Expr) -> bool:
    """Whether it is a periodic or a rounding function. A conversion to integers counts, as `floor` does."""
    return node.tag in _PERIODIC or (node.tag == "convert_element_type" and _has_dtype(node.outputs[0], jnp.integer))


def _is_float(symbol: Symbol) -> bool:
    return isinstance(symbol, Var) and _has_dtype(symbol, jnp.inexact)


def _has_dtype(symbol: Symbol, kind: Any) -> bool:
    return hasattr(symbol.value, "dtype") and jnp.issubdtype(symbol.value.dtype, kind)


def _arguments(nodes: Iterable[Expr]) -> list[Symbol]:
    return [symbol for node in nodes for symbol in node.arguments]


def _results(nodes: Iterable[Expr]) -> set[Symbol]:
    return {symbol for node in nodes for symbol in node.outputs}


def _results_like(value: Any, node: Expr) -> list[Symbol]:
    """Returns the node's results of this type. Under `vmap` only the dtype counts, since they have more axes."""
    typed = [symbol for symbol in node.outputs if getattr(symbol.value, "dtype", None) == value.dtype]
    if "vmap" in node._setting.transforms:
        return typed
    return [symbol for symbol in typed if symbol.value.shape == value.shape]


def _typed_leaves(skeleton: Skeleton) -> list[tuple[KeyPath, Any]]:
    """Returns the shape and dtype of each array of a skeleton, with its path."""
    leaves = [jax.ShapeDtypeStruct(value.shape, value.dtype) if value else 0 for value in skeleton.values]
    return arrays_by_path(skeleton.treedef.unflatten(leaves))


def arrays_by_path(tree: Any) -> list[tuple[KeyPath, Any]]:
    """Returns the arrays of a tree with their paths, in the order of `take_arrays`."""
    return [(plain_keys(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(tree, is_atomic) if is_array(leaf)]
