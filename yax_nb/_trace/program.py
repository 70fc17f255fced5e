"""A function with its edits, and the recordings of it: one for each signature that it was called with."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from yax_nb._errors import YaxError
from yax_nb._interpreter import deep_and_allocating
from yax_nb._trace import recorder
from yax_nb._trace.actions import Edit
from yax_nb._trace.arguments import Signature, jax_context, take_call
from yax_nb._trace.hosts import Args, Kwargs
from yax_nb._trace.pytrees import is_tracer
from yax_nb._trace.recording import Recording
from yax_nb._tree.symbols import path_text

CACHE_SIZE = 32


class Program:
    def __init__(self, fn: Callable[..., Any], edits: Sequence[Edit] = (), attachment: Any = None) -> None:
        self.fn, self.edits, self.attachment = fn, tuple(edits), attachment
        self.base: Recording | None = None  # the recording that the user holds; later ones answer to it
        self.like: Recording | None = None  # for a model that carries its edits: the user's trace of this method
        self._base_key: Hashable = None
        self._cache: OrderedDict[Hashable, Recording] = OrderedDict()
        self._lock = threading.Lock()

    def start(self, signature: Signature) -> Recording:
        self.base = Recording(self, signature)
        self._base_key = signature.key(self.base.unordered)
        self._remember((self.base.context, self._base_key), self.base)
        return self.base

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (active := recorder.current.get()) is not None:
            if self.base is not None and self not in active.checked:
                active.checked.add(self)
                # Edits of the caller's may have changed the weights, so that we alone cannot run on them.
                if self.edits and not any(layer.edits for layer in active.open.layers):
                    self._record_again(take_call(args, kwargs)[0])
                else:
                    self.base.require_unchanged()
            return self.run(active, args, kwargs)  # so that the outer tree has our modules too
        recording, arrays, objects = self.prepare(args, kwargs)
        require_values(arrays, recording.signature)
        return recording.finish(jax.core.eval_jaxpr(recording.plain, recording.body.consts, *arrays), objects)

    def run(self, active: recorder.Recorder, args: Args, kwargs: Kwargs) -> Any:
        for edit in reversed(self.edits):
            if count := edit.extra_inputs:
                args, active.extra_inputs[edit] = args[:-count], args[-count:]
        return active.program(self.edits, self.fn, args, kwargs, self.attachment)

    def prepare(self, args: Args, kwargs: Kwargs) -> tuple[Recording, list[Any], list[Any]]:
        """The recording for a call, the call's arrays, and its NNX objects."""
        signature, arrays, objects = take_call(args, kwargs)
        key = (jax_context(), signature.key(self.base.unordered if self.base else frozenset()))
        with self._lock:
            recording = self._cache.get(key)
        if recording is None:
            recording = self._record_again(signature)
        self._remember(key, recording)
        return recording, arrays, objects

    @deep_and_allocating
    def _record_again(self, signature: Signature) -> Recording:
        if self.base is None:
            recording = Recording(self, signature)
            for edit in self.edits if self.like else ():
                edit.review(self.like, recording, may_miss=True)  # a model must run in every mode
            return recording
        # Once a static argument has been changed in place, the first call cannot be made again.
        if self.base.signature.key(self.base.unordered) == self._base_key:
            self.base.require_unchanged()
        recording = Recording(self, signature)
        if self.edits and recording.signature.graph is not None:
            self.base.require_known(recording.foreign_edits)
        for edit in self.edits:
            edit.review(self.base, recording)
        return recording

    def _remember(self, key: Hashable, recording: Recording) -> None:
        if any(map(is_tracer, recording.body.consts)):
            return  # the function closes over a value of a trace that will end
        with self._lock:
            self._cache[key] = recording
            self._cache.move_to_end(key)
            if len(self._cache) > CACHE_SIZE:
                self._cache.popitem(last=False)


def require_values(arrays: Sequence[Any], signature: Signature) -> None:
    for array, path in zip(arrays, signature.paths):
        if isinstance(array, jax.ShapeDtypeStruct):
            raise YaxError(
                f"Argument {path_text(path)} is a ShapeDtypeStruct, and running needs real arrays. "
                "Pass weights from `model.init` or a checkpoint, or ask `jax.eval_shape(mox, ...)` for shapes."
            )
