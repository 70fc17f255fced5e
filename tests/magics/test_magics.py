"""`%yax`."""

import gc
import json
import weakref

import numpy as np
import pandas as pd
import pytest
from support.magic_shell import TRACE, prints_warnings

import yax_nb as yax


@pytest.fixture
def shown(book, monkeypatch):
    objects = []
    monkeypatch.setattr("yax_nb._magics.line.commands.display", objects.append)
    return objects


def test_trace_gives_the_mox_of_the_call(book):
    expected = book["model"].apply(book["variables"], book["x"])
    np.testing.assert_array_equal(book["mox"](book["variables"], book["x"]), expected)


@pytest.mark.parametrize(
    "call",
    [
        "model.apply(variables, x, negate=True)  # it's a comment",
        "model.apply(*(variables, x), **{'negate': True})",
        "jax.jit(lambda v, x: model.apply(v, x, len('#;') > 0))(variables, x)",
        "model(x, True)",
    ],
)
def test_trace_takes_any_call(bare, call):
    bare.run(f"%yax trace {call}")
    assert bare.run("%yax query count(//Net/neg)") == 1


@pytest.mark.parametrize(
    "line",
    [
        "query //module_call[@features=10]",
        "query '//module_call[@features=10]'",
        "  QUERY   \"//Dense[@name='head']\"   ",
        'query "//Dense[@name="head"]"',
        "query '//Dense[@features=10]'  # the head's row",
        'query //Dense[@name="head" or "#;"=@features]# comment',
        "query //Dense[matches(@name, '^.{4}$')]",
        "query //Dense[@features=$n]",
        "query -m mox //Dense[@features - 4 = 6]",
        "-m=mox query//Dense[last()]",
        "query //Dense[@features=10]/@features",
    ],
)
def test_ways_to_write_a_query(book, line):
    assert list(book.run("n = 10", f"%yax {line}").path) == ["head"]


def test_query_is_table(book):
    pd.testing.assert_frame_equal(book.run("%yax query //Dense"), yax.table("//Dense", book["mox"]))


@prints_warnings
def test_an_empty_result_suggests_near_names(book):
    assert book.run("%yax query //dense").empty
    assert "Did you mean `//Dense`?" in book.printed.stderr
    assert book.run("%yax query //Dense[@feature=10]").empty
    assert "Did you mean `//Dense[@features=10]`?" in book.printed.stderr


def test_a_semicolon_hides_the_value_but_not_from_an_assignment(book):
    assert book.run("%yax query //Dense;  # quiet") is None
    assert len(book.run("rows = %yax query '//Dense';", "rows")) == 2
    assert len(book.run("%%time\ntimed = %yax query //Dense;", "timed")) == 2
    assert len(book.run("typed: object = %yax query //Dense;", "typed")) == 2


def test_local_names_are_seen(book):
    book.run("def find(width):\n    rows = %yax query //Dense[@features=$width]\n    return list(rows.path)")
    assert book.run("find(4)") == ["hidden"]
    book.run("def go(y):\n    m = %yax trace (lambda z: z + y)(y)\n    return m")
    assert book.run("go(x)(x)").tolist() == (2 * book["x"]).tolist()


