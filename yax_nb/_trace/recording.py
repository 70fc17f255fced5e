"""One trace of a program."""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import flax.errors
import flax.linen as nn
import jax

from yax_nb._errors import EditError, TraceError
from yax_nb._trace import callsites, compat, drift, linen, markers, recorder
from yax_nb._trace.actions import Edit
from yax_nb._trace.arguments import Signature, jax_context
from yax_nb._trace.fold import Folder, Place
from yax_nb._trace.grouping import Context
from yax_nb._trace.results import Results
from yax_nb._trace.variables import Inputs
from yax_nb._tree.nodes import Expr, Mox, Setting, walk
from yax_nb._tree.symbols import KeyPath, Var, Weight

if TYPE_CHECKING:
    from yax_nb._trace.program import Program

# `jit` runs no Python for a function that it has cached, and we would see no module. This context is part
# of its cache key. A value is used again only if no cache can hold a module or a function of the user's under it.
_cache_epoch = jax.make_user_context(None)
_epochs = itertools.count()
_clean_epochs: list[int] = []


@contextlib.contextmanager
def _recording(active: recorder.Recorder, epoch: int) -> Iterator[None]:
    is_outermost = recorder.current.get() is None
    token = recorder.current.set(active)
    try:
        with (
            _cache_epoch(epoch),
            nn.intercept_methods(linen.intercept) if is_outermost else contextlib.nullcontext(),
        ):
            yield
    except RecursionError:
        raise TraceError(
            "The model is nested too deeply for Python's stack. Trace a part of it, or turn recursion into a scan."
        ) from None
    finally:
        recorder.current.reset(token)


def _has_users_body(jaxpr: Any) -> bool:
    """JAX may have cached it, with the globals of now."""
    return any(
        callsites.is_users(body.jaxpr.debug_info.func_filename or "") or _has_users_body(body.jaxpr)
        for eqn in jaxpr.eqns
        for body in compat.bodies(eqn)
    )


def trace(program: "Program", signature: Signature, active: recorder.Recorder) -> tuple[Any, Results]:
    """The marked jaxpr, and how to put its results together."""
    notes: list[Results] = []

    def flat(*arrays: Any) -> list[Any]:
        active.begin(arrays)
        args, kwargs, objects = signature.fill(arrays)
        updates = None
        if signature.graph is None:
            out = program.run(active, args, kwargs), ()
        else:
            from yax_nb._trace import nnx

            out, updates = nnx.follow(objects, signature.graph.locations, lambda: program.run(active, args, kwargs))
        results, flat_results = Results.take(*out, updates, objects)
        notes.append(results)
        return flat_results

    try:
        epoch = _clean_epochs.pop()
    except IndexError:
        epoch = next(_epochs)
    try:
        with _recording(active, epoch):
            closed = jax.make_jaxpr(flat)(*signature.avals)
        if not active.entered_nested_trace and not _has_users_body(closed.jaxpr):
            _clean_epochs.append(epoch)
        return closed, notes[0]
    except flax.errors.TraceContextError as error:
        if any(frame.model and frame.model.framework == "nnx" for frame in active.frames.values()):
            raise
        from yax_nb._trace import nnx

        raise nnx.unseen("module") from error
    finally:
        active.end()


