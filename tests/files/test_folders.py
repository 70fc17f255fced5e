"""Folders that are replaced, damaged, edited or old."""

import errno
import hashlib
import itertools
import json
import os
import random
import shutil
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from support.checks import KEY, assert_near, randomised
from support.saved_models import (
    ADAPTERS,
    MOX,
    TRAINED,
    TUNED,
    VARIABLES,
    X,
    assert_identical,
    by_hand,
    flattening,
    mlp,
    tied,
)

import yax_nb as yax

SAMPLE = Path(__file__).parent / "format_1"
OTHER = yax.sub("//Dense", yax.lora(2, alpha=2), MOX)
HALVED = jax.tree.map(lambda w: w / 2, ADAPTERS)
BOTH = [(TUNED, ADAPTERS), (OTHER, HALVED)]


@pytest.fixture
def folder(tmp_path):
    return yax.save(tmp_path / "saved", TUNED, ADAPTERS)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def loaded_from(folder):
    edited, weights = yax.load(folder, MOX, VARIABLES)
    return yax.query("//LoRA/@alpha", edited), np.asarray(weights["params"]["layers_0"]["lora"]["b"]).tolist()


OLD, NEW = (
    (yax.query("//LoRA/@alpha", mox), np.asarray(adapters["params"]["layers_0"]["lora"]["b"]).tolist())
    for mox, adapters in BOTH
)


def halve(f, x):
    return f(x) / 2


def test_a_folder_of_the_first_format_opens():
    """Never write it again: users have such folders."""
    variables = jax.tree.map(lambda w: np.linspace(-1, 1, w.size, dtype="float32").reshape(w.shape), VARIABLES)
    edited, weights = yax.load(SAMPLE, MOX, variables, functions={"halve": halve})
    x = np.linspace(-1, 2, 12, dtype="float32").reshape(3, 4)
    first = variables["params"]["layers_0"]
    hidden = x @ (first["kernel"] + 3 * np.full((4, 2), 0.25) @ np.full((2, 8), 0.25)) + first["bias"]
    assert_near(edited(weights, x), (hidden + np.arange(8)) @ np.full((8, 3), 0.25) / 2)


def test_adapters_on_weights_that_were_resized_into_a_corner_compute_what_they_did(tmp_path):
    """Release 40f1a5b wrote this folder, which has no checksums, and the output in it."""
    folder, (mox, variables, x) = shutil.copytree(SAMPLE.with_name("format_1_resized"), tmp_path / "old"), flattening()
    with pytest.warns(yax.YaxWarning, match="untrained"):
        edited, weights = yax.load(folder, mox, variables)
    expected = np.loadtxt(folder / "output.txt")
    assert_near(edited(weights, x), expected)
    again, weights = yax.load(yax.save(folder, edited, weights), mox)
    assert_near(again(weights, x), expected)


@pytest.mark.filterwarnings("ignore::yax_nb.YaxWarning")
def test_edits_that_were_saved_for_one_use_of_a_weight_compute_what_they_did(tmp_path):
    """Release 40f1a5b wrote this folder and its output. Its rounding and adapter held only in the selected calls."""
    folder, (mox, variables, ids) = SAMPLE.with_name("format_1_tied"), tied()
    edited, weights = yax.load(folder, mox, variables)
    expected = np.loadtxt(folder / "output.txt")
    assert_near(edited(weights, ids), expected)
    again, weights = yax.load(yax.save(tmp_path / "again", edited, weights), mox)
    assert_near(again(weights, ids), expected)
    today = yax.sub("//Dense", yax.lora(2), yax.sub("(//Embed)[1]", yax.fake_quantize(4), mox))
    assert not np.allclose(today(weights, ids), expected, atol=1e-2)


