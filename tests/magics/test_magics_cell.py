"""`%%yax`."""

import itertools
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import lxml.html
import numpy as np
import pytest
from support.magic_shell import prints_warnings

from yax_nb._magics import progress
from yax_nb._magics.cell import comparison


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(comparison, "MAX_ROUNDS", 3)


def by_hand(book, act, **kwargs):
    return book["Net"](act).apply(book["variables"], book["x"], **kwargs)


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6), actual, expected)


def test_edits_runs_and_compares(book):
    out = book.run("%%yax -o out\n//relu -> jax.nn.gelu")
    assert out is book["out"]
    gelu, relu = by_hand(book, nn.gelu), by_hand(book, nn.relu)
    assert_close((out.output, out.baseline, out.mox(out.weights, book["x"])), (gelu, relu, gelu))
    report = out.report
    assert report.difference.largest == pytest.approx(np.abs(gelu - relu).max(), rel=1e-4)
    assert report.device.startswith(jax.default_backend())
    assert (report.before.num_params, report.after.num_params) == (66, 66)
    assert report.after.time > 0
    assert report.after.peak_memory >= 4 * (66 + 6 + 20)  # weights, input and output
    assert {(row.status, row.name) for row in report.diff.itertuples()} >= {
        ("removed", "relu"),
        ("added", "gelu"),
    }


def test_the_trace_stays_and_the_cell_repeats(book):
    cell = "%%yax --no-run --seed 3\n//Dense -> lora(2)"
    first, second, other = book.run(cell), book.run(cell), book.run(cell.replace("3", "4"))
    assert book.run("%yax query count(//*[@added])") == 0
    same = [jax.tree.all(jax.tree.map(np.array_equal, first.weights, each.weights)) for each in (second, other)]
    assert same == [True, False]
    assert first.output is first.baseline is None
    assert repr(first).startswith("Not run: `--no-run`")


@pytest.mark.parametrize(
    "body",
    [
        "//relu->jnp.tanh",
        "\r\n  # it's a (comment -> here\r\n\r\n\t'//relu'  ->  jnp.tanh  # it's tanh\r\n",
        '//relu[@name="relu" or @flops="->#"] -> {"#": jnp.tanh}["#"]',
        "//*[\n  @name = 'relu'  # isn't ] closed\n] -> (\n  # nor ) this\n  lambda y:\n    jnp.tanh(y)\n)",
        "//Net/relu | \\\n  //relu -> \\\n  jnp.tanh",
        "//relu -> call(jnp.tanh)",
        "//relu -> jnp.sin\n//sin -> jnp.tanh",
        "//*[@name=$wanted] -> lambda node: jnp.tanh(node)",
        "//relu | //Dense -> jnp.tanh if node.name == 'relu' else node",
        "//relu -> lambda y: jnp.tanh(y) * node.outputs[0].value.shape[-1] / 4",
        "//relu -> rule(lambda path, node: call(jnp.tanh))",
        "//relu -> wrap(lambda call, é: 0 * call(é) + jnp.tanh(é))",
    ],
)
def test_ways_to_write_a_rule_and_their_code(book, body):
    out = book.run("wanted = 'relu'", f"%%yax --no-run\n{body}")
    names = dict(book.names)
    exec(str(out.code), names)
    for mox in (out.mox, names["edited"]):
        assert_close(mox(book["variables"], book["x"]), by_hand(book, jnp.tanh))


def test_a_semicolon_hides_the_report(book):
    assert book.run("%%yax -o out --no-run\n//relu -> jnp.tanh;  # quiet") is None
    assert book["out"].report.rules[0].replacement == "jnp.tanh"


def test_a_recipe_gives_way_only_to_the_notebooks_own_function(book):
    book.run("from flax.core import freeze\nfrom typing import cast\ndef skip(scale): return lambda y: scale * y")
    cell = "%%yax -o lora --no-run\n//Dense[1] -> lora(2)\n//Dense[1] -> freeze()\n//relu -> skip(2)"
    out = book.run(cell, cell)
    assert_close(out.mox(out.weights, book["x"]), by_hand(book, lambda y: 2 * y))
    assert "yax.freeze()" in out.code


