"""`source`, and lambdas as attribute values."""

import ast
import dataclasses
import functools
import importlib.util
import inspect
import subprocess
import sys
import textwrap

import flax.linen as nn
import jax
import lxml.html
import pytest
from support.query_models import Block, ResBlock, holding, net, resblock

import yax_nb as yax
from yax_nb._tree.definitions import lambda_text


def load(tmp_path, code, encoding="utf-8"):
    path = tmp_path / "sample.py"
    path.write_bytes(code.encode(encoding))
    spec = importlib.util.spec_from_file_location("sample", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.partial(jax.jit, static_argnums=1)
@jax.checkpoint
def decorated(x, power):
    return x**power


@dataclasses.dataclass
class Scale:
    factor: float

    def __call__(self, x):
        return x * self.factor

    @property
    def half(self):
        return self.factor / 2

    @classmethod
    def unit(cls):
        return cls(1.0)


@dataclasses.dataclass
class Settings:
    width: int = 1


def nested():
    def inner():
        return 1

    return inner


@pytest.mark.parametrize(
    ("target", "plain"),
    [
        (nested, nested),
        (nested(), nested()),
        (decorated, inspect.unwrap(decorated)),
        (functools.partial(functools.partial(decorated, 1), power=2), inspect.unwrap(decorated)),
        (Scale, Scale),
        (Scale(2.0), Scale),
        (Scale(2.0).__call__, Scale.__call__),
        (Scale.half, Scale.half.fget),
        (Scale.unit, Scale.unit),
        (Settings, Settings),
        (Block, Block),
        (Block(3), Block),
        (nn.scan(nn.remat(Block)), Block),
        (Block(3).project, inspect.unwrap(Block.project)),
        (nn.Dense, nn.Dense),
        (jax.nn.relu, inspect.unwrap(jax.nn.relu)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_agrees_with_inspect(target, plain):
    found = yax.source(target)
    lines, line = inspect.getsourcelines(plain)
    assert found.text == textwrap.dedent("".join(lines)).rstrip("\n")
    assert (found.file, found.line, found.tree.name) == (inspect.getfile(plain), line, plain.__name__)


def test_the_right_lambda_among_several(tmp_path):
    texts = [
        "lambda x: x + 1",
        "lambda x: x + 2",
        "lambda: 'é'",
        "lambda y: lambda z: y",
        "lambda a=lambda: 0: a",
    ]
    texts += [
        "lambda: 1 / 3",
        "lambda _: 1 / 3",
        "lambda: None",
        "lambda: (yield)",
        "lambda *a: [b for b in a]",
        "lambda x: x if x else -x",
    ]
    fns = load(tmp_path, f"fns = ['ü', {', '.join(texts)}]\n").fns[1:]
    assert [yax.source(fn).text for fn in fns] == texts
    assert yax.source(fns[3](0)).text == "lambda z: y"
    assert yax.source(fns[4]()).text == "lambda: 0"
    assert isinstance(yax.source(fns[0]).tree, ast.Lambda)


def test_a_lambda_reads_as_its_source_in_attributes():
    spread = [
        lambda x: x  # a comment
        + len("many lines")
    ]  # fmt: skip
    mox = holding(lambda x: x * 2, jax.jit(lambda x: x * 3), *spread, eval("lambda: 1"))
    expected = ("lambda x: x * 2", "lambda x: x * 3", "lambda x: x + len('many lines')", "<lambda>")
    assert yax.query("//Holder/@value", mox) == expected
    assert lambda_text(len) == "<lambda>"


def test_two_classes_of_one_name(tmp_path):
    one = "class A:\n    def f(self):\n        return {}\n"
    module = load(tmp_path, one.format(1) + "old = A\n" + one.format(2))
    assert [yax.source(cls).line for cls in (module.old, module.A)] == [1, 5]


def test_other_encodings_line_ends_and_text_at_the_margin(tmp_path):
    code = "# coding: latin-1\r\n\x0c\r\nif 1:\r\n\tdef f():\r\n# margin\r\n\t\treturn 'é'\r\n"
    assert yax.source(load(tmp_path, code, "latin-1").f).text == "def f():\n# margin\n\treturn 'é'"


def test_nodes():
    block, add = yax.query("//ResBlock | //ResBlock/add", resblock())
    assert yax.source(block) == yax.source(ResBlock.__call__)
    assert yax.source(block.children[0]) == yax.source(nn.Dense.__call__)
    assert yax.source(yax.query("//relu", net())[0]).tree.name == "relu"
    found = yax.source(add)
    assert found.text == yax.source(block).text
    assert found.text.split("\n")[found.marked - found.line] == "    return x + nn.Dense(10)(x)"
    assert [line for line in repr(found).split("\n") if line.startswith(">")] == [
        f">{found.marked:5}     return x + nn.Dense(10)(x)"
    ]
    assert "return x + nn.Dense" in lxml.html.fromstring(found._repr_html_()).find(".//mark").text_content()


def test_tokens_cover_the_text_and_html_keeps_it_text(tmp_path):
    code = 'def f():\n    """<script>alert(1)</script>\n    &amp;"""\n\n    return 1  # </pre>'
    found = yax.source(load(tmp_path, code).f)
    assert "".join(code[start : start + length] for _, start, length in found.tokens) == code
    assert found.tokens[0] == ("Keyword", 0, 3)
    page = lxml.html.fromstring(found._repr_html_())
    assert {element.tag for element in page.iter()} == {"div", "pre", "span"}
    assert [line[3:] for line in page.find("pre").text_content().split("\n")] == code.split("\n")


@pytest.mark.parametrize("target", [len, int, eval("lambda: 1"), type("Made", (), {})])
def test_no_source(target):
    with pytest.raises(yax.YaxError, match="There is no source for"):
        yax.source(target)


def test_a_file_that_has_changed_since(tmp_path):
    module = load(tmp_path, "def f():\n    return 1\n")
    (tmp_path / "sample.py").write_text("def other():\n    return 1\n")
    with pytest.raises(yax.YaxError, match="has changed since"):
        yax.source(module.f)


def test_a_query_result_is_not_a_node():
    with pytest.raises(yax.YaxError, match="pick one"):
        yax.source(yax.query("//Dense", net()))


NOTEBOOK = r"""
import sys
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), ipython_dir=sys.argv[1])
model = "class Model(nn.Module):\n    @nn.compact\n    def __call__(self, x):\n        return x * %d"
for cell in [
    "import flax.linen as nn, jax.numpy as jnp, yax_nb as yax",
    "%time 1\n" + model % 1 + "\nOld = Model\npair = lambda: 1, lambda: 2\nclass Bare:\n    a = 1",
    model % 2 + "\nclass Bare:\n    a = 2",
    f"assert (yax.source(Old).text, yax.source(Model).text) == {(model % 1, model % 2)!r}",
    "assert yax.source(pair[1]).text == 'lambda: 2' and yax.source(Bare).text.endswith('a = 2')",
    "mox = yax.make_mox(Old().apply)({}, jnp.ones(2))",
    "assert [yax.source(node).line for node in yax.query('//Model | //mul', mox)] == [3, 3]",
]:
    shell.run_cell(cell, store_history=True).raise_error()
"""


def test_notebook_cells(tmp_path):
    result = subprocess.run([sys.executable, "-c", NOTEBOOK, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
