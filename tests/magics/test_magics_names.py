"""Everyday cells: names, advice that is a magic, results that go where a Mox does, and `%yax compare`."""

import re

import pytest
from support.magic_shell import prints_warnings
from support.viewer_models import ask

import yax_nb as yax

DECODER = """
from support.named_models import Decoder, X, decoder
import yax_nb as yax
lm, variables = Decoder(), decoder()[1]
%yax trace lm.apply(variables, X)
"""
TIED = """
class Tied(nn.Module):
    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(6, 4)
        h = nn.DenseGeneral(4, name="mix")(embed(ids))
        return nn.Dense(6, use_bias=False).apply({"params": {"kernel": embed.embedding.T}}, h)

ids = np.arange(3)
tied = Tied().init(jax.random.key(0), ids)
%yax trace Tied().apply(tied, ids)
"""


def advice(message):
    return re.search(r"(?:Did you mean|[Ww]rite) `([^`]*)`", message)[1]


@pytest.mark.parametrize(
    ("query", "replacement", "kind"),
    [("hidden, head", "lora(r=2, lora_alpha=4)", "LoRA"), ("relu", "gelu", "gelu"), ("relu", "None", "skip")],
)
def test_the_fix_for_a_replacement_runs(book, query, replacement, kind):
    fixed = advice(book.refusal(f"%%yax --no-run\n{query} -> {replacement}")).removeprefix("-> ")
    assert yax.query(kind, book.run(f"%%yax --no-run\n{query} -> {fixed}"))


def test_a_module_that_lacks_an_argument(book):
    assert "Add `deterministic=...`" in book.refusal("%%yax\nhidden -> nn.Dropout(0.5)")


@prints_warnings
def test_a_warning_is_a_sentence_each_time(book):
    for _ in range(2):
        book.run("%%yax --no-run\nhidden, haed -> lora(2)")
        assert book.printed.stderr.count("Warning: `hidden, haed`: Nothing is called `haed`.") == 1


def test_a_magic_s_advice_is_a_magic(bare):
    bare.run(DECODER)
    fix = re.search(r"`(%yax group.*?)`", bare.refusal("%yax stats //attention"))[1]
    assert bare.run(fix, "%yax query count(//attention)") == 3
    rows = bare.run("rows = %yax sweep --over head --estimate --metric=jnp.sum //attention;", "rows")
    assert len(rows) == 12 and ">head</th>" in rows._repr_html_()


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("%yax query //hid", "%yax query //hidden"),
        ("%yax query head, hid", "%yax query head, hidden"),
        ("%yax query //Dense[fe", "%yax query //Dense[@features"),
        ('%yax query //Dense[contains(@name, "hi', '%yax query //Dense[contains(@name, "hidden'),
        ("%%yax\nhead -> lo", "%%yax\nhead -> lora"),
        ("%%yax\nhead -> lora(ra", "%%yax\nhead -> lora(rank="),
    ],
)
def test_tab(book, typed, completed):
    assert book.complete(typed) == [completed]


def test_a_result_goes_wherever_a_mox_does(book, tmp_path):
    tuned = book.run("%%yax -o tuned\nhidden -> lora(2)")
    args = tuned.weights, book["x"]
    assert (tuned(*args) == tuned.mox(*args)).all()
    assert yax.query("LoRA", tuned) == yax.query("LoRA", tuned.mox)
    assert list(yax.split("//*[@added]", tuned, tuned.weights)[0]["params"]) == ["hidden"]
    assert sorted(yax.merge(edited=tuned, weights=tuned.weights)["params"]["hidden"]) == ["bias", "kernel"]
    assert len(yax.sub("head", yax.remat(), tuned).edits) == 2 and len(yax.diff(book["mox"], tuned))
    assert yax.replay(tuned, book["mox"]).edits and yax.save(tmp_path / "run", tuned, tuned.weights).exists()
    for function in (getattr(yax, name) for name in yax.__all__ if name.islower()):
        takes_one = {"Mox", "Expr"} & {
            getattr(kind, "__name__", "") for name, kind in function.__annotations__.items() if name != "return"
        }
        assert hasattr(function, "__wrapped__") or not takes_one, function


