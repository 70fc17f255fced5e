"""`remat`: puts a node under `jax.checkpoint`. Copy this file to start a new recipe."""

from collections.abc import Callable
from typing import Any

import jax

from yax_nb._edit.plan import Neutral
from yax_nb._edit.records import Recipe
from yax_nb._errors import EditError
from yax_nb._trace.running.actions import Around, Visit


class _Remat(Recipe, Around, Neutral):
    """Does the same at every match, and so is its own action."""

    label = "remat"
    policy: Callable[..., bool] | None = None

    def run(self, visit: Visit) -> Any:
        # The call may change state, which has to leave the checkpoint as a result. `finish` then applies it.
        isolated = visit.isolated()
        return isolated.finish(jax.checkpoint(lambda: isolated.run(), policy=self.policy)())


def remat(policy: Callable[..., bool] | None = None) -> Recipe:
    """As `jax.checkpoint`: the backward pass computes the node again instead of keeping its activations.

    >>> yax.query("//relu/@transforms", yax.sub("//Sequential", yax.remat(), mox))
    ('remat',)
    """
    if policy is not None and not callable(policy):
        raise EditError(f"`policy` is one of `jax.checkpoint_policies`, not {policy!r}.")
    return _Remat(policy)
