"""What a new user types, and what should come of it."""

import re
import threading

import lxml.html
import pytest
from support.magic_shell import TRACE, prints_warnings

from yax_nb._magics import progress
from yax_nb._magics.cell import comparison
from yax_nb._magics.line import commands
from yax_nb._magics.line.commands import COMMANDS
from yax_nb._recipes.catalogue import RECIPES


def advised(text):
    return re.findall(r"`([^`]*)`", text)[-1]


@pytest.mark.parametrize("held", ["'//Dense[@features=10]'", "XPath('//Dense[@features=$n]', n=10)"])
def test_a_query_that_a_variable_holds(book, held):
    book.run("from yax_nb import XPath", f"q = {held}")
    for typed in ("{q}", "$q", "q", "{q}[1]", "//Dense[2] | {q}"):
        assert list(book.run(f"%yax query {typed}").path) == ["head"]
    names = dict(book.names)
    exec(book.run("%%yax --no-run\n{q} -> remat()").code, names)
    assert len(names["edited"].edits) == 1


@prints_warnings
def test_the_advice_of_a_query_runs(book):
    refusal = book.refusal("n = 5\n%yax query //Dense[@features>n]")
    assert list(book.run(f"%yax query {advised(refusal)}").path) == ["head"]
    assert book.run("%yax query //Dense or //relu") is True
    assert len(book.run(f"%yax query {advised(book.printed.stderr)}")) == 3


@pytest.mark.parametrize(
    ("typed", "endings"),
    [
        ("%yax trace mod", ["el"]),
        ("%yax trace model.app", ["ly"]),
        ("%%yax -o out mod", ["el"]),
        ("%yax query -m mo", ["x"]),
        ("%%yax -m mo", ["x"]),
        ("%yax diff mo", ["x"]),
        ("%yax save folder varia", ["bles"]),
        ("%yax sweep --metric=jnp.cumsu", ["m"]),
        ("%yax sweep //Dense -> pat", ["ch"]),
        ("%yax query //Dense[@features > $varia", ["bles"]),
        ("%yax query //Dense[@features=", ["10", "4"]),
        ("%yax query //Dense[@features>5][@name=", ['"head"']),
        ("%yax query //Net[Dense[@use_bias and @features = 1", ["0"]),
        ("%yax query //Dense/@di", []),
        ("%yax query //dot_general/@di", ["mension_numbers"]),
        ("%yax query //relu[@fe", []),
    ],
)
def test_completion_offers_what_fits_there(book, typed, endings):
    offered = {text for text in book.complete(typed) if endings or text.endswith(("features", "numbers"))}
    assert offered == {typed + ending for ending in endings}


def test_completion_knows_every_command_and_recipe(book):
    assert {f"%yax {name}" for name in COMMANDS} <= set(book.complete("%yax "))
    assert {f"%%yax\n/* -> {name}" for name in RECIPES} <= set(book.complete("%%yax\n/* -> "))


def test_after_a_cell_with_its_own_call_the_hint_names_the_result(bare):
    bare.run("%%yax -o tuned --no-run model.apply(variables, x)\n//relu -> nn.gelu")
    assert bare.run(f"%yax query {advised(bare.refusal('%yax query //gelu'))} count(//gelu)") == 1


def test_the_hint_of_a_report_runs_and_the_answer_comes_before_the_tree(book, monkeypatch):
    book.run("for _ in range(1): pass")
    hint = advised(repr(book.run("%%yax\n//relu -> jnp.log")))
    monkeypatch.setattr(commands, "display", lambda viewer: (print("the tree"), viewer.close()))
    assert book.run("1", hint).node.tag == "log"
    assert book.printed.stdout.index("The NaN or inf") < book.printed.stdout.index("the tree")
    book.run("1")
    assert "the tree" not in book.printed.stdout


def test_an_interrupt_is_one_line(book, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(comparison.Measured, "start", stop)
    assert type(book.execute("%%yax -o stopped\n//relu -> nn.gelu").error_in_exec) is KeyboardInterrupt
    assert book.printed.stdout.strip().endswith("KeyboardInterrupt: %%yax was stopped.")
    assert "Traceback" not in book.printed.stdout and "stopped" not in book.names


@pytest.mark.parametrize("cell", ["%%yax\n//relu -> await f()", "%%yax\n//relu -> (yield)", "%yax trace f(await x)"])
def test_what_only_a_function_may_hold_is_refused_in_short(book, cell):
    assert "outside function" in book.refusal(cell)


def test_a_long_profile_shows_a_clock(book, monkeypatch):
    shown, is_shown = [], threading.Event()
    monkeypatch.setattr(book.shell, "kernel", None, raising=False)
    monkeypatch.setattr(progress, "DELAY", 0.01)
    monkeypatch.setattr(progress, "display", lambda bundle, **_: shown.append(bundle) or is_shown.set())
    monkeypatch.setattr(commands, "profile", lambda _: lambda *_: is_shown.wait(60))
    book.run("%yax profile;")
    assert shown[0]["text/plain"].startswith("compiling and timing the model [00:")


def test_a_table_shows_its_useful_columns_and_keeps_all(book):
    rows = book.run("%yax query //Dense[@features=10 and @use_bias]")
    rows["mine"] = 1
    page = lxml.html.fromstring(rows._repr_html_())
    shown = ["path", "type", "name", "features", "use_bias", "out_shape", "num_params", "flops", "xpath", "mine"]
    assert page.xpath("//thead//th/text()") == shown
    assert "kernel_init" in rows and repr(rows).endswith("19 more in .columns")


def test_code_in_a_cell_is_placed_by_cell_and_line(bare):
    bare.run("\n".join(["y = 1", "def f(x):", "    return jnp.log(x)"]))
    cell = len(bare["In"]) - 1
    bare.run(TRACE.replace("model.apply(variables, x)", "f(x)"))
    assert repr(bare.run("%yax source //log")).startswith(f"Cell In[{cell}], line 2\n")
    bare.run("found = %yax nan;")
    assert f"Cell In[{cell}], line 3" in bare["found"]._repr_html_()