@prints_warnings
def test_which_mox_is_meant(bare):
    assert "%yax trace model.apply" in bare.refusal("%yax query //Dense")
    bare.run("import yax_nb as yax", "one = same = yax.make_mox(model)(x)")
    assert bare.run("%yax query count(//Dense)") == 2
    bare.run("two = yax.make_mox(jnp.sin)(x)")
    assert "several Moxes" in bare.refusal("%yax tree")
    assert bare.run("%yax use two") is bare["two"]
    assert bare.run("%yax query -m one count(//Dense)") == 2
    assert bare.run("%yax query count(//Dense)") == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("qeury //Dense", "Did you mean `query`?"),
        ("//Dense", "Did you mean `%yax query //Dense`?"),
        ("model.apply(variables, x)", "Did you mean `%yax trace model.apply(variables, x)`?"),
        ("//relu -> nn.gelu", "below a line `%%yax`"),
        ("query", "The XPATH is missing"),
        ("query //Dense[@features==10]", "\n    //Dense[@features==10]\n                     ^"),
        ("query '//Dense", "never closed"),
        ("query “//Dense”", "straight quotes"),
        ("query //Dense[@features=$nothing]", "define `nothing` first"),
        ("query --grads //Dense", "no option `--grads`"),
        ("query -m", "`-m` needs a value"),
        ("query -m mo //Dense", "Did you mean `mox`?"),
        ("graph --dept 2", "Did you mean `--depth`?"),
        ("graph —depth 2", "Did you mean `--depth`?"),
        ("graph --depth two", "takes a whole number"),
        ("graph --no-fold=1", "takes no value"),
        ("graph //Dense --depth 2", "Options go before the query"),
        ("trace", "The CALL is missing"),
        ("use model", "`model` is a Net"),
        ("use mox.children[0]", "a node inside a trace"),
        ("export model.bmp", ".svg"),
        ("export missing/model.svg", "does not exist"),
        ("export {nothing}.svg", "'nothing' is not defined"),
        ("source //gelu", "matches nothing"),
        ("stats //dense", "Did you mean `//Dense`?"),
        ("nan //Dense", "takes only options"),
        ("stats --grads //Dense", "`--grads=(lambda out: out.sum())`"),
        ("stats --grads jnp.sum //Dense", "`--grads=jnp.sum`"),
        ("stats --grads=lambda y: y.sum() //Dense", "Put a lambda in brackets"),
        ("query //Dense[@features=$model.width]", "set `n = model.width` first"),
        ("graph --root //Dense", "`--root` matches 2 nodes"),
    ],
)
def test_a_mistake_gets_its_fix_and_changes_nothing(book, tmp_path, line, message):
    files = set(tmp_path.iterdir())
    assert message in book.refusal(f"%yax {line}")
    book.run("rows = %yax query //Dense")
    assert book.printed.stdout == "About `model.apply(variables, x)`.\n"
    assert set(tmp_path.iterdir()) == files


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("model", "A call is needed"),
        ("Net()", "only makes a `Net`"),
        ("model.apply(variables, x)[0]", "must end with the call"),
        ("model.apply(variables, x", "never closed"),
        ("x(x)", "takes a function or a module"),
    ],
)
def test_a_mistaken_call_gets_its_fix(bare, call, message):
    assert message in bare.refusal(f"%yax trace {call}")


def test_an_error_in_the_model_keeps_its_traceback(book):
    book.run("def broken(x):\n    return {}['missing']")
    assert type(book.execute("%yax trace Net(broken).apply(variables, x)").error_in_exec) is KeyError
    assert "return {}['missing']" in book.printed.stdout
    assert "yax_nb" not in book.printed.stdout


def test_help_names_every_command(bare):
    assert bare.run("%yax") is None
    for command in [
        "trace",
        "use",
        "query",
        "tree",
        "export",
        "graph",
        "source",
        "stats",
        "nan",
        "profile",
        "diff",
    ]:
        assert f"%yax {command} " in bare.printed.stdout
    bare.run("%yax graph --help")
    assert "[--depth N]" in bare.printed.stdout


def test_tree_opens_with_the_query(book):
    viewer = book.run("n = 4", "%yax tree '//Dense[@features=$n]'")
    assert [node.name for node in viewer.matches] == ["hidden"]
    viewer.close()


def test_graph_passes_its_options(book):
    graph = book.run("%yax graph --root '//Dense[@name = \"head\"]' --depth=1 --no-fold //add")
    expected = yax.to_graphviz(book["mox"], "//add", root="//Dense[2]", depth=1, fold=False)
    assert graph.source == expected.source


def test_export_writes_and_shows(book, shown, tmp_path):
    assert book.run("%yax export 'my model.svg' --depth 1 //relu").name == "my model.svg"
    assert "<svg" in (tmp_path / "my model.svg").read_text()
    book.run("stem = 'tree'", "%yax export {stem}.json", "%yax export quiet.svg;")
    assert json.loads((tmp_path / "tree.json").read_text()) == book["mox"].to_dict()
    assert [book.run(f"%yax export {name}.json").name for name in ("$stem", "${stem}2")] == ["tree.json", "tree2.json"]
    assert [type(picture).__name__ for picture in shown] == ["SVG"]


def test_source_finds_code_in_a_cell_and_in_the_magic(book):
    assert 'nn.Dense(4, name="hidden")' in book.run("%yax source //Net").text
    book.run("%yax trace (lambda y: jnp.sin(y))(x)")
    assert "lambda y: jnp.sin(y)" in book.run("%yax source //sin").text


