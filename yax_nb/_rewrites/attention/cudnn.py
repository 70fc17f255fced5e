"""An attention as a call of cuDNN's kernel, if that computes what the model does.

The kernel takes a scale, a causal window and a mask. We read these from the steps between the first product and the
softmax, and compute nothing that grows with the square of the length.
"""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from yax_nb._errors import EditError
from yax_nb._jaxpr import axes
from yax_nb._jaxpr.bounds import number
from yax_nb._jaxpr.graph import Op, Value
from yax_nb._rewrites.attention.finding import Attention, Step
from yax_nb._rewrites.attention.layout import (
    AttentionOutline,
    HeadLayout,
    back,
    head_parts,
    outline,
    pairs_heads_in_order,
)
from yax_nb._rewrites.attention.masks import MOVES, Scores, softmax_steps
from yax_nb._rewrites.blocks.plan import Blocks
from yax_nb._rewrites.blocks.running import Run, with_all_rows

_HIDDEN = -1e4  # a score this far below the others has no weight


class _Unfit(Exception):
    """Its text says why the kernel would compute something else."""


class _Mask(NamedTuple):
    """A step that hides keys, by choosing or adding a very low score."""

    step: int  # in the attention's path
    value: Value  # the operand that it comes in by
    fill: float  # the score of a hidden key
    is_added: bool  # it is a bias of zeros and `fill`, and no `where` on the scores


def prepare(blocks: Blocks, found: Attention, where: str) -> Run:
    """Returns a function from the plan's leaves to the attention's result."""

    def refusal(reason: object) -> EditError:
        return EditError(f"cuDNN cannot run the attention {where}: {reason}. Leave out `implementation`.")

    try:
        kernel = _CudnnCall(blocks, found)
    except _Unfit as reason:
        raise refusal(reason) from None

    def run(arrays: Sequence[Any]) -> list[Any]:
        try:
            return [kernel.run(arrays)]
        except (RuntimeError, NotImplementedError, ValueError, TypeError, AssertionError) as error:
            raise refusal(str(error).rstrip(".")) from error

    return run


