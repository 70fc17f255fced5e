"""The magics answer about the notebook as it is now. The oracle is the call itself, run in a cell."""

import sys

import jax
import numpy as np
import pytest
from support.magic_shell import prints_warnings

CALL = "model.apply(variables, x)"
TRAIN = "variables = jax.tree.map(lambda a: a + 1, variables)"
REBUILD = "model = nn.Sequential([nn.Conv(3, 1), jnp.sin]); variables = model.init(jax.random.key(0), x)"
SETUP = """
import dataclasses, functools, types, optax
from flax.training.train_state import TrainState

runs, SCALE, table = [], 2.0, np.ones(4, "float32")
config = types.SimpleNamespace(shift=1.0, unread=0)

def helper(y): return y * SCALE

class Inner(nn.Module):
    gain = 1.0
    def __call__(self, y): return self.gain * helper(y) * table + config.shift

class Outer(nn.Module):
    @nn.compact
    def __call__(self, x):
        runs.append(1)
        return Inner()(nn.Dense(4)(x))

class Trainer:
    def __init__(self): self.model, self.params, self._gain = model, variables["params"], 1.0
    def predict(self, params, x): return self._gain * self.model.apply({"params": params}, x)

@dataclasses.dataclass(slots=True)
class Options:
    act: object = lambda y: y

def with_options(options, v, x): return options.act(model.apply(v, x))
def with_state(state, x): return state.apply_fn({"params": state.params}, x)

model, x, options = Outer(), x.copy(), Options()
variables = model.init(jax.random.key(0), x)
trainer, state = Trainer(), TrainState.create(apply_fn=model.apply, params=variables["params"], tx=optax.sgd(1.0))
"""
STATE = "state.apply_fn({'params': state.params}, x)"
TRAINER = "trainer.model.apply({'params': trainer.params}, x)"


def assert_answers_about(book, call, option=""):
    """Gives what the command printed, and how often it ran the model's Python."""
    book.names.get("runs", []).clear()
    book.run(f"rows = %yax stats {option} /*")
    printed, runs = book.printed.stdout + book.printed.stderr, len(book.names.get("runs", []))
    rows, expected = book["rows"], book.run(call)
    np.testing.assert_allclose([*rows["mean"], *rows["std"]], [expected.mean(), expected.std()], rtol=1e-4, atol=1e-6)
    return printed, runs


@pytest.mark.parametrize(
    ("call", "change", "name"),
    [
        (CALL, TRAIN, "variables"),
        (CALL, "variables['params']['Dense_0']['bias'] += 1; config.unread = 1", "variables"),
        (CALL, "x[0] = 7", "x"),
        ("model.apply(variables, jnp.asarray(x[:1]) + 1)", "x[0] = 7", "x"),
        ("jax.jit(model.apply)(*[variables], x=x)", TRAIN, "variables"),
        (STATE, "state = state.apply_gradients(grads=state.params)", "state.params"),
        ("with_state(state, x)", "state = state.replace(params=jax.tree.map(jnp.cos, state.params))", "state"),
        (TRAINER, "trainer.params = jax.tree.map(jnp.cos, trainer.params)", "trainer.params"),
    ],
)
def test_new_values_need_no_trace(bare, call, change, name):
    bare.run(SETUP, f"%yax trace {call}", change)
    assert assert_answers_about(bare, call) == (f"About `{call}`. Looked again: `{name}` changed.\n", 0)
    assert assert_answers_about(bare, call) == (f"About `{call}`.\n", 0)


@pytest.mark.parametrize(
    ("call", "change", "name"),
    [
        (CALL, "x = x[:1]", "x"),
        (CALL, "class Inner(nn.Module):\n    def __call__(self, y): return -y", "Inner"),
        (CALL, "def helper(y): return jnp.cos(y)", "helper"),
        (CALL, "Inner.gain = 3.0", "Inner"),
        (CALL, "SCALE = 5.0", "SCALE"),
        (CALL, "table[1] = 9", "table"),
        (CALL, "config.shift = 4.0", "config.shift"),
        ("with_state(state, x)", "SCALE = 5.0", "SCALE"),
        ("with_options(options, variables, x)", "options.act = lambda y: jnp.cos(y)", "options"),
        ("functools.partial(model.apply, variables)(x)", TRAIN, "variables"),
        ("(lambda y: model.apply(variables, y))(x)", TRAIN, "variables"),
        ("trainer.predict(trainer.params, x)", "trainer._gain = 2.0", "trainer"),
        (TRAINER, "trainer.model = nn.Sequential([Inner()]); x = np.ones((2, 4))", "trainer.model` and `x"),
    ],
)
def test_a_new_model_is_traced_once(bare, call, change, name):
    bare.run(SETUP, f"%yax trace {call}", change)
    assert assert_answers_about(bare, call)[0] == f"About `{call}`. Traced again: `{name}` changed.\n"
    assert assert_answers_about(bare, call) == (f"About `{call}`.\n", 0)


