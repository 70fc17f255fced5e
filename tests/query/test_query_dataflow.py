"""`producers()` and `consumers()`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.query_models import X, net, paths, resblock, trace
from support.tracing_checks import nodes

import yax_nb as yax


def kinds(text, mox):
    return [node.attrs.get("type") or node.name or node.tag for node in yax.query(text, mox)]


def test_neighbours_at_every_level():
    assert paths(yax.query('//Dense[consumers()[@name="relu"]]', net())) == ["first/up", "second/up"]
    assert kinds("(//relu)[1]/producers()", net()) == ["Dense", "add"]
    assert kinds("consumers((//relu)[1])", net()) == ["Block", "Dense", "dot_general"]
    assert kinds("(//Block)[1]/consumers()", net()) == ["Block", "Dense", "dot_general", "add"]
    assert kinds("(//Block)[1]/consumers()[2]", net()) == ["Dense"]


def test_the_ends_of_the_model_have_no_neighbours():
    assert not yax.query("//Dense/producers() | //ResBlock/consumers() | /*/consumers()", resblock(), missing_ok=True)
    assert kinds("//ResBlock/add/producers()", resblock()) == ["Dense", "add"]


def test_an_inactive_dropout_is_a_stop_on_the_way():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = jnp.sin(x)
            return jnp.cos(nn.Dropout(0.5, deterministic=True)(x)) + x

    mox = trace(Model())
    assert kinds("//sin/consumers()", mox) == ["Dropout", "add"]
    assert kinds("//cos/producers()", mox) == ["Dropout"]
    assert kinds("//Dropout/producers() | //Dropout/consumers()", mox) == ["sin", "cos"]


def scanned(x):
    x, _ = jax.lax.scan(lambda carry, _: (jnp.tanh(jnp.cos(carry)), None), jnp.sin(x), length=3)
    return jnp.exp(x)


def branched(x):
    return jnp.exp(jax.lax.cond(x[0, 0] > 0, jnp.cos, jnp.tanh, jnp.sin(x)))


def looped(x):
    return jnp.exp(jax.lax.while_loop(lambda y: jnp.max(y) < 9, lambda y: jnp.tanh(jnp.cos(y)), jnp.sin(x)))


def checkpointed(x):
    return jnp.exp(jax.checkpoint(lambda y: jnp.tanh(jnp.cos(y)))(jnp.sin(x)))


@pytest.mark.parametrize(
    ("fn", "text", "expected"),
    [
        (scanned, "//sin/consumers()", ["scan", "cos"]),
        (scanned, "//cos/producers()", ["sin", "tanh"]),
        (scanned, "//tanh/consumers()", ["cos", "exp"]),
        (scanned, "//exp/producers()", ["scan", "tanh"]),
        (scanned, "//scan/consumers()", ["exp"]),
        (branched, "//sin/consumers()", ["cond", "tanh", "cos"]),
        (branched, "//exp/producers()", ["cond", "tanh", "cos"]),
        (looped, "//reduce_max/producers()", ["sin", "tanh"]),
        (checkpointed, "//sin/consumers()", ["remat", "cos"]),
        (checkpointed, "//exp/producers()", ["remat", "tanh"]),
    ],
)
def test_values_are_followed_through_control_flow(fn, text, expected):
    assert kinds(text, yax.make_mox(fn)(X)) == expected


@pytest.mark.parametrize("make", [net, *(lambda fn=fn: yax.make_mox(fn)(X) for fn in (scanned, branched, looped))])
def test_a_node_is_a_producer_of_each_of_its_consumers(make):
    mox = make()
    forward = {(node, other) for node in nodes(mox) for other in yax.query("consumers($n)", mox, n=node)}
    backward = {(other, node) for node in nodes(mox) for other in yax.query("producers($n)", mox, n=node)}
    assert forward == backward != set()
