"""Tables, and what may stand as a selection."""

import jax
import jax.numpy as jnp
import pandas as pd
import pytest
from support.query_models import Net, holding, net, paths, trace

import yax_nb as yax


def select(selection, mox, **variables):
    """The nodes that any function takes `selection` to mean."""
    return tuple(yax.query(xpath, mox)[0] for xpath in yax.table(selection, mox, **variables).xpath)


def test_a_row_a_node_with_real_types():
    rows = yax.table("//Dense", net())
    assert list(rows.xpath) == [node.xpath for node in yax.query("//Dense", net())]
    assert list(rows.features) == [16, 10, 32, 10]
    assert list(rows.num_params) == [176, 160, 352, 320]
    assert list(rows.out_shape) == [(2, 16), (2, 10), (2, 32), (2, 10)]
    assert list(rows[rows.use_bias].path) == ["first/up", "second/up"]
    assert [str(rows[name].dtype) for name in ("features", "flops", "use_bias")] == ["int64", "int64", "bool"]


def test_columns_are_those_named_or_shared():
    assert "features" not in yax.table("//Dense | //Block", net())
    rows = yax.table("//*[@features=16 or @rate=$rate]", net(), rate=0.1).drop_duplicates("path")
    assert list(rows.columns[:6]) == ["path", "primitive", "type", "name", "features", "rate"]
    assert list(rows.features) == [16, pd.NA]
    assert list(rows[rows.rate > 0].path) == ["second"]
    assert "use_bias" not in rows and "level" in rows


def test_an_attribute_query_gives_the_rows_that_have_it():
    assert list(yax.table("//@features", net()).features) == [16, 10, 32, 10, 3]


def test_an_empty_table_has_the_usual_columns():
    rows = yax.table("//Conv", net(), missing_ok=True)
    assert {"path", "type", "out_shape", "flops", "xpath"} <= set(rows.columns)
    assert (len(rows), rows.num_params.sum(), select(rows, net())) == (0, 0, ())


def test_sums_of_huge_counts_do_not_wrap_around():
    x = jax.ShapeDtypeStruct((2**20, 2**20), jnp.float32)
    rows = yax.table("//dot_general", yax.make_mox(lambda x: x @ x @ x @ x @ x @ x)(x))
    assert rows.flops.sum() == 5 * 2**61


def test_mixed_values_stay_as_they_are():
    values = [1, True, "a\ud800", (1, 2), None]
    assert repr(list(yax.table("//Holder", holding(*values)).value)) == repr(values)


@pytest.mark.parametrize(
    ("cut", "expected"),
    [
        (lambda rows: rows[rows.features > 10], ["first/up", "second/up"]),
        (lambda rows: rows.query("features == 32")[["path", "xpath"]], ["second/up"]),
        (lambda rows: rows.sort_values("num_params").tail(3)[::-1], ["first/up", "second/up", "second/down"]),
        (lambda rows: rows.nlargest(1, "flops").copy(), ["second/up"]),
        (lambda rows: rows.iloc[1], ["first/down"]),
        (lambda rows: rows.loc[rows.flops.idxmax()], ["second/up"]),
        (lambda rows: [row for _, row in rows.head(1).iterrows()], ["first/up"]),
        (lambda rows: rows.head(1).xpath, ["first/up"]),
        (lambda rows: rows.groupby("name").head(1), ["first/up", "first/down"]),
        (lambda rows: pd.concat([rows.head(1), rows.head(1)]), ["first/up"]),
    ],
)
def test_rows_remember_their_mox(cut, expected):
    rows = cut(yax.table("//Dense", net()))
    assert paths(select(rows, net())) == expected
    with pytest.raises(yax.QueryError, match="come from another Mox"):
        select(rows, trace(Net()))


def test_rows_of_unknown_origin_are_refused_with_a_fix_that_works():
    other = trace(Net())
    mixed = pd.concat([yax.table("//Head", net()), yax.table("//LayerNorm", other)])
    with pytest.raises(yax.QueryError, match=r"list\(rows.xpath\)"):
        select(mixed, other)
    assert paths(select(list(mixed.xpath), other)) == ["norm", "head"]


def test_rows_that_name_no_node_or_one_node_twice():
    (head,) = yax.query("//Head", net())
    rows = yax.table("//Dense", net()).head(3).assign(xpath=[head.xpath, None, head.xpath])
    assert select(rows, net()) == (head,)
    assert list(yax.table([head, head], net()).xpath) == [head.xpath]


def test_every_kind_of_selection_gives_document_order_without_duplicates():
    first, second = yax.query("//Block", net())
    wide = yax.XPath("//Block[@width=$n]", n=32)
    assert select(second, net()) == select(wide, net()) == (second,)
    assert select([second, wide, first], net()) == select({second, first}, net()) == (first, second)
    assert select("//Block[@width=$n]", net(), n=16) == (first,)
    assert select(yax.table("//Dense", second), net()) == yax.query("//Dense", second)
    assert list(yax.table([second, first], net()).width) == [16, 32]


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        (lambda: "count(//Dense)", "gives the value 4"),
        (lambda: "//Dense/@features", "in brackets"),
        (lambda: "//Conv/@features", "in brackets"),
        (lambda: "//Dense | //Dense/@features", "in brackets"),
        (lambda: trace(Net()).children, "belongs to another Mox"),
        (lambda: yax.table("//Dense", net())[["path"]], "no `xpath` column"),
        (lambda: yax.table("//Dense", net()).assign(xpath="//x"), "No node of this Mox"),
        (lambda: next(yax.table("//Dense", net()).itertuples()), "rows of a `table`"),
        (lambda: Net, "write '//Net'"),
        (lambda: None, "this is a NoneType"),
        (lambda: [1], "this is a int"),
    ],
)
def test_what_is_no_selection(selection, message):
    with pytest.raises(yax.QueryError, match=message):
        yax.capture(selection(), net())
