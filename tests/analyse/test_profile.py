"""`profile`. No test depends on how long a kernel takes, only on whose it is."""

import json
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.checks import assert_near, normal
from support.inside_models import Block, Stack, weights

import yax_nb as yax
from yax_nb._analyse.compiled.listing import Listing


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return Block(name="block")(x), None


def test_a_training_step_is_attributed_by_module_and_phase():
    model, x = Stack(Layer, 2), normal(2, 8, 8)
    variables = weights(model, x)

    def step(variables, x):
        loss, grads = jax.value_and_grad(lambda v: (model.apply(v, x) ** 2).mean())(variables)
        return loss, jax.tree.map(lambda w, g: w - 0.1 * g, variables, grads)

    mox = yax.make_mox(step)(variables, x)
    table = yax.profile(mox)(variables, x)
    assert (table.path.iloc[-1], table.share.sum()) == ("(unattributed)", pytest.approx(1))
    assert table.share.iloc[-1] <= 0.05
    assert table.time[:-1].is_monotonic_decreasing
    assert table.flops.sum() == mox.attrs["flops"]
    dense = table[table.type.isin(["Dense", "DenseGeneral"])]
    assert sorted(dense.phase) == ["backward"] * 6 + ["forward"] * 6
    assert (dense.time > 0).all()
    assert_near(list(dense.flops_per_s * dense.time), list(dense.flops))
    nodes = [yax.query(xpath, mox)[0] for xpath in dense.xpath]
    assert [(node.attrs["path"], node.attrs["phase"]) for node in nodes] == list(zip(dense.path, dense.phase))
    assert len(yax.table(table, mox)) == len(yax.query("//module_call", mox))


def test_a_jit_that_two_modules_share_counts_for_each_and_dead_code_for_none():
    shared = jax.jit(lambda x: jnp.sort(x @ x))

    class Leaf(nn.Module):
        def __call__(self, x):
            return shared(x)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            Leaf(name="dead")(x + 1)
            return Leaf(name="b")(Leaf(name="a")(x))

    mox = yax.make_mox(Model().apply)({}, normal(4, 4))
    table = yax.profile(mox)({}, normal(16, 16))
    assert set(table.path[table.time > 0]) == {"a", "b"}
    assert len(yax.table(table[table.time > 0], mox)) == 2


HLO = """HloModule jit_f, entry_computation_layout={()->f32[2]{0}}

%fused (p: f32[2]) -> f32[2] {
  %p = f32[2]{0} parameter(0)
  %d = f32[2]{0} dot(%p, %p), metadata={op_name="yax:1/matmul"}
  ROOT %t = f32[2]{0} tanh(%d), metadata={op_name="yax:1/tanh"}
}

ENTRY %main (x: f32[2]) -> (f32[2], f32[2]) {
  %x = f32[2]{0} parameter(0), metadata={op_name="x"}
  %copy.1 = f32[2]{0} copy(%x)
  %lost = f32[2]{0} copy(%x)
  %fusion.2 = f32[2]{0} fusion(%copy.1), kind=kOutput, calls=%fused, metadata={op_name="yax:1/tanh"}
  %loop = (f32[2]{0}, /*index=1*/s32[]) while(%fusion.2), body=%b, metadata={op_name="yax:1/loop"}
  ROOT %copy.3 = f32[2]{0} copy(%loop)
}
"""


def test_a_fusion_goes_to_its_matmul_and_a_copy_to_its_neighbour():
    listing = Listing(HLO)
    owners = [listing.scopes(name) for name in ("fusion.2", "copy.1", "copy.3", "lost", "unheard-of")]
    assert owners == ["yax:1/matmul", "yax:1/matmul", "yax:1/loop", "", ""]
    assert (listing.name, listing.is_container("loop"), listing.is_container("fusion.2")) == (
        "jit_f",
        True,
        False,
    )


