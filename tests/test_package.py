"""The shape of the package: what it exports, what it imports, and in which direction."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import yax_nb as yax

PACKAGE = Path(yax.__file__).parent
ORDER = "errors tree query jaxpr frameworks trace edit kernels weights rewrites recipes files analyse views magics"
LAYERS = [f"_{name}" for name in ORDER.split()]
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(module):
    """Dotted names, wherever the import stands: in a function or under `TYPE_CHECKING` too."""
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def own_imports(module):
    names = (name for name in imported_by(module) if name.startswith("yax_nb"))
    return {name if name in FILES else name.rpartition(".")[0] for name in names}


def test_imports_point_one_way():
    def layer(module):
        return LAYERS.index(module.split(".")[1]) if "." in module else len(LAYERS)

    assert not [(module, other) for module in FILES for other in own_imports(module) if layer(other) > layer(module)]


def test_no_import_goes_round_in_a_circle():
    graph = {module: own_imports(module) for module in FILES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == FILES.keys()


def test_only_the_frameworks_package_names_a_framework():
    names = re.compile(r"(?<![a-z])(flax|linen|nnx|equinox|eqx)(?![a-z])", re.IGNORECASE)
    outside = [module for module in FILES if not module.startswith("yax_nb._frameworks")]
    assert not [module for module in outside if names.search(FILES[module].read_text(encoding="utf-8"))]


def test_each_folder_says_what_it_is_for():
    assert all(ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) for path in PACKAGE.rglob("__init__.py"))


def test_each_class_has_a_name_of_its_own():
    homes = defaultdict(list)
    for module, path in sorted(FILES.items()):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module.removeprefix("yax_nb."))
    # Users see these two names in their models and trees, so each framework has a class of that name.
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {
        "Arrays": ["_frameworks.equinox.calls", "_frameworks.nnx.weights"],
        "LoRA": ["_frameworks.equinox", "_frameworks.nnx.weights", "_recipes.lora.adapted"],
    }


def test_nothing_private_is_imported_from_jax_or_a_framework():
    used = [name for module in FILES for name in imported_by(module) if name.startswith(("jax", "flax", "equinox"))]
    assert used and not [name for name in used if "._" in name]


def test_every_export_is_listed_and_documented():
    assert sorted(name for name in vars(yax) if not name.startswith("_")) == sorted(yax.__all__)
    manual = (PACKAGE.parent / "docs" / "reference" / "api.md").read_text(encoding="utf-8")
    assert [name for name in yax.__all__ if f"`{name}" not in manual and "ipython" not in name] == []


def test_heavy_libraries_load_on_first_use():
    heavy = "pandas lxml IPython anywidget ipywidgets graphviz pygraphviz flax.nnx equinox tqdm executing psutil"
    code = (
        "import sys, jax, flax.linen as nn; before = set(sys.modules); import yax_nb;"
        "yax_nb.make_mox(nn.Dense(2))(jax.numpy.ones(2));"
        f"print([name for name in {heavy.split()} if name in set(sys.modules) - before])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
