"""Finds attention in a graph by its shape: a product, a function of the scores, a softmax and a second product.

The softmax may divide by its sum only after that product, as MaxText's does.

The search starts at each division by a sum of exponentials, and follows the axis of that sum back to one product and on
to another. A softmax that is no attention gives a `Miss`, so that an error can say what came closest.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from yax_nb._edit.draft import Draft
from yax_nb._jaxpr import axes
from yax_nb._jaxpr.graph import Graph, Op, Value
from yax_nb._jaxpr.likeness import name_of
from yax_nb._rewrites.ops import is_differentiated, spot_of, where
from yax_nb._trace.callsites import SourceSpot
from yax_nb._trace.folding.grouping import is_backward
from yax_nb._trace.folding.spans import span_of
from yax_nb._trace.frames import Frame
from yax_nb._trace.running.regions import Region
from yax_nb._trace.running.rewriting import Miss
from yax_nb._tree.dataflow import reached
from yax_nb._tree.nodes import Expr
from yax_nb._tree.primitives import LAYOUT
from yax_nb._tree.symbols import stored_of

_MOST_STEPS = 24  # between two steps of a softmax
# These may stand between the steps of a softmax. It may mask its terms, and keep its sum away from zero.
_BETWEEN = LAYOUT | {"convert_element_type", "select_n", "add", "max"}

_OWN_VALUES = "each query has values of its own"

Step = tuple[Op, int]  # an op, and the input by which the scores enter it


class Attention(NamedTuple):
    """The ops of one attention: `first` makes the scores, and `second` sums the values by their weights."""

    first: Op
    key_side: int  # which operand of `first` holds the keys
    keys: int  # the axis of that operand
    softmax: Op  # its division
    second: Op
    weights_side: int  # which operand of `second` holds the weights
    path: Sequence[Step]  # one way from `first` to `second`, without these
    between: frozenset[Op]  # the ops on all such ways
    queries: Sequence[int]  # the axes of the result along which each row is computed alone; heads may be among them
    after: frozenset[Op] = frozenset()  # if the division comes last: that, and the ways to it that `between` lacks
    rows: Mapping[int, int] = {}  # for each of `queries`, that axis in the result of `last`

    @property
    def last(self) -> Op:
        """The op that gives the attention's result."""
        return self.softmax if self.after else self.second

    @property
    def scored(self) -> list[Op]:
        """The ops from `last` back to `first`, without the latter."""
        return sorted({self.second, *self.between, *self.after}, key=lambda op: -op.number)

    @property
    def result(self) -> Value:
        """The result of the second product."""
        return self.second.results[0]

    @property
    def key_axis(self) -> int:
        """The axis of the keys in the weights, where these enter the second product."""
        return int(self.second.params["dimension_numbers"][0][self.weights_side][0])


def find(graph: Graph) -> Iterator[tuple[Op, Attention | Miss]]:
    """Yields the division of each softmax, with the attention around it or the reason that there is none."""
    for op in graph.ops:
        if op.name == "div" and (total := _behind(op.operands[1], "reduce_sum")):
            exp, axes = _behind(total.operands[0], "exp"), total.params["axes"]
            if exp is None or len(axes) != 1:
                continue
            if exp is _behind(op.operands[0], "exp"):
                yield op, _around(graph, op, op.results[0], int(axes[0]))
            elif exp.results[0].shape == total.operands[0].shape and _is_weighted_by(op.operands[0], exp):
                yield op, _around(graph, op, exp.results[0], int(axes[0]))


def _is_weighted_by(value: Value, exp: Op) -> bool:
    """Whether the value is a product with these exponentials, as in a softmax that divides last."""
    product = _behind(value, "dot_general")
    return product is not None and any(exp is _behind(operand, "exp") for operand in product.operands)


def _behind(value: Value, name: str) -> Op | None:
    """Returns the nearest op of this name before a value, if only what may stand within a softmax lies between."""
    pending = [value]
    for visited in itertools.islice(pending, _MOST_STEPS):  # the list grows meanwhile
        if op := visited.maker:
            if op.name == name:
                return op
            if op.is_identity or op.name in _BETWEEN:
                inputs = op.inputs[1:] if op.name == "select_n" else op.inputs
                pending += (each for each in inputs if each.shape and not each.is_literal)
    return None


