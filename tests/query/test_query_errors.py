"""Malformed queries, and completion."""

import pytest
from support.query_models import net, resblock

import yax_nb as yax
from yax_nb._query.advice.completions import completions

MAX_LENGTH, MAX_NESTING = 10_000, 32  # as in docs/reference/limits.md


@pytest.mark.parametrize(
    ("marked", "fix"),
    [
        ("//Dense[@features‸==10]", "Write `=`"),
        ("//Dense[@a=1 ‸&& @b=2]", "Write `and`"),
        ("//Dense[@a=1 ‸|| @b=2]", "Write `or`"),
        ("//Dense[@a=1 ‸AND @b=2]", "`and` in lower case"),
        ("//Dense[@a=1‸, @b=2]", "with `and`"),
        ("//Dense[not ‸@a]", "not(...)"),
        ("//Dense[@a ‸in (1, 2)]", "with `or`"),
        ("//Dense[1 < @a ‸< 5]", "do not chain"),
        ("//Dense[@a=1 or ‸2]", "a whole condition"),
        ("//*[@type=‸“Dense”]", "straight quotes"),
        ("//*[@type=‸'Dense]", "Add the closing '"),
        ("//Dense‸[@features=10", "Add `]`"),
        ("count‸(//Dense", "Add `)`"),
        ("//Dense[@features=‸]", "a path or a value"),
        ("//Dense[@features=‸{n}]", "$name"),
        ("//Dense‸]", "the end of the query"),
        ("//Dense/‸", "a name or `*`"),
        ("//Dense‸, //Conv", "with `|`"),
        ("//‸Dense(features=10)", "Dense[...]"),
        ("//relu ‸-> gelu", "%%yax"),
        ("//*[‸foo()]", "no function `foo()`"),
        ("//*[‸startswith(@name, 'a')]", "`starts-with()`"),
        ("//*[‸contains(@name)]", "contains(string, string)"),
        ("//*[matches(@name, ‸'*up')]", "`.*`"),
        ("//Dense/‸ancestors::*", "`ancestor`"),
        ("count(‸1)", "needs nodes"),
        ("//*[@a=‸1 | 2]", "with `or`"),
        ("‸[@a=1]", "//*[...]"),
        ("//größe[@a‸==1]", "Write `=`"),
        ("//a‸\0", "'\\x00'"),
    ],
)
def test_a_mistake_gets_a_caret_and_a_fix(marked, fix):
    with pytest.raises(yax.QueryError) as caught:
        yax.XPath(marked.replace("‸", ""))
    message, _, caret = str(caught.value).split("\n")
    assert fix in message
    assert caret == "    " + " " * marked.index("‸") + "^"


def test_the_caret_follows_a_long_query():
    with pytest.raises(yax.QueryError) as caught:
        yax.XPath("//a |\n" * 100 + "//層[@x==1]" + " | //a" * 100)
    _, shown, caret = str(caught.value).split("\n")
    assert len(shown) < 110
    assert caret.index("^") == shown.index("==") + 1  # the ideograph is two columns wide


@pytest.mark.parametrize(
    ("text", "variables", "message"),
    [
        ("//Conv[@features=$n]", {}, r"`\$n` has no value. Pass `n=...`"),
        ("//*[@features=$widht]", {"width": 1}, r"Did you mean `\$width`"),
        ("$n/*", {"n": 1}, "must hold nodes"),
        ("//*[matches(@name, $p)]", {"p": "("}, "not a regular expression"),
        ("$n", {"n": 10**400}, "too large"),
        (" \n", {}, "empty"),
        (b"//Dense", {}, "is a string"),
    ],
)
def test_bad_arguments(text, variables, message):
    with pytest.raises(yax.QueryError, match=message):
        yax.query(text, resblock(), **variables)


def test_swapped_arguments():
    with pytest.raises(yax.QueryError, match="The query comes first"):
        yax.query(resblock(), "//Dense")
    with pytest.raises(yax.YaxError, match="make_mox"):
        yax.query("//Dense", {})


@pytest.mark.parametrize(
    "nest",
    [
        lambda n: "(" * n + "1" + ")" * n,
        lambda n: "not(" * n + "1" + ")" * n,
        lambda n: "//*[" * n + "1" + "]" * n,
        lambda n: "following::*[@path or @path and 1 = 1 < 1 + 1 * -" * n + "@flops" + "]" * n,
        lambda n: "//*[following::* and 0 = -" * n + "*" + "]" * n,
        lambda n: "//*[" + "/".join(["preceding::*"] * n) + "]",
        lambda n: "1" + "=1" * (n + 1),
    ],
)
def test_nesting_works_up_to_its_limit(nest):
    assert isinstance(yax.query(nest(MAX_NESTING), net()), tuple | int)
    with pytest.raises(yax.QueryError, match=f"nests more than {MAX_NESTING}"):
        yax.XPath(nest(MAX_NESTING + 1))


def test_length_works_up_to_its_limit():
    mox = resblock()
    assert yax.query("-" * (MAX_LENGTH - 1) + "1", mox) == -1
    assert yax.query("/." * (MAX_LENGTH // 2), mox) == (mox,)
    assert len(yax.query("|".join(["//Dense"] * (MAX_LENGTH // 8)), mox)) == 1
    assert len(yax.query("//*[" + " or ".join(f"@features={n}" for n in range(550)) + "]", mox)) == 1
    with pytest.raises(yax.QueryError, match="limit is 10,000"):
        yax.XPath("/." * (MAX_LENGTH // 2) + " ")


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("//Den", ["Dense"]),
        ("//layer", ["LayerNorm"]),
        ("//Block/rel", ["relu"]),
        ("//Dense/following-", ["following-sibling::"]),
        ("//Dense/ancestor::Bl", ["Block"]),
        ("//Dense[@use_b", ["use_bias"]),
        ('//Dense[@name="up" and @features', ["features"]),
        ("//Dense[ends", ["ends-with("]),
        ('//*[@type="He', ["Head"]),
        ("//*[@path = 'first/", ["first/down", "first/up"]),
        ('//*[is-a("Den', ["Dense"]),
        ('//*[contains(@name, "do', ["down"]),
        ("//*[@features=$De", []),
    ],
)
def test_completions(typed, expected):
    assert completions(typed, net()) == expected
