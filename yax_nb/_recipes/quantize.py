"""`quantize`: stores a kernel as signed integers, with scales.

The largest magnitude of a group becomes the largest integer, and zero stays zero. With 4 bits, two values share a byte.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from yax_nb._edit.records import Recipe, is_count
from yax_nb._errors import EditError
from yax_nb._kernels.storing import Storing
from yax_nb._trace.forms.form import Kernel

_SHIFTS = np.array([[4], [0]], np.int8)  # an even input is in the low half of a byte, and the next in the high


class _Quantize(Storing):
    label = "quantize"
    bits: int = 8
    group: int | None = None

    @property
    def has_channel_scales(self) -> bool:
        return self.bits == 8 and self.group is None

    def encode(self, kernel: Any, key: Any) -> dict[str, Any]:
        fan_in, fan_out = kernel.shape
        if self.group and fan_in % self.group:
            raise EditError(f"`group={self.group}` does not divide the inputs.")
        groups = kernel.astype(jnp.float32).reshape(-1, self.group or fan_in, fan_out)
        most = 2 ** (self.bits - 1) - 1
        scale = jnp.abs(groups).max(axis=1, keepdims=True) / most
        q = jnp.round(groups / jnp.where(scale == 0, 1, scale)).clip(-most, most).astype(jnp.int8).reshape(kernel.shape)
        if self.bits == 4:
            pairs = jnp.pad(q, ((0, fan_in % 2), (0, 0))).reshape(-1, 2, fan_out)
            q = (pairs[:, 0] & 15) | (pairs[:, 1] << 4)
        return {"q": q, "scale": scale[:, 0] if self.group else scale[0, 0]}

    def advice(self, kernels: Sequence[Kernel]) -> str:
        """Suggests the largest group, up to the one that was asked for, that divides the inputs of all kernels."""
        common = math.gcd(*(kernel.matrices.fans[0] for kernel in kernels))
        fitting = max(size for size in range(1, min(self.group or 1, common) + 1) if common % size == 0)
        return f" Pass `group={fitting}`, which fits all the selected kernels, or leave it out."

    def decode(self, stored: Any, fans: tuple[int, int]) -> Any:
        q, scale = stored["q"], stored["scale"].reshape(-1, 1, fans[1])
        if self.bits == 4:
            # Each half moves to the top of its byte, so that the shift back extends its sign.
            q = ((q[:, None] << _SHIFTS) >> 4).reshape(-1, fans[1])[: fans[0]]
        return (q.astype(scale.dtype).reshape(len(scale), -1, fans[1]) * scale).reshape(fans)


def quantize(bits: int = 8, group: int | None = None) -> Recipe:
    """Stores the module's kernels as `kernel/q`, with 8 or 4 bits a value, and `kernel/scale`.

    There is a scale for each output channel, or for each `group` inputs of it. `lora` on top is QLoRA.

    >>> small = yax.sub("//Dense", yax.quantize(4), mox)
    >>> weights = yax.migrate(small, variables)
    >>> weights["params"]["layers_0"]["kernel"]["q"].shape, small(weights, x).shape
    ((2, 8), (3, 2))
    """
    if not is_count(bits) or bits not in (4, 8):
        raise EditError(f"`bits` is 8 or 4, not {bits!r}. `fake_quantize(bits)` shows what other widths would give.")
    if group is not None and not is_count(group):
        raise EditError(f"`group` is a number of inputs such as 64, or None for all, not {group!r}.")
    return _Quantize(int(bits), None if group is None else int(group))
