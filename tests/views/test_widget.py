"""The widget's kernel side, spoken to as the page does. tests/browser has the page."""

import gc
import json
import subprocess
import sys
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import viewer_models as models
from support.viewer_models import ask

import yax_nb as yax
from yax_nb._query.tables.table import frame
from yax_nb._views.outline import FANOUT, Outline, OutlineIndex
from yax_nb._views.widget.heat import format_value


@pytest.fixture(scope="module")
def decoder():
    return models.decoder(32)


def page(widget, aim=None, **view):
    opening = widget._opening
    aim = {"match": 0, "spread": True} if aim is None else aim
    return ask(widget, "page", view=opening["page"]["view"] | view, open=opening["open"], **aim)


def rows(widget, answer=None):
    """The rows on the screen."""
    answer = answer or widget._opening["page"]
    opened = {*widget._opening["open"], *answer["revealed"]}

    def unfold(row):
        yield row
        for child in answer["lists"][row["key"]] if row["key"] in opened else ():
            yield from unfold(child)

    return list(unfold(answer["root"]))


def names(rows):
    return [row["name"] for row in rows]


def badges(widget, answer=None):
    return [(row["name"], text) for row in rows(widget, answer) for _, text in row["badges"]]


def one(xpath, mox):
    (node,) = yax.query(xpath, mox)
    return node


def details(node):
    return json.loads(json.dumps(yax.show(node._root, node)._opening["details"]))


def test_importing_show_is_light():
    code = "import sys, yax_nb._views.widget.show; print({'anywidget', 'pandas', 'lxml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_opens_on_one_block_of_a_run(decoder):
    widget = yax.show(decoder)
    block = [
        "norm_1",
        "attn",
        "query",
        "key",
        "value",
        "softmax",
        "out",
        "norm_2",
        "mlp",
        "up",
        "gelu",
        "down",
    ]
    top = ["apply", "Decoder", "embed", "block_0 … block_31", "block_0"]
    assert names(rows(widget)) == [*top, *block, "31 more like it", "norm", "embed"]
    assert badges(widget) == [("embed", "shared"), ("block_0 … block_31", "×32"), ("embed", "shared")]
    assert rows(widget)[3]["params"] == ("102K", pytest.approx(32 * 3184 / (32 * 3184 + 1616), abs=1e-3))


def test_a_run_counts_shared_weights_once():
    class Looped(nn.Module):
        @nn.compact
        def __call__(self, x):
            dense = nn.Dense(4)
            for _ in range(5):
                x = nn.relu(dense(x))
            return x

    run = rows(yax.show(models.trace(Looped(), jnp.ones((2, 4)))))[2]
    assert (run["type"], run["params"][0], run["flops"][0]) == ("Dense, relu", "20", str(5 * (64 + 8 + 8)))
    assert [text for _, text in run["badges"]] == ["×5", "shared"]


def test_transforms_are_badges_until_primitives_show():
    widget = yax.show(models.scanned())
    assert badges(widget) == [("layers", "scan ×4"), ("layers", "remat")]
    full = page(widget, primitives=True, query="//relu")
    assert {"scan", "remat", ".squash"} <= set(names(rows(widget, full)))
    assert badges(widget, full) == [("scan", "×4")]


def test_a_backward_pass_is_marked_and_shares_nothing():
    model, x = models.Scanned(), jnp.ones((2, 8))
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    mox = yax.make_mox(jax.grad(lambda *args: model.apply(*args).sum()))(variables, x)
    marks = [pair for pair in badges(yax.show(mox)) if pair[1] in ("backward", "shared")]
    assert marks == [("Scanned", "backward")]


def test_what_an_edit_added_is_marked():
    mox = yax.sub("//relu", yax.call(jnp.tanh), models.scanned())
    mox = yax.sub('//*[@name="head"]', nn.DenseGeneral(2), mox)
    assert [name for name, text in badges(yax.show(mox)) if text == "added"] == ["tanh", "head"]


def test_an_edit_deep_in_a_run_is_revealed():
    mox = yax.sub('//gelu[@path="block_6/mlp"]', yax.call(nn.relu), models.decoder(12))
    assert ("relu", "added") in badges(yax.show(mox))


def test_modules_in_a_branch_say_which():
    class Either(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.cond(x[0] > 0, lambda _: nn.relu(x), lambda _: jax.jit(lambda: nn.gelu(x))(), self)

    assert badges(yax.show(models.trace(Either(), jnp.ones(2)))) == [
        ("gelu", "cond"),
        ("gelu", "jit"),
        ("gelu", "branch 0"),
        ("relu", "cond"),
        ("relu", "branch 1"),
    ]


def test_modules_show_through_jit():
    model, x = models.Mlp(jnp.float32), jnp.ones((1, 2))
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    mox = yax.make_mox(lambda *args: jax.jit(model.apply)(*args) + 1)(variables, x)
    assert names(rows(yax.show(mox)))[1:] == ["Mlp", "up", "gelu", "down"]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.booleans(), st.booleans(), st.sets(st.integers(0, 2500), max_size=6))
