"""Random queries against libxml2 on `dump_xml`, and random text against the front end."""

import io
import math
import random

import pytest
from lxml import etree
from support.query_models import net, resblock
from support.tracing_checks import nodes

import yax_nb as yax
from yax_nb._query.advice.completions import completions
from yax_nb._query.advice.hints import no_match_hint
from yax_nb._query.language.syntax import AXES, FUNCTIONS
from yax_nb._query.xpath import answer

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*only gives True or False:yax_nb.YaxWarning")

TESTS = ["*", "*", "*", "node()", "module_call", "module_call", "add", "dot_general", "mul", "text()", "none"]
ATTRIBUTES = ["features", "level", "name", "type", "flops", "path", "num_params", "width", "absent"]
STRINGS = ['"up"', "'Dense'", '""', '"first/up"', '"10"', '" a  b "', '"s"', '"add"']
ADDED = {"matches", "ends-with", "is-a", "producers", "consumers", "true", "false", "position", "last"}


class Grammar:
    """Plain XPath 1.0, without the spellings to which we give a Python user's meaning."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def predicates(self, depth):
        count = self.pick([0, 0, 0, 1, 1, 2]) if depth else 0
        return "".join(f"[{self.predicate(depth - 1)}]" for _ in range(count))

    def predicate(self, depth):
        if self.random.random() < 0.65:
            return self.pick([self.boolean, self.boolean, self.nodes, self.value])(depth, True)
        limit = self.pick(["1", "2", "3", "0", "last()", "last() - 1", "1.5", "last() div 2"])
        return self.pick([limit, f"position() {self.relation()} {limit}", f"{limit} {self.relation()} position()"])

    def relation(self):
        return self.pick(["=", "=", "!=", "<", "<=", ">", ">="])

    def step(self, depth):
        if self.random.random() < 0.1:
            return self.pick([".", ".."])
        axis = self.pick([f"{axis}::" for axis in AXES if axis not in ("attribute", "namespace")] + [""] * 4)
        return axis + self.pick(TESTS) + self.predicates(depth)

    def elements(self, depth, inner):
        roll = self.random.random()
        if depth and roll < 0.15:
            union = f"({self.elements(depth - 1, inner)} | {self.elements(depth - 1, inner)})"
            return union + self.predicates(depth)
        if depth and roll < 0.3:
            return f"({self.elements(depth - 1, inner)}){self.predicates(depth)}/{self.step(depth - 1)}"
        start = self.pick(["", "", "", ".//", "//"] if inner else ["//", "//", "//", "/", ""])
        steps = [self.step(depth) for _ in range(self.pick([1, 1, 2] if inner else [1, 2, 2, 3]))]
        return start + self.pick(["/", "/", "//"]).join(steps)

    def attributes(self, depth, inner):
        owner = "" if inner and self.random.random() < 0.6 else self.elements(depth, inner) + "/"
        test = self.pick(ATTRIBUTES * 3 + ["*"])
        tail = self.pick([""] * 9 + ["[. > 2]", "[1]", "[last()]", "[name() != 'path']", "[../@level = .]"])
        return f"{owner}@{test}{tail}"

    def nodes(self, depth, inner):
        roll = self.random.random()
        if roll < 0.1:
            # From an attribute, libxml2's `following` wrongly leaves out the owner's descendants.
            axis = self.pick([axis for axis in AXES if axis not in ("following", "namespace")])
            return f"{self.attributes(depth, inner)}/{axis}::{self.pick(['*', 'node()'])}"
        return self.attributes(depth, inner) if roll < 0.4 else self.elements(depth, inner)

    def boolean(self, depth, inner):
        if depth and self.random.random() < 0.3:
            return f"({self.value(depth - 1, inner)} {self.pick(['and', 'or'])} {self.value(depth - 1, inner)})"
        sides = [self.pick([self.attributes, self.value])(depth, inner), self.value(depth, inner)]
        self.random.shuffle(sides)
        return f"({sides[0]} {self.relation()} {sides[1]})"

    def value(self, depth, inner):
        roll = self.random.random()
        if roll < 0.35 or (not depth and roll > 0.6):
            return self.pick(["0", "1", "2", "3", "10", "16", "2.5", "-1", *STRINGS])
        if roll <= 0.6:
            return self.nodes(depth, inner)
        if roll < 0.65:
            return self.boolean(depth - 1, inner)
        if roll < 0.75:
            operator = self.pick(["+", "-", "*", "div", "mod", "- -"])
            return f"({self.value(depth - 1, inner)} {operator} {self.value(depth - 1, inner)})"
        name = self.pick(sorted(FUNCTIONS.keys() - ADDED) + ["count", "sum", "not"] * 2)
        kinds = [kind for kind in FUNCTIONS[name].parameters if kind.isalpha() or self.random.random() < 0.7]
        args = ((self.nodes if "nodes" in kind else self.value)(depth - 1, inner) for kind in kinds)
        return f"{name}({', '.join(args)})"


def compare_with_libxml2(mox, seeds):
    """Returns how many of the queries found something."""
    file = io.StringIO()
    yax.dump_xml(mox, file, indent=None)
    root = etree.fromstring(file.getvalue())
    etree.strip_attributes(root, "{urn:yax_nb}*")
    node_of = dict(zip(root.iter(), nodes(mox), strict=True))
    fruitful = 0
    for seed in seeds:
        grammar = Grammar(seed)
        text = grammar.pick([grammar.nodes, grammar.nodes, grammar.boolean, grammar.value])(2, False)
        expected, got = root.xpath(text), answer(yax.XPath(text), mox)  # `query` would refuse its slips
        if expected == [] and text.isidentifier():  # a bare word that XPath finds nothing for is taken as a name
            expected = root.xpath(f"//{text}")
            text = f"//{text}"
        if isinstance(expected, list):
            assert answer(yax.XPath(f"count({text})"), mox) == root.xpath(f"count({text})"), text
            # lxml drops the document node, which for us stands for the root.
            if root.xpath(f"count({text})") > len(expected) and root not in expected:
                expected.insert(0, root)
            expected = tuple(
                node_of[each.getparent()].attrs[each.attrname] if isinstance(each, str) else node_of[each]
                for each in expected
            )
        assert got == expected or (math.isnan(got) and math.isnan(expected)), text
        fruitful += bool(got)
    return fruitful


def test_random_queries_agree_with_libxml2():
    assert compare_with_libxml2(net(), range(2500)) > 500


def test_random_queries_on_a_subtree_agree_with_libxml2():
    assert compare_with_libxml2(yax.query("//Block", net())[1], range(3000, 4500)) > 300


def test_following_an_attribute_starts_with_the_children_of_its_node():
    expected = yax.query("//Dense//* | //Dense/following::*", resblock())
    assert yax.query("//Dense/@features/following::*", resblock()) == expected


WORDS = r"""
    / // [ ] ( ) @ * . .. , | = != < >= + - :: $v $nodes $ ' " 1 0 2.5 1e999 1e-999 and or div mod
    Dense add jit features True None node() text() 'a' '(' '(1,' (2,10) () == && é 層 \ { : _ ۱
"""
PIECES = [
    *WORDS.split(),
    *(f"{name}(" for name in FUNCTIONS),
    *(f"{axis}::" for axis in AXES),
    *(" ", "\n", "\0", "\ud800", "9" * 400, "'\0\udfff'", "'[[a'", "consumers()", "true()", "@helper"),
]
VALUES = [1, 2.5, math.nan, -math.inf, True, None, "\0'\"", (1, 2), [], ["a", 1], {3}, int, print, 10**30, {}]


def fuzz(mox, seeds):
    """Returns how many of the texts were queries."""
    answered = 0
    for seed in seeds:
        grammar = Grammar(seed)
        text = grammar.value(2, False) if seed % 3 else ""
        for known in ("10", '"up"', "@level", "16", "@name"):
            text = text.replace(known, grammar.pick([known, "$v", "$nodes", "(2,10)", "False", "consumers()"]))
        for _ in range(grammar.pick([0, 1, 1, 2] if text else range(1, 7))):
            at = grammar.random.randint(0, len(text))
            text = text[:at] + grammar.pick(PIECES) + text[at + grammar.pick([0, 0, 1, 3]) :]
        assert isinstance(completions(text, mox), list)
        try:
            result = yax.query(text, mox, v=grammar.pick(VALUES), nodes=mox.children)
        except yax.QueryError:
            continue
        except Exception as error:
            pytest.fail(f"{text!r} raised {error!r}")
        assert isinstance(result, tuple | int | float | str)
        assert isinstance(no_match_hint(text, mox), str)
        answered += 1
    return answered


@pytest.mark.filterwarnings("ignore::yax_nb.YaxWarning")
def test_any_text_gets_a_result_or_our_own_error():
    assert 500 < fuzz(resblock(), range(3000)) < 2500
