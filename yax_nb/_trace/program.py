"""Holds a function with its edits, and runs it under `jax.make_jaxpr`.

JAX traces a flat function from arrays to arrays. `Signature` rebuilds the user's call on the way in, and `Results`
takes its result apart on the way out, so that it can be put together again after each evaluation.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax

from yax_nb._errors import EditError, TraceError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Args, Attachment, Kwargs, Objects, listening, set_to
from yax_nb._frameworks.pytrees import Template, is_tracer, take_arrays
from yax_nb._frameworks.registry import frameworks, is_object, objects_of
from yax_nb._jaxpr import compat
from yax_nb._trace.arguments import Signature
from yax_nb._trace.folding.census import Census
from yax_nb._trace.frames import Plan
from yax_nb._trace.provenance import Provenance
from yax_nb._trace.running.recorder import Recorder
from yax_nb._tree.symbols import KeyPath, plain_keys

# `jit` runs no Python for a function that it has cached, and we would see no module. This context is part of its
# cache key. A value is used again only if no cache can hold a module or a function of the user's under it.
_cache_epoch = jax.make_user_context(None)
_epochs = itertools.count()
_clean_epochs: list[int] = []


@dataclass(frozen=True)
class _Object:
    """Stands for a mutable object in a result, whose arrays are returned apart from it."""

    argument: int | None  # its index among the objects that the call was given, or None if it is new


class Results:
    """Knows how to make a function's result from the flat results of its jaxpr.

    The arrays come in three parts: the result's own, those of the objects in it, and the state that the call changed in
    the objects that it was given. `count` is the number in the first two parts, which the tree shows.
    """

    def __init__(self, template: Template, returned: Objects | None, given: Objects | None, keys: list[Any]) -> None:
        self._template, self._returned, self._given, self._keys = template, returned, given, keys
        self.treedef, inside, _ = template.treedef.children()
        self.count = sum(slot < self.treedef.num_leaves + inside.num_leaves for slot in template.slots)

    @classmethod
    def take(
        cls, out: Any, changes: dict[Any, Any], structure: Objects | None, given: Sequence[Any]
    ) -> tuple["Results", list[Any]]:
        """Takes a result apart, and returns its arrays too. The call made `changes` to the objects `given`."""
        objects, around = take_arrays(out, is_object)
        graph, inside = None, list[Any]()
        if objects:
            graph, keyed = objects_of(objects[0]).take([((), each) for each in objects])
            inside = [array for _, array in keyed]
            indices = {id(each): index for index, each in enumerate(given)}
            out = around.fill(_Object(indices.get(id(each))) for each in objects)
        arrays, template = take_arrays((out, inside, list(changes.values())))
        for leaf in template.statics:
            if hasattr(leaf, "__dict__") and any(map(is_tracer, jax.tree.leaves(list(vars(leaf).values())))):
                raise TraceError(
                    f"The function returns arrays inside a {type(leaf).__name__}, which is no pytree. Return a "
                    "dict or a NamedTuple, or use `jax.tree_util.register_dataclass`."
                )
        return cls(template, graph, structure, list(changes)), arrays

    def paths(self) -> list[KeyPath]:
        """Returns the path of each of the result's own arrays."""
        count = self.treedef.num_leaves
        keyed = jax.tree.leaves_with_path(self.treedef.unflatten([_Object(None)] * count))
        return [plain_keys(keyed[slot][0]) for slot in self._template.slots if slot < count]

    def fill(self, arrays: Sequence[Any], given: Sequence[Any]) -> Any:
        """Returns the function's result, and writes the changed state into the objects `given`."""
        out, inside, state = self._template.fill(arrays)
        if self._given and self._keys and given:
            self._given.update(given, dict(zip(self._keys, state)))
        if self._returned is None:
            return out
        # An object that the function was given and returned must be the caller's own again.
        slots, around = take_arrays(out, lambda leaf: isinstance(leaf, _Object))
        pairs = zip(slots, self._returned.build(inside))
        return around.fill(given[slot.argument] if given and slot.argument is not None else new for slot, new in pairs)


@dataclass(frozen=True)
class Program:
    """A function with the plans of its edits, earliest first."""

    fn: Callable[..., Any]
    plans: tuple[Plan, ...] = ()
    attachment: Attachment | None = None  # if a model carries the plans
    provenance: Provenance = field(default_factory=Provenance)  # one for a trace and all its edits

    def run(self, recorder: Recorder, args: Args, kwargs: Kwargs) -> Any:
        """Runs the function with its edits, inside a trace that is running already."""
        # Each edit's extra inputs were appended to the positional arguments, so the last edit's come off first.
        for plan in reversed(self.plans):
            if count := plan.extra_inputs:
                args, recorder.extra_inputs[plan] = args[:-count], args[-count:]
        return recorder.program(self.plans, self.attachment, lambda _, a, k: self.fn(*a, **k), args, kwargs)

    def trace(self, signature: Signature, recorder: Recorder) -> tuple[compat.Body, Results, Census]:
        """Returns the marked jaxpr, how to put its results together, and its census."""
        results: list[Results] = []

        def flat(*arrays: Any) -> list[Any]:
            recorder.begin(arrays, signature.paths)
            args, kwargs, objects = signature.fill(arrays)

            def run(args: Args, kwargs: Kwargs) -> tuple[Any, dict[Any, Any]]:
                if signature.objects is None:
                    return self.run(recorder, args, kwargs), {}
                return signature.objects.follow(objects, lambda: self.run(recorder, args, kwargs))

            # Each framework reports the calls of its modules to the recorder.
            for framework in frameworks():
                run = functools.partial(framework.follow, run)  # type: ignore[assignment]
            taken, flat_results = Results.take(*run(args, kwargs), signature.objects, objects)
            results.append(taken)
            return flat_results

        try:
            # No test before the `pop`, since another thread could take the last one in between.
            epoch = _clean_epochs.pop()
        except IndexError:
            epoch = next(_epochs)
        with set_to(listening, recorder), _explaining(recorder, self.plans), _cache_epoch(epoch):
            body = compat.body_of(jax.make_jaxpr(flat)(*signature.avals))
        census = Census(body.jaxpr, recorder.stack.frames)
        if not recorder.stack.may_be_cached and not census.has_users_body:
            _clean_epochs.append(epoch)
        return body, results[0], census


@contextmanager
def _explaining(recorder: Recorder, plans: tuple[Plan, ...]) -> Iterator[None]:
    """Replaces the errors of a trace that we can explain better, and ends the recorder in any case."""
    try:
        yield
    except RecursionError:
        raise TraceError(
            "The model is nested too deeply for Python's stack. Trace a part of it, or turn recursion into a scan."
        ) from None
    except Exception as error:
        for framework in frameworks():
            if explained := framework.explain(error):
                raise explained from error
        converts = any(plan.converted for plan in plans)
        if converts and isinstance(error, AttributeError) and isinstance(paths.contents(error.obj), dict):
            raise EditError(
                f"The model reads the `{error.name}` of a kernel from outside its layer, where it is stored in another "
                "form. Leave that layer out of the selection, or read a field of the layer in its place. If this call "
                "was not the traced one, trace it and edit that."
            ) from error
        raise
    finally:
        recorder.end()
