"""Tiny configurations of other people's models, and what the oracles need to know of each. No yax_nb here."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

LAYERS, WIDTH, VOCABULARY = 2, 16, 40


@dataclasses.dataclass(frozen=True)
class Kernels:
    """A query for some modules, and the kernels that it stands for: patterns of their paths, with their input axes.

    None stands for all axes but the last.
    """

    query: str
    axes: dict[str, tuple[int, ...] | None]
    experts: tuple[str, ...] = ()  # the patterns of those that have a matrix for each index of their first axis


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    run: Callable  # (params, inputs) -> one array: the function that is traced
    apply: Callable  # (params, inputs, **options): Flax's own `apply` of the forward pass
    shapes: Any  # of the params
    inputs: tuple
    blocks: dict[str, int]  # the class of each kind of block, and how many the configuration asks for
    activation: str  # a query for the activations that `tanh=True` replaces
    whole: str  # a query for the modules that `dtype=` reaches
    projections: Kernels
    others: Kernels | None = None  # an embedding, a scaled kernel or experts
    shared: Kernels | None = None  # projections that share a scope
    tied: Kernels | None = None  # an embedding that is the head too
    poisoned: str  # the weight that gets a NaN
    scores: Callable | None = None  # if `run` decodes: (params, inputs, tokens) -> the logits behind tokens[:, 1:]


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, shape, np.int32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def with_tanh(run, *names):
    """`run`, with tanh for these functions of `flax.linen`."""

    def patched(*args):
        with contextlib.ExitStack() as stack:
            # An `nn.jit` in the model would reuse a trace from the other side of the patch.
            jax.clear_caches()
            stack.callback(jax.clear_caches)
            for name in names:
                stack.enter_context(mock.patch.object(nn, name, jnp.tanh))
            return run(*args)

    return patched


# The `gemma` package.

GEMMA = {
    "num_embed": VOCABULARY,
    "embed_dim": WIDTH,
    "hidden_dim": 24,
    "num_heads": 4,
    "head_dim": 8,
    "num_kv_heads": 2,
    "use_post_attn_norm": True,
    "use_post_ffw_norm": True,
    "sliding_window_size": 3,
}
EINSUMS = {
    "*/q_einsum/w": (1,),
    "*/k_einsum/w": (1,),
    "*/kv_einsum/w": (2,),
    "*/attn_vec_einsum/w": (0, 1),
    "*/gating_einsum": (2,),
    "*/per_layer_input_gate/w": (0,),
    "*/per_layer_projection/w": (0,),
    "*/router_logits/w": (0,),
}


def gemma(module, others, tanh=False, dtype=jnp.float32):
    def apply(params, inputs, **options):
        # Gemma computes in the dtype of its params.
        return module.apply({"params": jax.tree.map(lambda leaf: leaf.astype(dtype), params)}, *inputs, **options)

    def run(params, inputs):
        return apply(params, inputs).logits

    inputs = (tokens(2, 5),)
    return Model(
        run=with_tanh(run, "gelu") if tanh else run,
        apply=apply,
        shapes=jax.eval_shape(module.init, jax.random.key(0), *inputs)["params"],
        inputs=inputs,
        blocks={"Block": module.config.num_layers},
        activation="//gelu",
        whole="//Transformer",
        projections=Kernels("//Block//Einsum[@weight_name!='linear']", EINSUMS),
        shared=Kernels("//FeedForward/Einsum", {"*/gating_einsum": (2,), "*/linear": (0,)}),
        others=others,
        poisoned="layer_1/attn/q_einsum/w",
    )


def gemma3(**variant):
    from gemma import gm

    kinds = (gm.nn.AttentionType.LOCAL_SLIDING, gm.nn.AttentionType.GLOBAL)
    # As Gemma3_1B, a class that cannot be imported without all of Kauldron's trainer.
    options = {"final_logit_softcap": None, "use_qk_norm": True, "transpose_gating_einsum": True}
    config = gm.nn.config.TransformerConfig(**GEMMA, **options, attention_types=kinds, global_base_frequency=10**6)
    embedding = Kernels("//Embedder", {"embedder/input_embedding": (0,)})
    return gemma(gm.nn.Transformer(config=config, dtype=jnp.float32), embedding, **variant)


def small_gemma4(name, **fields):
    from gemma import gm
    from gemma.gm.nn.gemma4 import _modules, _transformer

    kinds = (_modules.AttentionType.LOCAL_SLIDING, _modules.AttentionType.GLOBAL)
    text_only = {"vision_encoder": None, "audio_encoder": None}
    config = dataclasses.replace(
        getattr(gm.nn, name).config, **GEMMA, **text_only, attention_types=kinds, global_key_size=16, **fields
    )
    return _transformer.Transformer(config=config, dtype=jnp.float32)


def gemma4(**variant):
    module = small_gemma4("Gemma4_E2B", per_layer_input_dim=4, kv_cache_sharing_config=None)
    scaled = Kernels("//Einsum[@name='per_layer_model_projection']", {"embedder/per_layer_model_projection/w": (0,)})
    return gemma(module, scaled, **variant)


def gemma4_experts(**variant):
    module = small_gemma4("Gemma4_26B_A4B", num_experts=4, top_k_experts=2, expert_dim=12, moe_dense_hidden_dim=24)
    axes = {"*/router_logits/w": (0,), "*/mlp/gating_einsum/w": (3,), "*/mlp/linear/w": (1,)}
    return gemma(module, Kernels("//MoERagged", axes, ("*/mlp/gating_einsum/w", "*/mlp/linear/w")), **variant)


# Transformers' encoder-decoders.

TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1}
SEQ2SEQ = {
    **TOKENS,
    "eos_token_id": 2,
    "d_model": WIDTH,
    **{f"{side}_layers": LAYERS for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")},
}
LENGTH = 8


def seq2seq(model, source, positions, generate, **facts):
    """`positions` names the position arguments of the model's Linen module."""

    def forward(params, inputs):
        return model(inputs[0], decoder_input_ids=inputs[1], params=params).logits

    def decode(params, inputs):
        return model.generate(inputs[0], params=params, max_length=LENGTH).sequences

    def apply(params, inputs, **options):
        source, target = inputs
        given = {"decoder_input_ids": target, "decoder_attention_mask": jnp.ones_like(target)}
        for name in positions:
            batch, length = (target if name.startswith("decoder") else source).shape
            given[name] = jnp.broadcast_to(jnp.arange(length), (batch, length))
        mask = jnp.ones_like(source) if source.ndim == 2 else None
        return model.module.apply({"params": params}, source, attention_mask=mask, **given, **options)

    def scores(params, inputs, sequences):
        return forward(params, (inputs[0], sequences[:, :-1]))

    return Model(
        run=decode if generate else forward,
        apply=apply,
        shapes=model.params_shape_tree,
        inputs=(source, tokens(len(source), 5, seed=1)),
        whole="//module_call[@ephemeral='false'][not(ancestor::module_call[@ephemeral='false'])]",
        scores=scores if generate else None,
        **facts,
    )


