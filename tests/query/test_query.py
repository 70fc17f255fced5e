"""What queries select: the short forms, typed comparisons, variables and our functions."""

import gc
import math
import re
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support.query_models import Block, Net, X, holding, net, paths, resblock, trace
from support.tracing_checks import nodes

import yax_nb as yax
from yax_nb._query.engine.document import document_of

UP, DOWN = ["first/up", "second/up"], ["first/down", "second/down"]
DENSE = ["first/up", "first/down", "second/up", "second/down"]


@pytest.mark.parametrize(
    "text",
    [
        "//module_call[@features=10]",
        "//[@features=10]",
        "//Dense",
        "//module_call[ @type = 'Dense' ]",
        " //module_call\r\n  [@features\t=\u00a010.0]\n",
        "/module_call/ResBlock/Dense",
        "ResBlock/Dense",
    ],
)
def test_the_dense_of_a_residual_block(text):
    assert yax.query(text, resblock()) == (resblock().children[0].children[0],)


def test_known_answers_on_a_residual_block():
    mox = resblock()
    block = mox.children[0]
    assert yax.query("//module_call", mox) == (mox, block, block.children[0])
    assert len(yax.query("//module_call//dot_general", mox)) == 1
    assert yax.query("//Dense/..", mox) == (block,)
    assert yax.query("//Dense/@features", mox) == (10,)
    assert repr(yax.query("count(//Dense)", mox)) == "1"
    assert yax.query("//module_call[@features!=10]", mox) == ()
    assert yax.query('//*[@type="ResBlock"][@features=10]', mox) == ()
    assert yax.query("//dense | //Dense[@feature=10]", mox, missing_ok=True) == ()


def test_slashes_alone():
    mox = net()
    assert yax.query("/", mox) == yax.query(".", mox) == yax.query("/ | /*", mox) == (mox,)
    assert yax.query("//", mox) == tuple(nodes(mox))
    assert yax.query("//Head//", mox) == yax.query("//Head//*", mox) != ()
    assert yax.query("/@num_params", mox) == (mox.attrs["num_params"],)
    assert yax.query("/[@level=0]", mox) == (mox,)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("//Dense", DENSE),
        ("//Block", ["first", "second"]),
        ('//*[@type="Block"]', ["first", "first", "second", "second"]),
        ("//*[@helper]", ["first", "second"]),
        ('//*[@type="Block"][@helper=False]', ["first", "second"]),
        ("//relu", ["first", "second"]),
        ('//jit[@name="relu"]', ["first", "second"]),
        ('//pjit[@name="relu"]', ["first", "second"]),
        ('//[@primitive="pjit"][@name="relu"]', ["first", "second"]),
        ('//*[@primitive!="jit"][@name="relu"]', []),
        *[(f"//Dense[@use_bias={no}]", DOWN) for no in ("false()", "False", '"false"', "'False'")],
        *[(f"//Dense[@use_bias!={no}]", UP) for no in ("false()", "False", '"false"')],
        ("//*[@use_bias=false()]", DOWN),
        ("//Dense[true()=@use_bias]", UP),
        ("//*[Dense/@use_bias=False]", ["first", "second"]),
        ("//@use_bias[.=False]/..", DOWN),
        ("//Dense[@dtype=None]", DENSE),
        ('//Dense[@param_dtype="float32"]', DENSE),
        *[(f"//Block[@rate={rate}]", ["first"]) for rate in ("3e-4", "0.0003", ".3E-3", '"3e-4"')],
        ("//Block[@rate > 3e-4]", ["second"]),
        ("//Block[3e-4 >= @rate]", ["first"]),
        ("//*[@epsilon=1e-6]", ["norm"]),
        *[
            (f"//Dense[@out_shape={shape}]", ["first/up"])
            for shape in ('"(2,16)"', '"(2, 16)"', '"[2,16]"', "' ( 2 , 16 ) '", "(2, 16)", '"2,16"')
        ],
        ('//Dense[@out_shape!="(2,10)"]', UP),
        ("//Dense[@num_params < 1_60 + 1]", ["first/down"]),
        ('//Dense[matches(@path, "^s.{5}/(up|down)$")]', DENSE[2:]),
        ('//Dense[ends-with(@path, "/up")]', UP),
        ('//*[is-a("Dense")]', [*DENSE, "head"]),
        ('//*[is-a("nn.Dense")][not(self::Dense)]', ["head"]),
        ('//*[@type=("Head", "LayerNorm")]', ["norm", "head"]),
        ("//Dense[@features=[16, 32]]", UP),
        ("//Dense[@features!=[16, 32,]]", DOWN),
        ("//Dense[@out_shape=[2, 16]]", ["first/up"]),
        ("//Dense[not(@use_bias=true)]", DOWN),
        ("(//Dense)[last()]", ["second/down"]),
        ("//Dense[not(@features < //Dense/@features)]", ["second/up"]),
    ],
)
def test_our_additions(text, expected):
    assert paths(yax.query(text, net())) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("//Dense/@use_bias", (True, False, True, False)),
        ("//Block/@rate", (3e-4, 0.1)),
        ("//Head/@out_shape | //Head/@dtype", ((2, 3), None)),
        ("sum(//Dense/@features)", 68),
        ("sum(//Dense/@features) div 8", 8.5),
        ("string(//Head/@name)", "head"),
        ("name(//Head)", "module_call"),
        ("boolean(//Conv)", False),
        ("3e-4", 3e-4),
        ("3 > 2 > 1", False),
        ("1 div 0", math.inf),
    ],
)
def test_values_have_python_types(text, expected):
    assert repr(yax.query(text, net(), missing_ok=True)) == repr(expected)


