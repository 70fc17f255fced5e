"""`flash_attention`: each attention runs a block of queries at a time, with all that goes into its scores.

The blocks run the model's own primitives, so any mask, bias or cap on the scores keeps working. This file only
describes each attention as a `Job` for `blocks/`, and warns of what stays quadratic.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Recipe, is_count
from yax_nb._errors import EditError
from yax_nb._jaxpr import axes
from yax_nb._jaxpr.graph import Graph, Value, is_softmax, upstream
from yax_nb._rewrites.attention import cudnn
from yax_nb._rewrites.attention.finding import Attention, Survey, absence, miss, search
from yax_nb._rewrites.attention.masks import stretches_of
from yax_nb._rewrites.blocks import running
from yax_nb._rewrites.blocks.plan import BlockRows, Blocks, Job
from yax_nb._rewrites.blocks.recipe import BlockRewrite, InBlocks, MovingCalls
from yax_nb._rewrites.blocks.running import Pruner, Run
from yax_nb._rewrites.ops import where
from yax_nb._trace.frames import Frame, Plan
from yax_nb._trace.running.actions import Runner
from yax_nb._trace.running.regions import Region
from yax_nb._trace.running.rewriting import Miss, Outcome
from yax_nb._tree.dataflow import reached
from yax_nb._tree.nodes import Expr
from yax_nb._tree.primitives import LAYOUT

_RANDOM = ("random_bits", "threefry2x32", "rng_bit_generator")


class _FlashAttention(InBlocks):
    """The recipe that `flash_attention` returns."""

    label = "flash_attention"
    block: int = 128
    implementation: str | None = None

    def rewriter(self, draft: Draft) -> BlockRewrite:
        return _Flash(self, draft)

    def landmarks(self, draft: Draft) -> Mapping[Expr, Frame]:
        return Survey.of(draft).owners

    def absence(self, nearest: str | None) -> str:
        return absence("In the selection, `flash_attention`", nearest)


class _Flash(BlockRewrite):
    """Runs each selected attention of a region in blocks, or with cuDNN."""

    def __init__(self, recipe: _FlashAttention, draft: Draft) -> None:
        super().__init__(recipe.label, recipe.block, draft)
        self.implementation, self.layers = recipe.implementation, Survey.of(draft).layers

    def rewrite(self, recorder: Runner, plan: Plan, region: Region) -> tuple[Any, Outcome]:
        graph, calls = Graph(region.body, is_softmax), MovingCalls(region.frames)
        selected = [each for softmax, each in search(region, graph, self.layers) if self.is_selected(softmax, region)]
        found = [each for each in selected if isinstance(each, Attention)]
        misses = [each for each in selected if isinstance(each, Miss)]
        # A single query, as in decoding, is linear as it is.
        long = {each.last.results[0]: each for each in found if any(each.result.shape[at] > 1 for at in each.queries)}
        planned = {Blocks(_job(each), long, calls.moves): each for each in long.values()}
        for blocks in [blocks for blocks in planned if blocks.lacks]:
            reason = "its scores come out of a `jit` or `remat` that cannot be run again"
            misses.append(miss(region, planned.pop(blocks).softmax, reason))
        count = len(found) - len(long) + len(planned)  # one with a single query counts as found
        pruner, moved = self.pruner(graph, {each: self._run(each, planned[each], region) for each in planned})
        warnings = list(self.warnings("the attention", self._troubles(planned, pruner, region)))
        # Of the softmaxes that have all the steps of an attention and are left alone, the first is reported.
        warnings += [f"`{self.label}` leaves an attention as it is: {m.text}." for m in misses if m.closeness >= 1][:1]
        return region.evaluate(pruner), Outcome(count, misses, warnings, moved)

    def _run(self, blocks: Blocks, found: Attention, region: Region) -> Run:
        """Returns the function that computes one attention from its leaves."""
        if self.implementation == "cudnn":
            return cudnn.prepare(blocks, found, where(found.softmax, region.frames, region.frame.path))
        stretches, scopes = stretches_of(blocks, found, self.block), MovingCalls(region.frames).scopes(blocks)
        return lambda arrays: running.run(blocks, arrays, self.block, stretches, scopes)

    def _troubles(
        self, planned: Mapping[Blocks, Attention], pruner: Pruner, region: Region
    ) -> Iterator[tuple[str, str]]:
        """Yields what stays quadratic or loses its sharding, and where."""
        for blocks, found in planned.items():
            place = where(found.softmax, region.frames, region.frame.path)
            if found.first.results[0] in pruner.live:
                yield "stays quadratic in memory, since its scores or weights are returned or used elsewhere", place
            elif not pruner.live.isdisjoint(blocks.inner):
                yield "stays quadratic in memory, since its mask or bias is returned or used elsewhere", place
            for value in blocks.large_leaves:
                yield f"stays quadratic in memory, {_cause(value)}", place
            if self.loses_sharding(blocks):
                yield "takes its queries a block at a time, and so does not keep them split over devices", place


def _job(found: Attention) -> Job:
    """Describes an attention as a job, whose rows are the queries and whose columns are the keys."""
    first, second, result = found.first, found.second, found.last.results[0]
    along = [(axes.carried(first, at) or ())[found.key_side] for at in range(len(first.results[0].shape))]
    # The keys are followed forward, since going back from the weights loses them behind a sum.
    keys = {first.results[0]: along.index(found.keys)}
    for op in reversed(found.scored):
        for at in range(len(op.results[0].shape)):
            pairs = zip(op.inputs, axes.carried(op, at) or ())
            if any(inner is not None and keys.get(value) == inner for value, inner in pairs):
                keys.update(dict.fromkeys(op.results, at))
    keys[second.operands[found.weights_side]] = found.key_axis
    # Of the axes whose entries are computed alone, the blocks go along the longest.
    axis = max(found.queries, key=lambda at: found.result.shape[at])
    summed: axes.Axes = [int(each[0]) for each in second.params["dimension_numbers"][0]]
    rows = {result: BlockRows(result, found.rows[axis])}
    return Job(rows, found.result.shape[axis], {first, *found.scored}, keys, {second: summed})


def _cause(value: Value) -> str:
    """Returns the end of a warning, which says why this array with queries and keys is not made in the blocks."""
    kind = value.aval.dtype.name

    def as_large(value: Value) -> list[Value]:
        return [each for each in upstream(value) if len(each.shape) > 1 or (each.maker and each.maker.name in _RANDOM)]

    makers = [each.maker for each in reached([value], as_large) if each.maker]
    if any(op.name in _RANDOM for op in makers):
        return "for the random mask of its dropout. Set the attention's dropout rate to 0 to avoid that"
    if all(op.is_identity or op.name in LAYOUT for op in makers):
        return (
            f"for a {kind} mask or bias that is an argument, a constant or the state of a loop. Compute that from "
            "positions inside the function, or inside the model if the trace has its gradient"
        )
    return f"for a {kind} mask or bias that cannot be computed a few rows at a time"


def flash_attention(block: int = 128, implementation: Literal["xla", "cudnn"] | None = None) -> Recipe:
    """As FlashAttention, for the model's own code: each attention in the node takes memory linear in its length.

    It runs on `block` queries at a time, masks and biases included, and the backward pass computes them again.
    The node may be the root, `/*`. `implementation="cudnn"` asks for that kernel.

    >>> attend = yax.make_mox(jax.nn.dot_product_attention)(*[jnp.ones((1, 512, 2, 8))] * 3)
    >>> yax.query("//flash_attention/scan/@length", yax.sub("/*", yax.flash_attention(), attend))
    (4,)
    """
    if not is_count(block):
        raise EditError(f"`block` is how many queries are computed at a time, such as 128, not {block!r}.")
    if implementation not in (None, "xla", "cudnn"):
        raise EditError(f'`implementation` is "xla", "cudnn" or None, not {implementation!r}.')
    return _FlashAttention(int(block), implementation)
