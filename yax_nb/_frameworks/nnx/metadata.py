"""The metadata of a variable that names its axes.

Flax has `out_sharding`, but a code base may keep the same names, or others, under keys of its own, and check each
against the array's rank. So an entry is known by its value: a name, or None, for each axis.
"""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

Names = tuple[Any, ...]


def _is_name(entry: Any) -> bool:
    return entry is None or isinstance(entry, str) or (isinstance(entry, tuple | list) and all(map(_is_name, entry)))


def axis_names(variable: Any, gained: int = 0) -> dict[str, Names]:
    """Returns the entries that name axes, by key. The array has `gained` so many axes since they were written.

    A sharding may leave out the last axes, and any other entry must have all.
    """
    found, rank = {}, getattr(variable.get_raw_value(), "ndim", 0) - gained
    for key, value in variable.get_metadata().items():
        value = value.spec if isinstance(value, jax.NamedSharding) else value
        if isinstance(value, tuple | list | jax.P) and len(value) and not key.endswith("rules"):
            is_sharding = isinstance(value, jax.P) or "sharding" in key or key.endswith("axes")
            if all(map(_is_name, value)) and (is_sharding or len(value) == rank):
                found[key] = tuple(value)
    return found


def renamed(variable: Any, fn: Callable[[Names], Names], gained: int) -> Any:
    """Returns the variable with what `fn` makes of each entry that names axes, in the type that this had.

    It is a new one, since `set_metadata` would write an older key's names under Flax's present key.
    """
    metadata = dict(variable.get_metadata())
    for key, names in axis_names(variable, gained).items():
        old, new = metadata[key], fn(names)
        if isinstance(old, jax.NamedSharding):
            metadata[key] = old.update(spec=jax.P(*new))
        else:
            metadata[key] = jax.P(*new) if isinstance(old, jax.P) else type(old)(new)
    return type(variable).from_metadata(variable.get_raw_value(), metadata)


def adapter_like(kernel: Any, array: Any) -> Any:
    """Returns an adapter's variable with its kernel's metadata, such as how it is stacked, but without its hooks."""
    own = {key: x for key, x in kernel.get_metadata().items() if not key.startswith("on_") and key != "unfrozen"}
    return nnx.LoRAParam.from_metadata(array, own)
