"""`prune`: zeroes the smallest values of a kernel.

No mask is stored. The zeros themselves say what is pruned, so the weights keep their layout.
"""

import numbers
import re
from typing import Any

import jax.numpy as jnp
from jax import lax

from yax_nb._edit.records import Recipe
from yax_nb._errors import EditError
from yax_nb._kernels.storing import Storing


class _Prune(Storing):
    label, can_repeat = "prune", True
    amount: float | str

    def encode(self, kernel: Any, key: Any) -> Any:
        return self.decode(kernel, kernel.shape)

    def decode(self, stored: Any, fans: tuple[int, int]) -> Any:
        """Masks the kernel, so that a zero gets no gradient and stays zero. One with too few zeros is pruned again."""
        if isinstance(self.amount, str):
            kept, size = map(int, self.amount.split(":"))
            if fans[0] % size:
                raise EditError(f'"{self.amount}" needs a multiple of {size} inputs. Prune this one by a fraction.')
        else:
            kept, size = stored.size - round(self.amount * stored.size), stored.size
        # Along axis 1, `kept` of `size` values stay: of each run of inputs for a pattern, or else of the whole kernel.
        groups = lax.stop_gradient(stored).reshape(
            (-1, size, fans[1]) if isinstance(self.amount, str) else (1, size, 1)
        )
        nonzero = groups != 0

        def largest() -> Any:
            """Returns the mask of the largest values. Sorting their order once more gives the rank of each."""
            places = lax.broadcasted_iota(jnp.int32, groups.shape, 1)
            order = lax.sort_key_val(lax.abs(groups), places, 1)[1]
            return nonzero & (lax.sort_key_val(order, places, 1)[1] >= size - kept)

        # Sorting is dear, and after `migrate` the zeros tell what it would.
        mask = lax.cond(nonzero.sum(axis=1).max() <= kept, lambda: nonzero, largest)
        return lax.select(mask.reshape(fans), stored, jnp.zeros_like(stored))


def prune(amount: float | str) -> Recipe:
    """Zeroes that fraction of each kernel, the smallest values first. `"2:4"` keeps two of every four inputs.

    The layout stays. The zeros get no gradient, so they stay zero in training.

    >>> sparse = yax.sub("//Dense", yax.prune(0.75), mox)
    >>> int(jnp.count_nonzero(yax.migrate(sparse, variables)["params"]["layers_0"]["kernel"]))
    8
    """
    pattern = re.fullmatch(r"\s*(\d{1,3})\s*:\s*(\d{1,3})\s*", amount) if isinstance(amount, str) else None
    if pattern and 0 < int(pattern[1]) <= int(pattern[2]):
        return _Prune(f"{int(pattern[1])}:{int(pattern[2])}")
    if not isinstance(amount, numbers.Real) or isinstance(amount, bool) or not 0 <= amount < 1:
        raise EditError(f'`amount` is a fraction from 0 to below 1, or a pattern such as "2:4", not {amount!r}.')
    return _Prune(float(amount))