def test_every_outline_holds_its_nodes_once_and_in_order(decoder, primitives, only, numbers):
    index = OutlineIndex(decoder)
    pinned = [index.nodes[number] for number in numbers]
    outline = Outline(index, primitives=primitives, pinned=pinned, only=only)

    def nodes(entry):
        assert len(outline.children(entry)) <= FANOUT
        assert outline.opens(entry) == bool(outline.children(entry))
        own = [] if entry.inner else [entry.nodes[0]]
        return own + [node for child in outline.children(entry) for node in nodes(child)]

    wanted = "//*" if primitives else "//module_call[not(@helper)] | //gelu | //softmax"
    expected = {*yax.query(wanted, decoder), *pinned}
    if only:
        expected &= {decoder, *pinned, *(above for node in pinned for above in node._ancestry)}
    assert nodes(outline.root) == [node for node in index.nodes if node in expected]
    for number, node in zip(numbers, pinned):
        assert outline.path(number)[-1].nodes == (node,)


@pytest.mark.parametrize(
    ("typed", "xpath"),
    [
        ("//Dense", "//Dense"),
        ('  "//Dense"\r\n', "//Dense"),
        ("RMSNORM", "//RMSNorm"),
        ("block_3", '//Block[@name="block_3"]'),
        ("lock_3", '//Block[starts-with(@name, "block_3")]'),
        ("gel", "//gelu"),
        ("2,8,64", "//Dense[@name='up']"),
        ("(16, 64)", "//Dense[@name='up']"),
        ("scale", "//RMSNorm"),
        ("dot_gen", "//dot_general"),
        ("rms norm", "//RMSNorm"),
        ("dense general", "//DenseGeneral"),
        ("block.3", '//Block[@name="block_3"]'),
        ("block[3].attn.query", '//DenseGeneral[@path="block_3/attn/query"]'),
        ("block_3 mlp up", '//Dense[@path="block_3/mlp/up"]'),
        ("params/block_3/mlp/up/kernel", '//Dense[@path="block_3/mlp/up"]'),
        ("block_31/mlp/", '//Dense[starts-with(@path, "block_31/")]'),
    ],
)
def test_the_box_takes_xpath_and_plain_words(decoder, typed, xpath):
    widget = yax.show(decoder, typed)
    assert widget.matches == yax.query(xpath, decoder) != ()
    closed = [row for row in rows(widget) if row["key"] not in widget._opening["page"]["revealed"]]
    inside = sum(row["hits"] for row in closed if row["key"] not in widget._opening["open"])
    assert sum(row["match"] for row in rows(widget)) + inside == len(widget.matches)


def test_values_hints_and_mistakes_are_answered_in_place(decoder):
    widget = yax.show(decoder)
    assert page(widget, query="count(//Block)")["found"] == {"count": None, "note": "= 32", "error": ""}
    assert page(widget, query="//Embed/@features")["found"]["note"] == "= (16, 16)"
    assert "Dense" in page(widget, query="//dense")["found"]["note"]
    assert page(widget, query="nothing")["found"]["count"] == 0
    assert "^" in page(widget, query="//Dense[")["found"]["error"]


def test_bound_variables_last_while_the_query_is_edited(decoder):
    widget = yax.show(decoder, yax.XPath("//Dense[@features=$n]", n=64))
    assert (widget.query, len(widget.matches)) == ("//Dense[@features=$n]", 32)
    widget.query = "(//Dense[@features=$n])[1]"
    assert [node.name for node in widget.matches] == ["up"]


def test_stepping_reveals_a_primitive_deep_in_a_run(decoder):
    widget = yax.show(decoder, "//Dense/dot_general")
    answer = page(widget, {"match": 41})
    shown = rows(widget, answer)
    at = [row["key"] for row in shown].index(answer["target"])
    assert names(shown[at - 8 : at + 1])[0::8] == ["block_20", "dot_general"]
    assert shown[at - 1]["name"] == "down"


def test_matches_only_keeps_matches_and_what_holds_them(decoder):
    widget = yax.show(decoder, '//Block[@name="block_2" or @name="block_9"]//gelu')
    inside = ["mlp", "gelu"]
    assert names(rows(widget, page(widget, only=True))[2:]) == ["block_2", *inside, "block_9", *inside]


