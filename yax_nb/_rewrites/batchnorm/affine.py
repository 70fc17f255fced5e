"""Reads the equations from a product to the end of a norm as `gain * y + shift`, with one of each for a channel.

The norm is known only by its equations. They may move the data, and add, subtract, multiply or divide it by stored
coefficients. Anything else is refused, with the reason.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from yax_nb._edit.draft import Draft
from yax_nb._errors import EditError
from yax_nb._kernels.uses import axes_after
from yax_nb._trace.folding.spans import span_of
from yax_nb._tree.dataflow import aliases, consumers, dependents, feeding, first_alias, makers_in, reached
from yax_nb._tree.nodes import Expr, Mox, walk
from yax_nb._tree.primitives import ELEMENTWISE, LAYOUT, PRODUCTS, SAME_LAYOUT
from yax_nb._tree.symbols import Literal, Symbol, Var, shape_of

# A fold would lose a `stop_gradient`, since the folded norm hands on its argument as it is.
_MOVES = (SAME_LAYOUT | LAYOUT) - {"stop_gradient"}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


class AffineStep(NamedTuple):
    """One equation on the way from the product to the norm's result."""

    node: Expr
    side: int  # which operand is the data

    @property
    def coefficient(self) -> Symbol | None:
        """The operand that is not the data, or None if the step only moves the data."""
        return self.node.arguments[1 - self.side] if self.node.tag in _ARITHMETIC else None


def route(layer: Expr, norms: Sequence[Expr]) -> Hashable:
    """Returns a key for what a layer computes and what takes its result, but for changes of shape and dtype."""

    def users(node: Expr) -> list[Expr]:
        return [user for user in consumers(node) if user._setting.phase == "forward"]

    def is_apart(node: Expr) -> bool:
        """Whether it is no norm, and lies neither in one nor around one."""
        return not any(node is norm or node in norm._ancestry or norm in node._ancestry for norm in norms)

    returned = _returned(layer._root, {symbol for norm in norms for symbol in norm.outputs})
    passing = reached([layer], lambda node: [user for user in users(node) if is_apart(user) and not _computes(user)])
    takers = {user for node in passing for user in users(node)} - passing
    to_caller = {("caller", at) for node in passing for at, symbol in enumerate(node.outputs) if symbol in returned}
    to_norms = {("norm", user._setting.path) for user in takers if user in norms}
    to_others = {(user.tag, user._setting.path) for user in takers if user._is_primitive and is_apart(user)}
    return _computes(layer), frozenset(to_caller | to_norms | to_others)


def _computes(node: Expr) -> frozenset[str]:
    """Returns the tags of the primitives in a node that do more than move data."""
    return frozenset(each.tag for each in walk(node) if each._is_primitive) - _MOVES


def _returned(root: Expr, stops: Collection[Symbol]) -> set[Symbol]:
    """Returns the values that the caller gets, by all their names, but none from `stops` backward."""
    found = feeding(root.outputs, {}, lambda symbol: symbol in stops)
    return {symbol for symbol in found if isinstance(symbol, Var) and symbol not in stops}


def _unmapped(symbol: Symbol) -> tuple[list[int], list[int]]:
    """Returns a value's shape as the model's code sees it under `vmap`, and where those axes are."""
    axes = [axis for axis in range(symbol.value.ndim) if axis not in getattr(symbol, "_mapped", ())]
    return [symbol.value.shape[axis] for axis in axes], axes


def _is_gradient_of(node: Expr, step: Expr) -> bool:
    """Whether a node belongs to the backward pass of the call that made `step`."""
    return node._setting.phase == "backward" and span_of(node).context.owner is span_of(step).context.owner


