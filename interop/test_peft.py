"""Adapters go to and from the real PEFT, on the CPU. Run it with `make interop-peft`; it downloads three models."""

import copy
import dataclasses
import functools
import json
import warnings
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx
from IPython import InteractiveShell
from safetensors.numpy import load_file
from transformers.modeling_flax_pytorch_utils import convert_pytorch_state_dict_to_flax

import yax_nb as yax

with warnings.catch_warnings(action="ignore", category=FutureWarning):  # it asks for Transformers 5, without Flax
    import peft

pytestmark = pytest.mark.filterwarnings("ignore", "error::yax_nb.YaxWarning")
NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "peft.ipynb"
TOLERANCE = 1e-4  # absolute, in each logit

IDS = np.array([[101, 464, 2068, 7586, 2183, 1625, 262, 102], [101, 40, 588, 284, 4483, 290, 1100, 102]])
TEXT = {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}
FEW = {"input_ids": IDS % 40, "attention_mask": np.ones_like(IDS)}
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
SMALL |= {"initializer_range": 0.2, "vocab_size": 40}
SEQ2SEQ = {"d_model": 16, "vocab_size": 40, "init_std": 0.2, "pad_token_id": 0} | {
    f"{half}_{field}": size
    for half in ("encoder", "decoder")
    for field, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


# Each has its class, its name on the Hub or a small configuration, and its inputs.
MODELS = {
    "distilgpt2": ("GPT2LMHeadModel", "distilbert/distilgpt2", TEXT),
    "minilm": ("BertForSequenceClassification", "cross-encoder/ms-marco-MiniLM-L6-v2", TEXT),
    "bert": ("BertForMaskedLM", SMALL, FEW),
    "llama": ("LlamaForCausalLM", SMALL, FEW),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ, FEW | {"decoder_input_ids": IDS % 30}),
    "vit": (
        "ViTForImageClassification",
        SMALL | {"image_size": 6, "patch_size": 3},
        {"pixel_values": normal(2, 3, 6, 6)},
    ),
}


class Pair:
    """One model in both frameworks."""

    def __init__(self, name):
        kind, source, self.inputs = MODELS[name]
        theirs, ours = getattr(transformers, kind), getattr(transformers, f"Flax{kind}")
        torch.manual_seed(0)
        self._torch = (
            theirs.from_pretrained(source) if isinstance(source, str) else theirs(theirs.config_class(**source))
        )
        self.flax = ours(self._torch.config)
        self.params = convert_pytorch_state_dict_to_flax(self._torch.state_dict(), self.flax)
        # PyTorch also lists a tied head.
        known = dict(jax.tree.leaves_with_path(self.params))
        self.params = jax.tree.map_with_path(lambda path, _: known[path], self.flax.params)
        self.mox = yax.make_mox(lambda params: self.flax(**self.inputs, params=params).logits)(self.params)
        self.plain = self.logits(self._torch)
        self.rounding = np.abs(self.flax(**self.inputs, params=self.params).logits - self.plain).max()

    def torch(self):
        return copy.deepcopy(self._torch)

    def logits(self, model):
        """In float64, so that the rounding is Flax's alone."""
        inputs = {name: torch.tensor(x) for name, x in self.inputs.items()}
        inputs = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
        with torch.no_grad():
            return copy.deepcopy(model).double().eval()(**inputs).logits.numpy()

    def require_same(self, ours, model):
        theirs = self.logits(model)
        error, effect = np.abs(ours - theirs).max(), np.abs(theirs - self.plain).max()
        print(f"\nerror {error:.2g}, without adapters {self.rounding:.2g}, their effect {effect:.2g}")
        assert effect > 100 * TOLERANCE
        assert error <= TOLERANCE


pair = functools.cache(Pair)


def train(edited, weights, steps=5, query="//LoRA"):
    """Lowers the logits' mean square with Adam, by default in the adapters alone."""
    adapters, rest = yax.split(query, edited, weights)
    optimiser = optax.adam(1e-3)

    @jax.jit
    def step(adapters, state, rest):
        grads = jax.grad(lambda adapters: (edited(yax.join(adapters, rest)) ** 2).mean())(adapters)
        updates, state = optimiser.update(grads, state)
        return optax.apply_updates(adapters, updates), state

    state = optimiser.init(adapters)
    for _ in range(steps):
        adapters, state = step(adapters, state, rest)
    return yax.join(adapters, rest)


