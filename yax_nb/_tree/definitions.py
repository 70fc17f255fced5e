"""Finds the source of a callable or of a line, in files and in notebook cells.

`inspect.getsource` is not enough: it cannot tell two lambdas on one line apart, or find a class that a cell defined. So
we parse the whole file, and match its definitions against code objects.
"""

import ast
import functools
import inspect
import linecache
import os
from types import CodeType
from typing import Any

from yax_nb._errors import YaxError
from yax_nb._tree.snippets import Source

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CONSTANT_PARTS = (ast.Constant, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Load)


def of_callable(target: Any) -> Source:
    """Returns the definition of a function or class. For any other callable it is that of its class."""
    target = _unwrap(target)
    if inspect.isfunction(target):
        return _of_code(target.__code__, target.__globals__)
    if inspect.isroutine(target):
        raise _missing(getattr(target, "__name__", "this function"))
    return _of_class(target if isinstance(target, type) else type(target))


def around_line(file: str, line: int, name: str) -> Source:
    """Returns the innermost function that holds the line, or else its statement. `name` is for the error."""
    text, tree = _parsed(file, None, name)
    around = [each for each in ast.walk(tree) if isinstance(each, ast.stmt) and line in _lines(each)]
    if not around:
        raise _missing(name)
    functions = [each for each in around if isinstance(each, _FUNCTIONS)]
    return _cut(text, file, (functions or around)[-1], line)


def lambda_text(fn: Any) -> str:
    """Returns a lambda's source on one line, or `<lambda>` if it has none."""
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
    return ast.unparse(found.tree) if "\n" in found.text else found.text


def _missing(name: str) -> YaxError:
    return YaxError(
        f"There is no source for `{name}`: it is built in, was made by `exec` or at a bare prompt, or its "
        "file has changed since. Define it in a file or a notebook cell, and run that again."
    )


def _unwrap(target: Any) -> Any:
    """Returns what is behind any partials, properties, bound methods and decorators."""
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


def _parsed(file: str, namespace: dict[str, Any] | None, name: str) -> tuple[str, ast.AST]:
    """Returns the text and syntax tree of a file or cell. `name` is for the error."""
    import executing

    found = executing.Source.for_filename(file, namespace or {})
    if found.tree is None:
        raise _missing(name)
    return found.text, found.tree


def _lines(tree: Any) -> range:
    """Returns the line numbers of a statement or lambda, with its decorators."""
    first = min(each.lineno for each in (tree, *getattr(tree, "decorator_list", ())))
    return range(first, tree.end_lineno + 1)


@functools.lru_cache(maxsize=32)
def _definitions(tree: ast.AST) -> dict[tuple[str, int], list[Any]]:
    """Returns all definitions by name and first line, as a code object knows them. Outer ones come first."""
    found: dict[tuple[str, int], list[Any]] = {}
    for each in ast.walk(tree):
        if isinstance(each, (*_FUNCTIONS, ast.Lambda, ast.ClassDef)):
            found.setdefault((getattr(each, "name", "<lambda>"), _lines(each)[0]), []).append(each)
    return found


def _of_code(code: CodeType, namespace: dict[str, Any] | None) -> Source:
    """Returns the `def` or lambda that a code object was compiled from."""
    text, tree = _parsed(code.co_filename, namespace, code.co_qualname)
    candidates = _definitions(tree).get((code.co_name, code.co_firstlineno), [])
    # Only lambdas can share a name and a line.
    if len(candidates) > 1:
        candidates = [each for each in candidates if _could_be(each, code)]
    if not candidates:
        raise _missing(code.co_qualname)
    return _cut(text, code.co_filename, candidates[-1])


def _could_be(tree: ast.Lambda, code: CodeType) -> bool:
    """Returns whether the lambda's body holds all instructions of `code`, as one around the right one does too."""
    body: Any = tree.body
    spans: list[Any] = [span for span in code.co_positions() if None not in span and any(span[2:])]
    if spans:
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return all(start <= (line, column) and (last, stop) <= end for line, last, column, stop in spans)
    # Since Python 3.12, returning a constant has no position. So we compile the lambda and compare the constants.
    if not all(isinstance(each, _CONSTANT_PARTS) for each in ast.walk(body)):
        return False
    constants = compile(ast.Expression(tree), "", "eval").co_consts
    twin = next(each for each in reversed(constants) if isinstance(each, CodeType))
    return (twin.co_varnames, repr(twin.co_consts)) == (code.co_varnames, repr(code.co_consts))


def _of_class(cls: type) -> Source:
    """Returns the definition of a class, found by its methods, or else by its name."""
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
        # No method led to it, so we search by name: in its file, and then in the cells from the newest on.
        files = [inspect.getfile(cls)]
    except (OSError, TypeError):
        files = []
    if cls.__module__ == "__main__":  # cells are in the line cache, oldest first. Only IPython 7 gives them times
        times = {file: entry[1] for file, entry in linecache.cache.items() if len(entry) > 1}
        cells = [file for file, time in times.items() if time is None or not os.path.exists(file)]
        files += sorted(cells, key=lambda file: times[file] or 0)[::-1]
    for file in files:
        if f"class {cls.__name__}" in "".join(linecache.getlines(file)):
            text, tree = _parsed(file, None, cls.__name__)
            if found := _classes(tree, cls):
                return _cut(text, file, found[-1])
    # `nn.scan(Cell)` and its like make a subclass `ScanCell` that wraps the methods of `Cell`.
    if cls is not object and cls.__name__.endswith(cls.__mro__[1].__name__):
        return _of_class(cls.__mro__[1])
    raise _missing(cls.__name__)


def _classes(tree: ast.AST, cls: type) -> list[ast.ClassDef]:
    return [each for each in ast.walk(tree) if isinstance(each, ast.ClassDef) and each.name == cls.__name__]


def _cut(text: str, file: str, tree: Any, marked: int | None = None) -> Source:
    """Returns the lines of `tree`, cut from the file's `text` and dedented. `marked` is a line to highlight."""
    span = _lines(tree)
    lines = text.split("\n")[span.start - 1 : span.stop - 1]
    indent = lines[0][: len(lines[0]) - len(lines[0].lstrip())]
    if isinstance(tree, ast.Lambda):
        lines = str(ast.get_source_segment(text, tree)).split("\n")
    # Not `textwrap.dedent`, which one comment or string line at the margin would stop.
    return Source("\n".join(line.removeprefix(indent) for line in lines), file, span.start, tree, marked)
