"""What the code of a migrated NNX model sees of its kernels where it was not traced, or shares or copies them."""

import copy

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support.checks import assert_close, normal

import yax_nb as yax

X, B = normal(4), normal(2, 4)
shared_helper = jax.jit(lambda layer, x: x @ layer.kernel[...])


@jax.custom_vjp
def with_own_rule(layer, x):
    return x @ layer.kernel[...]


with_own_rule.defvjp(
    lambda layer, x: (x @ layer.kernel[...], layer),
    lambda layer, g: (jax.tree.map(jnp.zeros_like, layer), layer.kernel[...] @ g),
)


class Model(nnx.Module):
    def __init__(self):
        self.a = nnx.Linear(4, 4, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.a(x) + copy.deepcopy(self.a)(2 * x)

    @property
    def matrix(self):
        return self.a.kernel[...]

    def stream(self, x):
        yield x @ self.a.kernel[...]

    def closure(self):
        return lambda x: x @ self.a.kernel[...]

    def closure_over_a_layer(self):
        layer = self.a
        return lambda x: x @ layer.kernel[...]

    def halved(self, x):
        return jax.tree.map(lambda array: array / 2, self.a)(x)

    def __matmul__(self, x):
        return x @ self.a.kernel[...]

    @staticmethod
    def static(model, x):
        return x @ model.a.kernel[...]

    def helped(self, x):
        return shared_helper(self.a, x)

    def ruled(self, x):
        return with_own_rule(self.a, x).sum()

    def swap(self):
        self.a.kernel = nnx.Param(self.a.kernel[...] * jnp.tri(4))


class Aliased(Model):
    def __init__(self):
        super().__init__()
        self.tied = self.a.kernel

    def head(self, x):
        return x @ self.tied[...].T


def adapted(cls=Model):
    """The edited Mox, its model with an adapter that is not zero, and the same by hand."""
    edited = yax.sub("//Linear", yax.lora(2), yax.make_mox(cls())(X))
    model, by_hand = yax.migrate(edited, cls()), cls()
    model.a.lora.b[...] = B
    by_hand.a.kernel[...] += model.a.lora.a[...] @ B
    return edited, model, by_hand


USES = {
    "property": lambda model: X @ model.matrix,
    "generator": lambda model: next(model.stream(X)),
    "closure": lambda model: model.closure()(X),
    "closure over a layer": lambda model: model.closure_over_a_layer()(X),
    "generator under jit": lambda model: nnx.jit(lambda model, x: next(model.stream(x)))(model, X),
    "tree map under jit": lambda model: nnx.jit(lambda model, x: model.halved(x))(model, X),
    "operator": lambda model: model @ X,
    "static method": lambda model: model.static(model, X),
    "a jitted helper that was called from outside": lambda model: (shared_helper(model.a, X), model.helped(X))[1],
    "a derivative rule": lambda model: jax.grad(model.ruled)(X),
}


@pytest.mark.parametrize("use", USES)
def test_its_own_code_reads_the_decoded_kernel(use):
    _, model, by_hand = adapted()
    assert_close(USES[use](model), USES[use](by_hand))


def test_a_layer_that_plain_python_makes_of_the_stored_arrays_is_refused():
    with pytest.raises(yax.EditError, match=r"computes a new a/kernel from the stored arrays.*under `jit`"):
        adapted()[1].halved(X)


def test_it_reads_a_kernel_under_another_name():
    _, model, by_hand = adapted(Aliased)
    assert_close(model.head(X), by_hand.head(X))


def test_other_code_reads_what_is_stored_and_its_own_cannot_replace_that():
    _, model, _ = adapted()
    with pytest.raises(yax.EditError, match="replaces `kernel`"):
        model.swap()
    assert_close(model.a.kernel[...], Model().a.kernel[...])


def test_a_deep_copy_of_a_layer_has_the_layers_adapter():
    edited, model, by_hand = adapted()
    assert_close((model(X), edited(model, X), yax.merge(edited, model)(X)), (by_hand(X),) * 3)


def test_layers_that_share_a_quantised_kernel_get_an_adapter_each():
    pair = nnx.Sequential(*(nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(2)))
    pair.layers[1].kernel = pair.layers[0].kernel
    edited = yax.sub("//Linear", yax.lora(2), yax.sub("//Linear", yax.quantize(8), yax.make_mox(pair)(X)))
    model, expected = yax.migrate(edited, pair), X
    for layer in model.layers:
        layer.lora.b[...] = B
        expected = expected @ (layer.kernel.q[...] * layer.kernel.scale[...] + layer.lora.a[...] @ B)
    assert_close(model(X), expected)
