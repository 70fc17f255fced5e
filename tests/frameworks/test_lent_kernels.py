"""Recipes on a kernel that its layer gets by a detour: through a derivative rule, another `apply` or `eqx.tree_at`."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.checks import KEY, assert_close, normal, randomised

import yax_nb as yax

X = normal(4)


class Ruled(nn.Module):
    @nn.compact
    def __call__(self, x):
        def call(layer, x):
            return layer(x)

        return nn.custom_vjp(call, lambda layer, x: nn.vjp(call, layer, x), lambda back, g: back(g))(nn.Dense(4), x)


class Unbound(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = (layer := nn.Dense(4))(x)
        again, variables = layer.unbind()
        return y + again.apply(variables, 2 * x)


@pytest.mark.filterwarnings("ignore:.*Dense_0/(lora|kernel):yax_nb.YaxWarning")
@pytest.mark.parametrize("order", [1, -1], ids=["quantize first", "lora first"])
@pytest.mark.parametrize("model", [Ruled(), Unbound()], ids=["custom_vjp", "unbind"])
def test_qlora(model, order):
    variables = model.init(KEY, X)
    edited = yax.make_mox(model.apply)(variables, X)
    for recipe in [yax.quantize(8), yax.lora(2)][::order]:
        edited = yax.sub("//Dense", recipe, edited)
    adapter, rest = yax.split("//*[@added]", edited, yax.migrate(edited, variables))

    def by_hand(adapter):
        own = yax.join(adapter, rest)["params"]["Dense_0"]
        kernel = own["kernel"]["q"] * own["kernel"]["scale"] + own["lora"]["a"] @ own["lora"]["b"]
        return jnp.sin(model.apply({"params": {"Dense_0": {"kernel": kernel, "bias": own["bias"]}}}, X)).sum()

    ours = jax.value_and_grad(lambda adapter: jnp.sin(edited(yax.join(adapter, rest), X)).sum())
    assert_close(ours(randomised(adapter)), jax.value_and_grad(by_hand)(randomised(adapter)))


class Masked(eqx.Module):
    layer: eqx.nn.Linear

    def __call__(self, x):
        return eqx.tree_at(lambda layer: layer.weight, self.layer, self.layer.weight * jnp.tri(4))(x)


def test_a_layer_that_is_given_a_changed_kernel_is_adapted_from_the_module_around_it():
    model = Masked(eqx.nn.Linear(4, 4, use_bias=False, key=KEY))
    mox = yax.make_mox(model)(X)
    with pytest.raises(yax.EditError, match="select the module around it"):
        yax.sub("//Linear", yax.lora(2), mox)
    tuned = randomised(yax.migrate(yax.sub("//Masked", yax.lora(2), mox), model))
    a, b = jax.tree.leaves(eqx.tree_at(lambda model: model.layer.weight, tuned, None))
    assert_close(tuned(X), ((tuned.layer.weight + (a @ b).T) * jnp.tri(4)) @ X)


def test_an_untraced_method_cannot_replace_an_adapted_kernel():
    class Model(Masked):
        masked = Masked.__call__

        def __call__(self, x):
            return self.layer(x)

    model = Model(eqx.nn.Linear(4, 4, key=KEY))
    tuned = yax.migrate(yax.sub("//Linear", yax.lora(2), yax.make_mox(model)(X)), model)
    with pytest.raises(yax.EditError, match="replaces layer/weight"):
        tuned.masked(X)


def test_an_adapter_goes_in_before_a_mask_that_map_variables_applies():
    class Causal(nn.Module):
        @nn.compact
        def __call__(self, x):
            masked = nn.map_variables(
                nn.Dense, "params", lambda own: jax.tree.map(jnp.triu, own), init=self.is_initializing()
            )
            return masked(4, use_bias=False, name="layer")(x)

    variables = Causal().init(KEY, X)
    edited = yax.sub("//Causal", yax.lora(2), yax.make_mox(Causal().apply)(variables, X))
    weights = randomised(yax.migrate(edited, variables))
    own = weights["params"]["layer"]
    expected = X @ jnp.triu(own["kernel"] + own["lora"]["a"] @ own["lora"]["b"])
    assert_close((edited(weights, X), Causal().apply(yax.merge(edited, weights), X)), (expected, expected))


def test_kernels_that_are_concatenated_for_one_product():
    model, x = nn.RNN(nn.OptimizedLSTMCell(4)), normal(1, 3, 4)
    variables = model.init(KEY, x)
    edited = yax.sub("//RNN", yax.lora(2), yax.make_mox(model.apply)(variables, x))
    adapters, rest = yax.split("//*[@added]", edited, yax.migrate(edited, variables))
    adapters, by_hand = randomised(adapters), jax.tree.map(jnp.copy, variables)
    assert len(adapters["params"]["cell"]) == 8
    for name, adapter in adapters["params"]["cell"].items():
        by_hand["params"]["cell"][name.split("_")[1]]["kernel"] += adapter["a"] @ adapter["b"]
    assert_close(edited(yax.join(adapters, rest), x), model.apply(by_hand, x))


class Stepping(eqx.Module):
    layer: eqx.nn.Linear

    def __call__(self, x):
        return self.layer(x)

    def after_a_step(self, x):
        gradient = eqx.filter_grad(lambda layer: jnp.sum(layer(x) ** 2))(self.layer)
        return (self.layer.weight - 0.1 * gradient.weight) @ x


def test_an_inner_gradient_is_that_of_the_plain_kernel_or_is_refused():
    model = Stepping(eqx.nn.Linear(4, 4, key=KEY))
    edited = yax.sub("//Linear", yax.factorize(4), yax.make_mox(model)(X))
    migrated = yax.migrate(edited, model)
    assert_close(eqx.filter_jit(lambda model, x: model.after_a_step(x))(migrated, X), model.after_a_step(X))
    with pytest.raises(yax.EditError, match="computes a new layer/weight"):
        migrated.after_a_step(X)
