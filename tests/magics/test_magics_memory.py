"""`%yax memory`, and what the report of `%%yax` says of bytes, errors, compiling and the gradient."""

import re

import numpy as np
import pytest
from support.checks import needs_cpu_remat

from yax_nb._magics.cell import comparison

DEEP = """
class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + nn.Dense(4)(jnp.sin(nn.Dense(256)(x)))

deep, batch = nn.Sequential([Block() for _ in range(6)]), np.ones((256, 4), "float32")
weights = jax.tree.map(lambda w: np.full(w.shape, 0.01, "float32"), jax.eval_shape(deep.init, jax.random.key(0), batch))
"""


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(comparison, "MAX_ROUNDS", 3)


def test_memory_needs_no_weights(bare):
    table = bare.run("%yax trace model(x)", "%yax memory")
    assert (table.param_bytes.sum(), table.saved_bytes.sum()) == (66 * 4, 2 * 4 * (4 + 1))  # a relu's output and mask
    assert "264 B of weights, and 40 B saved for the backward pass." in bare.printed.stdout
    assert bare.run("%yax memory --grads=(lambda out: jnp.sin(out).sum())").saved_bytes.sum() == 40 + 2 * 10 * 4
    assert "saved_bytes" not in bare.run("%yax memory --grads=False")


def test_bytes_relative_error_and_compile_time(book):
    out = book.run("%%yax\n//relu -> jnp.tanh\n//Dense -> lora(1)")
    report, text = out.report, repr(out)
    assert (report.before.weight_bytes, report.after.weight_bytes) == (66 * 4, (66 + 7 + 14) * 4)
    assert report.difference.relative == pytest.approx(
        np.linalg.norm(out.output - out.baseline) / np.linalg.norm(out.baseline), 1e-4
    )
    assert report.after.compile_time > 0 and report.after.gradient is None
    assert re.search(r"\nweight bytes +264 B +348 B +\+32%\n", text)
    assert f"relative error {report.difference.relative:.2g}\n" in text
    assert "\ncompile time " in text and "gradient" not in text


@pytest.mark.parametrize(("recipe", "is_packed"), [("nf4()", True), ("quantize(4)", True), ("quantize(8)", False)])
def test_the_report_says_why_packing_lowers_the_parameters(bare, recipe, is_packed):
    out = bare.run(DEEP, f"%%yax --no-run deep(batch)\n//Dense[@features=4] -> {recipe}")
    assert (out.report.after.num_params < out.report.before.num_params) == is_packed
    assert ("count as one parameter" in repr(out)) == is_packed


@pytest.mark.parametrize(
    ("baseline", "output", "expected"),
    [
        ([[3.0], [4.0, np.inf]], [[3.0], [5.0, 1.0]], 0.2),
        ([[3e30, 4e30]], [[3e30, 5e30]], 0.2),
        ([[1.0], [7]], [[1.0], [8]], 0),
        ([[0.0]], [[1.0]], None),
    ],
)
def test_the_relative_error_is_over_all_finite_floats(baseline, output, expected):
    trees = ([np.array(each) for each in tree] for tree in (baseline, output))
    assert comparison.compare(*trees).relative == pytest.approx(expected)


def test_the_gradient_is_measured_on_request(bare):
    out = bare.run(DEEP, "%%yax --grads deep.apply(weights, batch)\n//Block -> roll()\n//Block -> remat()")
    before, after = out.report.before, out.report.after
    assert before.gradient.peak_memory > 5 * 256 * 256 * 4 > after.gradient.peak_memory  # hidden values
    assert after.gradient.time > 0 and after.gradient.compile_time > 0
    assert out.report.difference.relative < 1e-5
    assert re.search(r"\ngradient's peak memory .* -\d+%\n", repr(out))


def test_mistakes_with_grads(book):
    rule = "\n//relu -> jnp.tanh"
    assert "must return one real scalar" in book.refusal("%%yax --grads=jnp.sin" + rule)
    assert "`--grads=loss`" in book.refusal("%%yax --grads loss" + rule)
    assert "`%yax memory" in book.refusal("%%yax --grads --no-run" + rule)
    assert "float result" in book.refusal("%%yax --grads (lambda v: model.apply(v, x).argmax())(variables)" + rule)
    assert "of its own" in book.refusal("%%yax --grads jax.grad(lambda v: model.apply(v, x).sum())(variables)" + rule)


@needs_cpu_remat
def test_fit_prints_a_cell_that_makes_its_edits_and_memory_names_them(book):
    rows = book.run(DEEP, "%yax trace deep.apply(weights, batch)", "%yax memory --peak")
    assert "`//Block -> remat()` would lower that" in book.printed.stdout and "XLA plans" in book.printed.stdout
    book.run(f"budget = {rows.attrs['needed_bytes'] * 0.8}", "small = %yax fit $budget")
    plan, cell = book.printed.stdout.split("%%yax")
    assert re.search(r"unedited\n.* \+ `remat` on \d blocks?\n", plan)
    assert book.run(f"%%yax{cell}").mox.edits == book["small"].edits
    book.run("%yax fit 1 GiB")
    assert "It fits as it is." in book.printed.stdout
    assert "one of H100" in book.refusal("%yax fit --device V100")


def test_collectives_names_the_largest(book):
    book.run("%yax collectives")
    assert "moves nothing between devices" in book.printed.stdout
    book.run("split = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ('data',)), jax.P('data'))")
    book.run("%yax trace model.apply(variables, jax.device_put(x, split))", "%yax collectives --grads")
    assert re.search(r"The most is the all-reduce of \d+ B in \w+, along data", book.printed.stdout)
