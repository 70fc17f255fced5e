"""Makes one loop of the blocks of each run, while their holder is traced.

The module that holds the blocks is traced as it was written, on their weights taken apart. So each block has its own
settings, random keys, state and earlier edits. Their equations are then compared, and those of the first become the
body of a `scan`. This happens in every trace, since blocks may differ in one mode and not in another.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend import core

from yax_nb._edit.plan import Move, Neutral
from yax_nb._errors import EditError
from yax_nb._frameworks.interface import Args, Held, Host, Kwargs
from yax_nb._frameworks.pytrees import Skeleton
from yax_nb._jaxpr import compat
from yax_nb._rewrites.roll.comparing import Unlike
from yax_nb._rewrites.roll.loops import RolledEvaluation, Stretches
from yax_nb._rewrites.roll.stacking import Stacked, TracedStacks, Unstacked
from yax_nb._trace import callsites
from yax_nb._trace.frames import Anchor, CallFrame, CallName, Frame, Hit, ModuleFrame, Plan, tokens
from yax_nb._trace.running.actions import Around, Visit
from yax_nb._trace.running.isolation import Inner
from yax_nb._trace.running.regions import Region, iteration_p
from yax_nb._trace.running.stack import ActiveProgram, CallStack
from yax_nb._tree.attributes import plain
from yax_nb._tree.snippets import place
from yax_nb._tree.symbols import KeyPath, path_text, starts_with

LABEL = "roll"
_MOST_FIELDS = 3


@dataclass
class LikeBlocks:
    """One run of blocks, in the order of their calls."""

    blocks: list[KeyPath]  # their paths below the module that holds them
    alone: str | None = None  # why the run starts or stops where it does, for the error if it has only one block


def has_arrays(frame: CallFrame) -> bool:
    """Whether a call takes or gives arrays. A method that only tells something about its block does not."""
    return any(frame.takes.values) or any(frame.gives.values)


class Rolled(Around, Neutral):
    """The action at each block. It refuses a call from outside the holder, where the weights are still stacked."""

    label = LABEL

    def __init__(self) -> None:
        self.stacks: list[Stacked] = []

    def moves(self, read: Callable[[KeyPath], Any]) -> list[Move]:
        return [Unstacked(stack, read) for stack in self.stacks]

    def check(self, where: str, expected: Skeleton, got: Skeleton) -> None:
        """Accepts any result, since the block's own code runs. A flag such as `output_attentions` may change it."""

    def run(self, visit: Visit) -> Any:
        hits = (hit for frame in visit.frame.lineage() for hit in frame.hits)
        is_held = any(isinstance(hit.action, Rolling) and hit.plan is visit.hit.plan for hit in hits)
        if is_held or not any(Skeleton.of((visit.args, visit.kwargs)).values):
            out = visit.original(*visit.args, **visit.kwargs)
            if is_held or not any(Skeleton.of(out).values):
                return out
        raise EditError(
            f"{path_text(visit.frame.path) or 'This block'} is one of a rolled run of blocks, and is called here "
            "without the rest. Roll a trace that makes this call too, or use the unrolled model with the weights from "
            "`merge`."
        )


class Rolling(Around, Neutral):
    """The action at the holder. It traces the call on unstacked weights, and then makes a loop of each run."""

    label = LABEL

    def __init__(self) -> None:
        self.runs: list[LikeBlocks] = []

    def run(self, visit: Visit) -> Any:
        stack, start = visit.recorder.stack, visit.frame.path
        if run := next((run for run in self.runs if len(run.blocks) == 1), None):
            raise EditError(
                f"`roll` needs two or more like blocks in a row, and {path_text((*start, *run.blocks[0]))} stands alone"
                f"{f': {run.alone}' if run.alone else ''}. Select the whole run, and leave out a block that differs."
            )
        runs = list(dict.fromkeys(tuple(run.blocks) for run in self.runs))  # the module may be called again
        inner = visit.inner
        for blocks in runs:
            stack.open.programs = spread_programs(stack, visit.hit, visit.frame.names, blocks)
            inner = functools.partial(_unstacked, inner, blocks, start)
        count = len(stack.frames)
        region = Region(stack, visit.isolated(inner))
        frames = dict(itertools.islice(stack.frames.items(), count, None))  # those that this call has opened
        calls = _BlockCalls(visit, frames, [[(*start, *block) for block in blocks] for blocks in runs])
        return region.isolated.finish(calls.evaluate(RolledEvaluation(region.body)))


