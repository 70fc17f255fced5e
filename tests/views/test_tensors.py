"""What the widget's buttons compute and draw. tests/browser has the page."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from support import attentions, named_models
from support.checks import assert_near, normal, numpy_normal
from support.inside_models import MLP, Stack, weights
from support.viewer_models import ask

import yax_nb as yax
from yax_nb._views.widget import pictures

X = normal(2, 3)


@pytest.fixture
def drawn(monkeypatch):
    """The cells of each picture, with the array's own axes."""
    arrays, picture = [], pictures.picture
    monkeypatch.setattr(pictures, "picture", lambda cells, axes: arrays.append(cells) or picture(cells, axes))
    return arrays


def draw(widget, kind="Output", index=None, axes=None):
    return ask(widget, "tensor", key=widget._picked[-1], kind=kind, index=index, axes=axes)


def viewer(query, fn, *args):
    mox = yax.make_mox(fn)(*args)
    return yax.show(mox, yax.query(query, mox)[0], args=args)


def test_an_output_by_layer_and_the_weights(drawn, caplog):
    variables = weights(Stack(), X)
    dense, h, expected = jax.device_get(variables["params"]["layers"]["dense"]), np.asarray(X), []
    for kernel, bias in zip(dense["kernel"], dense["bias"]):
        expected.append(h @ kernel + bias)
        h = h + np.tanh(expected[-1])
    with jax.log_compiles():
        widget = viewer("//Dense", Stack().apply, variables, X)
    assert widget._opening["details"]["drawable"] == ["Output", "Weights"]
    assert not any(message.startswith("Compiling") for message in caplog.messages)
    answer = draw(widget)
    assert [axis["name"] for axis in answer["axes"]] == ["iteration", "axis 0", "axis 1"]
    assert answer["histogram"]["counts"] == np.histogram(expected, 40)[0].tolist()
    assert answer["figures"][0] == [f"{np.mean(expected):.4g}", "mean"]
    assert draw(widget, "Weights")["choices"][0] == [
        "layers/dense/bias float32[3,3]",
        "layers/dense/kernel float32[3,3,3]",
    ]
    draw(widget, "Weights", 0)
    assert_near(drawn, [np.stack(expected), dense["kernel"], dense["bias"]])


def test_without_real_arguments_nothing_is_offered_or_run():
    variables = weights(MLP(), X)
    mox = yax.make_mox(MLP().apply)(variables, X)
    node = yax.query("//Dense", mox)[0]
    assert yax.show(mox, node)._opening["details"]["drawable"] == []
    assert "real arrays" in draw(yax.show(mox, node, args=(jax.eval_shape(lambda: variables), X)), "Weights")["error"]
    with pytest.raises(yax.YaxError, match="`args` is a tuple"):
        yax.show(mox, args=variables)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_overview_and_a_part_of_a_large_sharded_array(drawn, kind):
    whole = numpy_normal(3, 4, 100, 200)
    whole[0, 0, 0, :3] = np.nan, np.inf, 0
    with jax.set_mesh(jax.make_mesh((2, 4), ("a", "b"), (kind, kind))):
        widget = viewer("//neg", jnp.negative, jax.device_put(-whole, P(None, None, "a", "b")))
        first, moved = (
            draw(widget),
            draw(widget, index=0, axes=[["one", 2, 0], ["tiles", 1, 3], ["down", 30, 94], ["across", 72, 999]]),
        )
    assert [axis["step"] for axis in first["axes"]] == [1, 1, 2, 2]
    blocks = whole[:1].reshape(1, 4, 50, 2, 100, 2).swapaxes(3, 4).reshape(1, 4, 50, 100, 4)
    largest = np.take_along_axis(blocks, abs(blocks).argmax(-1)[..., None], -1)[..., 0]
    np.testing.assert_array_equal(drawn[0], largest)
    np.testing.assert_array_equal(drawn[1], whole[2:, 1:3, 30:94, 72:])
    assert [axis["stop"] for axis in moved["axes"]] == [3, 3, 94, 200]
    assert first["figures"][4:] == [["1", "zeros"], ["1", "nans"], ["1", "infs"]]
    assert sum(first["histogram"]["counts"]) == whole.size - 2


@pytest.mark.parametrize(
    "array",
    [numpy_normal(2, 16, 70, 130), np.arange(5000), np.eye(3) > 0, np.float32(np.nan), np.ones(3, jnp.bfloat16)],
    ids=["large", "integers", "bools", "a NaN", "bfloat16"],
)
def test_a_message_stays_small(array):
    answer = draw(viewer("//copy", jnp.copy, array))
    assert answer["values"] and len(json.dumps(answer)) < 2**19


@pytest.mark.parametrize("name", ["heads in batch", "keys first", "grouped and capped", "softmax by hand", "jax"])
def test_a_grouped_attention_shows_its_weights_by_head(drawn, name):
    """With as many queries as heads, so that no size tells an axis. Values that are one-hot give the weights."""
    attend, shared = attentions.VARIANTS[name]
    q, k, v = attentions.arrays(2, attentions.HEADS, attentions.SIZE, shared)
    args = q, k, np.broadcast_to(np.eye(attentions.SIZE, dtype="float32")[:, None], v.shape)
    mox = yax.group("attention", yax.make_mox(attentions.merged(attend))(*args))
    widget = yax.show(mox, yax.query("//attention", mox)[0], args=args)
    assert widget._opening["details"]["drawable"] == ["Output", "Attention"]
    answer = draw(widget, "Attention", 0, [["one", 1, 2], ["tiles", 0, 99], ["down", 0, 99], ["across", 0, 99]])
    assert [axis["name"] for axis in answer["axes"]] == ["batch", "head", "query", "key"]
    assert_near(drawn, [np.asarray(jax.jit(attend)(*args)).swapaxes(1, 2)[1:]])


@pytest.mark.parametrize(
    ("shape", "roles"),
    [
        ((1, 8, 3072), "one down across"),
        ((2, 32, 32, 3), "tiles down across colour"),
        ((2, 16, 16, 70), "one down across tiles"),
    ],
)
def test_the_first_picture_is_of_the_whole(shape, roles):
    axes = draw(viewer("//copy", jnp.copy, numpy_normal(*shape)))["axes"]
    assert [axis["role"] for axis in axes] == roles.split()
    assert all(axis["stop"] == axis["size"] for axis in axes if axis["role"] in ("down", "across"))


@pytest.mark.parametrize("is_rolled", [False, True])
def test_a_quantised_layer_shows_the_kernel_that_it_uses(drawn, is_rolled):
    mox, variables = named_models.decoder()
    small = yax.sub("up_proj", yax.quantize(4, group=32), mox)
    small = yax.sub("Layer", yax.roll(), small) if is_rolled else small
    stored = yax.migrate(small, variables)
    widget = yax.show(small, yax.query("up_proj", small)[0], args=(stored, named_models.X))
    answer = draw(widget, "Weights")
    assert "decoded from 4 bits" in answer["choices"][0][answer["index"]]
    draw(widget, "Weights", answer["index"], [["one", 2, 3]] * is_rolled + [["down", 0, 64], ["across", 0, 128]])
    kernel = yax.merge(small, stored)["params"][f"layers_{2 * is_rolled}"]["mlp"]["up_proj"]["kernel"]
    assert_near(drawn[1].squeeze(), kernel)


def test_arrays_past_the_limit_are_counted():
    answer = draw(viewer("/*", lambda *arrays: arrays, *[X] * 222))
    assert (len(answer["choices"][0]), answer["choices"][1]) == (200, 22)
