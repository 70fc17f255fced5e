"""The zoo's kinds of model in NNX: a Mox, and LoRA on it, against direct calls."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support.checks import assert_close, normal
from support.nnx_models import assert_same_run, shaken

import yax_nb as yax


class UNet(nnx.Module):
    def __init__(self, rngs):
        self.down = nnx.Conv(2, 2, (2, 2), strides=2, rngs=rngs)
        self.norm = nnx.BatchNorm(2, rngs=rngs)
        self.up = nnx.ConvTranspose(2, 2, (2, 2), strides=(2, 2), rngs=rngs)

    def __call__(self, x):
        return x + self.up(nnx.relu(self.norm(self.down(x))))


class Recurrent(nnx.Module):
    def __init__(self, rngs):
        self.rnn = nnx.RNN(nnx.LSTMCell(4, 3, rngs=rngs), rngs=rngs)

    def __call__(self, x):
        return self.rnn(x)


class EncoderDecoder(nnx.Module):
    def __init__(self, rngs):
        self.attend, self.cross = (
            nnx.MultiHeadAttention(2, 4, dropout_rate=0.2, deterministic=False, decode=False, rngs=rngs)
            for _ in range(2)
        )

    def __call__(self, x):
        return self.cross(x, self.attend(x))


class Experts(nnx.Module):
    def __init__(self, rngs):
        self.router = nnx.Linear(4, 3, rngs=rngs)
        self.experts = nnx.Einsum("bi,eio->beo", (3, 4, 5), rngs=rngs)

    def __call__(self, x):
        return jnp.einsum("be,beo->bo", nnx.softmax(self.router(x)), self.experts(x))


@pytest.mark.parametrize(
    ("build", "shape", "kernels"),
    [(UNet, (2, 4, 4, 2), 2), (Recurrent, (2, 3, 4), 8), (EncoderDecoder, (2, 3, 4), 8), (Experts, (2, 4), 2)],
)
def test_values_gradients_state_and_merged_adapters(build, shape, kernels):
    x, model = normal(*shape), build(nnx.Rngs(0))
    mox = yax.make_mox(model)(x)
    assert mox.attrs["num_params"] == sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
    assert_same_run(mox, model, build(nnx.Rngs(0)), x)
    edited = yax.sub(
        yax.XPath("//Conv | //ConvTranspose | //Linear | //LinearGeneral | //Einsum", missing_ok=True), yax.lora(2), mox
    )
    assert yax.query("count(//LoRA)", edited) == kernels
    tuned = shaken(yax.migrate(edited, model))
    merged = yax.merge(edited, tuned)
    assert_close(nnx.jit(lambda m: m(x))(tuned), nnx.jit(lambda m: m(x))(merged), 1e-4)
