"""PEFT's format for a model with a scan, head axes and an embedding. The oracle is that model as PyTorch has it."""

import json

import flax.linen as nn
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.checks import KEY, assert_close, randomised

import yax_nb as yax

IDS, DEPTH = np.array([1, 5, 2]), 3
NAMES = {"^(layers|embed)": r"model.\1", "query": "q_proj"}


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        heads = nn.DenseGeneral((2, 3), name="query")(nn.RMSNorm(name="norm")(x))
        return x + nn.DenseGeneral(4, axis=(-2, -1), name="out")(nn.tanh(heads)), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, ids):
        layers = nn.scan(Layer, variable_axes={"params": 1}, split_rngs={"params": True}, length=DEPTH)
        return layers(name="layers")(nn.Embed(6, 4, name="embed")(ids), None)[0]


VARIABLES = randomised(jax.eval_shape(Model().init, KEY, IDS))
MOX = yax.make_mox(Model().apply)(VARIABLES, IDS)


def in_pytorch(variables, folder):
    """Computes the model from PyTorch's matrices and the tensors of a folder, by PEFT's rules."""
    config, params = json.loads((folder / "adapter_config.json").read_text()), variables["params"]
    tensors = load_file(folder / "adapter_model.safetensors")
    tensors = {key.removeprefix("base_model.model.model."): x for key, x in tensors.items()}

    def own(name, kind, default):
        return tensors.pop(f"{name}.{kind}", tensors.pop(f"{name}.base_layer.{kind}", np.asarray(default)))

    def adapted(name, weight, a="lora_A.weight", b="lora_B.weight"):
        if f"{name}.{a}" in tensors:
            weight = weight + config["lora_alpha"] / config["r"] * tensors.pop(f"{name}.{b}") @ tensors.pop(
                f"{name}.{a}"
            )
            if config["use_dora"]:
                weight *= (tensors.pop(f"{name}.lora_magnitude_vector") / np.linalg.norm(weight, axis=1))[:, None]
        return weight

    def linear(name, layer, index, x):
        kernel, bias = layer["kernel"][:, index].reshape(x.shape[1], -1), layer["bias"][:, index].reshape(-1)
        return x @ adapted(name, own(name, "weight", kernel.T)).T + own(name, "bias", bias)

    table = own("embed", "weight", params["embed"]["embedding"])
    x = adapted("embed", table.T, "lora_embedding_A", "lora_embedding_B").T[IDS]
    for index, layers in enumerate([params["layers"]] * DEPTH):
        scale = own(f"layers.{index}.norm", "weight", layers["norm"]["scale"][:, index])
        normed = x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * scale
        heads = np.tanh(linear(f"layers.{index}.q_proj", layers["query"], index, normed))
        x = x + linear(f"layers.{index}.out", layers["out"], index, heads)
    assert not tensors
    return x


@pytest.mark.parametrize(
    ("recipe", "iterations", "also_trained"),
    [
        (yax.lora(2, 3), None, None),
        (yax.dora(2, 3), None, None),
        (yax.lora(2), [0, 2], None),
        (yax.lora(2), None, "//RMSNorm | //Embed | //DenseGeneral"),
    ],
    ids=["lora", "dora", "some layers", "whole layers"],
)
def test_both_ways(recipe, iterations, also_trained, tmp_path):
    query = "//*[@name='query']" if iterations or also_trained else "//DenseGeneral | //Embed"
    edited = yax.sub(query, recipe, MOX, iterations=iterations)
    picked, rest = yax.split(["//*[@added]", *filter(None, [also_trained])], edited, yax.migrate(edited, VARIABLES))
    expected = edited(yax.join(picked := randomised(picked, 5), rest), IDS)
    yax.save(tmp_path, edited, picked, format="peft", names=NAMES)
    assert_close(in_pytorch(VARIABLES, tmp_path), expected)
    loaded, weights = yax.load(tmp_path, MOX, VARIABLES, names=lambda name: "model." + name.replace("query", "q_proj"))
    assert_close(loaded(weights, IDS), expected)


@pytest.mark.parametrize("base", [yax.nf4(2), yax.quantize(8)], ids=repr)
def test_qloras_adapters_are_plain_ones_and_load_by_their_suffix(base, tmp_path):
    small = yax.sub("//DenseGeneral", base, MOX)
    edited = yax.sub("//*[@name='out']", yax.lora(2), small)
    adapters, rest = yax.split("//*[@added]", edited, yax.migrate(edited, VARIABLES))
    weights = yax.join(adapters := randomised(adapters), rest)
    yax.save(tmp_path / "a", edited, weights, format="peft", names=NAMES)
    assert_close(in_pytorch(yax.merge(small, rest), tmp_path / "a"), edited(weights, IDS))
    assert_close(yax.load(tmp_path / "a", MOX, VARIABLES)[1], yax.join(adapters, VARIABLES))
    with pytest.raises(yax.EditError, match=r"would lose .*out/kernel/scale"):
        yax.save(
            tmp_path / "b", edited, yax.join(randomised(yax.split("/*", edited, weights)[0], 7), rest), format="peft"
        )


@pytest.mark.parametrize(
    ("names", "message"),
    [("model", "a function or a dict"), ({"(": ""}, "no pattern"), ({r"\d": "0"}, "to one name"), (len, "gives 5")],
)
def test_names_that_cannot_work_are_refused(names, message, tmp_path):
    edited = yax.sub("//DenseGeneral", yax.lora(2), MOX)
    with pytest.raises(yax.YaxError, match=message):
        yax.save(tmp_path / "a", edited, yax.migrate(edited, VARIABLES), format="peft", names=names)
    with pytest.raises(yax.YaxError, match="goes with"):
        yax.save(tmp_path / "a", edited, names=names)
    assert not (tmp_path / "a").exists()


def test_what_a_stack_cannot_hold_is_refused(tmp_path):
    edited = yax.sub("//*[@name='out']", yax.lora(2), MOX)
    yax.save(tmp_path, edited, yax.migrate(edited, VARIABLES), format="peft")
    config, file = json.loads((tmp_path / "adapter_config.json").read_text()), tmp_path / "adapter_model.safetensors"
    save_file(load_file(file) | {"base_model.model.layers.1.norm.weight": np.ones(4, np.float32)}, file)
    with pytest.raises(yax.EditError, match=r"has base_model\.model\.layers\.1\.norm\.weight"):
        yax.load(tmp_path, MOX, VARIABLES)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"alpha_pattern": {"1.out": 5}}))
    with pytest.raises(yax.EditError, match="differ in rank or alpha"):
        yax.load(tmp_path, MOX, VARIABLES)
