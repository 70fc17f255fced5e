"""Modules that take or stop a gradient in their own code, against the model with `W + AB` in place of `W`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.lax import stop_gradient
from support.checks import KEY, assert_close, normal, randomised, trained
from support.uncompiled import uncompiled

import yax_nb as yax

X = normal(3, 4)


class Layer(nn.Module):
    fn: object

    @nn.compact
    def __call__(self, x):
        return self.fn(x, self.param("kernel", nn.initializers.lecun_normal(), (4, 4)))


def force(x, kernel):
    return jax.grad(lambda x: jnp.tanh(x @ kernel).sum())(x)


def adapted(model, recipe):
    variables = model.init(KEY, X)
    edited = yax.sub("//Layer", recipe, yax.make_mox(model.apply)(variables, X))
    return edited, randomised(yax.migrate(edited, variables))


def with_gradient(fn, weights):
    return uncompiled(jax.value_and_grad(lambda weights: jnp.sin(fn(weights, X)).sum()), weights)


BODIES = {
    "a gradient": force,
    "a gradient between products": lambda x, kernel: force(x @ kernel, kernel) @ kernel,
    "a gradient in a scan": lambda x, kernel: jax.lax.scan(lambda x, _: (force(x, kernel), None), x, length=2)[0],
    "a stopped target": lambda x, kernel: x @ kernel - jnp.tanh(x) @ stop_gradient(kernel),
    "a stopped lookup": lambda x, kernel: x @ kernel.T - stop_gradient(kernel)[jnp.array([0, 2, 2])],
    "a lookup past the table": lambda x, kernel: x * jnp.take(kernel, jnp.array([0, 9, 2]), 0, fill_value=1),
    "straight through": lambda x, kernel: x @ (kernel + stop_gradient(jnp.sin(kernel) - kernel)),
}


@pytest.mark.parametrize("body", BODIES)
def test_an_adapter_goes_where_the_kernel_does(body):
    model = Layer(BODIES[body])
    edited, weights = adapted(model, yax.lora(2))

    def by_hand(weights, x):
        params = weights["params"]
        a, b = params["lora"]["a"], params["lora"]["b"]
        return BODIES[body](x, params["kernel"] + a @ b)

    assert_close(with_gradient(edited, weights), with_gradient(by_hand, weights), 1e-4)
    assert_close(model.apply(yax.merge(edited, weights), X), by_hand(weights, X), 1e-4)


@pytest.mark.parametrize(
    ("recipe", "names"), [(yax.lora(2), {"lora/a", "lora/b"}), (yax.dora(2), {"lora/a", "lora/b", "lora/magnitude"})]
)
def test_a_kernel_that_is_always_stopped_is_told_of(recipe, names):
    with pytest.warns(yax.YaxWarning, match="stops the gradient of kernel.*gets one all the same"):
        edited, weights = adapted(Layer(lambda x, kernel: x @ stop_gradient(kernel)), recipe)
    assert trained(lambda weights: edited(weights, X), weights) == names


class Descent(nn.Module):
    @nn.compact
    def __call__(self, x):
        x, energy = nn.Dense(4, name="before")(x), nn.Dense(1, name="energy")
        energy(x)
        return nn.Dense(4, name="after")(x - jax.grad(lambda x: jnp.tanh(energy(x)).sum())(x))


def test_a_module_that_takes_a_gradient_is_one_node():
    variables = Descent().init(KEY, X)
    mox = yax.make_mox(Descent().apply)(variables, X)
    assert yax.query("/*/*/@phase", mox) == ("forward",)
    assert yax.query("//Descent/Dense/@name", mox) == ("before", "energy", "energy", "energy", "after")
    assert yax.query("//Dense[@phase='backward']/@name", mox) == ("energy",)
    frozen = yax.sub("//Descent//Dense", yax.freeze(), mox)
    assert not trained(lambda variables: frozen(variables, X), variables)


def test_its_gradient_does_not_make_the_function_a_training_step():
    def fn(variables, x):
        return Descent().apply(variables, x) @ variables["params"]["after"]["kernel"]

    variables = Descent().init(KEY, X)
    tuned = yax.sub("//Dense[@name='after']", yax.lora(2), yax.make_mox(fn)(variables, X))
    weights = randomised(yax.migrate(tuned, variables))
    assert_close(tuned(weights, X), fn(yax.merge(tuned, weights), X), 1e-4)


def rounded(kernel):
    scale = jnp.abs(kernel).max(0) / 3
    return kernel + stop_gradient(jnp.round(kernel / scale) * scale - kernel)


def test_rounding_reaches_the_transposed_products():
    edited, weights = adapted(Layer(force), yax.fake_quantize(3))
    expected = with_gradient(lambda weights, x: force(x, rounded(weights["params"]["kernel"])), weights)
    assert_close(with_gradient(edited, weights), expected, 1e-4)


def test_adapters_go_on_its_quantised_layers():
    variables = Descent().init(KEY, X)
    small = yax.sub("//Descent", yax.quantize(8), yax.make_mox(Descent().apply)(variables, X))
    tuned = yax.sub("//Descent", yax.lora(1), small)
    adapters, rest = yax.split("//*[@added]", tuned, yax.migrate(tuned, variables))
    weights = yax.join(randomised(adapters), rest)
    assert_close(uncompiled(tuned, weights, X), Descent().apply(yax.merge(tuned, weights), X), 1e-4)


def test_an_estimate_is_refused_under_a_jvp():
    model = nn.Dense(4)
    mox = yax.make_mox(lambda v: jax.jvp(lambda x: model.apply(v, x), (X,), (X,))[0])(model.init(KEY, X))
    with pytest.raises(yax.YaxError, match=r"The model differentiates //Dense.*Leave out `estimate`"):
        yax.sweep("//Dense", yax.patch(0), mox, jnp.sum, estimate=True)


def test_a_tied_head_in_the_loss_of_a_step_is_no_update():
    model, ids = nn.Sequential([nn.Embed(5, 4)]), jnp.arange(3)
    variables = model.init(KEY, ids)

    def step(variables):
        grads = jax.grad(lambda v: jnp.sin(model.apply(v, ids) @ v["params"]["layers_0"]["embedding"].T).sum())
        return jax.tree.map(jnp.subtract, variables, grads(variables))

    mox = yax.make_mox(step)(variables)
    assert_close(yax.sub("//Embed", yax.freeze(), mox)(variables), variables, 0)
    with pytest.warns(yax.YaxWarning, match="also used outside the selection"):
        tuned = yax.sub("//Embed", yax.lora(2), mox)
    with pytest.raises(yax.EditError, match="also used without this adapter"):
        yax.merge(tuned, yax.migrate(tuned, variables))
