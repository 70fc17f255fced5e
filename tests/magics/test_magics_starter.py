"""What the widget takes from the notebook: its variables, and a name for the model in the cell that it offers."""

import pytest
from support import viewer_models as models
from support.magic_shell import bare, book, notebook  # noqa: F401
from support.viewer_models import ask

import yax_nb as yax

OTHER = "other = nn.Dense(7); weights = other.init(jax.random.key(1), x)\n%yax trace other.apply(weights, x);"
SHOWN = {
    "the current trace": ["%yax trace model.apply(variables, x);", "w = %yax tree"],
    "an earlier trace": ["%yax trace model.apply(variables, x);", "w = %yax tree", OTHER],
    "a trace whose names were rebound": [
        "first = model\n%yax trace first.apply(variables, x);",
        "w = %yax tree",
        "first = Net(jnp.tanh)",
    ],
    "a result": ["%%yax -o edited --no-run model.apply(variables, x)\n//relu -> jnp.tanh", "w = %yax tree -m edited"],
    "a Mox with no name": ["import yax_nb as yax; w = yax.show(yax.make_mox(model.apply)(variables, x))"],
}


def starter(widget, selection):
    widget.selected = selection
    return ask(widget, "starter", keys=widget._picked)["text"].replace("%%yax", "%%yax --no-run")


@pytest.mark.parametrize("shown", SHOWN)
def test_the_cell_edits_the_model_on_show(bare, shown):  # noqa: F811
    bare.run(*SHOWN[shown])
    widget, before = bare["w"], bare.names.get("edited")
    widget.selected = "/*"
    (mox,) = widget.selected
    text = starter(widget, '//Dense[@name="head"]')
    result = bare.run(OTHER, text)  # pasted after another model became current
    assert result.mox(bare["variables"], bare["x"]).tolist() == mox(bare["variables"], bare["x"]).tolist()
    assert len(result.mox.edits) == len(mox.edits) + 1
    assert before is None or bare["edited"] is before
    assert ("model.apply(variables, x)" in text) == (shown == "the current trace")


@pytest.mark.parametrize(
    ("selection", "covered", "lines"),
    [
        ("/*", "//Decoder", 1),
        ("//Block", "//Block", 1),
        ("(//Block)[position() > 1]", "(//Block)[position() > 1]", 1),
        ("(//Dense)[1] | (//Dense)[4] | (//gelu)[2]", "(//Dense)[1] | (//Dense)[4] | (//gelu)[2]", 2),
        ("(//Block)[1] | (//Mlp)[1]", "(//Block)[1] | (//Mlp)[1]", 2),
    ],
)
def test_the_cell_covers_the_selection(bare, selection, covered, lines):  # noqa: F811
    bare.names["deep"] = deep = models.decoder(3)
    text = starter(yax.show(deep), selection)
    bare.run(text)
    queries = [line.partition(" -> ")[0] for line in text.splitlines()[1:]]
    assert len(queries) == lines
    assert yax.query(" | ".join(queries), deep) == yax.query(covered, deep)


def test_the_box_sees_the_notebook_s_variables(book):  # noqa: F811
    widget = book.run("%yax tree")
    book.run("n = 4")
    widget.query = "//Dense[@features > $n]"
    assert [node.name for node in widget.matches] == ["head"]
