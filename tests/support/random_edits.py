"""Seeded random models with stacks of random edits, against the same model written by hand.

    python -m support.random_edits 0:2000 --jobs 2 --log build/random-edits.log

A seed gives the framework, the model and the edits, whatever the range. An even one also gives a random use of a
weight, from `support.random_uses`. Cases that agree in the log are not run again. A refusal is counted, and is no
failure.
"""

import argparse
import collections
import dataclasses
import functools
import multiprocessing
import random
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import yax_nb as yax
from support import random_uses
from support import weight_forms as forms
from support.checks import randomised
from support.kits import DEPTH as LIFTED_DEPTH
from support.kits import LIFTS, STACKING, WIDTH, Layer, X, framework_of, holding, kit_of, unstacked
from support.on_host import on_host
from support.weight_matrix import assert_agree

ACTS = {name: getattr(jax.nn, name) for name in ("relu", "gelu", "softmax", "silu")}
KINKED = ("relu", "PReLU")  # a rounding error before these can change a gradient by much
LOW = jnp.float16
STEPS = {
    "int8": forms.quantize(8),
    "int4": forms.quantize(4, group=2),
    "prune": forms.prune(0.25),
    "factorize": forms.factorize(2),
    "reparametrize": forms.with_gain(),
    "own product": forms.with_gain(forms.product_with_gain),
    "in place": forms.STRETCHED,
    "nf4": forms.nf4(2),
    "fake_quantize": forms.fake_quantize(4),
    "lora": forms.LORA,
    "dora": forms.DORA,
}
# What `merge` undoes, and what it passes over.
UNDONE = {*STEPS, "roll"}
MERGEABLE = UNDONE | {"freeze", "remat", "flash_attention"}


def attended(y):
    """Causal attention among the features. Its softmax is written out, so that no query for an activation finds it."""
    tokens = jnp.stack([y, jnp.sin(y)], axis=1)
    scores = jnp.where(jnp.tri(WIDTH, dtype=bool), jnp.tanh(tokens) @ jnp.cos(tokens).T, -1e9)
    grown = jnp.exp(scores - scores.max(-1, keepdims=True))
    return (grown / grown.sum(-1, keepdims=True) @ tokens).sum(1)


def lowered(x):
    return x.astype(LOW).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Spec:
    """A block, as it would be written after the edits so far."""

    lift: str
    act: str
    attends: bool = False
    is_flash: bool = False
    is_covered: bool = False  # `act` lies in an earlier edit, where a module with weights is refused
    norm: str | None = "LayerNorm"
    rate: float = 0.25
    gain: float = 1.0  # on the dense layer, with its adapter
    is_cast: bool = False  # the dense layer computes in LOW
    steps: tuple[str, ...] = ()  # the recipes on the dense layer's kernel
    frozen: frozenset = frozenset()  # the paths of what was there when the block was frozen

    def layer(self):
        def use(dense, x):
            y = self.gain * (lowered(dense(lowered(x))) if self.is_cast else dense(x))
            return attended(y) if self.attends else y

        return Layer(self.lift, ACTS.get(self.act, self.act), self.norm, self.rate, use)

    def has(self, stage):
        return any(STEPS[name].stage == stage for name in self.steps)

    def takes(self, name):
        """Whether the stack has a meaning: one recipe of each stage, and none on a kernel that has become a dict."""
        stage = STEPS[name].stage
        if self.has(stage) or (stage == "in place" and self.has("arrays")):
            return False
        if stage == "arrays" and self.has("in place"):
            return "prune" in self.steps and name != "factorize"
        return True


class Edit(NamedTuple):
    name: str
    query: str
    replacement: Any
    spec: Spec  # the block that it makes


