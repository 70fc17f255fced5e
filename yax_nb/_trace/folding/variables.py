"""Ties the variables that modules saw to the arrays that the traced call was given.

A call notes its variables in `frame.variables` (`running/marking.py`). `Carried` turns those into `Weight`s, and a
node's `Holdings` picks the ones under its path. All of it is lazy, since most nodes are never asked.
"""

from collections.abc import Container, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax.extend import core

from yax_nb._frameworks.interface import Held
from yax_nb._frameworks.paths import rewrite
from yax_nb._trace.frames import MADE, ModuleFrame
from yax_nb._trace.tables import grouped
from yax_nb._tree.dataflow import dependents
from yax_nb._tree.nodes import Expr
from yax_nb._tree.primitives import SAME_LAYOUT
from yax_nb._tree.symbols import KeyPath, Origin, Symbol, Var, Weight, origin_of, shape_of, stored_of


class TracedInput(NamedTuple):
    """Where an array lies among the traced call's arguments, and how it was sharded."""

    path: KeyPath
    sharding: Any


class Inputs:
    """The symbols of the traced call's arrays."""

    def __init__(self, symbols: Sequence[Var], paths: Sequence[KeyPath], shardings: Sequence[Any]) -> None:
        self.symbols = symbols
        self.about: dict[Symbol, TracedInput] = dict(zip(symbols, map(TracedInput, paths, shardings)))
        self.know((), (), ())

    def know(self, consts: Container[Symbol], carried: Sequence["Carried"], nodes: Sequence[Expr]) -> None:
        """Takes what tells a model's weights from those that the function makes.

        It is called once the tree is folded.
        """
        self._consts, self._carried, self._nodes = consts, carried, nodes

    def is_stored(self, symbol: Symbol) -> bool:
        """Whether the value is an argument or a constant, and so not computed by the function."""
        return symbol in self.about or symbol in self._consts

    @cached_property
    def derived(self) -> set[Symbol]:
        """The values that are computed from params which some module holds as they are stored."""
        held = (symbol for carried in self._carried for symbol in carried.params)
        return dependents(self._nodes, set(filter(self.is_stored, held)))

    @cached_property
    def only_initializes(self) -> bool:
        """Whether every call that holds params is an `init`."""
        return not any(carried.params for carried in self._carried if not carried.is_init)


class WeightView(NamedTuple):
    """A weight, and how the code of one module sees it."""

    weight: Weight
    symbol: Symbol

    @property
    def stack_axes(self) -> tuple[int, ...] | None:
        """The stored axes that `scan` and `vmap` take away, if that can be told."""
        origin = origin_of(self.symbol)
        if origin is None or origin.axes is None:
            return None
        assert isinstance(self.symbol, Var)
        seen = {stored for axis, stored in enumerate(origin.axes) if axis not in self.symbol._mapped}
        return tuple(axis for axis in range(len(shape_of(origin.stored.value))) if axis not in seen)


