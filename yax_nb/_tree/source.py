"""`source`: the code behind a node or a callable."""

import ast
import functools
import html
import inspect
import linecache
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from yax_nb._errors import YaxError
from yax_nb._tree.attributes import MAX_REPR
from yax_nb._tree.nodes import Expr

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CONSTANT_PARTS = (ast.Constant, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Load)
# JupyterLab's editor colours follow its theme. The fallbacks read on both white and black.
_COLOURS = {
    "Keyword": ("keyword", "#2e9440"),
    "Operator.Word": ("keyword", "#2e9440"),
    "Name.Builtin": ("builtin", "#2e9440"),
    "Name.Function": ("def", "#3b7ddd"),
    "Name.Class": ("def", "#3b7ddd"),
    "Name.Decorator": ("meta", "#a95fd6"),
    "Operator": ("operator", "#a95fd6"),
    "Literal.String": ("string", "#d0524a"),
    "Literal.Number": ("number", "#b5711c"),
    "Comment": ("comment", "#6f8a8a"),
}


class Token(NamedTuple):
    kind: str  # as Pygments names it: `Keyword`, `Name.Function`, `Literal.String.Double`
    start: int
    length: int


@dataclass(frozen=True, repr=False)
class Source:
    """A piece of Python. `tree` keeps the line numbers of `file`."""

    text: str
    file: str
    line: int
    tree: ast.AST = field(compare=False)
    marked: int | None = None  # the line of `file` that made the node

    @functools.cached_property
    def tokens(self) -> tuple[Token, ...]:
        """Pieces that cover `text` exactly, in order."""
        from pygments.lexers.python import PythonLexer

        pieces = PythonLexer().get_tokens_unprocessed(self.text + "\n")
        tokens = (Token(".".join(kind), at, min(len(text), len(self.text) - at)) for at, kind, text in pieces)
        return tuple(token for token in tokens if token.length > 0)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        lines = enumerate(self.text.split("\n"), self.line)
        body = (f"{'>' if number == self.marked else ' '}{number:5} {line}".rstrip() for number, line in lines)
        return "\n".join([f"{self.file}:{self.line}", *body])

    def _repr_html_(self) -> str:
        place = html.escape(f"{self.file}:{self.line}")
        return f'<div><div style="opacity:.7;font-size:.9em">{place}</div>{highlighted(self)}</div>'


def highlighted(code: Source) -> str:
    """A `<pre>` with line numbers and inline styles only, for light and dark pages."""
    lines = [""]
    for kind, start, length in code.tokens:
        colour = next((value for name, value in _COLOURS.items() if kind.startswith(name)), None)
        for index, piece in enumerate(html.escape(code.text[start : start + length]).split("\n")):
            if index:
                lines.append("")
            if piece and colour:
                style = f"color:var(--jp-mirror-editor-{colour[0]}-color,{colour[1]})"
                piece = f'<span style="{style}">{piece}</span>'
            lines[-1] += piece
    width, rows = len(str(code.line + len(lines))), []
    for number, line in enumerate(lines, code.line):
        row = f'<span style="opacity:.5;user-select:none">{number:{width}}  </span>{line}'
        mark = '<mark style="background:rgba(255,193,7,.25);color:inherit;padding:0">'
        rows.append(f"{mark}{row}</mark>" if number == code.marked else row)
    style = "margin:0;overflow-x:auto;white-space:pre;line-height:1.35;background:none;color:inherit"
    return f'<pre style="{style}">' + "\n".join(rows) + "</pre>"


def source(node_or_callable: Any) -> Source:
    """As `inspect.getsource`, but also for a node, a partial, a lambda among others and a notebook's class.

    A module's node gives its method, and a primitive gives the function that used it, with that line marked.
    """
    target = node_or_callable
    if isinstance(target, Expr):
        return _of_node(target)
    if not callable(target) and not isinstance(target, property | classmethod | functools.partialmethod):
        raise YaxError(
            f"`source` takes one node, function or class, but this is a {type(target).__name__}. "
            "For a query, pick one of its results: `source(query(xpath, mox)[0])`."
        )
    target = _unwrap(target)
    if inspect.isfunction(target):
        return _of_code(target.__code__, target.__globals__)
    if inspect.isroutine(target):
        raise _missing(getattr(target, "__name__", "this function"))
    return _of_class(target if isinstance(target, type) else type(target))


def lambda_text(fn: Any) -> str:
    """A lambda's source on one line, or `<lambda>` if it has none."""
    try:
        code = _unwrap(fn).__code__
        return _lambda_text(code, code.co_filename)
    except (AttributeError, YaxError):
        return "<lambda>"


@functools.lru_cache(maxsize=1024)
def _lambda_text(code: CodeType, file: str) -> str:  # code objects of different files can be equal
    found = _of_code(code, None)
    if not isinstance(found.tree, ast.Lambda):
        return "<lambda>"
    text = ast.unparse(found.tree) if "\n" in found.text else found.text
    return text if len(text) <= MAX_REPR else text[: MAX_REPR - 1] + "…"


def _missing(name: str) -> YaxError:
    return YaxError(
        f"There is no source for `{name}`: it is built in, was made by `exec` or at a bare prompt, or its "
        "file has changed since. Define it in a file or a notebook cell, and run that again."
    )


