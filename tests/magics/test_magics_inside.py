"""`%yax capture`, `sweep` and `weights`, and the arguments that `%yax tree` draws with."""

import gc
import weakref

import numpy as np
import pytest
from support.checks import assert_near
from support.viewer_models import ask


def hidden(book):
    dense = book["variables"]["params"]["hidden"]
    return book["x"] @ dense["kernel"] + dense["bias"]


def test_capture(book):
    assert_near(list(book.run("%yax capture //relu").values()), [np.maximum(hidden(book), 0)])
    values = book.run("%yax capture --inputs --reduce=(lambda x: x[0]) //relu")
    assert_near(list(values.values()), [(hidden(book)[0],)])
    assert_near(list(book.run('%yax capture --grads=jnp.sum //Dense[@name="head"]').values()), [np.ones((2, 10))])


def test_capture_and_stats_in_a_loop(bare):
    bare.run("%yax trace jax.lax.while_loop(lambda y: y < 8, lambda y: y * 2, jnp.float32(1))")
    assert [value.tolist() for value in bare.run("%yax capture --max-steps 5 //mul").values()] == [[2, 4, 8]]
    assert list(bare.run("%yax stats //mul").step) == [0, 1, 2]


def test_sweep(book):
    effects = np.maximum(hidden(book), 0).sum(0) * book["variables"]["params"]["head"]["kernel"].sum(1)
    table = book.run("%yax sweep --metric jnp.sum --over -1 //relu").sort_values("position")
    assert_near(table.change.to_numpy(), -effects)
    book.run("%yax trace (lambda v, x: model.apply(v, x).sum())(variables, x)")
    table = book.run('%yax sweep --over 1 --estimate //relu[@out_dtype != "->"] -> lambda h: 3 * nn.relu(h)  # tripled')
    assert_near(table.sort_values("position").change.to_numpy(), 2 * effects)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sweep //relu", "say what to measure"),
        ("sweep --metric=jnp.sum //relu ->", "The replacement is missing"),
        ("sweep --metric lambda out: 1 //relu", "`--metric=(lambda"),
        ("sweep --metric=jnp.sum --over 5 //relu", "`--over 5` does not fit"),
        ("weights --leaf bais", "no array named 'bais'"),
    ],
)
def test_mistakes(book, line, message):
    assert message in book.refusal(f"%yax {line}")


def test_weights_follow_the_notebook(book):
    table = book.run("variables = jax.tree.map(jnp.ones_like, variables)", "%yax weights")
    assert_near(
        dict(zip(table.path, table.norm**2)),
        {"hidden/bias": 4, "hidden/kernel": 12, "head/bias": 10, "head/kernel": 40},
    )
    table = book.run("%yax trace model(x)", '%yax weights --leaf bias,kernel //Dense[@name="head"]')
    assert list(table.path) == ["head/bias", "head/kernel"] and "norm" not in table


def test_a_tree_draws_with_the_arguments_of_now_and_keeps_none_alive(bare):
    def largest():
        answer = ask(widget, "tensor", key=widget._picked[0], kind="Output", index=None, axes=None)
        return answer.get("error") or answer["figures"][3][0]

    widget = bare.run("y = jnp.ones(3)", "%yax trace jnp.negative(y)", "%yax tree")
    widget.selected = "//neg"
    assert largest() == "-1"
    old = weakref.ref(bare["y"])
    bare.run("y = y * 2")
    assert largest() == "-2"
    bare.run("%yax trace jnp.sin(x)")
    last = weakref.ref(bare["y"])
    bare.run("del y")
    gc.collect()
    assert old() is last() is None and "Run its cell again" in largest()
