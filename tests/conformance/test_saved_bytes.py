"""`memory`, against bytes counted by hand and against what `jax.vjp` keeps."""

import jax
import jax.numpy as jnp
import pytest
from support.kits import CLASSES, DEPTH, WIDTH, Layer

import yax_nb as yax

VECTOR = 4 * WIDTH


def by_path(table, column):
    return {path: size for path, size in table.groupby("path")[column].sum().items() if size}


def kept_by_jax(model):
    jaxpr = jax.make_jaxpr(lambda params, x: jax.vjp(lambda params: model.with_params(params)(x), params)[1])
    jaxpr = jaxpr(model.params, model.x).jaxpr
    made = {id(var): var.aval for eqn in jaxpr.eqns for var in eqn.outvars}
    return sum(made[key].size * made[key].dtype.itemsize for key in made.keys() & set(map(id, jaxpr.outvars)))


def test_each_value_is_charged_to_the_module_that_reads_it(kit):
    model = kit.net(norm=None, act=jnp.sin)
    table = yax.memory(model.mox)
    # A sine keeps its cosine, and a product its input, unless that is an argument.
    assert by_path(table, "saved_bytes") == dict.fromkeys(("block_0", "block_1", "block_1/dense", "head"), VECTOR)
    weights = {"block_0/dense": VECTOR * (WIDTH + 1), "block_1/dense": VECTOR * (WIDTH + 1)}
    assert by_path(table, "param_bytes") == {**weights, "head": 4 * CLASSES * (WIDTH + 1)}
    assert list(table.largest[:4]) == [f"float32[{WIDTH}]"] * 4
    assert table.share.sum() == 1
    assert list(yax.table(table[table.path == "head"], model.mox).type) == [kit.DENSE]


@pytest.mark.parametrize("lift", ["", "twice", "jit", "remat", "scan", "scan remat", "vmap"])
def test_the_columns_add_up_under_each_transform(kit, lift):
    model = kit.net(lift=lift, act=jnp.sin)
    table = yax.memory(model.mox)
    assert table.saved_bytes.sum() == kept_by_jax(model)
    assert table.param_bytes.sum() == sum(x.nbytes for x in model.params.values())
    if "remat" in lift:
        assert by_path(table, "saved_bytes").keys() <= {"block_0", "block_1", "head"}


def test_a_scan_keeps_a_value_for_each_layer(kit):
    table = yax.memory(kit.net(Layer("scan", norm=None, act=jnp.sin)).mox)
    assert by_path(table, "saved_bytes") == {"block_0": DEPTH * VECTOR, "block_0/dense": DEPTH * VECTOR, "head": VECTOR}


def test_edits_show(kit):
    mox = kit.net(norm=None, act=jnp.sin).mox
    assert by_path(yax.memory(yax.sub("//Block", yax.remat(), mox)), "saved_bytes") == {
        "block_1": VECTOR,
        "head": VECTOR,
    }
    assert by_path(yax.memory(yax.sub("//Block", yax.freeze(), mox)), "saved_bytes") == {"head": VECTOR}
