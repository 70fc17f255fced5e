"""Advice for a mistaken query is a query that works: each test runs what it is told."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.query_models import net, paths, trace

import yax_nb as yax

INNER = [f"Block_{index}/Dense_0" for index in range(4)]
BLOCKS = [f"Block_{index}" for index in range(4)]
ALL = [*INNER, "head"]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.relu(nn.Dense(12)(x))


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(4):
            x = Block()(x)
        return nn.Dense(10, name="head")(nn.max_pool(x, (1,)))


@pytest.fixture(scope="module")
def mox():
    return trace(Model())


def refusal(typed, mox):
    with pytest.raises(yax.QueryError) as caught:
        yax.capture(typed, mox)
    return str(caught.value).split("\n")[0]


def advice(message):
    return re.search(r"(?:Did you mean|[Ww]rite) `([^`]*)`", message)[1]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("//Dense[-1]", ["head"]),
        ("//Dense[-2]", INNER[3:]),
        ("//Dense[0]", INNER[:1]),
        ("(//Dense)[-1]", ["head"]),
        ("//Dense[2]", INNER[1:2]),
        ("//Block[-1]/Dense", INNER[3:]),
        ("//Dense[@features = 12][-1]", INNER[3:]),
        ("//Dense[1:3]", ALL[1:3]),
        ("//Dense[-2:]", ALL[-2:]),
        ("//Dense[:-1]", ALL[:-1]),
        ("//Dense[1::2]", ALL[1::2]),
        ("//Dense[::2]", ALL[::2]),
        ("//Dense[@features>n]", INNER),
        ("//Dense[@features=n]", ["head"]),
        ("//Dense[@name=head]", ["head"]),
        ("//*[@type=block]", BLOCKS),
        ("//Model/relu", BLOCKS),
        ("//Block or //Dense[@name='head' or @added]", [*BLOCKS, "head"]),
        ("//Block > Dense", INNER),
        ("//Dense@features=10", ["head"]),
        ("//Dense @name='head'", ["head"]),
        ("//Block Dense", INNER),
        ("//Model Block Dense@features>3", INNER),
        ("//block*", BLOCKS),
        ("//Block.Dense", INNER),
        ("//Linear", ALL),
        ("//nn.Linear[@feature=10]", ["head"]),
        ("//model/ReLU[-1]", BLOCKS[3:]),
        ("//max_pool", [""]),
        ("//Dense[features=10]", ["head"]),
        ("//Dense[@features=(10, 11)]", ["head"]),
        ("//*[is-a(Block)]", BLOCKS),
        ('//*[is-a("Blok")]', BLOCKS),
    ],
)
def test_the_advice_selects_what_was_meant(mox, typed, expected):
    assert paths(yax.query(advice(refusal(typed, mox)), mox, n=10)) == expected


@pytest.mark.parametrize("typed", ["//Dense.features", "//Dense@features"])
def test_the_advice_for_a_field_gives_its_values(mox, typed):
    assert yax.query(advice(refusal(typed, mox)), mox) == (12, 12, 12, 12, 10)


def test_a_truth_value_is_still_given_but_with_a_warning(mox):
    with pytest.warns(yax.YaxWarning, match=re.escape("`//Dense | //relu`")):
        assert yax.query("//Dense or //relu", mox) is True
    with pytest.warns(yax.YaxWarning, match=re.escape("`//Dense[1] | //or`")):
        assert yax.query("//Dense[1]or//or", mox, missing_ok=True) is True
    assert yax.query("boolean(//Dense or //relu)", mox) is True


def test_a_name_of_another_framework():
    class Linear(nn.Dense):
        pass

    mox = trace(Linear(2))
    assert advice(refusal("//Dense", mox)) == "//Linear"


def test_a_function_without_a_node_leads_to_group(mox):
    call, importing = re.search(r"`(yax\.group.*?)`.*?`(from .*?)`", refusal("//max_pool", mox)).groups()
    exec(importing, names := {"yax": yax, "mox": mox})
    assert len(yax.query("//max_pool", eval(call, names))) == 1
    assert "group" not in refusal("//avg_pool", mox)
    attend = yax.make_mox(jax.nn.dot_product_attention)(*[jnp.ones((1, 3, 2, 2))] * 3)
    call = re.search(r"`(yax\.group.*?)`", refusal("//attention", attend))[1]
    assert len(yax.query("//attention", eval(call, {"yax": yax, "mox": attend}))) == 1


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("//Zzzzz", "There are: `Net`, `Block`, `Dense`, `LayerNorm`, `Head`, `relu`."),
        ("//Dense[@features=11]", "It takes: 16, 10, 32, 3."),
        ("//dense[@features > 99]", "Nothing is called `dense`. Did you mean `Dense`?"),
        ("//Dense[9]", "matches nothing."),
        ("//Dense/Block", "matches nothing."),
    ],
)
def test_no_query_is_offered_that_matches_nothing(typed, hint):
    assert refusal(typed, net()).endswith(hint)
