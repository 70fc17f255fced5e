"""Timing rivals in turn, and printing the ratio beside its target."""

import gc
import os
import time

import jax
import numpy as np

LAYERS = [int(count) for count in os.environ.get("YAX_BENCHMARK_LAYERS", "12,120,1200").split(",")]
REPORTED = {}  # each line that has been printed, and whether it met its target


def in_turn(*rivals, rounds=3, clock=time.process_time):
    """The typical time of each. The machine's speed drifts, so each is set against the first within a round."""
    times = np.zeros((rounds, len(rivals)))
    for number, row in enumerate(times):
        for index, rival in enumerate(rivals):
            gc.collect()
            start = clock()
            result = jax.block_until_ready(_deeper(rival, 37 * number % 150))
            row[index] = clock() - start
            del result
    return np.median(times / times[:, :1], axis=0) * np.median(times[:, 0])


def _deeper(fn, frames):
    """CPython maps and unmaps a piece of its stack whenever a call crosses its end. So the depth at which a trace
    starts can change its time by half, and each round starts at another."""
    return _deeper(fn, frames - 1) if frames else fn()


def rounds_for(layers):
    return 7 if layers <= 12 else 3 if layers <= 120 else 1


def report(what, ratio, at_most=None, at_least=None, detail=""):
    met = (at_most is None or ratio <= at_most) and (at_least is None or ratio >= at_least)
    target = " ".join(f"{sign} {bound:.3g}" for sign, bound in ((">=", at_least), ("<=", at_most)) if bound)
    REPORTED[f"{what:62} {ratio:7.3g}x  {target:8} {'' if met else 'MISSED':6} {detail}"] = met
    print([*REPORTED][-1], flush=True)


def fresh(fn):
    """JAX caches by the function's identity."""
    return lambda *args: fn(*args)