def edits(kit, rng, block, spec, specs):
    """Each edit that applies to the block or blocks of this query. `specs` are those of the whole model."""
    change = functools.partial(dataclasses.replace, spec)
    dense, rate = f"{block}//{kit.DENSE}", rng.choice([0.125, 0.5])
    parts = {f"dense/{kit.KERNEL}", "dense/bias", "norm"}
    parts |= ({"dense/lora"} if spec.has("adapter") else set()) | ({"PReLU_0"} if spec.act == "PReLU" else set())
    is_low = any(each.is_cast for each in specs)
    yield Edit("configure", f"{block}//Dropout", yax.configure(**{kit.RATE: rate}), change(rate=rate))
    yield Edit("remat", block, yax.remat(), change(is_covered=True))
    yield Edit("freeze", block, yax.freeze(), change(frozen=frozenset(parts)))
    yield Edit("wrap", dense, yax.wrap(lambda f, x: 2 * f(x)), change(gain=2 * spec.gain))
    if spec.act in ACTS:
        act = f"{block}//{spec.act}[not(ancestor::{spec.act})]"
        other = rng.choice(sorted(set(ACTS) - {spec.act, *(KINKED if is_low else ())}))
        yield Edit(other, act, yax.call(ACTS[other]), change(act=other, is_covered=True))
        if not spec.is_covered and not is_low:
            yield Edit("PReLU", act, kit.prelu(), change(act="PReLU"))
    if spec.norm:
        norm, other = f"{block}//{spec.norm}", "RMSNorm" if spec.norm == "LayerNorm" else "LayerNorm"
        yield Edit(other, norm, kit.norm(other), change(norm=other, frozen=spec.frozen - {"norm"}))
        yield Edit("skip", norm, yax.skip(), change(norm=None))
    if not spec.is_cast and not any(each.act in KINKED for each in specs):
        yield from [Edit("cast", dense, yax.cast(LOW), change(is_cast=True))] * 2
    if spec.attends and not spec.is_flash:
        yield from [Edit("flash_attention", block, yax.flash_attention(block=2), change(is_flash=True))] * 4
    for name in filter(spec.takes, STEPS):
        yield Edit(name, dense, STEPS[name].recipe, change(steps=(*spec.steps, name)))


class Case:
    """A random model and its edits so far. To be rolled, its blocks are alike and each edit goes to all of them."""

    def __init__(self, seed):
        self.rng, self.kit = random.Random(seed), kit_of(framework_of(seed))
        self.is_uniform, self.is_rolled = self.rng.random() < 0.2, False
        if self.is_uniform:
            self.specs = [self.block()] * 2
        else:
            self.specs = [self.block() for _ in range(self.rng.choice([1, 1, 2]))]
        described = [(spec.lift, spec.act, *["attention"] * spec.attends) for spec in self.specs]
        self.story = [f"seed {seed}: {self.kit}, {described}"]
        model = self.by_hand()
        self.model = model.with_params(randomised(model.params, seed))
        self.edited = self.model.mox

    def block(self):
        return Spec(self.rng.choice(LIFTS), self.rng.choice(list(ACTS)), attends=self.rng.random() < 0.3)

    def by_hand(self):
        return self.kit.build("net", *(spec.layer() for spec in self.specs), classes=3)

    def apply(self, name, query, replacement):
        self.story.append(f"{query} -> {name}")
        self.edited = yax.sub(query, replacement, self.edited)

    def edit(self, is_allowed):
        index = self.rng.randrange(len(self.specs))
        block = "//Block" if self.is_uniform else f'//Block[@name="block_{index}"]'
        choices = edits(self.kit, self.rng, block, self.specs[index], self.specs)
        name, query, replacement, spec = self.rng.choice([each for each in choices if is_allowed(each.name)])
        self.apply(name, query, replacement)
        self.specs = [spec if self.is_uniform or at == index else old for at, old in enumerate(self.specs)]

    def edit_and_roll(self, count, is_allowed):
        roll_at = self.rng.randint(0, count) if self.is_uniform else None
        for position in range(count + 1):
            if position == roll_at:
                self.apply("roll", "//Block", yax.roll())
                self.is_rolled = True
            if position < count:
                self.edit(is_allowed)

    def converted(self, params):
        """The params of the model written by hand, from those that the edited model stores."""
        if self.is_rolled:
            params = unstacked(params, range(len(self.specs)))
        for index, spec in enumerate(self.specs):
            params = holding(*(f"block_{index}/{path}" for path in spec.frozen))(params)
            kernel, adapter = f"block_{index}/dense/{self.kit.KERNEL}", f"block_{index}/dense/lora"
            steps = [STEPS[name] for name in spec.steps]
            array = forms.decoded(steps, self.axes(spec), forms.subtree(params, kernel), forms.subtree(params, adapter))
            params = {path: p for path, p in params.items() if not path.startswith((kernel, adapter))} | {kernel: array}
        return params

    def axes(self, spec):
        inputs, outputs = (1, 0) if self.kit.name == "equinox" else (0, 1)
        axes = forms.Axes((WIDTH, WIDTH), (inputs,), (outputs,))
        return axes.stacked(LIFTED_DEPTH) if spec.lift in STACKING else axes

    def trained(self, params, seed):
        """New values for all floats. A stored kernel is only moved a little, so that it keeps its form."""
        stored = (f"/dense/{self.kit.KERNEL}", "/dense/lora/")
        others = {path: p for path, p in params.items() if not any(part in path for part in stored)}
        return forms.trained(params, seed) | randomised(others, seed)


