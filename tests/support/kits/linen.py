from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import yax_nb as yax
from support.checks import KEY
from support.kits import BATCH, DEPTH, DROPOUT_KEY, RANK, WIDTH, Kit, Layer, Model, X, by_path, refilled


class PReLU(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.where(x > 0, x, x * self.param("slope", nn.initializers.constant(0.3), (WIDTH,)))


class Adapted(nn.Module):
    factor: float

    @nn.compact
    def __call__(self, x):
        kernel = self.param("kernel", nn.initializers.zeros, (WIDTH, WIDTH))
        bias = self.param("bias", nn.initializers.zeros, (WIDTH,))
        pair = self.variable("params", "lora", lambda: {"a": jnp.zeros((WIDTH, RANK)), "b": jnp.zeros((RANK, WIDTH))})
        return x @ kernel + bias + self.factor * x @ pair.value["a"] @ pair.value["b"]


class Block(nn.Module):
    layer: Layer
    act: Any

    @nn.compact
    def __call__(self, x, train=False):
        layer, dtype = self.layer, x.dtype
        y = x
        if layer.norm:
            y = getattr(nn, layer.norm)(dtype=layer.dtype, name="norm")(y)
        dense = Adapted(layer.lora, name="dense") if layer.lora else nn.Dense(WIDTH, dtype=layer.dtype, name="dense")
        y = (PReLU() if self.act == "PReLU" else self.act)(layer.use(dense, y))
        return (x + nn.Dropout(layer.rate, name="drop")(y, deterministic=not train)).astype(dtype)


def lifted(lift, block, x, train):
    def step(block, x):
        return block(x, train=train)

    stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True, "dropout": True}}
    run = nn.remat(step) if "remat" in lift else nn.jit(step) if lift == "jit" else step
    if "scan" in lift:
        return nn.scan(lambda block, x, _: (run(block, x), None), length=DEPTH, **stacked)(block, x, None)[0]
    if lift == "vmap":
        return nn.vmap(run, in_axes=None, axis_size=DEPTH, **stacked)(block, x).mean(0)
    return run(block, run(block, x) if lift == "twice" else x)


class Net(nn.Module):
    layers: tuple[Layer, ...]
    classes: int

    @nn.compact
    def __call__(self, x, train=False):
        for index, layer in enumerate(self.layers):
            x = lifted(layer.lift, Block(layer, layer.act, name=f"block_{index}"), x, train)
        return nn.Dense(self.classes, name="head")(x)


class Normed(nn.Module):
    act: Callable = jax.nn.relu
    batch: bool = True

    @nn.compact
    def __call__(self, x, train=False):
        norm = nn.BatchNorm(not train, momentum=0.5, name="norm") if self.batch else nn.LayerNorm(name="norm")
        return nn.Dense(2, name="head")(self.act(norm(nn.Dense(WIDTH, name="dense")(x))))


class Tied(nn.Module):
    act: Callable = jnp.sin

    @nn.compact
    def __call__(self, x, train=False):
        dense = nn.Dense(WIDTH, name="dense")
        return self.act(dense(x)) @ dense.variables["params"]["kernel"].T


class Mixer(nn.Module):
    act: Callable = jax.nn.relu

    @nn.compact
    def __call__(self, x, train=False):
        x = self.act(nn.Conv(WIDTH, (3,), name="conv")(x))
        return x + nn.MultiHeadDotProductAttention(2, use_bias=False, name="attn")(x)


class Linen(Kit):
    name, carries_edits = "linen", False
    DENSE, KERNEL, FEATURES, RATE, PROJECTION, CONV = "Dense", "kernel", "features", "rate", "DenseGeneral", "Conv"
    Net = Net

    def build(self, kind, *layers, **options):
        if kind == "net":
            module, x = Net(layers, **options), X
        else:
            module, x = {"normed": Normed, "tied": Tied, "mixer": Mixer}[kind](**options), BATCH
        variables = jax.tree.map(lambda w: jnp.ones(w.shape, w.dtype), jax.eval_shape(module.init, KEY, x))
        return Model(self, module.apply, variables, x)

    def dense(self, features):
        return nn.Dense(features)

    def norm(self, kind):
        return getattr(nn, kind)()

    def prelu(self):
        return PReLU()

    def params(self, weights):
        return by_path(weights.get("params", {}))

    def with_params(self, weights, params):
        return {**weights, "params": refilled(weights["params"], params)}

    def arguments(self, model, x):
        return model.weights, x

    def trace(self, model):
        return yax.make_mox(model.function)(*model.args)

    def run(self, model, x, train):
        if not train:
            return model.function(model.weights, x), by_path(model.weights.get("batch_stats", {}))
        out, state = model.function(model.weights, x, train, rngs={"dropout": DROPOUT_KEY}, mutable=["batch_stats"])
        return out, by_path(state.get("batch_stats", {}))

    def descend(self, loss, weights):
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights))


KIT = Linen()
