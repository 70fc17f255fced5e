"""`make gpu`: XLA's plan for an H100, and where there is a card, the tests and times that need one."""

import functools
import importlib.metadata
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import optax

import yax_nb as yax
from benchmarks import plans
from benchmarks.llama import Llama, large_layers, loss_of, shapes_of
from benchmarks.timing import REPORTED, in_turn, report

TESTS = ["tests/groups/test_cudnn_kernel.py", "tests/recipes/test_gpu_products.py", "tests/analyse/test_profile.py"]


def random_like(shapes):
    def draw(x):
        return ((x.ndim == 1) + 0.02 * jax.random.normal(jax.random.key(x.size), x.shape)).astype(x.dtype)

    return jax.tree.map(draw, shapes)


def race(title, rivals, targets, calls=1):
    """Times functions, each with its arguments, against the first."""
    lowered = [jax.jit(fn).lower(*args) for fn, *args in rivals.values()]
    with ThreadPoolExecutor() as pool:
        compiled = pool.map(jax.stages.Lowered.compile, lowered)
    runs = [functools.partial(each, *args) for each, (_, *args) in zip(compiled, rivals.values())]
    times = in_turn(*(lambda run=run: [run() for _ in range(calls)] for run in runs), rounds=7, clock=time.perf_counter)
    expected = optax.tree.cast(runs[0](), jnp.float32)
    for name, run, seconds in list(zip(rivals, runs, times))[1:]:
        error = optax.tree.norm(optax.tree.sub(run(), expected)) / optax.tree.norm(expected)
        detail = f"{1e3 * seconds / calls:.3g} ms, off by {error:.1e}"
        report(f"time: {title}, {name} / {next(iter(rivals))}", seconds / times[0], targets.get(name), detail=detail)


def decoding(pairs=4):
    model, x = large_layers(pairs), jnp.ones((1, 4096), jnp.bfloat16)
    variables = random_like(jax.eval_shape(model.init, jax.random.key(0), x))
    mox = yax.make_mox(model.apply)(variables, x)
    forms = {name: yax.sub("//Dense", recipe, mox) for name, (recipe, _) in plans.FORMS.items()}
    stored = {name: (small, yax.migrate(small, variables)) for name, small in forms.items()}
    for tokens in (1, 16):
        x = random_like(jax.ShapeDtypeStruct((tokens, 4096), jnp.bfloat16))
        rivals = {"bfloat16": (model.apply, variables, x)} | {name: (*each, x) for name, each in stored.items()}
        race(f"{tokens} tokens", rivals, {"quantize(8)": 0.6} if tokens == 1 else {}, calls=50)


def training(model=Llama(layers=4), length=4096, kernel="cudnn"):  # noqa: B008
    ids = jax.random.randint(jax.random.key(0), (1, length), 0, model.words)
    args = random_like(shapes_of(model, length)[0]), ids, jnp.arange(length)[None] < length - 96
    mox = yax.make_mox(loss_of(model))(*args)
    losses = {
        "cuDNN by hand": loss_of(model.clone(kernel=kernel)),
        "cuDNN": yax.sub("/*", yax.flash_attention(implementation=kernel), mox),
        "flash_attention(512)": yax.sub("/*", yax.flash_attention(512), mox),
    }
    losses["cuDNN and chunk_loss"] = yax.sub("/*", yax.chunk_loss(), losses["cuDNN"])
    race("a gradient", {name: (jax.grad(loss), *args) for name, loss in losses.items()}, {"cuDNN": 1.05})


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the tests share the card
    has_card, failed = jax.default_backend() == "gpu", 0
    tests = subprocess.Popen([sys.executable, "-m", "pytest", "-q", *TESTS]) if has_card else None
    plans.main(is_quick=has_card)
    if tests:
        failed = tests.wait()
        report("tests on the card: pytest's exit status", failed, detail="FAILED" if failed else "passed")
        decoding()
        training()
    card = jax.devices()[0].device_kind if has_card else "no GPU, so there are only plans"
    print(f"\nyax_nb {importlib.metadata.version('yax_nb')}, JAX {jax.__version__}, {card}", *REPORTED, sep="\n")
    # A time depends on the card, and a plan does not.
    sys.exit(failed or not all(met for line, met in REPORTED.items() if line.startswith("plan")))
