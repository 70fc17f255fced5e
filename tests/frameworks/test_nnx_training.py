"""Training and calling a model from `migrate` in other ways than it was traced."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import matrices
from support.checks import assert_close, normal

import yax_nb as yax

X, IDS = normal(8, 4), jnp.arange(5)


@pytest.fixture(scope="module")
def tuned():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    edited = yax.sub("//Linear", yax.lora(2), yax.make_mox(model)(X))
    return edited, yax.migrate(edited, model)


def test_state_reaches_what_was_joined_in_a_step(tuned):
    def three_steps(adapters, rest, join):
        step = nnx.jit(nnx.value_and_grad(lambda adapters, rest: jnp.sin(join(adapters, rest)(X)).sum()))
        return [step(adapters, rest)[0] for _ in range(3)], join(adapters, rest).layers[1].mean[...]

    graphdef, *states = nnx.split(nnx.clone(tuned[1]), nnx.LoRAParam, ...)
    expected = three_steps(*states, lambda *states: nnx.merge(graphdef, *states))
    assert_close(three_steps(*yax.split("//*[@added]", *tuned), yax.join), expected)
    assert not tuned[1].layers[1].mean[...].any()


def test_state_that_cannot_reach_it_is_refused(tuned):
    model = nnx.clone(tuned[1])

    def gradient():
        adapters, rest = yax.split("//*[@added]", tuned[0], model)
        return jax.eval_shape(jax.grad(lambda adapters: yax.join(adapters, rest)(X).sum()), adapters)

    for _ in ("traced", "from the cache"):
        with pytest.raises(yax.EditError, match=r"joined model changes a (BatchStat|RngCount)"):
            gradient()
    model.eval()
    assert len(jax.tree.leaves(gradient())) == 2


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(7, 4, rngs=nnx.Rngs(0))

    def encode(self, ids):
        return self.embed(ids)

    def __call__(self, ids):
        return self.encode(ids) @ self.embed.embedding.T


def called_after_tracing_encode(recipe):
    model = Tied()
    return yax.migrate(yax.sub("//Embed", recipe, yax.make_mox(model.encode)(IDS)), model)(IDS)


def test_an_untraced_call_that_reads_a_frozen_weight_elsewhere_warns():
    with pytest.warns(yax.YaxWarning, match="embed/embedding is also used"):
        called_after_tracing_encode(yax.freeze())


def test_an_untraced_call_reads_a_stored_table_as_it_is_decoded():
    table = matrices.rounded(Tied().embed.embedding[...], 8)
    assert_close(called_after_tracing_encode(yax.quantize(8)), table[IDS] @ table.T)


def test_an_untraced_method_reads_an_adapter_that_a_parent_holds_and_cannot_write_to_its_kernel():
    class Block(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.linear(x)

        def fused(self, x):
            return x @ self.linear.kernel if x.any() else x

        def halve(self):
            self.linear.kernel[...] /= 2

    tuned = yax.sub("//LoRA", yax.configure(alpha=5), yax.sub("//Block", yax.lora(2), yax.make_mox(Block())(X)))
    model = yax.migrate(tuned, Block())
    model.lora.b[...] += 1
    assert_close(model.fused(X), X @ (model.linear.kernel[...] + 2.5 * model.lora.a[...] @ model.lora.b[...]))
    with pytest.raises(yax.EditError, match="only a decoded copy"):
        model.halve()


def test_a_folded_norm_keeps_the_epsilon_that_was_traced():
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    model.eval()
    folded = yax.sub("//BatchNorm", yax.fold_batchnorm(), yax.make_mox(model)(X))
    model.layers[1].epsilon = 0.1
    with pytest.raises(yax.EditError, match="was folded with epsilon=1e-05"):
        yax.migrate(folded, model)(X)


def test_so_is_a_stream_that_the_model_draws_from_itself():
    class Noisy(nnx.Module):
        def __init__(self):
            self.linear, self.rngs = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.Rngs(1)

        def __call__(self, x):
            return self.linear(x) + jax.random.normal(self.rngs(), x.shape)

    picked, rest = yax.split("//Linear", yax.make_mox(model := Noisy())(X), model)
    with pytest.raises(yax.EditError, match="joined model changes a RngCount"):
        jax.eval_shape(jax.grad(lambda picked: yax.join(picked, rest)(X).sum()), picked)
