"""Graphs, read back from what Graphviz laid out and drew."""

import functools
import gc
import html
import itertools
import json
import random
import weakref
from pathlib import Path

import flax.linen as nn
import graphviz
import jax
import jax.numpy as jnp
import pytest
from lxml import etree
from support.graph_models import MLP, Block, Compact, decoder, trace

import yax_nb as yax
from yax_nb._views.graph.drawing import ABOVE_MATCH, MATCH
from yax_nb._views.runs import Repetition, fold_runs

SVG = {"s": "http://www.w3.org/2000/svg"}


class Picture:
    """Boxes, clusters and arrows by the words on them."""

    def __init__(self, *args, **options):
        self.svg = etree.fromstring(yax.to_graphviz(*args, **options).pipe("svg"))
        words = {self._name(group): self._words(group) for group in self._groups("node")}
        shapes = {name: words.pop(name) for name in list(words) if name.startswith("v")}
        self.boxes = sorted(words.values())
        self.clusters = sorted(map(self._words, self._groups("cluster")))
        solid, dashed = [], []
        for group in self._groups("edge"):
            is_dashed = group.xpath(".//s:path[@stroke-dasharray]", namespaces=SVG)
            (dashed if is_dashed else solid).append(self._name(group).split("->"))
        first = {name: text.split()[0] for name, text in words.items()}
        tails = {shape: first[box] for box, shape in solid if shape in shapes}
        heads = [(shape, first[box]) for shape, box in solid if shape in shapes]
        self.arrows = {(tails[shape], head): shapes[shape] for shape, head in heads}
        self.loops = {(first[box], head) for end, box in dashed for shape, head in heads if shape == end}

    def having(self, attribute, value):
        found = f".//*[@{attribute}='{value}']"
        return sorted(self._words(group) for group in self._groups("node") if group.xpath(found))

    def _groups(self, kind):
        return self.svg.xpath(f"//s:g[@class='{kind}']", namespaces=SVG)

    def _name(self, group):
        return group.findtext("s:title", namespaces=SVG)

    def _words(self, group):
        return " ".join(" ".join(group.xpath(".//s:text/text()", namespaces=SVG)).split())


def path(*names):
    return set(itertools.pairwise(names))


def dense(name, x, width=8):
    return nn.Dense(width, name=name)(x)


def runs_of(body, *args):
    """The top module's children: a name, or for a run (its first block's names, how many blocks)."""
    return [
        ([node.name or node.tag for node in item.blocks[0]], len(item.blocks))
        if isinstance(item, Repetition)
        else item.name or item.tag
        for item in fold_runs(trace(Compact(body), *args).children[0].children)
    ]


def chain(make, count):
    def body(x):
        for index in range(count):
            x = make(index)(x)
        return x

    return body


def test_an_mlp_is_a_chain_with_shapes_on_its_arrows():
    assert Picture(trace(MLP())).arrows == {
        ("input", "Dense_0"): "float32[2,8]",
        ("Dense_0", "relu"): "float32[2,16]",
        ("relu", "Dense_1"): "float32[2,16]",
        ("Dense_1", "output"): "float32[2,4]",
    }


def test_a_residual_goes_around_an_inactive_dropout():
    mox = trace(Compact(lambda x: x + nn.Dropout(0.5, deterministic=True)(dense("a", x))))
    assert set(Picture(mox).arrows) == path("input", "a", "Dropout_0", "+", "output") | {("input", "+")}


@pytest.mark.parametrize("seed", range(4))
def test_arrows_are_those_of_a_random_program(seed):
    rng = random.Random(seed)
    feeds = {
        f"n{index}": rng.sample(["input", *(f"n{i}" for i in range(index))], min(2, index + 1)) for index in range(7)
    }

    def body(x):
        values = {"input": x}
        for index, (name, (first, *rest)) in enumerate(feeds.items()):
            # The other values reach the module through a closure, not as arguments.
            closed = [values[other] for other in rest]
            values[name] = Compact(lambda x, c=closed, n=index + 1: sum(c, x) ** n, name=name)(values[first])
        return values["n6"]

    expected = {(tail, head) for head, tails in feeds.items() for tail in tails} | {("n6", "output")}
    assert set(Picture(trace(Compact(body))).arrows) == expected


