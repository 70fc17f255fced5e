"""configure, cast, fake_quantize, remat, freeze, skip, patch and `iterations`."""

import dataclasses
import functools
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checks import KEY, assert_close, normal, randomised
from support.edit_models import DROPOUT, Around, Block, Cell, Lifted, Net, X, assert_same_model, net, traced

import yax_nb as yax

STATS = {"mutable": ["batch_stats"]}
BatchNorm = partial(nn.BatchNorm, use_running_average=False)


def test_cast_reaches_a_module_without_a_dtype_field_and_keeps_each_calls_dtype():
    class Bare(nn.Module):
        def setup(self):
            self.kernel = self.param("kernel", nn.initializers.normal(), (4, 4))

        def __call__(self, x):
            return x @ self.kernel

    mox, variables = traced(Bare())
    edited = yax.sub("//Bare", yax.cast("float16"), mox)
    kernel = variables["params"]["kernel"]
    np.testing.assert_array_equal(
        edited(variables, X), (X.astype("float16") @ kernel.astype("float16")).astype("float32")
    )
    low = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (variables, X))
    assert edited(*low).dtype == jnp.bfloat16


def test_skip_keeps_the_structure_of_the_result():
    mox, variables = traced(Lifted("scan"))
    assert_close(yax.sub("//Cell", yax.skip(), mox)(variables, X), X)


def test_patch_broadcasts_at_any_batch_size():
    mox, variables = traced(Around(lambda dense, x: x + dense(x)))
    assert_close(yax.sub("//Dense", yax.patch(0), mox)(variables, normal(5, 4)), normal(5, 4))
    assert_close(yax.sub("//Dense", yax.patch(X[0]), mox)(variables, X), X + X[0])


def layer_by_layer(variables, x, cells):
    for index, cell in enumerate(cells):
        layer = jax.tree.map(lambda w, i=index: w[i], variables["params"]["layers"])
        x = cell.apply({"params": layer}, x)[0] if cell else x
    return x


def test_iterations_in_a_traced_gradient():
    def gradient(apply):
        return jax.grad(lambda v, x: jnp.sum(apply(v, x) ** 2))

    variables = traced(Lifted("scan remat"))[1]
    mox = yax.make_mox(gradient(Lifted("scan remat").apply))(variables, X)
    expected = gradient(partial(layer_by_layer, cells=[None, Cell(), Cell(), Cell()]))(variables, X)
    assert_close(jax.jit(yax.sub("//Block", yax.skip(), mox, iterations=0))(variables, X), expected, 1e-4)


def test_the_branch_not_taken_leaves_no_nan_and_no_state():
    class Counting(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            self.variable("counts", "calls", jnp.zeros, ()).value += 1
            return x - 1, None

    model = nn.scan(Counting, variable_axes={"counts": 0}, length=3)()
    variables = {"counts": {"calls": jnp.zeros(3)}}
    mox = yax.make_mox(model.apply)(variables, jnp.ones(()), None, mutable=True)
    edited = yax.sub("//Counting", yax.call(lambda x, _: (jnp.sqrt(x) - 3, None)), mox, iterations=0)
    grad, state = jax.grad(
        lambda x: (lambda out, s: (out[0], s))(*edited(variables, x, None, mutable=True)), has_aux=True
    )(jnp.ones(()))
    assert grad == 0.5 and state["counts"]["calls"].tolist() == [0, 1, 1]


def test_an_edit_of_init_needs_no_migration():
    edited = yax.sub("//LayerNorm", nn.RMSNorm(), yax.make_mox(Net().init)(KEY, X))
    assert_close(edited(KEY, X), net(norm=nn.RMSNorm).init(KEY, X))


def test_recipes_on_a_setup_style_model_with_helper_methods():
    class Model(nn.Module):
        act: object = nn.relu

        def setup(self):
            self.dense = nn.Dense(4)
            self.gain = 2 * self.param("gain", nn.initializers.ones, (4,))

        def encode(self, x):
            return self.act(self.dense(x)) * self.gain

        def __call__(self, x):
            return self.encode(self.encode(x))

    variables = randomised(Model().init(KEY, X))
    edited = yax.sub("//relu", yax.call(jnp.sin), yax.make_mox(Model().apply)(variables, X))
    edited = yax.sub("//module_call[@helper]", yax.remat(), edited)
    assert_same_model(edited, Model(jnp.sin).apply, variables, X)
    assert_close(edited(variables, X, method="encode"), Model(jnp.sin).apply(variables, X, method="encode"))
    for query in "//Model", "//module_call[@helper]":
        frozen = yax.sub(query, yax.freeze(), edited)
        assert not any(g.any() for g in jax.tree.leaves(jax.grad(lambda v, f=frozen: f(v, X).sum())(variables)))


def test_a_frozen_module_still_sows():
    class Sowing(nn.Module):
        def __call__(self, x):
            self.sow("losses", "each", x)
            self.sow("losses", "total", x, reduce_fn=jnp.add, init_fn=float)
            return x + 1

    model = nn.Sequential([Sowing()] * 2)
    edited = yax.sub("//Sowing", yax.freeze(), yax.make_mox(model.apply)({}, X, mutable="losses"))
    assert_close(edited({}, X, mutable="losses"), model.apply({}, X, mutable="losses"))


def test_skip_goes_by_the_methods_parameters():
    class Cross(nn.Module):
        def __call__(self, x, context=None, bias=None):
            return x * context

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, bias=None):
            return Cross()(bias=bias, context=2 * x, x=x)

    edited = yax.sub("//Cross", yax.skip(), yax.make_mox(Model().apply)({}, X))
    assert_close((edited({}, X), edited({}, X, 3 * X)), (X, X))


