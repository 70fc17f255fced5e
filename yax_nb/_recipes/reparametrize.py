"""`reparametrize`: a form of weights whose `encode`, `decode` and `product` are functions of the user's."""

from collections.abc import Callable
from typing import Any

import jax

from yax_nb._edit.records import Recipe
from yax_nb._errors import EditError
from yax_nb._kernels.storing import Storing


class _Reparametrize(Storing):
    label = "reparametrize"
    store: Callable[[jax.Array, jax.Array], Any]
    restore: Callable[[Any], jax.Array]
    product: Callable[[jax.Array, Any], jax.Array] | None = None

    @property
    def source(self) -> Callable[..., Any]:
        return self.product or self.restore

    def encode(self, kernel: jax.Array, key: Any) -> Any:
        return self.store(kernel, key)

    def decode(self, stored: Any, fans: tuple[int, int]) -> Any:
        return self.restore(stored)


def reparametrize(
    store: Callable[[jax.Array, jax.Array], Any],
    restore: Callable[[Any], jax.Array],
    *,
    product: Callable[[jax.Array, Any], jax.Array] | None = None,
) -> Recipe:
    """As `torch.nn.utils.parametrize`: stores each kernel of the module as the dict `store(kernel, key)`.

    `restore(stored)` gives the kernel back. Both see one `(fan_in, fan_out)` matrix, whatever the layout, and are
    traced by JAX. `product(x, stored)`, if given, computes `x @ restore(stored)` in a better way. If `store` returns
    one array like the kernel, the layout stays. `migrate` converts the weights, and `merge` restores them.

    >>> def store(kernel, key):
    ...     return {"sign": jnp.sign(kernel).astype(jnp.int8), "size": jnp.abs(kernel).mean(axis=0)}
    >>> binary = yax.sub("//Dense", yax.reparametrize(store, lambda s: s["sign"] * s["size"]), mox)
    >>> jax.tree.map(jnp.shape, yax.migrate(binary, variables)["params"]["layers_0"]["kernel"])
    {'sign': (4, 8), 'size': (8,)}
    """
    for name, fn in {"store": store, "restore": restore, "product": restore if product is None else product}.items():
        if not callable(fn):
            raise EditError(f"`{name}` is a function, not {type(fn).__name__}.")
    return _Reparametrize(store, restore, product)
