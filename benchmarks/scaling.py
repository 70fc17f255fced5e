"""How the time and the memory of each step grow with the model's depth."""

import gc
import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import yax_nb as yax
from benchmarks import models
from benchmarks.timing import LAYERS, report, rounds_for


def measure(layers):
    """For each step, its time and the number of Python memory blocks that it keeps."""
    model, variables, x = models.linen(layers)
    made, costs = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        steps = {
            "trace": lambda: yax.make_mox(model.apply)(variables, x),
            "query": lambda: yax.query("//Dense[@features > 16]", made["trace"]),
            "table": lambda: yax.table("//module_call", made["trace"]),
            "edit": lambda: yax.sub("//Dense", yax.lora(8), made["trace"]),
            "widget": lambda: yax.show(made["trace"]),
            "export": lambda: yax.export(made["trace"], Path(folder, "model.svg")),
        }
        for name, step in steps.items():
            gc.collect()
            blocks, start = sys.getallocatedblocks(), time.process_time()
            made[name] = step()
            seconds = time.process_time() - start
            gc.collect()
            costs[name] = seconds, max(sys.getallocatedblocks() - blocks, 1)
    made["widget"].close()
    return costs


def mean_costs(layers):
    """Not the least: one long run could not match the luck of the best short one."""
    runs = [measure(layers) for _ in range(rounds_for(layers) + 1)]
    return {name: np.mean([run[name] for run in runs], axis=0) for name in runs[0]}


if __name__ == "__main__":
    measure(3)  # imports
    costs = {layers: mean_costs(layers) for layers in LAYERS}
    for small, large in itertools.pairwise(LAYERS):
        for name, (seconds, blocks) in costs[large].items():
            limit, what = 1.2 * large / small, f"{name}, {large} / {small} layers"
            report(f"{what}: time", seconds / costs[small][name][0], limit, detail=f"{seconds:.2f} s")
            report(f"{what}: memory", blocks / costs[small][name][1], limit, detail=f"{blocks:,.0f} blocks")
