"""NNX models whose parts are arguments, so that each edit has a twin written by hand."""

import jax
import jax.numpy as jnp
from flax import nnx

from support.checks import assert_close, randomised


class Block(nnx.Module):
    def __init__(self, rngs, act=nnx.relu, norm=nnx.BatchNorm):
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.norm = norm(4, rngs=rngs)
        self.drop = nnx.Dropout(0.25, rngs=rngs)
        self.act = act

    def __call__(self, x):
        return x + self.drop(self.act(self.linear(self.norm(x))))


class Net(nnx.Module):
    def __init__(self, classes=3, **parts):
        rngs = nnx.Rngs(params=0, dropout=1)
        self.blocks = nnx.List([Block(rngs, **parts) for _ in range(2)])
        self.heads = nnx.Dict(main=nnx.Linear(4, classes, rngs=rngs))

    def encode(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def __call__(self, x):
        return self.heads["main"](self.encode(x))


class Lifted(nnx.Module):
    def __init__(self, how, **parts):
        def build(key):
            return Block(nnx.Rngs(key, dropout=key), **parts)

        stacked = "scan" in how or "vmap" in how
        self.layers = nnx.vmap(build)(jax.random.split(jax.random.key(0), 3)) if stacked else build(0)
        self.how = how

    def __call__(self, x):
        def step(x, layer):
            return layer(x)

        step = nnx.remat(step) if "remat" in self.how else step
        step = nnx.jit(step) if "jit" in self.how else step
        step = nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry) if "scan" in self.how else step
        step = nnx.vmap(step, in_axes=(None, 0)) if "vmap" in self.how else step
        return step(x, self.layers)


class Shared(nnx.Module):
    """One module under two paths, and one variable in two modules."""

    def __init__(self):
        self.a = self.b = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        self.tied = nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(1))
        self.tied.kernel = self.a.kernel

    def __call__(self, x):
        return self.tied(self.b(jnp.sin(self.a(x))))


class PReLU(nnx.Module):
    def __init__(self):
        self.slope = nnx.Param(jnp.full(4, 0.3))

    def __call__(self, x):
        return jnp.where(x > 0, x, x * self.slope[...])


def linear(seed, **fields):
    return nnx.Linear(4, 4, rngs=nnx.Rngs(seed), **fields)


def state_of(model, *filters):
    def raw(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return jax.tree.map(raw, nnx.to_pure_dict(nnx.state(model, *filters)))


def shaken(model):
    nnx.update(model, randomised(nnx.state(model, nnx.Param)))
    return model


def assert_same_run(run, model, twin, x):
    """`run(model, x)` against `twin(x)`: values, gradients and the state afterwards, under `nnx.jit`."""

    def results(fn, model):
        def loss(model):
            out = fn(model, x)
            return jnp.sum(jnp.sin(out)), out

        grads, out = nnx.jit(nnx.grad(loss, has_aux=True))(model)
        return out, nnx.to_pure_dict(grads), state_of(model)

    assert_close(results(run, model), results(called, twin), 1e-4)


def called(model, x):
    return model(x)