def plane(name, lines):
    """An XPlane in text form. `lines` maps a line's name to its events: name, start and duration in ns."""
    names = list(dict.fromkeys(event[0] for events in lines.values() for event in events))
    parts = [f"event_metadata {{ key: {n} value {{ id: {n} name: {json.dumps(x)} }} }}" for n, x in enumerate(names, 1)]
    for number, (line, events) in enumerate(lines.items()):
        listed = (
            f"events {{ metadata_id: {names.index(event) + 1} offset_ps: {start}000 duration_ps: {duration}000 }}"
            for event, start, duration in events
        )
        parts.append(f'lines {{ id: {number} name: "{line}" {" ".join(listed)} }}')
    return f'planes {{ name: "{name}" {" ".join(parts)} }}'


def profiled_with(make_trace, monkeypatch):
    """The profile of two Dense layers, had the profiler given the trace that `make_trace(hlo)` writes."""
    seen, lower = {}, jax.stages.Lowered.compile

    def compile_(lowered, options):
        seen.update(options=options, compiled=lower(lowered, options))
        return seen["compiled"]

    def read(_):
        return jax.profiler.ProfileData.from_text_proto(make_trace(seen["compiled"].as_text()))

    model, x = nn.Sequential([nn.Dense(5, use_bias=False), nn.Dense(7, use_bias=False)]), normal(2, 3)
    variables = weights(model, x)
    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_)
    monkeypatch.setattr(jax.profiler.ProfileData, "from_serialized_xspace", read)
    table = yax.profile(yax.make_mox(model.apply)(variables, x), repeats=2)(variables, x)
    assert seen["options"]["xla_gpu_dot_merger_threshold_mb"] == 0
    return table


def as_on_a_tpu(hlo):
    module, entry = hlo.split()[1].rstrip(","), hlo[hlo.index("ENTRY") :]
    first, second = (re.search(rf"%\S+ = f32\[2,{width}\].*?\)", entry)[0] for width in (5, 7))
    runs = [(f"{module}(123)", 100, 100), ("jit_other(9)", 300, 100), (f"{module}(123)", 500, 100)]
    ops = [(first, 100, 10), (second, 120, 30), (first, 300, 99), (first, 500, 20), (second, 530, 50)]
    lines = {"XLA Ops": ops, "XLA Modules": runs, "Async XLA Ops": [(first, 100, 77)], "Steps": [("0", 100, 500)]}
    return plane("/device:TPU:0", lines) + plane("/device:TPU:1", lines) + plane("/host:CPU", {"main": runs})


def test_a_trace_in_the_layout_of_a_tpu(monkeypatch):
    table = profiled_with(as_on_a_tpu, monkeypatch)
    assert dict(zip(table.path[:2], table.time * 1e9)) == pytest.approx({"layers_1": 80, "layers_0": 30})
    assert table.time[2:].sum() == 0


@pytest.mark.parametrize(
    "make_trace",
    [
        lambda _: "",
        lambda hlo: as_on_a_tpu(hlo).replace("XLA Ops", "Ops"),
        lambda hlo: as_on_a_tpu(hlo).replace("%", "?"),
    ],
    ids=["empty", "other lines", "other names"],
)
def test_a_trace_with_no_known_kernel_is_refused(make_trace, monkeypatch):
    with pytest.raises(yax.YaxError, match="no kernel of this program"):
        profiled_with(make_trace, monkeypatch)


@pytest.mark.parametrize("fn", [lambda x: x, jnp.ravel, lambda x: 1.0, lambda x: x[:0] + 1])
def test_a_program_that_computes_nothing_is_not_refused(fn):
    assert yax.profile(yax.make_mox(fn)(x := normal(2, 2)))(x).time.sum() >= 0


def test_a_program_without_kernels_and_mistakes():
    mox = yax.make_mox(lambda x: ())(x := normal(2))
    assert yax.profile(mox)(x).time.sum() == 0
    with pytest.raises(yax.YaxError, match="`repeats`"):
        yax.profile(mox, repeats=0)
    with pytest.raises(yax.YaxError, match="outside `jit`"):
        jax.jit(yax.profile(mox))(x)