def test_stats_runs_the_call(book):
    expected = book["model"].apply(book["variables"], book["x"])
    rows = book.run("%yax stats //Dense[@name='head']")
    np.testing.assert_allclose(rows["mean"], [expected.mean()], rtol=1e-5)
    assert list(book.run("%yax stats --grads=(lambda out: out.sum()) //Dense[@name='head']")["mean"]) == [1]


def test_an_earlier_trace_keeps_its_arguments_only_while_it_has_a_name(book):
    book.run("y = x + 1", "%yax trace model.apply(variables, y)")
    dropped = weakref.ref(book.names.pop("y"))
    book.run("%yax trace jnp.sin(x)")
    gc.collect()
    assert dropped() is None
    assert len(book.run("%yax stats -m mox //Dense")) == 2


def test_an_edit_made_in_python_runs_on_the_arguments_of_its_trace(book):
    book.run("import yax_nb as yax", "edited = yax.sub('//Dense', yax.lora(2), mox)")
    rows = [book.run(f"%yax stats -m {name} //relu") for name in ("mox", "edited")]
    assert list(rows[0]["mean"]) == list(rows[1]["mean"])
    assert "added" in set(book.run("%yax diff edited").status)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%yax trace model(x)", "traced without weights"),
        ("%yax trace jnp.sin(jax.ShapeDtypeStruct((2,), 'float32'))", "only a shape"),
        ("y = jnp.ones(2)\n%yax trace jnp.sin(y)\ny.delete()", "deleted or donated"),
        (
            "import yax_nb\nmade = yax_nb.make_mox(jnp.sin)(x)\n%yax use made",
            "are not known",
        ),
    ],
)
def test_running_needs_real_arguments(bare, cell, message):
    bare.run(cell)
    assert message in bare.refusal("%yax nan")


def test_nan_leads_to_the_guilty_node(book, shown):
    assert book.run("%yax nan") is None
    assert "No NaN" in book.printed.stdout
    found = book.run("%yax trace Net(jnp.log).apply(variables, x)", "%yax nan")
    assert found.node.tag == "log"
    assert shown[0].selected == (found.node,)
    shown[0].close()


def test_profile_leads_to_the_hot_node(book, shown):
    times = book.run("%yax trace model.apply(variables, jnp.ones((4096, 3)))", "%yax profile")
    assert times.time.sum() > 0
    assert shown[0].selected[0].xpath in set(times.xpath)
    shown[0].close()


def test_reload_and_unload(book):
    assert book.run("%reload_ext yax_nb", "%yax query count(//Dense)") == 2
    assert book.complete("%yax query //Dens") == ["%yax query //Dense"]
    book.run("%unload_ext yax_nb")
    assert "not found" in book.refusal("%yax")
    assert "%yax query //Dense" not in book.complete("%yax query //Dens")
    assert "%yax query" not in book.complete("%yax quer")


@pytest.mark.parametrize(
    ("typed", "ending"),
    [
        ("%yax qu", "ery"),
        ("rows = %yax query //De", "nse"),
        ("n = 1\n%yax query '//Dense[@feat", "ures"),
        ("%yax query -m mox '//Dense[@name=\"hi", "dden"),
        ("%yax export --depth 2 a.svg //re", "lu"),
        ("%yax graph --root //De", "nse"),
        ("%yax graph --de", "pth"),
        ("%%yax --res", "ize"),
        ("%%yax -o out\n//relu -> nn.gelu  # it's\n//De", "nse"),
        ("%%yax\n//Dense[\n  @use_b", "ias"),
        ("%%yax\n//Dense -> fake_q", "uantize"),
        ("%%yax\n//Dense -> varia", "bles"),
        ("%yax trace model.apply(varia", "bles"),
    ],
)
def test_completion(book, typed, ending):
    assert typed + ending in book.complete(typed)


def test_completion_offers_only_what_fits(bare):
    assert not [text for text in bare.complete("%yax query //De") if "Dense" in text]
    bare.run(TRACE)
    assert bare.complete("%yax query //Dense[@use_") == ["%yax query //Dense[@use_bias"]
    assert bare.complete("fake_q") == []