@pytest.mark.parametrize("format", ["yax", "peft"])
def test_a_save_that_stops_at_any_step_leaves_one_whole_save(format, tmp_path, monkeypatch):
    """A copy that is made before each step is what a kill there would leave."""
    folder = yax.save(tmp_path / "saved", TUNED, ADAPTERS, format=format)
    (folder / "notes.txt").write_text("mine")
    copies = []

    def copying(step):
        def run(*args):
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return step(*args)

        return run

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying(os.replace))
        patch.setattr(os, "fsync", copying(os.fsync))
        yax.save(folder, OTHER, HALVED, format=format, overwrite=True)
    assert list(map(loaded_from, [*copies, folder])) == [OLD] * 5 + [NEW] * 2
    whole = [seen_by_others(each) for each in (copies[0], folder)]
    assert all(seen_by_others(copy) in [*whole, None] for copy in copies)
    for copy in copies:
        assert (
            contents(yax.save(copy, TUNED, ADAPTERS, format=format, overwrite=True)).keys() == contents(folder).keys()
        )


def seen_by_others(folder):
    """What a reader gets that knows only the two usual names."""
    files = sorted([*folder.glob("*.json"), *folder.glob("*.safetensors")])
    return [file.read_bytes() for file in files] if len(files) == 2 else None


def test_a_killed_save_of_the_first_release_opens_and_hides_no_later_file(tmp_path):
    """That release committed the JSON while the old arrays were still in their place."""
    for format, name in {"yax": "weights.safetensors", "peft": "adapter_model.safetensors"}.items():
        folder, old = (yax.save(tmp_path / f"{format}{n}", *x, format=format) for n, x in enumerate(BOTH[::-1]))
        document = json.dumps(json.loads(next(folder.glob("*.json")).read_text()), sort_keys=True)
        (folder / name).rename(folder / f".yax-saving-{hashlib.sha256(document.encode()).hexdigest()[:32]}")
        shutil.copy(old / name, folder)
    assert loaded_from(tmp_path / "yax0") == NEW
    with pytest.raises(yax.YaxError, match="may be older or newer"):
        loaded_from(tmp_path / "peft0")


@pytest.mark.parametrize("format", ["yax", "peft"])
def test_savers_take_turns_and_a_reader_gets_one_whole_save(format, tmp_path):
    def save_often(edited, adapters):
        for _ in range(5):
            yax.save(tmp_path, edited, adapters, format=format, overwrite=True)

    yax.save(tmp_path, TUNED, ADAPTERS, format=format)
    with ThreadPoolExecutor(4) as pool:
        savers = [pool.submit(save_often, *each) for each in BOTH * 2]
        seen = [loaded_from(tmp_path) for _ in range(3)]
        assert [saver.result() for saver in savers] == [None] * 4
    assert all(each in (OLD, NEW) for each in [*seen, loaded_from(tmp_path)])
    assert len(contents(tmp_path)) == 2


@pytest.mark.parametrize("step, count", [("fsync", 0), ("replace", 0), ("replace", 1), ("replace", 2)])
def test_a_full_disk_changes_nothing(step, count, folder, monkeypatch):
    before, real = contents(folder), getattr(os, step)
    for target in (folder, folder / "new" / "deeper")[: 1 + (count < 2)]:  # a first save has no old arrays to move
        calls = itertools.count()

        def failing(*args, calls=calls):
            if next(calls) == count:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args)

        monkeypatch.setattr(os, step, failing)
        with pytest.raises(yax.YaxError, match="No space left"):
            yax.save(target, TUNED, HALVED)
        assert contents(folder) == before


