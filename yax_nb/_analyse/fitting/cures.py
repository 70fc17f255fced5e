"""Tells which edit would lower the memory that a module takes. None of these changes the function or its weights.

They are guesses from shapes. A wrong one costs a compilation, since `fit` keeps only what lowers XLA's plan.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from yax_nb._query.selection import select
from yax_nb._tree.naming import IN_BLOCKS, kind_of
from yax_nb._tree.nodes import Expr, Mox, has_backward_pass, is_module, preorder, walk
from yax_nb._tree.primitives import PRODUCTS, VIEWS
from yax_nb._tree.reading import is_scope
from yax_nb._tree.symbols import shape_of

ATTENTION, LOSS, REMAT = "flash_attention", "chunk_loss", "remat"  # the cheapest first


class Cures:
    """Knows where a Mox has softmaxes, and which of its blocks could get a checkpoint."""

    def __init__(self, mox: Mox) -> None:
        self.mox = mox
        nodes = [node for node in preorder(mox.children, _unless_in_blocks) if node._setting.phase == "forward"]
        last = max((at for at, node in enumerate(nodes) if node.tag in PRODUCTS), default=0)
        # A softmax that a product follows is taken for an attention's, and one after the last product for the loss's.
        exps = ((at, node) for at, node in enumerate(nodes) if node.tag == "exp")
        self._softmaxes = {_extent(node): ATTENTION if at < last else LOSS for at, node in exps}
        found = {block: block._setting.transforms.count("remat") for block in _blocks(mox)}
        # The blocks in a checkpoint wait until no other is left.
        self.blocks = [block for block, depth in found.items() if depth == min(found.values())]

    def of(self, node: Expr) -> Iterator[str]:
        """Yields the names of the recipes that would lower the memory of this module itself, the cheapest first."""
        largest = max(
            (_extent(each) for each in _own(node) if each._is_primitive and each.tag not in VIEWS), default=(0, 0)
        )
        # The logits of the last position are often cut off before the softmax.
        for (size, columns), name in self._softmaxes.items():
            if columns == largest[1] and size <= largest[0] <= 2 * size:
                yield name
        # What a scan keeps of its blocks is stacked by the module around it.
        scanned = (each for each in _own(node) if "scan" in each._setting.transforms)
        if not set(self.blocks).isdisjoint((*node._ancestry, node, *scanned)):
            yield REMAT

    def query(self, blocks: Sequence[Expr]) -> str:
        """Returns a short query for the first few blocks, or for all."""
        every = " | ".join({f"//{kind_of(block)}": None for block in blocks})
        forward = f"({every})[@phase='forward']" if has_backward_pass(self.mox) else f"({every})"
        # Take the shortest query that selects exactly these blocks.
        for query in (every, forward, f"{forward}[position() <= {len(blocks)}]"):
            if all(kind_of(block).isidentifier() for block in blocks) and list(select(query, self.mox)) == list(blocks):
                return query
        return " | ".join(block.xpath for block in blocks)


def _unless_in_blocks(node: Expr) -> Sequence[Expr]:
    """Returns a node's children, or none if a rewrite already runs it in blocks."""
    return () if node.tag == "function_call" and node.name in IN_BLOCKS else node.children


def _own(call: Expr) -> Iterator[Expr]:
    """Yields the nodes in a call, down to the calls that it makes."""
    return preorder(call.children, lambda each: () if _is_call(each) else _unless_in_blocks(each))


def _is_call(node: Expr) -> bool:
    return is_module(node) or is_scope(node)


def _extent(node: Expr) -> tuple[int, int]:
    """Returns the size of a node's first result, and that of its last axis."""
    shape = shape_of(node.outputs[0].value) if node.outputs else ()
    return math.prod(shape), shape[-1] if shape else 1


def _blocks(parent: Expr) -> Iterator[Expr]:
    """Yields the outermost calls of a kind that is repeated, and that has no checkpoint yet."""
    calls = [node for node in _own(parent) if _is_call(node) and node._setting.phase == "forward"]
    runs: dict[str, int] = defaultdict(int)  # how often each family is called, with each iteration of a scan
    for call in calls:
        runs[_family(call)] += (call._setting.repeat or 1) // (parent._setting.repeat or 1)
    for call in calls:
        # A single layer keeps only its input, as a checkpoint would.
        is_deep = sum(node.tag in PRODUCTS for node in walk(call)) > 1
        if runs[_family(call)] > 1 and is_deep and not _has_checkpoint(call):
            yield call
        else:
            yield from _blocks(call)


def _family(call: Expr) -> str:
    """Returns what like blocks have in common. Scopes are often numbered, as `layer_3` is."""
    return re.sub(r"\d+", "", kind_of(call)) if is_scope(call) else kind_of(call)


def _has_checkpoint(call: Expr) -> bool:
    """Returns whether a `remat` is right around this call, or right around all that it does."""
    if call.parent and call.parent.tag == "remat":
        return True
    return [node.tag for node in call.children if node.children or node.tag in PRODUCTS] == ["remat"]
