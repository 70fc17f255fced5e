"""A matrix product or a convolution, computed from the stored arrays and not from the decoded kernel.

A recipe's `product` takes rows and one matrix's arrays. `_dot` and `_conv` bring an equation's operand into that
shape, and the result back into the equation's.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from yax_nb._kernels.encoding import Encoding
from yax_nb._trace.forms.matrices import Matrices, unsharded

Product = Callable[[Any, Any], Any]
_FEW_ROWS = 256  # up to about here an H100 takes longer to read a kernel than to multiply by it


def through_product(eqn: Any, side: int, axes: tuple[int, ...], encoding: Encoding) -> Product | None:
    """Returns the equation as a function of its other operand and the stored arrays, by the recipe's `product`.

    Returns None if there is no such product, or if the equation uses the kernel another way. The kernel is operand
    `side`, and `axes` has the kernel's axis for each axis of that operand.
    """
    product, matrices = encoding.codec.product, encoding.matrices
    build = {"dot_general": _dot, "conv_general_dilated": _conv}.get(eqn.primitive.name)
    if not product or not build:
        return None
    compute = build(eqn.params, side, axes, matrices, matrices.each(product))
    if compute is None:
        return None
    dtype, result = eqn.invars[side].aval.dtype, eqn.outvars[0].aval

    def lowered(x: Any) -> Any:
        return x.astype(dtype) if x.dtype == matrices.dtype else x

    def run(x: Any, stored: Any) -> Any:
        stored = jax.tree.map(lowered, matrices.flatten(stored) if encoding.keeps_layout else stored)
        with _precision(eqn.params["precision"]):
            return compute(x, stored).astype(result.dtype)

    return lambda x, stored: unsharded(run, (x, stored), result.sharding)(x, stored)


def for_few_rows(eqn: Any, side: int, axes: tuple[int, ...], encoding: Encoding) -> Product | None:
    """As `through_product`, in a way that suits a GPU if the other operand has few rows. None if it has many.

    Reading the kernel is then all the work. In front of a product XLA would write the decoded kernel and read it back.
    """
    codec, matrices, result = encoding.codec, encoding.matrices, eqn.outvars[0].aval
    dtype, wide = eqn.invars[side].aval.dtype, jnp.promote_types(result.dtype, jnp.float32)
    if eqn.primitive is not lax.dot_general_p or encoding.keeps_layout or eqn.invars[1 - side].aval.dtype != dtype:
        return None
    rows = result.size // (math.prod(matrices.batch) * matrices.fans[1])

    def multiply_and_sum(x: Any, stored: Any) -> Any:  # XLA fuses any decoding into this
        kernel = codec.decode(stored, matrices.fans).astype(matrices.dtype).astype(dtype)
        return (x.astype(wide)[..., None] * kernel.astype(wide)).sum(-2)

    def scale_last(x: Any, stored: Any) -> Any:  # XLA fuses a bare conversion into a product
        return jnp.matmul(x, stored["q"].astype(dtype), preferred_element_type=wide) * stored["scale"].astype(wide)

    if codec.has_channel_scales and rows <= _FEW_ROWS:
        compute = _dot(eqn.params, side, axes, matrices, matrices.each(scale_last))
    else:
        compute = _dot(eqn.params, side, axes, matrices, matrices.each(multiply_and_sum)) if rows == 1 else None
    if compute is None:
        return None

    def run(x: Any, stored: Any) -> Any:
        with _precision(eqn.params["precision"]):
            return compute(x, stored).astype(result.dtype)

    return lambda x, stored: unsharded(run, (x, stored), result.sharding)(x, stored)


def _precision(asked: Any) -> AbstractContextManager[Any]:
    """Returns a context in which the recipe's own products get the precision of the one that they replace."""
    if asked is None:
        return nullcontext()
    if isinstance(asked, tuple):  # one for each operand, of which a default can hold only the higher
        asked = max(asked, key=lambda precision: precision.value)
    if isinstance(asked, lax.DotAlgorithm):  # it has no name
        return jax.default_matmul_precision("highest")
    is_preset = isinstance(asked, lax.DotAlgorithmPreset) and asked.name != "DEFAULT"
    return jax.default_matmul_precision(asked.name if is_preset else asked.name.lower())


def _dot(params: Any, side: int, axes: tuple[int, ...], matrices: Matrices, product: Product) -> Product | None:
    """Returns a `dot_general` as `product` computes it, or None if its axes do not fit the kernel's layout."""
    roles = matrices.roles
    # By axis of the kernel, the axis of `x` that it is paired with.
    contracted, batch = (
        {axes[ours]: theirs for ours, theirs in zip(pair[side], pair[1 - side])} for pair in params["dimension_numbers"]
    )
    if contracted.keys() != set(roles.contracted) or batch.keys() != set(roles.batch):
        return None

    def compute(x: Any, stored: Any) -> Any:
        # Lay `x` out as (*batch, *rows, fan_in), multiply, and then order the axes as `dot_general` does.
        rows = [axis for axis in range(x.ndim) if axis not in (*contracted.values(), *batch.values())]
        x = jnp.transpose(
            x, [*map(batch.__getitem__, roles.batch), *rows, *map(contracted.__getitem__, roles.contracted)]
        )
        leading = x.shape[: len(batch) + len(rows)]
        result = product(x.reshape(*leading, matrices.fans[0]), stored).reshape(*leading, *matrices.sizes(roles.free))
        of_x = list(range(len(batch), len(leading)))
        of_kernel = [len(leading) + roles.free.index(axis) for axis in axes if axis in roles.free]
        return jnp.transpose(
            result, [*map(roles.batch.index, batch), *(of_x + of_kernel if side else of_kernel + of_x)]
        )

    return compute


def _conv(params: Any, side: int, axes: tuple[int, ...], matrices: Matrices, product: Product) -> Product | None:
    """Returns a convolution as `product` of the input's patches, or None if it is grouped or has an unusual layout."""
    numbers = params["dimension_numbers"]
    free, *contracted = (axes[axis] for axis in numbers.rhs_spec)
    is_grouped = params["feature_group_count"] > 1 or params["batch_group_count"] > 1
    if not side or is_grouped or matrices.roles.free != (free,) or matrices.roles.batch:
        return None
    if list(numbers.rhs_spec[2:]) != sorted(numbers.rhs_spec[2:]):  # JAX's patches assume that order
        return None
    layout = {name: params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")}
    sizes, channel = matrices.sizes(contracted), numbers.out_spec[1]

    def compute(x: Any, stored: Any) -> Any:
        patches = lax.conv_general_dilated_patches(x, sizes[1:], dimension_numbers=numbers, **layout)
        patches = jnp.moveaxis(patches, channel, -1)
        rows = patches.shape[:-1]
        order = len(rows) + np.array([contracted.index(axis) for axis in matrices.roles.contracted])
        patches = patches.reshape(*rows, *sizes).transpose(*range(len(rows)), *order.tolist())
        return jnp.moveaxis(product(patches.reshape(*rows, matrices.fans[0]), stored), -1, channel)

    return compute
