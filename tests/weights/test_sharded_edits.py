"""Edits on sharded weights keep the shardings and gather nothing."""

import math
import os
import re
import socket
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from support import matrices, sharded_step
from support.checks import KEY, assert_close, normal, randomised
from support.sharded_step import Mlp, X, initial, mesh_of, place, step

import yax_nb as yax
from yax_nb._analyse.values.stats import summarise


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_lora_cycle_keeps_shardings(kind):
    mesh = mesh_of(kind)
    model, plain = Mlp(explicit=kind is AxisType.Explicit), initial()
    with jax.set_mesh(mesh):
        variables, x = place(plain, X, mesh)
        edited = yax.sub("//Dense", yax.lora(2), yax.make_mox(model.apply)(variables, x))
        weights = yax.migrate(edited, variables)
        for layer, name, spec in [("up", "b", (None, "model")), ("up", "a", ()), ("down", "a", ("model",))]:
            assert weights["params"][layer]["lora"][name].sharding.is_equivalent_to(
                NamedSharding(mesh, jax.P(*spec)), 2
            )
        weights = jax.tree.map(lambda w, r: jax.device_put(np.asarray(r), w.sharding), weights, randomised(weights))
        compiled = jax.jit(jax.value_and_grad(lambda w, x: edited(w, x).sum())).lower(weights, x).compile()
        assert "all-gather" not in compiled.as_text()
        captured = jax.jit(yax.capture("//Dense", edited, grads=jax.numpy.sum)).lower(weights, x).compile()
        assert "all-gather" not in captured.as_text()
        merging = jax.jit(lambda w: yax.merge(edited, w)).lower(weights).compile()
        assert "all-gather" not in merging.as_text()
        # What `stats` compiles. It gathers each device's partial sums, and nothing larger.
        summing = jax.jit(yax.capture("//Dense", edited, reduce=summarise)).lower(weights, x).compile()
        gathered = re.findall(r"\[([\d,]+)\]\S* all-gather\(", summing.as_text())
        assert gathered and all(math.prod(map(int, shape.split(","))) <= mesh.size for shape in gathered)
        out, merged = jax.jit(edited)(weights, x), yax.merge(edited, weights)
        assert jax.tree.map(lambda w: w.sharding, merged) == jax.tree.map(lambda w: w.sharding, variables)
    assert_close(out, Mlp().apply(jax.device_get(merged), X), 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_recipes_and_new_modules_on_a_mesh(kind):
    def edit(mox):
        mox = yax.sub("//relu", yax.call(jax.nn.gelu), yax.sub("//Dense", yax.fake_quantize(), mox))
        mox = yax.sub("//Mlp", yax.remat(), yax.sub('//Dense[@name="up"]', yax.freeze(), mox))
        return yax.sub("//LayerNorm", nn.RMSNorm(), mox)

    mesh = mesh_of(kind)
    alone = edit(yax.make_mox(Mlp().apply)(initial(), X))
    expected = alone(yax.migrate(alone, initial()), X)
    with jax.set_mesh(mesh):
        variables, x = place(initial(), X, mesh)
        edited = edit(yax.make_mox(Mlp(explicit=kind is AxisType.Explicit).apply)(variables, x))
        weights = yax.migrate(edited, variables)
        assert {len(w.sharding.device_set) for w in jax.tree.leaves(weights)} == {8}
        assert_close(jax.jit(edited)(weights, x), expected, 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("recipe", "by_hand", "specs"),
    [
        (yax.quantize(4, 2), lambda k: matrices.rounded(k, 4, 2), {"q": (None, "model"), "scale": (None, "model")}),
        (yax.factorize(2), lambda k: matrices.truncated(k, 2), {"u": (), "v": (None, "model")}),
        (yax.prune(0.5), lambda k: matrices.pruned(k, 0.5), (None, "model")),
    ],
    ids=["quantize", "factorize", "prune"],
)
def test_stored_kernels_are_sharded_like_the_old(recipe, by_hand, specs, kind):
    mesh, expected = mesh_of(kind), initial()
    for layer in (expected["params"][name] for name in ("up", "down")):
        layer["kernel"] = by_hand(layer["kernel"])
    with jax.set_mesh(mesh):
        variables, x = place(initial(), X, mesh)
        mox = yax.make_mox(Mlp(explicit=kind is AxisType.Explicit).apply)(variables, x)
        edited = yax.sub("//Dense", yax.dora(2), yax.sub("//Dense", recipe, mox))
        weights, from_host = yax.migrate(edited, variables), yax.migrate(edited, initial())
        out, merged = jax.jit(edited)(weights, x), yax.merge(edited, weights)
    assert_close((out, merged), (Mlp().apply(expected, X), expected), 1e-4)
    pairs = [*zip(jax.tree.leaves(merged), (w.sharding for w in jax.tree.leaves(variables)), strict=True)]
    for each in [weights, from_host][: 1 + isinstance(specs, dict)]:
        wanted = jax.tree.leaves(specs, is_leaf=lambda spec: isinstance(spec, tuple))
        stored = jax.tree.leaves(each["params"]["up"]["kernel"])
        pairs += zip(stored, (NamedSharding(mesh, jax.P(*spec)) for spec in wanted), strict=True)
    assert all(array.sharding.is_equivalent_to(sharding, array.ndim) for array, sharding in pairs)


def test_stored_kernels_have_boxes_with_the_kernels_names():
    model = nn.Sequential([nn.Dense(4, kernel_init=nn.with_partitioning(nn.initializers.normal(1), ("in", "out")))])
    variables = model.init(KEY, X)
    small = yax.sub("//Dense", yax.quantize(), yax.make_mox(model.apply)(variables, X))
    weights = yax.migrate(small, variables)
    specs = nn.get_partition_spec(weights)["params"]["layers_0"]["kernel"]
    assert specs == {"q": jax.P("in", "out"), "scale": jax.P("out")}
    merged = yax.merge(small, weights)
    assert jax.tree.structure(merged) == jax.tree.structure(variables)
    assert_close((small(weights, X), small(nn.unbox(weights), X)), (model.apply(merged, X),) * 2)


@pytest.mark.parametrize("is_set", [True, False], ids=["set_mesh", "no set_mesh"])
@pytest.mark.parametrize("axis", [0, 1], ids=["inputs", "outputs"])
@pytest.mark.parametrize("kind", ["dense", "conv"])
def test_lora_on_a_kernel_that_is_split_like_the_batch(kind, axis, is_set):
    mesh, x = mesh_of(AxisType.Explicit), normal(4, 3, 8)
    by_batch = NamedSharding(mesh, jax.P("data"))

    def build(**sharding):
        if kind == "dense":
            return nn.Dense(6, use_bias=False, dot_general=partial(jax.lax.dot_general, **sharding))
        return nn.Conv(6, (2,), use_bias=False, conv_general_dilated=partial(jax.lax.conv_general_dilated, **sharding))

    plain = build().init(KEY, x)
    spec = jax.P(*[None] * (axis + (kind == "conv")), "data")
    variables, placed = jax.device_put(plain, NamedSharding(mesh, spec)), jax.device_put(x, by_batch)
    with jax.set_mesh(mesh) if is_set else nullcontext():
        edited = yax.sub("/*/*", yax.lora(2), yax.make_mox(build(out_sharding=by_batch).apply)(variables, placed))
        weights = yax.migrate(edited, variables)
        weights = jax.tree.map(lambda w, r: jax.device_put(np.asarray(r), w.sharding), weights, randomised(weights))
        out = edited(weights, placed)
    assert out.sharding.is_equivalent_to(by_batch, 3)
    assert_close(out, build().apply(yax.merge(edited, jax.device_get(weights)), x), 1e-4)


ONES = nn.initializers.ones
LOGICAL = nn.with_logical_partitioning(ONES, ("embed", "vocab"))


@pytest.mark.parametrize(
    ("old", "new", "classes", "expected"),
    [
        (ONES, ONES, 24, ("data", "model")),
        (ONES, ONES, 5, ("data", None)),
        (LOGICAL, LOGICAL, 24, ("data", "model")),
        (ONES, nn.with_logical_partitioning(ONES, ("embed", "vocab"), rules=[("vocab", "data")]), 24, (None, "data")),
        (ONES, nn.with_partitioning(ONES, (None, ("data", "model"))), 24, (None, ("data", "model"))),
    ],
    ids=["as the old", "indivisible", "like boxes", "logical rules", "two axes"],
)
def test_a_new_head_is_sharded(old, new, classes, expected):
    mesh, model = mesh_of(AxisType.Auto), nn.Sequential([nn.Dense(16, use_bias=False, kernel_init=old)])
    variables = jax.device_put(model.init(KEY, X), NamedSharding(mesh, jax.P("data", "model")))
    with jax.set_mesh(mesh):
        head = nn.Dense(classes, use_bias=False, kernel_init=new)
        edited = yax.sub("//Dense", head, yax.make_mox(model.apply)(variables, X), resize=True)
        weights = yax.migrate(edited, variables)
        assert_close(edited(weights, X), X @ np.ones((8, classes), np.float32))
    assert jax.tree.leaves(weights)[0].sharding.is_equivalent_to(NamedSharding(mesh, jax.P(*expected)), 2)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_resized_weights_keep_their_shardings(kind):
    plain = initial()
    with jax.set_mesh(mesh := mesh_of(kind)):
        variables, x = place(plain, X, mesh)
        mox = yax.make_mox(Mlp(explicit=kind is AxisType.Explicit).apply)(variables, x)
        wider = yax.sub('//Dense[@name="up"]', yax.configure(features=32), mox, resize=True)
        weights = yax.migrate(wider, variables)
        assert wider(weights, x).shape == (4, 8) and weights["params"]["down"]["kernel"].shape == (32, 8)
    for old, new in zip(jax.tree.leaves(variables), jax.tree.leaves(weights), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


def test_unboxed_weights_stay_unboxed():
    model = nn.Sequential([nn.Dense(4, kernel_init=nn.with_partitioning(ONES, (None, "model")))])
    variables = nn.unbox(model.init(KEY, X))
    wider = yax.sub("//Dense", yax.configure(features=8), yax.make_mox(model.apply)(variables, X), resize=True)
    assert jax.tree.structure(yax.migrate(wider, variables)) == jax.tree.structure(variables)


def test_find_nan_in_a_gradient_with_no_mesh_set():
    x = jax.device_put(np.zeros((4, 8), np.float32), NamedSharding(mesh_of(AxisType.Explicit), jax.P("data")))
    found = yax.find_nan(yax.make_mox(lambda x: 2 * jax.numpy.sqrt(x))(x), grads=jax.numpy.sum)(x)
    assert (found.node.tag, found.phase) == ("sqrt", "backward")


def test_two_processes_take_the_step_that_one_takes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script, saved = sharded_step.__file__, tmp_path / "step.npz"
    # With compilations from an earlier run in the cache, the two hang.
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    workers = [subprocess.Popen([sys.executable, script, address, str(i), saved], env=environment) for i in (0, 1)]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    with np.load(saved) as got:
        assert_close(list(got.values()), jax.tree.leaves(expected := step(initial(), X)), 1e-4)
    weights = yax.load(f"{saved}.adapters", yax.make_mox(Mlp().apply)(initial(), X), initial())[1]
    assert_close(weights["params"]["up"]["lora"], expected["params"]["up"]["lora"], 1e-4)
