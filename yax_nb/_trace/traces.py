"""Runs a Mox: evaluates the recording that fits the call, and makes one if there is none.

A Mox behaves like a jitted function. Other shapes or static values cause a new trace, with the same edits. Each new
trace is checked against the first one, because that is the one that the user has seen and edited.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from yax_nb._errors import EditError, YaxError
from yax_nb._frameworks.interface import Args, Kwargs
from yax_nb._frameworks.pytrees import is_tracer
from yax_nb._trace.arguments import Signature, jax_context, take_call
from yax_nb._trace.program import Program
from yax_nb._trace.recording import Recording
from yax_nb._trace.running.recorder import Recorder, running_recorder
from yax_nb._trace.running.rewriting import review
from yax_nb._tree.nodes import Mox, require_root
from yax_nb._tree.symbols import KeyPath, path_text

CACHE_SIZE = 32


class Traces:
    """The recordings of one program, one for each signature that it was called with."""

    def __init__(self, program: Program, like: Mox | None = None) -> None:
        self.program = program
        self._like = like  # for a model that carries its edits: the user's trace of it
        self._base: Recording | None = None  # the recording that the user holds; later ones answer to it
        self._base_key: Hashable = None
        self._cache: OrderedDict[Hashable, Recording] = OrderedDict()
        self._lock = threading.Lock()

    def start(self, signature: Signature) -> Recording:
        """Makes the first recording, whose tree the user gets."""
        self._base = Recording(self.program, signature, self)
        self._check(self._base, None)
        self._base_key = signature.key(self._base.unordered)
        self._remember((self._base.context, self._base_key), self._base)
        return self._base

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (recorder := running_recorder()) is None:
            recording, arrays, objects = self.prepare(args, kwargs)
            require_values(arrays, recording.signature)
            results = jax.core.eval_jaxpr(recording.plain, recording.body.consts, *arrays)
            # A constant result is a literal of the jaxpr, which may be a Python number.
            return recording.finish([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in results], objects)
        # We are called inside another trace. Check once there that the function has not changed.
        if self._base is not None and self not in recorder.checked:
            recorder.checked.add(self)
            # Edits of the caller's may have changed the weights, so that we alone cannot run on them.
            if self.program.plans and not any(program.plans for program in recorder.stack.open.programs):
                self._record_again(take_call(args, kwargs)[0])
            else:
                self._base.require_unchanged()
        return self.program.run(recorder, args, kwargs)  # so that the outer tree has our modules too

    def prepare(self, args: Args, kwargs: Kwargs) -> tuple[Recording, list[Any], list[Any]]:
        """Returns the recording for a call, the call's arrays, and its objects."""
        signature, arrays, objects = take_call(args, kwargs)
        key = (jax_context(), signature.key(self._base.unordered if self._base else frozenset()))
        with self._lock:
            recording = self._cache.get(key)
        if recording is None:
            recording = self._record_again(signature)
        self._remember(key, recording)
        return recording, arrays, objects

    def _record_again(self, signature: Signature) -> Recording:
        """Traces the program for another signature, and refuses weights that belong to other edits."""
        base = self._base
        # Once a static argument has been changed in place, the first call cannot be made again.
        if base and base.signature.key(base.unordered) == self._base_key:
            base.require_unchanged()
        recorder = Recorder()
        try:
            recording = Recording(self.program, signature, self, recorder)
        except YaxError:
            if base and self.program.plans:  # two runs of one `sub` claim the same weights, which fails the trace
                base.require_known(recorder.plans)
            raise
        except Exception as error:
            # If the call has weights that some edit added and the first call lacked, they are the likely cause.
            unknown = set(signature.paths).difference(base.signature.paths) if base else ()
            if added := sorted(filter(self.program.provenance.is_added, unknown), key=repr):
                raise _other_edit(added[0][1:]) from error
            raise
        if base and self.program.plans and any(frame.model.location for frame in recording.module_frames):
            base.require_known(recording.foreign_plans)
        if base and (ignored := recording.ignored_additions(base)):
            raise _other_edit(ignored[0])
        self._check(recording, base.mox if base else self._like)
        if base:
            review(base.reports, recording.reports, self.program.plans)
        return recording

    def _check(self, recording: Recording, first: Mox | None) -> None:
        """Runs the plans' own checks. `first` is the Mox that the user holds, or None if this recording is that."""
        for plan in self.program.plans:
            for check in plan.checks:
                check(plan, recording.mox, first)

    def _remember(self, key: Hashable, recording: Recording) -> None:
        """Caches a recording, and drops the least recently used one if there are too many."""
        if any(map(is_tracer, recording.body.consts)):
            return  # the function closes over a value of a trace that will end
        with self._lock:
            self._cache[key] = recording
            self._cache.move_to_end(key)
            if len(self._cache) > CACHE_SIZE:
                self._cache.popitem(last=False)


def _other_edit(path: KeyPath) -> EditError:
    return EditError(
        f"These weights have {path_text(path)}, from an edit that this Mox lacks. Call the Mox that they were migrated "
        "for, or pass what `merge` makes of them."
    )


def traces_of(mox: Any) -> Traces:
    """Returns what runs when the root `mox` is called."""
    traces = require_root(mox)._runner
    assert isinstance(traces, Traces)
    return traces


def require_values(arrays: Sequence[Any], signature: Signature) -> None:
    """Refuses a call that has a `ShapeDtypeStruct` in place of an array."""
    for array, path in zip(arrays, signature.paths):
        if isinstance(array, jax.ShapeDtypeStruct):
            raise YaxError(
                f"Argument {path_text(path)} is a ShapeDtypeStruct, and running needs real arrays. "
                "Pass weights from `model.init` or a checkpoint, or ask `jax.eval_shape(mox, ...)` for shapes."
            )