@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ("def make():\n    acts = [jnp.sin]\n    return acts, lambda y: acts[0](y)\nacts, f = make()", "acts[0] = abs"),
        ("def g(y): return y\ndef f(y): return globals()['g'](y)", "def g(y): return -y + 1"),
        ("import own\ndef f(y): return own.scaled(y)", "own.SCALE = 3"),
        ("def f(y):\n    from own import scaled\n    return scaled(y)", "import own; own.SCALE = 3"),
        ("def f(y, k=1): return y + k", "f.__code__ = (lambda y, k: y - k).__code__"),  # as autoreload does
        ("memo = {}\ndef f(y): return y + memo.setdefault('k', 1)", "memo['k'] = 2"),
        ("k = 1\ng = jax.jit(lambda y: y + k)\ndef f(y): return g(y)", "k = 2"),
    ],
    ids=["closure", "globals()", "module", "import", "code", "memo", "jit"],
)
def test_other_ways_to_change_a_function(bare, tmp_path, monkeypatch, setup, change):
    (tmp_path / "own.py").write_text("SCALE = 1\ndef scaled(y): return y * SCALE")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own", raising=False)
    bare.run(setup, "%yax trace f(x)", change)
    assert "Traced again" in assert_answers_about(bare, "f(x)")[0]


def test_a_patched_library_class_is_seen(book, monkeypatch):
    plain = book["nn"].Dense.__call__
    monkeypatch.setattr(book["nn"].Dense, "__call__", lambda self, y: plain(self, y) + 1)
    assert_answers_about(book, CALL)


def test_settings_of_jax_are_followed(bare):
    bare.run("%yax trace (lambda y: y + jnp.arange(3.0, dtype=float))(x)")
    with jax.enable_x64(True):
        assert list(bare.run("%yax query /*").out_dtype) == ["float64"]


@pytest.mark.parametrize(
    ("command", "is_new"),
    [
        ("%yax query count(//Conv)", "out == 1"),
        ("%yax tree //Conv", "len(out.matches) == 1"),
        ("%yax graph", "'Conv' in out.source"),
        ("%yax export model.json", "'Conv' in out.read_text()"),
        ("%yax source //Conv", "'conv' in out.text"),
        ("%yax nan", "out is None"),
        ("%yax profile;", "'Conv' in set(out.type)"),
        ("%yax diff mox", "not out.empty"),
    ],
)
def test_every_command_follows_and_names_its_call(book, command, is_new):
    book.run(REBUILD, f"out = {command}")
    assert book.printed.stdout.startswith(f"About `{CALL}`. Traced again: `model` and `variables` changed.\n")
    assert book.run(is_new)
    book.run("getattr(out, 'close', int)()")


def test_a_cell_edits_the_trained_weights(book):
    out = book.run(TRAIN, "%%yax\n//Dense -> lora(2)")
    assert "Looked again: `variables` changed." in book.printed.stdout
    assert f"About `{CALL}`" in repr(out)
    np.testing.assert_allclose(out.output, book.run(CALL), rtol=1e-5)


def test_a_module_without_weights_is_not_initialised_again(bare):
    bare.run(SETUP, "%yax trace model(x)", "x = x + 1; runs.clear()", "%yax query //Dense")
    assert bare["runs"] == []
    assert list(bare.run("model = Net()", "%yax query //Dense").features) == [4, 10]


def test_an_input_too_large_to_compare_is_taken_anew(bare):
    call = "model.apply(variables, data[:2] * 2)"
    bare.run("data = np.zeros((2**23, 3), 'float32')", f"%yax trace {call}", "data[1] = 5")
    assert_answers_about(bare, call)


def test_a_data_frame_is_followed(bare):
    call = "model.apply(variables, frame.to_numpy() * 2)"
    bare.run("import pandas; frame = pandas.DataFrame(x)", f"%yax trace {call}", "frame.iloc[0, 0] = 9")
    assert "`frame` changed" in assert_answers_about(bare, call)[0]
    assert "again" not in assert_answers_about(bare, call)[0]


def test_a_cell_names_its_call_once(book):
    book.run("for _ in range(3):\n    %yax query //Dense")
    assert book.printed.stdout == f"About `{CALL}`.\n"


def test_local_names_are_followed(bare):
    bare.run("def go(y):\n    %yax trace jnp.abs(y)\n    y = y + 9\n    rows = %yax stats /*\n    return rows")
    assert list(bare.run("go(x)")["mean"]) == pytest.approx([9])


@pytest.mark.parametrize("draw", ["next(batches)", "queue.pop(0)", "loader.draw()", "jnp.add(next(batches), zero)"])
def test_a_batch_is_drawn_once(bare, draw):
    bare.run("""
class Loader:
    def __init__(self): self.position = 0
    def draw(self):
        self.position += 1
        return x + self.position - 1
queue, batches, loader, zero = [x + i for i in range(4)], (x + i for i in range(4)), Loader(), 0
""")
    bare.run(f"%yax trace model.apply(variables, {draw})", f"{draw}; zero = 0.0; model = Net(jnp.tanh); {TRAIN}")
    assert_answers_about(bare, CALL)
    np.testing.assert_allclose(bare.run(draw), bare["x"] + 2)