def test_compare_finds_the_layer(bare):
    bare.run(DECODER, "%%yax --no-run lm.apply(variables, X)\nlayers.1.mlp.up_proj -> nf4()\nq_proj -> quantize(8)")
    rows = bare.run("%yax compare")
    assert "loses most is layers_1/mlp/up_proj" in bare.printed.stdout
    assert set(rows[rows.own > 1e-4].name) == {"up_proj", "q_proj"}
    assert not re.search("NaN|&lt;NA", rows._repr_html_())


@prints_warnings
def test_compare_runs_the_original_on_the_weights_that_were_edited(book):
    book.run("other = jax.tree.map(lambda w: 2 * w, variables)", "%%yax -w other -o small\nhead -> quantize(8)")
    assert list(book.run("%yax compare").own > 1e-6) == [False, True, False]
    book.run("del other", "import gc; gc.collect()")
    assert "replaced or freed" in book.refusal("%yax compare;")


def test_compare_names_a_layer_that_was_replaced_or_taken_out(bare):
    bare.run(DECODER, "%%yax --no-run\nlayers.1.mlp -> nn.Sequential([nn.Dense(4), nn.Dense(64)])", "%yax compare")
    assert "loses most is layers_1/mlp," in bare.printed.stdout
    bare.run("%%yax --no-run\nlayers.1.mlp -> skip()", "%yax compare Layer")
    assert "taken out `layers_1/mlp`" in bare.printed.stdout


@pytest.mark.parametrize("held", ["['hidden', 'head']", "'Dense, !relu'"])
def test_names_that_a_variable_holds(book, held):
    book.run(f"names = {held}")
    for typed in ("$names", "{names}"):
        assert list(book.run(f"%yax query {typed}").path) == ["hidden", "head"]


def test_compare_with_a_dict_and_without_an_edit(book):
    assert "--to" in book.refusal("%yax compare")
    book.run("theirs = {'head': 2 * model.apply(variables, x)}")
    assert book.run("%yax compare --to theirs head").error.item() == pytest.approx(0.5)


def test_the_report_compares_gradients(book):
    result = book.run("%%yax --grads=jnp.sum\nhead -> wrap(lambda f, x: 3 * f(x))")
    assert result.report.gradient_difference.relative == pytest.approx(2, rel=1e-4)
    assert "gradient   relative error 2," in repr(result)


def test_nan_names_the_argument_and_takes_any_output(book):
    assert book.run("%yax nan --grads") is None
    book.run("x = x * np.nan")
    assert "came in with `x`" in repr(book.run("%yax nan"))


@prints_warnings
def test_tables_are_quiet(book):
    assert "NaN" not in book.run("%yax query //module_call")._repr_html_()
    assert repr(book.run("%yax query //Dense[@features > 99]")) == "No rows"
    rows = book.run("rows = %yax memory;", "rows")
    assert "200 B" in rows._repr_html_() and rows.param_bytes.max() == 200


def starter(book, name):
    viewer = book[name]
    return ask(viewer, "starter", keys=viewer._picked)["text"]


def test_the_starter_cell_keeps_a_group(bare):
    bare.run(DECODER, "%yax group attention", "w = %yax tree", "w.selected = '//attention'")
    result = bare.run(starter(bare, "w"))
    assert result.report.rules[0].matches == 3 and result.report.difference.largest < 1e-5


def test_an_earlier_tree_runs_while_its_names_are_unchanged(bare):
    bare.run("%yax trace model.apply(variables, x)", "w = %yax tree", "w.selected = 'head'")
    bare.run("%yax trace jnp.sin(x)")

    def drawn():
        return ask(bare["w"], "tensor", key=bare["w"]._picked[0], kind="Output", index=None, axes=None)

    expected = bare["model"].apply(bare["variables"], bare["x"])
    assert drawn()["figures"][0] == [f"{expected.mean():.4g}", "mean"]
    bare.run("%yax trace jnp.cos(x)", "kept, model = model, Net(jnp.tanh)")
    assert "another call by now" in drawn()["error"]
    bare.run("model = kept")
    assert abs(bare.run(starter(bare, "w")).output - expected).max() < 1e-6


def test_a_tied_head_leads_to_the_other_layers(bare):
    bare.run(TIED)
    refusal = bare.refusal("%%yax --no-run\nDense -> lora(2)")
    assert "borrowed from another module" in refusal
    others = re.search(r"The other layers with a kernel are `(.*?)`", refusal)[1]
    assert list(yax.table("LoRA", bare.run(f"%%yax --no-run\n{others} -> lora(2)")).path) == ["mix/lora"]