def test_a_rule_keeps_the_values_that_it_was_reported_with(book):
    out = book.run("scale = 2", "%%yax --no-run\n//relu -> lambda y: scale * y")
    book.run("scale = 3")
    assert_close(out.mox(out.weights, book["x"][:1]), by_hand(book, lambda y: 2 * y)[:1])


@prints_warnings
def test_a_call_of_its_own_keeps_static_arguments_static(book):
    out = book.run("%%yax model.apply(variables, x, negate=True)  # comment\n//relu -> jnp.tanh")
    assert_close(out.output, by_hand(book, jnp.tanh, negate=True))
    assert book.run("%yax query count(//neg)") == 0


def test_weights_kept_added_and_dropped(book):
    out = book.run("%%yax --no-run\n//Dense[1] -> nn.Dense(4, use_bias=False)")
    paths = {fate: {w.path for w in group} for fate, group in out.report.weights._asdict().items()}
    assert paths == {
        "kept": {("head", "kernel"), ("head", "bias")},
        "added": {("hidden", "kernel")},
        "dropped": {("hidden", "kernel"), ("hidden", "bias")},
    }
    assert out.weights["params"]["head"]["kernel"] is book["variables"]["params"]["head"]["kernel"]
    abstract = book.run("%%yax model(x)\n//Dense[1] -> nn.Dense(4, use_bias=False)")
    assert list(map(len, abstract.report.weights)) == [2, 1, 2]


def test_without_weights_it_reports_and_allocates_nothing(bare):
    out = bare.run("%%yax model(x)\n//Dense -> lora(2)")
    assert out.output is None
    assert "traced without weights" in repr(out)
    assert out.report.after.num_params == 66 + 2 * (3 + 4) + 2 * (4 + 10)
    assert {type(leaf) for leaf in jax.tree.leaves(out.weights)} == {jax.ShapeDtypeStruct}
    exec(str(out.code), dict(bare.names))


@pytest.mark.parametrize(
    "cells",
    [
        ["%%yax --resize --seed 7\n//Dense[2] -> nn.Dense(3)"],
        [
            "mox = edited = new_weights = variables",
            "%%yax model.apply(mox, *[x + 1], **{})\n//Dense -> lora(node.attrs['features'] // 2)",
        ],
        ["%%yax (lambda p: model.apply({'params': p}, x))(p=variables['params'])\n//relu -> nn.PReLU()"],
        ["%%yax (lambda y: model.apply(variables, y))(x)\n//relu -> jnp.tanh"],
        ["%%yax -o first --no-run\n//Dense[1] -> lora(2)", "%%yax -m first\n//Dense[2] -> lora(2)"],
        ["rows = %yax query //Dense", "rows = rows[1:]", "%%yax\n$rows -> patch(1)"],
    ],
    ids=["resized", "clashing names", "bare params", "closed over", "stacked", "rows"],
)
def test_code_runs_as_printed(book, cells):
    out = book.run(*cells)
    names = dict(book.names)
    exec(repr(out.code), names)
    assert_close(names["output"], out.output)
    assert {name for name, value in book.names.items() if names[name] is not value} <= {"mox"}


def test_a_training_step_gets_an_optimiser_state_for_its_new_weights(bare):
    bare.run("""
import optax
from flax.training.train_state import TrainState

def step(state, x):
    grads = jax.grad(lambda params: state.apply_fn({"params": params}, x).sum())(state.params)
    return state.apply_gradients(grads=grads)

state = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=optax.sgd(0.1, momentum=0.9))
""")
    out = bare.run("%%yax step(state, x)\n//Dense[@name='head'] -> lora(2)")
    assert out.output.params["head"]["lora"]["b"].any()
    assert "absent → float32[4,2]" in repr(out)
    exec(str(out.code), dict(bare.names))


