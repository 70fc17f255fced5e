"""Decides what a graph shows: which nodes are opened as clusters, which are boxes, and which are drawn once.

The result is a tree of `DrawnPart`s. The small operations between two layers share one box, which we call glue. A run
of like blocks is drawn once, so a part inside it stands for several copies.
"""

import numbers
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

from yax_nb._errors import YaxError
from yax_nb._tree.dataflow import reached
from yax_nb._tree.naming import is_named_part, kind_of
from yax_nb._tree.nodes import Expr, ancestors_of, is_module, preorder, walk
from yax_nb._tree.primitives import CONTROL_FLOW
from yax_nb._tree.symbols import Symbol
from yax_nb._views.forms import is_decoding
from yax_nb._views.runs import Repetition, fold_runs

PAGE_BOXES = 20  # about what a page holds
MATCH_BOXES = 60  # how far a graph grows to show matches
MAX_BOXES = 400  # clusters included; beyond this the layout takes long and nobody can read it
MAX_GLUE = 6  # boxes between two layers; an optimiser would make one for each weight
FRAMED = CONTROL_FLOW | {"remat", "shard_map"}  # their bodies are drawn in a dashed frame


class Copy(NamedTuple):
    """One of the places that a part stands for. Only a folded run makes more than one."""

    nodes: tuple[Expr, ...]
    blocks: tuple[tuple["DrawnPart", int], ...] = ()  # for each run around it, which block this is


@dataclass(eq=False)
class DrawnPart:
    """A box or, once opened, a cluster: a node, a folded run, or the small operations between layers."""

    kind: Literal["node", "run", "glue", "input", "output"]
    copies: list[Copy] = field(default_factory=list)
    run: Repetition | None = None
    level: int = 0  # how many nodes are opened above it
    parts: "list[DrawnPart] | None" = None  # None for a box
    symbols: Sequence[Symbol] = ()  # of an input or an output

    @property
    def nodes(self) -> tuple[Expr, ...]:
        """The nodes of the first copy, which is the one that is drawn."""
        return self.copies[0].nodes


def walk_parts(part: DrawnPart) -> Iterator[DrawnPart]:
    return preorder([part], lambda each: each.parts or ())


def count_boxes(part: DrawnPart) -> int:
    return sum(inner.parts is None for inner in walk_parts(part))