def _unstacked(inner: Inner, blocks: Sequence[KeyPath], start: KeyPath, host: Host, args: Args, kwargs: Kwargs) -> Any:
    """Calls `inner` on a twin of the holder, in which each of these blocks has its own layer of the stacks."""
    return host.unstacked(
        blocks, TracedStacks(len(blocks), (*start, *blocks[0])), lambda twin: inner(twin, args, kwargs)
    )


class _BlockCalls:
    """The calls of the blocks, among the frames of one call of their holder."""

    def __init__(self, visit: Visit, frames: Mapping[str, Frame], runs: Sequence[Sequence[KeyPath]]) -> None:
        self.visit, self.frames = visit, frames
        # The edits that were made after `roll`.
        self.later = {plan for _, plan in visit.recorder.stack.after(visit.hit)}
        self.runs = {block: blocks for blocks in runs for block in blocks}  # the run of each block
        self.modules = [x for x in frames.values() if isinstance(x, ModuleFrame) and x.model is visit.host.model]
        ours = {frame for frame in self.modules if frame.path in self.runs and has_arrays(frame)}
        for frame in ours:
            frame.blocks = self.runs[frame.path]
        # The block that each named scope is a call of.
        self.tags = {tag: frame.path for tag, frame in frames.items() if frame in ours}

    def _blocks_in(self, eqn: core.JaxprEqn) -> set[KeyPath]:
        """Returns the blocks that an equation belongs to. One lifted by `remat` or `jit` has its scope inside it."""
        for entry in eqn.source_info.name_stack.stack:
            if entry.name in self.tags:
                return {self.tags[entry.name]}
        return {block for body in compat.bodies(eqn) for each in body.jaxpr.eqns for block in self._blocks_in(each)}

    def evaluate(self, evaluation: RolledEvaluation) -> list[Any]:
        """Returns the results of one body, with a loop for each pass through a run."""
        # Find each equation's block. A `jit` or `remat` that holds several is evaluated in this same way.
        owned = []
        for index, eqn in enumerate(evaluation.eqns):
            if len(blocks := self._blocks_in(eqn)) <= 1:
                owned += [(block, index) for block in blocks]
            elif compat.tag_of(eqn) in ("function_call", "remat") and not compat.has_custom_rule(eqn):
                evaluation.nested[index] = self.evaluate
            else:
                raise EditError(
                    f"The blocks of {self.visit.where} run together inside a `{eqn.primitive.name}`, where `roll` "
                    "cannot reach them. Leave them unrolled, or move their loop into a module of its own."
                )
        for run, stretches in self._rounds(owned):
            try:
                self._require_no_earlier_count(evaluation.eqns[index] for index in evaluation.loop(stretches))
            except Unlike as error:
                raise self._difference(run, error) from None
        if evaluation.has_joined:
            self._require_uncounted()
        return evaluation.finish()

    def _rounds(self, owned: Sequence[tuple[KeyPath, int]]) -> Iterator[tuple[Sequence[KeyPath], Stretches]]:
        """Yields each pass through a run: its blocks, and the indices of each one's equations."""
        calls = [(block, [index for _, index in group]) for block, group in itertools.groupby(owned, lambda x: x[0])]
        while calls:
            run = self.runs[calls[0][0]]
            taken, calls = calls[: len(run)], calls[len(run) :]
            if [block for block, _ in taken] != list(run):
                raise EditError(
                    f"The {len(run)} blocks from {path_text(run[0])} on are rolled, so they must all run, in order. "
                    f"This call runs {', '.join(path_text(block) for block, _ in taken)}. Use the unrolled model for "
                    "it, with the weights from `merge`."
                )
            yield run, [indices for _, indices in taken]

    def _require_no_earlier_count(self, eqns: Iterable[Any]) -> None:
        """Raises if an earlier edit in the loop goes by iteration. One more scan would give it other layers."""
        for eqn in (each for top in eqns for each in (top, *compat.equations_in(top))):
            if eqn.primitive is iteration_p and eqn.params["edit"] not in tokens(self.later):
                raise EditError(
                    f"An earlier edit in the blocks of {self.visit.where} goes by scan iteration, and `roll` adds a "
                    "scan. Make that edit after `roll`: its iterations then count through both scans, the outer first."
                )

    def _require_uncounted(self) -> None:
        """Raises if a later edit picks one of several like equations around the blocks by its number.

        The tree shows the equations between the blocks once, so it numbers the later ones of their kind wrongly.
        """
        for frame in self.frames.values():
            if frame.kind != "module" and not any(each.path in self.runs for each in frame.modules()):
                for hit in (hit for hit in frame.hits if hit.plan in self.later):
                    if hit.plan.by_call or (hit.anchor.position and hit.anchor.position.occurrence):
                        raise EditError(
                            f"`{hit.action.label}` singles out one of several like steps around the rolled blocks of "
                            f"{self.visit.where}. Select them all, or make this edit before `roll`."
                        )

    def _difference(self, blocks: Sequence[KeyPath], error: Unlike) -> EditError:
        """Returns the error for two blocks that differ, with the source line and the fields that may explain it."""
        first, other = path_text(blocks[0]), path_text(blocks[error.row])
        lines = (callsites.line_in(eqn.source_info.traceback) for eqn in error.eqns)
        line = next((f" (at {place(file, number)})" for file, number in filter(None, lines)), "")
        fields = "; ".join(itertools.islice(self._other_fields(blocks[0], blocks[error.row]), _MOST_FIELDS))
        return EditError(
            f"The blocks {first} and {other} do not compute the same, so they cannot be one loop. {first} has "
            f"{error.first}{line}, and {other} has {error.other}."
            f"{f' These fields differ: {fields}.' if fields else ''} "
            "Select only blocks that are alike, or pass what differs to each block as an array."
        )

    def _other_fields(self, first: KeyPath, other: KeyPath) -> Iterator[str]:
        """Describes the fields that differ between two blocks or their parts, each name once."""
        ours, theirs = (
            {frame.path[len(block) :]: frame for frame in self.modules if starts_with(frame.path, block)}
            for block in (first, other)
        )
        seen = set()
        for path in (path for path in ours if path in theirs):
            for name in (name for name in ours[path].fields if name not in seen):
                a, b = (plain(frames[path].fields.get(name)) for frames in (ours, theirs))
                if a != b:
                    seen.add(name)
                    yield f"{path_text((*path, name))} is {a} and {b}"