def test_refs_are_left_as_they_were(bare):
    bare.run("""
given, closed = jax.new_ref(0.0), jax.new_ref(0.0)

def counting(ref, x):
    ref[...] += 1
    closed[...] += 1
    return nn.relu(x) + ref[...] + closed[...]
""")
    out = bare.run("%%yax counting(given, x)\n//relu -> jnp.abs")
    assert_close((out.output, out.baseline), (np.abs(bare["x"]) + 2, np.maximum(bare["x"], 0) + 2))
    assert bare["given"][...] == bare["closed"][...] == 0


def test_what_was_changed_in_place_since_the_trace(bare):
    bare.run("from types import SimpleNamespace\nbatch, config = {'x': x}, SimpleNamespace(copies=1)")
    bare.run("def tiled(v, batch, config): return model.apply(v, jnp.tile(batch['x'], (config.copies, 1)))")
    bare.run("%yax trace tiled(variables, batch, config)", "batch['x'], config.copies = x[:1], 3")
    out = bare.run("%%yax\n//relu -> jnp.tanh")
    assert out.output.shape == out.mox.outputs[0].value.shape == (3, 10)


def test_the_result_has_every_migrated_argument(bare):
    bare.run("def both(a, x, *, b): return model.apply(a, x) - 2 * model.apply(b, x)")
    out = bare.run("%%yax both(variables, x, b=variables)\n//Dense -> lora(2)")
    assert "lora" in out.kwargs["b"]["params"]["head"]
    assert_close(out.mox(*out.args, **out.kwargs), -by_hand(bare, nn.relu))


def test_a_partial_of_a_recipe_is_the_users_own(book):
    book.run("import functools, yax_nb\nlora = functools.partial(yax_nb.lora, rank=3)")
    assert book.run("%%yax --no-run\n//Dense -> lora()").weights["params"]["head"]["lora"]["a"].shape == (4, 3)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("\n# nothing", "The cell has no rule"),
        (" mox\n//relu -> jnp.tanh", "write `-m mox`"),
        ("\n//relu --> jnp.tanh", "Write the arrow as `->`"),
        ("\n//relu -> lambda y:\n    y", "put all of it in brackets"),
        ("\n//relu jnp.tanh", "Line 2: There is no `->`"),
        ("\n//relu => jnp.tanh", "Write the arrow as `->`.\n    //relu => jnp.tanh\n           ^"),
        ("\n-> jnp.tanh", "Line 2: The query before"),
        ("\n//relu ->\n  jnp.tanh", "Line 2: The replacement is missing"),
        ("\n//relu -> 1 / 0\n\n//Dense[@features==4] -> skip()", "Line 4: `==` is not XPath"),
        ("\n//Dense[@features=4 -> skip()", "Line 2:"),
        ("\n//relu -> lora(rank=2\n//Dense -> skip()", "never closed"),
        ("\n//relu -> jnp.tanh\n# then\n//dense -> skip()", "Line 4:"),
        ("\n//dense -> skip()", "Did you mean `//Dense`?"),
        ("\n//Dense[1] -> nn.Dense(5)", "float32[2,5]"),
        ("\n//Dense[2] -> nn.Dense(5)", "`--resize`"),
        ("\n//relu -> skip", "`skip(...)`"),
        ("\n//relu -> nn.PReLU", "`nn.PReLU(...)`"),
        ("\n//relu -> 3", "Line 2:"),
        (" //relu -> jnp.tanh\n#", "Rules go on the lines below"),
        (" -o 2b\n//relu -> jnp.tanh", "name of a variable"),
        (" --norun\n//relu -> jnp.tanh", "Did you mean `--no-run`?"),
        (" --seed x\n//relu -> jnp.tanh", "whole number"),
        (" model(x) --resize\n//relu -> jnp.tanh", "Options go before the call"),
        (" -m mox model(x)\n//relu -> jnp.tanh", "not both"),
    ],
)
def test_a_mistake_names_its_line_and_changes_nothing(book, cell, message):
    book.run("out = 'before'")
    assert message in book.refusal(f"%%yax -o out{cell}")
    assert book["out"] == "before"


