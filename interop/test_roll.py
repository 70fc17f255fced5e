"""`roll` and `memory` on other people's models, against those models as they are."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import yax_nb as yax
from interop import models
from interop.models import GEMMA, SEQ2SEQ, TOKENS, VOCABULARY, WIDTH, normal, tokens

LAYERS = 3
ENCODER = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 2, "intermediate_size": 24}
DROPOUT = {"train": True, "dropout_rng": jax.random.key(1)}


@dataclasses.dataclass
class Case:
    model: object
    blocks: str
    projections: str
    inputs: dict
    loops: tuple = (LAYERS,)

    @functools.cached_property
    def params(self):
        return randomised(self.model.params_shape_tree)

    def run(self, params, inputs, **options):
        return self.model(**inputs, params=params, **options)

    @functools.cached_property
    def mox(self):
        return yax.make_mox(self.run)(self.params, self.inputs)

    @functools.cached_property
    def rolled(self):
        return yax.sub(self.blocks, yax.roll(), self.mox)


def randomised(tree, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda w: jnp.asarray(rng.normal(0, 0.3, w.shape), w.dtype), tree)


@functools.cache
def case_of(name):
    import transformers as hf

    def built(cls, config, **options):
        return getattr(hf, cls)(config, _do_init=False, **options)

    text = {"input_ids": tokens(2, 5), "attention_mask": np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])}
    if name.startswith("gpt2"):
        config = hf.GPT2Config(**TOKENS, eos_token_id=2, n_embd=WIDTH, n_layer=LAYERS, n_head=2, n_positions=16)
        return Case(built("FlaxGPT2LMHeadModel", config), "//FlaxGPT2Block", "//FlaxConv1D", text)
    if name.startswith("bert"):
        config = hf.BertConfig(**TOKENS, **ENCODER)
        model = built("FlaxBertForMaskedLM", config, gradient_checkpointing=name == "bert_checkpointed")
        heads = np.array([[1, 1], [0, 1], [1, 0.5]], np.float32)
        return Case(model, "//FlaxBertLayer", "//FlaxBertLayer//Dense", {**text, "head_mask": heads})
    if name == "vit":
        config = hf.ViTConfig(**ENCODER, image_size=8, patch_size=4, hidden_dropout_prob=0.1)
        model = built("FlaxViTForImageClassification", config)
        return Case(model, "//FlaxViTLayer", "//FlaxViTLayer//Dense", {"pixel_values": normal(2, 3, 8, 8)})
    if name == "llama":
        config = hf.LlamaConfig(**TOKENS, **ENCODER, num_key_value_heads=1, max_position_embeddings=16)
        return Case(built("FlaxLlamaForCausalLM", config), "//FlaxLlamaDecoderLayer", "//FlaxLlamaMLP/Dense", text)
    if name == "t5":
        models.t5()  # which makes T5 run under this JAX
        config = hf.T5Config(**TOKENS, eos_token_id=2, d_model=WIDTH, d_kv=4, d_ff=24, num_layers=LAYERS, num_heads=2)
        model, inputs = built("FlaxT5ForConditionalGeneration", config), {**text, "decoder_input_ids": tokens(2, 4)}
        return Case(model, "//FlaxT5LayerCollection[position() > 1]", "//Dense[@name='q']", inputs, (LAYERS - 1,) * 2)
    sizes = {**SEQ2SEQ, "encoder_layers": LAYERS, "decoder_layers": LAYERS, "dropout": 0.1}
    config = hf.WhisperConfig(
        **sizes, num_mel_bins=6, max_source_positions=4, max_target_positions=8, begin_suppress_tokens=None
    )
    inputs = {"input_features": normal(2, 6, 8), "decoder_input_ids": tokens(2, 4)}
    blocks = "//FlaxWhisperEncoderLayer | //FlaxWhisperDecoderLayer"
    return Case(
        built("FlaxWhisperForConditionalGeneration", config), blocks, "//Dense[@name='fc1']", inputs, (LAYERS,) * 2
    )


@pytest.fixture(params=["gpt2", "bert", "bert_checkpointed", "vit", "llama", "t5", "whisper"])
def case(request):
    return case_of(request.param)


def assert_close(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected)):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4 * max(1, np.abs(b).max()))


def differentiated(run, params, *args, **options):
    def loss(params):
        out = run(params, *args, **options)
        return jnp.sin(out.logits).sum(), out

    return jax.jit(jax.grad(loss, has_aux=True))(params)


def test_training_gives_the_same_values_and_gradients(case):
    """With dropout, and with each layer's hidden state and attention weights among the results."""
    assert yax.query("//scan/@length", case.rolled) == case.loops
    assert case.rolled.attrs["num_params"] == case.mox.attrs["num_params"]
    options = {**DROPOUT, "output_hidden_states": True, "output_attentions": True}
    grads, out = differentiated(case.rolled, yax.migrate(case.rolled, case.params), case.inputs, **options)
    expected_grads, expected = differentiated(case.run, case.params, case.inputs, **options)
    assert_close(out, expected)
    assert_close(yax.merge(case.rolled, grads), expected_grads)


