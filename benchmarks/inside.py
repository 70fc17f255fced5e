"""The speed of `sweep` and `find_nan`, the memory of `stats` and `find_nan`, and how much `profile` attributes.

Memory is measured on the CPU, and needs Linux.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import yax_nb as yax
from benchmarks.timing import fresh, in_turn, report

EVERY_NODE = "//*[@out_shape][not(ancestor::function_call)]"


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        mask = nn.make_causal_mask(x[..., 0])
        x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x))))


class Transformer(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, x):
        for _ in range(self.layers):
            x = Block()(x)
        return x


def build(layers, shape):
    random = np.random.default_rng(0)
    model, x = Transformer(layers), jnp.asarray(random.standard_normal(shape, np.float32))
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda s: jnp.asarray(random.standard_normal(s.shape, np.float32) / 20), shapes)
    return model, variables, x


def loss(out):
    return (out**2).mean()


def kinked(out):
    """Finite, with a gradient that is NaN everywhere."""
    return jnp.sqrt(loss(out) * 0)


def seconds(fn):
    start = time.perf_counter()
    result = fn()
    return time.perf_counter() - start, result


def sweep_speed():
    model, variables, x = build(24, (2, 16, 32))
    mox = yax.make_mox(model.apply)(variables, x)
    swept, table = seconds(lambda: yax.sweep("//Block", yax.skip(), mox, loss)(variables, x))

    def single(xpath):
        return float(loss(jax.jit(yax.sub(xpath, yax.skip(), mox))(variables, x)))

    separate, values = seconds(lambda: [single(xpath) for xpath in table.xpath])
    np.testing.assert_allclose(table.metric, values, rtol=1e-4)
    report("24 edits, each compiled / one sweep", separate / swept, at_least=5)


def many_stats():
    model, variables, x = build(24, (2, 16, 32))
    mox = yax.make_mox(model.apply)(variables, x)
    plain, _ = seconds(lambda: jax.block_until_ready(jax.jit(model.apply)(variables, x)))
    stats = yax.stats("(//*[@out_shape])[position() <= 1000]", mox)
    ours, again = (seconds(lambda: stats(variables, x))[0] for _ in range(2))
    report(
        "stats of 1,000 nodes / jit, both with compilation", ours / plain, detail=f"{ours:.1f} s, then {again:.1f} s"
    )


def nan_speed():
    """On a 2-layer GPT-2. JAX compiles each eager operation on its first use, so a first run and a second differ."""
    from transformers import FlaxGPT2LMHeadModel, GPT2Config

    model = FlaxGPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=256, n_head=4, vocab_size=8000))
    ids = jnp.asarray(np.random.default_rng(0).integers(0, 8000, (2, 64)))
    broken = jax.tree.map(lambda leaf: leaf, model.params)
    broken["transformer"]["h"]["0"]["mlp"]["c_proj"]["kernel"] *= 1e30

    def logits(params, ids):
        return model(ids, params=params).logits

    def run_and_compile():
        jax.block_until_ready(logits(model.params, ids))
        jax.jit(fresh(logits)).lower(model.params, ids).compile()

    def twice(fn):
        jax.clear_caches()
        return [in_turn(fn, rounds=1)[0] for _ in range(2)]

    def searching(params):
        search = yax.find_nan(yax.make_mox(logits)(params, ids))

        def run():
            assert (search(params, ids) is None) == (params is model.params)

        return run

    rounds = ([run_and_compile, searching(model.params), searching(broken)] for _ in range(3))
    times = np.array([list(map(twice, rivals)) for rivals in rounds])
    for run, when in enumerate(("first", "second")):
        for rival, label in enumerate(("none", "one"), 1):
            ratio, detail = (
                np.median(times[:, rival, run] / times[:, 0, run]),
                f"{np.median(times[:, rival, run]):.2f} s",
            )
            report(f"find_nan, {label} there / eager run + compilation, {when}", ratio, 3, detail=detail)


def high_water_mark():
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def peak(fn, args):
    """The bytes of the arguments, and the most that a run adds to them once it has been compiled."""
    jax.block_until_ready(fn(*args))
    time.sleep(0.5)  # XLA frees the scratch memory of a run after its results are ready
    Path("/proc/self/clear_refs").write_text("5")  # sets the mark to the present size
    before = high_water_mark()
    jax.block_until_ready(fn(*args))
    return high_water_mark() - before + sum(leaf.nbytes for leaf in jax.tree.leaves(args))


def memory():
    model, variables, x = build(3, (4, 256, 256))
    mox = yax.make_mox(model.apply)(variables, x)
    broken = jax.tree.map(lambda leaf: leaf, variables)
    broken["params"]["Block_1"]["Dense_1"]["kernel"] *= 1e30
    for name, grads in (("forward", False), ("gradient", loss)):
        run = jax.grad(lambda *args: loss(model.apply(*args))) if grads else model.apply
        plain = peak(jax.jit(run), (variables, x))
        search = yax.find_nan(mox, grads=grads)
        ratios = {
            "stats of every module": peak(yax.stats("//module_call", mox, grads=grads), (variables, x)),
            "stats of every node": peak(yax.stats(EVERY_NODE, mox, grads=grads), (variables, x)),
            "find_nan, none there": peak(search, (variables, x)),
            "find_nan, one there": peak(yax.find_nan(mox, grads=kinked), (variables, x))
            if grads
            else peak(search, (broken, x)),
        }
        for label, used in ratios.items():
            report(f"peak memory, {name}: {label} / jit", used / plain, 1.5)


def attribution():
    model, variables, x = build(4, (4, 128, 128))
    step = jax.grad(lambda *args: loss(model.apply(*args)))
    for name, fn in (("forward", model.apply), ("gradient", step)):
        table = yax.profile(yax.make_mox(fn)(variables, x))(variables, x)
        share = table.share[table.type.notna()].sum()
        print(f"profile, {name}: {share:.1%} of kernel time goes to modules (target: 95% or more)")


def main():
    sweep_speed()
    many_stats()
    nan_speed()
    attribution()
    sys.stdout.flush()
    # With this the allocator gives freed arrays back at once, so the process's size follows them.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-m", "benchmarks.inside", "memory"], env=environment, check=True)


if __name__ == "__main__":
    memory() if sys.argv[1:] == ["memory"] else main()
