"""Has the pattern `"attention"`, whose nodes take queries, keys and values as `jax.nn.dot_product_attention` does.

So one replacement fits any model, whatever its own layout. `_rewrites/attention/` finds the attention and that layout.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import jax

from yax_nb._edit.draft import Draft
from yax_nb._edit.replacements.handing import UserFunction
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._jaxpr.compat import BodyAddress
from yax_nb._jaxpr.graph import Graph, Op, Value, is_softmax
from yax_nb._jaxpr.markers import marker_p
from yax_nb._rewrites.attention.finding import Attention, Survey, miss, search
from yax_nb._rewrites.attention.layout import is_scale, outline, pairs_heads_in_order
from yax_nb._rewrites.grouping.patterns import Pattern
from yax_nb._rewrites.ops import functions_of
from yax_nb._trace.frames import Frame, Hit
from yax_nb._trace.groups.regrouping import Occurrence, Port, bare
from yax_nb._trace.groups.units import Units, innermost
from yax_nb._trace.running.actions import Instead
from yax_nb._trace.running.regions import Region
from yax_nb._trace.running.rewriting import Miss
from yax_nb._tree.primitives import IDENTITIES, LAYOUT

# An attention with these between its products can still be replaced by a function of query, key and value alone.
_PLAIN = LAYOUT | IDENTITIES | {"convert_element_type", "stop_gradient"}


def _signature(query: Any, key: Any, value: Any, *, score_inputs: tuple[Any, ...] | None = None) -> None:
    """Lends its signature to the nodes.

    `score_inputs` is there if the scores are more than scaled: the masks, biases and keys that go into them.
    """


class Attentions(Pattern):
    """The pattern `"attention"`."""

    def owners(self, draft: Draft) -> set[Frame]:
        survey = Survey.of(draft)
        self._layers = survey.layers
        return set(survey.owners.values())

    def occurrences(self, region: Region, bodies: Mapping[BodyAddress, Units]) -> Iterator[Occurrence | Miss]:
        graph = Graph(region.body, is_softmax)
        for softmax, found in search(region, graph, self._layers):
            if isinstance(found, Miss):
                yield found
            elif where := innermost(bodies, [found.first, *found.scored]):
                reason = "one of its products is in a function or module that does more, and cannot be taken out"
                yield self._occurrence(graph, found, *where) or miss(region, softmax, reason)

    def _occurrence(self, graph: Graph, found: Attention, body: Units, units: set[int]) -> Occurrence | None:
        """Returns the occurrence for an attention in these units, or None if it cannot be taken out as one call."""

        def takes(op: Op) -> bool:
            return op.address[: len(body.address)] == body.address and body.holding([op]) <= units

        def may_take(op: Op) -> bool:
            if op.address != body.address or op.is_identity:
                return False
            unit = body.units[body.unit_at[op.index]]
            return unit.is_own and len(unit.eqns) == 1

        if (shape := outline(found, takes, may_take)) is None:
            return None
        units = units | body.holding(op for way in (*shape.ways, shape.tail) for op, _ in way)
        # A port goes by its use and not by its array, since one array may be the queries, the keys and the values.
        ports = []
        for ((op, slot), *_), layout in zip(shape.ways, shape.layouts):
            use = op.index, slot if op.slot is None else op.slot
            ports.append(Port([op.inputs[slot].atom], use, layout.outward, layout.inward))
        uses = {port.use for port in ports}
        if len(uses) < 3 or shape.result.address != body.address or not body.is_convex(units):
            return None
        others = _other_inputs(body, units, uses, graph.values[body.address])
        is_plain = not others and all(map(_is_plain, (*found.between, *(op for op, _ in shape.tail))))

        def call(arrays: Sequence[Any]) -> tuple[Args, Kwargs]:
            return tuple(arrays[:3]), {} if is_plain else {"score_inputs": tuple(arrays[3:])}

        def refusal(hit: Hit) -> str | None:
            if not isinstance(hit.action.ungated, UserFunction | Instead) or pairs_heads_in_order(shape):
                return None
            return (
                "the model interleaves its heads, and the replacement could not tell which key head a query head uses. "
                "Edit the module that holds it or its `softmax`, or pick heads with `patch(value, at=...)`"
            )

        result = Port([shape.result.atom], None, shape.layouts[3].outward, shape.layouts[3].inward)
        ports += (Port([var]) for var in others)
        return Occurrence(
            body, units, self.label, ports, call, [result], bare(1), signature=_signature, refusal=refusal
        )


def _other_inputs(body: Units, units: set[int], uses: Container[Any], values: Mapping[Any, Value]) -> list[Any]:
    """Returns what the units compute with beside those uses, less the numbers that are written in the code."""
    eqns = ((index, body.jaxpr.eqns[index]) for unit in units for index in body.units[unit].eqns)
    computing = ((index, eqn) for index, eqn in eqns if eqn.primitive is not marker_p)
    read = {id(atom) for index, eqn in computing for slot, atom in enumerate(eqn.invars) if (index, slot) not in uses}
    return [var for var in body.reads(units) if id(var) in read and not values[var].is_uniform]


def _is_plain(op: Op) -> bool:
    """Whether an op only moves or scales the scores, or is a step of an unmasked `jax.nn.softmax`."""
    is_softmaxs = jax.nn.softmax in functions_of(op) and op.name != "select_n"
    return op.is_identity or op.name in _PLAIN or is_scale(op) or is_softmaxs