def load_in_peft(model, folder):
    """Also checks that PEFT uses each tensor, needs no other, and has nothing to say."""
    with warnings.catch_warnings(action="error"):
        loaded = peft.PeftModel.from_pretrained(model, folder)
    taken = peft.get_peft_model_state_dict(loaded, save_embedding_layers=False)
    assert taken.keys() == load_file(folder / "adapter_model.safetensors").keys()
    return loaded


def made_by_peft(model, folder, **fields):
    torch.manual_seed(1)
    tuned = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **fields}))
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)
    tuned.save_pretrained(folder)
    return tuned


@pytest.mark.parametrize(
    ("name", "edits"),
    [
        ("distilgpt2", {"//FlaxConv1D": (4, 16)}),
        ("minilm", {"//Dense[@name='query' or @name='value']": (4, 8), "//Dense[@name='classifier']": (1, 0.5)}),
        ("bert", {"//FlaxBertOutput": (2, None), "//FlaxBertSelfAttention/Dense": (3, 20)}),
        ("llama", {"//Dense": (2, 8)}),
        ("bart", {"//FlaxBartAttention/Dense": (2, 8)}),
        ("vit", {"//Conv": (3, 30), "//Dense": (2, 8)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_adapters_trained_here_run_in_peft(name, edits, tmp_path):
    model = pair(name)
    edited = functools.reduce(lambda mox, query: yax.sub(query, yax.lora(*edits[query]), mox), edits, model.mox)
    weights = train(edited, yax.migrate(edited, model.params))
    yax.save(tmp_path / "tuned", edited, weights, format="peft")
    model.require_same(edited(weights), load_in_peft(model.torch(), tmp_path / "tuned"))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("distilgpt2", {"task_type": "CAUSAL_LM"}),
        ("distilgpt2", {"target_modules": "all-linear"}),
        ("minilm", {}),
        ("minilm", {"target_modules": ["dense", "key", "classifier"]}),
        ("bert", {"target_modules": r".*layer\.\d+\.(?!attention).*dense", "use_rslora": True}),
        ("bert", {"target_modules": ["dense"], "exclude_modules": ["attention.output.dense"]}),
        ("bert", {"layers_to_transform": [1]}),
        ("bert", {"layers_to_transform": 0, "layers_pattern": "layer"}),
        ("bert", {"rank_pattern": {"value": 2}, "alpha_pattern": {r"1\.attention.*": 20, "^query": 1}}),
        *[("llama", {"init_lora_weights": start}) for start in (False, "gaussian", "eva", "orthogonal", "nora")],
        ("bart", {"task_type": "SEQ_2_SEQ_LM"}),
        ("vit", {"target_modules": ["projection"]}),
    ],
    ids=str,
)
def test_pefts_adapters_run_here(name, fields, tmp_path):
    model = pair(name)
    made_by_peft(model.torch(), tmp_path, **fields)
    edited, weights = yax.load(tmp_path, model.mox, model.params)
    model.require_same(edited(weights), peft.PeftModel.from_pretrained(model.torch(), tmp_path))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("distilgpt2", {"use_dora": True}),
        ("vit", {"use_dora": True, "target_modules": ["projection", "query"]}),
        ("llama", {"use_dora": True, "target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]}),
        ("bert", {"modules_to_save": ["transform"]}),
        ("bert", {"target_modules": ["word_embeddings", "position_embeddings"]}),
    ],
    ids=str,
)
def test_dora_embeddings_and_whole_modules_go_both_ways(name, fields, tmp_path):
    warnings.filterwarnings("ignore", ".*also used outside the selection")  # BERT's table is its head
    model = pair(name)
    tuned = made_by_peft(model.torch(), tmp_path / "theirs", **fields)
    with torch.no_grad():
        for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
            weight += 0.02 * torch.randn_like(weight)
    tuned.save_pretrained(tmp_path / "theirs")
    edited, weights = yax.load(tmp_path / "theirs", model.mox, model.params)
    model.require_same(edited(weights), tuned)
    weights = train(edited, weights, query="//*[@added]")
    yax.save(tmp_path / "ours", edited, weights, format="peft")
    model.require_same(edited(weights), peft.PeftModel.from_pretrained(model.torch(), tmp_path / "ours"))


def test_the_notebooks_qlora_adapter_runs_in_peft_and_pefts_runs_in_its_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shell = InteractiveShell.instance(ipython_dir=str(tmp_path))
    for cell in json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            shell.run_cell("".join(cell["source"])).raise_error()
    ours, ids = shell.user_ns, shell.user_ns["ids"]
    floats = transformers.LlamaForCausalLM.from_pretrained(ours["NAME"], dtype=torch.float32)

    def require_same(logits, model, base):
        with torch.no_grad():
            theirs, plain = (each.eval()(torch.tensor(ids)).logits.numpy() for each in (model, base))
        print(f"\nerror {np.abs(logits - theirs).max():.2g}, their effect {np.abs(theirs - plain).max():.2g}")
        assert np.abs(logits - theirs).max() < 1e-3 < 1 < np.abs(theirs - plain).max()

    # PyTorch gets the kernels as `nf4` has rounded them.
    mox = yax.make_mox(ours["model"])(ids)
    small, rounded = yax.sub("//Linear | //LinearGeneral", yax.nf4(), mox), copy.deepcopy(floats)
    stacks = nnx.to_flat_state(nnx.state(yax.merge(small, yax.migrate(small, ours["model"])).layers))
    for (*path, kind), stack in stacks:
        for layer, kernel in zip(rounded.model.layers, np.asarray(stack[...]) if kind == "kernel" else ()):
            linear = layer.get_submodule(".".join(path))
            linear.weight.data = torch.tensor(kernel.reshape(linear.in_features, -1).T)
    require_same(ours["student"](ids), load_in_peft(copy.deepcopy(rounded), tmp_path / "adapter"), rounded)

    for name, fields in {"all": {"target_modules": "all-linear"}, "some": {"layers_to_transform": [3, 20]}}.items():
        theirs = made_by_peft(copy.deepcopy(floats), tmp_path / name, lora_alpha=32, **fields)
        require_same(yax.load(tmp_path / name, mox, ours["model"])[1](ids), theirs, floats)


def test_an_adapter_on_an_untied_head_loads_with_the_heads_copy(tmp_path):
    model = pair("llama")
    tuned = made_by_peft(model.torch(), tmp_path, target_modules=["lm_head"])
    edited, weights = yax.load(tmp_path, model.mox, model.params)
    model.require_same(edited(weights), tuned)


@pytest.mark.parametrize(
    ("name", "adapted", "trained"),
    [
        ("minilm", "//Dense[@name='query']", "//Dense[@name='classifier']"),
        ("distilgpt2", "(//FlaxConv1D)[1]", "(//FlaxConv1D)[position() < 3]"),
        ("vit", "//Dense[@name='query']", "//Conv | //Dense[@name='classifier' or @name='query']"),
    ],
    ids=["minilm", "distilgpt2", "vit"],
)
def test_layers_trained_beside_the_adapters_run_in_peft(name, adapted, trained, tmp_path):
    model = pair(name)
    edited = yax.sub(adapted, yax.lora(2), model.mox)
    weights = train(edited, yax.migrate(edited, model.params), query=f"//LoRA | {trained}")
    yax.save(tmp_path, edited, weights, format="peft")
    with warnings.catch_warnings(action="error"):
        model.require_same(edited(weights), peft.PeftModel.from_pretrained(model.torch(), tmp_path))


def test_a_classifier_comes_from_peft_and_goes_back_into_its_folder(tmp_path):
    model = pair("minilm")
    tuned = made_by_peft(model.torch(), tmp_path, task_type="SEQ_CLS")
    torch.nn.init.normal_(tuned.classifier.modules_to_save["default"].weight, std=0.05)
    tuned.save_pretrained(tmp_path)
    edited, weights = yax.load(tmp_path, model.mox, model.params)
    model.require_same(edited(weights), tuned)
    weights = train(edited, weights)
    yax.save(tmp_path, edited, weights, format="peft", overwrite=True)
    model.require_same(edited(weights), again := load_in_peft(model.torch(), tmp_path))
    assert isinstance(again, peft.PeftModelForSequenceClassification)


def test_pefts_adapter_generates_the_same_tokens(tmp_path):
    model, options = pair("distilgpt2"), {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 50256}
    tuned = made_by_peft(model.torch(), tmp_path, lora_alpha=64).eval()
    generate = yax.make_mox(lambda params: model.flax.generate(**TEXT, params=params, **options).sequences)
    edited, weights = yax.load(tmp_path, generate(model.params), model.params)
    inputs = {name: torch.tensor(x) for name, x in TEXT.items()}
    expected = tuned.generate(**inputs, **options)
    assert not torch.equal(expected, model.torch().generate(**inputs, **options))
    np.testing.assert_array_equal(edited(weights), expected)
    yax.save(tmp_path / "back", edited, weights, format="peft")
    assert torch.equal(load_in_peft(model.torch(), tmp_path / "back").generate(**inputs, **options), expected)


def test_bfloat16_goes_both_ways(tmp_path):
    model = pair("llama")
    made_by_peft(model.torch(), tmp_path / "wide").to(torch.bfloat16).save_pretrained(tmp_path / "narrow")
    edited, weights = yax.load(tmp_path / "narrow", model.mox, model.params)
    narrow = jax.tree.map(lambda leaf: leaf.astype("bfloat16"), yax.split("//LoRA", edited, weights)[0])
    yax.save(tmp_path / "back", edited, narrow, format="peft")
    for folder in ("narrow", "back"):
        model.require_same(edited(weights), load_in_peft(model.torch(), tmp_path / folder))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"lora_bias": True}, "`lora_bias`"),
        ({"bias": "lora_only"}, "`bias`"),
        ({"modules_to_save": ["word_embeddings"]}, "word_embeddings.weight"),
        ({"trainable_token_indices": [3]}, "`trainable_token_indices`"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "`layer_replication`"),
        *[({"init_lora_weights": start}, "`init_lora_weights`") for start in ("pissa", "olora", "mica")],
        ({"target_modules": ["decoder"]}, "tied head"),
    ],
    ids=str,
)
def test_what_peft_does_beyond_lora_is_refused(fields, message, tmp_path):
    model = pair("bert")
    made_by_peft(model.torch(), tmp_path, **fields)
    with pytest.raises(yax.YaxError, match=message):
        yax.load(tmp_path, model.mox, model.params)