def _around(graph: Graph, softmax: Op, weights: Value, axis: int) -> Attention | Miss:
    """Returns the attention around a softmax, whose `weights` have the keys along `axis`, or why there is none."""
    if isinstance(before := _first_product(weights, axis), str):
        return Miss(0, f"its scores come from {before}, and not from a product along its axis")
    if isinstance(after := _second_product(weights, axis), str):
        return Miss(0.5, f"its weights go to {after}, and not to a product that sums along its axis")
    keys, ((first, key_side), *rising) = before
    *falling, (second, side) = after
    # Find all that is computed from the first product, and of that, what leads to the weights or to the division.
    scored = set(first.results)
    for op in graph.ops[first.number + 1 : max(second.number, softmax.number) + 1]:
        if not scored.isdisjoint(op.inputs):
            scored.update(op.results)
    if second.operands[1 - side] in scored:
        return Miss(0.5, "its values are computed from its scores")

    def leading_to(end: Value) -> frozenset[Op]:
        inner = reached([end], lambda value: scored & {*value.maker.inputs} if value.maker else ())
        return frozenset(value.maker for value in inner if value.maker and value.maker is not first)

    between = leading_to(second.operands[side])
    late = frozenset() if softmax in between else leading_to(softmax.results[0]) - between - {second}
    found = Attention(first, key_side, keys, softmax, second, side, [*rising, *falling], between, (), late)
    # Find the axes of the result that are queries. Only an attention with a single query may have none.
    traced = {at: _query_axis(found, at) for at in range(len(found.last.results[0].shape))}
    rows = {axis: at for at, axis in traced.items() if isinstance(axis, int)}
    asking = [first.operands[1 - key_side].shape[at] for at in axes.free_axes(first, 1 - key_side)]
    if not rows and math.prod(asking) > 1:
        reason = next((each for each in traced.values() if each != _OWN_VALUES), _OWN_VALUES)
        return Miss(0.5 if reason == _OWN_VALUES else 1, str(reason))
    return found._replace(queries=sorted(rows), rows=rows)


def _first_product(weights: Value, axis: int) -> tuple[int, list[Step]] | str:
    """Follows the keys back to a product. Returns their axis in its operand and the way from it, or what is there.

    A bias may come from a product too, but not from a larger one. So the largest is taken, and of those the earliest.
    """
    ways: dict[Value, list[Step]] = {weights: []}
    products: list[tuple[Any, ...]] = []  # the candidates, each as it would be returned
    pending, ends = [(weights, axis)], []
    for value, at in pending:
        op = value.maker
        if op is None:
            continue
        if op.is_control or not (along := axes.carried(op, at)):
            ends.append(f"`{name_of(op.eqn)}`")
        elif op.name == "dot_general" and op.params["dimension_numbers"][0][0]:
            sides = [(side, inner) for side, inner in enumerate(along) if inner is not None and None in along]
            products += ((inner, [(op, side), *ways[value]]) for side, inner in sides)
        else:
            for slot, (operand, inner) in enumerate(zip(op.inputs, along)):
                if inner is not None and operand not in ways and jnp.issubdtype(operand.aval.dtype, jnp.floating):
                    ways[operand] = [(op, slot), *ways[value]]
                    pending.append((operand, inner))
    if not products:
        return ends[0] if ends else "an argument"
    return max(products, key=lambda each: (math.prod((op := each[1][0][0]).results[0].shape), -op.number))


def _second_product(weights: Value, axis: int) -> list[Step] | str:
    """Follows the keys on to the nearest product that sums along them. Returns the way to it, or what is there."""
    ways: dict[Value, list[Step]] = {weights: []}
    pending, ends = [(weights, axis)], []
    for value, at in pending:
        for op in (op for op in value.users if value in op.inputs):
            slot = list(op.inputs).index(value)
            way = [*ways[value], (op, slot)]
            if op.name == "dot_general" and tuple(op.params["dimension_numbers"][0][slot]) == (at,):
                return way
            for result in op.results:
                every = () if op.is_control else range(len(result.shape))
                along = [each for each in every if (found := axes.carried(op, each)) and found[slot] == at]
                if not along or (op.name == "dot_general" and op.params["dimension_numbers"][0][0]):
                    ends.append(f"`{name_of(op.eqn)}`")
                elif result not in ways:
                    ways[result] = way
                    pending.append((result, along[-1]))
    return ends[0] if ends else "the result"


