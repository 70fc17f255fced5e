"""tunix's Qwen 3 and its sampler, tiny and randomly weighted. Run it with `make interop-tunix`."""

import jax
import numpy as np
import pytest
from flax import nnx

import yax_nb as yax
from interop.oracles import assert_same, distance

pytestmark = pytest.mark.filterwarnings("ignore", "error::yax_nb.YaxWarning")

LAYERS, VOCABULARY, LENGTH = 2, 40, 6
IDS = np.random.default_rng(0).integers(3, VOCABULARY, (2, LENGTH), np.int32)
CALL = IDS, np.tile(np.arange(LENGTH), (2, 1)), None, np.tile(np.tri(LENGTH, dtype=bool), (2, 1, 1))


class Digits:
    """A tokenizer whose texts are the numbers of their tokens."""

    def encode(self, text):
        return list(map(int, text.split()))

    def decode(self, ids):
        return " ".join(map(str, ids))

    def pad_id(self):
        return 0

    def bos_id(self):
        return 1

    def eos_id(self):
        return VOCABULARY


@pytest.fixture(scope="module")
def model():
    from tunix.models.qwen3.model import ModelConfig, Qwen3

    sizes = {"embed_dim": 16, "hidden_dim": 24, "num_heads": 4, "head_dim": 8, "num_kv_heads": 2}
    config = ModelConfig(num_layers=LAYERS, vocab_size=VOCABULARY, rope_theta=10_000, norm_eps=1e-6, **sizes)
    model, rng = Qwen3(config, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    nnx.update(
        model, jax.tree.map(lambda x: x + rng.normal(0, 0.2, x.shape).astype(x.dtype), nnx.state(model, nnx.Param))
    )
    model.num_embed = VOCABULARY  # the sampler reads it, and Qwen 3 lacks it
    return model


@pytest.fixture(scope="module")
def tuned(model):
    """The Mox with QLoRA, and its model with adapters that are not zero."""
    small = yax.sub("//DecoderLayer//Einsum | //MLP//Linear", yax.nf4(8), yax.make_mox(model)(*CALL))
    edited = yax.sub("//Attention//Einsum", yax.lora(2), small)
    adapters, rest = yax.split("//*[@added]", edited, yax.migrate(edited, model))
    rng = np.random.default_rng(1)
    return edited, yax.join(jax.tree.map(lambda x: x + rng.normal(0, 0.3, x.shape).astype(x.dtype), adapters), rest)


def sampler(model):
    from tunix.generate.sampler import CacheConfig, Sampler

    return Sampler(model, Digits(), CacheConfig(cache_size=32, num_layers=LAYERS, num_kv_heads=2, head_dim=8))


def sampled(sampler):
    return sampler(["5 6 7", "9 10 11 12"], max_generation_steps=6, return_logits=True)


def test_the_sampler_runs_a_migrated_model(model, tuned):
    ours, merged, plain = (sampled(sampler(each)) for each in (tuned[1], yax.merge(*tuned), model))
    assert ours.text == merged.text and distance(ours.logits[0][0], plain.logits[0][0]) > 0.01
    assert_same(list(ours.logits), list(merged.logits))


def test_the_samplers_own_loop_is_traced_and_edited(model):
    own, calls = sampler(model), []
    decode = own._compiled_decode_fn
    own._compiled_decode_fn = lambda params, state: (calls.append((params, state)), own._decode_fn(params, state))[1]
    sampled(own)
    mox = yax.make_mox(own._decode_fn)(*calls[0])
    assert yax.query("count(//while//DecoderLayer)", mox) == LAYERS
    assert mox.attrs["num_params"] == sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
    halved, by_hand = yax.sub("//MLP", yax.wrap(lambda f, x: f(x) / 2), mox), nnx.clone(model)
    for layer in by_hand.layers:
        layer.mlp.down_proj.kernel[...] /= 2
    params = sampler(by_hand).model_def_and_state()[1]
    assert_same(halved(*calls[0]).logits_buffer, decode(params, calls[0][1]).logits_buffer)


def test_attention_is_found_and_adapters_go_through_peft(model, tuned, tmp_path):
    mox = yax.make_mox(model)(*CALL)
    with pytest.warns(yax.YaxWarning, match="mask or bias that is an argument"):
        flash = yax.sub("/*", yax.flash_attention(2), mox)
    assert yax.query("count(//flash_attention)", flash) == LAYERS
    assert_same(flash(model, *CALL)[0], model(*CALL)[0])
    adapters = yax.split("//*[@added]", *tuned)[0]
    yax.save(tmp_path, tuned[0], adapters, format="peft", names={"^layers": "model.layers"})
    assert_same(
        nnx.to_pure_dict(nnx.state(yax.load(tmp_path, mox, model)[1], nnx.LoRAParam)), nnx.to_pure_dict(adapters)
    )
