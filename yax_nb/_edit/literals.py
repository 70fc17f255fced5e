"""Writes values as the Python that makes them, so that the repr of a recipe or an edit can be pasted into code."""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from yax_nb._frameworks.pytrees import Verbatim, is_array, is_tracer
from yax_nb._frameworks.registry import NAMESPACES, framework_of
from yax_nb._query.xpath import XPath
from yax_nb._tree.definitions import lambda_text
from yax_nb._tree.nodes import Expr
from yax_nb._tree.symbols import describe

_MOST_ELEMENTS = 16  # of an array that is written out


def python_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Returns the text `name(*args, **kwargs)`."""
    return f"{name}({', '.join([*map(python, args), *(f'{key}={python(value)}' for key, value in kwargs.items())])})"


def python(value: Any) -> str:
    """Returns source text for a value. A function of the user's is shown by its name, and a large array by its type."""
    if isinstance(value, XPath):
        return python_call("yax.XPath", [value.text], value.variables) if value.variables else repr(value.text)
    if isinstance(value, Expr):
        return f"<{value.xpath} of another Mox>"
    if (framework := framework_of(value)) and framework.is_module(value):
        cls, settings = framework.settings(value)
        return python_call(_name(cls), (), settings)
    if isinstance(value, functools.partial):
        return python_call("functools.partial", [value.func, *value.args], value.keywords)
    if isinstance(value, np.dtype):
        return repr(value.name)
    if is_array(value):
        if is_tracer(value) or value.size > _MOST_ELEMENTS or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
            return f"<{describe(value)}>"
        return python_call("jax.numpy.array", [np.asarray(value).tolist(), np.dtype(value.dtype)], {})
    if isinstance(value, Mapping):
        return repr({key: Verbatim(python(item)) for key, item in value.items()})
    if type(value) in (list, tuple):
        return repr(type(value)(Verbatim(python(item)) for item in value))
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return _name(value) if callable(value) and hasattr(value, "__name__") else repr(value)


def _name(value: Callable[..., Any]) -> str:
    """Returns the name of a function or class, with its shortest public path if it belongs to JAX or a framework."""
    if value.__name__ == "<lambda>":
        return lambda_text(value)
    for module in filter(sys.modules.__contains__, ("jax.nn", "jax.numpy", "jax.lax", *NAMESPACES)):
        if getattr(sys.modules[module], value.__name__, None) is value:
            return f"{module}.{value.__name__}"
    if getattr(jax.checkpoint_policies, value.__name__, None) is value:
        return f"jax.checkpoint_policies.{value.__name__}"
    return value.__name__
