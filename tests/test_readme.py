"""What the README's first screen promises. Its figures are measured by `make interop-readme` and in benchmarks/."""

import re
import tomllib

import pandas as pd
from test_docs import ROOT, python_blocks

README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_each_row_of_the_table_has_its_model_and_each_figure_its_measure():
    from benchmarks import readme

    rows = list(readme.rows())
    assert [row.model for row in rows] == list(readme.MODELS)
    assert {clause for row in rows for clause in row.figures} == {*readme.EXACT, *readme.TIMES}


def test_the_first_cell_shows_its_query(bare):
    (_, cell), *_ = python_blocks(README)
    shown = bare.run(cell)
    assert isinstance(shown, pd.DataFrame)
    assert list(shown["path"]) == ["layers_2"]


def test_the_versions_of_jax_are_those_that_pip_accepts():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    [(oldest, newest)] = re.findall(r"keeps it \((\S+) to (\S+)\)", README)
    series, _, patch = newest.rpartition(".")
    assert {f"jax>={oldest}", f"jax<{series}.{int(patch) + 1}"} <= set(required)
