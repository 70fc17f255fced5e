"""`nf4` on SmolLM2-135M-Instruct: what it loses beside plain NF4, and how long QLoRA takes to set up beside qwix."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
import transformers
from flax import nnx
from scipy.stats import norm

import yax_nb as yax
from benchmarks import smollm
from benchmarks.timing import in_turn, report
from benchmarks.weights import TEXT, size

GROUP = 64
LEVELS = np.sort([*norm.ppf(np.linspace(0.9677083, 0.5, 9)), *-norm.ppf(np.linspace(0.9677083, 0.5, 8))[:-1]])
LEVELS = np.float32(LEVELS / LEVELS[-1])


def plain_nf4(kernel):
    """Each group is scaled by its largest magnitude."""
    groups = np.asarray(kernel).reshape(-1, GROUP, kernel.shape[1])
    scale = np.abs(groups).max(1, keepdims=True)
    return (LEVELS[np.searchsorted((LEVELS[1:] + LEVELS[:-1]) / 2, groups / scale)] * scale).reshape(kernel.shape)


def kernels(model):
    return [layer.kernel for _, layer in nnx.iter_modules(model) if isinstance(layer, nnx.Linear)]


def quality(model, texts):
    @nnx.jit
    def loss(model, ids):
        return optax.softmax_cross_entropy_with_integer_labels(model(ids)[:, :-1], ids[:, 1:]).mean()

    def measured(other):
        error = sum(float(jnp.square(a[...] - b[...]).sum()) for a, b in zip(kernels(other), kernels(model)))
        return float(jnp.exp(sum(loss(other, ids) for ids in texts) / len(texts))), error

    by_hand = nnx.clone(model)
    for kernel in kernels(by_hand):
        kernel.set_value(jnp.asarray(plain_nf4(kernel[...])))
    mox, found, sizes = yax.make_mox(model)(texts[0]), {"plain": measured(by_hand), "float32": measured(model)}, {}
    for name, recipe in {"nf4": yax.nf4(GROUP), "int4": yax.quantize(4, GROUP)}.items():
        small = yax.sub("//Linear", recipe, mox)
        stored = yax.migrate(small, model)
        found[name], sizes[name] = measured(yax.merge(small, stored)), size(kernels(stored))
    detail = ", ".join(f"{name} {perplexity:.2f}" for name, (perplexity, _) in found.items())
    report("SmolLM2, nf4: perplexity / plain NF4's", found["nf4"][0] / found["plain"][0], 1, detail=detail)
    report("SmolLM2, nf4: squared error / plain NF4's", found["nf4"][1] / found["plain"][1], 0.87)
    report("SmolLM2, nf4: bytes / those of quantize(4, group=64)", sizes["nf4"] / sizes["int4"], 1)


def setting_up(model, ids):
    def ours():
        tuned = yax.sub("//Linear", yax.lora(8), yax.sub("//Linear", yax.nf4(GROUP), yax.make_mox(model)(ids)))
        return nnx.state(yax.migrate(tuned, model))

    def theirs():
        provider = qwix.LoraProvider(module_path=".*_proj", rank=8, alpha=8.0, weight_qtype="nf4", tile_size=GROUP)
        return nnx.state(qwix.apply_lora_to_model(model, provider, ids, rngs=nnx.Rngs(0)))

    for what, prepare in {"the first time": jax.clear_caches, "with warm caches": lambda: None}.items():
        rivals = (lambda run=run, prepare=prepare: (prepare(), run()) for run in (theirs, ours))
        rival, own = in_turn(*rivals, clock=time.perf_counter)
        report(f"SmolLM2: trace, nf4, lora, migrate / qwix, {what}", own / rival, 0.7, detail=f"{own:.1f} s")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    tokenizer, pretrained = transformers.AutoTokenizer.from_pretrained(smollm.NAME), smollm.pretrained()
    tokens = jnp.array(tokenizer(TEXT.read_text(encoding="utf-8")).input_ids[:2560]).reshape(-1, 1, 512)
    setting_up(pretrained, tokens[0, :, :8])
    quality(pretrained, tokens)
