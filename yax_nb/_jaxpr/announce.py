"""`announce_transform`: an identity that reports what JAX does to it.

It is a primitive of its own. Each of its rules binds it again with one more transform in the param `trail`, and the
rule that finally runs, traces or lowers it reports that trail.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from yax_nb._errors import YaxError


def announce_transform(
    x: Any, name: str | None = None, intermediates: bool = False, announce: Callable[[str], Any] = print
) -> Any:
    """As `jax.debug.print`, but for transforms: returns the pytree `x`, and reports those that reach it.

    A report joins them with `:`, and ends in `impl` (run eagerly), `abstract` (traced) or `mlir` (lowered).
    `vmap`, `jvp_p`, `jvp_t` and `transpose` come before that, and with `intermediates` are also reported
    as they happen. `name` is a prefix: `(name) impl`.

    >>> _ = jax.vmap(yax.announce_transform)(x)
    vmap:impl
    """
    if not callable(announce):
        raise YaxError(f"`announce` is a function of a string, such as `print`, not {announce!r}.")
    leaves, structure = jax.tree.flatten(x)
    chosen = [isinstance(leaf, jax.Array) or _is_numeric_numpy(leaf) for leaf in leaves]
    return jax.tree.unflatten(structure, _bind_some(leaves, chosen, _Trail(name, intermediates, announce)))


@dataclass(frozen=True, eq=False, repr=False)  # by identity, so that no cache of JAX swallows a report
class _Trail:
    """The transforms that have reached one call so far, and how to report them."""

    name: str | None
    intermediates: bool
    announce: Callable[[str], Any]
    transforms: tuple[str, ...] = ()

    def report(self, last: str) -> None:
        prefix = "" if self.name is None else f"({self.name}) "
        self.announce(prefix + ":".join((*self.transforms, last)))

    def through(self, transform: str) -> "_Trail":
        """Returns the trail with one more transform."""
        if self.intermediates:
            self.report(transform)
        return _Trail(self.name, self.intermediates, self.announce, (*self.transforms, transform))

    def __repr__(self) -> str:
        return f"({self.name or ''}){':'.join(self.transforms)}"


def _is_numeric_numpy(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc"


def _bind_some(values: Sequence[Any], chosen: Sequence[bool], trail: _Trail) -> list[Any]:
    """Returns `values`, of which the chosen ones have gone through the primitive."""
    results = iter(announce_p.bind(*(value for value, keep in zip(values, chosen) if keep), trail=trail))
    return [next(results) if keep else value for value, keep in zip(values, chosen)]


def _identity(stage: str) -> Callable[..., list[Any]]:
    """Returns a rule that reports this last stage and hands on its operands."""

    def rule(*values: Any, trail: _Trail) -> list[Any]:
        trail.report(stage)
        return list(values)

    return rule


def _batch(values: Sequence[Any], axes: Sequence[Any], *, trail: _Trail) -> tuple[Any, Any]:
    return announce_p.bind(*values, trail=trail.through("vmap")), axes


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, trail: _Trail) -> tuple[Any, Any]:
    results = announce_p.bind(*primals, trail=trail.through("jvp_p"))
    return results, _bind_some(tangents, _nonzero(tangents), trail.through("jvp_t"))


def _transpose(cotangents: Sequence[Any], *operands: Any, trail: _Trail) -> list[Any]:
    results = _bind_some(cotangents, _nonzero(cotangents), trail.through("transpose"))
    return [result if ad.is_undefined_primal(operand) else None for result, operand in zip(results, operands)]


def _nonzero(values: Sequence[Any]) -> list[bool]:
    return [not isinstance(value, ad.Zero) for value in values]


announce_p = Primitive("yax_announce")
announce_p.multiple_results = True
announce_p.def_impl(_identity("impl"))
announce_p.def_abstract_eval(_identity("abstract"))
mlir.register_lowering(announce_p, lambda _, *values, trail: _identity("mlir")(*values, trail=trail))
batching.primitive_batchers[announce_p] = _batch
ad.primitive_jvps[announce_p] = _jvp
ad.primitive_transposes[announce_p] = _transpose
