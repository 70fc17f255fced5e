from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

import yax_nb as yax
from support.checks import KEY
from support.kits import BATCH, DEPTH, DROPOUT_KEY, RANK, STACKING, WIDTH, Kit, Layer, Model, X, by_path, refilled


class PReLU(eqx.Module):
    slope: jax.Array

    def __init__(self):
        self.slope = jnp.full(WIDTH, 0.3, jnp.float32)

    def __call__(self, x):
        return jnp.where(x > 0, x, x * self.slope)


class Pair(eqx.Module):
    a: jax.Array
    b: jax.Array


class Adapted(eqx.Module):
    weight: jax.Array
    bias: jax.Array
    lora: Pair
    factor: float

    def __init__(self, factor):
        self.weight, self.bias = jnp.zeros((WIDTH, WIDTH)), jnp.zeros(WIDTH)
        self.lora, self.factor = Pair(jnp.zeros((WIDTH, RANK)), jnp.zeros((RANK, WIDTH))), factor

    def __call__(self, x):
        return self.weight @ x + self.bias + self.factor * x @ self.lora.a @ self.lora.b


def as_dtype(module, dtype):
    return jax.tree.map(lambda w: w.astype(dtype) if eqx.is_inexact_array(w) else w, module) if dtype else module


class Block(eqx.Module):
    layer: Layer = eqx.field(static=True)
    act: Any
    norm: eqx.Module | None
    dense: eqx.Module
    drop: eqx.nn.Dropout
    PReLU_0: PReLU | None

    def __init__(self, layer, key):
        self.layer, self.act = layer, layer.act
        self.norm = KIT.norm(layer.norm) if layer.norm else None
        self.dense = Adapted(layer.lora) if layer.lora else eqx.nn.Linear(WIDTH, WIDTH, key=key)
        self.drop = eqx.nn.Dropout(layer.rate, inference=True)
        self.PReLU_0 = PReLU() if layer.act == "PReLU" else None

    def __call__(self, x, *, key=None):
        layer, dtype = self.layer, x.dtype
        y = self.norm(x) if layer.norm else x
        y = layer.use(as_dtype(self.dense, layer.dtype), y.astype(layer.dtype or dtype))
        return (x + self.drop((self.PReLU_0 if self.act == "PReLU" else self.act)(y), key=key)).astype(dtype)


def fold(key, index):
    return None if key is None else jax.random.fold_in(key, index)


def lifted(lift, block, x, key):
    def step(block, x, key):
        return block(x, key=key)

    run = eqx.filter_checkpoint(step) if "remat" in lift else eqx.filter_jit(step) if lift == "jit" else step
    keys = jax.random.split(key, DEPTH) if key is not None and lift in STACKING else None
    if "scan" in lift:
        stack, rest = eqx.partition(block, eqx.is_array)
        return jax.lax.scan(lambda x, each: (run(eqx.combine(each[0], rest), x, each[1]), None), x, (stack, keys))[0]
    if lift == "vmap":
        return eqx.filter_vmap(run, in_axes=(eqx.if_array(0), None, 0))(block, x, keys).mean(0)
    return run(block, run(block, x, fold(key, 0)) if lift == "twice" else x, key)


def built(layer):
    if layer.lift in STACKING:
        return eqx.filter_vmap(lambda key: Block(layer, key))(jax.random.split(KEY, DEPTH))
    return Block(layer, KEY)


class Net(eqx.Module):
    lifts: tuple[str, ...] = eqx.field(static=True)
    block_0: Block
    block_1: Block | None
    block_2: Block | None
    head: eqx.nn.Linear

    def __init__(self, *layers, classes):
        self.lifts = tuple(layer.lift for layer in layers)
        self.block_0, self.block_1, self.block_2 = [*map(built, layers), *[None] * (3 - len(layers))]
        self.head = eqx.nn.Linear(WIDTH, classes, key=KEY)

    def __call__(self, x, *, key=None):
        for index, lift in enumerate(self.lifts):
            x = lifted(lift, getattr(self, f"block_{index}"), x, fold(key, index))
        return self.head(x)


