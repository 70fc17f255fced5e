"""`cast`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from yax_nb._edit.contractions import contractions, params_of
from yax_nb._edit.draft import Draft
from yax_nb._edit.records import Recipe
from yax_nb._errors import EditError, warn
from yax_nb._frameworks.interface import Args, Held, Host, Kwargs
from yax_nb._frameworks.pytrees import Skeleton, flatten, is_array, is_atomic, take_arrays
from yax_nb._frameworks.registry import frameworks
from yax_nb._kernels.finding import stored_in, uses_of
from yax_nb._trace.folding.places import hits_around, place_of
from yax_nb._trace.frames import Action, ModuleFrame
from yax_nb._trace.running.actions import Descending, Visit
from yax_nb._trace.running.isolation import Inner
from yax_nb._trace.running.stack import CallStack
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.symbols import KeyPath, shape_of


def _is_float(value: Any) -> bool:
    return is_array(value) and jnp.issubdtype(value.dtype, jnp.floating)


def _map_floats(fn: Any, tree: Any) -> Any:
    """Statistics that are passed in and out stay precise."""

    def is_state(value: Any) -> bool:
        return any(framework.is_state(value) for framework in frameworks())

    kept = {
        id(x)
        for state in filter(is_state, jax.tree.leaves(tree, is_leaf=lambda x: is_atomic(x) or is_state(x)))
        for x in jax.tree.leaves(state)
    }
    floats, template = take_arrays(tree, _is_float)
    if kept.issuperset(map(id, floats)):
        return tree
    return template.fill(old if id(old) in kept else new for old, new in zip(floats, fn(floats)))


def _kernels(draft: Draft) -> set[KeyPath]:
    """The paths of the params that go into a product: as they are, sliced, scaled or as experts."""
    stored = uses_of(draft.recording.mox, draft).by_kernel
    stored = {symbol: uses for symbol, uses in stored.items() if not all(use.is_lookup for use in uses)}
    restored = {found.kernel.path for found in stored_in(draft.modules, draft)}
    return restored | {weight.path for node in draft.nodes for weight in node._held() if weight.symbol in stored}


class _Cast(Recipe):
    label = "cast"
    dtype: np.dtype
    back: bool = True

    def action(self, node: Expr, draft: Draft) -> Action:
        frame = place_of(node).frame
        if frame is None and node.children:
            raise EditError(
                f"{node.xpath} was traced for its dtypes. Cast the module that holds it, or use "
                "`call(lambda x: fn(x.astype(dtype)).astype(x.dtype))`."
            )
        values = (frame.takes.values, frame.gives.values) if frame else ((), ())
        takes, gives = (tuple(v.dtype for v in side if v and jnp.issubdtype(v.dtype, jnp.floating)) for side in values)
        age, kernels = draft.once(_Cast, lambda: (len(draft.earlier), _kernels(draft)))
        return draft.once((self, takes, gives), lambda: _Casting(self, takes, gives, age, kernels))


class _Casting(Descending):
    label = "cast"

    def __init__(
        self, cast: _Cast, takes: tuple[Any, ...], gives: tuple[Any, ...], age: int, kernels: set[KeyPath]
    ) -> None:
        self.dtype, self.back, self.takes, self.gives, self.kernels = cast.dtype, cast.back, takes, gives, kernels
        self.age = age  # greater for a later `sub`

    def _is_overruled(self, stack: CallStack) -> bool:
        """Whether a later cast is running around this one."""
        around = stack.open.frame.in_force.descending
        return any(isinstance(action, _Casting) and action.age > self.age for action in around)

    def inherit(self, host: Host, inner: Inner, stack: CallStack) -> tuple[Host, Inner]:
        """A module with a `dtype` field knows what to keep precise, but may use the field only to initialise.

        So its kernels are cast too, as a library's own layers do. Any other gets all its own params cast.
        """
        if self._is_overruled(stack):
            return host, inner
        fields = host.fields()
        if "dtype" in fields:
            old = fields["dtype"]
            if old is not None and not jnp.issubdtype(old, jnp.floating):
                return host, inner
            host = host if old is not None and jnp.dtype(old) == self.dtype else host.with_fields({"dtype": self.dtype})
            if host.module_ty.__module__.startswith(f"{host.model.framework.library.__name__}."):
                return host, inner

        def is_own(held: Held) -> bool:
            is_meant = "dtype" not in fields or (*host.model.prefix, *held.path) in self.kernels
            return held.path[:-1] == host.path and is_meant and _is_float(held.value) and held.value.dtype != self.dtype

        def cast(held: Held) -> Any:
            return held.value.astype(self.dtype) if is_own(held) else held.value

        def run(host: Host, args: Args, kwargs: Kwargs) -> Any:
            if self._is_overruled(stack) or not any(map(is_own, host.params())):  # only now are kernels restored
                return inner(host, args, kwargs)
            return host.with_params(cast, lambda twin: inner(twin, args, kwargs))

        return host, run

    def run(self, visit: Visit) -> Any:
        if self._is_overruled(visit.recorder.stack):
            return visit.original(*visit.args, **visit.kwargs)
        host, inner, gives = visit.host, visit.inner, self._old_dtypes(visit) if self.back else (self.dtype,)
        if isinstance(visit.frame, ModuleFrame) and visit.hit.anchor.position is None:
            host, inner = self.inherit(host, inner, visit.recorder.stack)
            if "dtype" in visit.frame.fields:
                visit.frame.fields = {**visit.frame.fields, "dtype": host.fields()["dtype"]}
        with self._lowered(visit) as (args, kwargs):
            out = inner(host, args, kwargs)
        # Results that this call has beyond the traced one's go the way of the last.
        return _map_floats(lambda xs: [x.astype(gives[min(i, len(gives) - 1)]) for i, x in enumerate(xs)], out)

    @contextmanager
    def _lowered(self, visit: Visit) -> Iterator[tuple[Args, Kwargs]]:
        """The arguments in our dtype. What the call puts into a dict gets back.

        Caches are in it meanwhile, but for counters, which would stop at 256 in bfloat16.
        """

        def lower(value: Any) -> Any:
            return _map_floats(lambda floats: [jnp.asarray(x, self.dtype) for x in floats], value)

        stores = visit.isolated().stores
        caches = [{key: x for key, x in store.caches().items() if _is_float(x)} for store in stores]
        caches = [{key: x for key, x in found.items() if x.ndim and x.dtype != self.dtype} for found in caches]
        for store, found in zip(stores, caches):
            store.commit({key: lower(x) for key, x in found.items()})
        args, kwargs = tuple(map(lower, visit.args)), {name: lower(x) for name, x in visit.kwargs.items()}
        pairs = zip((*visit.args, *visit.kwargs.values()), (*args, *kwargs.values()))
        copies = [(old, new, flatten(new)[0]) for old, new in pairs if new is not old and type(old) in (list, dict)]
        yield args, kwargs
        for store, found in zip(stores, caches):
            now = store.caches() if found else {}
            store.commit({key: now[key].astype(x.dtype) for key, x in found.items()})
        for old, new, before in copies:
            _write_back(old, new, before)

    def check(self, where: str, expected: Skeleton, got: Skeleton) -> None:
        shapes = [[value and shape_of(value) for value in each.values] for each in (expected, got)]
        if self.back or expected.treedef != got.treedef or shapes[0] != shapes[1]:
            super().check(where, expected, got)

    def confirm(self, nodes: Sequence[Expr]) -> None:
        def is_ours(product: Expr) -> bool:
            casts = (hit.action for hit in hits_around(product) if isinstance(hit.action, _Casting))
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
        isolated = visit.isolated()
        rewind = isolated.rewinder()
        shapes = jax.eval_shape(lambda: take_arrays(isolated.evaluate()[0], _is_float)[0])
        rewind()
        return tuple(shape.dtype for shape in shapes)


def _write_back(container: Any, lowered: Any, before: list[Any]) -> None:
    """Gives a caller's list or dict what the callee has done to its copy in a lower dtype."""
    originals, leaves = flatten(container)[0], flatten(lowered)[0]
    if len(leaves) == len(before) and all(new is old for new, old in zip(leaves, before)):
        return
    unchanged = dict(zip(map(id, before), originals))
    dtype = next(leaf.dtype for leaf in originals if _is_float(leaf))
    arrays, template = take_arrays(lowered, _is_float)
    content = template.fill(unchanged[id(x)] if id(x) in unchanged else x.astype(dtype) for x in arrays)
    container.clear()
    (container.extend if type(container) is list else container.update)(content)


def cast(dtype: DTypeLike, back: bool = True) -> Recipe:
    """Computes the node in `dtype`, its inner modules too. Weights and caches stay as they are stored.

    The results are cast back, unless `back` is False.

    >>> low = yax.sub("//Dense", yax.cast(jnp.bfloat16), mox)
    >>> yax.query("//dot_general/@out_dtype", low), low(variables, x).dtype.name
    (('bfloat16', 'bfloat16'), 'float32')
    """
    try:
        is_float = dtype is not None and jnp.issubdtype(jnp.dtype(dtype), jnp.floating)
    except TypeError:
        is_float = False
    if not is_float:
        raise EditError(f"`cast` takes a floating dtype such as `jnp.bfloat16`, not {dtype!r}.")
    return _Cast(jnp.dtype(dtype), bool(back))
