"""The names that stand for code in a file.

Loading imports nothing that a file names. A name is looked up either in `library`, a fixed set of JAX's functions and
the frameworks' layers, or in the `functions` that the user passes. `name_of` makes the names for the latter.
"""

import enum
import inspect
import operator
import re
import sys
from collections.abc import Iterator
from typing import Any

import jax

from yax_nb._edit.literals import python
from yax_nb._errors import YaxError
from yax_nb._frameworks.pytrees import is_array
from yax_nb._frameworks.registry import NAMESPACES, frameworks
from yax_nb._tree.attributes import closed_over
from yax_nb._tree.definitions import lambda_text
from yax_nb._tree.nodes import Expr

_JAX = ("nn", "nn.initializers", "numpy", "lax", "checkpoint_policies")  # the parts of `jax` that a file may name
_EFFECTS = re.compile("load|save$|savez|file|print")  # a trace would call these with a file's arguments
_LONGEST = 80


def library() -> dict[str, Any]:
    """Returns all that a file can name without `functions`. The first name of a value is the one that is written."""
    return dict(_jax()) | dict(_layers())


def _public(holder: Any) -> list[tuple[str, Any]]:
    return sorted((name, value) for name, value in vars(holder).items() if not name.startswith("_"))


def _jax() -> Iterator[tuple[str, Any]]:
    """Yields JAX's public functions, classes and members of enums, each with its full name."""
    for path in _JAX:
        holder = operator.attrgetter(path)(jax)
        members = _public(holder) + (_public(type(holder)) if not inspect.ismodule(holder) else [])
        # A function's own name comes before its aliases, so that it is the one written.
        for name, _ in sorted(members, key=lambda item: item[0] != getattr(item[1], "__name__", None)):
            value = getattr(holder, name)
            is_own = str(getattr(value, "__module__", "")).startswith("jax")
            if callable(value) and is_own and not _EFFECTS.search(name):
                yield f"jax.{path}.{name}", value
                if isinstance(value, enum.EnumType):
                    yield from ((f"jax.{path}.{name}.{key}", getattr(value, key)) for key in value.__members__)


def _layers() -> Iterator[tuple[str, Any]]:
    """Yields the layers of the imported frameworks, and their default functions, many of which have no public name."""
    defaults = []
    for namespace in filter(sys.modules.__contains__, NAMESPACES):
        for name, cls in _public(sys.modules[namespace]):
            if isinstance(cls, type) and any(each.can_assemble(cls) for each in frameworks()):
                yield f"{namespace}.{name}", cls
                parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
                defaults += [(f"{namespace}.{name}.{p.name}", p.default) for p in parameters]
    yield from ((name, value) for name, value in defaults if inspect.isfunction(value))


def name_of(value: Any) -> str:
    """Returns the name for a function, class or object of the user's.

    It is an identifier only if the code alone says what the value does. So `functions=globals()` never answers for a
    lambda, a closure, a transformed function or an older definition.
    """
    name = getattr(value, "__name__", None)
    if isinstance(name, str) and _is_defined_as(value, name):
        return name
    held = _held_by(value)
    if any(is_array(leaf) and leaf.size > 1 for leaf in jax.tree.leaves([value, *held.values()])):
        raise YaxError(
            f"`{name or type(value).__name__}` holds arrays that cannot be saved with it. Hand them over in a dict, a "
            "tuple or a dataclass, and to a function with `functools.partial(fn, table=table)`."
        )
    settings = ", ".join(f"{key}={text_of(item)}" for key, item in held.items())
    if name == "<lambda>":
        return lambda_text(value) + (f" ({settings})" if settings else "")
    if isinstance(name, str):
        return f"{name}({settings})"
    return f"<{text_of(value).strip('<>')}>"


def text_of(value: Any, longest: int | None = _LONGEST) -> str:
    """Returns a value as Python on one line, without addresses, so that it is the same in another process."""
    return re.sub(r" at 0x\w+", "", " ".join(python(value).split()))[:longest]


def _is_defined_as(value: Any, name: str) -> bool:
    """Whether `name` alone identifies the value: it closes over nothing, and its module has no other of that name."""
    module = sys.modules.get(getattr(value, "__module__", ""))
    home: Any = getattr(value, "__globals__", None) or getattr(module, "__dict__", {})
    if home.get(name) is value:  # perhaps behind decorators
        return not getattr(inspect.unwrap(value), "__closure__", None)
    if name in home or not name.isidentifier():
        return False
    return isinstance(value, type) or (inspect.isfunction(value) and not _held_by(value))


def _held_by(value: Any) -> dict[str, Any]:
    """Returns the values that affect a callable beside its code: its closure and defaults, or its attributes."""
    if inspect.ismethod(value):
        return {"self": value.__self__} | getattr(value.__self__, "__dict__", {})
    if inspect.isfunction(value):
        code = value.__code__
        defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(value.__defaults__ or ()))
        return closed_over(value) | dict(defaults) | (value.__kwdefaults__ or {})
    if hasattr(value, "__wrapped__"):
        return _held_by(value.__wrapped__)
    return {} if isinstance(value, type | Expr) else dict(getattr(value, "__dict__", {}))