def test_a_scan_shows_its_count_and_its_carry():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.relu(dense("a", x)), None

    scanned = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=5)
    picture = Picture(trace(Compact(lambda x: dense("head", scanned()(x, None)[0]))))
    assert "scan ×5" in picture.clusters
    assert set(picture.arrows) == path("input", "a", "relu", "head", "output")
    assert picture.loops == {("relu", "a")}


def test_a_gradient_reads_from_top_to_bottom():
    x = jnp.ones((2, 8))
    variables = jax.eval_shape(MLP().init, jax.random.key(0), x)
    mox = yax.make_mox(jax.grad(lambda v, x: MLP().apply(v, x).var()))(variables, x)
    assert "MLP backward" in Picture(mox).clusters
    layout = json.loads(yax.to_graphviz(mox).pipe("json0"))
    heights = {box["_gvid"]: float(box["pos"].split(",")[1]) for box in layout["objects"] if "pos" in box}
    assert all(heights[edge["tail"]] > heights[edge["head"]] for edge in layout["edges"])


def test_both_branches_of_a_cond_reach_its_result():
    mox = yax.make_mox(lambda p, x: jnp.exp(jax.lax.cond(p, jnp.sin, jnp.cos, x)))(jnp.array(True), jnp.ones(3))
    picture = Picture(mox)
    assert {"cos branch 0", "sin branch 1"} <= set(picture.boxes)
    assert {("sin", "exp"), ("cos", "exp")} <= set(picture.arrows)


def test_a_32_layer_decoder_fits_a_page_and_nothing_overlaps(capfd):
    graph = yax.to_graphviz(decoder(32))
    layout = json.loads(graph.pipe("json0"))
    width, height = (float(Picture(decoder(32)).svg.get(side).removesuffix("pt")) for side in ("width", "height"))
    assert width < 595 and height < 792  # A4's width, Letter's height
    assert height / float(layout["bb"].split(",")[3]) > 0.7  # so names are at least 7 pt tall
    boxes = [
        (*map(float, box["pos"].split(",")), 36 * float(box["width"]), 36 * float(box["height"]))
        for box in layout["objects"]
        if "pos" in box
    ]
    for (x, y, dx, dy), (u, v, du, dv) in itertools.combinations(boxes, 2):
        assert abs(x - u) >= dx + du or abs(y - v) >= dy + dv
    assert "block_0 … block_31 Block ×32" in Picture(decoder(32)).clusters
    assert graph.pipe("pdf").startswith(b"%PDF")
    assert capfd.readouterr().err == ""


def test_a_folded_run_is_wired_like_one_block():
    assert Picture(decoder(4)).arrows.keys() >= path("embed", "norm1") | path(
        "norm2", "up", "gelu", "down", "+", "head"
    )
    assert Picture(decoder(4)).loops == set()


def test_depth_and_fold():
    assert [box.split()[0] for box in Picture(decoder(4), depth=1).boxes] == ["Decoder", "input", "output"]
    blocks = [f"block_{index}" for index in range(4)]
    assert set(Picture(decoder(4), depth=2, fold=False).arrows) == path("input", "embed", *blocks, "head", "output")
    assert set(Picture(decoder(4), depth=2).arrows) == path("input", "embed", "block_0", "head", "output")
    assert Picture(trace(MLP()), depth=2).boxes.count("dot_general") == 0
    assert Picture(trace(MLP()), depth=3).boxes.count("dot_general") == 2


def test_root_takes_a_query_or_a_node():
    mox = trace(MLP())
    (node,) = yax.query('//Dense[@name="Dense_1"]', mox)
    assert yax.to_graphviz(mox, root=node).source == yax.to_graphviz(mox, root=node.xpath).source
    assert yax.to_graphviz(mox, root=node).source == yax.to_graphviz(node).source
    assert Picture(node).arrows["input", "dot_general"] == "float32[2,16]"


def test_every_node_can_be_the_root():
    mox = trace(MLP())
    for node in yax.query("//", mox):
        assert any(box.startswith("output") for box in Picture(mox, root=node).boxes)


