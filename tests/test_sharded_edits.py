"""Edits on sharded weights keep the shardings and gather nothing."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from edit_models import assert_close, randomised
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from sharded_step import Mlp, X, initial, place, step

import yax_nb as yax


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_lora_cycle_keeps_shardings(kind):
    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(kind,) * 2)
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
        out, merged = jax.jit(edited)(weights, x), yax.merge(edited, weights)
        assert jax.tree.map(lambda w: w.sharding, merged) == jax.tree.map(lambda w: w.sharding, variables)
    assert_close(out, Mlp().apply(jax.device_get(merged), X), 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_recipes_and_new_modules_on_a_mesh(kind):
    def edit(mox):
        mox = yax.sub("//relu", yax.call(jax.nn.gelu), yax.sub("//Dense", yax.fake_quantize(), mox))
        mox = yax.sub("//Mlp", yax.remat(), yax.sub('//Dense[@name="up"]', yax.freeze(), mox))
        return yax.sub("//LayerNorm", nn.RMSNorm(), mox)

    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(kind,) * 2)
    alone = edit(yax.make_mox(Mlp().apply)(initial(), X))
    expected = alone(yax.migrate(alone, initial()), X)
    with jax.set_mesh(mesh):
        variables, x = place(initial(), X, mesh)
        edited = edit(yax.make_mox(Mlp(explicit=kind is AxisType.Explicit).apply)(variables, x))
        weights = yax.migrate(edited, variables)
        assert {len(w.sharding.device_set) for w in jax.tree.leaves(weights)} == {8}
        assert_close(jax.jit(edited)(weights, x), expected, 1e-4)


def test_nnx_adapters_are_sharded_like_their_kernels():
    mesh = jax.make_mesh((8,), ("model",), axis_types=(AxisType.Auto,))
    with jax.set_mesh(mesh):
        init = nnx.with_partitioning(nnx.initializers.normal(), (None, "model"))
        model = nnx.Linear(8, 16, kernel_init=init, rngs=nnx.Rngs(0))
        tuned = yax.migrate(yax.sub("//Linear", yax.lora(2), yax.make_mox(model)(X)), model)
        assert tuned.lora.b[...].sharding.spec == jax.P(None, "model")
        assert nnx.get_partition_spec(nnx.state(tuned))["lora"]["b"].get_value() == jax.P(None, "model")
        assert_close(tuned(X), model(X))


def test_two_processes_take_the_step_that_one_takes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script, saved = Path(__file__).with_name("sharded_step.py"), tmp_path / "step.npz"
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    workers = [subprocess.Popen([sys.executable, script, address, str(i), saved], env=environment) for i in (0, 1)]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    with np.load(saved) as got:
        assert_close(list(got.values()), jax.tree.leaves(step(initial(), X)), 1e-4)