@pytest.mark.parametrize("name", ["edits.json", "weights.safetensors", "adapter_config.json"])
def test_a_file_of_the_users_is_not_replaced(name, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(yax.YaxError, match="folder"):
        yax.save(tmp_path, TUNED, ADAPTERS)
    assert contents(tmp_path) == {name: b'{"mine": 1}'}


def test_wrong_arguments_are_refused(folder):
    before, donated = contents(folder), jax.tree.map(jnp.copy, ADAPTERS)
    jax.tree.leaves(donated)[0].delete()
    wider = yax.sub("//Dense", yax.lora(3), MOX)
    for call, message in [
        (lambda: yax.save(TUNED, folder), "folder comes first"),
        (lambda: yax.save(folder, TUNED, format="onnx"), "'yax' or 'peft'"),
        (lambda: yax.save(folder, MOX, TRAINED), "does not take these weights"),
        (lambda: yax.save(folder, wider, ADAPTERS), "has shape"),
        (lambda: yax.save(folder, TUNED, {}), "holds no array"),
        (lambda: yax.save(folder, TUNED, jax.eval_shape(lambda: TRAINED)), "only a shape"),
        (lambda: yax.save(folder, TUNED, donated), "donated"),
        (lambda: yax.save(folder, yax.make_mox(lambda w: TUNED(w, X))(TRAINED)), "no edits of its own"),
        (lambda: yax.save(folder / "edits.json", TUNED), "Cannot write"),
        (lambda: yax.load(folder / "nothing", MOX), "is no folder"),
        (lambda: yax.load(folder, TUNED, VARIABLES), "has edits already"),
        (lambda: yax.load(folder, MOX, yax.migrate(wider, VARIABLES)), "already"),
        (lambda: yax.save("gs://bucket/run", TUNED, ADAPTERS), "gs://bucket/run is a URL"),
        (lambda: yax.load(Path("s3://bucket/run"), MOX), "is a URL"),
        (lambda: yax.export(MOX, "gs://bucket/model.svg"), "is a URL"),
        (lambda: yax.load(folder, MOX, functions=[halve]), "is a dict"),
    ]:
        with pytest.raises(yax.YaxError, match=message):
            call()
    assert contents(folder) == before


@pytest.mark.parametrize(
    "widths, difference",
    [
        ((6, 2), r"layers_0/kernel has the shape \(4, 8\) in the file and \(4, 6\) here"),
        ((8,), "layers_2/kernel is only in the file"),
        ((8, 2, 2), "layers_4/kernel is not in the file"),
    ],
)
def test_another_model_is_refused_with_the_differences(widths, difference, folder):
    with pytest.raises(yax.EditError, match=difference):
        yax.load(folder, yax.make_mox(mlp(*widths))(X))


def test_the_edits_of_a_model_that_the_function_calls_are_a_part_of_it(tmp_path):
    def edited_twice(inner):
        return yax.make_mox(lambda weights: inner(weights, X))(TRAINED)

    yax.save(tmp_path, yax.sub("//relu", yax.skip(), edited_twice(TUNED)))
    assert_near(yax.load(tmp_path, edited_twice(TUNED))[0](TRAINED), by_hand(TRAINED, lambda x: x))
    with pytest.raises(yax.EditError, match="alpha=6"):
        yax.load(tmp_path, edited_twice(OTHER))


DAMAGE = {
    "empty JSON": ("edits.json", lambda data: b"", "it is empty"),
    "cut JSON": ("edits.json", lambda data: data[:-9], "cut or damaged"),
    "newer": ("edits.json", lambda data: data.replace(b'"yax_format": 1', b'"yax_format": 2'), "version 2.*Upgrade"),
    "large": ("edits.json", lambda data: data + b" " * 2**24, "16 MiB"),
    "deep": ("edits.json", lambda data: b'{"a":' + b"[" * 100 + b"]" * 100 + b"}", "100 levels"),
    "very deep": ("edits.json", lambda data: b"[" * 10**6, "100 levels|cut"),
    "key twice": ("edits.json", lambda data: data.replace(b'"rank": 2', b'"rank": 2, "alpha": 1'), "twice"),
    "misspelt": ("edits.json", lambda data: data.replace(b'"alpha"', b'"alhpa"'), "alhpa"),
    "other rank": ("edits.json", lambda data: data.replace(b'"rank": 2', b'"rank": 3'), r"\(4, 2\) in the file"),
    "other save": ("edits.json", lambda data: data.replace(b'"id": "', b'"id": "0'), "different saves"),
    "other query": ("edits.json", lambda data: data.replace(b'"//Dense"', b'"(//Dense)[1]"'), "changed by hand"),
    "zeros in the arrays": ("weights.safetensors", lambda data: data[:-8] + bytes(8), "checksum does not match"),
    "empty arrays": ("weights.safetensors", lambda data: b"", "it is empty"),
    "cut arrays": ("weights.safetensors", lambda data: data[:-1], "cut or damaged"),
}


@pytest.mark.parametrize("name, change, message", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named(name, change, message, folder):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(yax.YaxError, match=message):
        yax.load(folder, MOX, VARIABLES)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editor_may_save_the_json_again(encoding, folder):
    text = json.dumps(json.loads((folder / "edits.json").read_text()), indent="\t", sort_keys=True)
    (folder / "edits.json").write_text(text, encoding, newline="\r\n")
    edited, weights = yax.load(folder, MOX, VARIABLES)
    assert_near(edited(weights, X), by_hand(TRAINED))


def test_sorting_the_keys_does_not_mix_up_shared_modules(tmp_path):
    class Two(nn.Module):
        z: tuple
        a: tuple

        def __call__(self, x):
            return self.z[0](x) + self.z[1](x) + self.a[0](x) + 2 * self.a[1](x)

    first, second = nn.Dense(2), nn.Dense(2, use_bias=False)
    edited = yax.sub("(//Dense)[2]", Two((first, first), (second, second)), MOX)
    trained = randomised(yax.migrate(edited, VARIABLES))
    file = yax.save(tmp_path, edited, trained) / "edits.json"
    file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True))
    loaded, weights = yax.load(tmp_path, MOX, functions={"Two": Two})
    assert_near(loaded(weights, X), edited(trained, X))


