"""Rewrites the equations of one call while the trace runs.

The call is traced on its own, rewritten, and evaluated in the enclosing trace. So a replacement sees what
the module's own code sees, and enclosing transforms, differentiation included, apply to the new code.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching

from yax_nb._errors import EditError
from yax_nb._trace import compat, markers, splicing, watching
from yax_nb._trace.actions import Entry, Inner, Position
from yax_nb._trace.fold import Folder
from yax_nb._trace.frames import Frame
from yax_nb._trace.grouping import Context
from yax_nb._trace.hosts import Args, Kwargs
from yax_nb._trace.isolation import Isolated
from yax_nb._trace.variables import Inputs
from yax_nb._trace.walker import Run, Splice, Walker
from yax_nb._tree.naming import kind_of
from yax_nb._tree.nodes import Expr, Setting, walk

if TYPE_CHECKING:
    from yax_nb._trace.recorder import Recorder


# Tells the recorder that this nested trace is ours, which no cache of JAX's will keep.
WHOLE_PROGRAM = f"{markers.SCOPE_PREFIX}program"


class Region:
    """One call, traced on its own."""

    def __init__(self, recorder: "Recorder", inner: Inner, host: Any, args: Args, kwargs: Kwargs) -> None:
        self.frame = recorder.open.frame
        self._isolated = Isolated(inner, host, args, kwargs)

        def run() -> list[Any]:
            recorder.open.restart()
            with jax.named_scope(WHOLE_PROGRAM) if self.frame.kind == "root" else nullcontext():
                return self._isolated.run()

        self._closed = jax.make_jaxpr(run)()
        folder = Folder(self._closed, recorder.frames, Inputs((), (), ()))
        self.tops, _ = folder.fold(Context(self.frame, Setting(path=self.frame.path), ()))
        self.consts = folder.consts
        self.body = compat.body_of(self._closed)

    def nodes(self) -> Iterator[Expr]:
        for top in self.tops:
            yield from walk(top)

    def finish(
        self, splices: Mapping[Expr, Splice | Callable[..., Sequence[Any]]], rewritten: Sequence[Any] = ()
    ) -> Any:
        """Evaluates the call, with each of these nodes replaced as by `Splice.fn`."""
        placed = {}
        for node, fn in splices.items():
            place = node._place
            if (place.address, place.start) in placed:
                raise EditError(
                    f"`{kind_of(node)}` is the first step of a function that is edited too. "
                    "Edit the function or its steps, not both."
                )
            placed[place.address, place.start] = (
                fn if isinstance(fn, Splice) else Splice(place.stop, place.operands, place.results, fn)
            )
        walker = Walker(placed, rewritten=rewritten)
        return self._isolated.finish(walker.run(self.body, (), Run(())))


def positions(nodes: Iterator[Expr]) -> Iterator[tuple[Expr, Frame, Position]]:
    """The equations among `nodes`, each with its owner and its position there."""
    counts: Counter[Any] = Counter()
    for node in nodes:
        place = node._place
        if place.frame is None:
            key = (place.context.owner, node._setting.phase, kind_of(node), place.spot)
            counts[key] += 1
            yield node, place.context.owner, Position(*key[2:], counts[key])


def edit_equations(
    recorder: "Recorder", entries: list[Entry], base: Inner, host: Any, args: Args, kwargs: Kwargs
) -> Any:
    with watching.noting(frozenset(filter(None, (entry.action.watched for entry in entries)))):
        region = Region(recorder, base, host, args, kwargs)
    wanted: dict[Position | None, list[Entry]] = {}
    for entry in entries:
        wanted.setdefault(entry.anchor.position, []).append(entry)
    splices: dict[Expr, Splice] = {}
    gone = set()
    for node, owner, position in positions(region.nodes()):
        if owner is region.frame:
            found = [*wanted.get(position, ()), *wanted.get(position._replace(occurrence=None), ())]
            if found and not any(outer in gone for outer in node._ancestry):
                # Later edits of this equation find it in the function that the first one makes.
                entry = min(found, key=lambda entry: entry.order)
                splices[node] = splicing.splice(recorder, entry, node, host, region.body, splices)
                if entry.action.replaces:
                    gone.add(node)
    recorder.sought.update((entry.edit, entry.anchor) for entry in entries)
    return region.finish(splices)


# The index of the running iteration of the enclosing scans. Its operand only keeps it inside the loop.
iteration_p = core.Primitive("yax_iteration")
iteration_p.def_abstract_eval(lambda *_: jax.core.ShapedArray((), jnp.int32))
batching.primitive_batchers[iteration_p] = lambda args, _: (iteration_p.bind(*args), None)


def _iteration_jvp(primals: Any, _: Any) -> tuple[Any, Any]:
    index = iteration_p.bind(*primals)
    return index, ad.Zero(jax.typeof(index).to_tangent_aval())


ad.primitive_jvps[iteration_p] = _iteration_jvp


def root_pass(recorder: "Recorder", run: Inner, args: Args, kwargs: Kwargs) -> Any:
    """Runs a whole program, then counts the iterations of its scans and disarms outdated derivative rules."""
    edits = recorder.open.layers[-1].edits
    region = Region(recorder, run, None, args, kwargs)
    splices: dict[Expr, Callable[..., Sequence[Any]]] = {}
    rewritten = []
    for node in region.nodes():
        place = node._place
        if node.tag == iteration_p.name:
            splices[node] = _iteration
        elif place.frame and place.context.custom_rule and any(hit.edit in edits for hit in place.frame.hits):
            rewritten.append(place.address)
    return region.finish(splices, rewritten)


def _iteration(run: Run, *_: Any) -> list[Any]:
    if run.iteration is None:
        raise EditError(
            "An edit that goes by iteration met its match outside any scan, or with arguments that are the "
            "same in every iteration. Edit all iterations, or select a node that the loop's carry reaches. "
            "On a migrated NNX model, call a method that was traced."
        )
    return [run.iteration]
