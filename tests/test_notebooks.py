"""Quick checks of the notebooks as committed. `make notebooks` executes them."""

import json
import re
from pathlib import Path

import nbformat
import pytest

import yax_nb

FOLDER = Path(__file__).resolve().parent.parent / "notebooks"
each_notebook = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)


def code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def test_the_quickstart_exports_the_picture_that_make_announces():
    assert any("model.svg" in cell.source for cell in code_cells(FOLDER / "quickstart.ipynb"))


@each_notebook
def test_opens_with_the_default_kernel(path):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    nbformat.validate(notebook)
    assert notebook["metadata"]["kernelspec"]["name"] == "python3"


@each_notebook
def test_uses_only_public_names(path):
    code = "\n".join(cell.source for cell in code_cells(path))
    names = re.findall(r"(?<![\w%/.])yax(?:_nb)?\.(\w+)", code)
    assert [name for name in names if name.startswith("_") or not hasattr(yax_nb, name)] == []


@each_notebook
def test_saved_outputs_hold_no_error_and_no_local_path(path):
    for cell in code_cells(path):
        if "raises-exception" not in cell.metadata.get("tags", ()):
            assert "error" not in [output.output_type for output in cell.outputs], cell.source
        assert re.findall(r"/(?:home|root|tmp|Users|work)/[\w./-]*", json.dumps(cell.outputs)) == []
