"""Timing rivals in turn, and printing the ratio beside its target."""

import gc
import os
import time

import jax

LAYERS = [int(count) for count in os.environ.get("YAX_BENCHMARK_LAYERS", "12,120,1200").split(",")]


def best(*rivals, rounds=3, clock=time.process_time):
    """The least time of each. They take turns, so that a busy moment of the machine meets them all."""
    times = [float("inf")] * len(rivals)
    for _ in range(rounds):
        for index, rival in enumerate(rivals):
            gc.collect()
            start = clock()
            result = jax.block_until_ready(rival())
            times[index] = min(times[index], clock() - start)
            del result
    return times


def rounds_for(layers):
    return 7 if layers <= 12 else 3 if layers <= 120 else 1


def report(what, ratio, at_most=None, at_least=None, detail=""):
    met = (at_most is None or ratio <= at_most) and (at_least is None or ratio >= at_least)
    target = f"<= {at_most}" if at_most else f">= {at_least}" if at_least else ""
    print(f"{what:58} {ratio:6.2f}x  {target:8} {'' if met else 'MISSED':6} {detail}", flush=True)


def fresh(fn):
    """JAX caches by the function's identity."""
    return lambda *args: fn(*args)
