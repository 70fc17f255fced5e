"""MaxText's own models and training step, tiny and randomly weighted. Run it with `make interop-maxtext`.

The oracle is the unedited model, on kernels that are decoded here from the stored arrays.
"""

import contextlib
import functools
import os
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import yax_nb as yax
from interop.oracles import assert_same, distance

os.environ["DECOUPLE_GCLOUD"] = "TRUE"
jax.config.update("jax_num_cpu_devices", 8)
pytestmark = pytest.mark.filterwarnings("ignore", "error::yax_nb.YaxWarning")

BATCH, LENGTH, VOCABULARY, LAYERS = 8, 16, 64, 3
COMMON = {
    **{"base_emb_dim": 32, "base_mlp_dim": 64, "base_num_query_heads": 4, "base_num_kv_heads": 2, "head_dim": 8},
    **{"base_num_decoder_layers": LAYERS, "vocab_size": VOCABULARY, "max_target_length": LENGTH},
    **{"max_prefill_predict_length": 8, "dtype": "float32", "matmul_precision": "highest", "enable_dropout": False},
    "skip_jax_distributed_system": True,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "base_moe_mlp_dim": 64,
    "megablox": False,
    "sparse_matmul": False,
}
MODELS = {
    "llama": {"decoder_block": "llama2"},
    "mixtral": {"decoder_block": "mixtral", **EXPERTS},
    "deepseek": {
        **{"decoder_block": "deepseek", "attention_type": "mla", "first_num_dense_layers": 1, "shared_experts": 1},
        **{"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8},
        **{"base_num_kv_heads": 4, "rope_type": "yarn", "max_position_embeddings": 64, **EXPERTS},
    },
    "windowed": {
        **{"decoder_block": "llama2", "attention_type": "local_sliding"},
        **{"sliding_window_size": 5, "attn_logits_soft_cap": 2.0},
    },
}
# The model, whether its layers are scanned, and on how many devices it runs.
CASES = [(name, scans, 1) for name in ("llama", "mixtral", "deepseek") for scans in (True, False)]
CASES += [("llama", True, 8), ("mixtral", False, 8), ("deepseek", True, 8)]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)), indirect=True)


class Case:
    def __init__(self, name, scans, devices):
        import maxtext
        from maxtext.configs import pyconfig
        from maxtext.utils import maxtext_utils, model_creation_utils

        base = Path(maxtext.__file__).parent / "configs" / "decoupled_base_test.yml"
        settings = {**COMMON, **MODELS[name], "scan_layers": scans, "ici_tensor_parallelism": min(devices, 2)}
        self.config = pyconfig.initialize([None, str(base)], **settings)
        shape = maxtext_utils.create_device_mesh(self.config, jax.devices()[:devices])
        self.mesh, self.scans = jax.sharding.Mesh(shape, self.config.mesh_axes), scans
        with self.context():
            build = functools.partial(model_creation_utils.from_config, self.config, mesh=self.mesh)
            self.model = build(rngs=nnx.Rngs(params=0, dropout=1))
        ids = np.random.default_rng(0).integers(1, VOCABULARY, (BATCH, LENGTH + 1), np.int32)
        segments = np.tile(np.int32(np.arange(LENGTH) >= 10) + 1, (BATCH, 1))
        positions = np.tile(np.arange(LENGTH, dtype=np.int32) % 10, (BATCH, 1))
        self.inputs = ids[:, :-1], positions, segments
        self.batch = {"inputs": ids[:, :-1], "targets": ids[:, 1:], "inputs_position": positions}
        self.batch |= {"inputs_segmentation": segments, "targets_segmentation": segments}

    @contextlib.contextmanager
    def context(self):
        with jax.set_mesh(self.mesh), nn.logical_axis_rules(self.config.logical_axis_rules):
            yield

    @functools.cached_property
    def mox(self):
        return yax.make_mox(self.model)(*self.inputs)

    def logits(self, model):
        return nnx.jit(lambda model, *inputs: model(*inputs))(model, *self.inputs)

    def step(self, model, wrt=nnx.Param, config=None):
        """Returns MaxText's training step as a function of its state and a batch, and that state."""
        from maxtext.common.train_state_nnx import TrainStateNNX
        from maxtext.trainers.pre_train.train import train_step

        model = nnx.clone(model)
        graphdef, state = nnx.split(TrainStateNNX(model, nnx.Optimizer(model, optax.sgd(1.0), wrt=wrt)))

        def step(state, batch):
            state, metrics = train_step(graphdef, config or self.config, None, None, state, dict(batch))
            return nnx.to_pure_dict(nnx.filter_state(state["model"], nnx.Param)), metrics["scalar"]["learning/loss"]

        return step, state