def test_remat_and_lora_go_on_top_and_merge_undoes_them(case):
    tuned = yax.sub(case.projections, yax.lora(2), case.rolled)
    weights = randomised(yax.migrate(tuned, case.params), seed=1)
    lean = yax.sub(yax.XPath("//scan/module_call | //scan/remat/module_call", missing_ok=True), yax.remat(), tuned)
    assert_close(jax.jit(lean)(weights, case.inputs), jax.jit(case.run)(yax.merge(tuned, weights), case.inputs))


def test_memory_adds_up_to_jaxs_own_residuals(case):
    read = []

    def residuals(params, inputs):
        out, pull = jax.vjp(lambda params: case.run(params, inputs), params)
        backward = jax.make_jaxpr(lambda pull, out: pull(out))(pull, out).jaxpr
        operands = {id(atom) for eqn in backward.eqns for atom in eqn.invars}
        read.extend(id(var) in operands for var in backward.invars)  # JAX also keeps the zeros of a `relu`
        return pull

    jaxpr = jax.make_jaxpr(residuals)(case.params, case.inputs).jaxpr
    made = {id(var) for eqn in jaxpr.eqns for var in eqn.outvars}
    views = set(map(id, jaxpr.invars[: len(jax.tree.leaves(case.params))]))  # a rearranged weight is not counted
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("transpose", "reshape", "slice") and id(eqn.invars[0]) in views:
            views.add(id(eqn.outvars[0]))
    kept = {var for var, is_read in zip(jaxpr.outvars, read) if is_read and id(var) in made - views}
    table = yax.memory(case.mox)
    assert table.saved_bytes.sum() == sum(var.aval.size * var.aval.dtype.itemsize for var in kept)
    assert table.param_bytes.sum() == sum(w.nbytes for w in jax.tree.leaves(case.params))


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "whisper"])
def test_generate_gives_the_same_tokens(name):
    case = case_of(name)
    source = next(iter(case.inputs.values()))

    def generate(params, source):
        return case.model.generate(source, params=params, max_length=8, eos_token_id=VOCABULARY).sequences

    mox = yax.make_mox(generate)(case.params, source)
    # An encoder-decoder's halves are models of their own in `generate`, where `replay` does not look for them.
    rolled = yax.sub(case.blocks, yax.roll(), mox) if case.loops[1:] else yax.replay(case.rolled, mox)
    assert yax.query("count(//while//scan)", rolled) == 1
    np.testing.assert_array_equal(rolled(yax.migrate(case.rolled, case.params), source), generate(case.params, source))


def test_the_first_block_of_t5_is_refused_for_its_position_bias():
    with pytest.raises(yax.EditError, match="relative_attention_bias/embedding is missing") as caught:
        yax.sub("//FlaxT5LayerCollection", yax.roll(), mox := case_of("t5").mox)
    assert yax.query("count(//scan)", yax.sub(str(caught.value).split("`")[-2], yax.roll(), mox)) == 1


def gemma3(*kinds):
    from gemma import gm

    options = {"final_logit_softcap": None, "use_qk_norm": True, "transpose_gating_einsum": True}
    kinds = tuple(getattr(gm.nn.AttentionType, kind) for kind in kinds)
    config = gm.nn.config.TransformerConfig(**GEMMA, **options, attention_types=kinds, global_base_frequency=10**6)
    module = gm.nn.Transformer(config=config, dtype=jnp.float32)
    params = randomised(jax.eval_shape(module.init, jax.random.key(0), tokens(2, 5))["params"])

    def run(params, ids, **options):
        return module.apply({"params": params}, ids, **options)

    return types.SimpleNamespace(module=module, params=params, run=run, mox=yax.make_mox(run)(params, tokens(2, 5)))


@pytest.mark.gemma
def test_gemma_rolls_its_local_layers_and_refuses_the_global_one():
    gemma, ids = gemma3("LOCAL_SLIDING", "LOCAL_SLIDING", "GLOBAL", "LOCAL_SLIDING", "LOCAL_SLIDING"), tokens(2, 5)
    with pytest.raises(yax.EditError, match=r"layer_0 and layer_2 .*attn_type is LOCAL_SLIDING and GLOBAL"):
        yax.sub("//Block", yax.roll(), gemma.mox)
    rolled = yax.sub("//Block[@attn_type='LOCAL_SLIDING']", yax.roll(), gemma.mox)
    assert yax.query("//scan/@length", rolled) == (2, 2)
    stacked = yax.migrate(rolled, gemma.params)
    (grads, out), (expected_grads, expected) = (
        differentiated(*each, ids) for each in ((rolled, stacked), (gemma.run, gemma.params))
    )
    assert_close((out, yax.merge(rolled, grads)), (expected, expected_grads))

    # Each block is handed a cache of its own, and returns the next.
    options = {"cache": gemma.module.init_cache(batch_size=2, dtype=jnp.float32, cache_length=8)}
    options |= {
        "positions": jnp.tile(jnp.arange(5), (2, 1)),
        "attention_mask": jnp.tile(jnp.tri(5, 8, dtype=bool), (2, 1, 1)),
    }
    assert_close(rolled(stacked, ids, **options), gemma.run(gemma.params, ids, **options))
