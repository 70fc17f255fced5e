"""What `flash_attention` and `chunk_loss` share as edits: where they search, and what the tree shows afterwards."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from yax_nb._edit import rewrites
from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Equivalent
from yax_nb._errors import EditError
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.graph import Graph, Op
from yax_nb._jaxpr.markers import SCOPE_PREFIX
from yax_nb._rewrites.blocks.plan import Blocks
from yax_nb._rewrites.blocks.running import Pruner, Run, Scopes, loses_sharding
from yax_nb._rewrites.ops import frames_of, outermost_undifferentiated, spot_of
from yax_nb._trace import callsites
from yax_nb._trace.frames import Action, CallFrame, Frame
from yax_nb._trace.running.actions import Descending, Visit
from yax_nb._trace.running.regions import Region
from yax_nb._trace.running.rewriting import Rewrite
from yax_nb._trace.tables import grouped
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import shape_of


class InBlocks(Equivalent):
    """The base of both recipes.

    A mask or labels may be made outside the selected node. So the rewrite is filed at the widest call around it, and
    the node itself only gets a `_Selected`, by which the rewrite knows the occurrences that are meant.
    """

    def rewriter(self, draft: Draft) -> "BlockRewrite":
        """Returns the action that all matches of one edit share."""
        raise NotImplementedError

    def landmarks(self, draft: Draft) -> Mapping[Expr, Frame]:
        """Returns the equations that may be a part of an occurrence, each with a call around it."""
        raise NotImplementedError

    def action(self, node: Expr, draft: Draft) -> Action:
        if draft.plan.edit.iterations is not None:
            raise EditError(f"`{self.label}` computes the same in all iterations. Leave out `iterations`.")
        rewrite = draft.once(self, lambda: self.rewriter(draft))
        rewrites.file(rewrite, draft.once((self, Frame), lambda: self._widest_calls(draft)).get(node, ()), draft)
        if node.parent is None:
            rewrite.is_everywhere = True
            return rewrite
        label = self.label if node._is_call else kind_of(node)  # an equation's place gets a node of this name
        return draft.once((self, label), lambda: _Selected(rewrite, label))

    def _widest_calls(self, draft: Draft) -> dict[Expr, list[Frame]]:
        """Maps each node to the calls to rewrite for it: the widest undifferentiated one around each landmark."""
        body, frames, landmarks = draft.recording.body, draft.recording.frames, self.landmarks(draft)
        widest = {node: outermost_undifferentiated(node, body, frames) or owner for node, owner in landmarks.items()}
        return grouped(dict.fromkeys((outer, widest[node]) for node in widest for outer in (*node._ancestry, node)))


class _Selected(Descending):
    """Only notes, in the frames of a match, that they are selected."""

    def __init__(self, rewrite: "BlockRewrite", label: str) -> None:
        self.rewrite, self.label = rewrite, label

    def run(self, visit: Visit) -> Any:
        with visit.recorder.adding("selected", self):
            return visit.original(*visit.args, **visit.kwargs)


class BlockRewrite(Rewrite):
    """The base of both recipes' actions."""

    def __init__(self, label: str, block: int, draft: Draft) -> None:
        self.label, self.block = label, block
        self.is_everywhere = False  # the root is selected
        recording = draft.recording
        # The sizes of the axes, but the first, along which the data of the traced call is split over devices.
        self._split_lengths: set[int] = set()
        for symbol, sharding in zip(recording.inputs.symbols, recording.signature.shardings):
            if sharding and symbol in recording.mox.arguments:
                shape = shape_of(symbol.value)
                sizes = zip(shape[1:], sharding.shard_shape(shape)[1:])
                self._split_lengths.update(whole for whole, part in sizes if whole != part)

    def is_selected(self, op: Op, region: Region) -> bool:
        """Whether an op lies in a node that the edit's query matched."""
        actions = (
            each for frame in (region.frame, *frames_of(op, region.frames)) for each in frame.in_force.descending
        )
        return self.is_everywhere or any(isinstance(each, _Selected) and each.rewrite is self for each in actions)

    def loses_sharding(self, blocks: Blocks) -> bool:
        """Whether the rows are split over devices, by the model or, to judge by their number, by the call's data."""
        return loses_sharding(blocks) or blocks.job.length in self._split_lengths

    def pruner(self, graph: Graph, runs: Mapping[Blocks, Run], emptied: Collection[Op] = ()) -> tuple[Pruner, Any]:
        """Returns what evaluates the region with these blocks, and the spots of the equations that it moves."""
        # Unlike the current traceback, that of a trace of its own leaves out the lines of its callers.
        here = jax.make_jaxpr(lambda: jax.lax.iota("int32", 1))().eqns[0].source_info.traceback
        pruner = Pruner(graph, {blocks: self._jitted(run, here) for blocks, run in runs.items()}, emptied)
        lasts = (value.maker for blocks in runs for value in blocks.job.results if value.maker)
        return pruner, frozenset({*map(spot_of, (*pruner.gone, *lasts)), callsites.read(here)[0]})

    def _jitted(self, run: Run, here: Any) -> Run:
        """Wraps `run` in a `jit` that is named after the recipe, which becomes its node. `here` is its traceback."""

        def in_blocks(arrays: Sequence[Any]) -> Any:
            # With the model's traceback, the tree would take these for the steps of another function.
            with source_info_util.user_context(here):
                return run(arrays)

        in_blocks.__name__ = self.label
        return jax.jit(in_blocks)

    def warnings(self, subject: str, troubles: Iterable[tuple[str, str]]) -> Iterator[str]:
        """Yields one warning for each trouble, with the first of its places."""
        for trouble, (first, *others) in grouped(dict.fromkeys(troubles)).items():
            more = f", like {len(others)} more," if others else ""
            yield f"With `{self.label}`, {subject} {first}{more} {trouble}."


class MovingCalls:
    """Tells which calls get their node in the blocks: those whose one result is made there, as a dropout's is.

    A call in `staying` does too much outside the blocks for that, as the model around a head does.
    """

    def __init__(self, frames: Mapping[str, Frame], staying: Collection[Frame] = ()) -> None:
        self.frames, self.staying = frames, staying

    def ended_by(self, op: Op) -> Frame | None:
        """Returns the call whose result this op marks, if it is such a marker."""
        around = frames_of(op, self.frames) if op.name == compat.MARKER and op.params["role"] == "out" else []
        return around[-1] if around else None

    def moves(self, op: Op) -> bool:
        """Whether this op marks the result of a call that moves with it."""
        frame = self.ended_by(op)
        return isinstance(frame, CallFrame) and sum(map(bool, frame.gives.values)) == 1 and frame not in self.staying

    def scopes(self, blocks: Blocks) -> Scopes:
        """Returns a function from an op to its name stack in the blocks, with the scopes of the calls that move."""
        ops = (rows.value.maker for rows in blocks.steps if rows.value.maker)
        moved = {self.ended_by(op) for op in ops if self.moves(op)}

        def scopes(op: Op) -> Any:
            kept, is_inside = [], False
            # The marker of a call that stays outside gets no scopes, and is then not bound in the blocks.
            for entry in op.scopes() if op.name != compat.MARKER or self.moves(op) else ():
                is_inside |= self.frames.get(entry.name) in moved
                # A scope of ours that is no frame turns a form on, as the adapter on one use of a tied table.
                if entry.name.startswith(SCOPE_PREFIX) and (is_inside or entry.name not in self.frames):
                    kept.append(entry)
            return dataclasses.replace(op.eqn.source_info.name_stack, stack=tuple(kept))

        return scopes