def test_parallel_blocks_are_not_passed_off_as_a_chain():
    picture = Picture(trace(Compact(lambda x: jnp.stack([nn.Dense(8)(x) for _ in range(4)]))))
    assert "Dense_0 … Dense_3 72 params each ×4 in parallel" in picture.boxes


def test_matches_are_highlighted_and_opened():
    assert Picture(trace(MLP()), "//relu").having("fill", MATCH["fillcolor"]) == ["relu"]
    assert Picture(trace(MLP()), "//dot_general").having("fill", MATCH["fillcolor"]) == ["dot_general"] * 2
    assert Picture(trace(MLP())).having("stroke", MATCH["color"]) == []


def test_a_match_inside_a_folded_run_stays_visible():
    query = '//gelu[@path="block_2"]'
    assert Picture(decoder(4), query).having("fill", MATCH["fillcolor"]) == ["gelu 1 of 4 at block_2"]
    assert Picture(decoder(4), "//gelu").having("fill", MATCH["fillcolor"]) == ["gelu"]
    (closed,) = Picture(decoder(4), query, depth=2).having("stroke", ABOVE_MATCH["color"])
    assert closed.endswith("×4 1 match inside")


def test_an_edit_splits_a_run_and_is_marked():
    edited = yax.sub('//gelu[@path="block_3"]', yax.call(jax.nn.relu), decoder(4))
    picture = Picture(edited, "//relu")
    assert any("block_0 … block_2" in words for words in picture.boxes + picture.clusters)
    assert "relu added" in picture.boxes


@pytest.mark.parametrize(
    "name",
    ["<b>&amp;\"'</b>", "a\\N\\G\\l\\\\b\\", "&bogus; ]]> -->", "слой_层", "x:y{z}|;", "a\x00\x1b\n\ufffe"],
    ids=ascii,
)
def test_names_stay_text(name):
    picture = Picture(trace(Compact(lambda x: dense(name, x))))
    shown = name if name.isprintable() else ascii(name)[1:-1]
    assert f"{shown} Dense 72 params" in picture.boxes


def test_a_graph_that_is_too_big_is_refused_with_a_fix_that_works():
    with pytest.raises(yax.YaxError, match=r"limit is 400. Pass `fold=True` or `depth=3`"):
        yax.to_graphviz(decoder(32), depth=9, fold=False)
    assert yax.to_graphviz(decoder(32), depth=3, fold=False).source.count("gelu") >= 32


def test_a_tangle_that_would_take_minutes_to_lay_out_is_refused():
    def there_and_back(x):
        steps = list(itertools.accumulate(range(70), lambda x, _: jax.lax.sin(x), initial=x))
        return functools.reduce(jax.lax.add, reversed(steps))

    with pytest.raises(yax.YaxError, match=r"arrows would cross.*`fold=True`"):
        yax.to_graphviz(yax.make_mox(there_and_back)(jnp.ones(2)), fold=False)


