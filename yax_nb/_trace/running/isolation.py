"""Runs a call inside a JAX transform although it changes state: variables, or a list that it was given.

A tracer that is written to such state would leak out of the transform. So each `Store` undoes the call's changes
inside, they leave as further results, and the store makes them again outside. For example,
`isolated.finish(jax.checkpoint(isolated.run)())` is the call under `remat`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import jax

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Args, Kwargs, Store, set_to
from yax_nb._frameworks.pytrees import (
    Flattened,
    Skeleton,
    Template,
    flatten,
    is_array,
    is_atomic,
    is_tracer,
    take_arrays,
)
from yax_nb._frameworks.registry import frameworks, is_object

Inner = Callable[[Any, Args, Kwargs], Any]  # makes a call on a host, or on None if it is no module's


_filled: ContextVar[tuple[dict[Any, Any], ...]] = ContextVar("yax_filled", default=())


def filling(values: dict[Any, Any]) -> AbstractContextManager[None]:
    """Has what a call puts into this dict carried out of the transforms that edits put around it, like its state."""
    return set_to(_filled, (*_filled.get(), values))


class _Containers(Store):
    """Lists, dicts and the attributes of pytrees among the arguments, which the callee may fill for its caller."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.containers = [value for value in values if type(value) in (list, dict)]

        def note(value: Any) -> bool:
            """Collects the attributes of each pytree node. It is an `is_leaf` only to be shown every node."""
            if hasattr(value, "__dict__") and not is_object(value) and not jax.tree_util.all_leaves([value]):
                self.containers.append(vars(value))
            return is_atomic(value)

        jax.tree.leaves(list(values), is_leaf=note)

    def enter(self, host: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        self.before = [(container.copy(), flatten(container)) for container in self.containers]
        return host, args, kwargs

    def leave(self) -> dict[Any, Any]:
        changes = {}
        for index, (container, (before, (leaves, treedef))) in enumerate(zip(self.containers, self.before)):
            now, structure = flatten(container)
            if structure != treedef or any(new is not old for new, old in zip(now, leaves)):
                changes[index] = container.copy()
                self.commit({index: before})
        return changes

    def read(self, key: Any) -> Any:
        return self.containers[key].copy()

    def commit(self, changes: dict[Any, Any]) -> None:
        for index, content in changes.items():
            container = self.containers[index]
            container.clear()
            (container.extend if type(container) is list else container.update)(content)


class Isolated:
    """Makes a call a pure function. Call `run` inside the transform, and `finish` outside with what came out."""

    def __init__(self, inner: Inner, host: Any, args: Args, kwargs: Kwargs) -> None:
        self.inner, self.call = inner, (host, args, kwargs)
        stores = (framework.store(host, args, kwargs) for framework in frameworks())
        self.stores: list[Store] = [*filter(None, stores), _Containers([*args, *kwargs.values(), *_filled.get()])]
        self._kept: set[tuple[Store, Any]] = set()  # the changes that `finish` leaves out; see `keep`

    def rewinder(self) -> Callable[[], Any]:
        """Returns a function that winds the call's random streams back to where they are now."""
        rewinders = [store.rewinder() for store in self.stores]
        return lambda: [rewind() for rewind in rewinders]

    def evaluate(self) -> tuple[Any, list[dict[Any, Any]]]:
        """Makes the call and undoes its changes. Returns its result, and those changes for each store."""
        call, entered = self.call, []
        try:
            for store in self.stores:
                call = store.enter(*call)
                entered.append(store)
            host, args, kwargs = call
            out = self.inner(host.isolated() if host else None, args, kwargs)
            for store in entered:
                out = store.returned(out)
        finally:
            changes = [store.leave() for store in entered]
        return out, changes

    def run(self) -> list[Any]:
        """Makes the call, and returns the tracers in its result and its changes. The rest is kept for `finish`."""
        out, changes = self.evaluate()
        self.keys = [list(changed) for changed in changes]
        made, rest = take_arrays(out, lambda x: is_object(x) and not any(store.has(x) for store in self.stores))
        if made:
            out = rest.fill(Flattened(*jax.tree.flatten(each)) for each in made)
        arrays, self.template = take_arrays((out, [list(changed.values()) for changed in changes]), is_tracer)
        return arrays

    def keep(self, array: Any, results: Sequence[Any]) -> list[Any]:
        """Has `finish` leave this stored array in its place. Returns the `results` of `run` that would replace it."""
        dropped = []
        # The last store is `_Containers`, which holds no variables.
        for store, keys, values in zip(self.stores[:-1], self.keys, self.template.fill(results)[1]):
            found = {key: value for key, value in zip(keys, values) if paths.contents(store.read(key)) is array}
            self._kept.update((store, key) for key in found)
            dropped += jax.tree.leaves(list(found.values()))
        return dropped

    def finish(self, arrays: Sequence[Any]) -> Any:
        """Takes what the transform has made of the results of `run`. Commits the changes, and returns the result."""
        out, values = self.template.fill(arrays)
        for store, keys, changed in zip(self.stores, self.keys, values):
            store.commit({key: value for key, value in zip(keys, changed) if (store, key) not in self._kept})
        treedef: jax.tree_util.PyTreeDef
        opened, treedef = jax.tree.flatten(out, lambda x: isinstance(x, Flattened) or is_atomic(x))
        if any(isinstance(x, Flattened) for x in opened):
            return treedef.unflatten(x.treedef.unflatten(x.leaves) if isinstance(x, Flattened) else x for x in opened)
        return out


def either(predicate: Any, first: Inner, second: Inner, host: Any, args: Args, kwargs: Kwargs, label: str) -> Any:
    """Chooses between two ways of making one call, as `lax.cond` does.

    Each sees the state and random streams as they are now. `label` names the edit in an error.
    """
    isolated = Isolated(first, host, args, kwargs)
    rewind = isolated.rewinder()
    branches = [_stage(isolated, first)]
    rewind()
    branches.append(_stage(isolated, second))
    # Both branches must return the same state: for each store, all that either of them changes.
    keys = [list(dict.fromkeys((*a, *b))) for a, b in zip(branches[0][2], branches[1][2])]
    templates: list[tuple[Template, Skeleton]] = []

    def run(closed: Any, template: Template, changed: list[list[Any]]) -> list[Any]:
        out, values = template.fill(jax.core.eval_jaxpr(closed.jaxpr, closed.consts))
        known = [dict(zip(*pair)) for pair in zip(changed, values)]
        state = [
            [own[key] if key in own else store.read(key) for key in wanted]
            for store, own, wanted in zip(isolated.stores, known, keys)
        ]
        arrays, whole = take_arrays((out, state), is_array)
        templates.append((whole, Skeleton.of((out, state))))
        if not templates[0][1].matches(templates[-1][1]):
            raise EditError(
                f"`{label}` is to be on in some iterations only, so it must give the same results and state "
                f"as the original. One gives {templates[0][1]}, the other {templates[-1][1]}."
            )
        return arrays

    arrays = jax.lax.cond(predicate, lambda: run(*branches[0]), lambda: run(*branches[1]))
    isolated.template, isolated.keys = templates[0][0], keys  # it finishes with what either branch changes
    return isolated.finish(arrays)


def _stage(isolated: Isolated, inner: Inner) -> tuple[Any, Template, list[list[Any]]]:
    """Traces one way of making the call. Returns its jaxpr, the form of its results, and the keys that it changes."""
    isolated.inner = inner
    closed = jax.make_jaxpr(lambda: isolated.run())()  # a new function each time, or JAX would reuse its trace
    return closed, isolated.template, isolated.keys
