"""Where a trace may have attention, and what is there when such a call is traced on its own."""

from collections.abc import Iterator
from typing import NamedTuple

from yax_nb._edit.draft import Draft
from yax_nb._jaxpr.graph import Graph, Op
from yax_nb._rewrites.attention.finding import Attention, find
from yax_nb._rewrites.ops import is_differentiated, spot_of, where
from yax_nb._trace.callsites import Spot
from yax_nb._trace.folding.grouping import is_backward
from yax_nb._trace.folding.places import place_of
from yax_nb._trace.frames import Frame
from yax_nb._trace.running.regions import Region
from yax_nb._trace.running.rewriting import Miss
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import stored_of

WHAT = "a product of queries and keys, a softmax along the keys, and a product with values"


class Survey(NamedTuple):
    # Each exponential belongs to the innermost call that has a product before it, and a product and a division after.
    owners: dict[Expr, Frame]
    layers: frozenset[Spot | None]  # of the products that always take a weight

    @classmethod
    def of(cls, draft: Draft) -> "Survey":
        return draft.once(_survey, lambda: _survey(draft))


def _survey(draft: Draft) -> Survey:
    weights = {weight.symbol for weight in draft.recording.mox.weights if weight.collection == "params"}
    first: dict[Frame, int] = {}
    last: dict[Frame, int] = {}
    last_division: dict[Frame, int] = {}
    spots: dict[bool, set[Spot | None]] = {False: set(), True: set()}
    exponentials = []
    for number, node in enumerate(draft.nodes):
        if node.tag == "dot_general":
            place = place_of(node)
            spots[any(stored_of(symbol) in weights for symbol in node.arguments)].add(place.spot)
            for frame in place.context.frames:
                first.setdefault(frame, number)
                last[frame] = number
        elif node.tag == "div":
            last_division.update(dict.fromkeys(place_of(node).context.frames, number))
        elif node.tag == "exp":
            exponentials.append((number, node))
    owners = {}
    for number, node in exponentials:
        frames = place_of(node).context.frames
        dividing = (frame for frame in reversed(frames) if number < last_division.get(frame, 0))
        spanning = (frame for frame in dividing if first.get(frame, number) < number < last.get(frame, 0))
        owners[node] = next(spanning, frames[-1])
    return Survey(owners, frozenset(spots[True] - spots[False]))


def search(region: Region, graph: Graph, layers: frozenset[Spot | None]) -> Iterator[tuple[Op, Attention | Miss]]:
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
    return Miss(closeness, f"at the softmax {where(softmax, region.frames, region.frame.path)}, {reason}")


def absence(subject: str, nearest: str | None) -> str:
    hidden = "There is no softmax, unless within `flash_attention` or a function with a derivative rule of its own."
    cause = f"The nearest miss: {nearest}." if nearest else hidden
    return f"{subject} finds no attention: {WHAT}. {cause}"