class Carried:
    """The variables that one call noted. Filled in when its marker is met, and read on demand."""

    def __init__(self, frame: ModuleFrame, inputs: Inputs) -> None:
        self.frame, self.inputs = frame, inputs
        self.marked: Sequence[Symbol] | None = None  # the further operands of its result's marker

    @property
    def is_init(self) -> bool:
        return self.frame.top.initializes

    @cached_property
    def _symbols(self) -> list[Symbol]:
        """The symbol of each variable: an input, an operand of the marker, or a new one if neither is known."""
        marked = iter(self.marked or ())

        def symbol(held: Held, index: int | None) -> Symbol:
            if index is None:
                return next(marked, None) or Var(held.value)
            return Var(held.value) if index == MADE or not self.inputs.symbols else self.inputs.symbols[index]

        return [symbol(*item) for item in self.frame.variables]

    @cached_property
    def params(self) -> list[Symbol]:
        """The stored arrays behind its params."""
        pairs = zip(self.frame.variables, self._symbols)
        return [stored_of(symbol) for (held, _), symbol in pairs if held.collection == "params"]

    def _is_counted(self, stored: Symbol) -> bool:
        """Whether a param counts towards the number of params.

        One that is computed from stored params does not, nor one from an `init` beside calls on real weights.
        """
        if self.inputs.is_stored(stored):
            return True
        return self.inputs.only_initializes if self.is_init else stored not in self.inputs.derived

    @cached_property
    def views(self) -> list[WeightView]:
        """A `Weight` for each variable, with the symbol by which this call sees it."""
        prefix = self.frame.model.prefix
        views = []
        for (held, _), symbol in zip(self.frame.variables, self._symbols):
            stored = stored_of(symbol)
            argument, sharding = self.inputs.about.get(stored, (None, None))
            if held.axis_names and not isinstance(sharding, jax.NamedSharding):
                sharding = tuple(held.axis_names)
            is_counted = held.collection == "params" and self._is_counted(stored)
            weight = Weight(held.collection, (*prefix, *held.path), stored, stored, argument, sharding, is_counted)
            views.append(WeightView(weight, symbol))
        return views

    @cached_property
    def by_module(self) -> dict[KeyPath, list[WeightView]]:
        """The views at and below each path."""
        return grouped((view.weight.path[:n], view) for view in self.views for n in range(len(view.weight.path)))


class Holdings:
    """The variables of a module's node, worked out when they are asked for.

    `model` has those of the outermost call of its model, and `own` those that this call noted itself, if any.
    """

    def __init__(self, model: Carried, own: Carried | None, path: KeyPath, name: str | None) -> None:
        self.model, self.own, self.path, self.name = model, own, path, name

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        """The weights at and below the module, sorted by collection and path."""
        weights = {weight[:2]: weight for weight, _ in self.model.by_module.get(self.path, ())}
        for weight, _ in self.own.views if self.own else ():
            # While initialising under scan, only the outermost call has seen the whole stack.
            weights.setdefault(weight[:2], weight)
        return tuple(weights[key] for key in sorted(weights, key=repr) if self.owns(weights[key]))

    @property
    def kernels(self) -> list[KeyPath]:
        """The paths of the kernels that have a form, in the whole model."""
        return [(*self.model.frame.model.prefix, *path) for path, _ in self.model.frame.forms]

    def owns(self, weight: Weight) -> bool:
        """Whether a weight under its path is its own. It may not be where several modules share one path."""
        model = self.model.frame.model
        if self.path not in model.declared:
            return True
        home = model.root_name if self.path == model.prefix else self.path[-1]
        return model.declared[self.path].get(weight.path[len(self.path)], home) == self.name

    def structure(self) -> Any:
        """Returns the pytree structure of its weights, as nested dicts by collection and path."""
        places = [(weight.collection, *map(str, weight.path[len(self.path) :])) for weight in self.weights]
        return jax.tree.structure(rewrite({}, dict.fromkeys(places, 0)))


def as_mapped(symbol: Symbol, mapped: tuple[int, ...]) -> Symbol:
    """Returns a view of `symbol` that knows which of its axes a `vmap` maps, or `symbol` itself if none."""
    if not mapped:
        return symbol
    view = Var(symbol.value, (symbol,), origin_of(symbol))
    view._mapped = mapped
    return view


def view_origin(eqn: core.JaxprEqn, operand: Symbol) -> Origin | None:
    """Returns the origin of the result of a primitive in `VIEWS`."""
    origin, name = origin_of(operand), eqn.primitive.name
    if origin and name == "stop_gradient":
        return origin._replace(stops=origin.stops + 1)
    if origin is None or origin.axes is None or name in SAME_LAYOUT:
        return origin
    if name == "transpose":
        return origin._replace(axes=tuple(origin.axes[axis] for axis in eqn.params["permutation"]))
    return origin._replace(axes=None)
