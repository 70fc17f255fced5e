"""What an edit costs to make, to migrate and to train."""

import time

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

import yax_nb as yax
from benchmarks import models
from benchmarks.timing import LAYERS, fresh, in_turn, report, rounds_for

ON_WEIGHTS = {
    "lora": yax.lora(models.RANK),
    "dora": yax.dora(models.RANK),
    "quantize": yax.quantize(),
    "fake_quantize": yax.fake_quantize(),
    "prune": yax.prune(0.5),
    "factorize": yax.factorize(2),
}
EDITS = {
    **{name: ("//Dense", recipe) for name, recipe in ON_WEIGHTS.items()},
    "call": ("//gelu", yax.call(jax.nn.relu)),
    "wrap": ("//Dense", yax.wrap(lambda original, x: 2 * original(x))),
    "configure": ("//Dense", yax.configure(precision="highest")),
    "a module": ("//LayerNorm", nn.RMSNorm()),
    "cast": ("//Block", yax.cast(jnp.bfloat16)),
    "remat": ("//Block", yax.remat()),
    "freeze": ("//Block", yax.freeze()),
    "skip": ("//LayerNorm", yax.skip()),
    "patch": ("//Dense", yax.patch(0)),
}


def editing(layers):
    model, variables, x = models.linen(layers)
    mox = yax.make_mox(model.apply)(variables, x)
    plain, *times = in_turn(
        lambda: jax.make_jaxpr(fresh(model.apply))(variables, x),
        *(lambda edit=edit: yax.sub(*edit, mox) for edit in EDITS.values()),
        rounds=rounds_for(layers),
    )
    for (name, (query, _)), seconds in zip(EDITS.items(), times):
        report(
            f"{layers} layers: {name} on every {query[2:]} / make_jaxpr",
            seconds / plain,
            2 if name in ON_WEIGHTS else 1.5,
        )


def stacking():
    model, variables, x = models.linen(2)
    mox = yax.make_mox(model.apply)(variables, x)

    def stacked(count):
        edited = mox
        for number in range(count):
            edited = yax.sub(f"(//Dense)[{number % 12 + 1}]", EDITS["wrap"][1], edited)

    # Python collects all its garbage about once in a dozen edits, which a single stack of 10 escapes.
    tens, many, one = in_turn(lambda: [stacked(10) for _ in range(10)], lambda: stacked(100), lambda: stacked(10))
    report("100 stacked edits / 10, as the mean of ten stacks", many / (tens / 10), 12)
    report("100 stacked edits / 10, straight after a collection", many / one, 12)


def migrating():
    model, variables, x = models.linen(12, (2, 8, 256), real=True)
    edited = yax.sub(*EDITS["lora"], yax.make_mox(model.apply)(variables, x))
    before = sum(array.nbytes for array in jax.live_arrays())
    weights = yax.migrate(edited, variables)
    grown = sum(array.nbytes for array in jax.live_arrays()) - before
    new = sum(leaf.nbytes for leaf in jax.tree.leaves(yax.split("//*[@added]", edited, weights)[0]))
    report("migrate: bytes allocated / bytes of the new weights", grown / new, 1.01)


def training():
    model, variables, x = models.linen(4, (8, 64, 128), real=True)
    edited = yax.sub(*EDITS["lora"], yax.make_mox(model.apply)(variables, x))
    adapters, rest = yax.split("//*[@added]", edited, yax.migrate(edited, variables))

    def stepper(apply):
        step = jax.jit(jax.grad(lambda adapters, rest, x: jnp.mean(apply(yax.join(adapters, rest), x) ** 2)))
        return lambda: step(adapters, rest, x)

    by_hand = models.Transformer(4, models.AdaptedDense).apply
    theirs, ours = in_turn(stepper(by_hand), stepper(edited), rounds=150, clock=time.perf_counter)
    report("LoRA training step, edited / by hand", ours / theirs, 1.03)

    def nnx_stepper(network):
        graphdef, adapters, rest = nnx.split(network, nnx.LoRAParam, ...)
        step = jax.jit(jax.grad(lambda adapters, rest, x: jnp.mean(nnx.merge(graphdef, adapters, rest)(x) ** 2)))
        return lambda: step(adapters, rest, x)

    network = models.nnx_transformer(4, 128)
    tuned = yax.migrate(yax.sub("//Linear", yax.lora(models.RANK), yax.make_mox(network)(x)), network)
    by_hand = models.nnx_transformer(4, 128, models.AdaptedLinear)
    theirs, ours = in_turn(nnx_stepper(by_hand), nnx_stepper(tuned), rounds=150, clock=time.perf_counter)
    report("LoRA training step, NNX, edited / by hand", ours / theirs, 1.03)


if __name__ == "__main__":
    for layers in LAYERS:
        editing(layers)
    stacking()
    migrating()
    training()