def _query_axis(attention: Attention, axis: int) -> int | str:
    """Follows an axis back from the last result. Returns the second product's, or why it is not of queries."""
    known, ops = {attention.last.results[0]: axis}, attention.scored
    makers = {attention.first, *ops}
    for op in ops:
        at = next(known[result] for result in op.results if result in known)
        if op is attention.second and (axes.carried(op, at) or [])[1 - attention.weights_side] is not None:
            return _OWN_VALUES
        if not axes.is_rowwise(op, at) or axes.is_cut(op, at):
            return f"`{name_of(op.eqn)}` between its products is not known to treat each query alone"
        for operand, inner in zip(op.inputs, axes.carried(op, at) or ()):
            if operand.maker in makers and (inner is None or known.setdefault(operand, inner) != inner):
                return f"`{name_of(op.eqn)}` between its products mixes the queries"
    along = axes.carried(attention.first, known[attention.first.results[0]]) or ()
    return known[attention.result] if along[attention.key_side] is None else "each query has keys of its own"


# Where a trace may have attention, and what is there when such a call is traced on its own.


class Survey(NamedTuple):
    """What the whole tree tells about attention, before any call is traced on its own."""

    # Each exponential belongs to the innermost call that has a product before it, and a product and a division after.
    owners: dict[Expr, Frame]
    layers: frozenset[SourceSpot | None]  # the places in the source whose products always take a weight

    @classmethod
    def of(cls, draft: Draft) -> "Survey":
        """Returns the survey of the trace that is being edited, which is made once for an edit."""
        return draft.once(_survey, lambda: _survey(draft))


def _survey(draft: Draft) -> Survey:
    weights = {weight.symbol for weight in draft.recording.mox.weights if weight.collection == "params"}
    # For each call, the numbers of the nodes that are its first product, its last product and its last division.
    first: dict[Frame, int] = {}
    last: dict[Frame, int] = {}
    last_division: dict[Frame, int] = {}
    spots: dict[bool, set[SourceSpot | None]] = {False: set(), True: set()}  # by whether the product takes a weight
    exponentials = []
    for number, node in enumerate(draft.nodes):
        if node.tag == "dot_general":
            span = span_of(node)
            spots[any(stored_of(symbol) in weights for symbol in node.arguments)].add(span.spot)
            for frame in span.context.frames:
                first.setdefault(frame, number)
                last[frame] = number
        elif node.tag == "div":
            last_division.update(dict.fromkeys(span_of(node).context.frames, number))
        elif node.tag == "exp":
            exponentials.append((number, node))
    owners = {}
    for number, node in exponentials:
        frames = span_of(node).context.frames
        dividing = (frame for frame in reversed(frames) if number < last_division.get(frame, 0))
        spanning = (frame for frame in dividing if first.get(frame, number) < number < last.get(frame, 0))
        owners[node] = next(spanning, frames[-1])
    return Survey(owners, frozenset(spots[True] - spots[False]))


def search(region: Region, graph: Graph, layers: frozenset[SourceSpot | None]) -> Iterator[tuple[Op, Attention | Miss]]:
    """Yields each softmax, with its attention if that can be rewritten, and otherwise with the reason why not."""
    for softmax, found in find(graph):
        if isinstance(found, Miss):
            found = miss(region, softmax, found.text, found.closeness)
        elif any(map(is_backward, (*found.second.around, found.second.eqn))):
            found = miss(region, softmax, "its weights go only to a backward pass, as those of a loss do", 0.5)
        elif is_differentiated(softmax):
            reason = "it has been differentiated already. Edit the model, and take `jax.grad` of the edited Mox"
            found = miss(region, softmax, reason)
        elif {spot_of(found.first), spot_of(found.second)} <= layers:
            found = miss(region, softmax, "both of its products take a weight, as two dense layers do", 0.5)
        yield softmax, found


def miss(region: Region, softmax: Op, reason: str, closeness: float = 1) -> Miss:
    """Returns a miss that gives the softmax's place before the reason."""
    return Miss(closeness, f"at the softmax {where(softmax, region.frames, region.frame.path)}, {reason}")


def absence(subject: str, nearest: str | None) -> str:
    """Returns the error's text for an edit that finds no attention. `nearest` is the text of the closest miss."""
    hidden = "There is no softmax, unless within `flash_attention` or a function with a derivative rule of its own."
    cause = f"The nearest miss: {nearest}." if nearest else hidden
    return (
        f"{subject} finds no attention: a product of queries and keys, a softmax along the keys, and a product with "
        f"values. {cause}"
    )