def test_selections_of_every_kind(decoder):
    blocks = yax.query("//Block", decoder)
    assert yax.show(decoder, blocks[:3]).matches == blocks[:3]
    assert yax.show(decoder, yax.table("//Block", decoder).tail(2)).matches == blocks[-2:]
    widget = yax.show(decoder, blocks[17])
    assert (widget.selected, widget.matches) == ((blocks[17],), ())
    assert "block_17" in names(rows(widget))


def test_selected_is_two_way(decoder):
    widget = yax.show(decoder)
    heard = []
    widget.observe(lambda change: heard.append(change.new), "selected")
    widget.set_state({"_picked": [rows(widget)[3]["key"]]})
    assert heard == [widget.selected] == [yax.query("//Block", decoder)]
    widget.selected = "//Embed"
    assert widget._picked == [row["key"] for row in rows(widget) if row["name"] == "embed"]
    with pytest.raises(yax.QueryError, match="another Mox"):
        widget.selected = models.scanned()
    assert widget.selected == yax.query("//Embed", decoder)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mox: yax.show("//Dense", mox), "Expected a Mox"),
        (lambda mox: yax.show(mox, "//Dense[@features==1]"), "=="),
        (lambda mox: yax.show(mox, models.scanned()), "another Mox"),
        (lambda mox: yax.show(mox, yax.table("//Dense", models.scanned())), "another Mox"),
        (lambda mox: yax.show(mox, "//Dense", column="time"), "DataFrame"),
        (lambda mox: yax.show(mox, yax.table("//Dense", mox), column="tiem"), "not in this.*flops"),
        (lambda mox: yax.show(mox, yax.table("//Dense", mox), column="path"), "does not hold numbers"),
    ],
)
def test_bad_arguments(decoder, call, message):
    with pytest.raises(yax.YaxError, match=message):
        call(decoder)


def test_details_of_a_module(decoder):
    node = one('//Dense[@path="block_1/mlp/up"]', decoder)
    found = details(node)
    assert (found["inputs"], found["outputs"]) == ([[["f32", "2,8,16"]], 0], [[["f32", "2,8,64"]], 0])
    assert {w["name"]: w["shape"][1] for w in found["weights"][0]} == {"kernel": "16,64", "bias": "64"}
    assert [link["label"] for link in found["producers"][0]] == ["norm_2: RMSNorm"]
    assert [link["label"] for link in found["consumers"][0]] == ["gelu"]
    assert dict(found["fields"] + found["attrs"]) == {name: str(value) for name, value in node.attrs.items()}
    code = "\n".join("".join(text for _, text in line) for line in found["source"]["lines"])
    assert code == yax.source(node).text


def test_details_tell_how_weights_are_placed():
    model, x, cpu = nn.BatchNorm(True, use_scale=False), jnp.ones((1, 2)), jax.devices("cpu")[0]
    variables = model.init(jax.random.key(0), x)
    split = jax.NamedSharding(jax.sharding.Mesh([cpu], ["model"]), jax.P("model"))
    variables = jax.device_put(variables, {"params": split, "batch_stats": cpu})
    weights, _ = details(yax.make_mox(model.apply)(variables, x).children[0])["weights"]
    state = ["batch_stats", "cpu:0"]
    assert {w["name"]: w["notes"] for w in weights} == {"bias": ["P('model')"], "mean": state, "var": state}


def test_copied_queries_find_the_node_and_its_like():
    mox = models.scanned()
    nodes = yax.query("//*", mox)

    def kind(node):
        keys = ["primitive", "type", "helper"] + ["name"] * (node.tag == "function_call")
        return [node.attrs.get(key) for key in keys]

    for node in nodes:
        found = details(node)
        assert yax.query(found["xpath"], mox) == (node,)
        assert list(yax.query(found["like"], mox)) == [other for other in nodes if kind(other) == kind(node)]


def test_the_graph_is_of_the_selected_subtree(decoder):
    mlp = one('//Mlp[@path="block_4/mlp"]', decoder)
    widget = yax.show(decoder, mlp)
    picture = ask(widget, "graph", query="", key=widget._picked[0], depth=None)
    assert picture["title"] == "mlp: Mlp"
    assert ">gelu<" in picture["svg"] and "softmax" not in picture["svg"]
    assert picture["above"][-1] == {"key": ask(widget, "locate", xpath=mlp.parent.xpath), "label": "block_4"}
    assert "error" in ask(widget, "graph", query="", key="0", depth=-1)


def heat(widget, answer=None):
    return {row["name"]: tuple(row["heat"]) for row in rows(widget, answer) if row["heat"]}


