"""`flash_attention` on a long GPT-2, and `group("attention")` on a model of 405 billion parameters.

With `tokamax` installed, its `xla_chunked` attention is put into the same model by hand and timed beside it.
"""

import contextlib
import importlib.util
import json
import time
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from transformers import FlaxGPT2Model, GPT2Config
from transformers.models.gpt2 import modeling_flax_gpt2

import yax_nb as yax
from benchmarks.timing import fresh, in_turn, report

LENGTH = 4096


def gpt2(length):
    """The function, its params and its tokens."""
    config = GPT2Config(n_layer=4, n_embd=128, n_head=4, n_positions=length, vocab_size=256)
    model = FlaxGPT2Model(config, _do_init=False)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: jnp.asarray(0.05 * rng.normal(size=x.shape), x.dtype), model.params_shape_tree)
    tokens = jnp.asarray(rng.integers(0, 256, (1, length)))
    return lambda params, tokens: model(tokens, params=params).last_hidden_state, params, tokens


def flashed(fn, *args):
    return yax.sub("/*", yax.flash_attention(), yax.make_mox(fn)(*args))


def gradient(fn):
    return jax.grad(lambda params, tokens: jnp.sin(fn(params, tokens)).mean())


def scratch(compiled):
    return compiled.memory_analysis().temp_size_in_bytes / 2**20


@contextlib.contextmanager
def with_tokamax():
    """GPT-2 computes its weights and then an einsum. Here the first only hands on the queries and keys."""
    import tokamax

    def einsum(_, queries_and_keys, values):
        return tokamax.dot_product_attention(*queries_and_keys, values, is_causal=True, implementation="xla_chunked")

    numpy = mock.Mock(wraps=jnp, einsum=einsum, finfo=jnp.finfo)
    with mock.patch.multiple(modeling_flax_gpt2, dot_product_attention_weights=lambda q, k, **_: (q, k), jnp=numpy):
        yield


def flash():
    fn, *args = gpt2(LENGTH)
    edited = flashed(fn, *args)
    for what, transform, target in (("forward", fresh, 0.5), ("gradient", gradient, 0.8)):
        rivals = [jax.jit(transform(each)).lower(*args).compile() for each in (fn, edited)]
        if importlib.util.find_spec("tokamax"):
            with with_tokamax():
                rivals.append(jax.jit(transform(fresh(fn))).lower(*args).compile())
        results = [jax.tree.leaves(rival(*args)) for rival in rivals]
        for result in results[1:]:
            jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), result, results[0])
        sizes, runs = list(map(scratch, rivals)), [lambda rival=rival: rival(*args) for rival in rivals]
        most = 0.125 if what == "gradient" else None
        report(f"{what}: scratch memory", sizes[1] / sizes[0], most, detail=" / ".join(f"{x:.0f} MiB" for x in sizes))
        for name, clock in (("time", time.perf_counter), ("CPU time", time.process_time)):
            times = in_turn(*runs, clock=clock)
            report(f"{what}: {name}", times[1] / times[0], target, detail=" / ".join(f"{x:.2f} s" for x in times))
            if times[2:].size:
                report(f"{what}: {name} against tokamax's xla_chunked", times[1] / times[2], 1.0)
    fn, *args = gpt2(2 * LENGTH)
    longer = scratch(jax.jit(gradient(flashed(fn, *args))).lower(*args).compile())
    report("gradient: scratch memory at twice the length", longer / sizes[1], 2.2, detail=f"{longer:.0f} MiB")


def grouping():
    cells = json.loads((Path(__file__).parents[1] / "notebooks" / "llama_405b.ipynb").read_text())["cells"]
    names = {"__name__": __name__}
    exec(next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), names)
    model, tokens = names["model"], names["tokens"]
    variables = jax.eval_shape(model.init, jax.random.key(0), tokens)
    mox = yax.make_mox(model.apply)(variables, tokens)
    assert len(yax.query("//attention", yax.group("attention", mox))) == names["LAYERS"]
    plain, grouped = in_turn(
        lambda: jax.make_jaxpr(fresh(model.apply))(variables, tokens), lambda: yax.group("attention", mox)
    )
    report('group("attention") on 405B parameters / make_jaxpr', grouped / plain, 3, detail=f"{grouped:.1f} s")


if __name__ == "__main__":
    flash()
    grouping()
