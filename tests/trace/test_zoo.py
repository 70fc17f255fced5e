"""Real architectures give Flax's own values, gradients and state, and known counts."""

import functools

import jax
import numpy as np
import pytest
from support.checks import assert_tight
from support.tracing_checks import (
    assert_same_program,
    assert_sound,
    count_params,
    nodes,
    of_type,
    paths,
    run,
    tagged,
    traced,
)
from support.zoo import ZOO

import yax_nb as yax


def apply_of(specimen, fn=None):
    return functools.partial(fn or specimen.model.apply, **specimen.kwargs)


def gradient_of(specimen, fn=None):
    """Gives the gradient of the params, and all that the call returns."""

    def loss(params, variables, *args):
        out = apply_of(specimen, fn)({**variables, "params": params}, *args)
        return (jax.tree.leaves(out)[0] ** 2).mean(), out

    return lambda variables, *args: jax.grad(loss, has_aux=True)(variables["params"], variables, *args)


@pytest.mark.parametrize("name", ZOO)
def test_values_gradients_and_state_equal_those_of_apply(name):
    specimen = ZOO[name]
    args = (specimen.variables, *specimen.args)
    with jax.checking_leaks():
        mox = yax.make_mox(specimen.model.apply)(*args, **specimen.kwargs)
    programs = gradient_of(specimen, mox), gradient_of(specimen)
    assert_same_program(*programs, *args)
    if name not in ("seq2seq", "scanned"):  # slow to compile, and the same StableHLO gives the same numbers
        assert_same_program(*programs, *args, verbatim=False)


@pytest.mark.parametrize("name", ZOO)
def test_the_tree_of_a_model_and_of_its_gradient(name):
    specimen = ZOO[name]
    args = (specimen.variables, *specimen.args)
    mox = traced(apply_of(specimen), *args)
    with jax.checking_leaks():
        gradient = yax.make_mox(gradient_of(specimen))(*args)
    assert_sound(gradient)
    owners = {tuple(key.key for key in path[:-1]) for path, _ in jax.tree.leaves_with_path(args[0]["params"])}
    assert set(map("/".join, owners)) <= set(paths(mox, "forward")) & set(paths(gradient, "backward"))
    assert paths(gradient) == paths(mox)
    assert mox.attrs["num_params"] == gradient.attrs["num_params"] == count_params(specimen.variables)
    assert 2 * mox.attrs["flops"] < gradient.attrs["flops"] < 4.5 * mox.attrs["flops"]


@pytest.mark.parametrize("name", [name for name in ZOO if ZOO[name].init_args is None])
def test_a_model_needs_no_weights(name):
    specimen = ZOO[name]
    mox = yax.make_mox(specimen.model)(*specimen.args, **specimen.kwargs)
    assert mox.attrs["num_params"] == count_params(specimen.variables)


def test_decoding_token_by_token():
    specimen = ZOO["seq2seq"]
    source, first = specimen.args
    mox = yax.make_mox(specimen.model.apply)(specimen.variables, source, first, mutable=["cache"])

    def decode(apply, variables):
        def step(cache, token):
            logits, cache = apply({**variables, **cache}, source, token[:, None], mutable=["cache"])
            return cache, logits

        return jax.lax.scan(step, {"cache": variables["cache"]}, source.T)

    cache, _ = decoded = run(functools.partial(decode, mox), specimen.variables)
    assert cache["cache"]["decoder"]["attn"]["cache_index"] == 4
    assert_tight(decoded, run(functools.partial(decode, specimen.model.apply), specimen.variables))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Transformers' own, on JAX
def test_distilgpt2():
    from transformers import FlaxGPT2LMHeadModel, GPT2Config

    model = FlaxGPT2LMHeadModel(GPT2Config(n_layer=6), _do_init=False)
    ids = np.zeros((1, 8), np.int32)
    mox = traced(lambda params, ids: model(ids, params=params).logits, model.params_shape_tree, ids)
    assert mox.attrs["num_params"] == 81_912_576
    assert mox.attrs["out_shape"] == (1, 8, 50257)
    assert len(of_type(mox, "FlaxConv1D")) == 24
    assert sum(node.name == "gelu" for node in tagged(mox, "function_call")) == 6
    (head,) = of_type(mox, "Dense")
    assert (head.attrs["path"], head.attrs["num_params"]) == ("lm_head", 50257 * 768)
    assert all("flops" in node.attrs for node in nodes(mox))