@pytest.mark.parametrize("python", ["{}['missing']", "lambda y: {}['missing']"])
def test_an_error_in_a_rule_keeps_its_traceback(book, python):
    error = book.execute(f"%%yax\n//Dense -> freeze()\n//relu -> {python}").error_in_exec
    assert type(error) is KeyError
    assert f"----> 3 {python}" in book.printed.stdout
    assert "line 3 of the %%yax cell" in error.__notes__[-1]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's compiler may refuse it otherwise")
def test_running_out_of_memory(book):
    book.run("def greedy(y): return y + jnp.sort(jnp.arange(2.0**24)[:, None] * jnp.ones(2**24) * y[0, 0])[0, 0]")
    out = book.run("%%yax Net(jax.jit(greedy)).apply(variables, x)\n//greedy -> jnp.tanh")
    assert_close(out.output, by_hand(book, jnp.tanh))
    assert out.baseline is None
    assert re.search(r"time +out of memory +\d", repr(out))
    out = book.run("%%yax\n//relu -> greedy")
    assert out.output is None
    assert re.search(r"the edited model ran out of memory.*`--no-run`", repr(out))
    assert "`%yax fit -m " in repr(out)


@pytest.mark.parametrize("failing", range(1, 5), ids=["edited", "original", "timing original", "timing edited"])
def test_running_out_of_memory_as_a_value_error(book, monkeypatch, failing):
    wait, count, message = jax.block_until_ready, itertools.count(1), "RESOURCE_EXHAUSTED: no room"

    def wait_or_fail(results):
        if next(count) == failing:
            raise ValueError(message)
        return wait(results)

    monkeypatch.setattr(jax, "block_until_ready", wait_or_fail)
    out = book.run("%%yax\n//relu -> jnp.tanh")
    assert (out.report.before.out_of_memory, out.report.after.out_of_memory) == (failing in (2, 3), failing in (1, 4))
    assert re.search(r"\ntime .*out of memory", repr(out))
    count, message = itertools.count(1), "something else"
    assert type(book.execute("%%yax\n//relu -> jnp.tanh").error_in_exec) is ValueError


@pytest.mark.parametrize(
    ("values", "new", "lines"),
    [
        ("-1, -2", "jnp.log", ["NaN or inf in 2 values, and in 2 of the original", "no value is finite in both"]),
        ("-1, 2", "jnp.log", ["NaN or inf in 1 value, and in 1 of the original", "equal where both are finite"]),
        ("-1, 1", "jnp.abs", ["is now finite: the original had NaN or inf in 1 value", "differs by up to 1,"]),
        ("-1, 2", "lambda y: jnp.log(-y)", ["1 value became NaN or inf, and the original had 1. `%yax nan -m out`"]),
        ("-1, 1", "lambda y: abs(y)[:1]", ["is now finite"]),
    ],
)
def test_what_the_report_says_of_nans(bare, values, new, lines):
    out = bare.run(f"%%yax -o out --resize (lambda y: jnp.log(y))(np.float32([{values}]))\n//log -> {new}")
    assert [line for line in lines if line not in repr(out)] == []
    assert "identical" not in repr(out)
    assert (out.report.difference.largest == 0) == ("equal where both are finite" in lines)


