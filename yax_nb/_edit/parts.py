"""What holds for every edit of a part of a node's output: `patch(at=)` and `sweep(over=)`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from yax_nb._errors import EditError
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import describe, shape_of


def common_shape(arrays: Sequence[Any], option: str, where: str) -> tuple[int, ...]:
    """In arrays of different shapes, one axis would mean different things."""
    shapes = set(map(shape_of, arrays))
    if len(shapes) != 1:
        raise EditError(
            f"`{option}` needs a result of one shape, and {where} returns "
            f"{', '.join(map(describe, arrays)) or 'no array'}. Select the node that makes the array you mean."
        )
    return shapes.pop()


def require_unmapped(node: Expr, option: str, example: str) -> None:
    """For axes that are counted from the front, where the tree shows axes that an edit does not see."""
    if "vmap" in node._setting.transforms:
        raise EditError(
            f"{node.xpath} runs under `vmap`, and an edit does not see the mapped axes that its `out_shape` shows. "
            f"Count the axes of `{option}` from the end, as in `{option}={example}`. For a mapped axis, select a "
            "node around the map."
        )


def where(is_edited: Any, new: Any, old: Any) -> Any:
    return jnp.where(broadcast_like(is_edited, old), broadcast_like(new, old), old)


def broadcast_like(value: Any, like: Any) -> Any:
    """To its shape, and to its sharding along explicit axes."""
    value, sharding = jnp.broadcast_to(value, like.shape), jax.typeof(like).sharding
    return jax.sharding.reshard(value, sharding) if any(sharding.spec) else replicated(value)


def replicated(value: Any) -> Any:
    sharding = jax.typeof(value).sharding
    return jax.sharding.reshard(value, sharding.update(spec=jax.P())) if any(sharding.spec) else value
