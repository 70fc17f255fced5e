"""An edited training step. As a script, one of two processes that take it together on loopback."""

import sys
from functools import partial

import flax.linen as nn
import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding

import yax_nb as yax

X = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
SPECS = {
    ("up", "kernel"): jax.P(None, "model"),
    ("up", "bias"): jax.P("model"),
    ("down", "kernel"): jax.P("model"),
}


class Mlp(nn.Module):
    explicit: bool = False

    @nn.compact
    def __call__(self, x):
        dot = partial(jax.lax.dot_general, out_sharding=jax.P("data")) if self.explicit else None
        hidden = nn.relu(nn.Dense(16, name="up")(nn.LayerNorm(name="norm")(x)))
        return nn.Dense(8, dot_general=dot, name="down")(hidden)


def initial():
    return jax.device_get(Mlp().init(jax.random.key(0), X))


def mesh_of(kind):
    return jax.make_mesh((2, 4), ("data", "model"), axis_types=(kind,) * 2)


def place(variables, x, mesh):
    def put(array, spec):
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)

    def weight(path, array):
        return put(array, SPECS.get((path[1].key, path[2].key), jax.P()))

    return jax.tree.map_with_path(weight, variables), put(x, jax.P("data"))


def tuned(variables, x):
    mox = yax.sub("//relu", yax.call(jax.nn.gelu), yax.make_mox(Mlp().apply)(variables, x))
    edited = yax.sub("//Dense", yax.lora(2), mox)

    @jax.jit
    def update(weights, x):
        grads = jax.grad(lambda w: (edited(w, x) ** 2).mean())(weights)
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, grads)

    return edited, update(update(yax.migrate(edited, variables, jax.random.key(1)), x), x)


def step(variables, x):
    return tuned(variables, x)[1]


if __name__ == "__main__":
    address, index, saved = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    mesh = jax.make_mesh((2, 2), ("model", "data"), axis_types=(AxisType.Auto,) * 2)
    edited, weights = tuned(*place(initial(), X, mesh))
    adapters = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, jax.P()))(yax.split("//LoRA", edited, weights)[0])
    yax.save(f"{saved}.adapters", edited, adapters)
    weights = multihost_utils.process_allgather(weights, tiled=True)
    if index == "0":
        np.savez(saved, *jax.tree.leaves(weights))
