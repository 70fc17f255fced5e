"""`%yax save` and `%yax load`, and which weights the commands run on."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.checks import assert_near

TUNE = "%%yax -o tuned --no-run\n//Dense -> lora(2, alpha=6)"
TRAIN = """
import yax_nb as yax
adapters, rest = yax.split('//LoRA', tuned.mox, tuned.weights)
adapters = jax.tree.map(lambda w: w + 0.5, adapters)
wanted = tuned.mox(yax.join(adapters, rest), x)
"""


@pytest.fixture
def trained(book):
    book.run(TUNE, TRAIN, "%yax save -m tuned run adapters")
    return book


def output(book, options):
    """The model's result, as the magics compute it."""
    (value,) = book.run(f"%yax capture {options} //Net").values()
    return value


def assert_loads(book, folder):
    book.run("%yax trace model.apply(variables, x)", f"edited, weights = %yax load {folder}")
    assert_near(book.run("edited(weights, x)"), book["wanted"])


def test_trained_adapters_are_saved_and_loaded(book):
    book.run(TUNE, TRAIN, "name = 'my run'")
    assert book.run("%yax save -m tuned '{name}' adapters").name == "my run"
    assert "Saved 1 edit and `adapters`." in book.printed.stdout
    assert_loads(book, "'my run'")
    assert not np.allclose(book["wanted"], book.run("mox(variables, x)"))
    assert (book.run("%yax save -m tuned --format PEFT peft adapters") / "adapter_config.json").exists()
    assert_loads(book, "peft")


def test_it_says_which_weights_it_took(book):
    assert "-m tuned out" in book.refusal("%yax save out")
    book.run(TUNE, "%yax save out")
    assert "its own weights, which have not been trained" in book.printed.stdout
    assert_near(book.run("%yax load out")[1], book["tuned"].weights)
    book.run("import yax_nb as yax", "plain = yax.sub('//Dense', yax.lora(2), mox)", "%yax save -m plain other")
    assert "no weights" in book.printed.stdout


def test_no_short_line_loses_the_trained_adapters(trained):
    trained.run("plain = yax.sub('//Dense', yax.lora(2, alpha=6), mox)")
    assert "%yax save -m tuned FOLDER adapters" in trained.refusal("%yax save -m tuned adapters")
    for line in ("run", "-m tuned run", "-m plain run", "-m tuned fresh"):
        fix = trained.refusal(f"%yax save {line}").split("`")[-2]
        assert fix.endswith(" adapters")
    assert_loads(trained, trained.run(fix))
    trained.run("del adapters, weights", TUNE)
    for line in ("run", "-m plain run", "-m tuned run tuned.weights", "-m tuned run rest", "-m mox run variables"):
        trained.refusal(f"%yax save {line}")
    assert_loads(trained, "run")
    assert "`--overwrite`" in trained.refusal("%yax save -m tuned run tuned.weights")
    trained.run("%yax save -m tuned --overwrite run tuned.weights")
    assert_near(trained.run("%yax load run")[1], trained["tuned"].weights)


def test_loaded_weights_do_not_replace_later_ones(trained):
    trained.run("edited, weights = %yax load run", "%yax save -m edited run")
    trained.run("weights = jax.tree.map(lambda w: w * 2, weights); wanted = edited(weights, x)")
    trained.run("%yax save -m edited run weights", "del adapters, weights")
    assert "not been trained" in trained.refusal("%yax save -m edited run")
    assert_loads(trained, "run")


def test_save_finds_the_edited_mox(bare):
    bare.run(TUNE.replace("\n", " model.apply(variables, x)\n"), "%yax save first", TRAIN, "%yax save second adapters")
    bare.run("%yax trace tuned.mox(yax.join(adapters, rest), x)", "%yax save third")
    for folder in ("second", "third"):
        assert_loads(bare, folder)
    bare.run(TUNE.replace("tuned", "other").replace("6", "1"))
    assert "`other` and `tuned`" in bare.refusal("%yax save fourth adapters")


def test_commands_run_on_the_weights_that_were_loaded(trained):
    trained.run("del adapters", "%yax load run")
    assert trained.printed.stdout.startswith("Loaded 1 edit and their weights from run")
    assert "Array" not in trained.printed.stdout
    trained.run("edited, weights = %yax load run", "both = %yax load run")
    for options in ("-m edited", "-m both"):
        assert_near(output(trained, options), trained["wanted"])
        assert "the weights from run" in trained.printed.stdout
        assert not trained.printed.stderr
    more = trained.run("%%yax -m edited\n//Net -> remat()")
    trained.run(more.code)
    for got in (more.output, trained["output"]):
        assert_near(got, trained["wanted"])
    assert "`%yax trace model.apply(variables, x)`" in trained.refusal("%yax load -m edited run")

    trained.run("again, weights = yax.load('run', mox, variables)")
    assert "`-w weights`" in trained.refusal("%yax stats -m again //Net")
    assert_near(output(trained, "-m again -w weights"), trained["wanted"])


def test_weights_that_were_trained_apart_are_one_option_away(trained):
    assert_near(output(trained, "-m tuned"), trained.run("mox(variables, x)"))
    trained.run("%yax stats -m tuned //Net")
    assert "add `-w adapters`" in trained.printed.stderr
    assert_near(output(trained, "-m tuned -w adapters"), trained["wanted"])
    more = trained.run("%%yax -m tuned -w adapters\n//Net -> remat()")
    trained.run(more.code)
    for got in (more.output, trained["output"]):
        assert_near(got, trained["wanted"])
    assert "-m NAME" in trained.refusal("%yax stats -w yax.join(adapters,rest) //Net")

    trained.run("%yax use -w adapters tuned", "adapters = jax.tree.map(lambda w: w * 2, adapters)", "%yax save run")
    trained.run("wanted = tuned.mox(yax.join(adapters, rest), x)")
    assert_near(output(trained, ""), trained["wanted"])
    assert_loads(trained, "run")


