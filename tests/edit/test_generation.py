"""Edits of a decoding loop that makes its own cache: Transformers' `generate`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.checks import randomised

import yax_nb as yax

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Transformers' own, on JAX
IDS = jnp.array([[3, 4, 5]])
LAST = '//FlaxLlamaDecoderLayer[@name="1"]'


@pytest.fixture(scope="module")
def model():
    from transformers import FlaxLlamaForCausalLM, LlamaConfig

    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 8}
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2, pad_token_id=0, eos_token_id=20)
    return FlaxLlamaForCausalLM(config, _do_init=False)


@pytest.fixture(scope="module")
def llama(model):
    params = randomised(model.params_shape_tree)

    def generate(params):
        return model.generate(IDS, params=params, max_length=8).sequences

    return jax.jit(generate), params, yax.make_mox(generate)(params)


def silenced(params, *kernels):
    """With zeros for these kernels of the last layer."""
    params = jax.tree.map(lambda leaf: leaf, params)
    for module, name in kernels:
        params["model"]["layers"]["1"][module][name]["kernel"] *= 0
    return params


@pytest.mark.parametrize(
    ("query", "replacement", "kernels"),
    [
        (LAST, yax.skip(), [("mlp", "down_proj"), ("self_attn", "o_proj")]),
        (f"{LAST}/FlaxLlamaMLP", nn.Dense(8, kernel_init=nn.initializers.zeros), [("mlp", "down_proj")]),
    ],
    ids=["skip", "a new module"],
)
def test_taking_out_a_part(llama, query, replacement, kernels):
    generate, params, mox = llama
    edited = yax.sub(query, replacement, mox)
    assert edited(yax.migrate(edited, params)).tolist() == generate(silenced(params, *kernels)).tolist()


def test_edits_of_the_forward_pass_are_replayed_on_generate(llama, model):
    generate, params, mox = llama
    forward = yax.make_mox(lambda params: model(IDS, params=params).logits)(params)
    edited = yax.sub('(//Dense[@name="v_proj"])[1]', yax.lora(2), forward)
    adapters, rest = yax.split("//*[@added]", edited, yax.migrate(edited, params))
    weights = yax.join(jax.tree.map(lambda leaf: 10 * leaf, randomised(adapters)), rest)
    expected = generate(yax.merge(edited, weights)).tolist()
    assert yax.replay(edited, mox)(weights).tolist() == expected != generate(params).tolist()
