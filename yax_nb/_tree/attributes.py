"""The attributes of a node: what queries, tables and every view read.

They are plain data, unlike `params`, so that they can be compared in XPath, exported, and matched between two traces.
To add one, add a line to `BUILT_IN`.
"""

import enum
import functools
import re
import reprlib
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from yax_nb._tree.definitions import lambda_text
from yax_nb._tree.node import Node
from yax_nb._tree.symbols import Symbol, describe, dtype_of, origin_of, path_text, shape_of

# In the order of tables and exports. A node lacks those that give None.
BUILT_IN: dict[str, Callable[[Node], Any]] = {
    "primitive": lambda node: node.tag,
    "type": lambda node: None if node._module_ty is None else node._module_ty.__name__,
    "name": lambda node: node.name,
    "entrypoint": lambda node: node._entrypoint if node.tag == "module_call" else None,
    "ephemeral": lambda node: node._module_ty is None if node.tag == "module_call" else None,
    "path": lambda node: path_text(node._setting.path),
    "in_shape": lambda node: _of_first(shape_of, data_arguments(node)),
    "in_dtype": lambda node: _of_first(dtype_of, data_arguments(node)),
    "out_shape": lambda node: _of_first(shape_of, node.outputs),
    "out_dtype": lambda node: _of_first(dtype_of, node.outputs),
    "num_params": lambda node: node._costs.num_params if node._is_counted else None,
    "param_bytes": lambda node: node._costs.param_bytes if node._is_counted else None,
    "level": lambda node: len(node._ancestry),
    "phase": lambda node: node._setting.phase,
    "flops": lambda node: node._costs.flops,
    "flops_at_least": lambda node: node._costs.work.counted if node._costs.work.uncounted else None,
    "uncounted": lambda node: " ".join(sorted(node._costs.work.uncounted)) or None,
    "repeat": lambda node: node._setting.repeat,
    "transforms": lambda node: " ".join(node._setting.transforms) or None,
    "branch": lambda node: node._setting.branch,
    "source": lambda node: node._location and f"{node._location[0]}:{node._location[1]}",
    "helper": lambda node: node._helper or None,
    "added": lambda node: node._setting.added or bool(node._module_ty and node._setting.resized) or None,
    "edited_in": lambda node: node._setting.edited_in,
    "scope": lambda node: "/".join(node._setting.scope) or None,
    "weight": lambda node: path_text(node._reading.path) if node._reading and not node._setting.added else None,
}
# A field of such a name is `field_<name>`. One named `scope` or `weight` keeps its name, as released queries expect.
RESERVED = frozenset({*BUILT_IN, "xpath"})
_SHADOWED = {"scope", "weight"}  # a field of one of these names takes the place of the built-in attribute
UNSHADOWED = BUILT_IN.keys() - _SHADOWED
MAX_REPR = 200  # characters of a field that is shown by its repr
MAX_PARTS = 200  # items of a config

_REPR = reprlib.Repr()  # survives a `__repr__` that raises
_REPR.maxother = sys.maxsize


def collect(node: Node) -> dict[str, Any]:
    """Returns a node's `attrs`: the built-in ones, and then its fields or primitive params as plain values."""
    attrs = {name: value for name, read in BUILT_IN.items() if (value := read(node)) is not None}
    for name, value in node._params.items():
        attrs[f"field_{name}" if name in RESERVED and name not in _SHADOWED else name] = plain(value)
    return attrs


def _of_first(read: Callable[[Any], Any], symbols: tuple[Symbol, ...]) -> Any:
    """Returns `read` of the first symbol's abstract value, or None if there is no symbol."""
    return read(symbols[0].value) if symbols else None


def data_arguments(node: Node) -> tuple[Symbol, ...]:
    """Returns the arguments that a signature shows: all but weights, which a scan, say, is handed for its modules."""
    if node.tag == "module_call" or not node.children:
        return node.arguments
    arguments = node.arguments[1:] if node.tag == "cond" else node.arguments  # first is the branch's index
    stored = {weight.symbol for weight in node._costs.weights}
    return tuple(symbol for symbol in arguments if not ((view := origin_of(symbol)) and view.stored in stored))


def plain(value: Any) -> Any:
    """Returns `value` as a number, bool, string, None or tuple of those."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, enum.Enum | np.dtype):
        return value.name
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        return plain(value.item())
    # An instance of a subclass becomes one of the built-in type.
    for kind in (int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return describe(value)
    if isinstance(value, functools.partial):
        keywords = (f"{name}={plain(item)}" for name, item in value.keywords.items())
        return f"partial({', '.join([str(plain(value.func)), *map(str, plain(value.args)), *keywords])})"
    if callable(value) and isinstance(getattr(value, "__name__", None), str):
        return function_name(value)
    if isinstance(value, Mapping):
        shown = repr({key: plain(item) for key, item in value.items()})
    else:
        # An address would make two traces of one model differ.
        shown = " ".join(re.sub(r" at 0x[0-9a-f]+", "", _REPR.repr_instance(value, 0)).split())
    return _shortened(shown)


def closed_over(fn: types.FunctionType) -> dict[str, Any]:
    """Returns the values in a function's closure by name, less those that are not assigned yet."""
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or ())
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def parts_of(value: Any, depth: int = 3) -> dict[str, str]:
    """Returns what `plain` may hide, by `.name`: a config's items, and the settings that an initialiser closes over."""
    if isinstance(value, types.FunctionType):
        items = list(closed_over(value).items())
    elif isinstance(value, Mapping):
        items = list(value.items())
    else:
        items = [] if callable(value) else list(getattr(value, "__dict__", {}).items())
    if not depth or len(items) > MAX_PARTS:
        return {}
    parts: dict[str, str] = {}
    for name, item in items:
        if not str(name).startswith("_"):
            inner = parts_of(item, depth - 1) or {"": str(plain(item))}
            parts.update((f".{name}{rest}", text) for rest, text in inner.items())
    return parts


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_REPR else text[: MAX_REPR - 1] + "…"


def function_name(fn: Any) -> str:
    """Returns a name to show: a lambda's source, or for an initialiser the name of the function that made it."""
    if fn.__name__ == "<lambda>":
        return _shortened(lambda_text(fn))
    maker, _, _ = getattr(fn, "__qualname__", "").rpartition(".<locals>.")
    return maker.rpartition(".")[2] if maker and fn.__name__ == "init" else fn.__name__