class Normed(eqx.Module):
    dense: eqx.nn.Linear
    norm: eqx.Module
    act: Callable
    head: eqx.nn.Linear

    def __init__(self, act=jax.nn.relu, batch=True):
        self.dense, self.head = eqx.nn.Linear(WIDTH, WIDTH, key=KEY), eqx.nn.Linear(WIDTH, 2, key=KEY)
        options = {"momentum": 0.5, "mode": "batch", "inference": True}
        self.norm, self.act = eqx.nn.BatchNorm(WIDTH, "batch", **options) if batch else KIT.norm("LayerNorm"), act

    def __call__(self, x, state):
        x, state = self.norm(self.dense(x), state)
        return self.head(self.act(x)), state


class Tied(eqx.Module):
    dense: eqx.nn.Linear
    act: Callable

    def __init__(self, act=jnp.sin):
        self.dense, self.act = eqx.nn.Linear(WIDTH, WIDTH, key=KEY), act

    def __call__(self, x, *, key=None):
        return self.act(jax.vmap(self.dense)(x)) @ self.dense.weight


class Mixer(eqx.Module):
    conv: eqx.nn.Conv1d
    act: Callable
    attn: eqx.nn.MultiheadAttention

    def __init__(self, act=jax.nn.relu):
        self.conv, self.act = eqx.nn.Conv1d(WIDTH, WIDTH, 3, padding=1, key=KEY), act
        self.attn = eqx.nn.MultiheadAttention(2, WIDTH, key=KEY)

    def __call__(self, x, *, key=None):
        x = self.act(self.conv(x.T).T)
        return x + self.attn(x, x, x)


def called(model, x, **kwargs):
    return model(x, **kwargs)


def batched(model, x, state):
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)


class Equinox(Kit):
    name = "equinox"
    DENSE, KERNEL, FEATURES, RATE, PROJECTION, CONV = "Linear", "weight", "out_features", "p", "Linear", "Conv1d"
    Net = Net

    def build(self, kind, *layers, **options):
        if kind == "normed":
            module, state = eqx.nn.make_with_state(Normed)(**options)
            return Model(self, batched, module, BATCH, state)
        module = {"net": Net, "tied": Tied, "mixer": Mixer}[kind](*layers, **options)
        return Model(self, called, module, X if kind == "net" else BATCH)

    def dense(self, features):
        return eqx.nn.Linear(WIDTH, features, key=DROPOUT_KEY)

    def norm(self, kind):
        return eqx.nn.RMSNorm(WIDTH, use_bias=False) if kind == "RMSNorm" else eqx.nn.LayerNorm(WIDTH)

    def prelu(self):
        return PReLU()

    def matrix(self, kernel):
        return jnp.swapaxes(kernel, -1, -2)

    def params(self, weights):
        return by_path(weights)

    def with_params(self, weights, params):
        return refilled(weights, params)

    def arguments(self, model, x):
        """A `State` may be used only once, so each call gets a copy."""
        return (model.weights, x) if model.state is None else (model.weights, x, jax.tree.map(lambda s: s, model.state))

    def trace(self, model):
        return yax.make_mox(model.weights)(model.x) if model.state is None else yax.make_mox(batched)(*model.args)

    def run(self, model, x, train):
        weights, *rest = self.arguments(model, x)
        weights = eqx.nn.inference_mode(weights, False) if train else weights
        if model.state is None:
            return model.function(weights, x, **({"key": DROPOUT_KEY} if train else {})), {}
        out, state = model.function(weights, *rest)
        return out, {f"norm/{index}": leaf for index, leaf in enumerate(jax.tree.leaves(state))}

    def descend(self, loss, weights):
        return eqx.apply_updates(weights, jax.tree.map(lambda g: -0.1 * g, eqx.filter_grad(loss)(weights)))


KIT = Equinox()