cached_case = functools.lru_cache(maxsize=1)(Case)


@pytest.fixture(scope="module")
def case(request):
    found = cached_case(*request.param)
    with found.context():
        yield found


def qlora(mox):
    return yax.sub("//DenseGeneral", yax.lora(2, alpha=3), yax.sub("//DenseGeneral", yax.quantize(8), mox))


def with_adapters(edited, weights):
    adapters, rest = yax.split("//*[@added]", edited, yax.migrate(edited, weights))
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype(x.dtype), adapters), rest


def by_hand(case, stored):
    """Returns the unedited model with `q * scale + 1.5 a b` as its kernels. MaxText stacks its layers along axis 1."""
    model = nnx.clone(case.model)
    for path, layer in nnx.iter_modules(model):
        own = functools.reduce(lambda part, key: part.get(key, {}), path, stored)
        if "lora" in own:
            arrays = own["kernel"]["q"], own["kernel"]["scale"], own["lora"]["a"], own["lora"]["b"]
            is_stacked = arrays[0].ndim == 3
            q, scale, a, b = (jnp.moveaxis(x, 1, 0) if is_stacked else x[None] for x in arrays)
            kernels = q * scale[:, None] + 1.5 * a.reshape(len(a), -1, 2) @ b.reshape(len(b), 2, -1)
            kernels = kernels.reshape(len(a), *a.shape[1:-1], *b.shape[2:])
            layer.kernel.set_value(jnp.moveaxis(kernels, 0, 1) if is_stacked else kernels[0])
    return model


@each_case
def test_the_trace_counts_and_computes_as_the_model(case):
    assert case.mox.attrs["num_params"] == sum(x.size for x in jax.tree.leaves(nnx.state(case.model, nnx.Param)))
    assert sum(yax.query("//AttentionOp/@repeat", case.mox)) == LAYERS
    assert_same(
        nnx.jit(lambda model, *inputs: case.mox(model, *inputs))(case.model, *case.inputs), case.logits(case.model)
    )


@each_case
def test_qlora_trains_in_maxtexts_own_step(case):
    tuned = qlora(case.mox)
    adapters, rest = with_adapters(tuned, case.model)
    model = yax.join(adapters, rest)
    stored = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    plain = by_hand(case, stored)
    assert distance(case.logits(plain), case.logits(case.model)) > 0.01
    assert_same(case.logits(model), case.logits(plain))
    assert_same(case.logits(yax.merge(tuned, model)), case.logits(plain))
    for path, variable in nnx.to_flat_state(adapters) if case.mesh.size > 1 else ():
        kernel = functools.reduce(lambda part, key: getattr(part, str(key)), path[:-2], case.model).kernel[...]
        assert variable[...].sharding.mesh == kernel.sharding.mesh

    # With plain SGD the step's change of the kernels is their gradient, from which the adapters' follows.
    class WithLora:
        lora = type("Lora", (), {"enable_lora": True})

        def __getattr__(self, name):
            return 0 if name == "gradient_clipping_threshold" else getattr(case.config, name)

    step, state = case.step(model, nnx.LoRAParam, WithLora())
    after, loss = jax.jit(step)(state, case.batch)

    def expected(adapters):
        logits = by_hand(case, nnx.to_pure_dict(nnx.state(yax.join(adapters, rest), nnx.Param)))(*case.inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, case.batch["targets"]).mean()

    value, grads = jax.jit(jax.value_and_grad(expected))(adapters)
    moved = jax.tree.map_with_path(
        lambda keys, old: old - functools.reduce(lambda part, key: part[key.key], keys, after),
        nnx.to_pure_dict(adapters),
    )
    assert_same((loss, moved), (value, nnx.to_pure_dict(grads)))