def test_freezing_some_layers_keeps_automatic_names_and_masks():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dropout(0.5, deterministic=False)(nn.Dense(4)(x)), None

    model = nn.scan(Layer, {"params": 0}, split_rngs={"params": True, "dropout": True}, length=3)()
    variables = model.init(KEY, X, None)
    edited = yax.sub("//Layer", yax.freeze(), yax.make_mox(model.apply)(variables, X, None, rngs=DROPOUT), iterations=0)
    got, (loss, grads) = (
        jax.value_and_grad(lambda v, fn=fn: fn(v, X, None, rngs=DROPOUT)[0].sum())(variables)
        for fn in (edited, model.apply)
    )
    assert_close(got, (loss, jax.tree.map(lambda g: g.at[0].set(0), grads)), 1e-4)


def test_the_last_iteration_of_another_length_is_refused():
    mox = yax.make_mox(lambda xs: jax.lax.scan(lambda c, x: (jnp.sin(c + x), None), 0.0, xs)[0])(X[0])
    edited = yax.sub("//sin", yax.call(jnp.cos), mox, iterations=-1)
    with pytest.raises(yax.EditError, match="another length"):
        edited(X[0, :3])


def test_configure_with_resize_gains_weights():
    mox, variables = traced(nn.Dense(3, use_bias=False))
    with pytest.raises(yax.EditError, match="resize=True"):
        yax.sub("//Dense", yax.configure(use_bias=True), mox)
    edited = yax.sub("//Dense", yax.configure(use_bias=True), mox, resize=True)
    assert_same_model(edited, nn.Dense(3).apply, randomised(yax.migrate(edited, variables)), X)


def test_what_would_be_ignored_or_leak_is_refused():
    mox, variables = traced(net(norm=BatchNorm), **STATS)
    for query, repl, base, message in [
        (
            "//Dense",
            yax.configure(dtype="float32"),
            yax.sub("//Net", yax.cast("float16"), mox),
            "earlier `cast`",
        ),
        ("//BatchNorm", yax.wrap(lambda f, x: jax.checkpoint(f)(x)), mox, "escaped"),
        ("//Dense", nn.Dense(4).bind(variables), mox, "bound module"),
    ]:
        with pytest.raises(yax.EditError, match=message):
            yax.sub(query, repl, base)


@pytest.mark.parametrize("model", [Net, partial(Lifted, "scan")], ids=["plain", "scan"])
def test_configure_drops_the_weights_that_it_does_away_with(model):
    variables = randomised(model().init(KEY, X))
    edited = yax.sub("//Block/Dense", yax.configure(use_bias=False), yax.make_mox(model().apply)(variables, X))
    by_hand = model(partial(Block, dense=partial(nn.Dense, use_bias=False)))
    weights, expected = yax.migrate(edited, variables), by_hand.init(KEY, X)
    assert jax.tree.structure(weights) == jax.tree.structure(expected)
    assert edited.attrs["num_params"] == sum(leaf.size for leaf in jax.tree.leaves(expected))
    assert_same_model(edited, by_hand.apply, weights, X)


def test_configure_keeps_a_weight_that_is_declared_but_idle():
    class Scaled(nn.Module):
        on: bool = True

        @nn.compact
        def __call__(self, x):
            scale = self.param("scale", nn.initializers.ones, ())
            return x * scale if self.on else x

    variables = Scaled().init(KEY, X)
    edited = yax.sub("//Scaled", yax.configure(on=False), yax.make_mox(Scaled().apply)(variables, X))
    assert_close(yax.migrate(edited, variables), variables)


def test_a_wider_layer_computes_what_it_did_and_a_larger_vocabulary_keeps_its_rows():
    ids = jnp.array([[1, 4]])
    mox, variables = traced(nn.Sequential([nn.Embed(5, 4), nn.Dense(6), nn.relu, nn.Dense(2)]), ids)
    edited = yax.sub("//Embed", yax.configure(num_embeddings=7), mox, resize=True)
    edited = yax.sub("(//Dense)[1]", yax.configure(features=9), edited, resize=True)
    weights = yax.migrate(edited, variables)
    assert_close(edited(weights, ids), mox(variables, ids))
    assert_close(weights["params"]["layers_0"]["embedding"][:5], variables["params"]["layers_0"]["embedding"])
    assert weights["params"]["layers_1"]["kernel"][:, 6:].all()


def test_remat_of_layers_whose_argument_keeps_what_it_computed():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Vectors:
        array: jax.Array
        length = functools.cached_property(lambda self: jnp.linalg.norm(self.array))

    class Radial(nn.Module):
        @nn.compact
        def __call__(self, x, vectors):
            return nn.Dense(4)(x) * vectors.length

    mox, variables = traced(Around(lambda _, x: Radial()(Radial()(x, vectors := Vectors(x)), vectors)))
    assert_same_model(yax.sub("//Radial", yax.remat(), mox), mox, variables, X)