def test_every_float_equals_its_own_literal_and_no_other():
    values = [float(f"{digit}e{power}") for digit in (1, 3, 7) for power in (-30, -12, -6, -4, -1, 25)]
    values += [0.1 + 0.2, -1 / 3, 2**62 + 1]
    mox = holding(*values, math.inf, math.nan)
    for index, value in enumerate(values):
        assert paths(yax.query(f"//*[@value={value!r}]", mox)) == [str(index)]
        assert paths(yax.query(f"//@value[.={value!r}]/..", mox)) == [str(index)]
    assert paths(yax.query("//*[@value=$v]", mox, v=math.inf)) == [str(len(values))]
    assert paths(yax.query("//*[@value > 1e30]", mox)) == [str(len(values))]


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("//Dense[@features=$v]", 16, ["first/up"]),
        ("//Dense[@features=$v]", np.int32(16), ["first/up"]),
        ("//Dense[@features>$v]", jnp.array(16), ["second/up"]),
        ("//Dense[@features=$v]", {16, 32}, UP),
        ("//Dense[@features=$v]", range(11, 33), UP),
        ("//Dense[@features!=$v]", [16, 32], DOWN),
        ("//Dense[@features=$v]", [], []),
        ("//Dense[@out_shape=$v]", (2, 32), ["second/up"]),
        ("//Dense[@use_bias=$v]", False, DOWN),
        ("//Dense[@dtype=$v]", None, DENSE),
        ("//Dense[@param_dtype=$v]", jnp.float32, DENSE),
        ("//*[@name=$v]", ["head", "norm"], ["norm", "head"]),
        ("//*[@name=$v]", '"] | //*["', []),
        ("//*[is-a($v)]", nn.Dense, [*DENSE, "head"]),
        ("//*[is-a($v)]", (nn.LayerNorm, "Head"), ["norm", "head"]),
        ("//*[@type=$v]", nn.LayerNorm, ["norm"]),
        ("//Dense[number(@features)=$v]", [16, 32], UP),
        ("//Dense[@name=$v]", pd.Series(["up"]), UP),
        ("//Dense[@name!=$v]", pd.Series(["up", "up"]).unique(), DOWN),
        ("//Dense[@name=$v]", {"up": 1}.keys(), UP),
        ("//Dense[matches(@name, $v)]", re.compile("^U", re.IGNORECASE), UP),
        ("(//Dense)[$v]", 2, ["first/down"]),
    ],
)
def test_variables(text, value, expected):
    assert paths(yax.query(text, net(), v=value, missing_ok=not expected)) == expected
    assert paths(yax.query(yax.XPath(text, v=value, missing_ok=not expected), net())) == expected


def test_a_variable_may_hold_nodes():
    blocks = yax.query("//Block", net())
    assert paths(yax.query("$blocks//Dense", net(), blocks=blocks[::-1])) == DENSE
    assert paths(yax.query("$mox/Dense", net(), mox=blocks[1])) == ["second/up"]
    assert yax.query("$none/*", net(), none=()) == ()
    with pytest.raises(yax.QueryError, match="another Mox"):
        yax.query("$blocks/*", resblock(), blocks=blocks)


