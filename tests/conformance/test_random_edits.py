"""The first few of the cases that `make random-edits` runs."""

import jax
import pytest
from support.checks import assert_close
from support.kits import Layer, framework_of, kit_of
from support.random_edits import check
from support.uncompiled import uncompiled


@pytest.mark.parametrize("seed", range(15), ids=lambda seed: f"{framework_of(seed)}-{seed}")
def test_equals_the_model_written_by_hand(seed):
    check(seed)


def test_the_comparisons_compute_what_jit_does():
    model = kit_of("linen").net(Layer("scan remat"), Layer("jit"))
    step = jax.value_and_grad(lambda params: model.with_params(params)(train=True).sum())
    assert_close(uncompiled(step, model.params), jax.jit(step)(model.params))
