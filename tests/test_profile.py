"""`profile`. No test depends on how long a kernel takes, only on whose it is."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from inside_models import Block, Stack, assert_close, normal, weights

import yax_nb as yax
from yax_nb._analyse.kernels import Listing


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
    assert_close(list(dense.flops_per_s * dense.time), list(dense.flops))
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
  %d = f32[2]{0} dot(%p, %p), metadata={op_name="known/matmul"}
  ROOT %t = f32[2]{0} tanh(%d), metadata={op_name="known/tanh"}
}

ENTRY %main (x: f32[2]) -> (f32[2], f32[2]) {
  %x = f32[2]{0} parameter(0), metadata={op_name="x"}
  %copy.1 = f32[2]{0} copy(%x)
  %lost = f32[2]{0} copy(%x)
  %fusion.2 = f32[2]{0} fusion(%copy.1), kind=kOutput, calls=%fused, metadata={op_name="known/tanh"}
  %loop = (f32[2]{0}, /*index=1*/s32[]) while(%fusion.2), body=%b, metadata={op_name="known/loop"}
  ROOT %copy.3 = f32[2]{0} copy(%loop)
}
"""


def test_a_fusion_goes_to_its_matmul_and_a_copy_to_its_neighbour():
    listing = Listing(HLO, lambda scopes: scopes.startswith("known"))
    owners = [listing.scopes(name) for name in ("fusion.2", "copy.1", "copy.3", "lost", "unheard-of")]
    assert owners == ["known/matmul", "known/matmul", "known/loop", "", ""]
    assert (listing.name, listing.is_container("loop"), listing.is_container("fusion.2")) == (
        "jit_f",
        True,
        False,
    )


def test_a_program_without_kernels_and_mistakes():
    mox = yax.make_mox(lambda x: ())(x := normal(2))
    assert yax.profile(mox)(x).time.sum() == 0
    with pytest.raises(yax.YaxError, match="`repeats`"):
        yax.profile(mox, repeats=0)
    with pytest.raises(yax.YaxError, match="outside `jit`"):
        jax.jit(yax.profile(mox))(x)
