"""`lora`."""

from collections.abc import Sequence

from yax_nb._edit.records import Recipe
from yax_nb._recipes.lora.adapted import LoRA
from yax_nb._recipes.lora.choosing import Adapting, checked


class _Lora(Adapting):
    label, kind = "lora", LoRA


def lora(rank: int, alpha: float | None = None, *, kernels: str | Sequence[str] | None = None) -> Recipe:
    """Adds `alpha / rank * x A B` to each product of the module with a kernel. `alpha` defaults to `rank`.

    `migrate` makes the new weights, `<path>/lora/a` and `<path>/lora/b`. `b` starts at zero. `kernels` names some of
    a module's several, by any part of their paths in it.

    >>> tuned = yax.sub("//Dense", yax.lora(2, alpha=4), mox)
    >>> jax.tree.map(jnp.shape, yax.migrate(tuned, variables)["params"]["layers_0"]["lora"])
    {'a': (4, 2), 'b': (2, 8)}
    """
    return _Lora(*checked(rank, alpha, kernels))
