"""What `cast` and `flash_attention` buy in a training step of GPT-2 small at length 4,096. Needs a GPU of 80 GB."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
from transformers import FlaxGPT2LMHeadModel, GPT2Config

import yax_nb as yax
from benchmarks.timing import in_turn, report

BATCH, LENGTH = 2, 4096
CONFIG = GPT2Config(n_positions=LENGTH)
OPTIMISER = optax.adamw(1e-4)
FLASH = {
    "flash_attention()": yax.flash_attention(),
    "flash_attention(1024)": yax.flash_attention(1024),
    "cuDNN": yax.flash_attention(implementation="cudnn"),
}


def loss_of(model):
    def loss(params, ids):
        logits = model(ids, params=params).logits.astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()

    return loss


def step(loss, params, state, ids):
    grads = jax.grad(loss)(params, ids)
    updates, state = OPTIMISER.update(grads, state, params)
    return grads, optax.apply_updates(params, updates), state


def initial(path, shape, rng):
    return jnp.asarray((path[-1].key == "scale") + 0.02 * rng.standard_normal(shape.shape, np.float32))


def training_step():
    model, rng = FlaxGPT2LMHeadModel(CONFIG, _do_init=False), np.random.default_rng(0)
    params = jax.tree.map_with_path(functools.partial(initial, rng=rng), model.params_shape_tree)
    ids = jnp.asarray(rng.integers(0, CONFIG.vocab_size, (BATCH, LENGTH)))
    args = params, OPTIMISER.init(params), ids
    low = yax.sub("//FlaxGPT2LMHeadModule", yax.cast(jnp.bfloat16), yax.make_mox(loss_of(model))(params, ids))
    losses = {
        "unedited": loss_of(model),
        "dtype=bfloat16 by hand": loss_of(FlaxGPT2LMHeadModel(CONFIG, dtype=jnp.bfloat16, _do_init=False)),
        "cast": low,
        **{f"cast and {name}": yax.sub("/*", recipe, low) for name, recipe in FLASH.items()},
    }
    lowered = [jax.jit(functools.partial(step, loss)).lower(*args) for loss in losses.values()]
    with ThreadPoolExecutor() as pool:
        steps = list(pool.map(jax.stages.Lowered.compile, lowered))
    grads = [each(*args)[0] for each in steps]
    times = in_turn(*(functools.partial(each, *args) for each in steps), rounds=7, clock=time.perf_counter)
    for name, each, seconds, own in zip(losses, steps, times, grads):
        error = optax.tree.norm(optax.tree.sub(own, grads[0])) / optax.tree.norm(grads[0])
        scratch = each.memory_analysis().temp_size_in_bytes / 2**30
        detail = f"{1e3 * seconds:.0f} ms, {scratch:.1f} GiB of scratch, gradient off by {error:.1e}"
        report(f"step time: {name} / unedited", seconds / times[0], 0.5 if " and " in name else None, detail=detail)


if __name__ == "__main__":
    if jax.default_backend() == "gpu":
        print(jax.devices()[0].device_kind)
        training_step()
    else:
        print("There is no GPU.")