def _unwrap(target: Any) -> Any:
    for _ in range(100):  # a wrapper may wrap itself
        if isinstance(target, type):
            break
        if isinstance(target, functools.partial | functools.partialmethod):
            target = target.func
        elif isinstance(target, property):
            target = target.fget
        elif inspect.ismethod(target):
            target = target.__func__
        elif hasattr(target, "__wrapped__"):
            target = target.__wrapped__
        else:
            break
    return target


def _of_node(node: Expr) -> Source:
    if node._function is not None:
        try:
            return source(node._function)
        except YaxError:
            if node.tag == "module_call":
                raise
    if node._location is None:
        raise YaxError(f"No line of your code made {node.xpath}. Try `source(node.parent)`.")
    file, line = node._location
    text, tree = _parsed(file, None, node.xpath)
    around = [each for each in ast.walk(tree) if isinstance(each, ast.stmt) and line in _lines(each)]
    if not around:
        raise _missing(node.xpath)
    functions = [each for each in around if isinstance(each, _FUNCTIONS)]
    return _cut(text, file, (functions or around)[-1], line)


def _parsed(file: str, namespace: dict[str, Any] | None, name: str) -> tuple[str, ast.AST]:
    import executing

    found = executing.Source.for_filename(file, namespace or {})
    if found.tree is None:
        raise _missing(name)
    return found.text, found.tree


def _lines(tree: Any) -> range:
    first = min(each.lineno for each in (tree, *getattr(tree, "decorator_list", ())))
    return range(first, tree.end_lineno + 1)


@functools.lru_cache(maxsize=32)
def _definitions(tree: ast.AST) -> dict[tuple[str, int], list[Any]]:
    """By name and first line, as a code object knows them. Outer ones come first."""
    found: dict[tuple[str, int], list[Any]] = {}
    for each in ast.walk(tree):
        if isinstance(each, (*_FUNCTIONS, ast.Lambda, ast.ClassDef)):
            found.setdefault((getattr(each, "name", "<lambda>"), _lines(each)[0]), []).append(each)
    return found


def _of_code(code: CodeType, namespace: dict[str, Any] | None) -> Source:
    text, tree = _parsed(code.co_filename, namespace, code.co_qualname)
    candidates = _definitions(tree).get((code.co_name, code.co_firstlineno), [])
    if len(candidates) > 1:
        candidates = [each for each in candidates if _could_be(each, code)]
    if not candidates:
        raise _missing(code.co_qualname)
    return _cut(text, code.co_filename, candidates[-1])


def _could_be(tree: ast.Lambda, code: CodeType) -> bool:
    """Whether the body holds all instructions of `code`. So does that of a lambda around the right one."""
    body: Any = tree.body
    spans: list[Any] = [span for span in code.co_positions() if None not in span and any(span[2:])]
    if spans:
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return all(start <= (line, column) and (last, stop) <= end for line, last, column, stop in spans)
    # Since Python 3.12, returning a constant has no position.
    if not all(isinstance(each, _CONSTANT_PARTS) for each in ast.walk(body)):
        return False
    constants = compile(ast.Expression(tree), "", "eval").co_consts
    twin = next(each for each in reversed(constants) if isinstance(each, CodeType))
    return (twin.co_varnames, repr(twin.co_consts)) == (code.co_varnames, repr(code.co_consts))


def _of_class(cls: type) -> Source:
    # `inspect` cannot find a class of a notebook cell, nor tell two of one name apart. Its methods can.
    for member in vars(cls).values():
        function = _unwrap(member)
        code = function.__code__ if inspect.isfunction(function) else None
        if code and code.co_qualname.split(".")[-2:-1] == [cls.__name__]:
            text, tree = _parsed(code.co_filename, function.__globals__, cls.__name__)
            around = [each for each in _classes(tree, cls) if code.co_firstlineno in _lines(each)]
            if around:
                return _cut(text, code.co_filename, around[-1])
    try:
        files = [inspect.getfile(cls)]
    except (OSError, TypeError):
        files = []
    if cls.__module__ == "__main__":  # cells are in the line cache with no time of change, oldest first
        files += [file for file, entry in reversed(linecache.cache.items()) if entry[1:2] == (None,)]
    for file in files:
        if f"class {cls.__name__}" in "".join(linecache.getlines(file)):
            text, tree = _parsed(file, None, cls.__name__)
            if found := _classes(tree, cls):
                return _cut(text, file, found[-1])
    # `nn.scan(Cell)` and its like make a subclass `ScanCell` that wraps the methods of `Cell`.
    base = cls.__mro__[1] if cls is not object else cls
    if base is not cls and cls.__name__.endswith(base.__name__):
        return _of_class(base)
    raise _missing(cls.__name__)


def _classes(tree: ast.AST, cls: type) -> list[ast.ClassDef]:
    return [each for each in ast.walk(tree) if isinstance(each, ast.ClassDef) and each.name == cls.__name__]


def _cut(text: str, file: str, tree: Any, marked: int | None = None) -> Source:
    span = _lines(tree)
    lines = text.split("\n")[span.start - 1 : span.stop - 1]
    indent = lines[0][: len(lines[0]) - len(lines[0].lstrip())]
    if isinstance(tree, ast.Lambda):
        lines = str(ast.get_source_segment(text, tree)).split("\n")
    # Not `textwrap.dedent`, which one comment or string line at the margin would stop.
    return Source("\n".join(line.removeprefix(indent) for line in lines), file, span.start, tree, marked)
