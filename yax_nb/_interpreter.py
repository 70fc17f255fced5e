"""Sets CPython up for work on a whole model, which calls deeply and keeps most of what it allocates."""

import functools
import gc
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# By default the collector would walk all that is alive, JAX and the notebook included, many times in one call.
_ALLOCATIONS_PER_COLLECTION = 100_000
_STACK_SLOTS = 33_000  # just over 256 kB, so that CPython takes a chunk of 512 kB


def _with_room(fn: Callable[..., T], args: Any, kwargs: Any) -> T:
    return fn(*args, **kwargs)


# Frames live in chunks of 16 kB, and each call across the end of one maps and unmaps the next: thousands of times
# in a trace. One oversized frame gets a chunk with room for all that follow.
_with_room.__code__ = _with_room.__code__.replace(co_stacksize=_STACK_SLOTS)


def deep_and_allocating(fn: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        thresholds = gc.get_threshold()
        if not 0 < thresholds[0] < _ALLOCATIONS_PER_COLLECTION:  # an outer call has seen to it, or the user has
            return _with_room(fn, args, kwargs)
        try:
            gc.set_threshold(_ALLOCATIONS_PER_COLLECTION, *thresholds[1:])
            return _with_room(fn, args, kwargs)
        finally:
            gc.set_threshold(*thresholds)

    return run
