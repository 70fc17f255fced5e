"""Runs the Python blocks of the README and of each page of the manual, as a reader would in a notebook.

Each page gets a process of its own, since an example may set up devices or a mesh.
To try one page: `python tests/test_docs.py docs/guide/tour.md`.
"""

import multiprocessing
import re
import sys
import tempfile
import textwrap
import warnings
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = [
    *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "notebooks/README.md")),
    *sorted(ROOT.glob("docs/**/*.md")),
]
FENCE = re.compile(r"^ *(?P<fence>`{3,})(?P<language>.*)\n(?P<code>(?:.*\n)*?) *(?P=fence) *$", re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|(?:src|srcset|href)=\"([^\"]+)")


def python_blocks(text):
    return [
        (text.count("\n", 0, block.start()) + 1, textwrap.dedent(block["code"]))
        for block in FENCE.finditer(text)
        if block["language"].strip() == "python"
    ]


def id_of(page):
    """CI picks the tests that need `flax.nnx` by their ids."""
    needs_nnx = any("nnx" in code for _, code in python_blocks(page.read_text(encoding="utf-8")))
    return page.relative_to(ROOT).as_posix() + "-nnx" * needs_nnx


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def run_page(page):
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    class Shell(InteractiveShell):
        # A repr that raises prints a traceback, but the cell still counts as a success.
        showed_traceback = False

        def showtraceback(self, *args, **kwargs):
            self.showed_traceback = True
            super().showtraceback(*args, **kwargs)

    blocks = python_blocks(page.read_text(encoding="utf-8"))
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        config = Config(HistoryManager={"enabled": False})
        shell = Shell.instance(config=config, ipython_dir=folder, colors="nocolor")
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="ipywidgets")  # as in pyproject.toml
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="transformers")  # its own, on JAX
        warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
        for line, code in blocks:
            if not shell.run_cell(code, store_history=True).success or shell.showed_traceback:
                sys.exit(f"{page.name}:{line}: this block failed:\n{code}")


def run_into(log, page):
    with log.open("w", encoding="utf-8") as stream, redirect_stdout(stream), redirect_stderr(stream):
        try:
            run_page(page)
        except SystemExit as failure:
            print(failure)
            sys.exit(1)


def run_in_process_of_its_own(page, folder):
    """Returns the exit code and the output. The process is forked from one that has only imported the libraries."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["IPython", "anywidget", "flax.linen", "optax", "pandas", "pytest", "yax_nb"])
    process = context.Process(target=run_into, args=(folder / "log", page))
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode, (folder / "log").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page.read_text(encoding="utf-8"))], ids=id_of)
def test_examples_run(page, tmp_path):
    code, output = run_in_process_of_its_own(page, tmp_path)
    assert code == 0, output[-6000:]


@pytest.mark.parametrize("page", PAGES, ids=id_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    targets = [markdown or html for markdown, html in LINK.findall(prose)]
    assert [target for target in targets if ":" not in target and not leads_somewhere(target, page)] == []


@pytest.mark.parametrize("bad", ["x + y", "type('Broken', (), {'_repr_html_': lambda self: 1 / 0})()"])
def test_a_broken_example_fails_at_its_line(bad, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\n%time x = 1\n```\n```text\nprose\n```\n```python\nx\n```\n```python\n{bad}\n```\n")
    code, output = run_in_process_of_its_own(page, tmp_path)
    assert code == 1 and "page.md:10: this block failed" in output


if __name__ == "__main__":
    run_page(Path(sys.argv[1]).resolve())
