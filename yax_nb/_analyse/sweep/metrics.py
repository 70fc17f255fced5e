"""What the metric of a sweep may return: a number, an array, or a dict of those."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from yax_nb._errors import YaxError
from yax_nb._frameworks.pytrees import Skeleton, is_array

# Arrays by their key, which is None unless the metric returns a dict. One element alone has no axes.
Measured = dict[str | None, Any]


class SweepValues(NamedTuple):
    """Holds the metric of the unedited model, and of each edit."""

    baseline: Measured
    values: Measured  # with a first axis over the rows
    changes: Measured  # likewise


def parts_of(value: Any) -> Measured:
    """Checks a metric's result, which may be traced, and returns its arrays by key."""
    is_dict = isinstance(value, Mapping)
    parts = OrderedDict(value if is_dict else {None: value})  # JAX would sort a plain dict
    if not parts or not all(map(_is_real, parts.values())) or (is_dict and not all(type(k) is str for k in parts)):
        raise YaxError(
            "`metric` must return a real number, an array of them, or a dict of those with strings as keys, but it "
            f"returns {Skeleton.of(value)}. Pick from the model's output, as in `lambda out: out[0].mean()`."
        )
    return OrderedDict((key, x.reshape(()) if is_array(x) and x.size == 1 else x) for key, x in parts.items())


def _is_real(value: Any) -> bool:
    if not is_array(value):
        return isinstance(value, int | float)
    return value.size > 0 and any(
        jax.dtypes.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)
    )


def measured(value: Any, like: Measured | None = None) -> Measured:
    """Returns a metric's result as NumPy's floats. It must have the form of `like`, which the metric gave before."""
    parts = {key: np.array(part, np.float64) for key, part in parts_of(value).items()}
    if like is not None and _shapes(parts) != _shapes(like):
        raise YaxError(
            f"`metric` must return the same keys and shapes each time. It gave {_shapes(like)} for the unedited "
            f"model, and then {_shapes(parts)}."
        )
    return parts


def _shapes(parts: Measured) -> Any:
    return parts[None].shape if None in parts else {key: part.shape for key, part in parts.items()}
