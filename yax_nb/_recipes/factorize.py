"""`factorize`: stores a kernel as two thin matrices.

This is the simplest form of weights. `Storing` hands it one `(fan_in, fan_out)` matrix at a time, whatever the layout.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from yax_nb._edit.records import Recipe, is_count
from yax_nb._errors import EditError
from yax_nb._kernels.storing import Storing


class _Factorize(Storing):
    label = "factorize"
    rank: int

    def encode(self, kernel: Any, key: Any) -> dict[str, Any]:
        if self.rank > min(kernel.shape):
            raise EditError(
                f"Its rank is at most {min(kernel.shape)}, so pass no more than that in place of {self.rank}."
            )
        u, values, v = jnp.linalg.svd(kernel.astype(jnp.promote_types(kernel.dtype, jnp.float32)), full_matrices=False)
        u, v = u[:, : self.rank], v[: self.rank]
        # The signs are the device's choice, and what a later edit stores must not depend on that.
        signs = jnp.sign(jnp.take_along_axis(u, jnp.abs(u).argmax(axis=0, keepdims=True), axis=0))[0]
        roots = signs * jnp.sqrt(values[: self.rank])  # shared out, so that both train at one pace
        return {"u": (u * roots).astype(kernel.dtype), "v": (roots[:, None] * v).astype(kernel.dtype)}

    def decode(self, stored: Any, fans: tuple[int, int]) -> Any:
        return jnp.matmul(stored["u"], stored["v"], precision=lax.Precision.HIGHEST)

    def product(self, x: Any, stored: Any) -> Any:
        return x @ stored["u"] @ stored["v"]


def factorize(rank: int) -> Recipe:
    """Stores the module's kernels as their truncated SVD, `kernel/u` and `kernel/v`, and makes two thin products.

    >>> thin = yax.sub("(//Dense)[1]", yax.factorize(2), mox)
    >>> jax.tree.map(jnp.shape, yax.migrate(thin, variables)["params"]["layers_0"]["kernel"])
    {'u': (4, 2), 'v': (2, 8)}
    """
    if not is_count(rank):
        raise EditError(f"`rank` is an int of at least 1, not {rank!r}.")
    return _Factorize(int(rank))
