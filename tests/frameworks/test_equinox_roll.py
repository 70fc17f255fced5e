"""`roll` on what only Equinox has: a `State` that goes through every block, and blocks under `vmap`."""

import equinox as eqx
import jax
from support.checks import KEY, assert_close, normal
from support.uncompiled import uncompiled

import yax_nb as yax

X = normal(5, 4)


class Normed(eqx.nn.StatefulLayer):
    linear: eqx.nn.Linear
    norm: eqx.nn.BatchNorm

    def __init__(self, key):
        self.linear, self.norm = eqx.nn.Linear(4, 4, key=key), eqx.nn.BatchNorm(4, "batch", momentum=0.5, mode="batch")

    def __call__(self, x, state, *, key=None):
        return self.norm(self.linear(x), state)


class Mapped(eqx.Module):
    blocks: list

    def __call__(self, x):
        for block in self.blocks:
            x = jax.vmap(block)(x)
        return x


def test_each_block_updates_its_own_part_of_the_state():
    model, state = eqx.nn.make_with_state(lambda: eqx.nn.Sequential(list(map(Normed, jax.random.split(KEY, 3)))))()

    def batched(model, x, state):
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)

    edited = yax.sub("//Normed", yax.roll(), yax.make_mox(batched)(model, X, state))
    stacked = yax.migrate(edited, model)
    assert stacked.layers[0].linear.weight.shape == (3, 4, 4)
    expected = uncompiled(lambda state: batched(model, X, state), state)
    for run in (edited, batched):
        assert_close(uncompiled(lambda state: run(stacked, X, state), state), expected, 1e-4)  # noqa: B023


def test_blocks_that_are_mapped_one_by_one():
    model = Mapped([eqx.nn.MLP(4, 4, 4, 1, key=key) for key in jax.random.split(KEY, 3)])
    edited = yax.sub("//MLP", yax.roll(), yax.make_mox(model)(X))
    assert yax.query("//scan/@length", edited) == (3,)
    assert_close(yax.migrate(edited, model)(X), model(X))


def test_the_hidden_layers_of_an_mlp_train_and_serialise(tmp_path):
    model = eqx.nn.MLP(4, 2, 3, 4, key=KEY)
    edited = yax.sub("//Linear[@in_features=3 and @out_features=3]", yax.roll(), yax.make_mox(model)(X[0]))
    stacked = yax.migrate(edited, model)
    assert [layer.weight is not None and layer.weight.shape for layer in stacked.layers[1:4]] == [
        (3, 3, 3),
        False,
        False,
    ]
    gradient = eqx.filter_jit(eqx.filter_grad(lambda model: jax.vmap(model)(X).sum()))
    assert_close(jax.tree.leaves(yax.merge(edited, gradient(stacked))), jax.tree.leaves(gradient(model)))
    eqx.tree_serialise_leaves(tmp_path / "model", stacked)
    assert_close(eqx.tree_deserialise_leaves(tmp_path / "model", stacked)(X[1]), model(X[1]))
