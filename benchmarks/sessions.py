"""Whether a long session grows: rounds of trace, edit, run and show, each with new weights."""

import gc

import jax
import psutil

import yax_nb as yax
from benchmarks import models
from benchmarks.timing import report

ROUNDS, WARM_UP = 200, 20


def one_round():
    model, variables, x = models.linen(2, real=True)
    edited = yax.sub("//Dense", yax.lora(2), yax.make_mox(model.apply)(variables, x))
    edited(yax.migrate(edited, variables), x)
    yax.show(edited).close()


def footprint(rounds):
    for _ in range(rounds):
        one_round()
    gc.collect()
    return psutil.Process().memory_info().rss, len(jax.live_arrays())


if __name__ == "__main__":
    (memory, arrays), (later_memory, later_arrays) = footprint(WARM_UP), footprint(ROUNDS)
    detail = f"{(later_memory - memory) / 1e6:+.0f} MB, {later_arrays - arrays:+} live arrays"
    report(f"memory after {ROUNDS} more rounds / after {WARM_UP}", later_memory / memory, 1.05, detail=detail)
