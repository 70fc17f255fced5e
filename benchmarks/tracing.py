"""Tracing, staging and calling a Mox, against JAX and Flax on their own."""

import os
import subprocess
import sys
import tempfile
import time

import flax.linen as nn
import jax

import yax_nb as yax
from benchmarks import models
from benchmarks.timing import LAYERS, fresh, in_turn, report, rounds_for


def at_depth(layers):
    model, variables, x = models.linen(layers, real=True)
    rounds = rounds_for(layers)
    plain, ours = in_turn(
        lambda: jax.make_jaxpr(fresh(model.apply))(variables, x),
        lambda: yax.make_mox(model.apply)(variables, x),
        rounds=rounds,
    )
    report(f"{layers} layers: make_mox / make_jaxpr", ours / plain, 1.0, detail=f"{ours:.2f} s")
    mox = yax.make_mox(model.apply)(variables, x)
    (staged,) = in_turn(lambda: jax.make_jaxpr(fresh(mox))(variables, x), rounds=rounds + 1)
    report(f"{layers} layers: staging the Mox / apply", staged / plain, 0.25)
    eager = in_turn(lambda: model.apply(variables, x), lambda: mox(variables, x), rounds=rounds + (layers <= 120))
    report(f"{layers} layers: eager Mox / apply", eager[1] / eager[0], 1)
    network = models.nnx_transformer(layers)
    plain, ours = in_turn(
        lambda: jax.make_jaxpr(lambda network, x: network(x))(network, x),
        lambda: yax.make_mox(network)(x),
        rounds=rounds,
    )
    report(f"{layers} layers, NNX: make_mox / make_jaxpr", ours / plain, 1.5, detail=f"{ours:.2f} s")


def compiled():
    model, variables, x = models.linen(4, (8, 64, 128), real=True)
    rivals = [jax.jit(fn) for fn in (model.apply, yax.make_mox(model.apply)(variables, x))]
    plain, ours = in_turn(*(lambda fn=fn: fn(variables, x) for fn in rivals), rounds=30, clock=time.perf_counter)
    report("compiled Mox / apply (the StableHLO is the same)", ours / plain)


def tabulated():
    model, variables, x = models.linen(48)
    theirs, *ours = in_turn(
        lambda: nn.tabulate(model, jax.random.key(0), compute_flops=True)(x),
        lambda: yax.table("//module_call", yax.make_mox(model.apply)(variables, x)).flops.sum(),
        lambda: yax.table("//module_call", yax.make_mox(model)(x)).flops.sum(),
    )
    for seconds, given in zip(ours, ("variables", "no weights")):
        report(f"48 layers: nn.tabulate / trace and table, {given}", theirs / seconds, at_least=5)


def imported():
    """From bytecode, as pip installs it: the first round writes it."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        rivals = [[sys.executable, "-c", f"import {name}"] for name in ("flax.linen", "flax.linen, yax_nb")]
        runs = (lambda command=command: subprocess.run(command, env=environment, check=True) for command in rivals)
        theirs, ours = in_turn(*runs, rounds=12, clock=time.perf_counter)
    report("importing flax.linen with yax_nb / without", ours / theirs, 1.2)


if __name__ == "__main__":
    for layers in LAYERS:
        at_depth(layers)
    compiled()
    tabulated()
    imported()