def test_times_add_up_and_the_hottest_node_is_selected(decoder):
    paths = ["block_0/mlp", "block_0/mlp/up", "block_9/attn", "block_9/attn"]
    nodes = [one(f'//module_call[@path="{path}"]', decoder) for path in paths]
    times = frame(nodes, decoder)[["xpath"]].assign(time=[1e-3, 4e-3, 2e-3, 3e-3], phase=["forward"] * 3 + ["backward"])
    times.loc[4, "time"] = 25e-6
    widget = yax.show(decoder, times)
    shown = {name: text for name, (text, _, _) in heat(widget).items()}
    assert shown["apply"] == "10 ms"
    assert [shown[name] for name in ("block_0", "mlp", "up", "block_9", "attn")] == [f"{n} ms" for n in (5, 5, 4, 5, 5)]
    assert widget.selected == (nodes[2],)
    assert widget._opening["page"]["heatNote"] == "unattributed time: 25 µs"
    measured = widget._opening["details"]["measured"]
    assert [row[:2] for row in measured["rows"][0]] == [("forward", "2 ms"), ("backward", "3 ms")]


def test_other_columns_show_the_largest_and_nan_is_hottest(decoder):
    first, second, third = yax.query("//Block", decoder)[:3]
    table = frame([first, first, second, third], decoder)
    table = table.assign(change=[1.0, -4.0, 2.0, 0.5], std=[1.0, 1.0, float("nan"), 2.0])
    widget = yax.show(decoder, table)
    assert heat(widget)["block_0"] == ("-4", 1, True)
    assert heat(widget)["31 more like it"] == ("+2", 0.5, False)
    assert heat(widget, page(widget, column="std"))["31 more like it"] == ("nan", 1, False)
    assert yax.show(decoder, table, column="std").selected == (second,)
    assert heat(yax.show(decoder, table[:0])) == {}
    assert heat(yax.show(decoder, table.assign(change=pd.array([None, None, 3, None]))))["block_1"][0] == "+3"


def test_real_frames_are_drawn():
    model, x = models.Scanned(), jnp.arange(16.0).reshape(2, 8)
    variables = model.init(jax.random.key(0), x)
    mox = yax.make_mox(model.apply)(variables, x)
    statistics = yax.stats("//Dense", mox)(variables, x)
    widget = yax.show(mox, statistics)
    assert heat(widget)["Dense_0"][0] == f"{statistics['std'][:4].max():.3g}"
    assert widget.selected == yax.query(statistics.xpath[statistics["std"].idxmax()], mox)
    assert [row[0] for row in widget._opening["details"]["measured"]["rows"][0]] == ["0", "1", "2", "3"]

    changes = yax.sweep("//relu", yax.patch(0), mox, jnp.sum)(variables, x)
    assert heat(yax.show(mox, changes))["relu"][0] == f"{changes.change.iloc[0]:+.3g}"

    times = yax.profile(mox)(variables, x)
    attributed = float(times.time[times.xpath.notna()].sum())
    assert heat(yax.show(mox, times))["apply"][0] == format_value(attributed, "time")


def test_the_first_message_for_a_huge_tree_is_small():
    mox = models.wide(100_000)
    widget = yax.show(mox, "//*")
    assert len(widget.matches) > 100_000
    assert len(json.dumps(widget.get_state())) < 200_000
    assert len(json.dumps(widget._repr_mimebundle_())) < 200_000
    assert len(json.dumps(page(widget, {"match": -1}))) < 200_000
    widget.close()


def test_the_bundle_has_a_static_fallback(decoder):
    data, _ = yax.show(decoder, "//Embed")._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in data
    assert data["text/html"].count("<mark>") == 2
    assert data["text/plain"] == repr(decoder)


def test_the_static_tree_has_the_heat_column_as_text(decoder):
    table = yax.table("//Mlp", decoder).assign(**{"<b>": 0.25})
    html = yax.show(decoder, table, column="<b>")._repr_mimebundle_()[0]["text/html"]
    assert "<small>&lt;b&gt; </small>0.25" in html and "matches shown" not in html


def test_closing_frees_the_widget_and_the_mox():
    mox = models.scanned()
    widget = yax.show(mox, mox.children[0])
    assert page(widget, query="//Dense")["found"]["count"] == 2
    tree, layout = weakref.ref(mox), weakref.ref(widget.layout)
    widget.close()
    with pytest.raises(yax.YaxError, match="closed"):
        _ = widget.matches
    del mox
    gc.collect()
    assert tree() is None
    viewer = weakref.ref(widget)
    del widget
    gc.collect()
    assert viewer() is None and layout() is None
