"""`chunk_loss`: the logits are made and reduced a block of rows at a time, and never exist whole.

With a large vocabulary the logits are often the largest array of a training step, though only a number or two for each
row is needed of them.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Recipe, is_count
from yax_nb._errors import EditError
from yax_nb._jaxpr.graph import Graph, Op
from yax_nb._rewrites.blocks import running
from yax_nb._rewrites.blocks.plan import Blocks, Job
from yax_nb._rewrites.blocks.recipe import BlockRewrite, InBlocks, MovingCalls
from yax_nb._rewrites.blocks.running import Pruner, Run
from yax_nb._rewrites.loss.finding import Loss, find, is_followed, jobs_of, made_from
from yax_nb._rewrites.ops import frames_of, is_differentiated, where
from yax_nb._trace.folding.spans import span_of
from yax_nb._trace.frames import Frame, Plan
from yax_nb._trace.running.actions import Runner
from yax_nb._trace.running.regions import Region
from yax_nb._trace.running.rewriting import Miss, Outcome
from yax_nb._tree.dataflow import reached
from yax_nb._tree.nodes import Expr
from yax_nb._tree.primitives import PRODUCTS


class _ChunkLoss(InBlocks):
    """The recipe that `chunk_loss` returns."""

    label = "chunk_loss"
    block: int = 512

    def rewriter(self, draft: Draft) -> BlockRewrite:
        return _Chunk(self.label, self.block, draft)

    def landmarks(self, draft: Draft) -> Mapping[Expr, Frame]:
        products = (node for node in draft.nodes if node.tag == "dot_general" and node._setting.phase == "forward")
        return {node: span_of(node).context.frames[-1] for node in products}

    def absence(self, nearest: str | None) -> str:
        cause = (
            "Trace a function that returns the loss. If it takes a gradient too, trace the loss alone, and take "
            "`jax.grad` of the edited Mox. The head must add one axis, and its logits must go into no other product: "
            "write an `einsum` with the labels as `(labels * logits).sum(-1)`"
        )
        return (
            "In the selection, `chunk_loss` finds no product whose result is only reduced row by row, as logits are in "
            f"a cross-entropy. {f'The nearest miss: {nearest}' if nearest else cause}."
        )


class _Chunk(BlockRewrite):
    """Runs each selected loss of a region in blocks."""

    def rewrite(self, recorder: Runner, plan: Plan, region: Region) -> tuple[Any, Outcome]:
        graph = Graph(region.body, is_followed)
        found = [each for each in find(graph) if self.is_selected(each[0], region) and not is_differentiated(each[0])]
        # A call with any other product does more than the head, so its node stays outside the blocks.
        heads = {product for _, loss in found if isinstance(loss, Loss) for product in loss.products}
        others = (op for op in graph.ops if op.name in PRODUCTS and op not in heads)
        calls = MovingCalls(region.frames, {frame for op in others for frame in frames_of(op, region.frames)})
        planned, misses = dict[Blocks, Op](), dict[Op, Miss]()
        # Each stage gives a string if it fails, which says why. The later a product is, the closer its miss.
        for product, loss in found:
            jobs = loss if isinstance(loss, str) else jobs_of(loss)
            plans = jobs if isinstance(jobs, str) else _plans(jobs, calls)
            if isinstance(plans, str):
                place = where(product, region.frames, region.frame.path)
                misses[product] = Miss(product.number / len(graph.ops), f"at the product {place}, {plans}")
            else:
                planned.update(dict.fromkeys(plans, product))
        emptied = [op for op in graph.ops if calls.ended_by(op) in calls.staying]
        pruner, moved = self.pruner(graph, {each: self._run(each, planned[each], calls) for each in planned}, emptied)
        warnings = list(self.warnings("the product", self._troubles(planned, pruner, region)))
        # A router or a value head may run in blocks, while the real logits cannot.
        if planned and (largest := max((*planned.values(), *misses), key=_size)) in misses and _is_last(largest):
            warnings.append(f"`{self.label}` leaves the largest logits whole: {misses[largest].text}.")
        return region.evaluate(pruner), Outcome(len(set(planned.values())), [*misses.values()], warnings, moved)

    def _run(self, blocks: Blocks, product: Op, calls: MovingCalls) -> Run:
        """Returns the function that computes one job from its leaves, about `block` rows of logits at a time."""
        # One step along the rows takes a row from each sequence of the batch.
        own = next(rows for rows in blocks.steps if rows.value.maker is product)
        sizes = (size for at, size in enumerate(own.value.shape) if at not in (own.axis, own.columns))
        size = max(1, self.block // (math.prod(sizes) * own.folds))
        stretches, scopes = [running.Stretch(range(blocks.job.length))], calls.scopes(blocks)
        return lambda arrays: running.run(blocks, arrays, size, stretches, scopes)

    def _troubles(self, planned: Mapping[Blocks, Op], pruner: Pruner, region: Region) -> Iterator[tuple[str, str]]:
        """Yields what stays as large as the logits or loses its sharding, and where."""
        for blocks, product in planned.items():
            place = where(product, region.frames, region.frame.path)
            if product.results[0] in pruner.live:
                yield "still makes its logits whole, since they are also returned. Return only the loss", place
            if any(value.maker for value in blocks.large_leaves):
                yield "keeps an array as large as its logits: labels or a mask that cannot be made row by row", place
            if self.loses_sharding(blocks):
                yield "takes its rows a block at a time, and so does not keep them split over devices", place


def _size(product: Op) -> int:
    return math.prod(product.results[0].shape)


def _is_last(product: Op) -> bool:
    """Whether no other product is computed from this one, as one is from a hidden layer."""
    later = reached(product.results, made_from)
    return not any(op.name in PRODUCTS for value in later for op in value.users if value in op.inputs)


def _plans(jobs: list[Job], calls: MovingCalls) -> list[Blocks] | str:
    """Returns a plan for each job of one loss, or why they cannot run."""
    results = [value for job in jobs for value in job.results]
    plans = [Blocks(job, results, calls.moves) for job in jobs]
    return "its labels or weights come from code that cannot be run earlier" if any(x.lacks for x in plans) else plans


def chunk_loss(block: int = 512) -> Recipe:
    """Computes a loss `block` rows at a time, forward and backward, so that its logits never exist whole.

    It finds each product in the node whose result is only reduced row by row, as in a cross-entropy. The node may be
    the root, `/*`. Values and gradients stay the same.

    >>> def loss(variables, x):
    ...     return -jax.nn.log_softmax(model.apply(variables, x))[:, 0].mean()
    >>> chunked = yax.sub("/*", yax.chunk_loss(1), yax.make_mox(loss)(variables, x))
    >>> yax.query("//chunk_loss/scan/@length", chunked)
    (3,)
    """
    if not is_count(block):
        raise EditError(f"`block` is how many rows of logits are computed at a time, such as 512, not {block!r}.")
    return _ChunkLoss(int(block))
