"""`flash_attention`."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
from jax.extend import source_info_util

from yax_nb._edit import rewrites
from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Equivalent, Recipe, is_count
from yax_nb._errors import EditError
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.graph import Graph, Op, Value, upstream
from yax_nb._rewrites.attention import cudnn
from yax_nb._rewrites.attention.blocks import Blocks
from yax_nb._rewrites.attention.finding import Attention, is_softmax
from yax_nb._rewrites.attention.pruning import Pruner, Shortcut
from yax_nb._rewrites.attention.search import Survey, absence, miss, search
from yax_nb._rewrites.ops import frames_of, outermost_undifferentiated, spot_of, where
from yax_nb._trace import callsites
from yax_nb._trace.frames import Action, CallFrame, Frame, Plan
from yax_nb._trace.running.actions import Descending, Runner, Visit
from yax_nb._trace.running.regions import Region
from yax_nb._trace.running.rewriting import Miss, Outcome, Rewrite
from yax_nb._tree.dataflow import reached
from yax_nb._tree.naming import FLASH, kind_of
from yax_nb._tree.nodes import Expr
from yax_nb._tree.primitives import LAYOUT
from yax_nb._tree.symbols import shape_of

_RANDOM = ("random_bits", "threefry2x32", "rng_bit_generator")


class _FlashAttention(Equivalent):
    label = FLASH
    block: int = 128
    implementation: str | None = None

    def action(self, node: Expr, draft: Draft) -> Action:
        if draft.plan.edit.iterations is not None:
            raise EditError("`flash_attention` computes the same in all iterations. Leave out `iterations`.")
        flash = draft.once(self, lambda: _Flash(self, Survey.of(draft).layers, _split_lengths(draft)))
        rewrites.file(flash, draft.once((self, Frame), lambda: _widest_calls(draft)).get(node, ()), draft)
        if node.parent is None:
            flash.is_everywhere = True
            return flash
        label = self.label if node._is_call else kind_of(node)  # an equation's place gets a node of this name
        return draft.once((self, label), lambda: _Selected(flash, label))

    def absence(self, nearest: str | None) -> str:
        return absence("In the selection, `flash_attention`", nearest)


def _widest_calls(draft: Draft) -> dict[Expr, set[Frame]]:
    """Masks and biases may be made anywhere, so all is rewritten that has not been differentiated: by node."""
    found: dict[Expr, set[Frame]] = {}
    for node, owner in Survey.of(draft).owners.items():
        widest = outermost_undifferentiated(node, draft.recording.body, draft.recording.frames) or owner
        for outer in (*node._ancestry, node):
            found.setdefault(outer, set()).add(widest)
    return found


def _split_lengths(draft: Draft) -> frozenset[int]:
    """The sizes of the axes, but the first, along which the data of the traced call is split over devices."""
    signature, recording = draft.recording.signature, draft.recording
    pairs = zip(recording.inputs.symbols, signature.shardings)
    data = [(shape_of(symbol.value), each) for symbol, each in pairs if each and symbol in recording.mox.arguments]
    sizes = (zip(shape[1:], sharding.shard_shape(shape)[1:]) for shape, sharding in data)
    return frozenset(whole for whole, part in itertools.chain(*sizes) if whole != part)


class _Selected(Descending):
    """Only notes, in the frames of a match, that they are selected."""

    def __init__(self, flash: "_Flash", label: str) -> None:
        self.flash, self.label = flash, label

    def run(self, visit: Visit) -> Any:
        with visit.recorder.adding("selected", self):
            return visit.original(*visit.args, **visit.kwargs)


class _Flash(Rewrite):
    label = FLASH

    def __init__(self, recipe: _FlashAttention, layers: frozenset[Any], split_lengths: frozenset[int]) -> None:
        self.recipe, self.layers, self.split_lengths = recipe, layers, split_lengths
        self.is_everywhere = False

    def _is_selected(self, softmax: Op, region: Region) -> bool:
        actions = (
            each for frame in (region.frame, *frames_of(softmax, region.frames)) for each in frame.in_force.descending
        )
        return self.is_everywhere or any(isinstance(each, _Selected) and each.flash is self for each in actions)

    def rewrite(self, recorder: Runner, plan: Plan, region: Region) -> tuple[Any, Outcome]:
        graph = Graph(region.body, is_softmax)
        found, misses = list[Attention](), list[Miss]()
        for softmax, result in search(region, graph, self.layers):
            if self._is_selected(softmax, region):
                found.append(result) if isinstance(result, Attention) else misses.append(result)
        # A single query, as in decoding, is linear as it is.
        long = {each.last.results[0]: each for each in found if any(each.result.shape[at] > 1 for at in each.queries)}
        planned = [Blocks(each, long) for each in long.values()]
        for blocks in (blocks for blocks in planned if blocks.lacks):
            reason = "its scores come out of a `jit` or `remat` that cannot be run again"
            misses.append(miss(region, blocks.attention.softmax, reason))
        count = len(found) - sum(bool(blocks.lacks) for blocks in planned)
        planned = [blocks for blocks in planned if not blocks.lacks]
        here = _traceback()
        pruner = Pruner(graph, {each.attention.last: self._shortcut(each, region, here) for each in planned})
        warnings = _summarised(self._troubles(planned, pruner, region))
        warnings += [f"`{self.label}` leaves an attention as it is: {m.text}." for m in misses if m.closeness >= 1][:1]
        moved = {*map(spot_of, pruner.gone), *(spot_of(each.attention.last) for each in planned)}
        return region.evaluate(pruner), Outcome(count, misses, warnings, frozenset({*moved, callsites.read(here)[0]}))

    def _shortcut(self, blocks: Blocks, region: Region, here: Any) -> Shortcut:
        if self.recipe.implementation == "cudnn":
            arrays, run = cudnn.prepare(blocks, where(blocks.attention.softmax, region.frames, region.frame.path))
        else:
            run = functools.partial(blocks.run, block=self.recipe.block, scopes=_scopes(blocks, region.frames))
            arrays = blocks.arrays

        def shortcut(read: Callable[[Value], Any]) -> Any:
            def flash_attention(*arrays: Any) -> Any:
                # Not the product's traceback, by which the tree would take these for the steps of another function.
                with source_info_util.user_context(here):
                    return run(arrays)

            return jax.jit(flash_attention)(*arrays(read))

        return Shortcut(blocks.reads, [rows.value for rows in blocks.steps if rows != blocks.result], shortcut)

    def _troubles(self, planned: Sequence[Blocks], pruner: Pruner, region: Region) -> Iterator[tuple[str, str]]:
        """What stays quadratic or loses its sharding, and where."""
        for blocks in planned:
            found, place = blocks.attention, where(blocks.attention.softmax, region.frames, region.frame.path)
            if found.first.results[0] in pruner.live:
                yield "stays quadratic in memory, since its scores or weights are returned or used elsewhere", place
            elif any(rows.value in pruner.live for rows in blocks.steps if rows != blocks.result):
                yield "stays quadratic in memory, since its mask or bias is returned or used elsewhere", place
            for value in blocks.quadratic:
                yield f"stays quadratic in memory, {_cause(value)}", place
            if blocks.lost_sharding() or blocks.length in self.split_lengths:
                yield "takes its queries a block at a time, and so does not keep them split over devices", place


def _traceback() -> Any:
    """Unlike the current traceback, that of a trace of its own leaves out the lines of its callers."""
    return jax.make_jaxpr(lambda: jax.lax.iota("int32", 1))().eqns[0].source_info.traceback


def _cause(value: Value) -> str:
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


def _summarised(troubles: Iterator[tuple[str, str]]) -> list[str]:
    places: dict[str, dict[str, None]] = {}
    for trouble, place in troubles:
        places.setdefault(trouble, {})[place] = None
    more = {trouble: f", like {len(each) - 1} more," * (len(each) > 1) for trouble, each in places.items()}
    return [f"With `flash_attention`, the attention {next(iter(places[t]))}{more[t]} {t}." for t in places]


def _scopes(blocks: Blocks, frames: Mapping[str, Frame]) -> Callable[[Op], Any]:
    """A call whose one result is now made in the blocks, such as a dropout or an embedding, gets its node there."""
    ops = [rows.value.maker for rows in blocks.steps if rows.value.maker]
    marked = (op for op in ops if op.name == compat.MARKER)
    ended = (frame for op in marked for frame in frames_of(op, frames)[-1:])
    moved = {frame for frame in ended if isinstance(frame, CallFrame) and sum(map(bool, frame.gives.values)) == 1}

    def scopes(op: Op) -> Any:
        inside = itertools.dropwhile(lambda entry: frames.get(entry.name) not in moved, op.scopes())
        kept = tuple(entry for entry in inside if entry.name in frames)
        is_foreign = op.name == compat.MARKER and kept and frames[kept[-1].name] not in moved
        return dataclasses.replace(op.eqn.source_info.name_stack, stack=() if is_foreign else kept)

    return scopes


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