class Affine:
    """The steps from a product to the result of one call of a norm. Making it raises if they cannot be folded."""

    def __init__(self, norm: Mox, draft: Draft) -> None:
        self.norm, self._inputs = norm, draft.recording.inputs.about
        self._makers: Mapping[Symbol, Expr] = draft.once(Affine, lambda: makers_in(draft.nodes))
        self.steps: list[AffineStep] = []
        self.product = self._follow_back()
        self._require_unbranched()
        self._require_same_layout()

    def refusal(self, why: str) -> EditError:
        return EditError(f"{self.norm.xpath} cannot be folded: {why}")

    def _follow_back(self) -> Expr:
        """Fills `steps` by going back from the norm's result, and returns the product that they start from."""
        if not (self.norm.arguments and self.norm.outputs):
            raise self.refusal("it takes or gives no array. Select a BatchNorm.")
        data = {self.norm.arguments[0], *dependents([self.norm], {self.norm.arguments[0]})}
        node = self._makers.get(first_alias(self.norm.outputs[0], self._makers))
        while node is not None and (node.tag not in PRODUCTS or self.norm in node._ancestry):
            # Inside the norm the data may be scaled and shifted. Before it, only a stored bias may be added.
            if self.norm in node._ancestry:
                sides = [side for side, symbol in enumerate(node.arguments) if symbol in data]
                if len(sides) > 1:
                    raise self.refusal(
                        "it takes statistics from its input, as in training. Trace the model in the mode in which it "
                        "uses its running statistics."
                    )
                if node.tag not in (*_MOVES, *_ARITHMETIC) or not sides or (node.tag, sides) == ("div", [1]):
                    raise self.refusal(f"with its `{node.tag}` it does more than scale and shift. Select a BatchNorm.")
            else:
                sides = [side for side, symbol in enumerate(node.arguments) if not self._is_stored(symbol)]
                if len(sides) != 1 or node.tag not in (*_MOVES, "add"):
                    break
            self.steps.insert(0, AffineStep(node, sides[0]))
            node = self._makers.get(first_alias(node.arguments[sides[0]], self._makers))
        if node is None or node.tag not in PRODUCTS:
            source = f"a `{node.tag}`" if node else "an argument"
            raise self.refusal(
                f"its input comes from {source}, and not straight from a product and its bias. Leave it out of the "
                "selection, and fold before other edits of that layer."
            )
        return node

    def _is_stored(self, symbol: Symbol) -> bool:
        """Whether a value is a weight, or is only moved from one."""
        maker = self._makers.get(symbol := first_alias(symbol, self._makers))
        if maker is not None:
            return maker.tag in _MOVES and self._is_stored(maker.arguments[0])
        return any(weight.symbol is symbol for weight in self.norm._root.weights)

    def _require_unbranched(self) -> None:
        """Raises if anything but the next step uses a value on the way, since folding changes those values."""
        returned = aliases(self.norm._root.outputs)
        nodes = [self.product, *(step.node for step in self.steps)]
        for node, following in itertools.pairwise(nodes):
            users = [each for each in consumers(node) if each._is_primitive and not _is_gradient_of(each, following)]
            other = next((each.xpath for each in users if each is not following), None)
            if other or node.outputs[0] in returned:
                raise self.refusal(f"its input is also used by {other or 'the caller'}. Leave it out of the selection.")

    def _require_same_layout(self) -> None:
        """Raises if the norm rearranges its input, since the folded norm hands on its argument as it is."""
        (x, *_), (y, *_) = self.norm.arguments, self.norm.outputs
        axes: Any = tuple(frozenset([each]) for each in range(x.value.ndim))
        inside = [step.node for step in self.steps if self.norm in step.node._ancestry]
        for node in (node for node in inside if node.tag in _MOVES and axes):
            axes = axes_after(node, axes, node.outputs[0].value.shape)
        (shape, order), (found, places) = _unmapped(x), _unmapped(y)
        is_moved = any(node.tag == "transpose" for node in inside) and (
            not axes or any(axes[new] != {old} for old, new, size in zip(order, places, shape) if size > 1)
        )
        if shape != found or is_moved:
            raise self.refusal("it also rearranges its input. Select a BatchNorm.")

    def channel_in(self, symbol: Symbol, axis: int) -> int | None:
        """Returns where an axis of the product's result is in a value on the way. Each step must keep that axis."""
        axes: Any = tuple(frozenset([each]) for each in range(self.product.outputs[0].value.ndim))
        found = {self.product.outputs[0]: axis}
        for step in self.steps:
            result = step.node.outputs[0]
            axes = axes_after(step.node, axes, result.value.shape)
            places = [at for at, each in enumerate(axes or ()) if axis in each]  # where the channels are now
            sizes = enumerate(shape_of(step.coefficient.value) if step.coefficient else ())
            is_same = not step.coefficient or result.value.shape == step.node.arguments[step.side].value.shape
            if (
                len(places) != 1
                or axes[places[0]] != {axis}
                or not is_same
                or any(n > 1 and at != places[0] for at, n in sizes)
            ):
                raise self.refusal("it does not go by the product's output channels. Leave it out of the selection.")
            found[result] = places[0]
        return found.get(first_alias(symbol, self._makers))

    def leaves(self, *tags: str) -> list[Symbol]:
        """Returns the stored arrays behind the coefficients of the steps with these tags, or of all steps."""
        steps = (step for step in self.steps if step.node.tag in (tags or _ARITHMETIC))
        return list({leaf: None for step in steps if step.coefficient for leaf in self._leaves(step.coefficient)})

    def _leaves(self, symbol: Symbol) -> Iterator[Symbol]:
        """Yields the arguments of the trace that a coefficient is computed from. Raises if it needs more than those."""
        maker = self._makers.get(symbol := first_alias(symbol, self._makers))
        is_vector = sum(size > 1 for size in shape_of(symbol.value)) < 2
        if maker and (maker.tag in _MOVES or (is_vector and maker.tag in (*ELEMENTWISE, "select_n", "stop_gradient"))):
            yield from (leaf for operand in maker.arguments for leaf in self._leaves(operand))
        elif symbol in self._inputs:
            yield symbol
        elif not isinstance(symbol, Literal):
            raise self.refusal(
                "its statistics are computed, or closed over by the traced function. Pass them with the other weights: "
                "`make_mox(model.apply)(variables, x)`."
            )

    def evaluate(self, read: Callable[[Symbol], Any]) -> tuple[Any, Any]:
        """Returns the gain and the shift as vectors. `read` gives one layer's array for each leaf."""

        def value(symbol: Symbol) -> Any:
            maker = self._makers.get(symbol := first_alias(symbol, self._makers))
            if maker is None:
                x = jnp.asarray(symbol.const if isinstance(symbol, Literal) else read(symbol)).reshape(-1)
            elif maker.tag in _MOVES:
                x = value(maker.arguments[0])
            else:
                x = maker.prim.bind(*jnp.broadcast_arrays(*map(value, maker.arguments)), **maker.params)  # type: ignore[attr-defined]
            dtype = symbol.value.dtype
            return x.astype(jnp.promote_types(dtype, jnp.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype)

        def apply(y: Any) -> Any:
            for node, side in (step for step in self.steps if step.coefficient):
                y = _ARITHMETIC[node.tag](*(y if at == side else value(x) for at, x in enumerate(node.arguments)))
            return y

        # The steps are affine, so the shift is their value at zero, and the gain is their slope.
        shift, gain = jax.jvp(apply, (jnp.zeros(1),), (jnp.ones(1),))
        return gain, shift
