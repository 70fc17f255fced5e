"""Seeded random models with stacks of random edits, against the same model written by hand.

    python -m support.random_edits 0:2000 --jobs 2 --log build/random-edits.log

A seed gives the framework, the model and the edits, whatever the range. Seeds that agree in the log are not run again.
"""

import argparse
import dataclasses
import multiprocessing
import random
import sys
import traceback
import warnings
from pathlib import Path

import jax

import yax_nb as yax
from support.checks import assert_close
from support.kits import FRAMEWORKS, LIFTS, RANK, Layer, X, differentiated, holding, kit_of

ACTS = {name: getattr(jax.nn, name) for name in ("relu", "gelu", "softmax", "silu")}


@dataclasses.dataclass(frozen=True)
class Spec:
    """A block, as it would be written after the edits so far."""

    lift: str
    act: str
    is_covered: bool = False  # `act` lies in an earlier edit, where a module with weights is refused
    norm: str | None = "LayerNorm"
    rate: float = 0.25
    gain: float = 1.0  # on the dense layer, with its adapter
    lora: float | None = None
    frozen: frozenset = frozenset()  # the paths of what was there when the block was frozen

    def layer(self):
        act = ACTS.get(self.act, self.act)
        return Layer(self.lift, act, self.norm, self.rate, lambda dense, x: self.gain * dense(x), self.lora)


def edits(kit, rng, index, spec):
    """Each edit that applies to a block: its name, query and replacement, and the block that it makes."""
    block, change = f'//Block[@name="block_{index}"]', dataclasses.replace
    dense, rate = f"{block}//{kit.DENSE}", rng.choice([0.125, 0.5])
    parts = {f"dense/{kit.KERNEL}", "dense/bias", "norm"}
    parts |= ({"dense/lora"} if spec.lora else set()) | ({"PReLU_0"} if spec.act == "PReLU" else set())
    yield "configure", f"{block}//Dropout", yax.configure(**{kit.RATE: rate}), change(spec, rate=rate)
    yield "remat", block, yax.remat(), change(spec, is_covered=True)
    yield "freeze", block, yax.freeze(), change(spec, frozen=frozenset(parts))
    yield "wrap", dense, yax.wrap(lambda f, x: 2 * f(x)), change(spec, gain=2 * spec.gain)
    if spec.act in ACTS:
        act, other = f"{block}//{spec.act}[not(ancestor::{spec.act})]", rng.choice(sorted(set(ACTS) - {spec.act}))
        yield other, act, yax.call(ACTS[other]), change(spec, act=other, is_covered=True)
        if not spec.is_covered:
            yield "PReLU", act, kit.prelu(), change(spec, act="PReLU")
    if spec.norm:
        other, thawed = "RMSNorm" if spec.norm == "LayerNorm" else "LayerNorm", spec.frozen - {"norm"}
        yield other, f"{block}//{spec.norm}", kit.norm(other), change(spec, norm=other, frozen=thawed)
        yield "skip", f"{block}//{spec.norm}", yax.skip(), change(spec, norm=None)
    if not spec.lora:
        yield "lora", dense, yax.lora(RANK, alpha=3), change(spec, lora=3 / RANK)


def framework_of(seed):
    return FRAMEWORKS[seed % len(FRAMEWORKS)]


def check(seed):
    """Compares values, gradients and state in training mode. A refusal or a warning is a failure too."""
    rng, kit = random.Random(seed), kit_of(framework_of(seed))
    specs = [Spec(rng.choice(LIFTS), rng.choice(list(ACTS))) for _ in range(rng.choice([1, 1, 2]))]
    story = [f"seed {seed}: {kit}, {[(spec.lift, spec.act) for spec in specs]}"]
    try:
        model = kit.build("net", *(Layer(spec.lift, ACTS[spec.act]) for spec in specs), classes=3)
        edited = model.mox
        for _ in range(rng.randint(2, 4)):
            index = rng.randrange(len(specs))
            name, query, repl, specs[index] = rng.choice(list(edits(kit, rng, index, specs[index])))
            story.append(f"{query} -> {name}")
            edited = yax.sub(query, repl, edited)
        new = model.migrated(edited, since=model.mox).shaken(seed)
        twin = kit.build("net", *(spec.layer() for spec in specs), classes=3)
        frozen = holding(*(f"block_{index}/{path}" for index, spec in enumerate(specs) for path in spec.frozen))
        got = differentiated(rng.choice(new.ways(model)), new.params, X, True)
        assert_close(got, differentiated(twin, new.params, X, True, frozen), 1e-4)
    except Exception as error:
        error.add_note("; ".join(story))
        raise


def prepare():
    jax.config.update("jax_disable_most_optimizations", True)


def outcome(seed):
    try:
        with warnings.catch_warnings(action="error", category=yax.YaxWarning):
            check(seed)
    except Exception as error:
        traceback.print_exception(error, limit=-3)
        return "differs" if isinstance(error, AssertionError) else "raises"
    return "agrees"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", type=lambda text: range(*map(int, text.split(":"))), help="START:STOP")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--log", type=Path, required=True, help="gets a line for each seed")
    options = parser.parse_args()
    options.log.parent.mkdir(parents=True, exist_ok=True)
    with options.log.open("a+", buffering=1) as log:
        log.seek(0)
        found = {int(seed): result for seed, result in map(str.split, log)}
        todo = [seed for seed in options.seeds if found.get(seed) != "agrees"]
        print(f"{len(todo)} seeds to run; {len(options.seeds) - len(todo)} agree already in {options.log}.", flush=True)
        # A worker is renewed now and then, since JAX's caches only grow.
        with multiprocessing.get_context("spawn").Pool(options.jobs, prepare, maxtasksperchild=500) as pool:
            for count, (seed, result) in enumerate(zip(todo, pool.imap(outcome, todo)), 1):
                found[seed] = result
                print(seed, result, file=log)
                if count % 100 == 0:
                    print(f"{count} of {len(todo)}", flush=True)
    differed, raised = ([seed for seed in options.seeds if found[seed] == kind] for kind in ("differs", "raises"))
    print(f"{len(options.seeds)} cases: {len(differed)} differed {differed}, {len(raised)} raised {raised}.")
    return bool(differed or raised)


if __name__ == "__main__":
    sys.exit(main())
