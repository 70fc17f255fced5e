"""Traces a call with stand-ins in the places of some weights, and makes sure that it leaves those as they are.

A write to a stand-in could not be stored: it would be lost, or a decoded or lowered copy would replace the weight.
But a lifted transform hands every param back, so a new array is no proof of a write. The one test is whether the
array that the call leaves behind is, in its jaxpr, the very input that it was given.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import DROP, Args, Host, Kwargs
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.forwarding import forwarded
from yax_nb._jaxpr.walker import BodyRun, Walker
from yax_nb._trace.running.isolation import Inner, Isolated
from yax_nb._tree.symbols import KeyPath, path_text


class StandIns:
    """The call is traced at once, as `body`: a function of the stand-ins, whose last results are what it left of them.

    `changes` has an abstract array in its box or variable for each stand-in, and `DROP` for what is to be hidden.
    Its paths are those of the host's model. With no host they are places among the arguments.
    """

    def __init__(self, changes: Mapping[KeyPath, Any], inner: Inner, host: Any, args: Args, kwargs: Kwargs) -> None:
        self.paths = [path for path, holder in changes.items() if holder is not DROP]
        left: list[Any] = []

        def call(read: Any, host: Host | None, args: Args, kwargs: Kwargs) -> Any:
            """Makes the call, and notes what it leaves in the places of the stand-ins."""
            out = inner(host, args, kwargs)
            left.extend(paths.contents(read(path)) for path in self.paths)
            return out

        def swapped(changes: Mapping[KeyPath, Any], host: Host | None, args: Args, kwargs: Kwargs) -> Any:
            """Makes the call with `changes` put into the host's weights, or into the arguments."""
            if host is not None:
                return host.with_weights(changes, lambda twin: call(twin.read, twin, args, kwargs))
            with paths.swapped({**dict(enumerate(args)), **kwargs}, changes) as arguments:
                return call(functools.partial(paths.read, arguments), None, *paths.rewrite_call(arguments, {}))

        def run(*arrays: Any) -> list[Any]:
            filled = {path: paths.refilled(changes[path], array) for path, array in zip(self.paths, arrays)}
            self._isolated.inner = functools.partial(swapped, {**changes, **filled})
            results = [*self._isolated.run(), *(0 if array is None else array for array in left)]
            self._isolated.inner = inner  # no tracer may outlive its trace
            left.clear()
            return results

        self._isolated = Isolated(inner, host, args, kwargs)
        self.rewind = self._isolated.rewinder()
        self.body = compat.body_of(jax.make_jaxpr(run)(*(paths.contents(changes[path]) for path in self.paths)))
        self._count, kept = len(self.body.jaxpr.outvars) - len(self.paths), forwarded(self.body.jaxpr)
        # These are the paths at which the call leaves something other than the stand-in that it was given.
        self.written = [path for at, path in enumerate(self.paths) if kept.get(self._count + at) != at]

    def finish(self, walker: Walker, values: Sequence[Any], then: Any = lambda value, run: value) -> Any:
        """Evaluates the call with these values for the stand-ins. `then` makes an array of each result."""
        if self.written:
            raise EditError(
                f"The model writes to a param in its call, {path_text(self.written[0])}, as some weight norms and "
                "spectral norms do. This edit hands it a changed copy, so the write would be lost or spoil the "
                "stored weight. Leave that module out of the selection, or edit it with `wrap`."
            )
        results = walker.run(self.body, values, run := BodyRun(()))
        return self._isolated.finish([then(result, run) for result in results[: self._count]])
