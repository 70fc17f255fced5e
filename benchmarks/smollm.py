"""SmolLM2-135M-Instruct as a short NNX model, with a module for each of its 30 layers."""

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, WIDTH, HIDDEN, HEADS, KEY_HEADS, SIZE, VOCABULARY = 30, 576, 1536, 9, 3, 64, 49152


def rotated(x):
    angles = jnp.arange(x.shape[1])[:, None, None] * 100_000.0 ** -(jnp.arange(0, SIZE, 2) / SIZE)
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Layer(nnx.Module):
    def __init__(self, rngs):
        def linear(inputs, outputs):
            return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)

        self.input_layernorm, self.post_attention_layernorm = (
            nnx.RMSNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in "ab"
        )
        self.q_proj, self.o_proj = linear(WIDTH, HEADS * SIZE), linear(HEADS * SIZE, WIDTH)
        self.k_proj, self.v_proj = linear(WIDTH, KEY_HEADS * SIZE), linear(WIDTH, KEY_HEADS * SIZE)
        self.gate_proj, self.up_proj, self.down_proj = (
            linear(WIDTH, HIDDEN),
            linear(WIDTH, HIDDEN),
            linear(HIDDEN, WIDTH),
        )

    def __call__(self, x):
        h = self.input_layernorm(x)
        q, k, v = (each(h).reshape(*h.shape[:2], -1, SIZE) for each in (self.q_proj, self.k_proj, self.v_proj))
        attended = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.o_proj(attended.reshape(h.shape))
        h = self.post_attention_layernorm(x)
        return x + self.down_proj(nnx.silu(self.gate_proj(h)) * self.up_proj(h))


class SmolLM(nnx.Module):
    def __init__(self, rngs):
        self.embed_tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.layers = nnx.List([Layer(rngs) for _ in range(LAYERS)])
        self.norm = nnx.RMSNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, ids):
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = layer(x)
        return self.embed_tokens.attend(self.norm(x))


def pretrained():
    tensors = load_file(hf_hub_download(NAME, "model.safetensors"))
    tensors = {name.replace("self_attn.", "").replace("mlp.", ""): x for name, x in tensors.items()}
    model = nnx.eval_shape(lambda: SmolLM(nnx.Rngs(0)))
    for (*path, kind), variable in nnx.to_flat_state(nnx.state(model)):
        tensor = tensors[f"model.{'.'.join(map(str, path))}.weight"].astype(jnp.float32)
        variable.set_value(tensor.T if kind == "kernel" else tensor)
    return model