def whisper(tanh=False, dtype=jnp.float32):
    from transformers import FlaxWhisperForConditionalGeneration, WhisperConfig

    config = WhisperConfig(
        **SEQ2SEQ,
        num_mel_bins=6,
        max_source_positions=4,
        max_target_positions=LENGTH,
        begin_suppress_tokens=None,
        activation_function="tanh" if tanh else "gelu",
    )
    return seq2seq(
        FlaxWhisperForConditionalGeneration(config, dtype=dtype, _do_init=False),
        normal(4, 6, 8),
        ["decoder_position_ids"],
        generate=False,
        blocks={"FlaxWhisperEncoderLayer": config.encoder_layers, "FlaxWhisperDecoderLayer": config.decoder_layers},
        activation="//FlaxWhisperEncoderLayer//gelu | //FlaxWhisperDecoderLayer//gelu",
        projections=Kernels("//Dense[@name!='lm_head'] | //Conv", {"*/kernel": None}),
        others=Kernels("//FlaxWhisperDecoder/Embed[@name='embed_positions']", {"*/decoder/embed_positions/*": (0,)}),
        tied=Kernels("//Embed[@name='embed_tokens']", {"*/embed_tokens/embedding": (0,)}),
        poisoned="model/decoder/layers/1/fc1/kernel",
    )


