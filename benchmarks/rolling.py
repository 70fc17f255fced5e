"""What `roll` costs in a step, and how long `memory` takes on a model of 405B parameters."""

import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import yax_nb as yax
from benchmarks.timing import fresh, in_turn, report

LAYERS = 80


def gpt2():
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.GPT2Config(n_layer=LAYERS, n_embd=64, n_head=4, n_positions=128, vocab_size=256)
    model = transformers.FlaxGPT2LMHeadModel(config, _do_init=False)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda w: jnp.asarray(rng.normal(0, 0.1, w.shape), w.dtype), model.params_shape_tree)

    def loss(params, ids):
        logits = model(ids, params=params).logits
        return -jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), ids[:, 1:, None], -1).mean()

    return loss, params, jnp.asarray(rng.integers(0, 256, (4, 128)))


def rolling():
    loss, params, ids = gpt2()

    def compiled(fn, weights):
        return jax.jit(jax.value_and_grad(fn)).lower(weights, ids).compile()

    mox = yax.make_mox(loss)(params, ids)
    rolled = yax.sub("//FlaxGPT2Block", yax.roll(), mox)
    stacked = yax.migrate(rolled, params)
    plain = compiled(loss, params)
    both = compiled(yax.sub("//FlaxGPT2Block", yax.remat(), rolled), stacked)
    remat = compiled(yax.sub("//FlaxGPT2Block", yax.remat(), mox), params)
    steps = {
        "plain": (plain, params),
        "roll": (compiled(rolled, stacked), stacked),
        "roll and remat": (both, stacked),
        "remat": (remat, params),
    }
    times = in_turn(*(lambda f=f, w=w: f(w, ids) for f, w in steps.values()), rounds=5, clock=time.perf_counter)
    scratch = plain.memory_analysis().temp_size_in_bytes
    for (name, (fn, weights)), seconds in list(zip(steps.items(), times))[1:]:
        np.testing.assert_allclose(fn(weights, ids)[0], plain(params, ids)[0], rtol=1e-4)
        own = fn.memory_analysis().temp_size_in_bytes
        report(f"step time: {name} / plain", seconds / times[0], detail=f"{seconds:.2f} s against {times[0]:.2f} s")
        report(
            f"scratch memory: {name} / plain",
            own / scratch,
            detail=f"{own / 1e6:.0f} MB against {scratch / 1e6:.0f} MB",
        )


def counting():
    notebook = json.loads((Path(__file__).parents[1] / "notebooks/llama_405b.ipynb").read_text(encoding="utf-8"))
    names = {"__name__": __name__}
    exec("".join(next(cell for cell in notebook["cells"] if cell["cell_type"] == "code")["source"]), names)
    model, tokens = names["model"], names["tokens"]
    variables = jax.eval_shape(model.init, jax.random.key(0), tokens)
    moxes = iter([yax.make_mox(model.apply)(variables, tokens) for _ in range(3)])  # a tree caches what it is asked
    plain, ours = in_turn(
        lambda: jax.make_jaxpr(fresh(model.apply))(variables, tokens), lambda: len(yax.memory(next(moxes)))
    )
    report("memory on 405B parameters / make_jaxpr", ours / plain, 3, detail=f"{ours:.1f} s")


if __name__ == "__main__":
    counting()
    rolling()
