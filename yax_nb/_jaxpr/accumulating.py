"""Lets a loop read an array in half precision, and sum its gradient in float32.

The gradient of an array that every step reads is a sum over the steps. In half precision that sum stalls once it is
large beside its terms. So the loop reads the narrow array, and its gradient goes to a float32 twin.
"""

from typing import Any

import jax
from jax.extend import core

from yax_nb._jaxpr import compat


@jax.custom_jvp
def with_gradient_to(array: Any, wide: Any) -> Any:
    """As `wide.astype(array.dtype)`, but `wide` is never read, and so takes no memory."""
    return array


with_gradient_to.defjvp(lambda xs, tangents: (with_gradient_to(*xs), tangents[1].astype(xs[0].dtype)))


def is_with_gradient_to(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a call of `with_gradient_to`, the only function with a derivative rule in this file."""
    return compat.has_custom_rule(eqn) and compat.bodies(eqn)[0].jaxpr.debug_info.func_filename == __file__
