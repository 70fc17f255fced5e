"""`cast`."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from yax_nb._edit.contractions import contractions, params_of
from yax_nb._edit.draft import Draft, Replacement
from yax_nb._edit.modules import place_text
from yax_nb._errors import EditError, warn
from yax_nb._trace import linen_state, recorder
from yax_nb._trace.actions import Action, Inner, Visit
from yax_nb._trace.hosts import Args, Held, Host, Kwargs
from yax_nb._trace.isolation import Isolated
from yax_nb._trace.pytrees import is_array, take_arrays
from yax_nb._tree.nodes import Expr, walk

_ages = itertools.count()


def _is_float(value: Any) -> bool:
    return is_array(value) and jnp.issubdtype(value.dtype, jnp.floating)


def _map_floats(fn: Any, tree: Any) -> Any:
    floats, template = take_arrays(tree, _is_float)
    return template.fill(fn(floats)) if floats else tree


def _require_cache_in(dtype: Any, caches: Iterable[Any], where: str) -> None:
    for cache in caches:
        if jnp.issubdtype(cache.dtype, jnp.floating) and cache.dtype != dtype:
            raise EditError(
                f"{where} writes to a {cache.dtype} cache. Cast the cache's arrays to {dtype} first, "
                "or cast only the layers that hold no cache."
            )


class _Cast(Replacement):
    label = "cast"

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype

    def plan(self, node: Expr, draft: Draft) -> Action:
        frame = node._place.frame
        if frame is None and node.children:
            raise EditError(
                f"{node.xpath} was traced for its dtypes. Cast the module that holds it, or use "
                "`call(lambda x: fn(x.astype(dtype)).astype(x.dtype))`."
            )
        caches = (weight.symbol.value for weight in node.weights if weight.collection == "cache")
        _require_cache_in(self.dtype, caches, node.xpath)
        values = (frame.takes.values, frame.gives.values) if frame else ((), ())
        takes, gives = (tuple(v.dtype for v in side if v and jnp.issubdtype(v.dtype, jnp.floating)) for side in values)
        age = draft.once(_Cast, lambda: next(_ages))
        return draft.once((self, takes, gives), lambda: _Casting(self.dtype, takes, gives, age))


class _Casting(Action):
    label, descends = "cast", True

    def __init__(self, dtype: Any, takes: tuple[Any, ...], gives: tuple[Any, ...], age: int) -> None:
        self.dtype, self.takes, self.gives = dtype, takes, gives
        self.age = age  # greater for a later `sub`

    def _is_overruled(self) -> bool:
        """Whether a later cast is running around this one."""
        active = recorder.current.get()
        around = active.open.frame.inherited if active else ()
        return any(isinstance(action, _Casting) and action.age > self.age for action in around)

    def inherit(self, host: Host, inner: Inner) -> tuple[Host, Inner]:
        """A module with a `dtype` field knows what to keep precise. Any other gets its own params cast."""
        if self._is_overruled():
            return host, inner
        fields = host.fields()
        if "dtype" in fields:
            old = fields["dtype"]
            changes = old is None or (jnp.issubdtype(old, jnp.floating) and jnp.dtype(old) != self.dtype)
            return host.with_fields({"dtype": self.dtype}) if changes else host, inner

        def is_own(held: Held) -> bool:
            return held.path[:-1] == host.path and _is_float(held.value) and held.value.dtype != self.dtype

        def cast(held: Held) -> Any:
            return held.value.astype(self.dtype) if is_own(held) else held.value

        def run(host: Host, args: Args, kwargs: Kwargs) -> Any:
            if self._is_overruled():
                return inner(host, args, kwargs)
            return host.with_params(cast, lambda twin: inner(twin, args, kwargs))

        return host, run if any(map(is_own, host.params())) else inner

    def run(self, visit: Visit) -> Any:
        def lower(value: Any) -> Any:
            return _map_floats(lambda floats: [jnp.asarray(x, self.dtype) for x in floats], value)

        if self._is_overruled():
            return visit.original(*visit.args, **visit.kwargs)
        host, inner, gives = visit.host, visit.inner, self._old_dtypes(visit)
        if visit.frame.kind == "module" and visit.entry.anchor.position is None:
            host, inner = self.inherit(host, inner)
            if "dtype" in visit.frame.fields:
                visit.frame.fields = {**visit.frame.fields, "dtype": host.fields()["dtype"]}
        try:
            out = inner(host, tuple(map(lower, visit.args)), {k: lower(v) for k, v in visit.kwargs.items()})
        except TypeError:  # a later call may bring a cache that the traced one lacked
            held = host.all_variables() if host else ()
            own = (each for each in held if each.collection == "cache" and each.path[: len(host.path)] == host.path)
            _require_cache_in(self.dtype, (each.value for each in own), place_text(visit))
            raise
        # Results that this call has beyond the traced one's go the way of the last.
        return _map_floats(lambda xs: [x.astype(gives[min(i, len(gives) - 1)]) for i, x in enumerate(xs)], out)

    def confirm(self, nodes: Sequence[Expr]) -> None:
        def is_ours(product: Expr) -> bool:
            hits = (hit for frame in reversed(product._place.context.frames) for hit in frame.hits)
            casts = (hit.action for hit in hits if isinstance(hit.action, _Casting))
            return max(casts, key=lambda action: action.age, default=None) is self

        for found in (each for node in nodes for each in contractions(walk(node), params_of(node))):
            dtype = max((symbol.value.dtype for symbol in found.node.arguments), key=lambda dtype: dtype.itemsize)
            if dtype != self.dtype and jnp.issubdtype(dtype, jnp.floating) and is_ours(found.node):
                warn(
                    f"After `cast({self.dtype})`, {found.node.xpath} still computes in {dtype}: its module sets "
                    "the dtype itself, or does not use its `dtype` field. Replace that module to change it."
                )
                return

    def _old_dtypes(self, visit: Visit) -> tuple[Any, ...]:
        given = take_arrays((visit.args, visit.kwargs), _is_float)[0]
        if self.gives and tuple(jax.typeof(x).dtype for x in given) == self.takes:
            return self.gives
        isolated = Isolated(visit.inner, visit.host, visit.args, visit.kwargs)
        rewind = linen_state.rng_checkpoint(visit.host and visit.host.module)
        shapes = jax.eval_shape(lambda: take_arrays(isolated.evaluate()[0], _is_float)[0])
        rewind()
        return tuple(shape.dtype for shape in shapes)


def cast(dtype: Any) -> Replacement:
    """Computes the node in `dtype`, its inner modules too, and casts its results back. Weights stay as stored."""
    try:
        is_float = dtype is not None and jnp.issubdtype(jnp.dtype(dtype), jnp.floating)
    except TypeError:
        is_float = False
    if not is_float:
        raise EditError(f"`cast` takes a floating dtype such as `jnp.bfloat16`, not {dtype!r}.")
    return _Cast(jnp.dtype(dtype))
