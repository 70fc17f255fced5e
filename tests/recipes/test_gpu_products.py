"""The products that a GPU gets for quantised kernels. Without a GPU, the program that is lowered for one runs here."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.checks import KEY, assert_close, normal, randomised

import yax_nb as yax

FORMS = {"int8": yax.quantize(8), "int8 in groups": yax.quantize(8, 2), "int4": yax.quantize(4, 2), "nf4": yax.nf4(4)}
LAYERS = {
    "dense": (nn.Dense(5), (6,)),
    "heads": (nn.DenseGeneral((2, 5), axis=(-2, -1)), (3, 2)),
    "experts": (nn.Einsum((3, 5, 6), "bei,eoi->ebo"), (3, 6)),
    "bfloat16": (nn.Dense(5, dtype=jnp.bfloat16), (6,)),
}


def for_gpu(fn, *args):
    return jax.export.export(
        jax.jit(fn), platforms=["cuda"], disabled_checks=[jax.export.DisabledSafetyCheck.platform()]
    )(*args)


def quantised(layer, form, rows):
    (model, shape), recipe = LAYERS[layer], FORMS[form]
    variables = randomised(model.init(KEY, x := normal(rows, *shape)))
    small = yax.sub("/*/*", recipe, yax.make_mox(model.apply)(variables, x))
    return model, small, yax.migrate(small, variables), x


@pytest.mark.parametrize(
    ("layer", "form", "rows"),
    [
        *(("dense", form, 1) for form in FORMS),
        *((layer, *each) for layer in LAYERS for each in (("int8", 3), ("nf4", 1))),
    ],
)
def test_few_rows_give_the_decoded_kernels_product(layer, form, rows):
    model, small, weights, x = quantised(layer, form, rows)
    exported, plain = for_gpu(small, weights, x), yax.merge(small, weights)
    assert_close(exported.call(weights, x), model.apply(plain, x), 0.02 if layer == "bfloat16" else 1e-5)
    lowered = jax.jit(small).trace(weights, x).lower(lowering_platforms=("cpu",))
    ours, others = (re.findall(r"stablehlo\.\w+", text) for text in (exported.mlir_module(), lowered.as_text()))
    assert ours != others and ("stablehlo.dot_general" in ours) == (form == "int8")


def test_the_gradient_through_adapters_and_a_mapped_call():
    model, small, weights, x = quantised("dense", "nf4", 1)
    tuned = yax.sub("//Dense", yax.lora(2), small)
    adapters, rest = yax.split("//LoRA", tuned, yax.migrate(tuned, weights))
    both = jax.value_and_grad(lambda adapters, x: jnp.sin(tuned(yax.join(adapters, rest), x)).sum(), (0, 1))
    assert_close(for_gpu(both, adapters := randomised(adapters), x).call(adapters, x), both(adapters, x))
    mapped, many = jax.vmap(small, (None, 0)), normal(4, 1, 6)
    assert_close(for_gpu(mapped, weights, many).call(weights, many), model.apply(yax.merge(small, weights), many))


@pytest.mark.parametrize("query", ["//quantize", "//quantize//mul", "//dot_general"])
def test_an_edit_of_the_decoding_or_the_product_holds_on_a_gpu(query):
    model, small, weights, x = quantised("dense", "int8", 1)
    doubled, plain = yax.sub(query, yax.wrap(lambda f, *args: 2 * f(*args)), small), yax.merge(small, weights)
    plain["params"]["kernel"] *= 2
    assert_close(for_gpu(doubled, weights, x).call(weights, x), model.apply(plain, x))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("form", ["int8", "nf4"])
def test_a_sharded_kernel(form, kind):
    model, x = nn.Dense(4, use_bias=False), normal(1, 8)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), axis_types=(kind,))):
        variables, x = jax.device_put(model.init(KEY, x), jax.P(None, "model")), jax.device_put(x, jax.P())
        small = yax.sub("//Dense", FORMS[form], yax.make_mox(model.apply)(variables, x))
        weights = yax.migrate(small, variables)
        assert_close(for_gpu(small, weights, x).call(weights, x), model.apply(yax.merge(small, weights), x))
