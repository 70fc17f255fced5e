"""`%yax save` and `%yax load`."""

import numpy as np
from support.checks import assert_near

TUNE = "%%yax -o tuned --no-run\n//Dense -> lora(2, alpha=6)"


def test_trained_adapters_are_saved_and_loaded(book):
    book.run(TUNE, "import yax_nb as yax", "adapters, rest = yax.split('//LoRA', tuned.mox, tuned.weights)")
    book.run("adapters = jax.tree.map(lambda w: w + 0.5, adapters)", "name = 'my run'")
    assert book.run("%yax save -m tuned '{name}' adapters").name == "my run"
    assert "Saved 1 edit and `adapters`." in book.printed.stdout
    book.run("edited, weights = %yax load 'my run'")
    assert_near(book.run("edited(weights, x)"), book.run("tuned.mox(yax.join(adapters, rest), x)"))
    assert not np.allclose(book.run("edited(weights, x)"), book.run("mox(variables, x)"))


def test_it_says_which_weights_it_took(book):
    assert "-m tuned out" in book.refusal("%yax save out")
    book.run(TUNE, "%yax save -m tuned out")
    assert "its own weights" in book.printed.stdout
    assert_near(book.run("%yax load out")[1], book["tuned"].weights)
    book.run("import yax_nb as yax", "plain = yax.sub('//Dense', yax.lora(2), mox)", "%yax save -m plain out")
    assert "no weights" in book.printed.stdout


def test_the_notebook_is_not_searched_for_functions(book):
    book.run("def act(x): return x**3", "%%yax -o cubed --no-run\n//relu -> act", "%yax save -m cubed out")
    fix = book.refusal("%yax load out").split("`")[1]
    book.run(f"edited, weights = %yax load {fix} out")
    assert_near(book.run("edited(weights, x)"), book.run("Net(act).apply(variables, x)"))


def test_a_rule_for_each_node_is_named_by_its_text(book):
    book.run("%%yax -o tuned --no-run\n//Dense -> lora(node.attrs['features'] // 2)", "%yax save -m tuned out")
    assert "lambda path, node: lora(node.attrs['features'] // 2)" in book.refusal("%yax load out")
