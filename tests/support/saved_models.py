"""A small Linen model for the tests of files, and the same in NumPy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import yax_nb as yax
from support.checks import KEY, normal, randomised

X = normal(3, 4)


def mlp(*widths):
    return nn.Sequential([layer for width in widths for layer in (nn.relu, nn.Dense(width))][1:])


MODEL = mlp(8, 2)
VARIABLES = randomised(jax.eval_shape(MODEL.init, KEY, X))
MOX = yax.make_mox(MODEL.apply)(VARIABLES, X)
TUNED = yax.sub("//Dense", yax.lora(2, alpha=6), MOX)
TRAINED = yax.join(
    randomised(yax.split("//LoRA", TUNED, yax.migrate(TUNED, jax.eval_shape(lambda: VARIABLES)))[0]), VARIABLES
)
ADAPTERS = yax.split("//LoRA", TUNED, TRAINED)[0]


def by_hand(variables, act=lambda x: np.maximum(x, 0), scale=3):
    def dense(name, x):
        own = jax.tree.map(np.asarray, variables["params"][name])
        return x @ (own["kernel"] + (scale * own["lora"]["a"] @ own["lora"]["b"] if "lora" in own else 0)) + own["bias"]

    return dense("layers_2", act(dense("layers_0", np.asarray(X))))


def assert_identical(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected)):
        assert (a.dtype, a.shape, np.asarray(a).tobytes()) == (b.dtype, b.shape, np.asarray(b).tobytes())


def flattening():
    """A trace with a flatten and a norm after its convolution, its bfloat16 weights, and its input."""
    model = nn.Sequential([nn.Conv(2, (1,)), lambda x: x.reshape(len(x), -1), nn.LayerNorm(), nn.Dense(3)])
    x = normal(2, 3, 4)
    variables = jax.tree.map(lambda w: w.astype("bfloat16"), randomised(jax.eval_shape(model.init, KEY, x)))
    return yax.make_mox(model.apply)(variables, x), variables, x


class Tied(nn.Module):
    """Its head is its table, and it reads its layer's kernel a second time."""

    @nn.compact
    def __call__(self, ids):
        table, layer = nn.Embed(6, 4, name="table"), nn.Dense(4, name="layer")
        hidden = jnp.tanh(layer(table(ids)))
        return table.attend(hidden @ layer.variables["params"]["kernel"].T)


def tied():
    """A trace of `Tied`, its weights and its input."""
    ids = np.arange(5)
    shapes = jax.eval_shape(Tied().init, KEY, ids)
    variables = jax.tree.map(lambda w: np.sin(np.arange(1.0, w.size + 1), dtype="float32").reshape(w.shape), shapes)
    return yax.make_mox(Tied().apply)(variables, ids), variables, ids
