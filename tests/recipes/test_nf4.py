"""`nf4` against NormalFloat written with NumPy and SciPy. Its stacks and uses are in `support/weight_forms.py`."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from support.matrices import NF4_LEVELS, best_nf4

import yax_nb as yax


def stored(kernel, recipe):
    model, variables = nn.Dense(kernel.shape[1], use_bias=False), {"params": {"kernel": kernel}}
    edited = yax.sub("//Dense", recipe, yax.make_mox(model.apply)(variables, kernel.T))
    weights = yax.migrate(edited, variables)
    return weights["params"]["kernel"], np.asarray(yax.merge(edited, weights)["params"]["kernel"])


def test_it_beats_plain_nf4_in_the_bytes_of_four_bit_integers():
    kernel = np.random.default_rng(0).normal(size=(256, 64)).astype(np.float32)
    (arrays, restored), groups = stored(kernel, yax.nf4()), kernel.reshape(4, 64, 64)
    scale = np.abs(groups).max(1, keepdims=True)
    plain = NF4_LEVELS[np.abs((groups / scale)[..., None] - NF4_LEVELS).argmin(-1)] * scale
    assert ((restored - kernel) ** 2).mean() < 0.87 * ((plain - groups) ** 2).mean()
    sizes = [[x.nbytes for x in jax.tree.leaves(each)] for each in (arrays, stored(kernel, yax.quantize(4, 64))[0])]
    assert sizes[0] == sizes[1] and arrays["codes"].dtype == np.uint8 and (arrays["scale"] < 0).any()


@pytest.mark.parametrize(("inputs", "group", "groups"), [(7, 64, 1), (7, 3, 3), (8, 1, 8), (1, 64, 1)])
def test_the_last_group_may_be_shorter_and_zeros_stay(inputs, group, groups):
    kernel = np.random.default_rng(1).normal(size=(inputs, 3)).astype(np.float32) * np.float32([1, 0, 1e-30])
    arrays, restored = stored(kernel, yax.nf4(group))
    assert (arrays["codes"].shape, arrays["scale"].shape) == (((inputs + 1) // 2, 3), (groups, 3))
    np.testing.assert_allclose(restored, best_nf4(kernel, group), rtol=1e-5)


@pytest.mark.parametrize("group", [0, None, 1.5, True])
def test_a_group_is_a_count(group):
    with pytest.raises(yax.EditError, match="`group`"):
        yax.nf4(group)


def test_the_largest_halves_stay_finite():
    kernel = np.float16(np.random.default_rng(2).uniform(0.6, 1, (64, 32)) * np.finfo(np.float16).max)
    assert np.isfinite(stored(kernel, yax.nf4())[1]).all()
