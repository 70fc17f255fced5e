"""A function with its edits, and how it is run under `jax.make_jaxpr`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax

from yax_nb._errors import EditError, TraceError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Args, Attachment, Kwargs, listening
from yax_nb._frameworks.registry import frameworks
from yax_nb._jaxpr import compat
from yax_nb._trace.arguments import Signature
from yax_nb._trace.folding.census import Census
from yax_nb._trace.frames import Plan
from yax_nb._trace.provenance import Provenance
from yax_nb._trace.results import Results
from yax_nb._trace.running.recorder import Recorder

# `jit` runs no Python for a function that it has cached, and we would see no module. This context is part of its
# cache key. A value is used again only if no cache can hold a module or a function of the user's under it.
_cache_epoch = jax.make_user_context(None)
_epochs = itertools.count()
_clean_epochs: list[int] = []


@dataclass(frozen=True)
class Program:
    fn: Callable[..., Any]
    plans: tuple[Plan, ...] = ()
    attachment: Attachment | None = None  # if a model carries the plans
    provenance: Provenance = field(default_factory=Provenance)  # one for a trace and all its edits

    def run(self, recorder: Recorder, args: Args, kwargs: Kwargs) -> Any:
        """Inside a running trace."""
        for plan in reversed(self.plans):
            if count := plan.extra_inputs:
                args, recorder.extra_inputs[plan] = args[:-count], args[-count:]
        return recorder.program(self.plans, self.attachment, lambda _, a, k: self.fn(*a, **k), args, kwargs)

    def trace(self, signature: Signature, recorder: Recorder) -> tuple[compat.Body, Results, Census]:
        """The marked jaxpr, how to put its results together, and its census."""
        results: list[Results] = []

        def flat(*arrays: Any) -> list[Any]:
            recorder.begin(arrays, signature.paths)
            args, kwargs, objects = signature.fill(arrays)

            def run(args: Args, kwargs: Kwargs) -> tuple[Any, dict[Any, Any]]:
                if signature.objects is None:
                    return self.run(recorder, args, kwargs), {}
                return signature.objects.follow(objects, lambda: self.run(recorder, args, kwargs))

            for framework in frameworks():
                run = functools.partial(framework.follow, run)  # type: ignore[assignment]
            taken, flat_results = Results.take(*run(args, kwargs), signature.objects, objects)
            results.append(taken)
            return flat_results

        try:
            epoch = _clean_epochs.pop()
        except IndexError:
            epoch = next(_epochs)
        with _listening(recorder, self.plans), _cache_epoch(epoch):
            body = compat.body_of(jax.make_jaxpr(flat)(*signature.avals))
        census = Census(body.jaxpr, recorder.stack.frames)
        if not recorder.stack.may_be_cached and not census.has_users_body:
            _clean_epochs.append(epoch)
        return body, results[0], census


@contextmanager
def _listening(recorder: Recorder, plans: tuple[Plan, ...]) -> Iterator[None]:
    token = listening.set(recorder)
    try:
        yield
    except RecursionError:
        raise TraceError(
            "The model is nested too deeply for Python's stack. Trace a part of it, or turn recursion into a scan."
        ) from None
    except Exception as error:
        for explained in filter(None, (each.explain(error) for each in frameworks())):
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
        listening.reset(token)
        recorder.end()