def test_no_field_of_pefts_is_passed_over_unless_it_changes_nothing(tmp_path):
    model = pair("llama")
    expected = model.logits(made_by_peft(model.torch(), tmp_path))
    config, passed = json.loads((tmp_path / "adapter_config.json").read_text()), set()
    for field in dataclasses.fields(peft.LoraConfig):
        (tmp_path / "adapter_config.json").write_text(json.dumps(config | {field.name: [[1]]}))
        try:
            edited, weights = yax.load(tmp_path, model.mox, model.params)
        except yax.YaxError as error:
            assert f"`{field.name}`" in str(error)
        else:
            passed.add(field.name)
    np.testing.assert_allclose(edited(weights), expected, atol=TOLERANCE)
    assert passed == {
        *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
        *("eva_config", "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"),
    }


def test_a_class_with_another_prefix_is_matched_here_and_fails_loudly_in_peft(tmp_path):
    model = pair("llama")
    whole = model.torch()
    made_by_peft(whole.model, tmp_path / "bare")  # which adapts `whole` in place
    loaded, weights = yax.load(tmp_path / "bare", model.mox, model.params)
    model.require_same(loaded(weights), whole)
    edited = yax.sub("//Dense[@name='q_proj']", yax.lora(2), model.mox)
    yax.save(tmp_path / "ours", edited, yax.migrate(edited, model.params), format="peft")
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.PeftModel.from_pretrained(model.torch().model, tmp_path / "ours")


def test_load_adapter_lists_the_names_that_pytorch_lacks(tmp_path):
    model = pair("llama")
    edited = yax.sub("//Dense[@name='q_proj']", yax.lora(2), model.mox)
    yax.save(tmp_path, edited, yax.migrate(edited, model.params), format="peft")
    shorter = model.torch()
    del shorter.model.layers[1]
    result = peft.PeftModel.from_pretrained(shorter, tmp_path).load_adapter(tmp_path, "again")
    assert [".layers.1." in key for key in result.unexpected_keys] == [True, True]
