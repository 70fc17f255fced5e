"""The magics, on each framework's own way to call a model."""

import jax
import jax.numpy as jnp
import pytest
from support.checks import assert_close, assert_near
from support.kits import Layer, X


@pytest.fixture
def model(kit):
    return kit.net(Layer())


@pytest.fixture
def traced(bare, kit, model):
    weights = model.args[0]
    bare.names.update(net=weights, apply=model.function, x=X, prelu=kit.prelu())
    bare.run(f"mox = %yax trace {'net(x)' if kit.carries_edits else 'apply(net, x)'}")
    return bare


def test_query_stats_and_nan(traced, kit, model):
    assert list(traced.run(f"%yax query //{kit.DENSE}").path) == ["block_0/dense", "head"]
    traced.run('rows = %yax stats //*[@name="head"]', "found = %yax nan")
    assert_near(traced["rows"]["mean"][0], model().mean())
    assert traced["found"] is None


def test_a_cell_edits_runs_and_prints_code_that_does_the_same(traced, kit, model):
    out = traced.run(f"%%yax\n//relu -> prelu\n//Block/{kit.DENSE} -> lora(2)")
    twin = kit.net(Layer(act="PReLU", lora=1.0)).with_params(kit.params(out.weights))
    assert_close((out.output, out.baseline, out.mox(out.weights, X)), (twin(), model(), twin()))
    assert (out.report.before.num_params, out.report.after.num_params) == (43, 43 + 4 + 16)
    exec(out.code, names := dict(traced.names))
    assert_close(names["output"], out.output)
    assert_close(kit.params(traced["net"]), model.params)


def test_the_magics_see_new_weights(traced, kit, model):
    trained = model.shaken()
    traced.names["net"] = trained.args[0]
    out = traced.run("%%yax\n//relu -> jnp.sin")
    expected = kit.net(Layer(act=jnp.sin)).with_params(trained.params)()
    assert_close(jax.device_get((out.baseline, out.output)), (trained(), expected))
