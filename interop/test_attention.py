"""`flash_attention` and `group` on other people's models, against those models as they are."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import yax_nb as yax
from interop import models, oracles
from interop.models import GEMMA, SEQ2SEQ, TOKENS, WIDTH, normal, tokens
from interop.oracles import assert_same, distance, flat, nested

pytestmark = [pytest.mark.filterwarnings("error::yax_nb.YaxWarning")]

LAYERS, HEADS = 3, 4
SHORT, LONG = 9, 1024  # squares, for ViT's patches
FLASH = yax.flash_attention(4)
ENCODER = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "intermediate_size": 24}


@dataclasses.dataclass
class Case:
    call: Callable  # (params, inputs, **options) -> the model's own output
    shapes: Any
    inputs: dict
    blocks: str
    values: str  # the path of the kernels that make the values, if they make nothing else
    attentions: int = LAYERS
    whole: str = "//module_call[@ephemeral='false'][not(ancestor::module_call[@ephemeral='false'])]"

    def run(self, params, inputs):
        return self.call(params, inputs).logits

    @functools.cached_property
    def params(self):
        return oracles.random_params(self.shapes)

    @functools.cached_property
    def mox(self):
        return yax.make_mox(self.run)(self.shapes, self.inputs)

    @functools.cached_property
    def flash(self):
        return yax.sub("/*", FLASH, self.mox)

    @functools.cached_property
    def grouped(self):
        return yax.group("attention", self.mox)

    @functools.cached_property
    def reference(self):
        return oracles.compiled(self.run, self.params, self.inputs, gradients=True)

    @functools.cached_property
    def expected(self):
        return self.reference(self.params, self.inputs)

    def results(self, fn, params=None):
        args = self.params if params is None else params, self.inputs
        return oracles.compiled(fn, *args, gradients=True)(*args)


def gemma(length):
    """With soft caps, grouped heads and a sliding window."""
    from gemma import gm

    kinds = (gm.nn.AttentionType.LOCAL_SLIDING,) * (LAYERS - 1) + (gm.nn.AttentionType.GLOBAL,)
    caps = {"final_logit_softcap": 30.0, "attn_logits_soft_cap": 2.0}
    module = gm.nn.Transformer(
        config=gm.nn.config.TransformerConfig(**GEMMA, **caps, attention_types=kinds), dtype=jnp.float32
    )
    ids = tokens(2, length) * padding(length)
    shapes = jax.eval_shape(module.init, jax.random.key(0), ids)["params"]

    def call(params, inputs):
        return module.apply({"params": params}, **inputs)

    return Case(call, shapes, {"tokens": ids}, "//Block[@attn_type='LOCAL_SLIDING']", "")


def padding(length):
    """On the left, so that a causal model has rows with no key at all."""
    return np.int32(np.arange(length) >= np.array([[0], [2]]))


@functools.cache
def case_of(name, length=SHORT):
    if name == "gemma":
        return gemma(length)
    import transformers as hf

    def case(cls, config, *facts, **options):
        model = getattr(hf, cls)(config, _do_init=False, **options)

        def call(params, inputs, method="__call__", **options):
            return getattr(model, method)(**inputs, params=params, **options)

        return Case(call, model.params_shape_tree, *facts)

    text = {"input_ids": tokens(2, length), "attention_mask": padding(length)}
    target = {"decoder_input_ids": tokens(2, length - 2, seed=1)}
    if name == "gpt2":
        config = hf.GPT2Config(
            **TOKENS, eos_token_id=2, n_embd=WIDTH, n_layer=LAYERS, n_head=HEADS, n_positions=length + 3
        )
        return case("FlaxGPT2LMHeadModel", config, text, "//FlaxGPT2Block", "")
    if name.startswith("bert"):
        config = hf.BertConfig(**TOKENS, **ENCODER, max_position_embeddings=length)
        inputs = {**text, "head_mask": np.abs(normal(LAYERS, HEADS))}
        facts = inputs, "//FlaxBertLayer", "/value/"
        return case("FlaxBertForMaskedLM", config, *facts, gradient_checkpointing=name == "bert_checkpointed")
    if name == "vit":
        side = math.isqrt(length)
        config, inputs = (
            hf.ViTConfig(**ENCODER, image_size=side, patch_size=1),
            {"pixel_values": normal(2, 3, side, side)},
        )
        return case("FlaxViTForImageClassification", config, inputs, "//FlaxViTLayer", "/value/")
    if name == "llama":
        config = hf.LlamaConfig(**TOKENS, **ENCODER, num_key_value_heads=2, max_position_embeddings=length + 3)
        return case("FlaxLlamaForCausalLM", config, text, "//FlaxLlamaDecoderLayer", "")
    if name == "t5":
        models.t5()  # which makes T5 run under this JAX
        config = hf.T5Config(
            **TOKENS, eos_token_id=2, d_model=WIDTH, d_kv=4, d_ff=24, num_layers=LAYERS, num_heads=HEADS
        )
        blocks = "//FlaxT5LayerCollection[position() > 1]"
        return case("FlaxT5ForConditionalGeneration", config, text | target, blocks, "/v/", 3 * LAYERS)
    sizes = SEQ2SEQ | {f"{side}_attention_heads": HEADS for side in ("encoder", "decoder")}
    config = hf.WhisperConfig(
        **sizes, num_mel_bins=6, max_source_positions=length, max_target_positions=length, begin_suppress_tokens=None
    )
    inputs, blocks = (
        {"input_features": normal(2, 6, 2 * length), **target},
        "//FlaxWhisperEncoderLayer | //FlaxWhisperDecoderLayer",
    )
    return case("FlaxWhisperForConditionalGeneration", config, inputs, blocks, "/v_proj/", 3 * config.encoder_layers)


NAMES = [
    "gpt2",
    "bert",
    "bert_checkpointed",
    "vit",
    "llama",
    "t5",
    "whisper",
    pytest.param("gemma", marks=pytest.mark.gemma),
]
every_model = pytest.mark.parametrize("name", NAMES)


def largest(fn, params, inputs):
    """The most elements of any array in the program of the gradient, as JAX hands it to XLA."""
    text = jax.jit(jax.grad(lambda params, inputs: fn(params, inputs).sum())).lower(params, inputs).as_text()
    return max(math.prod(map(int, shape.split("x"))) for shape in set(re.findall(r"tensor<([\dx]+)x[a-z]", text)))


@every_model
def test_flash_attention_gives_the_same_values_and_gradients(name):
    case = case_of(name)
    assert yax.query("count(//flash_attention)", case.flash) == case.attentions
    assert not yax.query(yax.XPath("//softmax", missing_ok=True), case.flash)
    assert_same(case.results(case.flash), case.expected)


@every_model
def test_no_array_is_quadratic(name):
    case = case_of(name, LONG)
    assert largest(case.flash, case.shapes, case.inputs) < LONG**2 / 4
    assert largest(case.run, case.shapes, case.inputs) > LONG**2


@every_model
@pytest.mark.parametrize("is_first", [True, False], ids=["flash_first", "roll_first"])
def test_it_goes_with_roll_and_remat(name, is_first):
    def edited(case):
        rolled = yax.sub(case.blocks, yax.roll(), case.flash if is_first else case.mox)
        return (
            rolled
            if is_first
            else yax.sub(
                "/*",
                FLASH,
                yax.sub(
                    yax.XPath("//scan/module_call | //scan/remat/module_call", missing_ok=True), yax.remat(), rolled
                ),
            )
        )

    case, long = case_of(name), case_of(name, LONG)
    mox = edited(case)
    assert yax.query("//scan//flash_attention", mox)
    out, grads = case.results(mox, yax.migrate(mox, case.params))
    assert_same((out, yax.merge(mox, grads)), case.expected)
    mox = edited(long)
    # The stacked hidden values are linear in the length, and 3/8 of this. One layer's mask would reach it.
    assert largest(mox, yax.migrate(mox, long.params), long.inputs) < LONG**2


@every_model
def test_in_bfloat16_it_is_as_near_as_the_model(name):
    case = case_of(name)
    low, both = (yax.sub(case.whole, yax.cast(jnp.bfloat16), each) for each in (case.mox, case.flash))
    assert set(yax.query("//flash_attention/@out_dtype", both)) == {"bfloat16"}
    for ours, theirs, exact in zip(case.results(both), case.results(low), case.expected):
        ours, theirs, exact = (np.concatenate([*map(np.ravel, jax.tree.leaves(x))]) for x in (ours, theirs, exact))
        assert distance(ours, exact) < 1.5 * distance(theirs, exact)


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_dropout_and_returned_weights_are_the_same_and_warned_of(name):
    case = case_of(name)

    def run(params, inputs):
        out = case.call(params, inputs, train=True, dropout_rng=jax.random.key(1), output_attentions=True)
        return jnp.concatenate([*map(jnp.ravel, jax.tree.leaves(out))])

    with pytest.warns(yax.YaxWarning) as caught:
        edited = yax.replay(case.flash, yax.make_mox(run)(case.shapes, case.inputs))
    said = " ".join(str(warning.message) for warning in caught)
    assert "for the random mask of its dropout" in said and "weights are returned" in said
    assert_same(case.results(edited), case.results(run))


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "whisper"])
def test_generate_gives_the_same_tokens(name):
    case = case_of(name)
    source = {key: value for key, value in case.inputs.items() if not key.startswith("decoder")}
    length = SHORT if "decoder_input_ids" in case.inputs else SHORT + 3

    def generate(params, inputs):
        return case.call(params, inputs, "generate", max_length=length, eos_token_id=models.VOCABULARY).sequences

    edited = yax.replay(case.flash, yax.make_mox(generate)(case.shapes, source))
    assert yax.query("//flash_attention", edited) and yax.query("//while//softmax", edited)
    assert_same(jax.jit(edited)(case.params, source), jax.jit(generate)(case.params, source))


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "whisper"])
def test_the_loss_runs_in_chunks_on_top(name):
    case = case_of(name)

    def loss(params, inputs):
        ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        return optax.softmax_cross_entropy_with_integer_labels(case.run(params, inputs)[:, :-1], ids[:, 1:])

    edited = yax.sub("/*", yax.chunk_loss(4), yax.replay(case.flash, yax.make_mox(loss)(case.shapes, case.inputs)))
    assert yax.query("count(//chunk_loss)", edited) == 1
    assert_same(case.results(edited), case.results(loss))


def test_qlora_on_top_is_saved_loaded_and_merged(tmp_path):
    case = case_of("gpt2")
    small = yax.sub("//*[@name='c_attn' or @name='c_fc']", yax.quantize(4, group=8), case.flash)
    small = yax.sub("//*[@name='c_attn']", yax.lora(2), small)
    adapters, rest = yax.split("//*[@added]", small, yax.migrate(small, case.params))
    adapters = oracles.random_params(adapters)
    yax.save(tmp_path / "tuned", small, adapters)
    loaded, weights = yax.load(tmp_path / "tuned", case.mox, case.params)
    assert yax.query("count(//flash_attention)", loaded) == LAYERS
    assert_same(weights, yax.join(adapters, rest))
    out = jax.jit(loaded)(weights, case.inputs)
    assert distance(out, case.expected[0]) > 0.01
    assert_same(out, case.reference(yax.merge(loaded, weights), case.inputs)[0])


@every_model
def test_a_grouped_model_gives_the_same_also_at_other_shapes(name):
    case = case_of(name)
    shapes = yax.query("//attention/@out_shape", case.grouped)
    assert len(shapes) == case.attentions and {(shape[0], shape[2]) for shape in shapes} == {(2, HEADS)}
    assert_same(case.results(case.grouped), case.expected)
    one = {key: value if key == "head_mask" else value[1:] for key, value in case.inputs.items()}
    assert_same(jax.jit(case.grouped)(case.params, one), case.expected[0][1:])


@pytest.mark.parametrize("name", ["bert", "vit", "t5", "whisper"])
def test_a_head_is_taken_out_of_a_group(name):
    """As it is by zeros in its part of the values' projection."""
    case, kept = case_of(name), np.float32(np.arange(HEADS) != 1)
    edited = yax.sub("//attention", yax.patch(0, at=np.s_[:, :, 1]), case.grouped)
    params = {
        path: w * np.repeat(kept, WIDTH // HEADS) if case.values in path else w for path, w in flat(case.params).items()
    }
    out, expected = jax.jit(edited)(case.params, case.inputs), case.reference(nested(params), case.inputs)[0]
    assert distance(expected, case.expected[0]) > 0.01
    assert_same(out, expected)


@pytest.mark.parametrize("name", ["gpt2", "vit", "llama"])
def test_the_softmax_of_a_group_is_the_attention_weights(name):
    case = case_of(name)
    _, values = jax.jit(yax.capture("//attention//softmax", case.grouped))(case.params, case.inputs)
    expected = jax.jit(functools.partial(case.call, output_attentions=True))(case.params, case.inputs).attentions
    assert_same(tuple(values.values()), expected)


def test_llamas_rotary_embedding_and_norm_become_nodes():
    from transformers.models.llama.modeling_flax_llama import apply_rotary_pos_emb

    def rms(x):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)

    case = case_of("llama")
    mox = yax.group(rms, yax.group(apply_rotary_pos_emb, case.grouped), jnp.ones((3, 5)))
    counts = [yax.query(f"count(//{tag})", mox) for tag in ("attention", "apply_rotary_pos_emb", "rms")]
    assert counts == [LAYERS, 2 * LAYERS, 2 * LAYERS + 1]
    assert_same(case.results(mox), case.expected)
