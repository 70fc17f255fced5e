"""`nf4`: four bits a value, on levels that suit normally distributed weights (Dettmers et al. 2023, "QLoRA").

Two codes share a byte, and each group of inputs of an output channel shares a scale.
"""

from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._edit.records import Recipe, is_count
from yax_nb._errors import EditError
from yax_nb._kernels.storing import Storing


def _levels() -> np.ndarray:
    """Returns evenly spaced quantiles of the normal distribution, scaled to [-1, 1]: seven below zero, eight above."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (np.vectorize(NormalDist().inv_cdf)(np.linspace(0.5, outermost, n)) for n in (8, 9))
    return (np.concatenate([-below[:0:-1], above]) / above[-1]).astype(np.float32)


_LEVELS = _levels()
_MIDPOINTS = (_LEVELS[1:] + _LEVELS[:-1]) / 2
# The scales that are tried, as multiples of a group's largest magnitude. Plain NF4 always takes the first. A smaller
# one clips that value to serve the others better, and a negative one gives the finer side to the negative values.
_CANDIDATES = np.array([1, -1, 0.95, -0.95, 0.9, -0.9, 0.85, -0.85, 1.05, -1.05], np.float32)
_SHIFTS = np.array([[0], [4]], np.uint8)  # an even input is in the low half of a byte, and the next in the high


def _nearest(values: jax.Array, table: np.ndarray) -> jax.Array:
    """Returns the entry of `table` for the nearest level. XLA fuses these selects, where a search would be a loop."""
    found = jnp.full(values.shape, table[0])
    for midpoint, entry in zip(_MIDPOINTS, table[1:]):
        found = jnp.where(values > midpoint, entry, found)
    return found


def _in_groups(matrix: jax.Array, group: int) -> jax.Array:
    """Returns the matrix in the shape `(groups, group, outputs)`. Zeros fill the last group."""
    return jnp.pad(matrix, ((0, -len(matrix) % group), (0, 0))).reshape(-1, group, matrix.shape[1])


class _Nf4(Storing):
    label = "nf4"
    group: int = 64

    def encode(self, kernel: jax.Array, key: Any) -> dict[str, jax.Array]:
        groups = _in_groups(kernel.astype(jnp.float32), min(self.group, len(kernel)))
        largest = jnp.abs(groups).max(axis=1, keepdims=True)
        unit = groups / jnp.where(largest == 0, 1, largest)

        def error(factor: jax.Array) -> jax.Array:
            """Returns each group's squared error with this scale, or infinity if the scale overflows the dtype."""
            squares = jnp.square(factor * _nearest(unit * (1 / factor), _LEVELS) - unit).sum(axis=1, keepdims=True)
            return jnp.where(jnp.abs(factor) * largest > float(jnp.finfo(kernel.dtype).max), jnp.inf, squares)

        best = jnp.asarray(_CANDIDATES)[jax.lax.map(error, _CANDIDATES).argmin(axis=0)]
        codes = _nearest(unit / best, np.arange(16, dtype=np.uint8)).reshape(-1, kernel.shape[1])
        pairs = _in_groups(codes[: len(kernel)], 2)
        return {"codes": pairs[:, 0] | (pairs[:, 1] << 4), "scale": (best * largest)[:, 0]}

    def decode(self, stored: Any, fans: tuple[int, int]) -> jax.Array:
        fan_in, fan_out = fans
        codes = ((stored["codes"][:, None] >> _SHIFTS) & 15).reshape(-1, fan_out)[:fan_in]
        levels = jnp.asarray(_LEVELS, stored["scale"].dtype).at[codes].get(mode="promise_in_bounds")
        return (_in_groups(levels, min(self.group, fan_in)) * stored["scale"][:, None]).reshape(-1, fan_out)[:fan_in]


def nf4(group: int = 64) -> Recipe:
    """Stores the module's kernels as `kernel/codes`, with 4 bits a value on the NormalFloat levels, and `kernel/scale`.

    Each `group` inputs of an output channel share a scale, which is the one of ten with the least error. It takes as
    many bytes as `quantize(4, group)`, and loses less. `lora` on top is QLoRA.

    >>> small = yax.sub("//Dense", yax.nf4(), mox)
    >>> weights = yax.migrate(small, variables)
    >>> weights["params"]["layers_0"]["kernel"]["codes"].shape, small(weights, x).shape
    ((2, 8), (3, 2))
    """
    if not is_count(group):
        raise EditError(f"`group` is the number of inputs that share a scale, such as 64, not {group!r}.")
    return _Nf4(int(group))
