"""Noticing that a function no longer computes what it did when it was traced."""

from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import jax
import numpy as np

from yax_nb._frameworks.pytrees import is_tracer
from yax_nb._tree.nodes import Expr
from yax_nb._tree.primitives import FREE
from yax_nb._tree.symbols import Literal, Symbol, shape_of


def primitives(root: Expr, skipped: Container[Expr] = ()) -> Iterator[Expr]:
    stack = [root]
    while stack:
        node = stack.pop()
        if node not in skipped:
            stack.extend(reversed(node.children))
            if node._is_primitive:
                yield node


@np.errstate(over="ignore")
def alike(
    old: Iterator[Expr], new: Iterator[Expr], old_consts: Mapping[Any, Any], new_consts: Mapping[Any, Any]
) -> bool:
    def same(a: Symbol, b: Symbol) -> bool:
        if isinstance(a, Literal) and isinstance(b, Literal):
            return a.const is b.const or have_equal_values(*(np.asarray(x.const).astype(b.value.dtype) for x in (a, b)))
        if a in old_consts and b in new_consts:
            return have_equal_values(old_consts[a], new_consts[b])
        return type(a) is type(b) and shape_of(a.value) == shape_of(b.value)

    return all(
        a is not None
        and b is not None
        and a.tag == b.tag
        and len(a.arguments) == len(b.arguments)
        and all(map(same, a.arguments, b.arguments))
        and (a._params == b._params or _settings(a) == _settings(b))
        for a, b in zip_longest(old, new)
    )


def arithmetic(nodes: Sequence[Expr]) -> list[tuple[str, ...]]:
    """Coarser than `alike`: without shapes, or the steps that only move values, which `vmap` places as it likes."""
    steps = (node for node in nodes if node.tag not in FREE)
    return [(node.tag, *(str(each.const) for each in node.arguments if isinstance(each, Literal))) for node in steps]


def _settings(node: Expr) -> dict[str, Any]:
    return {key: value for key, value in node._params.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    """Jaxprs and functions are new in each trace."""
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)


def have_equal_values(a: Any, b: Any) -> bool:
    if a is b or is_tracer(a) or is_tracer(b):
        return True
    if isinstance(a, jax.Array) and jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            a, b = jax.random.key_data(a), jax.random.key_data(b)
    a, b = np.asarray(a), np.asarray(b)
    return a.shape == b.shape and a.astype(b.dtype).tobytes() == b.tobytes()