def test_a_variable_may_hold_rows():
    mox = net()
    rows = yax.table("//Block", mox)
    assert paths(yax.query("$rows//Dense", mox, rows=rows[1:])) == DENSE[2:]
    assert yax.query("$rows//Dense", mox, rows=rows[:0]) == ()
    with pytest.raises(yax.QueryError, match="These rows come from another Mox"):
        yax.query("$rows", resblock(), rows=rows)


@pytest.mark.parametrize(
    ("text", "value", "message"),
    [("//*[contains(@name, $v)]", ["up"], "only be compared with `=`"), ("//*[@name=$v]", iter("a"), "an iterator")],
)
def test_a_variable_that_could_only_be_misread_is_refused(text, value, message):
    with pytest.raises(yax.QueryError, match=message):
        yax.query(text, net(), v=value)


def test_an_xpath_is_reusable_and_keeps_only_the_variables_it_uses():
    xpath = yax.XPath("//Dense[@features=$n or @name=$name or @level=$n]", n=10, unused=object(), missing_ok=True)
    assert (xpath.variable_names, xpath.variables) == (("n", "name"), {"n": 10})
    assert paths(yax.query(xpath, net(), name="")) == DOWN
    assert paths(yax.query(xpath, resblock(), name="")) == ["Dense_0"]
    assert paths(yax.query(xpath, net(), n=32, name="")) == ["second/up"]
    assert repr(xpath) == f"XPath({xpath.text!r}, n=10)"


def test_a_node_is_the_root_of_its_own_queries():
    second = yax.query("//Block", net())[1]
    assert yax.query("/", second) == yax.query("/*/ancestor-or-self::*", second) == (second,)
    assert paths(yax.query("//Dense", second)) == DENSE[2:]
    assert yax.query("/*/consumers() | /*/preceding::*", second, missing_ok=True) == ()
    assert yax.query(yax.query("//Dense", net())[0].xpath, second) == ()


def awkward():
    class Shadow(nn.Module):
        def __call__(self, x):
            return jax.jit(lambda y: y + 1)(x).at[0].add(1.0)

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            for kind in ("add", "jit", "or", "text", "a b", "<lambda>", "größe"):
                x = type(kind, (Shadow,), {})(name=kind)(x)
            twice = Block(4)
            return twice(twice(x))

    return trace(Outer())


def odd_names():
    names = ["it's", 'a"b', "both'\"", "nul\0esc\x1b", "1.0", "1.00", "true", "True", "x]y", "\n", "\ud800"]
    return holding(*names, names=names)


@pytest.mark.parametrize("make", [lambda: trace(Net()), awkward, odd_names])
def test_every_xpath_selects_just_its_node_in_any_trace(make):
    mox, again = make(), make()
    for node, twin in zip(nodes(mox), nodes(again), strict=True):
        assert yax.query(node.xpath, mox) == (node,)
        # The brackets keep it from the direct look-up.
        assert yax.query(f"({node.xpath})", again) == (twin,)


def test_control_characters_can_be_matched_and_come_back_whole():
    mox = holding("a\0b", "a\x1bb", "<&>")
    assert yax.query("//Holder/@value", mox) == ("a\0b", "a\x1bb", "<&>")
    assert paths(yax.query("//*[@value=$v]", mox, v="a\x1bb")) == ["1"]
    assert paths(yax.query("//*[contains(@value, '\0')]", mox)) == ["0"]


def test_field_names_that_xml_forbids():
    def __call__(self, x):
        return -x

    fields = {"xmlns": 1, "x‿": 2, "größe": 3, "x_": 4, "level": 5}
    body = {"__annotations__": dict.fromkeys(fields, int), "__call__": __call__}
    mox = trace(type("Odd", (nn.Module,), body)(*fields.values()))
    for name, value in {"_xmlns": 1, "x__": 2, "größe": 3, "x_": 4, "field_level": 5}.items():
        assert yax.query(f"//Odd[@{name}={value}]/@{name}", mox) == (value,)


def test_queries_and_tables_do_not_keep_the_tree_alive():
    mox = yax.make_mox(lambda x: nn.relu(x) + 1)(X)
    rows = yax.table("//*[consumers()][@level = 1]", mox)
    alive = weakref.ref(mox), weakref.ref(document_of(mox))
    del mox
    gc.collect()
    assert [ref() for ref in alive] == [None, None]
    assert list(rows["name"]) == ["relu"]
