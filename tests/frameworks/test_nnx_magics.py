"""The magics on an NNX model."""

import jax
import numpy as np
import pytest
from flax import nnx
from support.checks import assert_close

import yax_nb as yax

NNX_MODEL = """
from flax import nnx

class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.norm = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(nnx.relu(self.norm(self.linear(x))))

net = Stateful(nnx.Rngs(0))
"""
TRAIN = """
import optax

@nnx.jit
def step(net, optimizer):
    optimizer.update(net, nnx.grad(lambda net: net(x).sum())(net))

step(net, nnx.Optimizer(net, optax.sgd(0.1), wrt=nnx.Param))
"""


def test_an_nnx_model_is_never_changed(bare):
    def state():
        leaves = jax.tree.leaves(bare["nnx"].state(bare["net"]))
        return [np.array(jax.random.key_data(x) if "key" in str(x.dtype) else x).tolist() for x in leaves]

    bare.run(NNX_MODEL)
    before = state()
    out = bare.run("%yax trace net(x)", "%yax stats //Linear", "%yax nan", "%%yax\n//Linear -> lora(2)")
    assert_close(out.weights(bare["x"]), out.output)
    assert state() == before
    assert_close(out.baseline, bare["net"](bare["x"]))
    assert state() != before


@pytest.mark.parametrize(
    "cell",
    [
        "%%yax net(x)\n//Linear -> nnx.Linear(3, 4, rngs=nnx.Rngs(1))",
        "%%yax (lambda net, rngs: net(x + rngs.normal(x.shape)))(net, nnx.Rngs(1))\n//Linear -> lora(2)",
    ],
    ids=["a new module", "with rngs"],
)
def test_code_runs_as_printed(bare, cell):
    out = bare.run(NNX_MODEL, cell)
    exec(out.code, names := dict(bare.names))
    assert_close(names["output"], out.output)


def test_a_cell_edits_the_model_as_it_is_now(bare):
    bare.run(NNX_MODEL, "%yax trace net(x)", "net.norm = nnx.Linear(4, 50, rngs=nnx.Rngs(1))")
    out = bare.run("%%yax -o first --no-run\n//Linear[1] -> lora(2)", "%%yax -m first\n//Linear[2] -> lora(2)")
    assert bare["first"].report.before.num_params == 16 + 250
    assert out.report.after.num_params == 16 + 250 + 2 * (3 + 4) + 2 * (4 + 50)
    assert_close(out.output, bare["net"](bare["x"]))


@pytest.mark.parametrize("call", ["net(x)", "(lambda net, x: net(x))(net, x)"])
def test_training_needs_no_trace_and_a_new_mode_gets_one(bare, call):
    def look(option=""):
        bare["runs"].clear()
        bare.run(f"rows = %yax stats {option} /*")
        return bare["rows"]["mean"][0], bare.printed.stdout + bare.printed.stderr, len(bare["runs"])

    counted = NNX_MODEL.replace("        return self.dropout", "        runs.append(1)\n        return self.dropout")
    bare.run("runs = []", counted, f"mox = %yax trace {call}", TRAIN)
    trained, printed, runs = look()
    assert (printed, runs) == (f"About `{call}`. Looked again: `net` changed.\n", 0)
    assert look() == (trained, f"About `{call}`.\n", 0)
    assert trained == pytest.approx(bare.run("float(nnx.clone(net)(x).mean())"), rel=1e-4)

    for change in (
        "net.eval()",
        "net.norm = nnx.Linear(4, 5, rngs=nnx.Rngs(1))",
        "Stateful.__call__ = lambda _, x: x + 1",
    ):
        bare.run(change)
        mean, printed, _ = look()
        assert "Traced again: `net` changed" in printed
        assert mean == pytest.approx(bare.run("float(net(x).mean())"), rel=1e-4)
    mean, printed, _ = look("-m mox")
    assert mean == trained and "keeps its earlier arguments" in printed


def test_a_key_is_drawn_once(bare):
    bare.run(NNX_MODEL, "rngs = nnx.Rngs(0)", "%yax trace net(jax.random.normal(rngs(), x.shape))")
    bare.run("rngs(); net.eval()", "%yax nan", "%yax nan")
    assert bare["rngs"].default.count[...] == 2


def test_a_step_that_returns_nothing_is_not_called_identical(bare):
    out = bare.run(NNX_MODEL, "def step(net): net(x)", "%%yax step(net)\n//relu -> jnp.tanh")
    assert "not compared: the function returns no array" in repr(out)


@pytest.mark.parametrize("resize", [False, True])
@pytest.mark.parametrize("place", [lambda head: head, yax.before], ids=["in place", "before"])
def test_a_head_with_the_wrong_input_size_is_named(resize, place):
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=nnx.Rngs(0)), nnx.Linear(4, 2, rngs=nnx.Rngs(1)))
    mox = yax.make_mox(model)(np.ones((1, 3), "float32"))
    with pytest.raises(yax.EditError, match=r"At layers/1, the new Linear\(in_features=7.*given, float32\[1,4\]"):
        yax.sub("(//Linear)[2]", place(nnx.Linear(7, 5, rngs=nnx.Rngs(2))), mox, resize=resize)


def test_compare_gives_both_models_the_same_random_state(bare):
    bare.run(
        "from flax import nnx\nrngs = nnx.Rngs(0)",
        "noisy = nnx.Sequential(nnx.Linear(3, 64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))",
        "%%yax --no-run -o small noisy(x)\nLinear -> quantize(8)",
        "noisy(x)",
    )
    assert 0 < bare.run("%yax compare").error.max() < 0.05
    bare.run("small.weights.eval()")
    assert "settings have changed" in str(bare.execute("%yax compare").error_in_exec)