class _CudnnCall:
    """Works out the kernel's arguments for one attention, or raises `_Unfit`."""

    def __init__(self, blocks: Blocks, found: Attention) -> None:
        if found.after:
            raise _Unfit("it divides by its sum only after the product with the values")
        if (softmax := softmax_steps(found)) is None:
            raise _Unfit("it has several softmaxes, or one that is written by hand or has `where`")
        # Take in no step before the products, and the transposes and reshapes after them.
        shape = outline(found, lambda _: False, lambda op: op.number > found.second.number)
        assert shape is not None
        self.blocks, self.found, self.shape, self.scores = blocks, found, shape, Scores(blocks, found, softmax)
        self.scale, masks = _scoring(found, softmax)
        if not _has_plain_heads(shape):
            raise _Unfit("its heads are not laid out as groups that share a key")
        # A mask is passed only if it hides more than a causal window does.
        self.is_causal, self.window, is_complete = _band(self.scores) if masks else (False, None, True)
        self.mask_layout = None if is_complete else self._mask_layout(masks, softmax)

    def _onward(self, step: int) -> list[Step]:
        """Returns the way from this step of the attention's path to its result."""
        return [*self.found.path[step:], (self.found.second, self.found.weights_side), *self.shape.tail]

    def _mask_layout(self, masks: Sequence[_Mask], softmax: range) -> HeadLayout:
        """Returns how to bring the scores into the order `(batch, query, head, key)`."""
        if len({mask.fill for mask in masks}) > 1 or (len(masks) > 1 and any(mask.is_added for mask in masks)):
            raise _Unfit("its masks give hidden keys different scores, which matters for a query that sees no key")
        for mask in masks:
            heads = (back(self._onward(mask.step + 1), part) for part in head_parts(self.shape))
            if any(part is None or _varies(mask.value, part.axis) for part in heads):
                raise _Unfit("its mask may differ between heads")
        value, result, way = self.scores.rows.value, self.shape.layouts[3], self._onward(softmax.start)
        batch, length = ([back(way, part) for part in parts] for parts in (result.batch, result.length))
        if None in (*batch, *length):
            raise _Unfit("its scores are reshaped in a way that the mask cannot follow")
        return HeadLayout(value.shape, batch, length, [axes.AxisPart.whole(value, self.scores.rows.columns or 0)])

    def run(self, arrays: Sequence[Any]) -> Any:
        """Calls the kernel on the plan's leaves. Returns what the second product gave, in its layout and dtype."""
        shape, leaves = self.shape, dict(zip(self.blocks.leaves, arrays))
        by_value = {rows.value: array for rows, array in leaves.items()}
        q, k, v = (
            layout.outward(by_value[op.operands[slot]]) for layout, ((op, slot),) in zip(shape.layouts, shape.ways)
        )
        options: dict[str, Any] = {"scale": self.scale, "is_causal": self.is_causal, "local_window_size": self.window}
        if self.mask_layout is None:
            out = jax.nn.dot_product_attention(q, k, v, **options, implementation="cudnn")
        else:
            # The model's own steps, run on products of zero, show which keys it hides.
            raw = next(rows for rows in self.blocks.steps if rows.value is self.scores.raw)
            zeros = jnp.zeros(raw.value.shape, raw.value.aval.dtype)
            scores = with_all_rows(self.blocks, leaves | {raw: zeros}, self.scores.rows)
            mask = self.mask_layout.outward(scores > _HIDDEN / 2)[:, :, 0]
            # A query that sees no key gets the mean of all values, as equal scores give. The kernel has no such rule.
            is_blind = ~mask.any(-1, keepdims=True)
            mask = (mask | is_blind)[:, None]
            out = jax.nn.dot_product_attention(q, k, v, mask=mask, **options, implementation="cudnn")
            mean = jnp.repeat(v.mean(1, keepdims=True), q.shape[2] // v.shape[2], axis=2)
            out = jnp.where(is_blind[..., None], mean, out)
        out = shape.layouts[3].inward(out).astype(self.found.result.aval.dtype)
        # The model's steps after the second product still run, so they are undone here.
        for op, _ in reversed(shape.tail):
            if op.name == "transpose":
                out = lax.transpose(out, np.argsort(op.params["permutation"]).tolist())
            else:
                out = lax.reshape(out, op.operands[0].shape)
        return out


def _has_plain_heads(shape: AttentionOutline) -> bool:
    """Whether the four layouts fit the kernel, in which each key head serves a group of neighbouring query heads."""
    queries, keys, values, result = (layout.shape for layout in shape.layouts)
    if queries[:3] != result[:3] or keys[:3] != values[:3] or keys[0] != result[0] or result[2] % keys[2]:
        return False
    return pairs_heads_in_order(shape)


def _scoring(found: Attention, softmax: range) -> tuple[float, list[_Mask]]:
    """Returns the scale and the masks, if the scores are nothing else."""
    scale, masks, scored = 1.0, list[_Mask](), {found.first, *found.between}
    for at, (op, slot) in enumerate(found.path):
        dtype = op.results[0].aval.dtype
        if op.name == "convert_element_type" and (not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2):
            raise _Unfit(f"it rounds to {dtype} between the products")
        if at in softmax or op.is_identity or op.name in MOVES:
            continue
        others = [value for value in op.operands if value.maker not in scored]  # all operands but the scores
        if at > softmax.start or len(others) != len(op.operands) - 1:
            raise _Unfit(f"it has no `{op.name}` between the products")
        if op.name in ("mul", "div") and others[0].is_uniform and not masks and (op.name == "mul" or not slot):
            scale *= float(number(others[0])) ** (1 if op.name == "mul" else -1)
        elif op.name == "select_n" and len(others) == 2 and (fill := _fill(others[1:])) is not None:
            masks.append(_Mask(at, others[0], fill, False))
        elif op.name == "add" and (fill := _fill(_choices(others[0]))) is not None:
            masks.append(_Mask(at, others[0], fill, True))
        else:
            raise _Unfit(
                "it takes no bias but a mask" if op.name == "add" else f"it has no `{op.name}` between the products"
            )
    return scale, masks


def _choices(value: Value) -> Sequence[Value]:
    """Returns what a `where` has chosen this value from, other than zero."""
    while value.maker and (value.maker.is_identity or value.maker.name in MOVES):
        value = value.maker.operands[0]
    cases = value.maker.operands[1:] if value.maker and value.maker.name == "select_n" else []
    return [case for case in cases if not case.is_uniform or number(case) != 0]


def _fill(values: Sequence[Value]) -> float | None:
    """Returns the one number that these are, if it hides a key."""
    if len(values) == 1 and values[0].is_uniform and (fill := float(number(values[0]))) <= 0.99 * _HIDDEN:
        return fill
    return None


def _band(scores: Scores) -> tuple[bool, tuple[int, int] | None, bool]:
    """Returns whether the mask is causal, its window, and whether it hides nothing else."""
    queries, last = scores.queries, scores.keys - 1

    def are_hidden(rows: Any, low: Any, high: Any) -> bool:
        return not len(rows) or bool(np.all(scores.within((rows, rows), (low, high))[1] < _HIDDEN / 2))

    def are_open(low: Any, high: Any) -> bool:
        return bool(np.all(low <= high) and np.all(scores.within((queries, queries), (low, high))[0] == 0))

    def hides_before(reach: int) -> bool:
        return are_hidden(queries[reach + 1 :], 0, queries[reach + 1 :] - reach - 1)

    # The mask is causal if each query's later keys are hidden. Its window is the least reach that hides all earlier.
    if not are_hidden(queries[:last], queries[:last] + 1, last):
        return False, None, are_open(0, last)
    reach = bisect.bisect_left(range(len(queries) - 1), True, key=hides_before)
    window = (reach, 0) if reach < len(queries) - 1 else None
    return True, window, are_open(np.maximum(queries - reach, 0), np.minimum(queries, last))


def _varies(value: Value, axis: int | None) -> bool:
    """Whether a value may differ along this axis."""
    if axis is None or value.is_uniform or value.shape[axis] == 1:
        return False
    op: Op | None = value.maker
    if op is None or not axes.is_rowwise(op, axis):
        return True
    if op.name == "iota":
        return op.params["dimension"] == axis
    return any(map(_varies, op.inputs, axes.carried(op, axis) or ()))