class DrawingPlan:
    """The parts to draw, as the tree `top`.

    It opens `root` to `depth` or, without one, as far as a page allows. With `only`, it shows just those children.
    """

    def __init__(
        self, root: Expr, matches: Collection[Expr], depth: int | None, fold: bool, only: tuple[Expr, ...] = ()
    ) -> None:
        if depth is not None and (isinstance(depth, bool) or not isinstance(depth, numbers.Integral) or depth < 0):
            raise YaxError(f"`depth` is a number of levels, such as 2, or None to fill a page. Got {depth!r}.")
        self.matches, self.fold, self.only = frozenset(matches), fold, only
        self.above_matches = ancestors_of(self.matches)
        modules = [node for node in walk(root) if is_module(node) or is_named_part(node)]
        self.above_modules = ancestors_of(modules)
        module_levels = max((len(node._ancestry) - len(root._ancestry) for node in modules), default=0)
        # With at most one module there are no layers to tell the story, so the primitives do.
        self.detailed = bool(only) or len(modules) < 2 or (depth is not None and depth > module_levels)
        self.top = DrawnPart("node", [Copy((root,))])
        if only:
            self.top.parts = self._arrange([Copy(only)], 1)
            self._check_size(None)
        elif depth is None:
            self._fill_page()
        else:
            self._open_to(depth)

    def _open_to(self, depth: int) -> None:
        frontier = [self.top]
        for level in range(depth):
            opened = [
                part
                for part in frontier
                if _has_inside(part) and (self.detailed or level == 0 or self._holds_layers(part))
            ]
            if not opened:
                return
            for part in opened:
                part.parts = self._inside(part)
            frontier = [inner for part in opened for inner in walk_parts(part) if inner.parts is None]
            self._check_size(f"`depth={level}`" if level else "`depth=None`")

    def _fill_page(self) -> None:
        # A wrapper around a single node would make a graph of one box.
        part = self.top
        while _has_inside(part):
            part.parts = self._inside(part)
            if len(part.parts) != 1 or not (self.detailed or self._holds_layers(part.parts[0])):
                break
            part = part.parts[0]
        self._check_size(f"`depth={part.level}`" if part.level else None)
        self._open_while_fitting(self.above_modules, PAGE_BOXES)
        self._open_while_fitting(self.above_matches, MATCH_BOXES)

    def _open_while_fitting(self, wanted: Collection[Expr], budget: int) -> None:
        """Opens the `wanted` nodes level by level, as long as there are at most `budget` boxes.

        Parts of one kind open together. If they do not fit, the first stands for all, as in a paper's figure.
        """
        tried: set[DrawnPart] = set()
        while True:
            by_kind: dict[str, list[DrawnPart]] = defaultdict(list)
            for part in walk_parts(self.top):
                if part.parts is None and part not in tried and _has_inside(part):
                    is_body = _is_framed(part.nodes[0]) and wanted is self.above_modules
                    if is_body or any(copy.nodes[0] in wanted for copy in part.copies):
                        by_kind[kind_of(part.nodes[0])].append(part)
            if not by_kind:
                return
            for alike in sorted(by_kind.values(), key=_num_params, reverse=True):
                tried.update(alike)
                if not self._try_opening(alike, budget):
                    self._try_opening(alike[:1], budget)

    def _try_opening(self, parts: list[DrawnPart], budget: int) -> bool:
        """Opens the parts, closes them again if the graph gets too big, and returns whether they stay open."""
        before = count_boxes(self.top)
        for part in parts:
            part.parts = self._inside(part)
        fits = count_boxes(self.top) <= max(budget, before) and len(list(walk_parts(self.top))) <= MAX_BOXES
        if not fits:
            for part in parts:
                part.parts = None
        return fits

    def _check_size(self, shallower: str | None) -> None:
        """Refuses a graph with too many boxes. `shallower` is a `depth` argument to suggest."""
        size = len(list(walk_parts(self.top)))
        if size > MAX_BOXES:
            fixes = [None if self.fold else "`fold=True`", shallower, "`root=` with a query for one part"]
            raise YaxError(
                f"This graph would have at least {size:,} boxes, and the limit is {MAX_BOXES}. "
                f"Pass {' or '.join(filter(None, fixes))}. `show` and .html have room for the whole tree."
            )

    def _holds_layers(self, part: DrawnPart) -> bool:
        return part.kind == "node" and (part.nodes[0] in self.above_modules or _is_framed(part.nodes[0]))

    def _inside(self, part: DrawnPart) -> list[DrawnPart]:
        return self._arrange([Copy(copy.nodes[0].children, copy.blocks) for copy in part.copies], part.level + 1)

    def _arrange(self, copies: list[Copy], level: int) -> list[DrawnPart]:
        """Returns the parts for a row of siblings. The copies are alike, so the first decides for all."""
        siblings = copies[0].nodes
        position = {node: index for index, node in enumerate(siblings)}
        tags = Counter(node.tag for node in siblings)
        # Where functions far outnumber the modules, they count as glue too.
        crowded = tags["function_call"] > 2 * tags["module_call"] + PAGE_BOXES

        def copies_of(nodes: Sequence[Expr]) -> list[Copy]:
            return [Copy(tuple(copy.nodes[position[node]] for node in nodes), copy.blocks) for copy in copies]

        def is_glue(node: Expr) -> bool:
            twins = (copy.nodes[position[node]] for copy in copies)
            return (
                not self.detailed
                and (_is_small(node) or (crowded and node.tag == "function_call"))
                and not is_named_part(node)
                and node not in self.above_modules
                and not any(twin in self.matches or twin in self.above_matches for twin in twins)
            )

        def part_for(item: Expr | Repetition) -> DrawnPart:
            if not isinstance(item, Repetition):
                return DrawnPart("node", copies_of([item]), level=level)
            # The blocks of a run become further copies of its first block.
            run = DrawnPart("run", copies_of(item.nodes), item, level)
            blocks = [
                Copy(copy.nodes, (*copy.blocks, (run, index)))
                for index, block in enumerate(item.blocks)
                for copy in copies_of(block)
            ]
            run.parts = self._arrange(blocks, level)
            return run

        parts: list[DrawnPart] = []
        folded: Sequence[Expr | Repetition] = fold_runs(siblings) if self.fold else siblings
        for is_all_glue, items in groupby(folded, key=lambda item: all(map(is_glue, _nodes_of(item)))):
            if is_all_glue:
                glue = [node for item in items for node in _nodes_of(item)]
                parts += (DrawnPart("glue", copies_of(group), level=level) for group in _connected(glue))
            else:
                parts += map(part_for, items)
        return parts


def glue_around(node: Expr, matches: Collection[Expr]) -> tuple[Expr, ...]:
    """Returns the operations that share a box with `node` in a graph of the whole, or none if it has its own."""
    assert node.parent is not None
    plan = DrawingPlan(node._root, matches, 0, fold=True)
    boxes = (box for part in plan._arrange([Copy(node.parent.children)], 1) for box in walk_parts(part))
    groups = (copy.nodes for box in boxes if box.kind == "glue" for copy in box.copies)
    return next((nodes for nodes in groups if node in nodes and len(nodes) > 1), ())


def _nodes_of(item: Expr | Repetition) -> tuple[Expr, ...]:
    return item.nodes if isinstance(item, Repetition) else (item,)


def _is_small(node: Expr) -> bool:
    """Returns whether a node is a primitive, a helper method, or a function that is private or has no FLOPs."""
    if node.tag == "module_call":
        return not is_module(node)
    if node.tag == "function_call":
        return (node.name or "_").startswith("_") or node._costs.flops == 0
    return not _is_framed(node)


def _is_framed(node: Expr) -> bool:
    return node.tag in FRAMED and not is_decoding(node)


def _has_inside(part: DrawnPart) -> bool:
    return part.kind == "node" and bool(part.nodes[0].children) and not is_decoding(part.nodes[0])


def _num_params(parts: list[DrawnPart]) -> int:
    return sum(part.nodes[0]._costs.num_params * len(part.copies) for part in parts)


def _connected(nodes: list[Expr]) -> list[list[Expr]]:
    """Groups consecutive siblings by dataflow. No layer lies between them, so no group closes a cycle."""
    makers: dict[Symbol, Expr] = {}
    links: dict[Expr, list[Expr]] = defaultdict(list)
    for node in nodes:
        for maker in filter(None, map(makers.get, node.arguments)):
            links[node].append(maker)
            links[maker].append(node)
        makers.update(dict.fromkeys(node.outputs, node))
    groups, left = list[list[Expr]](), nodes
    while left and len(groups) < MAX_GLUE:
        group = reached(left[:1], links.__getitem__)
        groups.append([node for node in left if node in group])
        left = [node for node in left if node not in group]
    return [nodes] if left else groups