def mutated(value, rng):
    """With one part, chosen by a random walk, dropped or replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        key = "edits" if "edits" in value and rng.random() < 0.8 else key
        value = value.copy()
        value.pop(key) if rng.random() < 0.1 else value.__setitem__(key, mutated(value[key], rng))
        return value
    tag = rng.choice(["library", "function", "object", "partial", "array", "same", "dtype", "tuple", "xpath", "dict"])
    return rng.choice([None, True, -1, 1.5, "", "this", "//", [], {}, [value], {tag: value}, {tag: "this.s"}])


def test_a_mutated_folder_loads_or_is_refused_and_imports_nothing(tmp_path):
    rng, original, refused = random.Random(0), contents(SAMPLE), 0
    for _ in range(60):
        files = dict(original)
        if rng.random() < 0.7:
            files["edits.json"] = json.dumps(mutated(json.loads(files["edits.json"]), rng)).encode()
        else:
            data = files[name := rng.choice(sorted(files))]
            at = rng.randrange(len(data))
            files[name] = data[:at] + bytes([rng.randrange(32, 127)]) + data[at + 1 :]
        for name, data in files.items():
            (tmp_path / name).write_bytes(data)
        try:
            with warnings.catch_warnings(action="ignore", category=yax.YaxWarning):
                yax.load(tmp_path, MOX, jax.eval_shape(lambda: VARIABLES), functions={"halve": halve})
        except yax.YaxError:
            refused += 1
    assert refused > 40
    assert "this" not in sys.modules


def test_one_array_at_a_time_is_on_the_host(tmp_path):
    """Python sees NumPy's memory, and the process that of JAX too."""
    x, size = jnp.ones((1, 1024)), 1024 * 1024 * 4
    mox = yax.make_mox(model := mlp(*[1024] * 16))(x)
    sharding = jax.NamedSharding(jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x"))
    weights = jax.block_until_ready(jax.device_put(randomised(jax.eval_shape(model.init, KEY, x)), sharding))
    yax.save(tmp_path / "first", TUNED)  # which imports what `save` needs
    before = psutil.Process().memory_info().rss
    tracemalloc.start()
    try:
        yax.save(tmp_path, mox, weights)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size < peak < 2 * size
    assert psutil.Process().memory_info().rss - before < 8 * size
    assert_identical(yax.load(tmp_path, mox)[1], weights)