def test_a_new_iterator_is_drawn_from(bare):
    bare.run("batches = iter([x])", "%yax trace model.apply(variables, next(batches))", "batches = iter([x + 1])")
    assert "`batches` changed" in assert_answers_about(bare, "model.apply(variables, x + 1)")[0]
    bare.run("batches = iter([])")
    assert "StopIteration" in bare.refusal("%yax nan")


def test_an_iterator_that_was_used_up_is_made_again(bare):
    call = "jnp.abs(sum(map(abs, [x]), k))"
    bare.run("k = 1", f"%yax trace {call}", "k = 2")
    assert_answers_about(bare, call)


@pytest.mark.parametrize(("change", "cause"), [("del x", "NameError"), ("x = x[:, :2]", "ScopeParamShapeError")])
def test_a_call_that_no_longer_works_is_named_until_it_does(book, change, cause):
    book.run("kept = x", change)
    for cell in ("%yax query //Dense", "%%yax\n//relu -> nn.gelu"):
        message = book.refusal(cell)
        assert f"`{CALL}`" in message and cause in message
    book.run("x = kept + 1")
    assert_answers_about(book, CALL)


@pytest.mark.parametrize("call", ["other.apply(variables, x)", "model.apply(variables, x", "model.apply({}, x)"])
def test_after_a_failed_trace_no_other_model_answers(book, call):
    assert not book.execute(f"%yax trace {call}").success
    assert f"`%yax trace {call}` failed" in book.refusal("%yax query //Dense")
    assert_answers_about(book, CALL, "-m mox")


@pytest.mark.parametrize("name", ["mox", "edited"])
@pytest.mark.parametrize("way", ["-m", "use"])
@prints_warnings
def test_a_named_mox_stays_and_takes_the_arguments_of_now_while_they_fit(book, name, way):
    book.run("import yax_nb as yax", "edited = yax.sub('//Dense', yax.lora(2), mox)")
    option = f"-m {name}" if way == "-m" else ""
    book.run(f"%yax use {name}" if way == "use" else "", TRAIN)
    assert "Looked again: `variables` changed." in assert_answers_about(book, CALL, option)[0]
    book.run(f"trained = {CALL}", REBUILD, "%yax query //Dense")
    printed, _ = assert_answers_about(book, "trained", option)
    assert "It keeps its earlier arguments, since `model` and `variables` changed" in printed
    assert book.run(f"%yax query {option} count(//Dense)") == 2


def test_a_named_mox_is_not_run_with_other_settings(bare):
    bare.run(SETUP, "def f(config, y): return y + config.shift", "mox = %yax trace f(config, x)", "config.shift = 2.0")
    assert "changed in place" in bare.refusal("%yax stats -m mox /*")


def test_a_result_keeps_its_own_weights_and_says_so(book):
    book.run("%%yax -o tuned --no-run\n//Dense -> lora(2)", "tuned.weights['params']['head']['bias'] += 1")
    own = "tuned.mox(tuned.weights, x)"
    assert assert_answers_about(book, own, "-m tuned")[0] == f"About `tuned`, an edit of `{CALL}`, on `tuned.args`.\n"
    out = book.run(TRAIN, "%%yax -m tuned\n//relu -> nn.gelu")
    assert "`variables` changed after `tuned` was made" in book.printed.stderr
    np.testing.assert_allclose(out.baseline, book.run(own), rtol=1e-5)

    book.run("weights = tuned.weights", "%yax trace tuned.mox(weights, x)")
    out = book.run("weights = jax.tree.map(jnp.cos, weights)", "%%yax\n//relu -> nn.gelu")
    np.testing.assert_allclose(out.baseline, book.run("tuned.mox(weights, x)"), rtol=1e-5)


def test_use_says_when_its_name_has_gone_to_another(book):
    book.run("%yax use mox", "import yax_nb; mox = yax_nb.make_mox(jnp.sin)(x)")
    assert book.run("%yax query count(//Dense)") == 2
    assert "still the earlier `mox`" in book.printed.stderr


def test_completion_calls_nothing_and_offers_nothing_outdated(bare):
    typed = "%yax query //Inn"
    bare.run(SETUP, "batches = iter([x])", "%yax trace model.apply(variables, next(batches))")
    bare.run(TRAIN, "runs.clear()")
    assert bare.complete(typed) == [typed + "er", typed + "er_0"]
    bare.run("model = Net()")
    assert typed + "er" not in bare.complete(typed)
    bare.run("batches = iter([x])")
    bare.complete(typed)
    assert bare["runs"] == [] and len(list(bare["batches"])) == 1