def test_the_notebook_is_not_searched_for_functions(book):
    book.run("def act(x): return x**3", "%%yax -o cubed --no-run\n//relu -> act", "%yax save -m cubed out")
    fix = book.refusal("%yax load out").split("`")[1]
    book.run(f"edited, weights = %yax load {fix} out")
    assert_near(book.run("edited(weights, x)"), book.run("Net(act).apply(variables, x)"))


def test_a_rule_for_each_node_loads_with_nothing_retyped(book):
    book.run("%%yax -o tuned --no-run\n//Dense -> lora(node.attrs['features'] // 2)", "%yax save -m tuned out")
    book.run("edited, _ = %yax load out")
    assert list(book.run("%yax query -m edited //LoRA")["rank"]) == [2, 5]


def test_a_group_follows_its_function_and_its_save_loads(bare):
    define = "def bump(x): return jnp.sin(x) * {}\nmodel = Net(bump)"
    bare.run(define.format(2), "%yax trace model.apply(variables, x)", "%yax group bump", define.format(3))
    assert bare.run("%yax query count(//bump)") == 1
    bare.run(TUNE, TRAIN, "%yax save run adapters", "edited, weights = %yax load run")
    assert_near(bare.run("edited(weights, x)"), bare["wanted"])


def test_a_query_of_a_result_sees_what_a_run_of_it_does_in_nnx(bare):
    bare.run(
        "from flax import nnx",
        "net = nnx.Sequential(nnx.Linear(3, 3, rngs=(r := nnx.Rngs(0))), nnx.Dropout(0.5, rngs=r))",
    )
    bare.run("%%yax -o tuned --no-run net(x)\n//Linear -> lora(2)", "tuned.weights.eval()")
    assert bare.run("%yax query -m tuned count(//Dropout[@deterministic=true()])") == 1
    bare.run("net = nnx.Linear(3, 3, rngs=r)", "%yax query -m tuned //Linear")
    assert "`net` changed after `tuned` was made" in bare.printed.stderr

    bare.run("%yax save -m tuned run", "tuned.weights.layers[0].lora.b[...] += 1", "%yax save -m tuned run")
    assert "its own weights." in bare.printed.stdout
    bare.run("model = tuned.weights", "net = model", "%yax trace net(x)", "wanted = model(x)", "%yax save again")
    assert "its own weights." in bare.printed.stdout


def test_a_model_from_an_earlier_run_of_the_cell_is_saved_and_run_in_nnx(bare):
    tune = "%%yax -o tuned --no-run\n//Linear -> lora(2)"
    bare.run("from flax import nnx", "net = nnx.Linear(3, 3, rngs=nnx.Rngs(0))", "%yax trace net(x)", tune)
    bare.run("mine = tuned.weights; mine.lora.b[...] += 1; wanted = mine(x)", tune)
    bare.run(bare.refusal("%yax save run").split("`")[-2], "edited, loaded = %yax load run")
    (got,) = bare.run("%yax capture -m tuned -w mine //Linear").values()
    assert_near([got, bare.run("loaded(x)")], [bare["wanted"]] * 2)


def test_a_result_that_started_from_trained_weights_does_not_replace_later_ones(trained):
    trained.run("%%yax -m tuned -w adapters -o more --no-run\n//Net -> remat()", "%yax save -m more second adapters")
    trained.run("adapters = jax.tree.map(lambda w: w * 2, adapters)", "%yax save -m more second adapters")
    assert "`adapters` may hold" in trained.refusal("%yax save -m more second")
    assert "not been trained" in trained.refusal("%yax save -m more second more.weights")


def test_named_weights_outlast_donation_and_grouping(bare):
    bare.run("def bump(x): return jnp.sin(x) * 2\nmodel = Net(bump)", "%yax trace model.apply(variables, x)")
    bare.run(TUNE, TRAIN, "for w in jax.tree.leaves(yax.split('//LoRA', tuned.mox, tuned.weights)[0]): w.delete()")
    assert_near(output(bare, "-m tuned -w adapters"), bare["wanted"])
    bare.run("%yax use -w adapters tuned", "%yax group bump")
    assert_near(output(bare, ""), bare["wanted"])


def test_an_edit_that_adds_no_weights_is_reminded_of_trained_ones_too(book):
    book.run("%%yax -o tuned --no-run\n//relu -> jnp.sin", "%yax stats -m tuned //Net")
    assert not book.printed.stderr
    book.run("mine = jax.tree.map(lambda w: w + 1, tuned.weights)", "%yax stats -m tuned //Net")
    assert "add `-w mine`" in book.printed.stderr


def test_a_model_with_no_modules_goes_to_peft_under_other_names(book):
    book.run("params, names = {'up': {'w': jnp.ones((x.shape[-1], 2))}}, {'^up': 'model.fc'}")
    book.run("def predict(params, x): return x @ params['up']['w']", "%yax trace --weights params predict(params, x)")
    book.run(
        "%%yax -o tuned\n//dot_general[@weight] -> lora(1)",
        "trained = jax.tree.map(jnp.cos, tuned.weights['up']['lora'])",
    )
    folder = book.run("%yax save -m tuned --format peft --names names out {'up': {'lora': trained}}")
    assert "base_model.model.model.fc.lora_A.weight" in load_file(folder / "adapter_model.safetensors")
    assert_near(book.run("%yax load --names names out")[1]["up"]["lora"], book["trained"])
