"""`cast`, which computes a node in another dtype. `cast_flow.py` says which values keep their precision."""

from collections.abc import Callable, Iterator, Sequence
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
from yax_nb._recipes.cast_flow import CastChoices, CastFlow, ModuleMethod, arrays_by_path
from yax_nb._trace.folding.places import hits_around, place_of
from yax_nb._trace.frames import Action, ModuleFrame
from yax_nb._trace.running.actions import Descending, Visit
from yax_nb._trace.running.isolation import Inner
from yax_nb._trace.running.stack import CallStack
from yax_nb._tree.nodes import Expr, walk
from yax_nb._tree.symbols import KeyPath, shape_of


def _is_float(value: Any) -> bool:
    return is_array(value) and jnp.issubdtype(value.dtype, jnp.floating)


def _map_floats(fn: Callable[[KeyPath, Any], Any], tree: Any) -> Any:
    """Maps each float, given with its path. Statistics that are passed in and out stay precise."""

    def is_state(value: Any) -> bool:
        return any(framework.is_state(value) for framework in frameworks())

    kept = {
        id(x)
        for state in filter(is_state, jax.tree.leaves(tree, is_leaf=lambda x: is_atomic(x) or is_state(x)))
        for x in jax.tree.leaves(state)
    }
    arrays = arrays_by_path(tree)
    if all(id(x) in kept or not _is_float(x) for _, x in arrays):
        return tree
    return take_arrays(tree)[1].fill(fn(path, x) if _is_float(x) and id(x) not in kept else x for path, x in arrays)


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
        flow = draft.once(CastFlow, lambda: CastFlow(draft))
        flow.add(node)
        return draft.once((self, takes, gives), lambda: _Casting(self, takes, gives, flow.choices, draft))


