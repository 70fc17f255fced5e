"""Edits that meet, in NNX models."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support.checks import assert_close, normal, randomised, trained
from support.nnx_models import linear

import yax_nb as yax

X = normal(2, 4)


def test_nnx_refuses_to_move_a_shared_module_from_under_its_edit():
    shared = linear(0)
    mox = yax.make_mox(nnx.Sequential(nnx.Sequential(shared), nnx.Sequential(shared)))(X)
    with pytest.raises(yax.EditError, match="would undo the `lora`"):
        yax.sub("/*/*/Sequential[1]", linear(1), yax.sub("//Linear", yax.lora(2), mox))


def test_a_module_that_is_handed_to_a_replacement_keeps_its_edits():
    class Head(nnx.Module):
        def __call__(self, x, projection):
            return projection(x)

    class Top(nnx.Module):
        def __init__(self):
            self.projection, self.head = linear(0), Head()

        def __call__(self, x):
            return self.head(self.projection(x), self.projection)

    first = yax.sub("//Linear", yax.wrap(lambda f, x: 2 * f(x)), yax.make_mox(model := Top())(X))
    assert_close(yax.migrate(yax.sub("//Head", Head(), first), model)(X), 2 * linear(0)(2 * linear(0)(X)))


def test_the_mask_of_one_nnx_copy_leaves_out_the_others():
    model = nnx.Sequential(linear(0), linear(1))
    mox = yax.sub("//Linear", linear(2), original := yax.make_mox(model)(X))
    new = yax.migrate(mox, model, since=original)
    assert jax.tree.leaves(yax.mask("(//Linear)[1]", mox, new)) == [True, True, False, False]
    assert len({leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(new)}) == 4


def test_adapters_train_in_a_frozen_nnx_model_that_is_traced_again():
    model = nnx.Sequential(linear(0))
    frozen = yax.migrate(yax.sub("/*/*", yax.freeze(), yax.make_mox(model)(X)), model)
    tuned = yax.migrate(yax.sub("//Linear", yax.lora(2), yax.make_mox(frozen)(X)), frozen)
    assert trained(lambda model: model(X), tuned) == {"layers/0/lora/b"}


def test_an_adapter_shared_by_two_frozen_towers_gets_its_whole_gradient():
    shared = linear(0)
    model = nnx.Sequential(nnx.Sequential(shared), nnx.Sequential(shared))
    mox = yax.sub("//Linear", yax.lora(2), yax.sub("/*/*/Sequential", yax.freeze(), yax.make_mox(model)(X)))
    tuned = yax.migrate(mox, model)
    a = tuned.layers[0].layers[0].lora.a[...]

    def by_hand(b):
        hidden = shared(X) + X @ a @ b
        return (shared(hidden) + hidden @ a @ b).sum()

    grads = nnx.grad(lambda model: model(X).sum())(tuned)["layers"][0]["layers"][0]
    assert_close(grads["lora"]["b"][...], jax.grad(by_hand)(jnp.zeros((2, 4))))
    assert "kernel" not in grads


def test_a_migrated_model_warns_when_its_query_would_match_more():
    class Top(nnx.Module):
        def __init__(self):
            self.main, self.extra, self.deterministic = linear(0), linear(1), True

        def __call__(self, x):
            return self.main(x) if self.deterministic else self.main(x) + self.extra(x)

    new = yax.migrate(yax.sub("//Linear", yax.freeze(), yax.make_mox(Top())(X)), Top())
    assert_close(new(X), linear(0)(X))
    new.train()
    with pytest.warns(yax.YaxWarning, match="matches 1 more"):
        new(X)


def test_an_earlier_edit_misses_a_part_of_a_replacement_that_is_called_directly():
    model = nnx.Sequential(nnx.Sequential(linear(0)))
    mox = yax.sub("//Linear", yax.skip(), original := yax.make_mox(model)(X))
    new = yax.migrate(yax.sub("/*/*/Sequential", nnx.Sequential(linear(1)), mox), model, since=original)
    assert_close([new(X), new.layers[0].layers[0](X)], [linear(1)(X)] * 2)


def test_dropouts_that_are_added_to_a_migrated_model_draw_other_masks():
    model, dropout = nnx.Sequential(linear(0), linear(1)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    for _ in range(2):
        model = yax.migrate(yax.sub("(//Linear)[1]", dropout, yax.make_mox(model)(X)), model)
    first, second = (layer(jnp.ones(64)) for layer in model.layers)
    assert (first != second).any()


def test_a_migrated_model_keeps_its_edits_as_a_replacement():
    part, model = nnx.Sequential(linear(1), nnx.relu), nnx.Sequential(nnx.Sequential(linear(0)))
    doubled = yax.sub("//Linear", yax.wrap(lambda f, x: 2 * f(x)), yax.make_mox(part)(X))
    part = yax.migrate(yax.sub("//relu", yax.call(jnp.sin), doubled), part)
    mox = yax.sub("/*/*/Sequential", part, original := yax.make_mox(model)(X))
    new = yax.migrate(mox, model, since=original)
    assert_close([mox(new, X), new(X)], [jnp.sin(2 * linear(1)(X))] * 2)


@pytest.mark.parametrize(
    "edit", [("//Encoder", yax.freeze()), ("//relu", yax.call(jnp.sin))], ids=["module", "equation"]
)
def test_a_method_that_was_not_traced_warns_that_it_is_not_edited(edit):
    class Encoder(nnx.Module):
        def __init__(self):
            self.first = linear(0)

        def __call__(self, x):
            return nnx.relu(self.first(x))

        def features(self, x):
            return nnx.relu(self.first(x))

        def width(self):
            return self.first.out_features

    model = nnx.Sequential(Encoder())
    encoder = yax.migrate(yax.sub(*edit, yax.make_mox(model)(X)), model).layers[0]
    assert encoder.width() == 4
    with pytest.warns(yax.YaxWarning, match="`features` was not traced"):
        encoder.features(X)


def test_a_configured_field_of_a_migrated_model_is_pinned():
    model, x = nnx.Sequential(nnx.Dropout(0.25, deterministic=True, rngs=nnx.Rngs(0))), jnp.ones(64)
    new = yax.migrate(yax.sub("//Dropout", yax.configure(rate=0.5, deterministic=False), yax.make_mox(model)(x)), model)
    new.eval()
    assert set(new(x).tolist()) == {0, 2}
    new.set_attributes(rate=0.0)
    with pytest.warns(yax.YaxWarning, match="`rate` of layers/0 was set to 0.0, but `configure` holds it at 0.5"):
        new(x)


def test_models_that_are_migrated_alike_have_one_structure():
    model = nnx.Sequential(linear(0))
    mox = yax.sub("//Linear", yax.lora(2), yax.make_mox(model)(X))
    one, other = (randomised(yax.migrate(mox, model), seed) for seed in (0, 1))
    assert_close(jax.tree.map(lambda a, b: b, one, other)(X), other(X))


def test_a_cast_takes_a_cache_that_comes_later():
    model, x = nnx.Sequential(nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0))), X[None]
    new = yax.migrate(yax.sub("//MultiHeadAttention", yax.cast(jnp.bfloat16), yax.make_mox(model)(x)), model)
    new.set_attributes(decode=True)
    new.layers[0].init_cache(x.shape)
    assert_close(new(x[:, :1]), model(x[:, :1]), 0.05)
    assert new.layers[0].cached_key.dtype == jnp.float32 and new.layers[0].cached_key[:, 0].all()
