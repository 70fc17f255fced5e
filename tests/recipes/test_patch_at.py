"""`patch(at=)`, against assignment in NumPy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from support.checks import assert_near, numpy_normal

import yax_nb as yax

X, WHOLE = numpy_normal(3, 3, 3), numpy_normal(3, 3, 3, seed=1)  # equal sizes hide nothing that a shape would catch
INDICES = [1, np.s_[:, -1], np.s_[..., ::-2], np.s_[[0, 2], :, [1, 1]], np.s_[:, None, [2, 0]], X[..., 0] > 0, [2]]


@pytest.fixture(scope="module")
def mox():
    return yax.make_mox(jnp.sin)(X)


def assigned(at, value):
    out = np.sin(X)
    out[at] = value
    return out


@pytest.mark.parametrize("at", INDICES, ids=range(len(INDICES)))
def test_a_scalar_the_part_or_the_whole(mox, at):
    mean = WHOLE.mean(0, keepdims=True)
    for value, part in ((7, 7), (WHOLE[at], WHOLE[at]), (WHOLE, WHOLE[at])):
        assert_near(yax.sub("//sin", yax.patch(value, at=at), mox)(X), assigned(at, part))
    assert_near(yax.sub("//sin", yax.patch(mean, at=at), mox)(X), assigned(at, np.broadcast_to(mean, X.shape)[at]))


def test_gradients_go_to_the_value_inside_and_to_the_node_outside(mox):
    def loss(value, x, token):
        return (yax.sub("//sin", yax.patch(value, at=(slice(None), token)), mox)(x) * WHOLE).sum()

    to_value, to_x = jax.jit(jax.grad(loss, (0, 1)))(jnp.zeros(3), X, 1)
    assert_near((to_value, to_x), (WHOLE[:, 1].sum(0), np.cos(X) * WHOLE * np.array([1, 0, 1])[:, None]))


def test_the_index_is_kept_as_data_and_follows_other_shapes(mox, tmp_path):
    rows = np.int32([0, 2])
    edited = yax.sub("//sin", yax.patch(0, at=np.s_[rows, ..., -1:]), mox)
    rows[:] = 1
    yax.save(tmp_path / "patched", edited)
    written = eval(repr(edited.edits[0]), {"yax": yax, "jax": jax, "mox": mox})
    again = yax.replay(pickle.loads(pickle.dumps(edited.edits)), mox)
    for each in (edited, yax.load(tmp_path / "patched", mox)[0], written, again):
        assert_near(each(X), assigned(np.s_[[0, 2], ..., -1:], 0))
    assert_near(edited(np.ones((4, 2), np.float32)), np.sin(1) * np.array([[1, 0], [1, 1]] * 2))
    with pytest.raises(yax.EditError, match="index 2 is out of bounds"):
        edited(X[:2])


def test_parts_add_up_and_one_that_an_earlier_patch_overrules_is_told(mox):
    twice = yax.sub("//sin", yax.patch(7, at=0), yax.sub("//sin", yax.patch(7, at=2), mox))
    assert_near(twice(X), assigned([0, 2], 7))
    zeroed = yax.sub("//sin", yax.patch(0), mox)
    with pytest.warns(yax.YaxWarning, match="an earlier `patch` replaces"):
        yax.sub("//sin", yax.patch(7, at=0), zeroed)
    assert_near(yax.sub("//patch", yax.patch(7, at=0), zeroed)(X).sum((1, 2)), np.array([63, 0, 0]))


def test_the_result_keeps_its_sharding():
    with jax.set_mesh(jax.make_mesh((3,), ("data",), (AxisType.Explicit,))):
        x = jax.device_put(X, P("data"))
        for value in (x[:, 0], x):
            out = yax.sub("//sin", yax.patch(value, at=np.s_[:, 0]), yax.make_mox(jnp.sin)(x))(x)
            assert out.sharding.is_equivalent_to(x.sharding, 3)
            assert_near(out, assigned(np.s_[:, 0], X[:, 0]))


def test_mistakes_are_refused_with_the_fix(mox):
    uneven = yax.make_mox(lambda x: jnp.split(x, [1]))(X)
    for message, mistake in {
        "`at` is an index": lambda: yax.patch(0, at="last"),
        "1.5 cannot be part": lambda: yax.patch(0, at=np.s_[:, 1.5]),
        "index 3 is out of bounds": lambda: yax.sub("//sin", yax.patch(0, at=np.s_[:, 3]), mox),
        "too many indices": lambda: yax.sub("//sin", yax.patch(0, at=(0, 0, 0, 0)), mox),
        "picks nothing": lambda: yax.sub("//sin", yax.patch(0, at=np.s_[5:]), mox),
        r"the part \(3, 3\)": lambda: yax.sub("//sin", yax.patch(np.ones(2), at=0), mox),
        "result of one shape": lambda: yax.sub("//split", yax.patch(0, at=0), uneven),
    }.items():
        with pytest.raises(yax.EditError, match=message):
            mistake()
