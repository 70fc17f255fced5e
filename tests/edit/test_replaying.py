"""What `replay` finds in a trace that differs from the edited one, and what `pickle` keeps."""

import pickle

import cloudpickle
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState
from support.checks import KEY, assert_close, normal, randomised

import yax_nb as yax

X = normal(1, 3, 4)


class Translator(nn.Module):
    def setup(self):
        self.encoder, self.decoder, self.head = nn.Dense(4), nn.Dense(4), nn.Dense(4)

    def __call__(self, x):
        return self.decode(self.encoder(x))

    def decode(self, x):
        return self.head(jnp.tanh(jnp.tanh(self.decoder(x))))


class Attending(nn.Module):
    decode: bool = False

    @nn.compact
    def __call__(self, x):
        mask = None if self.decode else nn.make_causal_mask(x[..., 0])
        return nn.Dense(4)(nn.relu(nn.MultiHeadAttention(2, decode=self.decode)(x, mask=mask)))


MODEL = Translator()
VARIABLES = randomised(jax.eval_shape(MODEL.init, KEY, X))
MOX = yax.make_mox(MODEL.apply)(VARIABLES, X)
DECODING = yax.make_mox(lambda variables, x: MODEL.apply(variables, x, method="decode"))(VARIABLES, X)


def dense(name, x):
    return x @ VARIABLES["params"][name]["kernel"] + VARIABLES["params"][name]["bias"]


def test_a_decoding_step_continues_the_forward_pass():
    variables = randomised(jax.eval_shape(Attending().init, KEY, X))
    mox = yax.make_mox(Attending().apply)(variables, X)
    edited = yax.sub("//DenseGeneral", yax.lora(2), yax.sub("//relu", yax.call(jnp.sin), mox))
    weights, cache = randomised(yax.migrate(edited, variables)), Attending(True).init(KEY, X)["cache"]

    def step(variables, cache, x):
        out, state = Attending(True).apply({**variables, "cache": cache}, x, mutable="cache")
        return out, state["cache"]

    step = jax.jit(yax.replay(edited, yax.make_mox(step)(variables, cache, X[:, :1])))
    expected = edited(weights, X)
    for at in range(3):
        out, cache = step(weights, cache, X[:, at : at + 1])
        assert_close(out, expected[:, at : at + 1])


def test_a_position_in_the_query_keeps_meaning_that_node():
    edited = yax.sub("(//tanh)[2]", yax.call(jnp.sin), yax.sub("(//Dense)[2]", yax.skip(), MOX))
    with pytest.warns(yax.YaxWarning, match="matches 1 more.*head"):
        replayed = yax.replay(edited, DECODING)
    assert_close(replayed(yax.migrate(replayed, VARIABLES), X), dense("head", jnp.sin(jnp.tanh(X))))


def test_a_missing_match_is_named_and_may_be_left_out():
    edited = yax.sub("//Dense", yax.lora(2), MOX)
    with pytest.raises(yax.EditError, match=r"lacks: Dense \(`__call__` of encoder\)\. .*missing_ok=True"):
        yax.replay(edited, DECODING)
    weights = randomised(yax.migrate(edited, VARIABLES))
    expected = MODEL.apply(yax.merge(edited, weights), X, method="decode")
    assert_close(yax.replay(edited, DECODING, missing_ok=True)(weights, X), expected)


def test_what_cannot_be_told_apart_is_refused():
    first = yax.sub(
        yax.XPath("//tanh[1] | //tanh[3]", missing_ok=True),
        yax.call(jnp.sin),
        yax.make_mox(lambda x: jnp.tanh(jnp.tanh(x)))(X),
    )
    with pytest.raises(yax.EditError, match="another number of times"):
        yax.replay(first, yax.make_mox(lambda x: jnp.tanh(jnp.tanh(jnp.tanh(x))))(X))
    by_size = yax.sub("//Dense", yax.rule(lambda _, node: yax.remat() if node.attrs["flops"] > 50 else node), MOX)
    with pytest.raises(yax.EditError, match=r"put yax.remat\(\) at Dense.*chooses nothing"):
        yax.replay(by_size, yax.make_mox(MODEL.apply)(VARIABLES, X[:, :1]))


def test_no_edit_applies_twice():
    doubled = yax.sub("//Dense", yax.wrap(lambda f, x: 2 * f(x)), MOX)
    assert yax.replay(doubled, doubled) is doubled
    with pytest.raises(yax.EditError, match="would apply twice"):
        yax.replay(doubled, yax.make_mox(lambda variables, x: doubled(variables, x))(VARIABLES, X))
    with pytest.raises(yax.EditError, match="takes an edited Mox"):
        yax.replay("//Dense", MOX)


@pytest.mark.parametrize(
    "recipe",
    [
        yax.cast(jnp.bfloat16),
        yax.configure(use_bias=False),
        yax.fake_quantize(4),
        yax.freeze(),
        yax.patch(jnp.ones(4)),
        yax.remat(),
        yax.skip(),
        yax.query("//tanh", MOX)[0],
    ],
    ids=lambda recipe: getattr(recipe, "label", "node"),
)
def test_each_recipe_is_pickled(recipe):
    edited = yax.sub(yax.XPath("//Dense[@name=$name]", name="decoder"), recipe, MOX)
    again = pickle.loads(pickle.dumps(edited))
    assert_close(again(yax.migrate(again, VARIABLES), X), edited(yax.migrate(edited, VARIABLES), X))


def test_a_train_state_is_pickled():
    edited = yax.sub("//Dense", yax.lora(2), MOX)
    weights = randomised(yax.migrate(edited, VARIABLES))
    state = pickle.loads(cloudpickle.dumps(TrainState.create(apply_fn=edited, params=weights, tx=optax.sgd(0.1))))
    assert_close(state.apply_fn(state.params, X), MODEL.apply(yax.merge(edited, weights), X))


def test_a_list_of_nodes_too_long_for_a_query():
    def chain(x):
        for _ in range(700):
            x = jnp.tanh(x)
        return x

    mox = yax.make_mox(chain)(X)
    edited = yax.sub(yax.query("//tanh", mox)[1:], yax.skip(), mox)
    assert_close(yax.replay(edited, yax.make_mox(chain)(X[0]))(X[0]), jnp.tanh(X[0]))
