"""Makes one trace of a program, and the tree that shows it.

The root of every Mox points to its `Recording`, and `recording_of(mox)` is how the other packages get at the jaxpr, the
frames and the signature behind a tree.
"""

import gc
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import jax

from yax_nb._errors import EditError, TraceError
from yax_nb._jaxpr import markers
from yax_nb._jaxpr.wiring import Wiring, WiringDifference, differences
from yax_nb._trace import callsites, checks
from yax_nb._trace.arguments import Signature, jax_context
from yax_nb._trace.folding.fold import TreeBuilder
from yax_nb._trace.folding.grouping import EquationContext
from yax_nb._trace.folding.spans import JaxprSpan, span_of
from yax_nb._trace.folding.variables import Inputs
from yax_nb._trace.forms.boundary import wiring_by_place
from yax_nb._trace.frames import ModuleFrame, Plan, tokens
from yax_nb._trace.program import Program
from yax_nb._trace.running.recorder import Recorder
from yax_nb._tree.node import Setting
from yax_nb._tree.nodes import Expr, Mox, preorder, require_root, walk
from yax_nb._tree.reading import Function
from yax_nb._tree.snippets import place
from yax_nb._tree.symbols import KeyPath, Symbol, Var, Weight, origin_of, stored_of


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses garbage collection. A trace's objects all stay alive, and searching them takes a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Recording:
    """A program's jaxpr for one signature, and the tree `mox` that shows it. Calling that Mox calls `runner`."""

    @collector_paused()
    def __init__(
        self,
        program: Program,
        signature: Signature,
        runner: Callable[..., Any] | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        self.program, self.signature, self.context = program, signature, jax_context()
        self._settings = _settings()
        # Trace, and keep what the recorder has seen.
        recorder = recorder or Recorder()
        self.body, self._results, census = program.trace(signature, recorder)
        self.hits, self.frames, self.reports = recorder.hits, recorder.stack.frames, recorder.reports
        self.kept_whole, self._on_plain = recorder.boundaries.kept, recorder.boundaries.plain
        self.foreign_plans = recorder.plans - set(program.plans)  # of a Mox or a migrated model that it calls
        # Fold the jaxpr into nodes.
        self.inputs = Inputs([Var(var.aval) for var in self.body.jaxpr.invars], signature.paths, signature.shardings)
        builder = TreeBuilder(self.body, self.frames, self.inputs, census)
        context = EquationContext(recorder.stack.root, Setting(), ())
        children, outputs = builder.fold(context)
        self.consts, self.carried = builder.consts, builder.carried
        self.inputs.know(self.consts, self.carried, children)
        # Make the root. The inputs that some module holds are its weights, and the others are its arguments.
        views = (view for carried in reversed(self.carried) for view in carried.views)
        weights = {view.weight.symbol: view.weight for view in views if view.weight.argument is not None}
        shown, jaxpr = self._results.count, self.body.jaxpr
        self.mox = Mox(
            tag="module_call",
            name=None,
            children=tuple(children),
            arguments=tuple(symbol for symbol in self.inputs.symbols if symbol not in weights),
            outputs=tuple(outputs[:shown]),
            in_tree=signature.template.treedef,
            out_tree=self._results.treedef,
            rngs=tuple({name: None for frame in self.module_frames for name in frame.rngs}),
            _entrypoint=getattr(program.fn, "__name__", type(program.fn).__name__),
            _params={},
            _variables=_RootHoldings(tuple(weights[symbol] for symbol in self.inputs.symbols if symbol in weights)),
            _setting=context.setting,
            _function=program.fn,
            _locate=lambda: callsites.definition(program.fn),
            _span=JaxprSpan(context, recorder.stack.root, (), 0, len(jaxpr.eqns), (), jaxpr.outvars[:shown]),
            _is_call=True,
            _edits=tuple(plan.edit for plan in program.plans),
            _recording=self,
            _runner=runner,
        )
        # Refuse a tree that would mislead.
        if signature.objects is not None:
            signature.objects.check(self.consts.values())
        checks.require_seen(self.mox)
        if any(not (frame.model.location or frame.model.framework.declares_weights) for frame in self.module_frames):
            checks.require_passed(self.mox)
        checks.require_applied(self.mox, program, recorder.sought - self.hits, self.hits)

    @cached_property
    def returned(self) -> list[Symbol]:
        """The weights that the function returns as values, and not under their own paths in a tree of weights."""
        origins = [origin.stored if origin else None for origin in map(origin_of, self.mox.outputs)]
        if not any(stored in self.inputs.about for stored in origins):
            return []
        # A weight under its own path, as in the new params of a training step, does not count.
        ends = {w.symbol: w.argument[-len(w.path) :] for w in self.mox._held() if w.argument and w.collection != "rngs"}
        pairs = ((stored, path) for stored, path in zip(origins, self._results.paths()) if stored in ends)
        return [stored for stored, path in pairs if stored and path[-len(ends[stored]) :] != ends[stored]]

    @cached_property
    def module_frames(self) -> list[ModuleFrame]:
        return [frame for frame in self.frames.values() if isinstance(frame, ModuleFrame)]

    @cached_property
    def plain(self) -> Any:
        """The jaxpr without our markers and scopes, which is what gets evaluated."""
        return markers.strip(self.body.jaxpr)

    @cached_property
    def unordered(self) -> frozenset[KeyPath]:
        """The paths of the containers of weights among the arguments. See `Signature.key`."""
        found = [weight.argument for weight in self.mox._held() if weight.argument]
        return frozenset(path[:length] for path in found for length in range(1, len(path)))

    def finish(self, results: Sequence[Any], objects: Sequence[Any] = ()) -> Any:
        """Returns the function's result, given the jaxpr's. Updates the objects that the call was given."""
        return self._results.fill(results, objects)

    def ignored_additions(self, base: "Recording | None" = None) -> list[KeyPath]:
        """Returns the weights that another Mox's edit has added, and that no module here reads.

        That happens when adapted weights are passed to the unedited function. Those that `base` had too are left out.
        """
        if self.foreign_plans:
            return []
        known = {weight.path for weight in base.mox._held()} if base else set()
        called = {frame.path for frame in self.module_frames}
        is_plain = any(frame.module_ty is Function for frame in self.module_frames)
        added = [
            weight
            for weight in self.mox._held()
            if weight.argument and weight.path not in known and weight.path[:-1] not in called
            if (weight.path[:-2] in called or is_plain) and self.program.provenance.is_added(weight.argument)
        ]
        if not added:
            return []
        in_modules = (node for node in walk(self.mox) if any(outer._module_ty for outer in node._ancestry))
        read = {stored_of(symbol) for node in in_modules if node._is_primitive for symbol in node.arguments}
        return [weight.path for weight in added if weight.symbol not in read]

    def require_known(self, carried: Iterable[Plan]) -> None:
        """Refuses a model that carries a plan which this recording did not run with."""
        if not tokens(carried) <= tokens((*self.foreign_plans, *self.program.plans)):
            raise EditError(
                "This model carries the edits of another Mox, perhaps of an earlier run of the same `sub`, and "
                "both would apply. Make `migrate(edited, original)`, and copy this model's weights into that."
            )

    def wiring(self, kept: Iterable[Expr], renamed: Mapping[Any, Hashable] = {}) -> Wiring:
        """Returns the wiring of the equations `kept`, looking through all calls of modules and functions."""
        places = (span_of(node) for node in kept if node.tag not in ("module_call", "function_call", "remat"))
        names = dict(zip(self.body.jaxpr.invars, self.signature.paths))
        return Wiring(self.body, names, {(at.address, at.start) for at in places}, renamed)

    def has_same_model(self, edited: "Recording") -> bool:
        """Whether this trace and one with more forms show the same function on plain kernels."""
        places = dict(zip(self.body.jaxpr.invars, self.signature.paths))
        ours, theirs = self._on_plain or wiring_by_place(self.body, places), edited._on_plain
        return theirs is not None and not any(differences(ours, theirs))

    def require_unchanged(self) -> None:
        """Raises unless a new trace of the function computes what this one does.

        Any later trace runs the function as it is now, which must still be what the user looked at and edited.
        """
        x64, precision, mesh = self._settings
        with jax.enable_x64(x64), jax.default_matmul_precision(precision), jax.sharding.use_abstract_mesh(mesh):
            now = Recording(self.program, self.signature)
        if found := next(differences(self.wiring(walk(self.mox)), now.wiring(walk(now.mox))), None):
            raise TraceError(
                f"`{self.mox.entrypoint}` has to be traced again, but it no longer computes what it did when the "
                f"Mox was made: a variable, function or class that it uses has changed. {change_text(found)} "
                "Call `make_mox` again."
            )


def primitives(root: Expr, skipped: Container[Expr] = ()) -> Iterator[Expr]:
    """Yields the primitives below `root` in document order, without those at and below `skipped`."""
    return (node for node in walk_to(root, skipped) if node._is_primitive and node not in skipped)


def walk_to(root: Expr, stops: Container[Expr]) -> Iterator[Expr]:
    """Yields the nodes as `walk` does, but leaves out what lies below those in `stops`."""
    return preorder([root], lambda node: () if node in stops else node.children)


def change_text(found: WiringDifference) -> str:
    """Says what an old and a new trace have in one place, and at which line of the user's code."""
    eqns = (eqn for step in reversed(found.steps) for eqn in (step.eqn, *reversed(step.around)) if eqn)
    line = next(filter(None, (callsites.line_in(eqn.source_info.traceback) for eqn in eqns)), None)
    return f"It had {found.first}, and now has {found.other}{f' (at {place(*line)})' if line else ''}."


def recording_of(mox: Any) -> Recording:
    """Returns the recording whose root `mox` is."""
    recording = require_root(mox)._recording
    assert isinstance(recording, Recording)
    return recording


def _settings() -> tuple[Any, ...]:
    """Returns the settings of JAX's that `require_unchanged` restores, so that only the function can differ."""
    config: Any = jax.config
    return config.jax_enable_x64, config.jax_default_matmul_precision, jax.sharding.get_abstract_mesh()


class _RootHoldings(NamedTuple):
    """The root's counterpart of `Holdings`: the weights among the traced call's arguments."""

    weights: tuple[Weight, ...]
    kernels: tuple[KeyPath, ...] = ()

    def structure(self) -> Any:
        return jax.tree.structure([0] * len(self.weights))
