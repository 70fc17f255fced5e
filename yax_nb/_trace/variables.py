"""Ties the variables that modules saw to the arrays that the traced call was given."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax

from yax_nb._trace.frames import MADE, Frame
from yax_nb._tree.symbols import KeyPath, Origin, Symbol, Var, Weight, origin_of, shape_of


class Input(NamedTuple):
    path: KeyPath
    sharding: Any


class Inputs:
    """The symbols of the traced call's arrays."""

    def __init__(self, symbols: Sequence[Var], paths: Sequence[KeyPath], shardings: Sequence[Any]) -> None:
        self.symbols = symbols
        self.about: dict[Symbol, Input] = dict(zip(symbols, map(Input, paths, shardings)))


class View(NamedTuple):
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

    def __init__(self, frame: Frame, inputs: Inputs) -> None:
        self.frame, self.inputs = frame, inputs
        self.riders: Sequence[Symbol] | None = None

    @cached_property
    def views(self) -> list[View]:
        prefix = self.frame.model.prefix if self.frame.model else ()
        riders, views = iter(self.riders or ()), []
        for held, index in self.frame.carried:
            if index is None:
                symbol = next(riders, None) or Var(held.value)
            elif index == MADE or not self.inputs.symbols:
                symbol = Var(held.value)
            else:
                symbol = self.inputs.symbols[index]
            origin = origin_of(symbol)
            stored = origin.stored if origin else symbol
            argument, sharding = self.inputs.about.get(stored, (None, None))
            if held.axis_names and not isinstance(sharding, jax.NamedSharding):
                sharding = tuple(held.axis_names)
            weight = Weight(held.collection, (*prefix, *held.path), stored, stored, argument, sharding)
            views.append(View(weight, symbol))
        return views

    @cached_property
    def by_module(self) -> dict[KeyPath, list[View]]:
        """The views at and below each path."""
        below: dict[KeyPath, list[View]] = defaultdict(list)
        for view in self.views:
            for length in range(len(view.weight.path)):
                below[view.weight.path[:length]].append(view)
        return dict(below)


class Holdings:
    """A module node's variables: nothing is computed for nodes that nobody asks."""

    def __init__(self, model: Carried, own: Carried | None, path: KeyPath) -> None:
        self.model, self.own, self.path = model, own, path

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        weights = {weight[:2]: weight for weight, _ in self.model.by_module.get(self.path, ())}
        for weight, _ in self.own.views if self.own else ():
            # While initialising under scan, only the outermost call has seen the whole stack.
            weights.setdefault(weight[:2], weight)
        return tuple(weights[key] for key in sorted(weights, key=repr))

    def structure(self) -> Any:
        tree: dict[Any, Any] = {}
        for weight in self.weights:
            branch = tree.setdefault(weight.collection, {})
            *parents, last = map(str, weight.path[len(self.path) :])
            for key in parents:
                branch = branch.setdefault(key, {})
            branch[last] = 0
        return jax.tree.structure(tree)


def rider(symbol: Symbol, mapped: tuple[int, ...]) -> Symbol:
    if not mapped:
        return symbol
    view = Var(symbol.value, (symbol,), origin_of(symbol))
    view._mapped = mapped
    return view


_SAME_LAYOUT = frozenset(
    {"convert_element_type", "copy", "device_put", "name", "pvary", "reshard", "sharding_constraint"}
    | {"stop_gradient", "yax_guard"}
)
_REARRANGING = frozenset({"dynamic_slice", "reshape", "rev", "squeeze"})  # the first as a loop indexes a stack
VIEWS = _SAME_LAYOUT | _REARRANGING | {"transpose"}


def view_origin(eqn: Any, operand: Symbol) -> Origin | None:
    """The origin of the result of a primitive in `VIEWS`."""
    origin, name = origin_of(operand), eqn.primitive.name
    if origin is None or origin.axes is None or name in _SAME_LAYOUT:
        return origin
    if name == "transpose":
        return origin._replace(axes=tuple(origin.axes[axis] for axis in eqn.params["permutation"]))
    return origin._replace(axes=None)