class _Casting(Descending):
    label = "cast"

    def __init__(
        self, cast: _Cast, takes: tuple[Any, ...], gives: tuple[Any, ...], choices: CastChoices, draft: Draft
    ) -> None:
        self.dtype, self.back, self.takes, self.gives = cast.dtype, cast.back, takes, gives
        self.choices, self.plan = choices, draft.plan
        self.age = len(draft.earlier)  # greater for a later `sub`

    def _is_overruled(self, stack: CallStack) -> bool:
        """Whether a later cast is running around this one."""
        around = stack.open.frame.in_force.descending
        return any(isinstance(action, _Casting) and action.age > self.age for action in around)

    def inherit(self, host: Host, inner: Inner, stack: CallStack) -> tuple[Host, Inner]:
        """A module with a `dtype` field knows what to keep precise, but may use the field only to initialise.

        So its kernels are cast too, as a library's own layers do. Any other gets its own params cast, but for
        masks and frequencies. Both get their activations cast, which a precise value may have promoted on the way.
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
            if held.path[:-1] != host.path or not _is_float(held.value) or held.value.dtype == self.dtype:
                return False
            if self._known_path(held, stack) in self.choices.kernels:
                return True
            return "dtype" not in fields and not self._is_table(held, stack)

        def cast(held: Held) -> Any:
            return held.value.astype(self.dtype) if is_own(held) else held.value

        def with_params(host: Host, args: Args, kwargs: Kwargs) -> Any:
            if not any(map(is_own, host.params())):  # only now are kernels restored
                return inner(host, args, kwargs)
            return host.with_params(cast, lambda twin: inner(twin, args, kwargs))

        def run(host: Host, args: Args, kwargs: Kwargs) -> Any:
            if self._is_overruled(stack):
                return inner(host, args, kwargs)
            method = self._method(host, stack)
            given = arrays_by_path((args, kwargs)) if method.path in self.choices.kernel_owners else []
            due = {path[1:] for path, x in given if x.dtype != self.dtype and self.choices.lowers(method, path[1:])}
            if not due:
                return with_params(host, args, kwargs)
            with self._lowered_arguments(args, kwargs, lambda path, _: path in due) as (args, kwargs):
                return with_params(host, args, kwargs)

        return host, run

    def run(self, visit: Visit) -> Any:
        stack = visit.recorder.stack
        if self._is_overruled(stack):
            return visit.original(*visit.args, **visit.kwargs)
        host, inner, method = visit.host, visit.inner, None
        gives = self._old_dtypes(visit) if self.back else ()
        if isinstance(visit.frame, ModuleFrame) and visit.hit.anchor.position is None:
            method = self._method(host, stack)
            host, inner = self.inherit(host, inner, stack)
            if "dtype" in visit.frame.fields:
                visit.frame.fields = {**visit.frame.fields, "dtype": host.fields()["dtype"]}

        def is_due(path: KeyPath, x: Any) -> bool:
            return method is None or self._holds(x) or self.choices.lowers(method, path)

        def result(path: KeyPath, x: Any) -> Any:
            if self.back:
                return x.astype(old.get(path, gives[-1]))  # results beyond the traced ones go the way of the last
            return x if (method, path) in self.choices.precise_results and not self._holds(x) else x.astype(self.dtype)

        with self._lowered_caches(visit), self._lowered_arguments(visit.args, visit.kwargs, is_due) as (args, kwargs):
            out = inner(host, args, kwargs)
        old = dict(zip((path for path, x in arrays_by_path(out) if _is_float(x)), gives))
        return _map_floats(result, out)

    def _holds(self, x: Any) -> bool:
        """Whether our dtype loses nothing of this float."""
        return x.dtype == self.dtype or x.dtype.itemsize < self.dtype.itemsize

    def _known_path(self, held: Held, stack: CallStack) -> KeyPath:
        """Returns the path that a variable had in the edited tree, where rolled blocks are all the first."""
        layers = (layer for layer in reversed(stack.open.layers) if self.plan in layer.plans)
        return next((layer.path_of(held) for layer in layers), held.path)

    def _method(self, host: Host, stack: CallStack) -> ModuleMethod:
        path = self._known_path(Held("params", host.path, None, homes=host.homes), stack)
        return ModuleMethod(path, host.module_ty.__name__, host.method)

    def _is_table(self, held: Held, stack: CallStack) -> bool:
        """Whether a variable holds a mask, positions or frequencies that our dtype would round."""
        return self._known_path(held, stack) in self.choices.precise_variables and not self._holds(held.value)

    @contextmanager
    def _lowered_arguments(
        self, args: Args, kwargs: Kwargs, is_due: Callable[[KeyPath, Any], bool]
    ) -> Iterator[tuple[Args, Kwargs]]:
        """Yields the arguments with the due floats in our dtype. What the call puts into a list or dict gets back."""

        def lower(name: int | str, value: Any) -> Any:
            return _map_floats(lambda path, x: jnp.asarray(x, self.dtype) if is_due((name, *path), x) else x, value)

        new_args = tuple(lower(position, x) for position, x in enumerate(args))
        new_kwargs = {name: lower(name, x) for name, x in kwargs.items()}
        pairs = zip((*args, *kwargs.values()), (*new_args, *new_kwargs.values()))
        copies = [(old, new, flatten(new)[0]) for old, new in pairs if new is not old and type(old) in (list, dict)]
        yield new_args, new_kwargs
        for old, new, before in copies:
            _write_back(old, new, before)

    @contextmanager
    def _lowered_caches(self, visit: Visit) -> Iterator[None]:
        """Caches are in our dtype meanwhile, but for tables, and for counters, which would stop at 256 in bfloat16."""
        stores, stack = visit.isolated().stores, visit.recorder.stack
        caches = [{key: x for key, x in store.caches().items() if _is_float(x)} for store in stores]
        caches = [{key: x for key, x in found.items() if x.ndim and x.dtype != self.dtype} for found in caches]
        variables = visit.host.all_variables() if visit.host is not None and any(caches) else ()
        tables = {id(held.value) for held in variables if _is_float(held.value) and self._is_table(held, stack)}
        caches = [{key: x for key, x in found.items() if id(x) not in tables} for found in caches]
        for store, found in zip(stores, caches):
            store.commit({key: jnp.asarray(x, self.dtype) for key, x in found.items()})
        yield
        for store, found in zip(stores, caches):
            now = store.caches() if found else {}
            store.commit({key: now[key].astype(x.dtype) for key, x in found.items()})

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
                    "the dtype itself, does not use its `dtype` field, or mixes in a value that stays precise, such as "
                    "a mask or a timestep. To lower this product too, select it and `cast` again."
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

    In a module it lowers what reaches a product, as `dtype=` by hand does. Masks, timesteps, positions and tables of
    frequencies keep their precision. A selected equation or function gets all its floats in `dtype`.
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
