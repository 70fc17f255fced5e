"""Each row of the README's first table, typed as printed on the model that it names. Times are left to benchmarks/."""

import jax
import pytest

from benchmarks import readme


@pytest.fixture(autouse=True)
def optimised():
    """The figures are of what XLA plans by default."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.mark.parametrize("row", list(readme.rows()), ids=lambda row: row.model)
def test_a_row_gives_its_figures(row):
    cell = readme.Cell(row)
    assert cell.tuned.mox.edits
    printed = {clause: figure for clause, figure in row.figures.items() if clause not in readme.TIMES}
    measured = {
        clause: f"{readme.EXACT[clause](cell):.{len(figure.partition('.')[2])}f}" for clause, figure in printed.items()
    }
    assert measured == printed
