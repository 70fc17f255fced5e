"""An attention as a call of cuDNN's kernel, if that computes exactly what the model does."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from yax_nb._errors import EditError
from yax_nb._frameworks.pytrees import is_tracer
from yax_nb._jaxpr import axes
from yax_nb._jaxpr.graph import Op, Value
from yax_nb._rewrites.attention.blocks import Blocks, bind
from yax_nb._rewrites.attention.finding import Attention
from yax_nb._rewrites.attention.layout import Layout, Outline, outline
from yax_nb._rewrites.ops import functions_of
from yax_nb._tree.dataflow import reached
from yax_nb._tree.primitives import IDENTITIES, LAYOUT

# The kernel leaves these out. It would not stop a gradient or reshard, so the rest of `SAME_LAYOUT` is refused.
_MOVES = LAYOUT | IDENTITIES | {"convert_element_type"}
_HIDDEN = -1e4  # a score this far below the others has no weight


def prepare(blocks: Blocks, where: str) -> tuple[Callable[..., list[Any]], Callable[[Sequence[Any]], Any]]:
    """As `blocks.arrays` and `blocks.run`."""

    def refusal(reason: object) -> EditError:
        return EditError(f"cuDNN cannot run the attention {where}: {reason}. Leave out `implementation`.")

    found = blocks.attention
    if found.after:
        raise refusal("it divides by its sum only after the product with the values")
    shape = outline(found, lambda _: False, lambda op: op.number > found.second.number)
    assert shape is not None
    operands = [op.operands[slot] for ((op, slot),) in shape.ways]
    if isinstance(scoring := _scoring(found, shape), str):
        raise refusal(scoring)
    scale, is_causal = scoring

    def arrays(read: Callable[[Value], Any]) -> list[Any]:
        leaves = dict(zip((rows.value for rows in blocks.leaves), blocks.arrays(read)))
        return [leaves[value] for value in operands]

    def run(arrays: Sequence[Any]) -> Any:
        q, k, v = (layout.outward(array) for layout, array in zip(shape.layouts, arrays))
        try:
            out = jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=is_causal, implementation="cudnn")
        except (RuntimeError, NotImplementedError, ValueError, TypeError, AssertionError) as error:
            raise refusal(str(error).rstrip(".")) from error
        out = shape.layouts[3].inward(out).astype(found.result.aval.dtype)
        for op, _ in reversed(shape.tail):
            is_transposed = op.name == "transpose"
            order = is_transposed and sorted(range(out.ndim), key=op.params["permutation"].__getitem__)
            out = lax.transpose(out, order) if order else lax.reshape(out, op.operands[0].shape)
        return out

    if not _has_plain_heads(shape):
        raise refusal("its heads are not laid out as groups that share a key")
    return arrays, run


def _has_plain_heads(shape: Outline) -> bool:
    """Whether the standard attention of the standard layouts pairs the same heads, tried on one number for each."""
    layouts = shape.layouts
    batch, _, heads, _ = layouts[3].shape
    if layouts[0].shape[:3] != layouts[3].shape[:3] or layouts[1].shape[:3] != layouts[2].shape[:3]:
        return False
    if layouts[1].shape[0] != batch or heads % layouts[1].shape[2]:
        return False

    def numbered(layout: Layout) -> Any:
        numbers = jnp.arange(layout.shape[0] * layout.shape[2], dtype=jnp.int32).reshape(layout.shape[0], 1, -1, 1)
        return jnp.broadcast_to(numbers, layout.shape)

    def arrives(way: Sequence[tuple[Op, int]], layout: Layout) -> Any:
        array = layout.inward(numbered(layout))
        for op, slot in way:
            array = _spread(op, slot, array)
        wanted = jnp.repeat(numbered(layout)[:, :1, :, :1], heads // layout.shape[2], axis=2)
        return jnp.all(layouts[3].outward(array) == wanted)

    with jax.ensure_compile_time_eval():
        return all(jax.jit(lambda: [arrives(way, layout) for way, layout in zip(shape.whole_ways, layouts)])())


def _spread(op: Op, slot: int, array: Any) -> Any:
    """Moves numbers as the op moves that input. They are the same along any axis that it sums."""
    if op.name in LAYOUT:
        return bind(op, [array])[0]
    shape = op.results[0].shape
    along = [(at, inner) for at in range(len(shape)) if (inner := (axes.carried(op, at) or ())[slot]) is not None]
    kept = sorted(inner for _, inner in along)
    array = array[tuple(slice(None) if at in kept else 0 for at in range(array.ndim))]
    array = lax.transpose(array, [kept.index(inner) for _, inner in along])
    return lax.broadcast_in_dim(array, shape, [at for at, _ in along])


def _scoring(found: Attention, shape: Outline) -> tuple[float, bool] | str:
    """The scale and whether it is causal, or why the score function is more than that."""
    raw = found.first.results[0]
    own = [at for at, (op, _) in enumerate(found.path) if jax.nn.softmax in functions_of(op)]
    if not own or any(found.path[at][0].name == "select_n" for at in own):
        return "its softmax is written by hand, or has `where`"
    start, steps = own[0], [op.name for op in found.between]
    if steps.count("exp") > 1 or own != list(range(start, start + len(own))):
        return "it has several softmaxes"
    for dtype in {op.results[0].aval.dtype for op in found.between if op.name == "convert_element_type"}:
        if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
            return f"it rounds to {dtype} between the products"
    scores = found.path[start][0].operands[found.path[start][1]]
    for op, slot in (*found.path[:start], *found.path[own[-1] + 1 :]):
        is_before = op.number < found.softmax.number
        is_affine = op.name in ("add", "sub", "mul", "select_n") or (op.name == "div" and not slot)
        is_alone = sum(each.maker in found.between or each is raw for each in op.inputs) == 1
        if not (op.is_identity or op.name in _MOVES or (is_before and is_affine and is_alone)):
            return f"it has no `{op.name}` between the products"
    needed = reached([scores], lambda value: value.maker.inputs if value.maker and value is not raw else ())
    for value in needed - {raw}:
        if is_tracer(value.const) or (value.const is None and (not value.maker or value.maker.is_control)):
            return "its mask or bias depends on arguments, and the kernel would need it whole"
    ops = sorted({value.maker for value in needed - {raw} if value.maker}, key=lambda op: op.number)

    def scored(level: float) -> Any:
        known = {value: value.const for value in needed} | {raw: jnp.full(raw.shape, level, raw.aval.dtype)}
        for op in ops:
            known.update(zip(op.results, bind(op, [known[value] for value in op.inputs])))
        return known[scores].astype(jnp.float32)

    def positions(way: Sequence[tuple[Op, int]], layout: Layout) -> Any:
        array = layout.inward(lax.broadcasted_iota(jnp.int32, layout.shape, 1))
        for op, slot in (*way, *found.path[:start]):
            array = _spread(op, slot, array)
        return array

    def measure() -> tuple[Any, Any, Any]:
        zero, one = scored(0), scored(1)
        scale = one.ravel()[0]
        is_open, is_hidden = (zero == 0) & (one == scale), (zero <= _HIDDEN) & (one <= _HIDDEN)
        query, key = map(positions, shape.ways[:2], shape.layouts)
        return scale, jnp.all(is_open), jnp.all(jnp.where(query >= key, is_open, is_hidden))

    with jax.ensure_compile_time_eval():
        scale, is_open, is_causal = jax.jit(measure)()
    return (float(scale), not is_open) if is_open or is_causal else "its mask or bias is more than causal"
