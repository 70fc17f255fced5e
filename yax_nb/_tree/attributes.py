"""The attributes of a node: what queries, tables and every view read."""

import enum
import functools
import re
import reprlib
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from yax_nb._tree.definitions import lambda_text
from yax_nb._tree.node import Node
from yax_nb._tree.symbols import Symbol, describe, dtype_of, origin_of, path_text, shape_of

RESERVED = frozenset(
    {"primitive", "type", "name", "entrypoint", "ephemeral", "path", "helper", "added", "xpath"}
    | {"in_shape", "in_dtype", "out_shape", "out_dtype", "num_params", "param_bytes", "flops"}
    | {"level", "repeat", "transforms", "source", "phase", "branch", "edited_in", "scope"}
    | {"flops_at_least", "uncounted"}
)
MAX_REPR = 200  # characters of a field that is shown by its repr
MAX_PARTS = 200  # items of a config

_REPR = reprlib.Repr()  # survives a `__repr__` that raises
_REPR.maxother = sys.maxsize


def collect(node: Node) -> dict[str, Any]:
    setting, totals = node._setting, node._costs
    attrs: dict[str, Any] = {"primitive": node.tag}
    module_ty = node._module_ty
    if module_ty is not None:
        attrs["type"] = module_ty.__name__
    if node.name is not None:
        attrs["name"] = node.name
    if node.tag == "module_call":
        attrs["entrypoint"] = node._entrypoint
        attrs["ephemeral"] = module_ty is None
    attrs["path"] = path_text(setting.path)
    for side, symbols in (("in", data_arguments(node)), ("out", node.outputs)):
        if symbols:
            attrs[f"{side}_shape"] = shape_of(symbols[0].value)
            attrs[f"{side}_dtype"] = dtype_of(symbols[0].value)
    location = node._location
    attrs["num_params"] = totals.num_params
    attrs["param_bytes"] = totals.param_bytes
    attrs["level"] = len(node._ancestry)
    attrs["phase"] = setting.phase
    optional = {
        "flops": totals.flops,
        "flops_at_least": totals.work.counted if totals.work.uncounted else None,
        "uncounted": " ".join(sorted(totals.work.uncounted)) or None,
        "repeat": setting.repeat,
        "transforms": " ".join(setting.transforms) or None,
        "branch": setting.branch,
        "source": location and f"{location[0]}:{location[1]}",
        "helper": node._helper or None,
        "added": setting.added or None,
        "edited_in": setting.edited_in,
        "scope": "/".join(setting.scope) or None,
    }
    attrs.update((name, value) for name, value in optional.items() if value is not None)
    for name, value in node._params.items():
        attrs[f"field_{name}" if name in RESERVED and name != "scope" else name] = plain(value)
    return attrs


def data_arguments(node: Node) -> tuple[Symbol, ...]:
    """The arguments that a signature shows. A scan, say, is also handed the weights of the modules in it."""
    if node.tag == "module_call" or not node.children:
        return node.arguments
    arguments = node.arguments[1:] if node.tag == "cond" else node.arguments  # first is the branch's index
    stored = {weight.symbol for weight in node._costs.weights}
    return tuple(symbol for symbol in arguments if not ((view := origin_of(symbol)) and view.stored in stored))


def plain(value: Any) -> Any:
    """`value` as a number, bool, string, None or tuple of those."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        return plain(value.item())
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
    """The values in a function's closure, less those that are not assigned yet."""
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or ())
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def parts_of(value: Any, depth: int = 3) -> dict[str, str]:
    """What `plain` may hide, by `.name`: a config's items, and the settings that an initialiser closes over."""
    if isinstance(value, types.FunctionType):
        items = list(closed_over(value).items())
    elif isinstance(value, Mapping):
        items = list(value.items())
    else:
        items = [] if callable(value) else list(getattr(value, "__dict__", {}).items())
    parts: dict[str, str] = {}
    for name, item in items if depth and len(items) <= MAX_PARTS else ():
        if not str(name).startswith("_"):
            inner = parts_of(item, depth - 1) or {"": str(plain(item))}
            parts.update((f".{name}{rest}", text) for rest, text in inner.items())
    return parts


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_REPR else text[: MAX_REPR - 1] + "…"


def function_name(fn: Any) -> str:
    """A lambda's source; for a closure such as an initialiser, the name of the function that made it."""
    if fn.__name__ == "<lambda>":
        return _shortened(lambda_text(fn))
    maker, _, _ = getattr(fn, "__qualname__", "").rpartition(".<locals>.")
    return maker.rpartition(".")[2] if maker and fn.__name__ == "init" else fn.__name__
