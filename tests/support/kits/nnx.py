import jax
import jax.numpy as jnp
from flax import nnx

import yax_nb as yax
from support.kits import BATCH, DEPTH, DROPOUT_KEY, RANK, STACKING, WIDTH, Kit, Model, X, by_path, refilled


def is_param(path, variable):
    """A frozen param is of another type. Counting it lets the tests see that its gradient is zero."""
    return isinstance(variable, nnx.Param) or type(variable).__name__ == "FrozenParam"


class PReLU(nnx.Module):
    def __init__(self):
        self.slope = nnx.Param(jnp.full(WIDTH, 0.3, jnp.float32))

    def __call__(self, x):
        return jnp.where(x > 0, x, x * self.slope[...])


class Pair(nnx.Module):
    def __init__(self):
        self.a, self.b = nnx.LoRAParam(jnp.zeros((WIDTH, RANK))), nnx.LoRAParam(jnp.zeros((RANK, WIDTH)))


class Adapted(nnx.Module):
    def __init__(self, factor):
        self.kernel, self.bias = nnx.Param(jnp.zeros((WIDTH, WIDTH))), nnx.Param(jnp.zeros(WIDTH))
        self.lora, self.factor = Pair(), factor

    def __call__(self, x):
        return x @ self.kernel[...] + self.bias[...] + self.factor * x @ self.lora.a[...] @ self.lora.b[...]


class Block(nnx.Module):
    def __init__(self, layer, key):
        rngs = nnx.Rngs(params=key, dropout=key)
        self.layer, self.act = layer, layer.act
        if layer.norm:
            self.norm = getattr(nnx, layer.norm)(WIDTH, dtype=layer.dtype, rngs=rngs)
        self.dense = Adapted(layer.lora) if layer.lora else nnx.Linear(WIDTH, WIDTH, dtype=layer.dtype, rngs=rngs)
        self.drop = nnx.Dropout(layer.rate, deterministic=True, rngs=rngs)
        if layer.act == "PReLU":
            self.PReLU_0 = PReLU()

    def __call__(self, x):
        layer, dtype = self.layer, x.dtype
        y = layer.use(self.dense, self.norm(x) if layer.norm else x)
        return (x + self.drop((self.PReLU_0 if self.act == "PReLU" else self.act)(y))).astype(dtype)


def lifted(lift, block, x):
    def step(block, x):
        return block(x)

    run = nnx.remat(step) if "remat" in lift else nnx.jit(step) if lift == "jit" else step
    if "scan" in lift:
        return nnx.scan(run, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(block, x)
    if lift == "vmap":
        return nnx.vmap(run, in_axes=(0, None))(block, x).mean(0)
    return run(block, run(block, x) if lift == "twice" else x)


def built(layer, key):
    if layer.lift in STACKING:
        return nnx.vmap(lambda key: Block(layer, key))(jax.random.split(key, DEPTH))
    return Block(layer, key)


class Net(nnx.Module):
    def __init__(self, *layers, classes):
        self.lifts = tuple(layer.lift for layer in layers)
        for index, layer in enumerate(layers):
            setattr(self, f"block_{index}", built(layer, jax.random.fold_in(DROPOUT_KEY, index)))
        self.head = nnx.Linear(WIDTH, classes, rngs=nnx.Rngs(0))

    def __call__(self, x):
        for index, lift in enumerate(self.lifts):
            x = lifted(lift, getattr(self, f"block_{index}"), x)
        return self.head(x)


class Normed(nnx.Module):
    def __init__(self, act=jax.nn.relu, batch=True):
        rngs = nnx.Rngs(0)
        self.dense, self.head = nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 2, rngs=rngs)
        options = {"use_running_average": True, "momentum": 0.5} if batch else {}
        self.norm, self.act = (nnx.BatchNorm if batch else nnx.LayerNorm)(WIDTH, **options, rngs=rngs), act

    def __call__(self, x):
        return self.head(self.act(self.norm(self.dense(x))))


class Tied(nnx.Module):
    def __init__(self, act=jnp.sin):
        self.dense, self.act = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)), act

    def __call__(self, x):
        return self.act(self.dense(x)) @ self.dense.kernel[...].T


class Mixer(nnx.Module):
    def __init__(self, act=jax.nn.relu):
        self.conv, self.act = nnx.Conv(WIDTH, WIDTH, (3,), rngs=nnx.Rngs(0)), act
        self.attn = nnx.MultiHeadAttention(2, WIDTH, use_bias=False, decode=False, rngs=nnx.Rngs(0))

    def __call__(self, x):
        x = self.act(self.conv(x))
        return x + self.attn(x)


def called(model, x):
    return model(x)


def arrays(state):
    def raw(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return by_path(jax.tree.map(raw, nnx.to_pure_dict(state)))


class NNX(Kit):
    name = "nnx"
    DENSE, KERNEL, FEATURES, RATE, PROJECTION, CONV = (
        "Linear",
        "kernel",
        "out_features",
        "rate",
        "LinearGeneral",
        "Conv",
    )
    Net = Net

    def build(self, kind, *layers, **options):
        module = {"net": Net, "normed": Normed, "tied": Tied, "mixer": Mixer}[kind](*layers, **options)
        return Model(self, called, module, X if kind == "net" else BATCH)

    def dense(self, features):
        return nnx.Linear(WIDTH, features, rngs=nnx.Rngs(7))

    def norm(self, kind):
        return getattr(nnx, kind)(WIDTH, rngs=nnx.Rngs(7))

    def prelu(self):
        return PReLU()

    def params(self, weights):
        state = weights if isinstance(weights, nnx.State) else nnx.state(weights)
        return by_path(nnx.to_pure_dict(nnx.filter_state(state, is_param)))

    def rest(self, rest):
        return self.params(rest.state)

    def with_params(self, weights, params):
        weights = nnx.clone(weights)
        nnx.update(weights, refilled(nnx.to_pure_dict(nnx.state(weights, is_param)), params))
        return weights

    def arguments(self, model, x):
        return nnx.clone(model.weights), x

    def trace(self, model):
        return yax.make_mox(model.weights)(model.x)

    def run(self, model, x, train):
        weights = nnx.clone(model.weights)
        if train:
            weights.train()
        return model.function(weights, x), arrays(nnx.state(weights, nnx.Not(is_param)))

    def descend(self, loss, weights):
        nnx.update(
            weights, jax.tree.map(lambda w, g: w - 0.1 * g, nnx.state(weights, nnx.Param), nnx.grad(loss)(weights))
        )
        return weights


KIT = NNX()
