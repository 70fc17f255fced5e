"""Proves which keys a fixed mask hides from which queries, so that those scores need not be computed.

With a causal mask, the early queries see only the early keys. The proof is by interval arithmetic (`_jaxpr/bounds.py`)
on the model's own mask. Where it fails, all keys are used, which is only slower.
"""

import itertools
from typing import Any

import jax
import numpy as np

from yax_nb._jaxpr import axes
from yax_nb._jaxpr.bounds import Bounds, bounds
from yax_nb._jaxpr.graph import Op
from yax_nb._rewrites.attention.finding import Attention
from yax_nb._rewrites.blocks.plan import BlockRows, Blocks
from yax_nb._rewrites.blocks.running import Stretch
from yax_nb._rewrites.ops import functions_of
from yax_nb._tree.primitives import IDENTITIES, LAYOUT

# These keep a weight of zero at zero. cuDNN leaves them out, and would not stop a gradient or reshard.
MOVES = LAYOUT | IDENTITIES | {"convert_element_type"}
_LARGEST = 1e5  # the products of queries and keys are taken to be smaller than this
_STRETCHES = 4  # each has a loop of its own to compile; with a causal mask they do 5/8 of the work


def softmax_steps(found: Attention) -> range | None:
    """Returns where `jax.nn.softmax` is in the attention's path. None for any other softmax, or for several."""
    own = [at for at, (op, _) in enumerate(found.path) if jax.nn.softmax in functions_of(op)]
    if not own or any(found.path[at][0].name == "select_n" for at in own) or found.after:
        return None
    is_single = [op.name for op in found.between].count("exp") == 1
    return range(own[0], own[-1] + 1) if is_single and len(own) == own[-1] + 1 - own[0] else None


class Scores:
    """Bounds the scores that go into an attention's softmax. Ranges of queries and of keys include both ends."""

    def __init__(self, blocks: Blocks, found: Attention, softmax: range) -> None:
        op, slot = found.path[softmax.start]
        self.rows: BlockRows = next(rows for rows in blocks.steps if rows.value is op.operands[slot])
        self.raw = found.first.results[0]  # the products of queries and keys, before any scale or mask
        self.queries = np.arange(blocks.job.length)  # the index of each
        self.keys = found.second.operands[found.weights_side].shape[found.key_axis]  # their number

    def within(self, queries: Bounds, keys: Bounds, largest: float = 0) -> Bounds:
        """Returns bounds on the scores, if the products are no larger than `largest`."""
        assert self.rows.axis is not None and self.rows.columns is not None
        indices = {self.rows.axis: queries, self.rows.columns: keys}
        return bounds(self.rows.value, indices, {self.raw: (-largest, largest)})


def stretches_of(blocks: Blocks, found: Attention, size: int) -> list[Stretch]:
    """Splits the queries into a few stretches, each with the keys that a fixed mask lets it see."""
    length, softmax = blocks.job.length, softmax_steps(found)
    if length < 2 * _STRETCHES * size or softmax is None or not _can_cut_keys(blocks, found, softmax):
        return [Stretch(range(length))]
    scores = Scores(blocks, found, softmax)
    # A query that sees no key attends to all of them alike, so each must be known to see one. Try the key at its own
    # position, counted from the start and from the end. Every query then has a score of at least `least`.
    own = [np.clip(scores.queries + offset, 0, scores.keys - 1) for offset in (0, scores.keys - length)]
    least: Any = np.maximum(*(scores.within((scores.queries,) * 2, (key, key), _LARGEST)[0] for key in own)).min()
    # For each stretch, find the tiles of keys whose scores may come near that, and keep all from first to last.
    starts = np.arange(0, scores.keys, size)
    tiles = starts, np.minimum(starts + size, scores.keys) - 1
    edges = [length * at // _STRETCHES // size * size for at in range(_STRETCHES)]
    stretches: list[Stretch] = []
    for first, stop in itertools.pairwise([*edges, length]):
        most = np.broadcast_to(scores.within((first, stop - 1), tiles, _LARGEST)[1], starts.shape)
        seen = np.flatnonzero(~(most < least - 1e3))  # the exponential of the others is exactly zero
        keys = range(starts[seen[0]], tiles[1][seen[-1]] + 1)
        columns = keys if len(keys) < scores.keys else None
        if stretches and stretches[-1].columns == columns:
            first = stretches.pop().rows.start  # neighbours with the same keys share a loop
        stretches.append(Stretch(range(first, stop), columns))
    return stretches


def _can_cut_keys(blocks: Blocks, found: Attention, softmax: range) -> bool:
    """Whether only the softmax and the second product combine keys, and a weight of zero stays zero."""
    if any(not op.is_identity and op.name not in MOVES for op, _ in found.path[softmax.stop :]):
        return False
    for rows, operands in blocks.steps.items():
        op = rows.value.maker
        assert op is not None
        if rows.columns is None:
            is_known = op is found.second or jax.nn.softmax in functions_of(op)
            if not is_known and any(operand.columns is not None for operand in operands):
                return False
        elif not axes.is_rowwise(op, rows.columns) or op.name == "dynamic_slice" or _starts_late(op, rows.columns):
            return False
    # Keys that are split over devices cannot be cut either.
    types = ((rows.value.aval.sharding.spec, rows.columns) for rows in (*blocks.steps, *blocks.leaves))
    return not any(columns is not None and spec[columns:][:1] not in ((), (None,)) for spec, columns in types)


def _starts_late(op: Op, axis: int) -> bool:
    """Whether the op is a slice that skips the first entries along this axis."""
    return op.name == "slice" and op.params["start_indices"][axis] > 0