def test_times_wait_for_the_device_and_leave_out_compilation(book, monkeypatch):
    """The clock advances only when the model runs or is lowered."""
    now = [0.0]

    def advance(seconds):
        now[0] += seconds

    def work(y):
        time.sleep(0.01)
        advance(1.0)
        return y

    monkeypatch.setattr(comparison, "perf_counter", lambda: now[0])
    lower = comparison.Measured.start
    monkeypatch.setattr(comparison.Measured, "start", lambda run: (advance(100.0), lower(run)))
    book.names["slow"] = lambda y: jax.pure_callback(work, jax.ShapeDtypeStruct(y.shape, y.dtype), y)
    report = book.run("%%yax\n//relu -> slow").report
    assert (report.before.time, report.after.time) == (0, 1)


def test_the_report_says_the_same_in_text_and_html(book):
    out = book.run("%%yax --resize\n//Dense -> nn.Dense(3) if node.name == 'head' or '<b>&' == 1 else node")
    text = repr(out)
    assert re.search(r"\n +2 +//Dense -> nn.Dense\(3\) if .*'<b>&'.* 1 of 2\n", text)
    assert re.search(r"\nparameters +66 +31 +-35 \(-53%\)\n", text)
    assert "2 kept (16 values), 2 added (15 values), 2 dropped (50 values)" in text
    assert "float32[2,10] → float32[2,3]" in text
    assert re.search(r"\nchanged +Dense +head +-35 ", text)
    assert " ".join(lxml.html.fromstring(out._repr_html_()).itertext()).split() == text.replace("`", "").split()


@pytest.mark.parametrize(
    ("baseline", "output", "expected"),
    [
        ([1.0, np.nan, -np.inf], [1.0, np.nan, -np.inf], (0, 0)),
        ([1.0, 2.0], [1.5, 2.0], (0.5, 0)),
        ([1.0, 2.0], [np.nan, 2.0], (np.inf, 1)),
        ([2**30], [2**30 + 1], (1, 0)),
        (np.uint8([1]), np.uint8([3]), (2, 0)),
        ([True], [False], (1, 0)),
        ([1j], [-1j], (2, 0)),
        ([], [], (0, 0)),
        ([1.0], [1.0, 1.0], (None, 0)),
        ([1.0], [1.0, np.nan], (None, 1)),
    ],
)
def test_output_difference(baseline, output, expected):
    trees = [{"key": jax.random.key(0), "mode": "eval", "y": jnp.asarray(y)} for y in (baseline, output)]
    difference = comparison.compare(*(tree if expected[0] is not None else tree["y"] for tree in trees))
    assert (difference.largest, difference.spoiled) == expected
    assert bool(difference.mismatches) == (expected[0] is None)


def test_only_long_work_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 60)
    with progress.stages(1) as begin:
        begin("compiling")
    assert capsys.readouterr().out == ""
    monkeypatch.setattr(progress, "DELAY", 0.01)
    printed, deadline = "", time.monotonic() + 30
    with progress.stages(1) as begin:
        begin("compiling")
        while "compiling" not in printed and time.monotonic() < deadline:
            time.sleep(0.01)
            printed += capsys.readouterr().out
    assert "compiling" in printed


def test_sharded_weights_stay_sharded(tmp_path):
    script = """
    import jax
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    import flax.linen as nn, numpy as np
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "yax_nb")
    model, x = nn.Dense(1024, use_bias=False), np.ones((2, 256), "float32")
    plain = {"params": {"kernel": np.ones((256, 1024), "float32")}}
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        with jax.set_mesh(mesh := jax.make_mesh((8,), ("model",), (kind,))):
            variables = jax.device_put(plain, jax.NamedSharding(mesh, jax.P(None, "model")))
            shell.push("model variables x")
            out = shell.run_cell_magic("yax", "model.apply(variables, x)", "//Dense -> lora(2)")
        assert out.weights["params"]["kernel"] is variables["params"]["kernel"]
        assert out.output.sharding.shard_shape(out.output.shape) == (2, 128)
        assert out.report.device == "8 × cpu"
        assert out.report.after.peak_memory < 256 * 1024 * 4 / 4
        assert out.report.difference.largest == 0
    """
    Path(tmp_path, "script.py").write_text(textwrap.dedent(script), encoding="utf-8")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