def t5(generate=False, tanh=False, dtype=jnp.float32):
    from transformers import FlaxT5ForConditionalGeneration, T5Config
    from transformers.models.t5 import modeling_flax_t5

    # T5 does not run at all without this: it calls `jnp.clip(x, a_max=...)`, a keyword that JAX has renamed.
    modeling_flax_t5.jnp = types.SimpleNamespace(**{**vars(jnp), "clip": lambda x, a_max: jnp.clip(x, max=a_max)})
    sizes = {"d_model": WIDTH, "d_kv": 4, "d_ff": 24, "num_layers": LAYERS, "num_heads": 2}
    feed_forward = "gated-tanh" if tanh else "gated-gelu"
    config = T5Config(**TOKENS, **sizes, eos_token_id=2, feed_forward_proj=feed_forward, tie_word_embeddings=False)
    return seq2seq(
        FlaxT5ForConditionalGeneration(config, dtype=dtype, _do_init=False),
        tokens(4, 6),
        [],
        generate,
        blocks={"FlaxT5Block": config.num_layers + config.num_decoder_layers},
        activation="//gelu",
        projections=Kernels("//Dense", {"*/kernel": None}),
        others=Kernels("//Embed[@name='shared']", {"shared/embedding": (0,)}),
        poisoned="decoder/block/1/layer/2/DenseReluDense/wo/kernel",
    )


def bart_generate(tanh=False, dtype=jnp.float32):
    from transformers import BartConfig, FlaxBartForConditionalGeneration

    activation = "tanh" if tanh else "gelu"
    config = BartConfig(
        **SEQ2SEQ, max_position_embeddings=LENGTH, forced_eos_token_id=None, activation_function=activation
    )
    return seq2seq(
        FlaxBartForConditionalGeneration(config, dtype=dtype, _do_init=False),
        tokens(4, 6),
        ["position_ids", "decoder_position_ids"],
        generate=True,
        blocks={"FlaxBartEncoderLayer": config.encoder_layers, "FlaxBartDecoderLayer": config.decoder_layers},
        activation="//gelu",
        projections=Kernels("//Dense[@name!='lm_head']", {"*/kernel": None}),
        others=Kernels("//Embed[@name='embed_positions']", {"*/embed_positions/embedding": (0,)}),
        tied=Kernels("//Embed[@name='shared']", {"model/shared/embedding": (0,)}),
        poisoned="model/decoder/layers/1/fc1/kernel",
    )


# Diffusers.


def unet(tanh=False, dtype=jnp.float32):
    from diffusers import FlaxUNet2DConditionModel

    module = FlaxUNet2DConditionModel(
        sample_size=4,
        block_out_channels=(32, 64),  # its GroupNorms have 32 groups
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),  # the block between the two has the cross-attention
        attention_head_dim=2,
        cross_attention_dim=WIDTH,
        dtype=dtype,
    )

    def apply(params, inputs, **options):
        return module.apply({"params": params}, *inputs, **options)

    def run(params, inputs):
        return apply(params, inputs).sample

    inputs = (normal(2, 4, 4, 4), np.array([3, 17], np.int32), normal(2, 3, WIDTH))
    down, up = module.layers_per_block, module.layers_per_block + 1
    return Model(
        run=with_tanh(run, "silu", "swish") if tanh else run,
        apply=apply,
        shapes=jax.eval_shape(module.init, jax.random.key(0), *inputs)["params"],
        inputs=inputs,
        blocks={"FlaxResnetBlock2D": (down + up) * len(module.block_out_channels) + 2, "FlaxTransformer2DModel": 1},
        activation="//silu",
        whole="//FlaxUNet2DConditionModel",
        projections=Kernels("//Dense | //Conv", {"*/kernel": None}),
        poisoned="mid_block/resnets_1/conv1/kernel",
    )


# Each takes `tanh=True` and `dtype=`, which give the model rewritten by hand.
MODELS = {
    "gemma3": gemma3,
    "gemma4": gemma4,
    "gemma4_experts": gemma4_experts,
    "whisper": whisper,
    "t5": t5,
    "t5_generate": functools.partial(t5, generate=True),
    "bart_generate": bart_generate,
    "unet": unet,
}
