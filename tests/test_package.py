"""The shape of the package: what it exports, what it imports, and in which direction."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import yax_nb as yax

PACKAGE = Path(yax.__file__).parent
LAYERS = ["_errors", "_interpreter", "_tree", "_query", "_trace", "_edit", "_analyse", "_views", "_magics"]


def imports():
    for path in PACKAGE.glob("_*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom | ast.Import):
                start = [node.module] if isinstance(node, ast.ImportFrom) else []
                for alias in node.names:
                    yield path.relative_to(PACKAGE), ".".join([*start, alias.name]).split(".")


def test_imports_point_one_way():
    downward = {
        (path.as_posix(), name[1])
        for path, name in imports()
        if name[0] == "yax_nb" and set(name[1:2]) & set(LAYERS) and LAYERS.index(name[1]) > LAYERS.index(path.parts[0])
    }
    assert downward == {("_tree/nodes.py", "_views")}
    assert not {name[0] for path, name in imports() if path.parts[0] == "_tree"} & {
        "flax",
        "pandas",
        "IPython",
    }


def test_no_import_cycle_hides_in_a_function():
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        statements = ast.parse(path.read_text(encoding="utf-8")).body
        run = (part for part in statements if not isinstance(part, ast.If))  # not `if TYPE_CHECKING:`
        for node in (node for part in run for node in ast.walk(part)):
            if isinstance(node, ast.ImportFrom):
                graph[name] |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                graph[name] |= {f"{alias.name}.__init__" for alias in node.names}
    graph["yax_nb._tree.nodes"].remove("yax_nb._views.html")
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= paths.keys()


def test_nothing_private_is_imported_from_jax_or_flax():
    used = [name for _, name in imports() if name[0] in ("jax", "flax", "jaxlib")]
    assert used and not [name for name in used if any(part.startswith("_") for part in name)]


def test_every_export_is_listed_and_documented():
    assert sorted(name for name in vars(yax) if not name.startswith("_")) == sorted(yax.__all__)
    manual = (PACKAGE.parent / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in yax.__all__ if f"`{name}" not in manual and "ipython" not in name] == []


def test_heavy_libraries_load_on_first_use():
    heavy = "pandas lxml IPython anywidget ipywidgets graphviz pygraphviz flax.nnx tqdm executing psutil"
    code = (
        "import sys, flax.linen; before = set(sys.modules); import yax_nb;"
        f"print([name for name in {heavy.split()} if name in set(sys.modules) - before])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