@each_case
def test_its_training_step_is_traced_and_edited(case):
    step, state = case.step(case.model)
    mox = yax.make_mox(step)(state, case.batch)
    assert mox.attrs["num_params"] == case.mox.attrs["num_params"]
    flash = yax.sub("//AttentionOp", yax.flash_attention(4), mox)
    assert sum(yax.query("//flash_attention[@phase='forward']/@repeat", flash)) == LAYERS
    assert_same(jax.jit(flash)(state, case.batch), jax.jit(step)(state, case.batch))
    assert yax.memory(mox).saved_bytes.sum() > 0


@pytest.mark.parametrize("case", [("llama", True, 8)], ids=["llama"], indirect=True)
def test_its_loss_runs_in_chunks_and_its_plan_is_read(case):
    def loss(model, targets, *inputs):
        return optax.softmax_cross_entropy_with_integer_labels(model(*inputs), targets).mean()

    args = case.model, case.batch["targets"], *case.inputs
    mox = yax.make_mox(loss)(*args)
    chunked = yax.sub("/*", yax.chunk_loss(4 * BATCH), mox)
    assert yax.query("//chunk_loss/scan/@length", chunked) == (LENGTH // 4,)
    assert_same(nnx.jit(nnx.value_and_grad(lambda *args: chunked(*args)))(*args), nnx.value_and_grad(loss)(*args))
    rows = yax.memory(mox, peak=True)
    assert rows.peak_bytes.sum() == pytest.approx(rows.attrs["scratch_bytes"], rel=0.15)
    assert yax.fit(mox, rows.attrs["needed_bytes"]) is mox
    assert {"all-reduce", "all-gather"} <= set(yax.collectives(mox, grads=True).kind)


@pytest.mark.parametrize("case", [("windowed", True, 1)], ids=["windowed"], indirect=True)
def test_attention_with_segments_a_window_and_a_soft_cap(case):
    for edited in (yax.sub("/*", yax.flash_attention(4), case.mox), yax.group("attention", case.mox)):
        assert yax.query(yax.XPath("count(//flash_attention | //attention)", missing_ok=True), edited) == 1
        assert_same(case.logits(yax.migrate(edited, case.model)), case.logits(case.model))


@pytest.mark.parametrize("case", [("mixtral", True, 1)], ids=["mixtral"], indirect=True)
def test_peft_numbers_the_layers_and_refuses_the_experts(case, tmp_path):
    small = yax.sub(yax.XPath("//DenseGeneral | //RoutedMoE", missing_ok=True), yax.nf4(16), case.mox)
    tuned = yax.sub("//Attention//DenseGeneral", yax.lora(2), small)
    adapters, rest = with_adapters(tuned, case.model)
    assert_same(case.logits(yax.merge(tuned, yax.join(adapters, rest))), case.logits(yax.join(adapters, rest)))
    yax.save(tmp_path / "a", tuned, adapters, format="peft", names={"^decoder": "model", "query": "q_proj"})
    tensors = load_file(tmp_path / "a" / "adapter_model.safetensors")
    b = adapters["decoder"]["layers"]["self_attention"]["query"]["lora"]["b"][...]
    np.testing.assert_array_equal(
        tensors["base_model.model.model.layers.2.self_attention.q_proj.lora_B.weight"], b[:, 2].reshape(2, -1).T
    )
    experts = yax.sub("//RoutedMoE", yax.lora(2), case.mox)
    with pytest.raises(yax.EditError, match="MoeBlock_0"):
        yax.save(tmp_path / "b", experts, with_adapters(experts, case.model)[0], format="peft")


@pytest.mark.parametrize("case", [("llama", True, 1)], ids=["llama"], indirect=True)
def test_its_linen_wrapper(case):
    from maxtext.models.models import transformer_as_linen

    model = transformer_as_linen(case.config, case.mesh, None)
    variables = nn.unbox({"params": jax.jit(model.init)(jax.random.key(0), *case.inputs)["params"]})
    tuned = qlora(yax.make_mox(model.apply)(variables, *case.inputs))
    weights = yax.join(*with_adapters(tuned, variables))
    assert_same(jax.jit(tuned)(weights, *case.inputs), case.logits(by_hand_with_rest(case, weights["params"])))


def by_hand_with_rest(case, params):
    model = by_hand(case, params)
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        if not isinstance(value := functools.reduce(dict.get, path, params), dict):
            variable.set_value(value)
    return model