# After blocks are rolled the tree shows only the first. An edit that is made of that one is due in each.


def spread_programs(
    stack: CallStack, hit: Hit, names: Sequence[CallName], run: Sequence[KeyPath]
) -> tuple[ActiveProgram, ...]:
    """Returns the open programs, with what later edits do in the first block of a run made due in the others too.

    `names` are those of the holder's call, `run` has the blocks' paths below it, and `hit` is the `roll`.
    """
    later = {plan for _, plan in stack.after(hit)}
    places = (name.place for name in names)
    spread = (
        _Spread(program, later, family, [(*path, *block) for block in run])
        for program, (family, path) in zip(stack.open.programs[: hit.depth + 1], places)
    )
    return (*spread, *stack.open.programs[hit.depth + 1 :])


class _Spread(ActiveProgram):
    """A copy of a program in which the hits of `later` plans in the first of `blocks` are due in all of them."""

    def __init__(self, program: ActiveProgram, later: set[Plan], family: Hashable, blocks: Sequence[KeyPath]) -> None:
        vars(self).update(vars(program))
        self._program, self._later, self._family, self._blocks = program, later, family, blocks
        self.calls, self.equations = self._spread(program.calls), self._spread(program.equations)

    def path_of(self, held: Held) -> KeyPath:
        """Returns a weight's path, as if it were in the first block."""
        path = self._program.path_of(held)
        block = next((block for block in self._blocks if starts_with(path, block)), None)
        return path if block is None else (*self._blocks[0], *path[len(block) :])

    def _spread(self, table: dict[Hashable, list[Hit]]) -> dict[Hashable, list[Hit]]:
        """Returns a table of hits by name, with the later ones in the first block filed for each other block too."""
        spread = dict(table)
        for name, hits in table.items():
            later = [hit for hit in hits if hit.plan in self._later]
            if later and self._moved(name, self._blocks[1]) != name:
                for moved in (self._moved(name, block) for block in self._blocks[1:]):
                    spread[moved] = [*table.get(moved, ()), *later]
        return spread

    def _moved(self, name: Any, block: KeyPath) -> Any:
        """Translates a field of a `CallName`, or a part of one, from the first block to this block."""
        if isinstance(name, Anchor):
            return name._replace(name=self._moved(name.name, block))
        if type(name) is not tuple or (name and isinstance(name[0], Plan) and name[0] in self._later):
            return name  # what a later edit puts in is named after its one anchor
        parts, first = [self._moved(part, block) for part in name], self._blocks[0]
        # An instance is its family, path and type. A call is its caller, path, method and occurrence.
        has_path = len(name) == 4 or (len(name) == 3 and name[0] == self._family)
        if has_path and type(name[1]) is tuple and starts_with(name[1], first):
            parts[1] = (*block, *name[1][len(first) :])
        return tuple(parts)