class Recording:
    """One trace of a program: its jaxpr, and the tree `mox` that shows it."""

    def __init__(self, program: "Program", signature: Signature) -> None:
        self.program, self.signature, self.context = program, signature, jax_context()
        self._settings = _settings()
        active = recorder.Recorder()
        closed, self._results = trace(program, signature, active)
        self.body, self.hits, self.frames = compat.body_of(closed), active.hits, active.frames
        self.foreign_edits = active.edits - set(program.edits)  # of a Mox or a migrated model that it calls
        symbols = [Var(var.aval) for var in self.body.jaxpr.invars]
        self.inputs = Inputs(symbols, signature.paths, signature.shardings)
        folder = Folder(closed, active.frames, self.inputs)
        context = Context(active.root, Setting(), ())
        children, outputs = folder.fold(context)
        self.consts, self.carried = folder.consts, folder.carried
        self.inputs.know(self.consts, self.carried, children)
        weights = {
            view.weight.symbol: view.weight
            for carried in reversed(folder.carried)
            for view in carried.views
            if view.weight.argument is not None
        }
        variables = _RootHoldings(tuple(weights[symbol] for symbol in symbols if symbol in weights))
        count = self._results.count
        self.mox = Mox(
            tag="module_call",
            name=None,
            children=tuple(children),
            arguments=tuple(symbol for symbol in symbols if symbol not in weights),
            outputs=tuple(outputs[:count]),
            _entrypoint=getattr(program.fn, "__name__", type(program.fn).__name__),
            in_tree=signature.template.treedef,
            out_tree=self._results.treedef,
            rngs=tuple({name: None for frame in active.frames.values() for name in frame.rngs}),
            _params={},
            _variables=variables,
            _setting=context.setting,
            _function=program.fn,
            _locate=lambda: callsites.definition(program.fn),
            _place=Place(context, active.root, (), 0, len(closed.eqns), (), closed.jaxpr.outvars[:count]),
            _program=self,
        )
        self._check(active.sought - active.hits)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.program(*args, **kwargs)

    @cached_property
    def plain(self) -> Any:
        return markers.strip(self.body.jaxpr)

    @cached_property
    def unordered(self) -> frozenset[KeyPath]:
        paths = [weight.argument for weight in self.mox._held() if weight.argument]
        return frozenset(path[:length] for path in paths for length in range(1, len(path)))

    def finish(self, results: Sequence[Any], objects: Sequence[Any] = ()) -> Any:
        """The function's result from the jaxpr's. Updates the NNX objects that the call was given."""
        return self._results.fill(results, objects)

    def require_known(self, carried: set[Edit]) -> None:
        if not carried <= {*self.foreign_edits, *self.program.edits}:
            raise EditError(
                "This model carries the edits of another Mox, perhaps of an earlier run of the same `sub`, and "
                "both would apply. Move its weights over: `new = migrate(edited, original)`, then "
                "`nnx.update(new, nnx.state(model))`."
            )

    def require_unchanged(self) -> None:
        """A new trace runs the function as it is now, which must be what the user looked at and edited."""
        x64, precision, mesh = self._settings
        with jax.enable_x64(x64), jax.default_matmul_precision(precision), jax.sharding.use_abstract_mesh(mesh):
            now = Recording(self.program, self.signature)
        if not drift.alike(drift.primitives(self.mox), drift.primitives(now.mox), self.consts, now.consts):
            raise TraceError(
                f"`{self.mox.entrypoint}` has to be traced again, but it no longer computes what it did when the "
                "Mox was made: a variable, function or class that it uses has changed. Call `make_mox` again."
            )

    def _check(self, missed: set[tuple[Edit, Any]]) -> None:
        hit = {edit for edit, _ in self.hits}
        # A model that carries its edits has no first trace to be compared with.
        for edit, anchor in missed if self.program.attachment else ():
            if edit not in hit:
                raise EditError(
                    f"This model carries an edit of `{anchor.position.kind}`, and its code no longer calls that "
                    "from the same place. Trace the unedited model as it is now, and edit that."
                )
        if "flax.nnx" in sys.modules:
            from yax_nb._trace import nnx_checks

            if self.signature.graph is not None:
                nnx_checks.require_no_stale_closure(self.signature.graph.closures, self.consts.values())
            nnx_checks.require_seen(self.mox)
            if not self.program.edits:
                nnx_checks.notice_type_tests(self.program.fn, self.frames.values())
        for node in walk(self.mox) if self.program.edits else ():
            frame, context = node._place.frame, node._place.context
            rule = context.custom_rule
            if frame and (rule or context.opaque) and any(hit.edit in self.program.edits for hit in frame.hits):
                require_open(node)
                raise EditError(
                    f"In this call {node.xpath} lies inside `{rule}`, whose custom derivative rule knows nothing "
                    "of the edit. Trace this call with `make_mox`, and edit that Mox."
                )


def require_open(node: Expr) -> None:
    if tag := node._place.context.opaque:
        raise EditError(
            f"{node.xpath} lies inside `{tag}`, which has rules or a kernel of its own that would know nothing of "
            f"the edit. Leave it out with `[not(ancestor::{tag})]`, replace `//{tag}` as a whole, or edit the model "
            "first and use the edited Mox in there."
        )


def _settings() -> tuple[Any, ...]:
    config: Any = jax.config
    return config.jax_enable_x64, config.jax_default_matmul_precision, jax.sharding.get_abstract_mesh()


class _RootHoldings:
    def __init__(self, weights: tuple[Weight, ...]) -> None:
        self.weights = weights

    def structure(self) -> Any:
        return jax.tree.structure([0] * len(self.weights))
