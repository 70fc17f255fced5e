"""Finds where in the Python source an equation or a call was made.

A `SourceLine` is for people, and is always in the user's code. A `SourceSpot` is one bytecode instruction outside JAX,
by which an edit finds an equation again in the next trace. Tracebacks also show the `jax.nn` functions that JAX
inlines, which `folding/grouping.py` turns into nodes.
"""

import functools
import inspect
import os
import re
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax

from yax_nb._frameworks.registry import frameworks
from yax_nb._jaxpr.compat import JAX_FOLDER

SourceLine = tuple[str, int]  # a file and a line number
SourceSpot = tuple[str, int, bytes, int]  # a function by its file, line and table of positions; an offset in its code

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(functools.__file__)
_IPYTHON = os.sep + "IPython" + os.sep
_INSTALLED = os.sep + "site-packages" + os.sep

NN_FUNCTIONS = {
    fn.__name__: fn
    for name in dir(jax.nn)
    if not name.startswith("_") and callable(fn := getattr(jax.nn, name)) and hasattr(fn, "__name__")
}
# The rest are a `jit` or a `custom_jvp`, and so one equation already.
_INLINED = {id(inspect.unwrap(fn).__code__): fn for fn in NN_FUNCTIONS.values() if inspect.isfunction(fn)}
_EINSUM = inspect.unwrap(jax.numpy.einsum).__code__
_SUBSCRIPTS = re.compile(r"[\w.,\s]*(->[\w.\s]*)?")


class InlineCall(NamedTuple):
    """A frame of a `jax.nn` function that leaves no mark in the jaxpr but its equations' tracebacks."""

    function: Any  # the public function, such as `jax.nn.softmax`
    caller: tuple[CodeType, int] | None  # the code that called it, and the offset of that call
    offset: int  # how far its own code had run
    inner: tuple[int, ...]  # the offsets in the frames that it called


# JAX inlines this one as a cached `jit`, so not even the traceback shows it. It is one primitive.
SIGMOID = InlineCall(jax.nn.sigmoid, None, 0, ())


def is_inlined(code: CodeType) -> bool:
    """Whether this is the code of a `jax.nn` function that JAX inlines."""
    return id(code) in _INLINED


def spot_of(code: CodeType, offset: int) -> SourceSpot:
    return code.co_filename, code.co_firstlineno, code.co_linetable, offset


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    """Whether a file is none of JAX, a framework, IPython, the standard library or this package."""
    libraries = (os.path.dirname(str(each.library.__file__)) + os.sep for each in frameworks())
    if filename.startswith((JAX_FOLDER, _OURS, "<frozen", *libraries)) or _IPYTHON in filename:
        return False
    return _INSTALLED in filename or not filename.startswith(_STANDARD)


def read(traceback: Any) -> tuple[SourceSpot | None, list[InlineCall]]:
    """Returns a traceback's innermost spot outside JAX, and the inlined functions called there, outermost first."""
    calls: list[InlineCall] = []
    if traceback is None:
        return None, calls
    codes, offsets = traceback.raw_frames()
    for depth, code in enumerate(codes):
        if not code.co_filename.startswith(JAX_FOLDER):
            return spot_of(code, offsets[depth]), calls
        if id(code) in _INLINED:
            caller = (codes[depth + 1], offsets[depth + 1]) if depth + 1 < len(codes) else None
            calls.insert(0, InlineCall(_INLINED[id(code)], caller, offsets[depth], tuple(offsets[:depth])))
    return None, calls


def is_einsum_scope(name: str, traceback: Any) -> bool:
    """Whether this is the named scope that `jnp.einsum` opens with its subscripts."""
    return bool(_SUBSCRIPTS.fullmatch(name) and traceback) and any(
        code is _EINSUM for code in traceback.raw_frames()[0]
    )


def line_in(traceback: Any) -> SourceLine | None:
    """Returns the innermost line of the user's in a traceback."""
    if traceback is None:
        return None
    for code, offset in zip(*traceback.raw_frames()):
        if is_users(code.co_filename):
            lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
            return code.co_filename, next(lines, code.co_firstlineno)
    return None


def current_line() -> SourceLine | None:
    """Returns the innermost line of the user's code that is running now."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def definition(fn: Any) -> SourceLine | None:
    """Returns the line where a function is defined, if that is in the user's code."""
    code = getattr(inspect.unwrap(fn), "__code__", None) if callable(fn) else None
    return (code.co_filename, code.co_firstlineno) if code and is_users(code.co_filename) else None
