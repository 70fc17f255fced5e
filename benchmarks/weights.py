"""What the recipes on weights buy: bytes, memory and time, and what they cost in perplexity."""

import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import transformers

import yax_nb as yax
from benchmarks.timing import in_turn, report

KEY = jax.random.key(0)
QUANTIZE = {"8 bits": yax.quantize(8), "4 bits, group 64": yax.quantize(4, group=64)}
TEXT = Path(__file__).with_name(
    "constitution.txt"
)  # of the United States: its preamble and first article, in the public domain


def size(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


class Compiled:
    def __init__(self, fn, *args):
        self.args, self.run = args, jax.jit(fn).lower(*args).compile()
        memory = self.run.memory_analysis()
        self.memory = memory.argument_size_in_bytes + memory.temp_size_in_bytes

    def __call__(self):
        return self.run(*self.args)


def ratio(ours, theirs, rounds=15):
    theirs, ours = in_turn(theirs, ours, rounds=rounds, clock=time.perf_counter)
    return ours / theirs


def distilgpt2():
    """Its loss, its params and five texts of 512 tokens."""
    transformers.logging.set_verbosity_error()
    model = transformers.FlaxGPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    ids = jnp.array(tokenizer(TEXT.read_text(encoding="utf-8")).input_ids[:2560]).reshape(-1, 512)

    def loss(params, ids):
        logits = model(ids, params=params).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()

    return loss, model.params, ids


def language_model():
    loss, floats, texts = distilgpt2()
    ids = texts[:, None]

    def perplexity(loss, params):
        loss = jax.jit(loss)
        return float(jnp.exp(sum(loss(params, each) for each in ids) / len(ids)))

    def kernels(params):  # not by `split`, which leaves integer codes out
        named = [({key.key for key in path}, leaf) for path, leaf in jax.tree.leaves_with_path(params)]
        return size([leaf for names, leaf in named if names & {"c_attn", "c_fc", "c_proj"} and "bias" not in names])

    mox, exact = yax.make_mox(loss)(floats, ids[0]), perplexity(loss, floats)
    for (name, recipe), bytes_, worse in zip(QUANTIZE.items(), (0.26, 0.145), (1.01, None)):
        small = yax.sub("//FlaxConv1D", recipe, mox)
        params = yax.migrate(small, floats)
        report(f"distilgpt2, {name}: kernels' bytes", kernels(params) / kernels(floats), bytes_)
        found = perplexity(small, params)
        report(f"distilgpt2, {name}: perplexity", found / exact, worse, detail=f"{found:.2f}, from {exact:.2f}")
        for length in (8, 512):
            plain = Compiled(loss, floats, ids[0][:, :length])
            ours = Compiled(small, params, ids[0][:, :length])
            report(f"distilgpt2, {name}: time at {length} tokens", ratio(ours, plain, 5))


class Wide(nn.Module):
    layers: int = 12

    @nn.compact
    def __call__(self, x):
        for _ in range(self.layers):
            x = jnp.tanh(nn.Dense(2048)(x))
        return x


def adapter_step(tuned, weights, x):
    adapters, rest = yax.split("//*[@added]", tuned, weights)
    return Compiled(jax.grad(lambda adapters, rest, x: tuned(yax.join(adapters, rest), x).sum()), adapters, rest, x)


def lora_step(mox, variables, x):
    tuned = yax.sub("//Dense", yax.lora(8), mox)
    return adapter_step(tuned, yax.migrate(tuned, variables), x)


def qwix_rivals(model, variables, x, **how):
    import qwix

    served = qwix.quantize_model(model, qwix.PtqProvider([qwix.QuantizationRule(**how)]))
    params = qwix.quantize_params(variables["params"], jax.eval_shape(served.init, KEY, x)["params"])
    tuned = qwix.apply_lora_to_model(model, qwix.LoraProvider(rank=8, alpha=8.0, **how))
    adapters = {
        name: {key: value for key, value in layer.items() if "lora" in key}
        for name, layer in jax.jit(tuned.init)(KEY, x)["params"].items()
    }

    def loss(adapters, params, x):
        return tuned.apply({"params": {name: params[name] | adapters[name] for name in params}}, x).sum()

    return Compiled(served.apply, {"params": params}, x), Compiled(jax.grad(loss), adapters, params, x)


def wide_layers():
    model, x = Wide(), jax.random.normal(KEY, (4, 2048))
    variables = jax.jit(model.init)(KEY, x)
    mox = yax.make_mox(model.apply)(variables, x)
    floats = Compiled(model.apply, variables, x), lora_step(mox, variables, x)
    theirs = {"weight_qtype": "int8"}, {"weight_qtype": "int4", "tile_size": 64}
    for (name, recipe), how, most in zip(QUANTIZE.items(), theirs, (None, 0.3)):
        small = yax.sub("//Dense", recipe, mox)
        ours = Compiled(small, yax.migrate(small, variables), x), lora_step(small, variables, x)
        rivals = zip(("forward", "QLoRA step"), ours, floats, qwix_rivals(model, variables, x, **how), (None, most))
        for what, own, plain, rival, target in rivals:
            report(f"{name}, {what}: memory / float32's", own.memory / plain.memory, target)
            report(f"{name}, {what}: time / float32's", ratio(own, plain))
            report(f"{name}, {what}: memory / qwix's", own.memory / rival.memory, 1)
            report(f"{name}, {what}: time / qwix's", ratio(own, rival), 1.05)


def folded():
    config = transformers.ResNetConfig()
    module, x = transformers.FlaxResNetModel(config, _do_init=False).module, jax.random.normal(KEY, (1, 224, 224, 3))
    variables = jax.jit(module.init)(KEY, x)

    def run(variables, x):
        return module.apply(variables, x).pooler_output

    edited = yax.sub("//BatchNorm", yax.fold_batchnorm(), yax.make_mox(run)(variables, x))
    ours, plain = Compiled(edited, yax.migrate(edited, variables), x), Compiled(run, variables, x)
    error = jnp.linalg.norm(ours() - plain()) / jnp.linalg.norm(plain())
    report("ResNet-50 after fold_batchnorm: time", ratio(ours, plain, 31), 1, detail=f"relative error {error:.0e}")


if __name__ == "__main__":
    wide_layers()
    folded()
    language_model()