def test_an_update_of_every_weight_is_one_box():
    def step(variables, x):
        grads = jax.grad(lambda v: MLP((8, 7, 6, 5)).apply(v, x).sum())(variables)
        return jax.tree.map(lambda weight, grad: weight - 0.1 * grad, variables, grads)

    x = jnp.ones((2, 8))
    mox = yax.make_mox(step)(jax.eval_shape(MLP((8, 7, 6, 5)).init, jax.random.key(0), x), x)
    assert [box for box in Picture(mox).boxes if "sub" in box] == ["mul, sub +14 more"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": -1}, "number of levels"),
        ({"depth": "2"}, "number of levels"),
        ({"root": "//Dense"}, "matches 2 nodes. Choose one"),
        ({"root": "//dense"}, "matches nothing.*Dense"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(yax.YaxError, match=message):
        yax.to_graphviz(trace(MLP()), **options)


def test_a_query_with_no_match_warns():
    with pytest.warns(yax.YaxWarning, match="matches nothing.*Dense"):
        yax.to_graphviz(trace(MLP()), "//dense")


def test_the_digraph_needs_no_dot_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    graph = yax.to_graphviz(trace(MLP())).copy()
    assert isinstance(graph, graphviz.Digraph)
    graph.node("mine")
    assert ">mine</text>" in graph._repr_mimebundle_()["image/svg+xml"]
    assert Path(graph.render(tmp_path / "a", format="png", cleanup=True)).read_bytes().startswith(b"\x89PNG")
    assert Path(graph.render(outfile=tmp_path / "b.pdf")).read_bytes().startswith(b"%PDF")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.png", "b.gv", "b.pdf"]


def test_a_periodic_run_starts_at_a_module():
    assert runs_of(lambda x: dense("out", chain(lambda _: lambda x: nn.relu(nn.Dense(6)(x)), 9)(x))) == [
        "Dense_0",
        "relu",
        (["Dense_1", "relu"], 8),
        "out",
    ]


def test_a_layer_index_does_not_split_a_run_but_another_field_does():
    assert runs_of(chain(lambda i: Block(i), 3)) == [(["Block_0"], 3)]
    norms = chain(lambda i: nn.LayerNorm(epsilon=1e-3 if i == 3 else 1e-6), 7)
    assert runs_of(norms) == [(["LayerNorm_0"], 3), "LayerNorm_3", (["LayerNorm_4"], 3)]


def test_other_wiring_splits_a_run():
    class Gate(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = dense("a", x)
            return h * (h if self.name == "Gate_3" else x)

    assert runs_of(chain(lambda _: Gate(), 4)) == [(["Gate_0"], 3), "Gate_3"]


def test_blocks_fold_only_where_they_are_joined_alike():
    def heads(x):
        trunk = nn.Dense(8)(x)
        return [nn.Dense(8)(trunk) for _ in range(3)]

    def long_skip(x):
        y = x
        for index in range(4):
            y = nn.Dense(8)(y) + (y if index < 3 else x)
        return y

    def two_back(x):
        y = x
        for _ in range(5):
            x, y = y, nn.Dense(8)(y) + x
        return y

    assert runs_of(heads) == ["Dense_0", (["Dense_1"], 3)]
    assert runs_of(long_skip) == [(["Dense_0", "add"], 3), "Dense_3", "add"]
    assert runs_of(two_back) == [(["Dense_0", "add"], 5)]


def test_scans_of_other_lengths_do_not_fold():
    def stage(length):
        lift = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": length}
        return lambda x: nn.scan(lambda layer, x, _: (layer(x), None), **lift)(nn.Dense(8), x, None)[0]

    for lengths, runs in [((2, 2, 2), 1), ((2, 5, 9), 3)]:
        assert len(fold_runs(yax.query("//Dense", trace(Compact(chain(lambda i, n=lengths: stage(n[i]), 3)))))) == runs


def test_a_tooltip_is_the_xpath():
    mox = trace(Compact(lambda x: dense("a\\N\\G", nn.LayerNorm()(x))))
    assert html.escape(yax.query("//Dense", mox)[0].xpath) in yax.to_graphviz(mox).pipe("svg", encoding="utf-8")


def test_layers_that_are_merely_alike_keep_their_names():
    names = ["query", "key", "value"]
    assert runs_of(lambda x: [dense(name, x) for name in names]) == names
    assert runs_of(chain(lambda i: nn.Dense(8, name=names[i]), 3)) == [(["query"], 3)]


@pytest.mark.parametrize("seed", range(10))
def test_runs_keep_every_node_and_hold_only_like_blocks(seed):
    rng = random.Random(seed)
    pieces = [rng.choices([jax.lax.sin, jax.lax.cos, jax.lax.exp], k=rng.randint(1, 4)) for _ in range(8)]
    steps = [step for piece in pieces for step in piece * rng.choice([1, 2, 9])] + [jax.lax.neg] * 8
    nodes = yax.make_mox(chain(steps.__getitem__, len(steps)))(jnp.ones(2)).children
    items = fold_runs(nodes)
    assert tuple(node for item in items for node in (item.nodes if isinstance(item, Repetition) else [item])) == nodes
    assert len(items[-1].blocks) == 8
    for run in (item for item in items if isinstance(item, Repetition)):
        assert len({tuple(node.tag for node in block) for block in run.blocks}) == 1


def test_drawing_does_not_keep_the_tree_alive():
    mox = trace(MLP((8,) * 5))
    yax.to_graphviz(mox)
    reference = weakref.ref(mox)
    del mox
    gc.collect()
    assert reference() is None