def differentiated(model, params, convert=dict):
    """In training mode: the output, the state, and the gradients of `X` and of the floats among the params."""
    floats = {path: p for path, p in params.items() if jnp.issubdtype(p.dtype, jnp.floating)}

    def loss(floats, x, params):
        out, state = model.with_params(convert(params | floats)).run(x, True)
        return jnp.sin(out).sum(), (out, state)

    (grads, x_grad), (out, state) = on_host(jax.grad(loss, (0, 1), has_aux=True), floats, X, params)
    return {"output": out, "state": state, "gradients": grads, "gradient of x": x_grad}


def compare(case, seed):
    rng, model, since = case.rng, case.model, None
    if rng.random() < 0.3:
        for _ in range(rng.randint(0, 2)):
            case.edit(lambda name: name not in UNDONE)
        since = case.edited
        case.story.append("merge since here")
        case.edit(lambda name: name in STEPS)
        case.edit_and_roll(rng.randint(0, 2), lambda name: name in MERGEABLE)
    else:
        case.edit_and_roll(rng.randint(2, 4), lambda name: True)

    new = model.migrated(case.edited, since=model.mox)
    params = case.trained(new.params, seed)
    got = differentiated(rng.choice(new.ways(model)), params)
    if case.is_rolled:
        got["state"] = unstacked(got["state"], range(len(case.specs)))
    is_low = any(spec.is_cast for spec in case.specs)
    assert_agree(got, differentiated(case.by_hand(), params, case.converted), 2e-2 if is_low else 1e-4, "the edits")
    if is_low:  # since that tolerance would also pass a model that is not cast at all
        assert "float16" in yax.query("//dot_general/@out_dtype", case.edited)
    if since is not None:
        merged = yax.merge(case.edited, new.with_params(params).weights, since=since)
        assert_agree(case.kit.params(merged), on_host(case.converted, params), 1e-5, "merge")


def check(seed):
    """Compares values, gradients and state in training mode, and for some seeds `merge`."""
    case = Case(seed)
    try:
        compare(case, seed)
    except Exception as error:
        error.add_note("; ".join(case.story))
        raise


# Each kind of case, and what a warning means there. An odd use of a weight may well be reported.
KINDS = {"edits": (check, "error"), "uses": (random_uses.check, "ignore")}


def prepare():
    jax.config.update("jax_disable_most_optimizations", True)


def outcome(case):
    kind, seed = case
    run, action = KINDS[kind]
    try:
        with warnings.catch_warnings(action=action, category=yax.YaxWarning):
            run(seed)
    except Exception as error:
        traceback.print_exception(error, limit=-3)
        if isinstance(error, yax.EditError):
            return "refused"
        return "differs" if isinstance(error, AssertionError) else "raises"
    return "agrees"


def report(kind, seeds, found):
    """Prints the seeds of each outcome, and returns whether any has failed."""
    by_outcome = collections.defaultdict(list)
    for seed in seeds:
        by_outcome[found[kind, seed]].append(seed)
    print(f"{len(seeds)} random {kind}: {len(by_outcome['agrees'])} agree.")
    for result in ("differs", "raises", "refused"):
        print(f"  {result}: {len(by_outcome[result])} {by_outcome[result]}")
    return bool(by_outcome["differs"] or by_outcome["raises"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", type=lambda text: range(*map(int, text.split(":"))), help="START:STOP")
    parser.add_argument("--only", choices=KINDS, help="one kind of case, for every seed")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--log", type=Path, required=True, help="gets a line for each case")
    options = parser.parse_args()
    options.log.parent.mkdir(parents=True, exist_ok=True)
    seeds = {"edits": options.seeds, "uses": [seed for seed in options.seeds if seed % 2 == 0]}
    if options.only:
        seeds = {options.only: options.seeds}
    cases = [(kind, seed) for kind in seeds for seed in seeds[kind]]
    with options.log.open("a+", buffering=1) as log:
        log.seek(0)
        found = {(kind, int(seed)): result for kind, seed, result in map(str.split, log)}
        todo = [case for case in cases if found.get(case) != "agrees"]
        print(f"{len(todo)} cases to run; {len(cases) - len(todo)} agree already in {options.log}.", flush=True)
        # A worker is renewed now and then, since JAX's caches only grow.
        with multiprocessing.get_context("spawn").Pool(options.jobs, prepare, maxtasksperchild=500) as pool:
            for count, (case, result) in enumerate(zip(todo, pool.imap(outcome, todo)), 1):
                found[case] = result
                print(*case, result, file=log)
                if count % 100 == 0:
                    print(f"{count} of {len(todo)}", flush=True)
    failures = [report(kind, seeds[kind], found) for kind in seeds]
    return any(failures)


if __name__ == "__main__":
    sys.exit(main())
