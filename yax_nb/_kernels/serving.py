"""The action that hands a module its kernels, although they are stored in another form."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import source_info_util

from yax_nb._errors import EditError
from yax_nb._frameworks import paths
from yax_nb._frameworks.interface import Args, Host, Kwargs
from yax_nb._frameworks.placement import Stack, named_sharding, padded
from yax_nb._frameworks.pytrees import is_array
from yax_nb._jaxpr import compat
from yax_nb._jaxpr.walker import BodyRun
from yax_nb._kernels.converting import restored
from yax_nb._kernels.deferring import Deferred, Deferring
from yax_nb._kernels.finding import Kernel, OnKernels
from yax_nb._kernels.forms import Form
from yax_nb._trace.frames import Frame
from yax_nb._trace.running.actions import Around, Rebuild, Visit
from yax_nb._tree.symbols import KeyPath, path_text, starts_with


class Serving(Around, OnKernels):
    """At a call that reads the kernels. It runs around all other actions, which so see the model's own layout."""

    rank = 1

    def __init__(self, label: str) -> None:
        self.label = label
        self.served: dict[KeyPath, tuple[Kernel, Form]] = {}  # by path in the module
        self.kernels: list[Kernel] = []  # those that it is the first to serve, and so merges

    def forms(self, around: Frame | None = None) -> dict[KeyPath, tuple[Kernel, Form]]:
        return {path: each for path, each in self.served.items() if not self._is_served_around(around, each[0])}

    def concerns(self, below: KeyPath) -> bool:
        return any(starts_with(below, path) for path in self.served)

    def merged(self, read: Callable[[KeyPath], Any], iterations: tuple[int, ...] | None) -> dict[KeyPath, Any]:
        own = (item for item in self.served.values() if item[0] in self.kernels)
        return {kernel.place or (): restored(kernel, form, read) for kernel, form in own}

    def _is_served_around(self, frame: Frame | None, kernel: Kernel) -> bool:
        actions = (hit.action for outer in (frame.lineage() if frame else ()) for hit in outer.hits)
        return any(
            kernel is other for each in actions if isinstance(each, Serving) for other, _ in each.served.values()
        )

    def run(self, visit: Visit) -> Any:
        due: dict[KeyPath, Deferred] = {}
        if not visit.host.is_initializing():
            due = {path: kernel for path in self.served if (kernel := self._deferred(visit, path))}
        if not due:
            return visit.inner(visit.host.isolated(), visit.args, visit.kwargs)
        kernels: dict[KeyPath, Any] = {}

        def served(host: Host, args: Args, kwargs: Kwargs) -> Any:
            return host.with_arrays(kernels, lambda twin: visit.inner(twin, args, kwargs))

        def run(*arrays: Any) -> list[Any]:
            visit.recorder.stack.open.restart()
            kernels.update(zip(due, arrays))
            return isolated.run()

        isolated = visit.isolated(served)
        body = compat.body_of(
            jax.make_jaxpr(run)(*(jax.eval_shape(each.restore, each.stored) for each in due.values()))
        )
        return isolated.finish(Deferring().run(body, list(due.values()), BodyRun(())))

    def _deferred(self, visit: Visit, path: KeyPath) -> Deferred | None:
        (kernel, form), stored = self.served[path], paths.contents(visit.host.read(path))
        if not isinstance(stored, dict) and self._is_served_around(visit.frame.parent, kernel):
            return None
        where = path_text((*visit.frame.path, *path))
        if (stack := form.stack_of(stored, [Stack(), kernel.stack])) is None:
            raise EditError(
                f"{where} is not stored as `{self.label}` stores it. Pass `migrate(edited, weights)`."
                if is_array(stored) or stored is None
                else f"{where} does not have the arrays and shapes that this `{self.label}` stores. Pass weights that "
                "were migrated for this very edit, and make edits that reshape or map a kernel before it."
            )
        stored, sharding = form.as_stored(stored, where), named_sharding(kernel.like)
        spec = padded(sharding.spec, len(kernel.shape)) if sharding else ()
        restore = functools.partial(form.restore, stack=stack, spec=spec if stack.axes else kernel.stack.remove(spec))

        here = source_info_util.current().traceback

        def as_node(fn: Callable[..., Any], *args: Any) -> Any:
            notes = {"function": form.codec.source, "path": visit.frame.path}
            with source_info_util.user_context(here):  # or its equations would pass for the module's own code
                return visit.recorder.function(self.label, (self.label, path), fn, args, {}, **notes)

        return Deferred(form, stored, restore, as_node, None if stack.axes else tuple(range(len(form.matrices.shape))))


class Owning(Serving, Rebuild):
    """At every call of the module that declares the kernels, in any method."""

    def can_set_up(self, around: Frame) -> bool:
        return all(form.keeps_layout or self._is_served_around(around, kernel) for kernel, form in self.served.values())
